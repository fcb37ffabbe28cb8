"""The stages' producer: it preserves order, retries indefinitely, and never blocks the caller."""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, Message

from haltwire.schemas.errors import BrokerError
from haltwire.schemas.records import Record
from haltwire.schemas.settings.kafka import Kafka
from haltwire.schemas.status_records import StatusRecord
from haltwire.streams.kafka.clients import STREAMING_PRODUCER_OPTIONS, create_producer

_MAX_QUEUED_RECORDS = 20_000
_MAX_QUEUED_BYTES = 32 * 2**20
_SIZE_ERRORS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


class Publisher:
    def __init__(self, kafka: Kafka, state_topics: Collection[str] = ()) -> None:
        """A record that is too large for one of `state_topics` is an error: a checkpoint must have all its chunks."""
        self._state_topics = state_topics
        self._delivery_error: str | None = None
        self._oversized_topics: set[str] = set()
        self._queued_bytes = 0
        """An upper bound: the bytes sent since the queue was last found empty."""
        options = {
            "message.timeout.ms": 0,
            "batch.size": 256 * 1024,
            "delivery.report.only.error": True,
            "on_delivery": self._on_delivery_error,
        }
        self._producer = create_producer(kafka, STREAMING_PRODUCER_OPTIONS | options)

    @property
    def has_backpressure(self) -> bool:
        """While true, the worker stops fetching input. Nothing else bounds the number of queued records."""
        if not (record_count := len(self._producer)):
            self._queued_bytes = 0
        return record_count > _MAX_QUEUED_RECORDS or self._queued_bytes > _MAX_QUEUED_BYTES

    def send_bytes(self, topic: str, key: str | None, value: bytes | None, partition: int = -1) -> None:
        """An oversized record is dropped and listed by `drain_oversized_topics`, since no retry could succeed."""
        self._queued_bytes += len(value or b"")
        try:
            self._producer.produce(topic, value, key, partition)
        except KafkaException as error:
            self._record_error(error.args[0], topic)

    def drain_oversized_topics(self) -> set[str]:
        """Return the topics for which a record was dropped for its size since the previous call."""
        topics = set()
        while self._oversized_topics:  # a flush may add one from its thread
            topics.add(self._oversized_topics.pop())
        return topics

    def send_record(self, topic: str, key: str, record: Record) -> bytes:
        value = record.model_dump_json(exclude_none=True).encode()
        self.send_bytes(topic, key, value)
        return value

    def publish_status(self, topic: str, key_prefix: str, key: str, record: StatusRecord | None) -> None:
        """Send a status record, or a tombstone if `record` is None."""
        self.send_bytes(topic, f"{key_prefix}/{key}", record.model_dump_json().encode() if record else None)

    def raise_on_error(self) -> None:
        """Raise `BrokerError` if the broker has permanently rejected a record."""
        self._serve_callbacks(0)
        if self._delivery_error:
            raise BrokerError(self._delivery_error)

    async def flush(self, timeout: float = math.inf) -> None:
        """Wait until the broker has acknowledged every record sent so far."""
        deadline = time.monotonic() + timeout
        while await asyncio.to_thread(self._serve_callbacks, 0.25) and not self._delivery_error:
            if time.monotonic() > deadline:
                raise BrokerError(f"timed out after {timeout:g} s waiting for Kafka to acknowledge a write")
        self.raise_on_error()

    def close(self) -> None:
        """Discard the queued records, which would otherwise be retried for as long as the process runs."""
        with suppress(KafkaException):
            self._producer.purge(blocking=False)
        self._delivery_error = self._delivery_error or "the producer is closed"

    def _serve_callbacks(self, flush_timeout_s: float) -> int:
        """With a `flush_timeout_s`, wait for acknowledgements and return the number of records without one."""
        try:
            return self._producer.flush(flush_timeout_s) if flush_timeout_s else self._producer.poll(0)
        except (KafkaException, SystemError) as error:  # fatal to an idempotent producer
            self._delivery_error = self._delivery_error or f"the Kafka producer failed: {error}"
            return 0

    def _on_delivery_error(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self._record_error(error, message.topic() or "")

    def _record_error(self, error: KafkaError, topic: str) -> None:
        if error.code() in _SIZE_ERRORS and topic not in self._state_topics:
            self._oversized_topics.add(topic)
        else:
            self._delivery_error = self._delivery_error or f"Kafka rejected a write to {topic}: {error.str()}"
