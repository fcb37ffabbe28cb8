"""Reads the identity and the offset ranges of the engine's topics. Every method blocks, and raises `BrokerError`."""

import ctypes
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition, Uuid
from confluent_kafka.admin import OffsetSpec, TopicDescription  # type: ignore[attr-defined]

from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.clients import create_admin_client
from haltwire.streams.kafka.topic_reader import READ_TIMEOUT_S, PartitionId, TopicReader, build_timeout_error
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.runtime.input_partition import RecordFingerprint, compute_fingerprint

_REQUEST_TIMEOUT_S = 3
_NULL_TOPIC_ID = "A" * 22


class TopicIdentity(NamedTuple):
    id: str
    """Changes when the topic is recreated. Empty if the broker has no topic ids, as before Kafka 2.8."""
    partition_count: int


class ClusterView(NamedTuple):
    identities: dict[str, TopicIdentity]
    """By name, for the topics that exist."""
    offline_topics: set[str]
    """The topics of which a partition has no leader."""


class TopicMonitor:
    def __init__(self, kafka: Kafka, topics: TopicCatalog) -> None:
        self._kafka, self._names, self._is_embedded = kafka, list(topics.get_specs()), topics.is_on_embedded_broker
        self._admin = create_admin_client(kafka, {"allow.auto.create.topics": False, "reconnect.backoff.max.ms": 1000})

    def describe_topics(self) -> ClusterView:
        self._admin.poll(0)  # discards queued connection errors
        try:
            return self._list_embedded_topics() if self._is_embedded else self._describe_topics()
        except KafkaException as error:
            raise BrokerError(f"cannot describe the topics at {self._kafka.brokers}: {error.args[0].str()}") from None

    def get_offset_ranges(self, partitions: Collection[PartitionId]) -> dict[PartitionId, range]:
        specs = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
        starts, ends = (self._list_offsets(partitions, spec) for spec in specs)
        return {partition: range(starts[partition], ends[partition]) for partition in partitions}

    def find_offset_after(self, partition: PartitionId, timestamp_ms: int) -> int | None:
        """Return the first offset whose record has a later timestamp than `timestamp_ms`, if there is one."""
        offset = self._list_offsets([partition], OffsetSpec.for_timestamp(timestamp_ms + 1))[partition]
        return offset if offset >= 0 else None

    def read_fingerprints(self, offsets: Mapping[PartitionId, int]) -> dict[PartitionId, RecordFingerprint]:
        """Return the fingerprint of each partition's first record at or after its offset, if there is one."""
        fingerprints: dict[PartitionId, RecordFingerprint] = {}
        deadline = time.monotonic() + READ_TIMEOUT_S
        with closing(TopicReader(self._kafka, {"max.partition.fetch.bytes": 2**16})) as reader:
            reader.assign_offsets(offsets)
            while pending_partitions := reader.lagging_partitions - fingerprints.keys():
                if time.monotonic() > deadline:
                    raise build_timeout_error(min(pending_partitions))
                for message in reader.poll_records(1, 0.05):
                    if (partition := (message.topic() or "", message.partition() or 0)) not in fingerprints:
                        offset, timestamp_ms = message.offset() or 0, message.timestamp()[1]
                        fingerprints[partition] = compute_fingerprint(offset, timestamp_ms, message.value())
                        reader.pause_partition(partition)
        return fingerprints

    def read_latest_values(self, partition: PartitionId) -> dict[str, bytes]:
        """Read a partition of a compacted topic to its end."""
        values: dict[str, bytes] = {}
        deadline = time.monotonic() + READ_TIMEOUT_S
        with closing(TopicReader(self._kafka)) as reader:
            reader.assign_from_beginning([partition])
            while reader.lagging_partitions:
                if messages := reader.poll_records(100, 0.05):
                    deadline = time.monotonic() + READ_TIMEOUT_S
                elif time.monotonic() > deadline:
                    raise build_timeout_error(partition)
                for message in messages:
                    key = (message.key() or b"").decode(errors="replace")
                    if (value := message.value()) is None:
                        values.pop(key, None)
                    else:
                        values[key] = value
        return values

    def _describe_topics(self) -> ClusterView:
        view = ClusterView({}, set())
        futures = self._admin.describe_topics(TopicCollection(self._names), request_timeout=_REQUEST_TIMEOUT_S)
        for name, future in futures.items():
            if (error := future.exception()) and error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                continue
            topic = future.result()
            topic_id = _pop_topic_id(topic)
            view.identities[name] = TopicIdentity("" if topic_id == _NULL_TOPIC_ID else topic_id, len(topic.partitions))
            if not all(partition.leader and partition.leader.id >= 0 for partition in topic.partitions):
                view.offline_topics.add(name)
        return view

    def _list_embedded_topics(self) -> ClusterView:
        """The embedded broker has no controller, which `describe_topics` requires."""
        topics = self._admin.list_topics(timeout=_REQUEST_TIMEOUT_S).topics
        names = [name for name in self._names if name in topics]
        return ClusterView({name: TopicIdentity("", len(topics[name].partitions)) for name in names}, set())

    def _list_offsets(self, partitions: Collection[PartitionId], spec: OffsetSpec) -> dict[PartitionId, int]:
        if not partitions:
            return {}
        requests = {TopicPartition(*partition): spec for partition in partitions}
        try:
            futures = self._admin.list_offsets(requests, request_timeout=_REQUEST_TIMEOUT_S)
            return {(tp.topic, tp.partition): future.result().offset for tp, future in futures.items()}
        except KafkaException as error:
            raise BrokerError(f"cannot list offsets at {self._kafka.brokers}: {error.args[0].str()}") from None


def _pop_topic_id(topic: TopicDescription) -> str:
    """Return the id, and release the reference to it that confluent-kafka leaks (as of 2.17).

    A worker describes every topic once a second, so the leak would be over 100 MB a day.
    """
    topic_id, unshared_id = vars(topic).pop("topic_id"), Uuid(0, 0)
    if sys.getrefcount(topic_id) == sys.getrefcount(unshared_id) + 1:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(topic_id))
    return str(topic_id)
