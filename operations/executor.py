"""Executes an operator request: plans it against the status store, writes it to Kafka and waits for the effect."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from confluent_kafka import KafkaError, Producer

from haltwire.common.kafka import compute_partition
from haltwire.operations.planner import Plan, PlannedWrite, plan_request
from haltwire.schemas.api.requests import (
    ConfirmationRequiredError,
    MatchPreview,
    OperationResult,
    OperatorRequest,
    PreviewQuery,
    RequestExpiredError,
)
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.streams.kafka.admin import ClusterAdmin
from haltwire.streams.kafka.clients import create_producer
from haltwire.streams.kafka.status_store import KafkaStatusStore
from haltwire.streams.kafka.topic_reader import require_topics
from haltwire.streams.kafka.topics import TopicCatalog

log = logging.getLogger(__name__)

WRITE_TIMEOUT_S = 10
_APPLY_TIMEOUT_S = 3
_POLL_INTERVAL_S = 0.02


@dataclass(frozen=True)
class RequestExecutor:
    config: Config
    store: KafkaStatusStore
    get_preview: Callable[[PreviewQuery, float | None], Awaitable[MatchPreview]]
    """Its second argument is the `ended_since` of `build_preview`."""
    is_author_verified: bool = False
    is_caller_waiting: Callable[[], bool] = lambda: True

    async def execute_request(self, request: OperatorRequest) -> OperationResult:
        self.store.poll_records()
        started_at, query, preview = time.time(), request.build_preview_query(), None
        try:
            plan = plan_request(request, self.store, self.config, started_at)
        except ConfirmationRequiredError as error:
            suffix = f" {(await self.get_preview(query, None)).message}" if query else ""
            raise ConfirmationRequiredError(f"{error}{suffix}") from None
        if query and request.check_match and not request.confirm:
            preview = await self.get_preview(query, None)
            if preview.suggestion:
                raise ConfirmationRequiredError(preview.message)
        messages = [plan.result.message]
        if plan.writes and (history_error := await self._write_plan(plan, request)):
            log.warning("an operator's request is missing from the history: %s", history_error)
            messages.append(f"It is missing from the history: {history_error}.")
        if not await self._wait_until_applied(plan):
            messages.append("Kafka has the request, but no worker has applied it yet.")
        if query:  # after the write, so that an unresponsive worker cannot delay a halt
            preview = preview or await self.get_preview(query, started_at)
            messages.append(preview.message)
        return plan.result.model_copy(update={"message": " ".join(messages), "preview": preview})

    async def _write_plan(self, plan: Plan, request: OperatorRequest) -> str | None:
        """Write the request, and then its history. Returns the cause if only the latter fails."""
        kafka, history_topic = self.config.kafka, TopicCatalog(self.config.kafka).history
        partition_counts = (await asyncio.to_thread(ClusterAdmin, kafka)).partition_counts
        require_topics(kafka, {write.topic for write in plan.writes}, partition_counts)
        # A worker that was suspended reads requests whose callers have timed out.
        if not self.is_caller_waiting() or (request.deadline and time.time() > request.deadline):
            raise RequestExpiredError("the request reached the worker too late, so nothing was done; send it again")
        # The worker's producer retries forever, and could deliver a failed halt an hour later. An idempotent one takes
        # 0.5 s to initialize, and the requests themselves are idempotent.
        producer = create_producer(kafka, {"acks": "all", "message.timeout.ms": WRITE_TIMEOUT_S * 1000})
        if cause := await asyncio.to_thread(_produce_records, producer, plan.writes, partition_counts):
            raise BrokerError(f"Kafka did not acknowledge the request ({cause}); check `haltwire status`, then retry")
        for command in plan.result.commands:
            self.store.add_command(command)
        if history_topic not in partition_counts:
            return f"cannot find topic {history_topic}"
        entries = [entry.model_copy(update={"is_author_verified": self.is_author_verified}) for entry in plan.history]
        writes = [PlannedWrite(history_topic, entry.id, entry.model_dump_json().encode()) for entry in entries]
        return await asyncio.to_thread(_produce_records, producer, writes, {history_topic: 1})

    async def _wait_until_applied(self, plan: Plan) -> bool:
        """Give the operator read-your-writes consistency. Returns False after `_APPLY_TIMEOUT_S`."""
        deadline = time.monotonic() + _APPLY_TIMEOUT_S
        while not plan.is_applied():
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_INTERVAL_S)
            self.store.poll_records()
        return True


def _produce_records(producer: Producer, writes: list[PlannedWrite], partition_counts: Mapping[str, int]) -> str | None:
    """Return the cause if a record is not acknowledged."""
    delivery_results: list[KafkaError | None] = []
    for topic, key, value in writes:
        partition = compute_partition(key, partition_counts[topic]) if key else 0
        producer.produce(topic, value, key, partition, on_delivery=lambda error, _: delivery_results.append(error))
    producer.flush(WRITE_TIMEOUT_S + 1)
    if any(delivery_results) or len(delivery_results) < len(writes):
        return next((error.str() for error in delivery_results if error), f"timed out after {WRITE_TIMEOUT_S} s")
    return None
