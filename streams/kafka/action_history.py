"""Reads the history topic from its end. No worker holds the history in memory."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from confluent_kafka import KafkaException, Message
from pydantic import ValidationError

from haltwire.schemas.api.history import HISTORY_RETENTION_S, History, HistoryEntry
from haltwire.schemas.errors import BrokerError, HaltwireError
from haltwire.schemas.matchers import matches_all
from haltwire.schemas.settings.kafka import Kafka
from haltwire.status.listing import PAGE_SIZE, parse_filter, validate_limit
from haltwire.streams.kafka.admin import CONNECT_TIMEOUT_S
from haltwire.streams.kafka.topic_reader import (
    READ_TIMEOUT_S,
    PartitionId,
    TopicReader,
    build_timeout_error,
    list_partitions,
)
from haltwire.streams.kafka.topics import TopicCatalog

_SCAN_TIMEOUT_S = 5
"""A filter that matches little returns a short page after this long."""
_MIN_WINDOW_RECORDS = 500
_MAX_WINDOW_RECORDS = 16_000
_POLL_TIMEOUT_S = 0.02


def read_action_history(
    kafka: Kafka, match: str = "", since: float = 0, after: str = "", limit: int = PAGE_SIZE
) -> History:
    """Return the latest entries that `match`. It blocks. Raises `HaltwireError`."""
    validate_limit(limit)
    matchers, since = parse_filter(match), max(since, time.time() - HISTORY_RETENTION_S)
    if after and not (after.isascii() and after.isdigit() and len(after) < 19):
        raise HaltwireError("after must be the `next` value of an earlier response")
    partition = list_partitions(kafka, [TopicCatalog(kafka).history])[0]
    entries: dict[str, HistoryEntry] = {}
    deadline = time.monotonic() + _SCAN_TIMEOUT_S
    with closing(TopicReader(kafka, {"fetch.wait.max.ms": 10})) as reader:
        for message in _read_backwards(reader, partition, int(after) if after else None):
            if message.timestamp()[1] / 1000 < since:
                break
            if not (entry := _parse_entry(message)) or not matches_all(matchers, entry.get_labels()):
                entry = None
            if (entry and entry.id not in entries and len(entries) == limit) or time.monotonic() > deadline:
                return History(entries=list(entries.values()), next=str((message.offset() or 0) + 1))
            if entry:
                entries.pop(entry.id, None)  # of two duplicates, the earlier gives the position
                entries[entry.id] = entry
    return History(entries=list(entries.values()), next=None)


def _parse_entry(message: Message) -> HistoryEntry | None:
    with suppress(ValidationError):
        return HistoryEntry.model_validate_json(message.value() or b"")
    return None


def _read_backwards(reader: TopicReader, partition: PartitionId, end_offset: int | None) -> Iterator[Message]:
    try:
        first_offset, high_watermark = reader.get_offset_range(partition, CONNECT_TIMEOUT_S)
    except KafkaException as error:
        raise BrokerError(f"cannot read topic {partition[0]}: {error.args[0].str()}") from None
    end_offset, window_size = min(high_watermark, high_watermark if end_offset is None else end_offset), 0
    while end_offset > first_offset:
        window_size = min(max(2 * window_size, _MIN_WINDOW_RECORDS), _MAX_WINDOW_RECORDS)
        start_offset = max(first_offset, end_offset - window_size)
        yield from reversed(_read_range(reader, partition, start_offset, end_offset))
        end_offset = start_offset


def _read_range(reader: TopicReader, partition: PartitionId, start_offset: int, end_offset: int) -> list[Message]:
    reader.assign_offsets({partition: start_offset})
    messages: list[Message] = []
    deadline = time.monotonic() + READ_TIMEOUT_S
    while reader.lagging_partitions and not (messages and (messages[-1].offset() or 0) >= end_offset - 1):
        if time.monotonic() > deadline:
            raise build_timeout_error(partition)
        messages += reader.poll_records(end_offset - start_offset, _POLL_TIMEOUT_S)
    return [message for message in messages if (message.offset() or 0) < end_offset]
