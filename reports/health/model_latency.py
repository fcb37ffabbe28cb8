"""Detects increases in model call latency, and attributes each to the model service or to one task type."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from statistics import median
from typing import NamedTuple

from haltwire.reports.formatting import format_list, format_seconds
from haltwire.reports.health.cohorts import CohortRuns
from haltwire.reports.health.models import ModelSeries
from haltwire.reports.runs import ResourceUsage, Run
from haltwire.reports.stats import compute_rank_sum_z
from haltwire.schemas.records import to_datetime

_MIN_INCREASE_RATIO = 1.5
_MAX_STABLE_RATIO = 1.2
_MIN_TASKS = 5
_MIN_OVERLAP_RATIO = 0.6
"""Two increases are concurrent if their time ranges overlap by at least this share of their union."""
_CHART_POINTS, _CHART_LINES = 40, 6


class LatencyPoint(NamedTuple):
    """The averages of one task's calls to one model."""

    time: float
    seconds_per_call: float
    tokens_per_call: float
    call_count: int
    run: Run


@dataclass
class LatencySeries:
    cohort: str
    task_type: str
    model: str
    points: list[LatencyPoint]


@dataclass
class LatencyIncrease:
    series: LatencySeries
    before: list[LatencyPoint]
    during: list[LatencyPoint]

    def __post_init__(self) -> None:
        self.since, self.until = self.during[0].time, self.during[-1].time
        self.baseline_s, self.elevated_s = _compute_median_latency(self.before), _compute_median_latency(self.during)
        tokens_before, tokens_during = (
            median(point.tokens_per_call for point in points) for points in (self.before, self.during)
        )
        self.has_longer_outputs = (
            tokens_before > 0 and tokens_during / tokens_before * _MAX_STABLE_RATIO > self.elevated_s / self.baseline_s
        )

    def is_concurrent_with(self, other: LatencyIncrease) -> bool:
        overlap_s = min(self.until, other.until) - max(self.since, other.since)
        return overlap_s >= _MIN_OVERLAP_RATIO * (max(self.until, other.until) - min(self.since, other.since))


class Slowdown(NamedTuple):
    cause: str
    cohort: str
    text: str
    waste: dict[Run, ResourceUsage]


def build_series(cohorts: Sequence[CohortRuns]) -> list[LatencySeries]:
    """Build a series for each cohort and model. Both sides of a comparison use the same service, so they share one."""
    points_by_key: defaultdict[tuple[str, str, str], list[LatencyPoint]] = defaultdict(list)
    for cohort in cohorts:
        for run in cohort.finished_runs if any(model is not None for _, model in cohort.call_counts) else ():
            timed_stats = [
                stats for stats in run.action_stats.values() if stats.timed_call_count and stats.model is not None
            ]
            for model in {stats.model or "" for stats in timed_stats}:
                call_count, duration_s, output_tokens = 0, 0.0, 0
                for stats in timed_stats:
                    if stats.model == model:
                        call_count += stats.timed_call_count
                        duration_s += stats.timed_duration_s
                        output_tokens += stats.output_tokens
                if duration_s:
                    point = LatencyPoint(
                        run.start_time, duration_s / call_count, output_tokens / call_count, call_count, run
                    )
                    points_by_key[cohort.base_name, cohort.task_type, model].append(point)
    sorted_items = sorted(points_by_key.items(), key=lambda item: (-len(item[1]), item[0]))
    return [
        LatencySeries(*key, sorted(points, key=lambda point: point.time))
        for key, points in sorted_items
        if len(points) >= 2 * _MIN_TASKS
    ]


def find_slowdowns(all_series: list[LatencySeries], zone: tzinfo) -> Iterator[Slowdown]:
    increases = list(filter(None, map(_find_increase, all_series)))
    while increases:
        first = increases[0]
        concurrent = [
            increase for increase in increases if increase.is_concurrent_with(first) and not increase.has_longer_outputs
        ]
        task_types = sorted({increase.series.task_type or "(no task type)" for increase in concurrent})
        models = {increase.series.model for increase in (first, *concurrent)}
        stable_types = sorted(
            {series.task_type for series in all_series if series.model in models and _is_stable(series, first)}
        )
        if not first.has_longer_outputs and len(task_types) > max(1, len(stable_types)):
            scope_text = f"{len(task_types)} task types at once ({format_list(task_types)})"
            explanation = f"It rose in {scope_text}: it is the model service and not this skill."
            yield _build_slowdown("model_service", "", concurrent, explanation, zone)
        else:
            concurrent = [first]
            yield _build_slowdown(
                "model_time", first.series.cohort, concurrent, _describe_local_cause(first, stable_types), zone
            )
        increases = [increase for increase in increases if not any(increase is reported for reported in concurrent)]


def build_chart(all_series: list[LatencySeries]) -> list[ModelSeries]:
    lines = []
    for series in all_series[:_CHART_LINES]:
        group_size = max(_MIN_TASKS, math.ceil(len(series.points) / _CHART_POINTS))
        groups = [series.points[start : start + group_size] for start in range(0, len(series.points), group_size)]
        points = [(group[len(group) // 2].time, round(_compute_median_latency(group), 3)) for group in groups]
        lines.append(ModelSeries(series.cohort, series.model, points))
    return lines


def _compute_median_latency(points: Sequence[LatencyPoint]) -> float:
    return median([point.seconds_per_call for point in points])


def _find_range_above(points: list[LatencyPoint], threshold_s: float) -> tuple[int, int]:
    """Return the index range in which points above `threshold_s` most outnumber the rest (maximum subarray)."""
    best_sum, start, end, running_sum, candidate_start = 0, 0, 0, 0, _MIN_TASKS
    for index in range(_MIN_TASKS, len(points)):
        running_sum += 1 if points[index].seconds_per_call > threshold_s else -1
        if running_sum <= 0:
            running_sum, candidate_start = 0, index + 1
        elif running_sum > best_sum:
            best_sum, start, end = running_sum, candidate_start, index + 1
    return start, end


def _find_increase(series: LatencySeries) -> LatencyIncrease | None:
    """Return the range with the largest increase over the start of `series`, if it is significant."""
    points = series.points
    baseline_s = _compute_median_latency(points[: max(_MIN_TASKS, len(points) // 10)])
    start, end = _find_range_above(points, baseline_s * math.sqrt(_MIN_INCREASE_RATIO))
    if end > start:  # refine the boundaries with a threshold midway between the two latencies
        start, end = _find_range_above(points, math.sqrt(baseline_s * _compute_median_latency(points[start:end])))
    if end - start < _MIN_TASKS:
        return None
    increase = LatencyIncrease(series, points[:start], points[start:end])
    z_score = compute_rank_sum_z(
        *([point.seconds_per_call for point in part] for part in (increase.during, increase.before))
    )
    # A longer series has more candidate ranges, so the critical value grows with its length.
    critical_z = math.sqrt(2 * math.log(len(points)) + 6)
    is_large = increase.elevated_s >= _MIN_INCREASE_RATIO * increase.baseline_s
    return increase if is_large and z_score > critical_z else None


def _is_stable(series: LatencySeries, increase: LatencyIncrease) -> bool:
    before = [point for point in series.points if point.time < increase.since]
    during = [point for point in series.points if increase.since <= point.time <= increase.until]
    if min(len(before), len(during)) < _MIN_TASKS:
        return False
    return _compute_median_latency(during) < _MAX_STABLE_RATIO * _compute_median_latency(before)


def _describe_local_cause(increase: LatencyIncrease, stable_types: list[str]) -> str:
    if increase.has_longer_outputs:
        return "Its output tokens grew in proportion, so check the prompt."
    if stable_types:
        return f"It was stable for {format_list(stable_types)}, so check this skill."
    return "No other task type shows whether the cause is the skill or its provider."


def _build_slowdown(
    cause: str, cohort: str, increases: list[LatencyIncrease], explanation: str, zone: tzinfo
) -> Slowdown:
    since, until = (
        to_datetime(time).astimezone(zone)
        for time in (min(increase.since for increase in increases), max(increase.until for increase in increases))
    )
    period_text = (
        f"between {since:%b %d %H:%M} and {until:{'%H:%M' if since.date() == until.date() else '%b %d %H:%M'}}"
    )
    models = format_list(sorted({increase.series.model or "the model" for increase in increases}))
    baseline_s, elevated_s = (
        median(increase.baseline_s for increase in increases),
        median(increase.elevated_s for increase in increases),
    )
    waste = {
        point.run: ResourceUsage(duration_s=(point.seconds_per_call - increase.baseline_s) * point.call_count)
        for increase in increases
        for point in increase.during
        if point.seconds_per_call > increase.baseline_s
    }
    change_text = f"from {format_seconds(baseline_s)} to {format_seconds(elevated_s)}"
    text = f"A call to {models} went {change_text} {period_text}. {explanation}"
    return Slowdown(cause, cohort, text, waste)
