"""Reports a task that acts after a command has stopped it. `compliance.py` turns the reports into `halt_ignored`."""

from haltwire.common.decision import Run, filter_stopping_commands, remove_exempt_commands
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import CommandViolation
from haltwire.detection.task import Task
from haltwire.state.table import Table


class ViolationReporter:
    def __init__(self, context: DetectionContext, tasks: Table[Task]) -> None:
        self._commands, self._clock, self._output, self._tasks = context.commands, context.clock, context.output, tasks

    def check_compliance(self, task: Task, time: float, grace_s: float, *, is_root_start: bool) -> None:
        """Call for a step, or the start of a root task, with the event time `time`."""
        if task.ended_at:
            return
        # Use the earlier of event time and arrival time: neither a fast clock nor a delayed event is a violation.
        action_time = min(time, task.first_arrival_time if is_root_start else task.last_arrival_time)
        matching = self._commands.find_matching(task.id, task.root_id, task.labels, action_time)
        runs = [Run(run.id, run.started_at) for run in (task, self._tasks.rows.get(task.root_id, task))]
        outages = self._clock.outages  # an agent may not receive a command during one
        for command in filter_stopping_commands(remove_exempt_commands(matching, runs), is_root_start=is_root_start):
            if is_root_start and command.command == "halt":  # only a step violates a halt
                continue
            if task.inherited_labels and task.is_in_scope_by_inheritance(command):  # it has a halt of its own
                continue
            is_past_grace = action_time >= outages.add_uptime(command.time.timestamp(), grace_s)
            command_id = command.parent or command.id  # the halts of one command's tasks are one incident
            if is_past_grace and command_id not in task.violated_command_ids:
                task.violated_command_ids += (command_id,)
                self._output.messages.append(
                    CommandViolation(
                        command_id, time, task.id, command, task.root_id, task.labels, task.get_recent_steps()
                    )
                )
