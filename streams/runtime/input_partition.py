"""The offsets and the watermark of one partition of one input topic."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_64_hexdigest

WATERMARK_DELAY_S = 2
"""The watermark of a caught-up input trails processing time by this much."""
_MAX_BUFFERED_RECORDS = 10_000
_MAX_BUFFERED_BYTES = 4 * 2**20


class KafkaRecord(Protocol):
    offset: int
    timestamp: int
    """Milliseconds since the epoch."""
    value: bytes | None


@dataclass(slots=True)
class Fetch:
    """The result of one fetch from one partition."""

    records: Sequence[KafkaRecord]
    next_offset: int
    """More than the last record's offset plus one if transaction markers follow that record."""
    fetched_at: float
    size_bytes: int = 0
    """The decoded size of `records`."""


class RecordFingerprint(NamedTuple):
    """Tells whether a topic still holds a record that was read from it."""

    offset: int
    timestamp_ms: int
    value_hash: str


def compute_fingerprint(offset: int, timestamp_ms: int, value: bytes | None) -> RecordFingerprint:
    return RecordFingerprint(offset, timestamp_ms, xxh3_64_hexdigest(value or b""))


class _PendingWatermark(NamedTuple):
    """The watermark may advance on `time` once the stage has processed every record before `offset`."""

    offset: int
    time: float


class InputPartition:
    def __init__(self, stage: str, topic: str, partition: int) -> None:
        self.stage, self.topic, self.partition = stage, topic, partition
        self.id = topic, partition
        self.processed_offset = 0
        """The stage has processed every record before this offset."""
        self.received_offset = 0
        """Every record before this offset has been passed to `Stage.process_fetch`."""
        self.fetched_offset = 0
        self.end_offset: int | None = None
        """The end of the readable records: the broker's last stable offset."""
        self.log_end_offset = 0
        """Greater than `end_offset` while a producer's transaction is open."""
        self.blocked_since = math.inf
        """Since when an open transaction has held `end_offset` at its value."""
        self.fingerprint: RecordFingerprint | None = None
        """Of a recently processed record."""
        self.is_paused = False
        """Set by the stage, so that nothing is fetched."""
        self.last_response_time = 0.0
        self.watermark = 0.0
        """The stage has processed every record with an earlier arrival time."""
        self._buffered_fetches: deque[tuple[int, int, RecordFingerprint]] = deque()
        """The next offset, the size and the last record of each fetch that is not fully processed."""
        self._buffered_bytes = 0
        self._pending_watermark: _PendingWatermark | None = None

    @property
    def lag(self) -> int:
        return max(0, self.log_end_offset - self.processed_offset)

    @property
    def is_caught_up(self) -> bool:
        """Whether the stage has received every record up to the last reported `end_offset`."""
        return self.end_offset is not None and self.received_offset >= self.end_offset

    @property
    def is_buffer_full(self) -> bool:
        buffered_count = self.fetched_offset - self.processed_offset
        return buffered_count >= _MAX_BUFFERED_RECORDS or self._buffered_bytes >= _MAX_BUFFERED_BYTES

    @property
    def can_fetch(self) -> bool:
        return not (self.is_paused or self.is_buffer_full)

    def seek(self, offset: int) -> None:
        self.processed_offset = self.received_offset = self.fetched_offset = offset

    def restore_fingerprint(self, stored: Sequence[Any] | None) -> RecordFingerprint | None:
        self.fingerprint = RecordFingerprint(*stored) if stored else None
        return self.fingerprint

    def mark_fetched(self, fetch: Fetch) -> None:
        self.fetched_offset = fetch.next_offset
        if fetch.records:
            record = fetch.records[-1]
            fingerprint = compute_fingerprint(record.offset, record.timestamp, record.value)
            self._buffered_fetches.append((fetch.next_offset, fetch.size_bytes, fingerprint))
            self._buffered_bytes += fetch.size_bytes

    def update_end_offset(self, end_offset: int, response_time: float, log_end_offset: int = 0) -> None:
        """Record the offsets in the fetch response received at `response_time`, and advance the watermark."""
        if log_end_offset <= end_offset:
            self.blocked_since = math.inf
        elif end_offset != self.end_offset or self.blocked_since == math.inf:
            self.blocked_since = response_time
        self.end_offset, self.log_end_offset = end_offset, max(end_offset, log_end_offset)
        if response_time > self.last_response_time:
            # This response may have waited in a socket buffer while the process was suspended, but its request was
            # sent after the previous response. So `log_end_offset` covers every record that had arrived by that time.
            if self.last_response_time and self._pending_watermark is None:
                self._pending_watermark = _PendingWatermark(self.log_end_offset, self.last_response_time)
            self.last_response_time = response_time
        self._apply_pending_watermark()

    def mark_processed(self, offset: int, earliest_arrival: float = 0) -> None:
        """Record that a batch ending before `offset` is processed. `earliest_arrival` is its minimum arrival time."""
        self.processed_offset = offset
        while self._buffered_fetches and self._buffered_fetches[0][0] <= offset:
            _, size_bytes, self.fingerprint = self._buffered_fetches.popleft()
            self._buffered_bytes -= size_bytes
        self.watermark = max(self.watermark, earliest_arrival - WATERMARK_DELAY_S)
        self._apply_pending_watermark()

    def _apply_pending_watermark(self) -> None:
        if self._pending_watermark and self.processed_offset >= self._pending_watermark.offset:
            self.watermark = max(self.watermark, self._pending_watermark.time - WATERMARK_DELAY_S)
            self._pending_watermark = None
