"""Reads past events from the input topics by time range, without a consumer group."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from confluent_kafka import KafkaException, Message

from haltwire.common.masking import Masker
from haltwire.ingest.dead_letters import build_dead_letter
from haltwire.ingest.files import EventOrDeadLetter, merge_by_time
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError, InvalidEventError
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import MAX_CLOCK_LEAD_S, get_event_time
from haltwire.schemas.records import to_datetime
from haltwire.streams.kafka.admin import ClusterAdmin
from haltwire.streams.kafka.topic_reader import (
    READ_TIMEOUT_S,
    PartitionId,
    TopicReader,
    build_timeout_error,
    get_partition_id,
)

_OFFSET_QUERY_TIMEOUT_S = 10
_POLL_TIMEOUT_S = 0.02
_BATCH_RECORDS = 1000
_MAX_BUFFERED_RECORDS = 10_000  # per partition, while the merge waits for another partition


def read_history(
    config: Config,
    since: float | None = None,
    until: float | None = None,
    task: str | None = None,
    on_read: Callable[[], None] = lambda: None,
) -> Generator[EventOrDeadLetter]:
    """Yield the events whose event time is from `since` to `until`, merged by event time.

    `task` selects a task and its subtasks. An event without a valid time gets its arrival time. `on_read` is called
    before each poll. Raises `BrokerError`.
    """
    partitions = _list_input_partitions(config)
    options = {"group.id": f"{config.kafka.group}-history", "fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}
    try:
        with closing(TopicReader(config.kafka, options, fail_on_error=True)) as reader:
            buffers = _PartitionBuffers(reader, partitions, since, on_read)
            streams = [
                _parse_messages(buffers.read_messages(partition), config, since, until, task)
                for partition in partitions
            ]
            yield from merge_by_time(streams, config)
    except KafkaException as error:
        raise BrokerError(f"cannot read from Kafka at {config.kafka.brokers}: {error.args[0].str()}") from None


def _parse_messages(
    messages: Iterator[Message], config: Config, since: float | None, until: float | None, task_id: str | None
) -> Iterator[EventOrDeadLetter]:
    zone, masker = config.zone, Masker(config.mask, config.drop_content)
    start_time, end_time = since or 0, math.inf if until is None else until
    for message in messages:
        value, arrival_time = message.value() or b"", max(0, message.timestamp()[1] / 1000)
        try:
            event = parse_event(value)
        except InvalidEventError as error:
            if value.strip() and task_id is None and start_time <= arrival_time <= end_time:
                source = f"{message.topic()}:{message.partition()}:{message.offset()}"
                yield build_dead_letter(value, str(error), source, masker)
            continue
        event_time = get_event_time(event, zone, arrival_time, arrival_time)
        if start_time <= event_time <= end_time and (task_id is None or task_id in (event.task_id, event.root_id)):
            event.time = to_datetime(event_time)
            yield event


class _PartitionBuffers:
    """Splits one reader's records into an iterator per partition, which stops at the initial end offset."""

    def __init__(
        self, reader: TopicReader, partitions: list[PartitionId], since: float | None, on_read: Callable[[], None]
    ) -> None:
        self._reader, self._on_read = reader, on_read
        self._end_offsets = reader.get_end_offsets(partitions, _OFFSET_QUERY_TIMEOUT_S)
        """Has an entry only for the partitions that are not yet fully buffered."""
        self._buffers: dict[PartitionId, deque[Message]] = {partition: deque() for partition in partitions}
        self._paused_partitions: set[PartitionId] = set()
        if since is None or not self._can_seek_by_time(partitions):
            reader.assign_from_beginning(partitions)
        else:
            # An event can arrive any time after its event time, but at most `MAX_CLOCK_LEAD_S` before it.
            reader.assign_offsets(reader.get_offsets_at(partitions, since - MAX_CLOCK_LEAD_S, _OFFSET_QUERY_TIMEOUT_S))

    def read_messages(self, partition: PartitionId) -> Iterator[Message]:
        buffer = self._buffers[partition]
        while buffer or partition in self._end_offsets:
            if not buffer:
                self._fill_buffer(partition)
            while buffer:
                yield buffer.popleft()

    def _can_seek_by_time(self, partitions: list[PartitionId]) -> bool:
        """The embedded broker returns no offset for any timestamp, including 0."""
        offsets = self._reader.get_offsets_at(partitions, 0, _OFFSET_QUERY_TIMEOUT_S)
        return any(offset >= 0 for offset in offsets.values())

    def _fill_buffer(self, requested_partition: PartitionId) -> None:
        if requested_partition in self._paused_partitions:
            self._paused_partitions.remove(requested_partition)
            self._reader.resume_partition(requested_partition)
        deadline = time.monotonic() + READ_TIMEOUT_S
        while not self._buffers[requested_partition] and requested_partition in self._end_offsets:
            if time.monotonic() > deadline:
                raise build_timeout_error(requested_partition)
            self._on_read()
            for message in self._reader.poll_records(_BATCH_RECORDS, _POLL_TIMEOUT_S):
                self._buffer_message(message)
            for partition in self._end_offsets.keys() - self._reader.lagging_partitions:
                self._finish_partition(partition)

    def _buffer_message(self, message: Message) -> None:
        partition = get_partition_id(message)
        if (message.offset() or 0) >= self._end_offsets.get(partition, 0):
            self._finish_partition(partition)
            return
        buffer = self._buffers[partition]
        buffer.append(message)
        if len(buffer) > _MAX_BUFFERED_RECORDS:
            self._pause_partition(partition)

    def _finish_partition(self, partition: PartitionId) -> None:
        self._end_offsets.pop(partition, None)
        self._pause_partition(partition)

    def _pause_partition(self, partition: PartitionId) -> None:
        if partition not in self._paused_partitions:
            self._paused_partitions.add(partition)
            self._reader.pause_partition(partition)


def _list_input_partitions(config: Config) -> list[PartitionId]:
    admin = ClusterAdmin(config.kafka)
    topics = list(dict.fromkeys((config.kafka.topics.steps, config.kafka.topics.tasks)))
    # An unauthorized topic is absent from the metadata like a missing one, so its events would be silently omitted.
    if acl_error := next(admin.find_acl_errors(dict.fromkeys(topics, ("Read",))), None):
        raise BrokerError(acl_error)
    partitions = [(topic, index) for topic in topics for index in range(admin.partition_counts.get(topic, 0))]
    if not partitions:
        raise BrokerError(f"Kafka at {config.kafka.brokers} shows no topic {' or '.join(topics)}")
    return partitions
