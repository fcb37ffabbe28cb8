"""The processing times that a stage supplies to its processor."""

import math
from dataclasses import dataclass, field

from haltwire.detection.outages import Outages
from haltwire.detection.task import Task

HISTORIC_AGE_S = 300
"""At the first start, only an event older than this is historic."""


@dataclass(slots=True)
class InputClock:
    """A stage writes the fields. A replay leaves their defaults, so that it runs on event time alone."""

    first_start_time: float = -math.inf
    """When the partition was first processed by any worker."""
    processing_time: float = -math.inf
    forwarded_until: float = math.inf
    """Other partitions have forwarded every event that arrived before this time."""
    outages: Outages = field(default_factory=Outages)

    def is_historic(self, task: Task, event_time: float) -> bool:
        """Whether the task's latest event both arrived and occurred before the partition's first start."""
        return task.last_arrival_time < self.first_start_time and event_time < self.first_start_time - HISTORIC_AGE_S
