"""`GET /v1/commands`: agents long-poll the active commands with an ETag, as a snapshot or as changes."""

import asyncio
import gzip
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from aiohttp import web

from haltwire.schemas.records import Command
from haltwire.server.auth import allow_agents
from haltwire.server.keys import SHUTDOWN_EVENT, WORKER
from haltwire.status.store import StatusStore

MAX_WAIT_S = 30
_MAX_STALE_WAIT_S = 1
"""While Kafka is unreachable, a long poll ends early so that the client sees the `Age` of its commands."""
_POLL_INTERVAL_S = 0.05
_MAX_REPLICA_DELAY_S = 0.5
"""An unknown ETag may come from a worker that is slightly ahead, so a snapshot is sent only after this delay."""
_MIN_COMPRESSED_BYTES = 4096


@dataclass
class _Snapshot:
    etag: str
    body: bytes
    compressed_body: asyncio.Task[bytes] | None = None


class _ResponseEncoder:
    """Serializes each command once, and each snapshot once for all requests."""

    def __init__(self, store: StatusStore) -> None:
        self._store = store
        self._snapshot = _Snapshot("", b"")
        self._serialized: dict[str, tuple[Command, msgspec.Raw]] = {}

    def get_snapshot(self, etag: str, now: float) -> _Snapshot:
        if etag != self._snapshot.etag:
            commands, cached = self._store.commands.list_active(now), self._serialized
            self._serialized = {command.id: cached[command.id] for command in commands if command.id in cached}
            self._snapshot = _Snapshot(etag, msgspec.json.encode(self._group_commands(commands, self._serialized)))
        return self._snapshot

    def encode_changes(self, changed_ids: Sequence[str], now: float) -> bytes:
        commands = self._store.commands
        active = {
            command_id: command
            for command_id in changed_ids
            if (command := commands.by_id.get(command_id)) and commands.is_active(command, now)
        }
        removed_ids = [command_id for command_id in changed_ids if command_id not in active]
        return msgspec.json.encode({**self._group_commands(list(active.values()), {}), "removed": removed_ids})

    @staticmethod
    def _group_commands(
        commands: Sequence[Command], cache: dict[str, tuple[Command, msgspec.Raw]]
    ) -> dict[str, list[msgspec.Raw]]:
        """Nudges have their own key: a 0.1.0 client rejects the whole response if `commands` has an unknown type."""
        groups: dict[str, list[msgspec.Raw]] = {"commands": []}
        for command in commands:
            entry = cache.get(command.id)
            if entry is None or entry[0] is not command:
                entry = cache[command.id] = (
                    command,
                    msgspec.Raw(command.model_dump_json(exclude=_find_omitted_fields(command))),
                )
            groups.setdefault("nudges" if command.command == "nudge" else "commands", []).append(entry[1])
        return groups


class _ChangeWatcher:
    """Polls the store once for all long polls: with a timer each, 500 waiting agents would take a fifth of a core."""

    def __init__(self, store: StatusStore, shutdown_event: asyncio.Event) -> None:
        self._store, self._shutdown_event = store, shutdown_event
        self._waiter_count = 0
        self._task: asyncio.Task[None] | None = None

    async def wait_for_change(self, timeout_s: float) -> None:
        """Return after `timeout_s`, or earlier if a response may have changed."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll_until_changed(self._get_state()))
        self._waiter_count += 1
        try:
            await asyncio.wait([self._task], timeout=timeout_s)
        finally:
            self._waiter_count -= 1

    async def _poll_until_changed(self, initial_state: tuple[int, ...]) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            if not self._waiter_count or self._shutdown_event.is_set() or self._get_state() != initial_state:
                return

    def _get_state(self) -> tuple[int, ...]:
        store = self._store
        return store.commands.version, store.active_commands.count_active(time.time()), store.age_s > 0


_ENCODER = web.AppKey("commands_response_encoder", _ResponseEncoder)
_WATCHER = web.AppKey("commands_change_watcher", _ChangeWatcher)


def add_routes(app: web.Application) -> None:
    app[_ENCODER] = _ResponseEncoder(app[WORKER].status_store)
    app[_WATCHER] = _ChangeWatcher(app[WORKER].status_store, app[SHUTDOWN_EVENT])
    app.router.add_get("/v1/commands", _get_commands)


@allow_agents
async def _get_commands(request: web.Request) -> web.Response:
    store, encoder = request.app[WORKER].status_store, request.app[_ENCODER]
    started_at, wait_s = time.monotonic(), _parse_wait_s(request)
    client_etags = [etag.value for etag in request.if_none_match or ()]
    client_digest = _parse_digest(client_etags) if request.query.get("changes") in ("true", "1") else None
    while True:
        now, waited_s, digest = time.time(), time.monotonic() - started_at, store.command_feed.digest
        # Derived from the content, so that it is valid on every worker. The count changes when a command expires.
        etag = f"{digest:x}-{store.active_commands.count_active(now)}"
        headers = {"ETag": f'"{etag}"', "Cache-Control": "no-cache", "Age": str(store.age_s)}
        if store.age_s:
            wait_s = min(wait_s, _MAX_STALE_WAIT_S)
        is_final = waited_s >= wait_s or request.app[SHUTDOWN_EVENT].is_set() or request.transport is None
        timeout_s = wait_s - waited_s
        if etag in client_etags or digest == client_digest:
            if is_final:
                return web.Response(status=304, headers=headers)
        elif client_digest is not None and (changed_ids := store.command_feed.list_changed_ids(client_digest)):
            body = encoder.encode_changes(changed_ids, now)
            return web.Response(body=body, content_type="application/json", headers=headers)
        elif client_digest is None or is_final or waited_s >= _MAX_REPLICA_DELAY_S:
            return await _build_snapshot_response(request, encoder.get_snapshot(etag, now), headers)
        else:
            timeout_s = min(timeout_s, _MAX_REPLICA_DELAY_S - waited_s)
        await request.app[_WATCHER].wait_for_change(timeout_s)


async def _build_snapshot_response(request: web.Request, snapshot: _Snapshot, headers: dict[str, str]) -> web.Response:
    body = snapshot.body
    if len(body) >= _MIN_COMPRESSED_BYTES and "gzip" in request.headers.get("Accept-Encoding", ""):
        if snapshot.compressed_body is None:
            snapshot.compressed_body = asyncio.create_task(asyncio.to_thread(gzip.compress, body, 1))
        body = await asyncio.shield(snapshot.compressed_body)
        headers |= {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}
    return web.Response(body=body, content_type="application/json", headers=headers)


def _find_omitted_fields(command: Command) -> set[str]:
    """Return the null fields to omit. `expires_at` and `lifts` are always present, as they were in 0.1.0."""
    return {name for name, value in vars(command).items() if value is None} - {"expires_at", "lifts"}


def _parse_digest(etags: Sequence[str]) -> int | None:
    with suppress(ValueError, IndexError):
        return int(etags[0].partition("-")[0], 16)
    return None


def _parse_wait_s(request: web.Request) -> float:
    with suppress(ValueError):
        if (wait_s := float(request.query.get("wait", 0))) >= 0:
            return min(wait_s, MAX_WAIT_S)
    raise web.HTTPBadRequest(text=f"wait must be a number of seconds between 0 and {MAX_WAIT_S}")
