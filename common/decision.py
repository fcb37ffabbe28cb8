"""Whether a task may continue. The client, the check endpoint, the compliance check and the backtest share this rule.

`matching` is the result of `CommandSet.find_matching`: the active commands whose scope matches the task.
`is_root_start` is whether the task is a root task that is starting.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from haltwire.common.commands import get_scope_task_id
from haltwire.schemas.records import Command, to_datetime

_MAX_PROPAGATION_DELAY_S = 1


class Run(NamedTuple):
    """One run of a task id. It is exempt from the commands that the engine issued for earlier runs of that id.

    The engine resumes those commands when it processes the run's start. This exemption covers the time until then.
    """

    task_id: str
    started_at: float = 0
    """The event time of the run's start, or 0 if it is unknown."""
    earlier_command_ids: frozenset[str] = frozenset()
    """The engine's commands for `task_id` that were already active at the start."""

    @classmethod
    def from_commands(cls, task_id: str, started_at: float, matching: Sequence[Command]) -> Run:
        return cls(task_id, started_at, frozenset(item.id for item in matching if is_run_command(item, task_id)))

    def is_exempt_from(self, command: Command) -> bool:
        if command.cause_time is None or get_scope_task_id(command) != self.task_id:
            return False
        # The command may have been in flight at the start. The upper bound excludes a start that only appears to be
        # later: the engine replaces event times that are far ahead of its clock.
        return command.id in self.earlier_command_ids or (
            command.cause_time < to_datetime(self.started_at)
            and self.started_at <= command.time.timestamp() + _MAX_PROPAGATION_DELAY_S
        )


class Decision(NamedTuple):
    command: Command | None
    """The halt or drain that stops the task, or None if it may continue."""
    nudges: list[Command]
    """The task's active nudges, oldest first, including those that it has received. Empty if it is stopped."""


def decide_task(matching: Sequence[Command], *, is_root_start: bool, runs: Sequence[Run] = ()) -> Decision:
    """`runs` are the current runs of the task and of its root, where known. A halt takes precedence over a drain."""
    applicable = remove_exempt_commands(matching, runs)
    if stopping := filter_stopping_commands(applicable, is_root_start=is_root_start):
        return Decision(min(stopping, key=lambda command: command.command != "halt"), [])
    nudges = [command for command in applicable if command.command == "nudge" and command.message]
    return Decision(None, sorted(nudges, key=lambda nudge: nudge.time))


def remove_exempt_commands(matching: Iterable[Command], runs: Sequence[Run]) -> list[Command]:
    """Return the commands from which none of `runs` is exempt."""
    return [command for command in matching if not any(run.is_exempt_from(command) for run in runs)]


def filter_stopping_commands(matching: Iterable[Command], *, is_root_start: bool) -> list[Command]:
    """A halt stops any task. A drain only rejects a new root task, so that running task trees can finish."""
    stopping_types = ("halt", "drain") if is_root_start else ("halt",)
    return [command for command in matching if command.command in stopping_types]


def is_run_command(command: Command, task_id: str) -> bool:
    """Whether the engine issued `command` for one run of `task_id`. An operator's command applies to every run."""
    return command.cause_time is not None and get_scope_task_id(command) == task_id


def format_refusal(command: Command) -> str:
    return f"{'halted' if command.command == 'halt' else 'drained'} by {command.author}: {command.reason}"
