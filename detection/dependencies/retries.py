"""A task's recent errors by dependency. They fold its alerts under `dependency_failing`, and withhold its halt."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from haltwire.detection.dependencies.error_signatures import UNAVAILABLE
from haltwire.detection.task import Task
from haltwire.schemas.records import NOTIFICATION_DELAY_KEY
from haltwire.schemas.status_records import FailingDependency

MEMORY_KEY = "errors"
_WITHHELD_KEY = "withheld"
"""In `Task.memory`: the time at which each alert's halt was first withheld."""
SHARED_FAILURE_GRACE_S = 60
"""How long the fleet stage is given to confirm a failure that several tasks of one partition share."""
THROTTLING_GRACE_S = 300
"""The same for a throttled task. It is longer, since the first task of an outage fails alone, and at no cost."""
_SHARED_FAILURE_DELAY_S, _THROTTLING_DELAY_S = 5, 120
"""How long notifications wait for `dependency_failing`, which passes through one more stage, to inhibit them."""
STATUS_TTL_S = 600
"""A `FailingDependency` record that has not been refreshed for this long no longer withholds halts."""
_MAX_DEPENDENCIES = 4
_MAX_STEPS_SINCE_ERROR = {"loop": 5, "stall": 0, "timeout": 5, "failure_rate": 5, "step_anomaly": math.inf}
"""The alerts that retries can cause, and for how many steps. Retries count towards `step_anomaly` until the end."""

type FailingDependencies = Callable[[], Mapping[str, FailingDependency]]


class ErrorStreak(NamedTuple):
    """One task's consecutive errors from one dependency. It is stored as a plain list."""

    step_number: int
    length: int
    started_at: float
    reported_at: float
    is_shared: bool
    """Whether other tasks of the partition were getting the same error from the same dependency."""
    signature: int
    """That of the last error."""
    is_throttled: bool
    """Whether that was a rate limit or an unavailable model, and no other task has shown that the dependency works."""
    initial_successes: int
    """The partition's count of successful calls to the dependency before the streak."""


def get_error_streak(task: Task, dependency: str) -> ErrorStreak | None:
    fields = task.memory.get(MEMORY_KEY, {}).get(dependency)
    return ErrorStreak(*fields) if fields else None


def put_error_streak(task: Task, dependency: str, streak: ErrorStreak) -> None:
    others = [item for item in task.memory.get(MEMORY_KEY, {}).items() if item[0] != dependency]
    task.memory[MEMORY_KEY] = dict([*others[1 - _MAX_DEPENDENCIES :], (dependency, list(streak))])


def find_retried_dependency(task: Task, alert_name: str) -> tuple[str, ErrorStreak] | None:
    """Return the dependency whose errors may have caused the alert: of the recent streaks, the longest."""
    max_steps = _MAX_STEPS_SINCE_ERROR.get(alert_name, -1)
    streaks = ((dependency, ErrorStreak(*fields)) for dependency, fields in task.memory.get(MEMORY_KEY, {}).items())
    recent = [item for item in streaks if task.step_count - item[1].step_number <= max_steps]
    return max(recent, key=lambda item: (item[1].length, item[1].step_number), default=None)


def has_retried_unavailable_dependency(task: Task) -> bool:
    """Whether most of `task.peak_repeats` were retries of a dependency that was down or rate-limited."""
    streaks = (ErrorStreak(*fields) for fields in task.memory.get(MEMORY_KEY, {}).values())
    return any(streak.signature == UNAVAILABLE and 2 * streak.length > task.peak_repeats for streak in streaks)


def is_unrelated_error(streak: ErrorStreak, status: FailingDependency | None) -> bool:
    """Whether the dependency has an outage whose errors differ from the task's."""
    return bool(status and status.error_signatures and streak.signature not in (UNAVAILABLE, *status.error_signatures))


def withhold_halt(task: Task, alert_name: str, get_failing: FailingDependencies, max_duration_s: float) -> bool:
    """Return whether to withhold the alert's halt, and record when that began."""
    if not is_retrying_failed_dependency(task, alert_name, get_failing):
        return False
    withheld_at: float = task.memory.setdefault(_WITHHELD_KEY, {}).setdefault(alert_name, task.active_at)
    return task.active_at < withheld_at + max_duration_s


def reset_withheld_halt(task: Task, alert_name: str) -> None:
    """Call when the alert resolves, so that a later outage has the whole allowance."""
    task.memory.get(_WITHHELD_KEY, {}).pop(alert_name, None)


def build_labels(dependency: str) -> dict[str, str]:
    label, _, name = dependency.partition("/")
    return {label: name}


def build_retry_evidence(dependency: str, *, is_shared: bool, is_throttled: bool = False) -> dict[str, Any]:
    """Return the evidence by which the alert of `dependency` inhibits another alert."""
    delay_s = _THROTTLING_DELAY_S if is_throttled else _SHARED_FAILURE_DELAY_S if is_shared else 0
    return {"retrying": build_labels(dependency)} | ({NOTIFICATION_DELAY_KEY: delay_s} if delay_s else {})


def is_retrying_failed_dependency(task: Task, alert_name: str, get_failing: FailingDependencies) -> bool:
    """Whether the task's errors are, or may soon prove to be, those of the whole fleet."""
    if not (retried := find_retried_dependency(task, alert_name)):
        return False
    (dependency, streak), time = retried, task.active_at
    status = get_failing().get(dependency)
    if status and time < status.failed_at.timestamp() + STATUS_TTL_S and not is_unrelated_error(streak, status):
        return True
    grace_s = THROTTLING_GRACE_S if streak.is_throttled else SHARED_FAILURE_GRACE_S if streak.is_shared else 0
    return streak.length > 1 and time < streak.started_at + grace_s
