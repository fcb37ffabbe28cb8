"""Sends the dispatcher's pending messages, with one asyncio task per destination so that none blocks another."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.alerting.messages import ADDRESS_UNKNOWN, DeliveryFailure, Message
from haltwire.alerting.receivers.senders import Sender, create_sender
from haltwire.config.variables import resolve_variable
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.settings.receivers import Destination, PagerDuty
from haltwire.streams.stages.base import StageContext

log = logging.getLogger(__name__)

_OWNERSHIP_TTL_S = 1
"""How long a completed checkpoint counts as proof that this worker owns the partition."""
_CLOSE_TIMEOUT_S = 1
"""How long revocation waits for in-flight requests. The next owner resends a message that has no response."""


class DeliveryWorkers:
    """Calls `on_change` with the current time after each change to the dispatcher's state."""

    def __init__(
        self, context: StageContext, config: Config, dispatcher: Dispatcher, on_change: Callable[[float], None]
    ) -> None:
        self._context, self._config, self._dispatcher, self._on_change = context, config, dispatcher, on_change
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._in_flight: set[str] = set()
        self._senders: dict[str, tuple[Destination, Sender]] = {}
        self._checkpointed_at = 0.0
        self._is_closing = False

    def apply_config(self, config: Config) -> None:
        self._config = config

    def start_workers(self) -> None:
        """Start a task for each destination that has pending messages, and re-raise the error of any failed task."""
        for identity in [identity for identity, task in self._tasks.items() if task.done()]:
            self._tasks.pop(identity).result()
        for identity in self._dispatcher.outbox.pending_destinations:
            if identity not in self._tasks:
                self._tasks[identity] = asyncio.create_task(self._drain_queue(identity))

    async def close(self) -> None:
        self._is_closing = True
        if in_flight_tasks := [self._tasks[identity] for identity in self._in_flight]:
            await asyncio.wait(in_flight_tasks, timeout=_CLOSE_TIMEOUT_S)
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for _, sender in self._senders.values():
            await sender.close()

    async def _drain_queue(self, identity: str) -> None:
        outbox = self._dispatcher.outbox
        while not self._is_closing and (ready_at := outbox.get_ready_time(identity)) < math.inf:
            if (now := time.time()) < ready_at:
                await asyncio.sleep(ready_at - now)
                continue
            next_delivery = self._dispatcher.pop_message(identity, now)
            self._on_change(now)
            if next_delivery:
                await self._deliver_message(identity, *next_delivery)

    async def _deliver_message(self, identity: str, message: Message, destination: Destination | None) -> None:
        """Checkpoint, send, then record: a crash may duplicate a message, but never loses or reorders one."""
        await self._ensure_checkpointed(message)
        if self._is_closing:
            return
        self._in_flight.add(identity)
        failure = await self._send_message(identity, message, destination)
        self._in_flight.discard(identity)
        result = "accepted" if failure is None else "refused" if failure.is_permanent else "failed"
        self._context.metrics.deliveries.labels(message.receiver, result).inc()
        if failure and failure.reason != self._dispatcher.outbox.get_state(identity).error:
            description = "rejected a message" if failure.is_permanent else "is failing and will be retried"
            log.warning("the receiver %s %s: %s", message.receiver, description, failure.reason)
        self._dispatcher.record_attempt(message, failure, now := time.time())
        self._on_change(now)

    async def _ensure_checkpointed(self, message: Message) -> None:
        """Checkpoint unless a checkpoint within `_OWNERSHIP_TTL_S` already includes `message`."""
        started_at = time.time()
        if not message.time < self._checkpointed_at <= started_at < self._checkpointed_at + _OWNERSHIP_TTL_S:
            await self._context.save_checkpoint()
            self._checkpointed_at = max(self._checkpointed_at, started_at)

    async def _send_message(
        self, identity: str, message: Message, destination: Destination | None
    ) -> DeliveryFailure | None:
        if destination is None and (sources := self._dispatcher.secret_sources.rows.get(identity)):
            destination = PagerDuty.from_sources(sources, identity, resolve_variable)
        if destination is None:
            return ADDRESS_UNKNOWN
        try:
            return await (await self._get_sender(identity, destination)).send_message(message, self._config)
        except ConfigError as error:
            return DeliveryFailure(str(error))
        except Exception as error:  # crashing would stop halts, and the restart would fail on the same message
            return DeliveryFailure(f"haltwire failed on it with {type(error).__name__}", is_permanent=True)

    async def _get_sender(self, identity: str, destination: Destination) -> Sender:
        """Return the cached sender, to reuse its connection. A reload replaces `destination`, and so the sender."""
        cached_destination, sender = self._senders.get(identity, (None, None))
        if sender and cached_destination is destination:
            return sender
        if sender:
            await sender.close()
        self._senders[identity] = destination, (sender := create_sender(destination))
        return sender
