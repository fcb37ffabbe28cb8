"""Decides between no action, an alert and a halt, by comparing a task with its type's `Baseline`.

A halted task never succeeds, so halts would hide the runs from which a higher limit is learnt. Two things prevent
that. A halt needs `HALT_MARGIN` times a limit, so runs just above the limit finish. And after `MAX_CENSORED_RUNS`
halts the type is probed: tasks run up to a multiple of the limit, until one of them does not succeed. If that one
was halted, the next probe uses the next of `PROBE_MARGINS`, so that a larger change is learnt too.
"""

from enum import IntEnum
from typing import NamedTuple

from haltwire.detection.task import Task
from haltwire.schemas.detectors import StepAnomalySettings
from haltwire.schemas.status_records import Baseline

UNMISTAKABLE_STREAK = 20
"""This many repeats and errors with no progress between them are a loop for every task type."""
HALT_MARGIN = 1.25
PROBE_MARGINS = (4, 8, 16)
MAX_CENSORED_RUNS = 10
MIN_EFFORT_SAMPLES = 5
MIN_SUB_TASK_THRESHOLD = 10
"""A tree of up to this many sub-tasks is never an anomaly, even if its type usually has none."""
NO_BASELINE = Baseline(task_type="", median_steps=0, samples=0)


class Verdict(IntEnum):
    """The values are stored in checkpoints, so they must not change."""

    NONE = 0
    ALERT = 1
    PROBE = 2
    """An alert whose halt is deferred because the type is being probed."""
    LEARNT_HALT = 3
    """A halt that a higher learnt limit would have prevented."""
    HALT = 4

    @property
    def is_halt(self) -> bool:
        return self >= Verdict.LEARNT_HALT


class LoopSignal(NamedTuple):
    """The evidence of a loop at one step."""

    repeats: int = 0
    """The repeats and errors among the recent steps, or 0 if no rule holds."""
    effort: int = 0
    """The task's effort, or 0 if too little of it is wasted."""
    is_exact_cycle: bool = False
    is_conclusive: bool = False
    """Whether the loop is unmistakable, or has reached a threshold that the user set."""
    step_count: int = 0
    """The number of steps that `effort` covers."""


def evaluate_loop(signal: LoopSignal, baseline: Baseline) -> Verdict:
    if signal.is_conclusive:
        return Verdict.HALT
    effort_ratio = signal.effort / max(1, baseline.effort_limit) if baseline.limit_samples >= MIN_EFFORT_SAMPLES else 0
    if signal.repeats <= baseline.repeat_limit and effort_ratio <= 1:
        return Verdict.NONE
    has_excess_repeats = signal.repeats > HALT_MARGIN * baseline.repeat_limit
    if baseline.is_calibrated:
        # A job that is only larger than usual has its type's usual effort per step, so the limit scales with it.
        length_ratio = max(1, signal.step_count / max(1, baseline.step_limit))
        is_halt_justified = has_excess_repeats or effort_ratio > HALT_MARGIN * length_ratio
    else:
        is_halt_justified = has_excess_repeats and signal.is_exact_cycle
    if not is_halt_justified:
        return Verdict.ALERT
    return Verdict.PROBE if baseline.probe_margin and effort_ratio <= baseline.probe_margin else Verdict.LEARNT_HALT


def evaluate_step_count(task: Task, baseline: Baseline, settings: StepAnomalySettings) -> Verdict:
    if not baseline.median_steps or baseline.samples < settings.min_samples:
        return Verdict.NONE
    return _evaluate_count(
        task.step_count, baseline.median_steps * settings.factor, baseline.step_limit, baseline, settings
    )


def evaluate_sub_task_count(task: Task, baseline: Baseline, settings: StepAnomalySettings) -> Verdict:
    if baseline.limit_samples < settings.min_samples:
        return Verdict.NONE
    floor = max(MIN_SUB_TASK_THRESHOLD, baseline.median_sub_tasks * settings.factor)
    return _evaluate_count(task.sub_task_count, floor, baseline.sub_task_limit, baseline, settings)


def _evaluate_count(count: int, floor: float, limit: int, baseline: Baseline, settings: StepAnomalySettings) -> Verdict:
    if count <= floor:
        return Verdict.NONE
    if "factor" in settings.model_fields_set:
        return Verdict.HALT
    if count <= limit:
        return Verdict.NONE
    if not baseline.is_calibrated or count <= HALT_MARGIN * limit:
        return Verdict.ALERT
    # The sub-task limit is 0 for a type that has never delegated, so `floor` also bounds a probe.
    return Verdict.PROBE if count <= baseline.probe_margin * (limit or floor) else Verdict.LEARNT_HALT
