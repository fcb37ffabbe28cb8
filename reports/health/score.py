"""Computes the four parts of the score. A part gets full points at its target, and proportionally fewer below it."""

import math
from collections import defaultdict

from haltwire.reports.formatting import format_seconds
from haltwire.reports.health.citations import Citations
from haltwire.reports.health.cohorts import CohortRuns
from haltwire.reports.health.issues import Issue
from haltwire.reports.health.models import Deduction, ScorePart
from haltwire.reports.runs import Run
from haltwire.reports.stats import apportion_total

WEIGHTS = {"reliability": 50, "latency": 15, "efficiency": 20, "loop_health": 15}
_CAP_AT_ZERO_RATE = {"reliability": 0, "latency": 70, "efficiency": 70, "loop_health": 0}
_MAX_UNCAPPED_SHORTFALL = 0.1
"""A part that misses its target by a larger fraction caps the whole score, so that the other parts cannot hide it."""


def compute_score(parts: list[ScorePart]) -> int | None:
    return min(sum(part.points for part in parts), *(part.score_cap for part in parts)) if parts else None


def compute_score_parts(cohort: CohortRuns, issues: list[Issue], citations: Citations) -> list[ScorePart]:
    task_count, step_count = len(cohort.finished_runs), sum(run.step_count for run in cohort.finished_runs)
    has_loop_data = step_count or any(issue.score_part == "loop_health" for issue in issues)
    measures = {
        "reliability": (task_count, "of tasks succeeded"),
        "latency": (len(cohort.durations_s), f"of tasks took at most {format_seconds(cohort.slow_threshold_s)}"),
        "efficiency": (step_count, "of steps were not wasted"),
        "loop_health": (task_count if has_loop_data else 0, "of tasks had no loop or step anomaly"),
    }
    weights = apportion_total(100, [weight if measures[name][0] else 0 for name, weight in WEIGHTS.items()])
    parts = []
    for (name, (sample_size, measure)), max_points in zip(measures.items(), weights, strict=True):
        target: float = getattr(cohort.targets, name)
        part_issues = [issue for issue in issues if issue.score_part == name]
        amounts = (
            _count_wasted_steps(part_issues) if name == "efficiency" else [len(issue.waste) for issue in part_issues]
        )
        rate = max(0, 1 - sum(amounts) / sample_size) if sample_size else None
        # Round the deduction up, so that full points imply that the target was met.
        shortfall = 0 if rate is None else max(0, 1 - rate / target)
        lost_points = math.ceil(round(max_points * shortfall, 6))
        cap_range = 100 - _CAP_AT_ZERO_RATE[name] if shortfall > _MAX_UNCAPPED_SHORTFALL else 0
        score_cap = 100 - math.ceil(round(cap_range * shortfall, 6))
        deductions = [
            Deduction(
                issue.cause, issue.title, points, **citations.cite_runs(issue.waste, issue.select_steps, min_traces=1)
            )
            for issue, points in zip(part_issues, apportion_total(lost_points, amounts), strict=True)
            if points
        ]
        deductions.sort(key=lambda deduction: (-deduction.points, -len(deduction.task_ids)))
        parts.append(
            ScorePart(name, max_points - lost_points, max_points, rate, target, measure, deductions, score_cap)
        )
    return parts


def _count_wasted_steps(issues: list[Issue]) -> list[float]:
    """Return the wasted steps of each issue. A run wastes at most its step count, and earlier issues count first."""
    attributed_steps: defaultdict[Run, float] = defaultdict(float)
    amounts = []
    for issue in issues:
        amount = 0.0
        for run, usage in issue.waste.items():
            steps = min(usage.step_count, run.step_count - attributed_steps[run])
            attributed_steps[run] += steps
            amount += steps
        amounts.append(round(amount, 6))
    return amounts
