"""Counts one task partition's calls to each dependency. The totals only grow, so sending them again has no effect."""

from collections import defaultdict

from msgspec import Struct

from haltwire.detection.dependencies.error_signatures import (
    UNAVAILABLE,
    compute_signature,
    get_error_text,
    is_rate_limit,
)
from haltwire.detection.dependencies.retries import (
    SHARED_FAILURE_GRACE_S,
    ErrorStreak,
    get_error_streak,
    put_error_streak,
)
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import DEPENDENCY_PARTITION_KEY, CallTotals, DependencyFailed, DependencyTotals
from haltwire.detection.task import MAX_RECENT_STEPS, Task
from haltwire.schemas.events import BLOCKED_ERROR_PREFIX, Event
from haltwire.state.cache import BoundedCache
from haltwire.state.table import Table

MAX_DEPENDENCIES = 2000
_MAX_COUNTED_RETRIES = 10
"""Further errors of one streak are not counted, so that one stuck task cannot dominate a rate."""
_REPORT_INTERVAL_S = 60
"""A streak that goes on is reported as a new failure this often."""
_SAMPLE_INTERVAL_S = 5
_SHARED_TASK_COUNT, _MAX_FAILING_TASKS = 3, 8
_MIN_WORKING_CALLS = 3
"""The successes of other tasks during one task's streak which show that only that task is throttled."""
_MAX_TOTALS_PER_MESSAGE = 200
_MAX_ERROR_LENGTH = 120


class CallCounts(Struct, array_like=True, gc=False):
    successes: int = 0
    failures: int = 0
    errors: int = 0
    recent_failures: dict[str, tuple[float, int]] = {}
    """The time and the signature of the last error of each of the last few tasks that had one."""
    sampled_at: float = 0

    @property
    def totals(self) -> CallTotals:
        return self.successes, self.failures, self.errors


class DependencyCounter:
    """For a step with no error, the caller increments `action_successes` and `model_successes` directly."""

    def __init__(self, context: DetectionContext) -> None:
        self.table: Table[CallCounts] = Table(CallCounts)
        self.action_successes: defaultdict[str | None, int] = defaultdict(int)
        self.model_successes: defaultdict[str | None, int] = defaultdict(int)
        self._output, self._clock, self._evidence = context.output, context.clock, context.evidence
        self._is_enabled = context.config.map_detector_settings(lambda settings: settings.dependency_failing.enabled)
        self._unsent: dict[str, CallCounts] = {}
        self._signatures = BoundedCache(compute_signature, 1024)
        self._is_rate_limit = BoundedCache(is_rate_limit, 1024)

    def record_error(self, task: Task, event: Event, time: float) -> None:
        """Count a step with an error. Only the first error of a streak is a failure: retries are not independent."""
        if not self._is_enabled[task.task_type] or str(event.error).startswith(BLOCKED_ERROR_PREFIX):
            return
        # If the model answered, or the step acted on a target, it is the tool that failed.
        if is_model_error := bool(event.model and not (event.output_tokens or event.target)):
            dependency, counts = self._add_successes("model", event.model, self.model_successes.pop(event.model, 0))
        else:
            dependency, counts = self._add_successes("action", event.action, self.action_successes.pop(event.action, 0))
            if event.model:
                self.model_successes[event.model] += 1
        signature = self._signatures[error_text := get_error_text(event)]
        is_shared = _record_failing_task(counts, task.id, time, signature)
        previous = get_error_streak(task, dependency)
        if previous and _is_retry(task, previous):
            length, started_at, reported_at = previous.length + 1, previous.started_at, previous.reported_at
            initial_successes = previous.initial_successes
        else:
            length, started_at, reported_at = 1, time, time - _REPORT_INTERVAL_S
            initial_successes = counts.successes
        is_throttled = (
            signature == UNAVAILABLE
            and (is_model_error or self._is_rate_limit[error_text])
            and (is_shared or counts.successes < initial_successes + _MIN_WORKING_CALLS)
        )
        is_failure = length == 1 or time >= reported_at + _REPORT_INTERVAL_S
        reported_at = time if is_failure else reported_at
        streak = ErrorStreak(
            task.step_count, length, started_at, reported_at, is_shared, signature, is_throttled, initial_successes
        )
        put_error_streak(task, dependency, streak)
        if event.span and event.span.is_moved:  # it has been counted under its trace id
            return
        counts.errors += is_failure or length <= _MAX_COUNTED_RETRIES
        if is_failure:
            counts.failures += 1
            self._report_failure(dependency, counts, task, event, time, signature)

    def flush_totals(self, time: float, arrival_time: float) -> None:
        """Emit the changed totals, with the times of the last processed event. Call before each checkpoint."""
        for label, successes in (("action", self.action_successes), ("model", self.model_successes)):
            for name, success_count in successes.items():
                self._add_successes(label, name, success_count)
            successes.clear()
        totals: dict[str, CallTotals] = {}
        while self._unsent:
            dependency, counts = self._unsent.popitem()
            totals[dependency] = counts.totals
            if not self._unsent or len(totals) == _MAX_TOTALS_PER_MESSAGE:
                self._output.messages.append(DependencyTotals(DEPENDENCY_PARTITION_KEY, time, arrival_time, totals))
                totals = {}

    def _add_successes(self, label: str, name: str | None, success_count: int) -> tuple[str, CallCounts]:
        dependency = f"{label}/{self._evidence.mask_name(name or '')}"
        counts = self._unsent[dependency] = self.table.rows.get(dependency) or CallCounts()
        counts.successes += success_count
        self.table.put_newest(dependency, counts, MAX_DEPENDENCIES)
        return dependency, counts

    def _report_failure(
        self, dependency: str, counts: CallCounts, task: Task, event: Event, time: float, signature: int
    ) -> None:
        error = ""
        if abs(time - counts.sampled_at) >= _SAMPLE_INTERVAL_S:  # masking is slow
            counts.sampled_at = time
            step = self._evidence.mask_step(task.step_count, time, event, _MAX_ERROR_LENGTH)
            error = step.get("result", "") if event.error is True else step["error"]
        is_historic = self._clock.is_historic(task, time)
        self._output.messages.append(
            DependencyFailed(
                DEPENDENCY_PARTITION_KEY,
                time,
                task.last_arrival_time,
                dependency,
                counts.totals,
                f"{task.id}\n{task.first_arrival_time:.0f}",
                task.task_type,
                error,
                is_historic,
                signature,
            )
        )


def _is_retry(task: Task, streak: ErrorStreak) -> bool:
    """Whether the action has not been called between the streak's last error and this step."""
    distance = task.step_count - streak.step_number
    if not 1 < distance <= MAX_RECENT_STEPS:
        return distance == 1
    actions = [step[2] for step in task.get_recent_steps(distance)]
    return actions.count(actions[-1]) == 1


def _record_failing_task(counts: CallCounts, task_id: str, time: float, signature: int) -> bool:
    """Return whether enough tasks have recently had an error with `signature` for it to count as shared."""
    recent = counts.recent_failures
    recent.pop(task_id, None)
    recent[task_id] = time, signature
    if len(recent) > _MAX_FAILING_TASKS:
        del recent[next(iter(recent))]
    cutoff = time - SHARED_FAILURE_GRACE_S
    return [other for failed_at, other in recent.values() if failed_at > cutoff].count(signature) >= _SHARED_TASK_COUNT
