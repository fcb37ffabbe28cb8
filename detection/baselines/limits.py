"""Computes limits that a task type's successful runs exceed at a given rate, from a window of such runs."""

import math
import struct
from collections.abc import Sequence
from functools import partial
from statistics import median_high
from typing import NamedTuple

MIN_WINDOW = 500
_MIN_TAIL_SIZE = 2
_MAX_EXTRAPOLATION_FACTOR = 2
_TIMEOUT_GAP_FRACTION = 0.25
_SAMPLE_FORMAT = struct.Struct("<4I")
pack_sample = _SAMPLE_FORMAT.pack
"""Takes the fields of `RunMeasures`. A window is a concatenation of the results, oldest first."""

type Columns = Sequence[Sequence[int]]
"""For each field of `RunMeasures`, its value in each run."""


class RunMeasures(NamedTuple):
    """The measures of one run, or the limit of each measure."""

    repeats: float = 0
    """The most repeats and errors among 16 consecutive steps, or the length of an unmistakable streak."""
    effort: float = 0
    steps: float = 0
    sub_tasks: float = 0


def get_calibration_size(false_alarm_rate: float) -> int:
    """Return the smallest sample count whose maximum is exceeded at no more than `false_alarm_rate`."""
    return math.ceil(1 / false_alarm_rate) - 1


def trim_window(window: bytearray, capacity: int) -> None:
    del window[: -_SAMPLE_FORMAT.size * capacity]


def get_window_capacity(false_alarm_rate: float) -> int:
    return max(MIN_WINDOW, math.ceil(_MIN_TAIL_SIZE / false_alarm_rate))


def unpack_columns(window: bytearray) -> Columns:
    column_count = len(RunMeasures._fields)
    values = struct.unpack(f"<{len(window) // _SAMPLE_FORMAT.size * column_count}I", window)
    return [values[index::column_count] for index in range(column_count)]


def compute_limits(columns: Columns, false_alarm_rate: float, floors: RunMeasures) -> RunMeasures:
    """Return limits such that a new run exceeds any of them with a probability of about `false_alarm_rate`.

    A new run exceeds the k-th largest of n samples with a probability of k / (n + 1), for any distribution. The
    measures share the rate, so k is the largest rank at which few enough samples are in the top k of any measure.
    A value up to its floor in `floors` raises no alert, and so takes no share. `columns` must have at least
    `get_calibration_size` samples.
    """
    max_outlier_count = max(1, int(false_alarm_rate * (len(columns[0]) + 1)))
    tails = [sorted(column, reverse=True)[: max_outlier_count + 1] for column in columns]
    # For each sample in a tail, the smallest k at which it is an outlier. Tied samples become outliers together.
    outlier_ranks: dict[int, int] = {}
    for column, tail, floor in zip(columns, tails, floors, strict=True):
        for value in set(tail):
            if value > max(tail[-1], floor):
                index, tie_count = -1, tail.count(value)
                rank = tail.index(value) + tie_count
                for _ in range(tie_count):
                    index = column.index(value, index + 1)
                    outlier_ranks[index] = min(rank, outlier_ranks.get(index, rank))
    excess_ranks = sorted(outlier_ranks.values())[max_outlier_count:]
    rank = max(1, excess_ranks[0] - 1) if excess_ranks else max_outlier_count
    return RunMeasures(*(tail[rank - 1] for tail in tails))


def extrapolate_limits(columns: Columns, timeout_columns: Columns, false_alarm_rate: float) -> RunMeasures:
    """Estimate the limits from `columns` with too few samples for `compute_limits`.

    In an exponential distribution, the maximum of n samples grows with ln(n + 1), and a quantile with ln(1 / rate).
    `timeout_columns` has the runs that timed out, which show where the distribution is truncated.
    """
    factor = min(_MAX_EXTRAPOLATION_FACTOR, math.log(1 / false_alarm_rate) / math.log(len(columns[0]) + 1))
    return RunMeasures(*map(partial(_extrapolate_limit, factor=factor), columns, timeout_columns, strict=True))


def _extrapolate_limit(values: Sequence[int], timeout_values: Sequence[int], factor: float) -> float:
    cutoff = median_high(timeout_values) if timeout_values else math.inf
    largest_values = sorted(values)[-2:]
    # A single success at the cutoff was probably cut off too, and would hide every run that is.
    largest = next((value for value in reversed(largest_values) if value < cutoff), None)
    if largest is None:
        return largest_values[-1] * factor
    return min(largest * factor, largest + _TIMEOUT_GAP_FRACTION * (cutoff - largest))
