"""The stored history of one task type's extractions from one site."""

from bisect import insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec import Struct, field

from haltwire.detection.flapping import FlapDamper
from haltwire.schemas.records import Alert

MAX_SERIES = 6
MIN_RUN_LENGTH = 3
"""This many extractions in a row must be abnormal to begin an incident, and normal to end one."""
_MAX_RECENT, _MAX_BASELINE = 30, 120
_MAX_NORMAL_FRACTION = 1 / 3
_MAX_EVIDENCE_TASKS = 10


class Extraction(Struct, array_like=True, gc=False):
    time: float
    value: int
    task_id: str
    result_hash: int
    page_hash: int


_get_time = attrgetter("time")


class Series(Struct, array_like=True):
    """Extractions that are comparable with each other."""

    baseline: list[int] = []
    """The values before `recent`."""
    recent: list[Extraction] = []
    """Ordered by event time, since partitions interleave."""
    max_value: int = 0
    """An upper bound on all values."""

    @property
    def last_time(self) -> float:
        return self.recent[-1].time if self.recent else 0

    def add_extraction(self, extraction: Extraction, *, is_baseline_frozen: bool) -> None:
        recent = self.recent
        if recent and extraction.time < recent[-1].time:
            insort(recent, extraction, key=_get_time)
        else:
            recent.append(extraction)
        if extraction.value > self.max_value:
            self.max_value = extraction.value
        if len(recent) > _MAX_RECENT:
            oldest = recent.pop(0)
            if not is_baseline_frozen:
                self.baseline.append(oldest.value)
                del self.baseline[:-_MAX_BASELINE]

    def list_values(self, excluded_count: int = 0) -> list[int]:
        """Return the values of all but the last `excluded_count` extractions."""
        return self.baseline + [extraction.value for extraction in self.recent[: len(self.recent) - excluded_count]]

    def iterate_suffixes(self, is_abnormal: Callable[[int], bool]) -> Iterator[tuple[int, list[Extraction]]]:
        """Yield the length and the abnormal extractions of each suffix of `recent` that has few normal ones."""
        abnormal: list[Extraction] = []
        for length, extraction in enumerate(reversed(self.recent), 1):
            normal_count = length - len(abnormal) - 1
            if is_abnormal(extraction.value):
                abnormal.append(extraction)
                if length > MIN_RUN_LENGTH and normal_count <= length * _MAX_NORMAL_FRACTION:
                    yield length, abnormal
            elif normal_count >= len(abnormal):
                return

    def list_task_ids(self) -> list[str]:
        return list(dict.fromkeys(extraction.task_id for extraction in self.recent))[-_MAX_EVIDENCE_TASKS:]


class Incident(Struct, array_like=True, gc=False):
    """A period in which one series is abnormal. No series learns from it."""

    started_at: float
    last_abnormal_at: float
    is_intermittent: bool
    """Whether it includes a normal extraction. More of them are then needed to end it."""
    normal_count: int = 0
    """The normal extractions since the last abnormal one."""


class ExtractionHistory(Struct, array_like=True):
    series: dict[str, Series] = {}
    updated_at: float = 0
    alert: Alert | None = None
    damper: FlapDamper = field(default_factory=FlapDamper)
    incident: Incident | None = None
    incident_series_key: str | None = None
    reference: float = 0
    """The value by which the extractions of `incident_series_key` are judged. Both outlast the incident."""
    past_periods: list[tuple[float, float]] = []
    """The start and the end of the last incidents."""
    excerpt: tuple[int, str] = (0, "")
    """The hash and the masked text of the last result that occurred repeatedly."""
