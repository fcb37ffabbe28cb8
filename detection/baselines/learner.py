"""Learns each task type's `Baseline` from its successful tasks: the median step count, and the calibrated limits."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from statistics import median

from msgspec import Struct, field

from haltwire.detection.baselines.limits import (
    RunMeasures,
    compute_limits,
    extrapolate_limits,
    get_calibration_size,
    get_window_capacity,
    pack_sample,
    trim_window,
    unpack_columns,
)
from haltwire.detection.baselines.regressions import LoopRegression
from haltwire.detection.detector import DetectionContext, FleetDetector
from haltwire.detection.detectors.loop_policy import MAX_CENSORED_RUNS, PROBE_MARGINS, UNMISTAKABLE_STREAK, Verdict
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.schemas.detectors import Detectors, StepAnomalySettings
from haltwire.schemas.records import Alert
from haltwire.schemas.status_records import Baseline
from haltwire.state.table import Table

MAX_TASK_TYPES = 10_000
_MAX_TIMEOUT_SAMPLES = 10
_REFRESHES_PER_WINDOW = 5
"""The limits of a calibrated type are recomputed this often, and after each run that exceeds one."""


class TypeHistory(Struct, array_like=True):
    in_arrival_order: list[int] = []
    in_sorted_order: list[int] = []
    published_median: float = 0
    samples: bytearray = field(default_factory=bytearray)
    """The `RunMeasures` of the recent successful tasks, packed."""
    timeout_samples: bytearray = field(default_factory=bytearray)
    """The same for the last tasks that timed out before the type was calibrated."""
    limits: RunMeasures = RunMeasures()
    median_sub_tasks: float = 0
    limits_sample_count: int = 0
    limits_rate: float = 0
    samples_until_refresh: int = 0
    censored_run_count: int = 0
    """The tasks that were halted on a learnt limit since a task beyond such a limit last failed by itself."""
    probe_index: int = 0
    """The index in `PROBE_MARGINS` of the current or next probe."""
    regression: LoopRegression = field(default_factory=LoopRegression)

    @property
    def is_calibrated(self) -> bool:
        return self.limits_sample_count > 0 and self.limits_sample_count >= get_calibration_size(self.limits_rate)


class BaselineLearner(FleetDetector[StepAnomalySettings]):
    """Publishes a `Baseline` status record for each type, which `Loop` and `StepAnomaly` read in the task stage."""

    def __init__(self, name: str, context: DetectionContext) -> None:
        super().__init__(name, context)
        self.table: Table[TypeHistory] = Table(TypeHistory)
        self._detector_settings = context.config.map_detector_settings(lambda settings: settings)

    def on_task_ended(self, message: TaskEnded, now: float) -> None:
        # A task that reported no steps and no sub-tasks is not a sample.
        outcome = message.outcome if message.step_count or message.sub_task_count else None
        if not (outcome in ("success", "timeout") or message.halt_verdict):
            return
        task_type = message.partition_key
        history, settings = self.table.rows.get(task_type) or TypeHistory(), self._detector_settings[task_type]
        if evicted := self.table.put_newest(task_type, history, MAX_TASK_TYPES):
            self.output.delete_status(Baseline, evicted[0])
            evicted[1].regression.resolve_alert(self.output, message.time)
        if outcome == "success":
            has_changed = message.step_count > 0 and _update_median(history, message.step_count, settings.step_anomaly)
            has_changed |= _add_success(history, message, settings)
            if message.peak_repeats or history.regression.looping_run_bits:
                history.regression.record_success(message, settings, self.output)
        else:
            has_changed = outcome == "timeout" and _add_timeout(history, message, settings)
            has_changed |= message.halt_verdict > 0 and _update_censored_count(history, message)
        if has_changed:
            self.output.put_status(_build_baseline(task_type, history))

    def expire_rows(self, now: float) -> None:
        for task_type, history in self.table.rows.items():
            regression = history.regression
            if regression.alert and regression.is_alert_expired(self._detector_settings[task_type], now):
                regression.resolve_alert(self.output, now)
                self.table.touch(task_type)

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return (history.regression.alert for history in self.table.rows.values())


def _update_median(history: TypeHistory, step_count: int, settings: StepAnomalySettings) -> bool:
    """Return whether the median or its sample count changed."""
    window, sorted_window = history.in_arrival_order, history.in_sorted_order
    previous_size, previous_median = len(window), history.published_median
    window.append(step_count)
    insort(sorted_window, step_count)
    while len(window) > settings.window and len(window) > settings.min_samples:
        del sorted_window[bisect_left(sorted_window, window.pop(0))]
    size = len(sorted_window)
    if size < settings.min_samples:
        return False
    history.published_median = (sorted_window[size // 2] + sorted_window[(size - 1) // 2]) / 2
    return history.published_median != previous_median or size != previous_size


def _get_measures(message: TaskEnded) -> tuple[int, int, int, int]:
    """Return the fields of `RunMeasures`. A plain tuple is several times faster to build."""
    return message.peak_repeats, message.step_count + message.wasted_effort, message.step_count, message.sub_task_count


def _add_success(history: TypeHistory, message: TaskEnded, settings: Detectors) -> bool:
    """Return whether the limits or their sample count changed."""
    repeats, effort, steps, sub_tasks = _get_measures(message)
    if repeats < UNMISTAKABLE_STREAK:
        history.samples += pack_sample(repeats, effort, steps, sub_tasks)
    elif history.is_calibrated:
        # An unmistakable loop takes its share of the rate, but never raises a limit above the other runs' maximum.
        history.samples += pack_sample(*map(max, unpack_columns(history.samples)))
    else:
        return False
    history.samples_until_refresh -= 1
    repeat_limit, effort_limit, step_limit, sub_task_limit = history.limits
    is_within_limits = (
        repeats <= repeat_limit and effort <= effort_limit and steps <= step_limit and sub_tasks <= sub_task_limit
    )
    if is_within_limits and history.samples_until_refresh > 0 and history.limits_rate == settings.loop.false_alarm_rate:
        return False
    return _refresh_limits(history, settings)


def _add_timeout(history: TypeHistory, message: TaskEnded, settings: Detectors) -> bool:
    """Return whether the limits changed."""
    if history.is_calibrated:
        return False
    history.timeout_samples += pack_sample(*_get_measures(message))
    trim_window(history.timeout_samples, _MAX_TIMEOUT_SAMPLES)
    return bool(history.samples) and _refresh_limits(history, settings)


def _refresh_limits(history: TypeHistory, settings: Detectors) -> bool:
    """Return whether the limits or their sample count changed."""
    rate, factor = settings.loop.false_alarm_rate, settings.step_anomaly.factor
    previous_state = history.limits, history.median_sub_tasks, history.limits_sample_count, history.limits_rate
    trim_window(history.samples, get_window_capacity(rate))
    repeat_column, *_, sub_task_column = columns = unpack_columns(history.samples)
    sample_count = history.limits_sample_count = len(repeat_column)
    history.limits_rate, history.median_sub_tasks = rate, median(sub_task_column)
    if history.is_calibrated:
        floors = RunMeasures(0, 0, history.published_median * factor, history.median_sub_tasks * factor)
        history.limits = compute_limits(columns, rate, floors)
        history.samples_until_refresh = sample_count // _REFRESHES_PER_WINDOW
    else:
        history.limits = extrapolate_limits(columns, unpack_columns(history.timeout_samples), rate)
        history.samples_until_refresh = 0
    history.regression.update_reference(max(repeat_column), sample_count)
    return previous_state != (history.limits, history.median_sub_tasks, sample_count, rate)


def _update_censored_count(history: TypeHistory, message: TaskEnded) -> bool:
    """Count a task beyond the halt threshold that did not succeed. Return whether probing started or stopped."""
    was_probing = history.censored_run_count >= MAX_CENSORED_RUNS
    is_stopped = message.outcome in ("halted", "aborted")
    if message.halt_verdict != Verdict.PROBE:
        history.censored_run_count += is_stopped
    elif was_probing:
        history.censored_run_count = 0
        history.probe_index = (history.probe_index + 1) % len(PROBE_MARGINS) if is_stopped else 0
    return was_probing != (history.censored_run_count >= MAX_CENSORED_RUNS)


def _build_baseline(task_type: str, history: TypeHistory) -> Baseline:
    limits = history.limits
    return Baseline(
        task_type=task_type,
        median_steps=history.published_median,
        samples=len(history.in_sorted_order),
        median_sub_tasks=history.median_sub_tasks,
        limit_samples=history.limits_sample_count,
        repeat_limit=min(int(limits.repeats), UNMISTAKABLE_STREAK - 1),
        effort_limit=int(limits.effort),
        step_limit=int(limits.steps),
        sub_task_limit=int(limits.sub_tasks),
        is_calibrated=history.is_calibrated,
        probe_margin=PROBE_MARGINS[history.probe_index] if history.censored_run_count >= MAX_CENSORED_RUNS else 0,
    )
