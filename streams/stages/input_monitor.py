"""Reports lost and blocked input to the fleet stage, which fires `input_lost`."""

import logging
from collections.abc import Iterable

from haltwire.common.formatting import format_duration
from haltwire.common.kafka import compute_partition
from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY, InputLost
from haltwire.detection.input_losses import BLOCKED_REPORT_INTERVAL_S
from haltwire.streams.kafka.publisher import Publisher
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.runtime.envelopes import Envelope, SequencedMessage, encode_msgpack
from haltwire.streams.runtime.input_partition import InputPartition
from haltwire.streams.runtime.serialization import encode_json

log = logging.getLogger(__name__)

MAX_TRANSACTION_S = 300
"""An open transaction that blocks a partition for longer is reported. A producer's default timeout is 60 s."""
MAX_UNANSWERED_S = 60
"""A partition that answers no fetch for longer, while the group coordinator does answer, is reported."""
_LOSS_REPORT_INTERVAL_S = 10


class InputMonitor:
    def __init__(self, stage_name: str, topics: TopicCatalog, publisher: Publisher) -> None:
        # A source of its own, with no epoch: a report must not be fenced, or change what is known of the stage.
        self._source = f"{stage_name}/monitor"
        self._topics, self._publisher = topics, publisher
        self._next_check_at = 0.0
        self._fetching_since: dict[str, float] = {}
        """By topic, since when the worker has held its lease and has been fetching without a pause."""
        self._next_report_at: dict[tuple[str, bool], float] = {}

    def report_loss(self, topic: str, description: str, now: float, spend_since: float | None = None) -> None:
        """`description` follows the topic's name. Spend from `spend_since` on is marked incomplete."""
        affects_spend = spend_since is not None
        if now >= self._next_report_at.get((topic, affects_spend), 0):
            self._next_report_at[topic, affects_spend] = now + _LOSS_REPORT_INTERVAL_S
            log.error("the topic %s %s", topic, description)
            since = now if spend_since is None else max(spend_since, 0)
            self._send_report(InputLost(SPEND_PARTITION_KEY, now, topic, description, since, affects_spend))

    def check_inputs(self, input_partitions: Iterable[InputPartition], now: float, *, affects_spend: bool) -> None:
        if now < self._next_check_at:
            return
        if now > self._next_check_at + BLOCKED_REPORT_INTERVAL_S:  # there are no calls without the lease
            self._fetching_since.clear()
        self._next_check_at = now + BLOCKED_REPORT_INTERVAL_S
        for topic in self._publisher.drain_oversized_topics():
            is_spend_path = topic in (self._topics.forwarded, self._topics.fleet)
            description = "rejected a record of haltwire's as too large; its max.message.bytes must be 1 MB or more"
            self.report_loss(topic, description, now, now if is_spend_path else None)
        for partition in input_partitions:
            if not partition.can_fetch or partition.topic not in self._fetching_since:
                self._fetching_since[partition.topic] = now
            if blockage := self._describe_blockage(partition, now):
                since = min(partition.blocked_since, now)
                self._send_report(
                    InputLost(SPEND_PARTITION_KEY, now, partition.topic, blockage, since, affects_spend, True)
                )

    def has_unserved_partitions(self, topic: str) -> bool:
        return self._topics.actual_partition_counts.get(topic, 0) > self._topics.partition_counts[topic]

    def _describe_blockage(self, partition: InputPartition, now: float) -> str | None:
        if now > partition.blocked_since + MAX_TRANSACTION_S:
            return (
                f"cannot be read past offset {partition.end_offset} of partition {partition.partition}: "
                f"a producer's transaction has been open for over {format_duration(MAX_TRANSACTION_S)}"
            )
        if now > max(partition.last_response_time, self._fetching_since[partition.topic]) + MAX_UNANSWERED_S:
            return (
                f"cannot be read: partition {partition.partition} has not answered for over "
                f"{format_duration(MAX_UNANSWERED_S)}; check that it has a leader"
            )
        if partition.partition == 0 and self.has_unserved_partitions(partition.topic):
            count = self._topics.actual_partition_counts[partition.topic]
            return (
                f"has {count} partitions, of which only {self._topics.partition_counts[partition.topic]} are read: "
                f"raise the other topics of its stage to {count}, as `haltwire check --kafka` shows"
            )
        return None

    def _send_report(self, report: InputLost) -> None:
        topic = self._topics.fleet
        partition = compute_partition(report.partition_key, self._topics.partition_counts[topic])
        envelope = Envelope(self._source, [encode_json(SequencedMessage(report))])
        self._publisher.send_bytes(topic, None, encode_msgpack(envelope), partition)
