"""Reads manually assigned partitions. It joins no consumer group and commits no offsets."""

import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.admin import CONNECT_TIMEOUT_S, ClusterAdmin
from haltwire.streams.kafka.clients import create_consumer

READ_TIMEOUT_S = 30
"""How long a caller waits for the next record of a partition that it has not read to the end."""
_CLOSE_CHECK_INTERVAL_S = 0.2

type PartitionId = tuple[str, int]


class TopicReader:
    """Not thread-safe, except for `wait_for_message`. Offset queries raise `KafkaException`.

    `options` override the consumer's settings. With `fail_on_error`, `poll_records` also raises `KafkaException` for
    the consumer errors that it would otherwise leave to the client's retries.
    """

    def __init__(self, kafka: Kafka, options: Mapping[str, Any] | None = None, *, fail_on_error: bool = False) -> None:
        defaults = {
            "group.id": kafka.group,  # required by the client, although the group is never joined
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 100,
            "reconnect.backoff.max.ms": 1000,
        }
        self._consumer = create_consumer(kafka, {**defaults, **(options or {})})
        self._fail_on_error = fail_on_error
        self.lagging_partitions: set[PartitionId] = set()
        """The assigned partitions for which `poll_records` has not yet reached the end."""
        self._prefetched: list[Message] = []
        self._consume_lock = threading.Lock()
        self._is_closed = False

    def get_end_offsets(self, partitions: Iterable[PartitionId], timeout_s: float) -> dict[PartitionId, int]:
        get_watermarks = self._consumer.get_watermark_offsets
        return {partition: get_watermarks(TopicPartition(*partition), timeout_s)[1] for partition in partitions}

    def get_offset_range(self, partition: PartitionId, timeout_s: float) -> tuple[int, int]:
        """Return the offset of the first retained record, and the end offset."""
        return self._consumer.get_watermark_offsets(TopicPartition(*partition), timeout_s)

    def get_offsets_at(
        self, partitions: Iterable[PartitionId], timestamp: float, timeout_s: float
    ) -> dict[PartitionId, int]:
        """Return each partition's first offset at or after `timestamp`, which is negative if there is none."""
        queries = [TopicPartition(*partition, max(0, int(timestamp * 1000))) for partition in partitions]
        results = self._consumer.offsets_for_times(queries, timeout_s)
        return {(result.topic, result.partition): result.offset for result in results}

    def assign_offsets(self, start_offsets: Mapping[PartitionId, int]) -> None:
        self.lagging_partitions = set(start_offsets)
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in start_offsets.items()])

    def assign_from_beginning(self, partitions: Collection[PartitionId]) -> None:
        # Without the topic's metadata, the first offset query fails and is retried after 500 ms.
        for topic in {topic for topic, _ in partitions}:
            with suppress(KafkaException):
                self._consumer.list_topics(topic, CONNECT_TIMEOUT_S)
        self.assign_offsets(dict.fromkeys(partitions, OFFSET_BEGINNING))

    def poll_records(self, max_records: int, timeout_s: float = 0) -> list[Message]:
        """Return data records only. Raises `BrokerError` if the Kafka user may not read an assigned topic."""
        if not self._consume_lock.acquire(blocking=False):  # `wait_for_message` has received nothing yet
            return []
        try:
            messages, self._prefetched = self._prefetched + self._consumer.consume(max_records, timeout_s), []
        finally:
            self._consume_lock.release()
        records = []
        for message in messages:
            if error := message.error():
                self._handle_error(error, get_partition_id(message))
            else:
                records.append(message)
        return records

    def wait_for_message(self) -> None:
        """Block, in another thread, until `poll_records` has a message to handle or the reader is closed."""
        with self._consume_lock:
            while not (self._prefetched or self._is_closed):
                self._prefetched = self._consumer.consume(1, _CLOSE_CHECK_INTERVAL_S)

    def pause_partition(self, partition: PartitionId) -> None:
        self._consumer.pause([TopicPartition(*partition)])

    def resume_partition(self, partition: PartitionId) -> None:
        self._consumer.resume([TopicPartition(*partition)])

    def close(self) -> None:
        self._is_closed = True
        with self._consume_lock:
            self._consumer.close()

    def _handle_error(self, error: KafkaError, partition: PartitionId) -> None:
        if error.code() == KafkaError._PARTITION_EOF:
            self.lagging_partitions.discard(partition)
        elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise BrokerError(f"not authorized to read topic {partition[0]}")
        # The client looks up its group's coordinator, but reading does not need that to succeed.
        elif self._fail_on_error and error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise KafkaException(error)


def get_partition_id(message: Message) -> PartitionId:
    return message.topic() or "", message.partition() or 0


def get_partition_counts(kafka: Kafka, topics: Collection[str]) -> dict[str, int]:
    """Raises `BrokerError` if one of `topics` does not exist.

    It lists all topics, because a request that names one can make the broker create it and so hide a typo.
    """
    partition_counts = ClusterAdmin(kafka).partition_counts
    require_topics(kafka, topics, partition_counts)
    return {topic: partition_counts[topic] for topic in topics}


def require_topics(kafka: Kafka, topics: Collection[str], partition_counts: Mapping[str, int]) -> None:
    if missing_topics := [topic for topic in topics if topic not in partition_counts]:
        raise BrokerError(
            f"cannot find topic {missing_topics[0]} at {kafka.brokers}: "
            "is this the workers' configuration, and has `haltwire run` been started?"
        )


def list_partitions(kafka: Kafka, topics: Collection[str]) -> list[PartitionId]:
    """Raises `BrokerError` if one of `topics` does not exist."""
    partition_counts = get_partition_counts(kafka, topics)
    return [(topic, index) for topic, partition_count in partition_counts.items() for index in range(partition_count)]


def build_timeout_error(partition: PartitionId) -> BrokerError:
    topic, index = partition
    return BrokerError(f"timed out after {READ_TIMEOUT_S} s reading topic {topic}, partition {index}")
