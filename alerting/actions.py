"""Records the commands that the engine issues, so that a notification can say what was done about its alert."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from haltwire.alerting.alert_store import AlertInstance
from haltwire.common.commands import get_scope_task_id
from haltwire.schemas.records import Alert, Command, derive_id
from haltwire.state.table import Table

MAX_SUBJECTS = 20_000
_MAX_ACTIONS_PER_SUBJECT = 4
_TIME_TOLERANCE_S = 1


class Action(NamedTuple):
    command: str
    time: float
    reason_hash: str


class ActionLog:
    """The latest commands for each subject, which is a task or one scope of a budget."""

    def __init__(self) -> None:
        self.table = Table(list[Action])

    def add_command(self, command: Command) -> bool:
        """Return whether `command` is new."""
        action = Action(command.command, (command.cause_time or command.time).timestamp(), derive_id(command.reason))
        task_id = get_scope_task_id(command)
        subject = derive_id(task_id) if task_id else derive_id(command.budget, command.scope)
        if command.command == "resume" or action in (actions := self.table.rows.get(subject, [])):
            return False
        self.table.put_newest(subject, [*actions, action][-_MAX_ACTIONS_PER_SUBJECT:], MAX_SUBJECTS)
        return True

    def list_commands(self, instance: AlertInstance) -> list[str]:
        """Return the distinct kinds of command issued for the alert's subject while it fired, oldest first."""
        starts_at = instance.alert.starts_at.timestamp() - _TIME_TOLERANCE_S
        ends_at = instance.resolution.time.timestamp() + _TIME_TOLERANCE_S if instance.resolution else math.inf
        actions = sorted(self._find_actions(instance.alert), key=lambda action: action.time)
        return list(dict.fromkeys(action.command for action in actions if starts_at <= action.time <= ends_at))

    def _find_actions(self, alert: Alert) -> list[Action]:
        if not self.table.rows:
            return []
        if task_id := alert.labels.get("task_id"):
            root_actions = self._get_actions(alert.labels["root_id"]) if "root_id" in alert.labels else []
            return self._get_actions(task_id) + [action for action in root_actions if action.command == "halt"]
        if alert.name == "budget_exceeded":
            return self._get_actions(alert.labels.get("budget"), _get_budget_scope(alert.labels))
        # An alert about many tasks gives its summary as the reason for a halt that it causes.
        reason_hash = derive_id(alert.summary)
        actions = (action for task_id in alert.evidence.get("tasks", ()) for action in self._get_actions(task_id))
        return [action for action in actions if action.reason_hash == reason_hash]

    def _get_actions(self, *subject: object) -> list[Action]:
        return self.table.rows.get(derive_id(*subject), [])


def _get_budget_scope(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if name != "budget"}
