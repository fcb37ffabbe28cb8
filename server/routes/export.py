"""`GET /api/events`: past events from the input topics, masked, for operators without access to Kafka."""

import asyncio
import math
import threading
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from itertools import batched

from aiohttp import web
from msgspec import json

from haltwire.common.masking import Masker
from haltwire.ingest.event_masking import mask_event
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.events import dump_event
from haltwire.schemas.records import DeadLetter
from haltwire.server.keys import SHUTDOWN_EVENT, WORKER
from haltwire.server.routes.responses import STREAM_HEADERS, build_error_response, convert_errors
from haltwire.streams.kafka.history import read_history

MAX_EXPORTS = 2
"""Exports share the worker's interpreter with the stages. `backtest --against` needs two."""
_CHUNK_RECORDS = 1000
_KEEP_ALIVE_S = 2
_EXPORT_SEMAPHORE = web.AppKey("export_semaphore", asyncio.Semaphore)


def add_routes(app: web.Application) -> None:
    app.router.add_get("/api/events", convert_errors(_stream_events))
    app[_EXPORT_SEMAPHORE] = asyncio.Semaphore(MAX_EXPORTS)


async def _stream_events(request: web.Request) -> web.StreamResponse:
    """Stream JSON Lines: events, `{"dead_letter": …}`, and last `{"end": true}` or `{"error": …}`."""
    app = request.app
    since, until = _parse_epoch(request.query, "since"), _parse_epoch(request.query, "until")
    if app[_EXPORT_SEMAPHORE].locked():
        return build_error_response(429, f"this worker has reached its limit of {MAX_EXPORTS} exports")
    response, cancelled = web.StreamResponse(headers=STREAM_HEADERS), threading.Event()
    chunks = _read_chunks(app[WORKER].config, since, until, request.query.get("task"), cancelled)
    async with app[_EXPORT_SEMAPHORE]:
        pending_chunk = asyncio.ensure_future(asyncio.to_thread(next, chunks, b""))
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                while not app[SHUTDOWN_EVENT].is_set():
                    await asyncio.wait([pending_chunk], timeout=_KEEP_ALIVE_S)
                    if not pending_chunk.done():  # a long run of records outside the range produces no output
                        await response.write(b"\n")
                    elif chunk := pending_chunk.result():
                        pending_chunk = asyncio.ensure_future(asyncio.to_thread(next, chunks, b""))
                        await response.write(chunk)
                    else:
                        break
        finally:
            cancelled.set()
            await pending_chunk
            await asyncio.to_thread(chunks.close)
    return response


def _read_chunks(
    config: Config, since: float | None, until: float | None, task_id: str | None, cancelled: threading.Event
) -> Generator[bytes]:
    def raise_if_cancelled() -> None:
        if cancelled.is_set():
            raise HaltwireError("the export was cancelled")

    masker = Masker(config.mask, config.drop_content)
    try:
        with closing(read_history(config, since, until, task_id, raise_if_cancelled)) as items:
            lines = (
                json.encode({"dead_letter": item.model_dump()})
                if isinstance(item, DeadLetter)
                else mask_event(item, dump_event(item), masker)
                for item in items
            )
            for batch in batched(lines, _CHUNK_RECORDS, strict=False):
                yield b"\n".join(batch) + b"\n"
    except HaltwireError as error:
        yield json.encode({"error": str(error)}) + b"\n"
    else:
        yield b'{"end":true}\n'


def _parse_epoch(query: Mapping[str, str], name: str) -> float | None:
    if name not in query:
        return None
    with suppress(ValueError):
        if math.isfinite(seconds := float(query[name])) and 0 <= seconds < 2**33:
            return seconds
    raise HaltwireError(f"{name} must be a time in seconds since 1970")
