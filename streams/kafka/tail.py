"""Streams new alerts and commands from their topics."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from confluent_kafka import KafkaException
from pydantic import ValidationError

from haltwire.schemas.errors import BrokerError
from haltwire.schemas.masking_policy import MASKING_POLICY_KEY
from haltwire.schemas.records import Alert, Command
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.admin import CONNECT_TIMEOUT_S
from haltwire.streams.kafka.topic_reader import TopicReader, list_partitions

_MAX_SEEN_IDS = 10_000
_BATCH_RECORDS = 200
_IDLE_INTERVAL_S = 0.1


class Tail:
    def __init__(self, kafka: Kafka, reader: TopicReader) -> None:
        self._alerts_topic = kafka.topics.alerts
        self._reader = reader
        self._seen_ids: dict[str, None] = {}

    async def poll_records(self) -> list[Alert | Command]:
        """Return the new records, if any, within `_IDLE_INTERVAL_S`. Duplicates written after a crash are dropped."""
        messages = self._reader.poll_records(_BATCH_RECORDS)
        await asyncio.sleep(0 if len(messages) == _BATCH_RECORDS else _IDLE_INTERVAL_S)
        records: list[Alert | Command] = []
        for message in messages:
            if message.key() == MASKING_POLICY_KEY.encode():
                continue
            record_type = Alert if message.topic() == self._alerts_topic else Command
            with suppress(ValidationError):  # a tombstone, or another application's record
                records.append(record_type.model_validate_json(message.value() or b""))
        return sorted(filter(self._mark_seen, records), key=lambda record: record.time)

    def _mark_seen(self, record: Alert | Command) -> bool:
        """Return whether `record` is new."""
        is_new = record.id not in self._seen_ids
        self._seen_ids[record.id] = None
        if len(self._seen_ids) > _MAX_SEEN_IDS:
            del self._seen_ids[next(iter(self._seen_ids))]
        return is_new


@asynccontextmanager
async def open_tail(kafka: Kafka) -> AsyncIterator[Tail]:
    """The tail returns every record that is written after the block is entered."""
    reader = await asyncio.to_thread(_create_reader_at_end, kafka)
    try:
        yield Tail(kafka, reader)
    finally:
        await asyncio.to_thread(reader.close)


def _create_reader_at_end(kafka: Kafka) -> TopicReader:
    partitions = list_partitions(kafka, (kafka.topics.alerts, kafka.topics.control))
    reader = TopicReader(kafka)
    try:
        reader.assign_offsets(reader.get_end_offsets(partitions, CONNECT_TIMEOUT_S))
    except KafkaException as error:
        reader.close()
        raise BrokerError(f"cannot read the alerts and control topics: {error.args[0].str()}") from None
    return reader
