"""One task partition's share of each windowed rule, as running totals for each group and time bucket."""

from bisect import bisect_left
from collections import Counter, defaultdict
from functools import reduce
from operator import iadd

from msgspec import Struct

from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import WATERMARK_PARTITION_KEY, GroupLimitReached, WindowBucket, WindowTotals
from haltwire.detection.rules.window_measures import (
    MAX_GROUPS,
    Sample,
    WindowMeasure,
    create_measures,
    get_measure_key,
    get_sample_time,
)
from haltwire.state.table import Table

_EXPIRY_INTERVAL_S = 10
_LATE_INPUT_S = 60


class PartialWindow(Struct, array_like=True, gc=False):
    buckets: dict[int, WindowBucket] = {}
    last_arrival_time: float = 0


class WindowAggregator:
    def __init__(self, context: DetectionContext) -> None:
        self.table: Table[PartialWindow] = Table(PartialWindow)
        self.measures = create_measures(context.config.rules)
        self.pending_samples: defaultdict[str, list[list[Sample]]] = defaultdict(list)
        """By row key: runs of samples, each sorted by time. `flush_totals` merges them into `table`."""
        self._output, self._clock = context.output, context.clock
        self._group_counts: Counter[str] = Counter()
        self._next_expiry_time = 0.0

    def rebuild_state(self) -> None:
        for key in [key for key in self.table.rows if get_measure_key(key) not in self.measures]:
            self.table.pop(key)
        self._group_counts = Counter(map(get_measure_key, self.table.rows))

    def flush_totals(self) -> None:
        """Emit the totals of each changed bucket. Call before each checkpoint."""
        full_measures: dict[str, Sample] = {}
        for key, runs in self.pending_samples.items():
            if runs[0][0].time >= self._next_expiry_time:
                self._expire_groups(runs[0][0].time)
            measure = self.measures[get_measure_key(key)]
            if window := self.table.rows.get(key) or self._create_group(key, measure):
                for index, samples in _split_by_bucket(measure, runs):
                    self._add_to_bucket(key, window, measure, index, samples)
            else:
                full_measures[measure.key] = runs[-1][-1]
        self.pending_samples.clear()
        for key, sample in full_measures.items():
            is_historic = self._clock.is_historic(sample.task, sample.time)
            self._output.messages.append(
                GroupLimitReached(WATERMARK_PARTITION_KEY, sample.arrival_time, key, is_historic)
            )

    def _create_group(self, key: str, measure: WindowMeasure) -> PartialWindow | None:
        if self._group_counts[measure.key] >= MAX_GROUPS:
            return None
        self._group_counts[measure.key] += 1
        return self.table.put(key, PartialWindow())

    def _add_to_bucket(
        self, key: str, window: PartialWindow, measure: WindowMeasure, index: int, samples: list[Sample]
    ) -> None:
        bucket = window.buckets.get(index)
        if bucket is None:
            oldest_index = measure.get_oldest_index(max(window.buckets, default=index))
            if index < oldest_index:
                return
            bucket = WindowBucket()
            window.buckets = {other: totals for other, totals in window.buckets.items() if other >= oldest_index}
            window.buckets[index] = bucket
        measure.add_samples(bucket, samples)
        latest = samples[-1]
        window.last_arrival_time = max(window.last_arrival_time, latest.arrival_time)
        self.table.touch(key)
        # The message has a copy, since a replay passes it to the fleet processor without serializing it.
        totals = WindowBucket(bucket.count, bucket.total, bucket.task_ids, bucket.histogram.copy())
        is_historic = self._clock.is_historic(latest.task, latest.time)
        self._output.messages.append(
            WindowTotals(WATERMARK_PARTITION_KEY, latest.time, key, totals, latest.arrival_time, is_historic)
        )

    def _expire_groups(self, time: float) -> None:
        self._next_expiry_time = time + _EXPIRY_INTERVAL_S
        for key, window in list(self.table.rows.items()):
            measure = self.measures[get_measure_key(key)]
            if window.last_arrival_time + measure.window_s + _LATE_INPUT_S < time:
                self.table.pop(key)
                self._group_counts[measure.key] -= 1


def _split_by_bucket(measure: WindowMeasure, runs: list[list[Sample]]) -> list[tuple[int, list[Sample]]]:
    """Return the samples of each bucket, by ascending index, and with the latest sample last."""
    runs.sort(key=lambda run: run[-1].time)
    last_index = measure.get_bucket_index(runs[-1][-1].time)
    if min([run[0].time for run in runs]) >= last_index * measure.bucket_s:  # the usual case outside a backlog
        return [(last_index, reduce(iadd, runs, []))]
    parts_by_index = defaultdict(list)
    for run in runs:
        start = 0
        while start < len(run):
            index = measure.get_bucket_index(run[start].time)
            end = bisect_left(run, (index + 1) * measure.bucket_s, start + 1, key=get_sample_time)
            parts_by_index[index].append(run[start:end])
            start = end
    return [
        (index, reduce(iadd, sorted(parts, key=lambda part: part[-1].time)))
        for index, parts in sorted(parts_by_index.items())
    ]
