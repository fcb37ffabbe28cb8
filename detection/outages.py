"""The periods in which agents could not reach a partition. A task's silence during them is not a stall."""

import math

from msgspec import Struct

_MAX_INTERVALS = 100


class Outages(Struct):
    intervals: list[tuple[float, float]] = []
    """Disjoint start and end times, in order."""
    input_lost_at: float = 0
    """Any event before this time may have been lost, so a task that has had none since may have ended."""

    def add_interval(self, start: float, end: float) -> None:
        """Add an interval that starts no earlier than the previous one."""
        if self.intervals and start <= self.intervals[-1][1]:
            previous_start, previous_end = self.intervals.pop()
            start, end = min(start, previous_start), max(end, previous_end)
        self.intervals = [*self.intervals[1 - _MAX_INTERVALS :], (start, end)]

    def merge_outages(self, other: Outages) -> None:
        intervals, self.intervals = sorted(self.intervals + other.intervals), []
        for interval in intervals:
            self.add_interval(*interval)
        self.input_lost_at = max(self.input_lost_at, other.input_lost_at)

    def compute_deadline(self, start: float, timeout_s: float) -> float:
        """As `add_uptime`, but `inf` if input since `start` may have been lost."""
        return math.inf if self.input_lost_at and start <= self.input_lost_at else self.add_uptime(start, timeout_s)

    def add_uptime(self, start: float, uptime_s: float) -> float:
        """Return the time at which the partition has been available for `uptime_s` since `start`."""
        deadline = start + uptime_s
        if self.intervals and start < self.intervals[-1][1]:
            for outage_start, outage_end in self.intervals:
                if outage_start <= deadline and outage_end > start:
                    deadline += outage_end - max(outage_start, start)
        return deadline
