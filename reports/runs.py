"""The aggregates of one task that reports need. Their size is independent of the step count."""

import math
from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec import Struct

from haltwire.schemas.events import SUCCESS_OUTCOMES

FLAGGED_GOAL = "@goal"
RUNNING, SILENT = "running", "silent"
"""The outcomes of a task with no end event: still active at the end of the input, or stalled."""
_INTERRUPTED_OUTCOMES = frozenset({"aborted", "halted", SILENT})
_MAX_ACTION_STATS = 48


class Step(Struct, array_like=True, gc=False):
    """`action` and `model` are masked. The text fields after `goal` are unmasked."""

    previous_offset: int
    """The spool offset of the task's previous step, or -1."""
    number: int
    time: float
    action: str
    model: str | None
    """None unless the step called a model. An empty string for an unnamed model."""
    duration_s: float | None
    cost_nano_usd: int
    output_tokens: int
    goal: bool | None
    error: bool | str | None
    target: str | None
    args: Any
    url: str | None
    result: str | None


class ActionStats(Struct, gc=False):
    """The totals of a task's calls with one action and one model."""

    action: str
    model: str | None
    call_count: int = 0
    error_count: int = 0
    duration_s: float = 0
    """A step with no duration contributes the time since the previous step."""
    timed_call_count: int = 0
    timed_duration_s: float = 0
    cost_nano_usd: int = 0
    output_tokens: int = 0


class ProgressSnapshot(Struct, gc=False):
    """The cumulative totals of a task at `time`."""

    time: float
    step_count: int
    cost_nano_usd: int
    call_counts: tuple[int, ...]
    """In the order of `Run.action_stats`."""
    action: str = ""


class ResourceUsage(NamedTuple):
    step_count: float = 0
    duration_s: float = 0
    cost_nano_usd: float = 0


class Run(Struct, eq=False, gc=False):
    id: str
    start_time: float
    last_activity_time: float
    """The time of the latest start or step event."""
    root_id: str = ""
    labels: dict[str, str] = {}
    outcome: str = ""
    """Empty if the task has only verdict events."""
    end_time: float | None = None
    duration_s: float | None = None
    has_timestamps: bool = False
    """Whether a start or step event had a timestamp."""
    empty_ok: bool = False
    verdict: bool | None = None
    cost_nano_usd: int = 0
    tree_cost_nano_usd: int = 0
    event_count: int = 0

    step_count: int = 0
    step_cost_nano_usd: int = 0
    action_stats: dict[tuple[str, str | None], ActionStats] = {}
    last_action: str = ""
    last_step_offset: int = -1
    """The spool offset of the latest step, or -1."""
    is_out_of_order: bool = False
    snapshots: dict[str, ProgressSnapshot] = {}
    """Keyed by alert name, and by `@goal` plus the action for the last successful step of each candidate goal."""
    goal: ProgressSnapshot | None = None
    succeeded: bool = False
    """Whether the task claimed success or was interrupted after its goal, and no verdict refutes it."""

    def add_step(self, step: Step, may_be_goal: bool) -> None:
        stats = self.action_stats.get((step.action, step.model)) or self._create_action_stats(step.action, step.model)
        stats.call_count += 1
        self.step_count += 1
        self.last_action = step.action
        interval_s = step.time - self.last_activity_time
        if interval_s >= 0:
            self.last_activity_time = step.time
        else:
            interval_s, self.is_out_of_order, self.start_time = 0, True, min(self.start_time, step.time)
        if step.duration_s is None:
            stats.duration_s += interval_s
        else:
            stats.duration_s += step.duration_s
            stats.timed_duration_s += step.duration_s
            stats.timed_call_count += 1
            stats.output_tokens += step.output_tokens
        if step.cost_nano_usd:
            stats.cost_nano_usd += step.cost_nano_usd
            self.step_cost_nano_usd += step.cost_nano_usd
        if step.error:
            stats.error_count += 1
        elif (step.goal or may_be_goal) and (self.end_time is None or step.time <= self.end_time):
            self.snapshots[FLAGGED_GOAL if step.goal else FLAGGED_GOAL + step.action] = self.create_snapshot(step.time)

    def _create_action_stats(self, action: str, model: str | None) -> ActionStats:
        if len(self.action_stats) >= _MAX_ACTION_STATS:
            action, model = "(other)", model and ""
        return self.action_stats.setdefault((action, model), ActionStats(action, model))

    def reset_steps(self) -> None:
        self.step_count, self.step_cost_nano_usd, self.last_activity_time, self.action_stats = 0, 0, self.start_time, {}

    def create_snapshot(self, time: float) -> ProgressSnapshot:
        return ProgressSnapshot(
            time,
            self.step_count,
            self.step_cost_nano_usd,
            tuple([stats.call_count for stats in self.action_stats.values()]),
            self.last_action,
        )

    def compute_results(self, goal_snapshots: list[ProgressSnapshot]) -> None:
        """Compute `goal`, `succeeded` and `duration_s` after the last event."""
        end_time = math.inf if self.end_time is None else self.end_time
        for snapshot in goal_snapshots:
            # Use the last goal step: the steps between two goal steps are needed for the second.
            if snapshot.time <= end_time and (self.goal is None or snapshot.step_count > self.goal.step_count):
                self.goal = snapshot
        claimed_success = self.outcome in SUCCESS_OUTCOMES or (self.outcome == "empty" and self.empty_ok)
        interrupted_after_goal = self.outcome in _INTERRUPTED_OUTCOMES and bool(self.goal)
        self.succeeded = (claimed_success or interrupted_after_goal) and self.verdict is not False
        if self.duration_s is None and self.has_timestamps and self.end_time is not None:
            self.duration_s = max(0, self.end_time - self.start_time)

    @property
    def task_type(self) -> str:
        return self.labels.get("task_type", "")

    @property
    def finish_time(self) -> float:
        return self.last_activity_time if self.end_time is None else self.end_time

    def get_total_usage(self) -> ResourceUsage:
        return ResourceUsage(
            self.step_count, self.duration_s or max(0, self.finish_time - self.start_time), self.cost_nano_usd
        )

    def get_usage_since(self, snapshot: ProgressSnapshot) -> ResourceUsage:
        step_count = self.step_count - snapshot.step_count
        return ResourceUsage(
            step_count,
            max(0, self.finish_time - snapshot.time),
            self.step_cost_nano_usd - snapshot.cost_nano_usd + self.prorate_end_cost(step_count),
        )

    def estimate_call_usage(self, stats: ActionStats, call_count: float) -> ResourceUsage:
        """Estimate the usage of `call_count` calls from the averages in `stats`."""
        share = call_count / stats.call_count
        return ResourceUsage(
            call_count, stats.duration_s * share, stats.cost_nano_usd * share + self.prorate_end_cost(call_count)
        )

    def get_calls_until_goal(self) -> Sequence[int]:
        """Return the call counts at the goal step, or the totals if there is none, in the order of `action_stats`."""
        return self.goal.call_counts if self.goal else [stats.call_count for stats in self.action_stats.values()]

    def prorate_end_cost(self, step_count: float) -> float:
        """Return the share for `step_count` steps of the cost that only the end event reported, divided evenly."""
        return (self.cost_nano_usd - self.step_cost_nano_usd) * step_count / self.step_count if step_count else 0


def sum_usage(usages: Collection[ResourceUsage]) -> ResourceUsage:
    return ResourceUsage(*(sum(map(itemgetter(index), usages)) for index in range(len(ResourceUsage._fields))))
