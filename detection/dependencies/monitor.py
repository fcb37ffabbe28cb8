"""The `dependency_failing` alert: one CUSUM test for each tool and model, over the calls of all tasks."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct, field

from haltwire.common.formatting import format_count, truncate_text
from haltwire.detection.dependencies.error_signatures import UNAVAILABLE, count_tasks_by_signature
from haltwire.detection.dependencies.retries import build_labels
from haltwire.detection.detector import DetectionContext, FleetDetector
from haltwire.detection.flapping import FlapDamper
from haltwire.detection.fleet_messages import CallTotals, DependencyFailed, DependencyTotals
from haltwire.detection.statistics import (
    NEARLY_ALWAYS_RATE,
    OutcomeCounts,
    compute_log_likelihood_ratio,
    compute_weights,
    scale_odds,
)
from haltwire.schemas.detectors import DependencyFailingSettings
from haltwire.schemas.records import Alert, to_datetime
from haltwire.schemas.status_records import FailingDependency
from haltwire.state.table import Table

MAX_DEPENDENCIES = 5000
BASELINE_CALLS = 10_000
_MIN_BASELINE_RATE, _MIN_ELEVATED_RATE, _ODDS_RATIO = 0.01, 0.3, 8
_MIN_RESET_CALLS = 100
_MAX_FAILURES, _MAX_FAILURES_PER_TASK, _MAX_ERRORS = 100, 3, 5
_MAX_SIGNATURES = 40
_MAX_RELIABLE_RATE = 0.1
_MIN_THROTTLED_RATE = 2 / 3
_RECOVERY_SCORE, _RECOVERY_HOLD_S = 5, 300
_MAX_RECOVERED_RATE = 0.25
"""The rate to recover to, for a dependency that has no usable baseline."""
_STATUS_INTERVAL_S = 60
_COUNTER_RESET_S = 60
_IDLE_RETENTION_S = 8 * 86400


class DependencyState(Struct, array_like=True):
    sources: dict[str, tuple[CallTotals, float]] = {}
    """The latest totals of each task partition, with their arrival time."""
    baseline: OutcomeCounts = field(default_factory=OutcomeCounts)
    recent: OutcomeCounts = field(default_factory=OutcomeCounts)
    """The calls since `score` was last 0 or, while `alert` fires, those of the incident. Neither counts retries."""
    all_calls: OutcomeCounts = field(default_factory=OutcomeCounts)
    """Includes retries."""
    score: float = 0
    """The evidence of an elevated rate or, while `alert` fires, of recovery."""
    run_ids: list[str] = []
    """The `DependencyFailed.run_id` of each of the last failures."""
    errors: list[str] = []
    task_type: str = ""
    """The type of the last task that failed, whose settings apply."""
    updated_at: float = 0
    published_at: float = 0
    alert: Alert | None = None
    damper: FlapDamper = field(default_factory=FlapDamper)
    signatures: list[tuple[str, int]] = []
    """The task and the error signature of each of the last failures."""


class DependencyMonitor(FleetDetector[DependencyFailingSettings]):
    def __init__(self, name: str, context: DetectionContext) -> None:
        super().__init__(name, context)
        self.table: Table[DependencyState] = Table(DependencyState)

    def on_totals(self, source: str, message: DependencyTotals, now: float) -> None:
        for dependency, totals in message.totals.items():
            state = self._get_state(dependency, now)
            _apply_totals(state, source, totals, message.arrival_time)
            self._check_recovery(dependency, state, message.time)

    def on_failure(self, source: str, message: DependencyFailed, now: float) -> None:
        state = self._get_state(message.dependency, now)
        if not _apply_totals(state, source, message.totals, message.arrival_time):
            return
        if message.error:
            state.errors = [*state.errors[1 - _MAX_ERRORS :], message.error]
        state.task_type = message.task_type
        failure = message.run_id, message.error_signature
        state.signatures = [*(other for other in state.signatures[1 - _MAX_SIGNATURES :] if other != failure), failure]
        if state.alert:
            self._add_failure_to_incident(state, message)
        elif _add_failure(state, message.run_id) and self._is_failing(state):
            if message.time < state.damper.unhealthy_at + _RECOVERY_HOLD_S:
                return  # a lagging partition's share of an incident that is already over
            self._fire_alert(state, message)
            state.damper.record_firing(message.time)

    def expire_rows(self, now: float) -> None:
        for dependency, state in list(self.table.rows.items()):
            settings = self.get_settings(state.task_type)
            if state.alert:
                self._check_recovery(dependency, state, state.damper.unhealthy_at + now - state.updated_at)
            if state.alert and not settings.enabled:
                self._resolve_alert(dependency, state, now, "is no longer watched")
            elif state.alert and now > state.updated_at + settings.accept_after:
                self._resolve_alert(dependency, state, now, "is no longer called")
            elif (
                state.alert
                and now > state.alert.time.timestamp() + settings.accept_after
                and max(state.all_calls.rate, state.recent.rate) < NEARLY_ALWAYS_RATE
            ):
                state.baseline = state.recent
                self._resolve_alert(dependency, state, now, f"now has {state.recent.rate:.0%} failures as its baseline")
            elif not state.alert and now > state.updated_at + _IDLE_RETENTION_S:
                self.table.pop(dependency)

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return (state.alert for state in self.table.rows.values())

    def _get_state(self, dependency: str, now: float) -> DependencyState:
        state = self.table.rows.get(dependency) or DependencyState()
        state.updated_at = now
        if (evicted := self.table.put_newest(dependency, state, MAX_DEPENDENCIES)) and evicted[1].alert:
            self._resolve_alert(*evicted, now, "is no longer called")
        return state

    def _is_failing(self, state: DependencyState) -> bool:
        settings = self.get_settings(state.task_type)
        if _has_never_worked(state, settings.threshold) and len(set(state.run_ids)) >= 2 * settings.min_tasks:
            return _has_shared_error(state.signatures, settings.min_tasks)
        # The CUSUM treats the baseline rate as exact, so a two-sample test must confirm the result.
        if (
            state.score < settings.threshold
            or (task_count := len(set(_list_recent_runs(state)))) < settings.min_tasks
            or compute_log_likelihood_ratio(state.recent, state.baseline) < settings.threshold
        ):
            return False
        # The messages of an outage may quote each call's arguments, and then differ.
        is_down = state.baseline.rate < _MAX_RELIABLE_RATE and state.recent.rate >= NEARLY_ALWAYS_RATE
        return (is_down and task_count >= 2 * settings.min_tasks) or _has_shared_error(
            state.signatures[-int(state.recent.failed) :], settings.min_tasks
        )

    def _add_failure_to_incident(self, state: DependencyState, message: DependencyFailed) -> None:
        state.score = max(0, state.score - _get_recovery_weights(state)[1])
        state.recent.add_counts(1, 1)
        if not state.score:
            state.damper.record_unhealthy(message.time)
            if state.alert and state.alert.historic and not message.historic:
                self._fire_alert(state, message)
        if message.time >= state.published_at + _STATUS_INTERVAL_S:
            self._publish_status(state, message)

    def _check_recovery(self, dependency: str, state: DependencyState, time: float) -> None:
        if (
            state.alert
            and state.score >= _RECOVERY_SCORE
            and time >= state.damper.unhealthy_at + _RECOVERY_HOLD_S
            and state.damper.can_resolve(time)
        ):
            self._resolve_alert(dependency, state, time, "works again")

    def _fire_alert(self, state: DependencyState, message: DependencyFailed) -> None:
        has_baseline = not _has_never_worked(state, self.get_settings(state.task_type).threshold)
        counts, run_ids = state.recent, list(dict.fromkeys(_list_recent_runs(state)))
        if not has_baseline:
            counts, run_ids = state.all_calls, list(dict.fromkeys(state.run_ids))
            state.baseline = OutcomeCounts()
        summary = (
            f"{_format_dependency(message.dependency)} is failing in {format_count(len(run_ids), 'task')}:"
            f" {counts.failed:,.0f} of its last {counts.total:,.0f} calls ({counts.rate:.0%})"
            + (f", against {state.baseline.rate:.1%} before" if has_baseline else "")
        )
        errors = [error for error, _ in Counter(reversed(state.errors)).most_common()]
        evidence = {
            "recent_calls": round(counts.total),
            "recent_failures": round(counts.failed),
            **({"baseline_rate": round(state.baseline.rate, 4)} if has_baseline else {}),
            "tasks": list(dict.fromkeys(run_id.rpartition("\n")[0] for run_id in run_ids[-16:])),
            "errors": errors,
        }
        state.score = 0
        state.alert = self.output.fire_alert(
            self.name,
            self.get_settings(message.task_type),
            message.time,
            build_labels(message.dependency),
            summary + (f' ("{truncate_text(errors[0], 80)}")' if errors else ""),
            evidence,
            occurrence_key=(message.run_id, message.time),
            historic=message.historic,
        )
        if state.alert:
            self._publish_status(state, message)

    def _publish_status(self, state: DependencyState, message: DependencyFailed) -> None:
        state.published_at = message.time
        task_counts = count_tasks_by_signature(state.signatures)
        signatures = sorted(signature for signature, task_count in task_counts.items() if task_count > 1)
        self.output.put_status(
            FailingDependency(
                dependency=message.dependency,
                failed_at=to_datetime(message.time),
                error_signatures=signatures if _has_shared_error(state.signatures, 2) else [],
            )
        )

    def _resolve_alert(self, dependency: str, state: DependencyState, time: float, description: str) -> None:
        self.output.resolve_alert(state.alert, time, f"{_format_dependency(dependency)} {description}")
        self.output.delete_status(FailingDependency, dependency)
        state.alert, state.score, state.run_ids, state.errors, state.signatures = None, 0, [], [], []
        state.recent, state.all_calls = OutcomeCounts(), OutcomeCounts(state.baseline.total, state.baseline.failed)
        self.table.touch(dependency)


def _apply_totals(state: DependencyState, source: str, totals: CallTotals, arrival_time: float) -> bool:
    """Add the successes and errors that are new in `totals`, and return whether it has a new failure."""
    previous, previous_arrival_time = state.sources.get(source, ((0, 0, 0), 0))
    # Lower totals come from input that is read again, unless they are much later: the source has then lost its row.
    if sum(totals) < sum(previous) and arrival_time > previous_arrival_time + _COUNTER_RESET_S:
        previous = (0, 0, 0)
    successes, failures, errors = map(max, totals, previous, strict=True)
    state.sources[source] = ((successes, failures, errors), max(arrival_time, previous_arrival_time))
    success_count, error_count = successes - previous[0], errors - previous[2]
    state.all_calls.add_counts(success_count + error_count, error_count)
    state.all_calls.decay_to(BASELINE_CALLS)
    if success_count:
        _add_successes(state, success_count)
    return failures > previous[1]


def _add_successes(state: DependencyState, success_count: int) -> None:
    if state.alert:
        state.score = min(2 * _RECOVERY_SCORE, state.score - success_count * _get_recovery_weights(state)[0])
        state.recent.add_counts(success_count, 0)
        return
    state.recent.add_counts(success_count, 0)
    state.score = state.score and state.score + success_count * _get_detection_weights(state)[0]
    # Also reset a long excursion: an underestimated baseline rate keeps `score` above 0.
    if state.score <= 0 or state.recent.total > max(state.baseline.total, _MIN_RESET_CALLS):
        state.baseline.add_counts(state.recent.total, state.recent.failed)
        state.baseline.decay_to(BASELINE_CALLS)
        state.recent, state.score = OutcomeCounts(), 0


def _add_failure(state: DependencyState, run_id: str) -> bool:
    """Return whether the failure counts. Those of one task are correlated, so only its first few do."""
    if _list_recent_runs(state).count(run_id) >= _MAX_FAILURES_PER_TASK:
        return False
    state.run_ids.append(run_id)
    del state.run_ids[:-_MAX_FAILURES]
    state.recent.add_counts(1, 1)
    state.score += _get_detection_weights(state)[1]
    return True


def _has_never_worked(state: DependencyState, threshold: float) -> bool:
    """Whether nearly all calls fail or, before the first alert, clearly most: throttled calls succeed in the end."""
    calls = state.all_calls
    if calls.rate >= NEARLY_ALWAYS_RATE:
        return True
    if calls.rate < _MIN_THROTTLED_RATE or (state.damper.unhealthy_at and not state.alert):
        return False
    success_weight, failure_weight = compute_weights(0.5, calls.rate)
    score = calls.failed * failure_weight + (calls.total - calls.failed) * success_weight
    return score >= threshold and state.signatures[-1][1] == UNAVAILABLE


def _has_shared_error(failures: list[tuple[str, int]], min_tasks: int) -> bool:
    """Whether one signature is that of `min_tasks` tasks, and of half of the tasks in `failures`."""
    task_count = max(count_tasks_by_signature(failures).values(), default=0)
    return task_count >= max(min_tasks, len({run_id for run_id, _ in failures}) / 2)


def _list_recent_runs(state: DependencyState) -> list[str]:
    return state.run_ids[-int(state.recent.failed) :] if state.recent.failed else []


def _get_detection_weights(state: DependencyState) -> tuple[float, float]:
    baseline_rate = max(state.baseline.smoothed_rate, _MIN_BASELINE_RATE)
    return compute_weights(baseline_rate, max(_MIN_ELEVATED_RATE, scale_odds(baseline_rate, _ODDS_RATIO)))


def _get_recovery_weights(state: DependencyState) -> tuple[float, float]:
    """Test for half of the incident's increase, so that a rate that could fire the alert again does not resolve it."""
    baseline_rate = (
        max(state.baseline.smoothed_rate, _MIN_BASELINE_RATE) if state.baseline.total else _MAX_RECOVERED_RATE
    )
    return compute_weights(baseline_rate, max((baseline_rate + state.recent.rate) / 2, scale_odds(baseline_rate, 2.5)))


def _format_dependency(dependency: str) -> str:
    label, _, name = dependency.partition("/")
    return f"The {'model' if label == 'model' else 'tool'} {truncate_text(name, 60)}"
