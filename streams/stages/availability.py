"""Records the outages of a task partition: the times when no worker served it, or the broker did not respond."""

from collections.abc import Collection
from typing import Any

import msgspec

from haltwire.detection.outages import Outages
from haltwire.state.table import Table
from haltwire.streams.runtime.input_partition import WATERMARK_DELAY_S, InputPartition

_MIN_OUTAGE_S = 3
_MIN_GRACE_S, _MAX_GRACE_S = 10, 30
"""Agents retry with exponential backoff, so an outage is extended by its own duration, within these limits."""
_STORE_INTERVAL_S = 10
"""A crash counts as an outage from the last stored time, which may delay a stall by this much."""


class AvailabilityTracker:
    def __init__(self, metadata: Table[Any], inputs: Collection[InputPartition]) -> None:
        self._outages: Outages | None = None
        self._metadata, self._inputs = metadata, inputs
        self._available_at = self._held_watermark = 0.0

    @property
    def outages(self) -> Outages:
        """Loaded on first use, which follows the restore of `metadata`."""
        if self._outages is None:
            self._outages = msgspec.convert(self._metadata.rows.get("outages", {}), Outages)
        return self._outages

    def rebuild_state(self, now: float) -> None:
        rows = self._metadata.rows
        self._available_at = self._available_at or rows.get("available_at") or rows.get("last_event") or now

    def check_availability(self, now: float, *, has_unserved_partitions: bool) -> None:
        """Call before input is processed, and at least every second while the worker holds its lease."""
        if (duration_s := now - self._available_at) > _MIN_OUTAGE_S:
            self.outages.add_interval(self._available_at, now + min(max(duration_s, _MIN_GRACE_S), _MAX_GRACE_S))
            self._store_outages()
        if not has_unserved_partitions:
            response_time = min(partition.last_response_time for partition in self._inputs)
            self._available_at = max(self._available_at, response_time)
        if self._available_at >= self._metadata.rows.get("available_at", 0) + _STORE_INTERVAL_S:
            self.store_available_time()

    def store_available_time(self) -> None:
        self._metadata.put("available_at", self._available_at)

    def record_input_loss(self, now: float) -> None:
        self.outages.input_lost_at = now
        self._store_outages()

    def merge_outages(self, outages: Outages) -> None:
        """Add those of a partition from which tasks have moved to this one."""
        self.outages.merge_outages(outages)
        self._store_outages()

    def is_recovering(self, now: float) -> bool:
        """Whether agents may still be holding events from an outage."""
        return bool(self.outages.intervals) and now < self.outages.intervals[-1][1]

    def hold_watermark(self, watermark: float) -> float:
        """Return `watermark`, or its previous value during the grace period, so that no timer skips the outage."""
        start, end = self.outages.intervals[-1] if self.outages.intervals else (0, 0)
        if watermark >= end or watermark < max(start, end - _MAX_GRACE_S - 2 * WATERMARK_DELAY_S):
            self._held_watermark = watermark
        else:  # a new owner has no previous value
            self._held_watermark = max(self._held_watermark, start - WATERMARK_DELAY_S)
        return self._held_watermark

    def _store_outages(self) -> None:
        self._metadata.put("outages", msgspec.to_builtins(self.outages))
