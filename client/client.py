"""The client, created once per agent process."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from re import Pattern
from socket import gethostname
from typing import Self

from haltwire.client.action_checks import ActionChecker
from haltwire.client.caps import Cap
from haltwire.client.connection import Connection
from haltwire.client.encoder import EventEncoder
from haltwire.client.extras import require_extra
from haltwire.client.lifecycle import CLOSE_TIMEOUT_S, install_sigterm_handler
from haltwire.client.memory import Memory, MemoryConnection
from haltwire.client.session import CommandTarget, Session
from haltwire.client.task import Task, validate_task_id
from haltwire.client.transports.base import Transport
from haltwire.common.commands import CommandSet
from haltwire.common.urls import add_default_scheme
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.settings.kafka import Kafka


class Client:
    """Reports tasks to haltwire and enforces its commands. Thread-safe and fork-safe.

    `to` is a Kafka address (`host:port`) or `Kafka` settings, a worker's URL, or a `Memory`. It defaults to
    `HALTWIRE_URL`, then `HALTWIRE_BROKERS`. With a Kafka destination, `check_url` is the worker that answers
    `Task.check_action`.
    """

    def __init__(
        self,
        to: str | Kafka | Memory | None = None,
        *,
        agent: str | None = None,
        labels: Mapping[str, object] | None = None,
        token: str | None = None,
        check_url: str | None = None,
        mask: Iterable[str | Pattern[str]] = (),
        drop_content: bool = False,
        max_offline_s: float | None = None,
        start_timeout_s: float = 5,
        buffer_bytes: int = 32 * 1024 * 1024,
        clock: Callable[[], float] = time.time,
    ) -> None:
        destination = to or _read_destination_from_environment()
        encoder = EventEncoder([mask] if isinstance(mask, str) else mask, drop_content)

        def create_connection(known_commands: CommandSet) -> Connection | MemoryConnection:
            if isinstance(destination, Memory):
                return MemoryConnection(destination, encoder)
            install_sigterm_handler()
            return Connection(_create_transport(destination, token), encoder, buffer_bytes, known_commands)

        self._session = Session(
            create_connection=create_connection,
            encoder=encoder,
            action_checker=_create_action_checker(destination, check_url, token),
            agent=encoder.mask_text(agent or gethostname()),
            labels=encoder.mask_labels(labels or {}),
            clock=clock,
            start_timeout_s=start_timeout_s,
            max_offline_s=max_offline_s,
        )

    def task(
        self,
        task_type: str,
        *,
        id: str | None = None,
        root_id: str | None = None,
        labels: Mapping[str, object] | None = None,
        url: str | None = None,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_usd: float | None = None,
        reattach: bool = False,
    ) -> Task:
        """Create a task without starting it. `root_id` attaches it to a root task in another process.

        `root_id` defaults to `HALTWIRE_ROOT_ID`, which `haltwire exec` sets. With `reattach`, the task continues the
        detached task `id`: a drain does not refuse it, and a halt that was issued meanwhile stops it.
        """
        if reattach and id is None:
            raise HaltwireError("reattach requires the id of the detached task")
        root_id = _read_root_id_from_environment() if root_id is None else root_id
        cap = None if max_steps is max_tokens is max_usd is None else Cap(max_steps, max_tokens, max_usd)
        labels = {**self._session.labels, **(labels or {})}
        return Task(self._session, task_type, id, root_id, labels, url, cap, reattach=reattach)

    def verdict(self, task_id: str, ok: bool, *, source: str | None = None, root_id: str | None = None) -> None:
        """Report an external verification of a task that ran elsewhere. A sub-task requires its `root_id`."""
        root_id = root_id or _read_root_id_from_environment()
        target = CommandTarget(
            {"task_id": validate_task_id(task_id), "root_id": validate_task_id(root_id or task_id)}, {}
        )
        self._session.send_event(target, {"type": "verdict", "ok": bool(ok), "source": source})

    @property
    def dropped(self) -> int:
        """The number of events that this process has dropped."""
        return self._session.connection.dropped_count

    def flush(self, timeout: float = CLOSE_TIMEOUT_S) -> bool:
        """Block until the send buffer is empty. Return False if `timeout` seconds elapse first."""
        return self._session.connection.flush(timeout)

    def close(self, timeout: float = CLOSE_TIMEOUT_S) -> None:
        """End running tasks as aborted, flush and disconnect. Called automatically at exit and on SIGTERM."""
        self._session.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read_destination_from_environment() -> str | Kafka:
    if url := os.environ.get("HALTWIRE_URL", "").strip():
        return add_default_scheme(url)
    return os.environ.get("HALTWIRE_BROKERS") or Kafka()


def _read_root_id_from_environment() -> str | None:
    return os.environ.get("HALTWIRE_ROOT_ID") or None


def _create_action_checker(
    destination: str | Kafka | Memory, url: str | None, token: str | None
) -> ActionChecker | None:
    if isinstance(destination, Memory) and not url:
        return None
    if not url and isinstance(destination, str) and _is_url(destination):
        url = destination
    return ActionChecker(
        (url or os.environ.get("HALTWIRE_URL", "")).strip(), token or os.environ.get("HALTWIRE_AGENT_TOKEN")
    )


def _is_url(destination: str) -> bool:
    return destination.strip().lower().startswith(("http://", "https://"))


def _create_transport(destination: str | Kafka, token: str | None) -> Transport:
    """Import lazily, so that only the selected transport's library is loaded."""
    if isinstance(destination, str) and _is_url(destination):
        from haltwire.client.transports.http import HttpTransport

        return HttpTransport(destination.strip(), token or os.environ.get("HALTWIRE_AGENT_TOKEN"))
    require_extra("kafka", "confluent_kafka", "a Kafka destination, as opposed to a worker's URL or HALTWIRE_URL,")
    from haltwire.client.transports.kafka import KafkaTransport

    return KafkaTransport(Kafka(brokers=destination) if isinstance(destination, str) else destination)
