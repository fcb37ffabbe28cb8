"""The measures of windowed rules. Each is kept in time buckets that can be added across partitions."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from haltwire.common.formatting import format_count, format_duration
from haltwire.common.money import NANO_PER_USD
from haltwire.detection.fleet_messages import WindowBucket
from haltwire.detection.task import Task
from haltwire.schemas.records import derive_id
from haltwire.schemas.settings.rules import Rule

MAX_GROUPS = 1000
"""The number of groups that each rule may have at one time."""
_BUCKETS_PER_WINDOW = 60
_BIN_RATIO = 1.05
"""The ratio of a histogram bin's bounds. Its geometric midpoint is within 2.5% of every duration in it."""
_BINS_PER_SIDE = 300
_MAX_TASK_IDS = 3


class Sample(Struct, gc=False):
    """What one event adds to the windows that it matches."""

    time: float
    arrival_time: float
    task: Task
    labels: dict[str, str]
    error: bool | str | None
    duration_s: float | None
    cost_nano_usd: int
    token_count: int


get_sample_time = attrgetter("time")


class WindowMeasure:
    """The window and the measure of one rule. This base class counts steps.

    A bucket's `count` and `total` decide exactly whether the threshold is crossed.
    """

    value_prefix = ""
    is_additive = True
    """Whether the value of an empty window is 0. Otherwise it has no value."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.window_s = rule, rule.over or 0
        self.bucket_s = max(1, int(self.window_s // _BUCKETS_PER_WINDOW))
        self.bucket_count = int(self.window_s // self.bucket_s)
        if rule.below and self.is_additive:  # round the window up, since a shorter one would have too small a sum
            self.bucket_count = math.ceil(self.window_s / self.bucket_s) + 1
        self.key = f"{rule.name}/{derive_id(sorted(rule.matchers), rule.by, rule.over, *self._list_key_inputs())}"
        """Prefixes the keys of its rows. It changes with each setting that invalidates them."""

    def get_bucket_index(self, time: float) -> int:
        return int(time // self.bucket_s)

    def list_indexes(self, end_time: float) -> range:
        """Return the buckets of the window that ends at `end_time`. The newest is incomplete."""
        end_index = self.get_bucket_index(end_time) + 1
        return range(end_index - self.bucket_count, end_index)

    def get_oldest_index(self, newest_index: int) -> int:
        """Return the oldest bucket to retain. A second window is retained for input that arrives late."""
        return newest_index - 2 * self.bucket_count

    def add_samples(self, bucket: WindowBucket, samples: list[Sample]) -> None:
        self._update_bucket(bucket, len(samples), len(samples), samples)

    def is_breached(self, count: int, total: int) -> bool:
        if count < self.rule.min_steps or not (count or self.is_additive):
            return False
        return self._compare_with_threshold(count, total)

    def compute_value(self, count: int, total: int, buckets: Iterable[WindowBucket] = ()) -> float:
        return total

    def format_value(self, value: float) -> str:
        return format_count(round(value), "step") if float(value).is_integer() else f"{value:g} steps"

    def _compare_with_threshold(self, count: int, total: int) -> bool:
        value = self.compute_value(count, total)
        return value < self.rule.threshold if self.rule.below else value > self.rule.threshold

    def _list_key_inputs(self) -> tuple[object, ...]:
        return (self.rule.measure,)

    @staticmethod
    def _update_bucket(bucket: WindowBucket, count: int, total: int, examples: list[Sample]) -> None:
        bucket.count += count
        bucket.total += total
        if examples:
            task_ids = bucket.task_ids + [sample.task.id for sample in examples[-_MAX_TASK_IDS:]]
            bucket.task_ids = task_ids[-_MAX_TASK_IDS:]


class _ErrorRate(WindowMeasure):
    is_additive = False

    def add_samples(self, bucket: WindowBucket, samples: list[Sample]) -> None:
        errors = [sample for sample in samples if sample.error]
        self._update_bucket(bucket, len(samples), len(errors), errors)

    def compute_value(self, count: int, total: int, buckets: Iterable[WindowBucket] = ()) -> float:
        return total / count

    def format_value(self, value: float) -> str:
        return f"{value * 100:.3g}% errors"


class _Cost(WindowMeasure):
    def add_samples(self, bucket: WindowBucket, samples: list[Sample]) -> None:
        examples = [sample for sample in samples[-_MAX_TASK_IDS:] if sample.cost_nano_usd]
        self._update_bucket(bucket, len(samples), sum([sample.cost_nano_usd for sample in samples]), examples)

    def compute_value(self, count: int, total: int, buckets: Iterable[WindowBucket] = ()) -> float:
        return total / NANO_PER_USD

    def format_value(self, value: float) -> str:
        return f"${value:,.2f}" if value >= 0.1 else f"${value:.2g}"


class _Tokens(WindowMeasure):
    def add_samples(self, bucket: WindowBucket, samples: list[Sample]) -> None:
        examples = [sample for sample in samples[-_MAX_TASK_IDS:] if sample.token_count]
        self._update_bucket(bucket, len(samples), sum([sample.token_count for sample in samples]), examples)

    def format_value(self, value: float) -> str:
        return format_count(round(value), "token")


class _DurationPercentile(WindowMeasure):
    """The nearest-rank percentile. The threshold is a bin's bound, and `total` counts the durations beyond it."""

    is_additive = False

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._percent = int(rule.measure[1:3])
        self.value_prefix = f"a p{self._percent} duration of "
        exponents = range(-_BINS_PER_SIDE, _BINS_PER_SIDE)
        self._upper_bounds = [*(rule.threshold * _BIN_RATIO**exponent for exponent in exponents), math.inf]
        # A duration equal to the threshold is neither above nor below it, so it belongs to the healthy side.
        self._find_bin = bisect_right if rule.below else bisect_left
        self._find_bin_end = bisect_left if rule.below else bisect_right

    def add_samples(self, bucket: WindowBucket, samples: list[Sample]) -> None:
        durations = sorted([sample.duration_s for sample in samples if sample.duration_s is not None])
        histogram, start, slow_count = bucket.histogram, 0, 0
        while start < len(durations):  # once for each bin, since there are far fewer bins than samples
            bin_index = self._find_bin(self._upper_bounds, durations[start])
            end = self._find_bin_end(durations, self._upper_bounds[bin_index], start)
            histogram[bin_index] = histogram.get(bin_index, 0) + end - start
            if bin_index > _BINS_PER_SIDE:
                slow_count += end - start
            start = end
        examples = [max(samples, key=lambda sample: sample.duration_s or 0)] if slow_count else []
        self._update_bucket(bucket, len(durations), slow_count, examples)

    def compute_value(self, count: int, total: int, buckets: Iterable[WindowBucket] = ()) -> float:
        histogram: Counter[int] = Counter()
        for bucket in buckets:
            histogram.update(bucket.histogram)
        bin_indexes = sorted(histogram)
        cumulative_counts = list(accumulate(histogram[bin_index] for bin_index in bin_indexes))
        bin_index = bin_indexes[bisect_left(cumulative_counts, self._get_rank(count))]
        return float(self.rule.threshold * _BIN_RATIO ** (bin_index - _BINS_PER_SIDE - 0.5)) if bin_index else 0

    def format_value(self, value: float) -> str:
        return f"{value:.3g}s" if value < 100 else format_duration(value)

    def _compare_with_threshold(self, count: int, total: int) -> bool:
        return (count - total >= self._get_rank(count)) == bool(self.rule.below)

    def _get_rank(self, count: int) -> int:
        return -(-count * self._percent // 100)

    def _list_key_inputs(self) -> tuple[object, ...]:
        return "duration_s", self.rule.above, self.rule.below


_MEASURE_TYPES = {"count": WindowMeasure, "error_rate": _ErrorRate, "cost_usd": _Cost, "tokens": _Tokens}


def create_measures(rules: Iterable[Rule]) -> dict[str, WindowMeasure]:
    """Return the measure of each enabled rule that has a window, by `WindowMeasure.key`."""
    measures = (
        _MEASURE_TYPES.get(rule.measure, _DurationPercentile)(rule) for rule in rules if rule.over and rule.enabled
    )
    return {measure.key: measure for measure in measures}


def get_measure_key(row_key: str) -> str:
    """A row key is a measure's key and the group's `by` values, joined by newlines, which no masked value contains."""
    return row_key.partition("\n")[0]
