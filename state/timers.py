"""A priority queue with at most one timer for each key."""

import math
from collections.abc import Mapping
from heapq import heappop, heappush

_MAX_EXCESS_ENTRIES = 10_000

type Timer = tuple[float, str]
"""A deadline and its key."""


class TimerQueue:
    """Pops timers in the order of `(deadline, key)`.

    Deletion is lazy: a cancelled or replaced timer stays in the heap until it reaches the top or the heap is rebuilt.
    """

    __slots__ = ("_heap", "deadlines", "next_deadline")

    def __init__(self, deadlines: Mapping[str, float] | None = None) -> None:
        self.deadlines = dict(deadlines or {})
        """The deadline of each key that has a timer. Read-only for callers."""
        self.next_deadline = math.inf
        """A lower bound on all deadlines. It may be that of a cancelled timer, until a pop passes it."""
        self._rebuild_heap()

    def schedule_timer(self, key: str, deadline: float) -> None:
        """Set the timer of `key`, unless it is already set to `deadline` or earlier."""
        if deadline < self.deadlines.get(key, math.inf):
            self.reschedule_timer(key, deadline)

    def reschedule_timer(self, key: str, deadline: float) -> None:
        """Set the timer of `key`, replacing any existing one."""
        self.deadlines[key] = deadline
        heappush(self._heap, (deadline, key))
        if deadline < self.next_deadline:
            self.next_deadline = deadline
        if len(self._heap) > 2 * len(self.deadlines) + _MAX_EXCESS_ENTRIES:
            self._rebuild_heap()

    def cancel_timer(self, key: str) -> None:
        self.deadlines.pop(key, None)

    def pop_due(self, now: float = math.inf) -> Timer | None:
        """Remove and return the earliest timer with `deadline <= now`. By default, the earliest of all."""
        heap = self._heap
        while heap and heap[0][0] <= now:
            deadline, key = timer = heappop(heap)
            self.next_deadline = heap[0][0] if heap else math.inf
            if self.deadlines.get(key) == deadline:
                del self.deadlines[key]
                return timer
        return None

    def pop_before(self, watermark: float) -> Timer | None:
        """Remove and return the earliest timer with `deadline < watermark`."""
        return self.pop_due(math.nextafter(watermark, -math.inf)) if self.next_deadline < watermark else None

    def _rebuild_heap(self) -> None:
        self._heap: list[Timer] = sorted((deadline, key) for key, deadline in self.deadlines.items())
        self.next_deadline = self._heap[0][0] if self._heap else math.inf
