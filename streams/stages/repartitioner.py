"""Forwards each event that arrives on the wrong partition to its root task's partition, exactly once."""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec import DecodeError

from haltwire.streams.runtime.envelopes import RepartitionedEvent, decode_repartitioned_event, encode_msgpack
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.stages.base import Stage


class Repartitioner:
    """The sender and the receiver for one task partition.

    Once it has forwarded to a partition, it keeps sending that partition its watermark. A new owner sends the others
    an infinite one: after a loss of state, they would otherwise wait forever for an earlier owner's to advance.
    """

    def __init__(self, stage: Stage, input_partition: InputPartition, partition_count: int) -> None:
        self.flushed_sources: set[str] = set()
        """The sources whose first flush with the present `partition_count` has been read."""
        self._stage, self._metadata, self._input_partition = stage, stage.metadata, input_partition
        self._partition_count = partition_count
        self._unsent: defaultdict[int, list[bytes]] = defaultdict(list)
        self._watermark_interval_s = math.ceil(partition_count / 4)
        self._next_watermark_at = 0.0

    @property
    def source_watermark(self) -> float:
        """The lowest watermark of the partitions that forward to this one, or `inf` if none does."""
        return float(min(self._metadata.rows.get("source_clocks", {}).values(), default=math.inf))

    @property
    def watermark(self) -> float:
        """Every event for this partition that arrived on another before this time has been received."""
        return min(self._input_partition.watermark, self.source_watermark)

    def add_event(self, target_partition: int, event: RepartitionedEvent) -> None:
        self._unsent[target_partition].append(encode_msgpack(event))

    def flush(self, now: float, watermark: float) -> None:
        """Send the buffered events, and periodically send `watermark` to every known target partition."""
        known_targets = self._metadata.rows.get("forwards_to", [])
        if self._unsent.keys() - known_targets:
            known_targets = self._metadata.put("forwards_to", sorted({*known_targets, *self._unsent}))
        is_first, targets = not self._next_watermark_at, list(self._unsent)
        if now >= self._next_watermark_at:
            targets, self._next_watermark_at = known_targets, now + self._watermark_interval_s
        for target in targets:
            self._send_items(target, self._unsent.pop(target, []), watermark)
        if is_first:
            for target in set(range(self._partition_count)) - {self._input_partition.partition}:
                self._send_items(target, [], watermark if target in known_targets else math.inf)

    def read_events(self, fetch: Fetch) -> Iterator[tuple[RepartitionedEvent, int]]:
        """Yield the events in `fetch`, deduplicated by their original offsets, and record each source's watermark.

        Each comes with the partition count by which its source routed it.
        """
        metadata = self._metadata
        for envelope, _ in self._stage.read_envelopes(self._input_partition, fetch):
            for item in envelope.items:
                try:
                    event = decode_repartitioned_event(item)
                except DecodeError as error:
                    self._stage.report_error(self._input_partition.topic, error, fetch.fetched_at)
                    continue
                if event.offset > metadata.rows.get(event.input_id, -1):
                    metadata.put(event.input_id, event.offset)
                    yield event, envelope.partition_count
            if not envelope.items and envelope.partition_count == self._partition_count:
                self.flushed_sources.add(envelope.source)
            watermarks = metadata.rows.get("source_clocks", {}) | {envelope.source: envelope.watermark}
            metadata.put("source_clocks", {source: time for source, time in watermarks.items() if time < math.inf})

    def _send_items(self, target_partition: int, items: list[bytes], watermark: float) -> None:
        self._stage.send_envelopes(self._input_partition.topic, target_partition, items, watermark=watermark)
