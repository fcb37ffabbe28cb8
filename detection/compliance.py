"""Tracks the acknowledgements of each command, and fires `halt_ignored` when a task violates one."""

import math
from collections.abc import Iterator

from msgspec import Struct

from haltwire.common.formatting import format_duration, format_scope, truncate_text
from haltwire.detection.detector import DetectionContext
from haltwire.detection.evidence import serialize_steps
from haltwire.detection.fleet_messages import CommandAcknowledged, CommandViolation, CommandViolationEnded
from haltwire.schemas.records import Alert
from haltwire.schemas.status_records import Acknowledgements
from haltwire.state.table import Table

MAX_COMMANDS = 10_000
MAX_TASKS = 5_000
"""The limit, per command, on stored acknowledgements and on stored violating tasks."""
RESOLVE_DELAY_S = 2 * 3600
"""The alert of a command that covers many tasks stays open for this long after the last violating task has ended, so
that an agent that runs on a schedule is one incident."""
_MAX_LISTED_SENDERS = 50
_CHECK_INTERVAL_S = 0.5


class CommandCompliance(Struct, array_like=True):
    acks: dict[str, str] = {}
    """The agent's name, by task id."""
    violating_task_ids: set[str] = set()
    alert: Alert | None = None
    covers_many_tasks: bool = False
    violation_ended_at: float = 0
    """When the last violating task ended."""


class ComplianceTracker:
    def __init__(self, context: DetectionContext) -> None:
        self.table: Table[CommandCompliance] = Table(CommandCompliance)
        self.next_deadline = math.inf
        """A lower bound on the end of the next quiet period."""
        self._config = context.config
        self._commands = context.commands
        self._output = context.output
        self._unpublished_command_ids: set[str] = set()
        self._alerting_command_ids: set[str] = set()
        self._next_check_at = 0.0

    def rebuild_state(self) -> None:
        self._unpublished_command_ids = {command_id for command_id, row in self.table.rows.items() if row.acks}
        self._alerting_command_ids = {command_id for command_id, row in self.table.rows.items() if row.alert}

    def on_ack(self, message: CommandAcknowledged) -> None:
        acks = self._get_or_create_row(message.partition_key, message.time).acks
        if len(acks) < MAX_TASKS:
            acks[message.task_id] = message.agent
            self._unpublished_command_ids.add(message.partition_key)

    def on_violation(self, message: CommandViolation) -> None:
        row = self._get_or_create_row(message.partition_key, message.time)
        if len(row.violating_task_ids) < MAX_TASKS:
            row.violating_task_ids.add(message.task_id)
        row.covers_many_tasks = bool(message.command.parent) or message.command.scope_type != "task"
        row.violation_ended_at = max(message.time, row.violation_ended_at)
        if row.alert is None:
            row.alert = self._fire_alert(message, row)
            self._alerting_command_ids.add(message.partition_key)

    def on_violation_ended(self, message: CommandViolationEnded) -> None:
        if row := self.table.rows.get(message.partition_key):
            self.table.touch(message.partition_key)
            row.violating_task_ids.discard(message.task_id)
            row.violation_ended_at = max(message.time, row.violation_ended_at)
            self.next_deadline = min(self.next_deadline, row.violation_ended_at + RESOLVE_DELAY_S)
            if not (row.violating_task_ids or row.covers_many_tasks):
                self._output.resolve_alert(row.alert, message.time)
                row.alert = None

    def advance_time(self, now: float) -> None:
        """Resolve the alerts of commands that are no longer active, or have not been violated for `RESOLVE_DELAY_S`."""
        if now < min(self._next_check_at, self.next_deadline):
            return
        self._next_check_at, self.next_deadline = now + _CHECK_INTERVAL_S, math.inf
        for command_id in sorted(self._alerting_command_ids):
            row, command = self.table.rows.get(command_id), self._commands.by_id.get(command_id)
            if row and row.alert:
                deadline = math.inf if row.violating_task_ids else row.violation_ended_at + RESOLVE_DELAY_S
                if now < deadline and (command is None or self._commands.is_active(command, now)):
                    self.next_deadline = min(self.next_deadline, deadline)
                    continue
                self._output.resolve_alert(row.alert, now)
                row.alert, row.violating_task_ids = None, set()
                self.table.touch(command_id)
            self._alerting_command_ids.remove(command_id)

    def publish_status(self) -> None:
        """Publish new acknowledgements."""
        for command_id in self._unpublished_command_ids & self.table.rows.keys():
            acks = self.table.rows[command_id].acks
            senders = [
                f"{agent} ({task_id})" if agent else task_id
                for task_id, agent in list(acks.items())[:_MAX_LISTED_SENDERS]
            ]
            is_nudge = (command := self._commands.by_id.get(command_id)) and command.command == "nudge"
            task_hashes = frozenset(map(Acknowledgements.hash_task_id, acks if is_nudge else ()))
            self._output.put_status(
                Acknowledgements(command_id=command_id, count=len(acks), senders=senders, task_hashes=task_hashes)
            )
        self._unpublished_command_ids.clear()

    def get_firing_alerts(self) -> Iterator[Alert | None]:
        return (row.alert for row in self.table.rows.values())

    def _get_or_create_row(self, command_id: str, time: float) -> CommandCompliance:
        row = self.table.rows.get(command_id) or CommandCompliance()
        if evicted := self.table.put_newest(command_id, row, MAX_COMMANDS):
            self._output.resolve_alert(evicted[1].alert, time)
            self._output.delete_status(Acknowledgements, evicted[0])
        return row

    def _fire_alert(self, message: CommandViolation, row: CommandCompliance) -> Alert | None:
        command, acks = message.command, row.acks
        is_drain = command.command == "drain"
        # A task that starts after a drain cannot have acknowledged it, so any acknowledgement by its agent counts.
        is_acknowledged = (
            message.task_id in acks
            or message.root_id in acks
            or (is_drain and message.labels.get("agent", "") in acks.values())
        )
        violation_text = "started" if is_drain else "is still running"
        delay = format_duration(message.time - command.time.timestamp())
        ack_text = "acknowledged it but continued" if is_acknowledged else "never acknowledged it"
        command_text = f"the {command.command} of {format_scope(command.scope)}"
        task_name = truncate_text(message.task_id, 60)
        summary = f"Task {task_name} {violation_text} {delay} after {command_text}; its agent {ack_text}"
        return self._output.fire_alert(
            "halt_ignored",
            self._config.get_detector_settings(message.labels.get("task_type", "")).halt_ignored,
            message.time,
            {**message.labels, **command.scope, "task_id": message.task_id, "command_id": message.partition_key},
            summary,
            {
                "acknowledged": is_acknowledged,
                "author": command.author,
                "reason": command.reason,
                "tasks": [message.task_id],
                "steps": serialize_steps(message.recent_steps),
            },
            fingerprint_key=message.partition_key,
        )
