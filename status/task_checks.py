"""Answers checks from a worker's memory: its commands, its own tasks, and what earlier checks have reported."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from haltwire.common.decision import Decision, Run, decide_task
from haltwire.detection.detector import DetectionContext
from haltwire.detection.task import Task
from haltwire.detection.task_labels import TaskLabeler
from haltwire.schemas.api.check import CheckRequest
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.schemas.records import Command
from haltwire.schemas.status_records import Acknowledgements
from haltwire.status.store import StatusStore

MAX_CHECKED_TASKS = 50_000
_RUN_EXEMPTION_S = 60
"""By then the engine has processed the start of the new run, if there was one, and resumed the earlier commands."""


class CheckResult(NamedTuple):
    decision: Decision
    """Has only the nudges that the task has not yet received."""
    root_id: str
    labels: dict[str, str]
    """All known labels of the task, masked."""
    unacknowledged: list[Command]
    """The commands in `decision` that this worker returns to the task for the first time."""
    is_starting: bool


@dataclass(slots=True)
class _CheckedTask:
    task: Task
    """Holds only the root id and the labels from checks."""
    acknowledged_ids: frozenset[str] = frozenset()
    run: Run | None = None
    run_expires_at: float = 0
    is_running: bool | None = None
    """True after a check that allowed the task, and False after a drain has refused it."""
    heartbeat_at: float = 0


class TaskChecker:
    """`find_task` returns the task stage's state of a task, which only the owner of its partition has."""

    def __init__(self, store: StatusStore, find_task: Callable[[str], Task | None]) -> None:
        self._store = store
        self._find_task = find_task
        self._checked_tasks: OrderedDict[str, _CheckedTask] = OrderedDict()
        self._config: Config | None = None

    def check_task(self, request: CheckRequest, config: Config, now: float) -> CheckResult:
        task_id, checked = request.task_id, self._record_request(request, config)
        # Before a start, the stage's state is that of an earlier run.
        is_relabeled = request.starting is True and (request.task_type or request.labels)
        owned = None if is_relabeled else self._find_task(task_id)
        if request.starting == "auto":
            is_starting = not _is_running(owned, checked)
        else:
            is_starting = bool(request.starting) and not _is_waiting(self._find_task(task_id))
        root_id = checked.task.root_id or (owned.root_id if owned else task_id)
        labels = owned.labels | checked.task.labels if owned else checked.task.labels
        runs = self._list_runs(owned, checked, now)
        if root_id != task_id:
            owned_root, checked_root = self._find_task(root_id), self._checked_tasks.get(root_id)
            root_labels = (owned_root.labels if owned_root else {}) | (checked_root.task.labels if checked_root else {})
            root_labels.pop("site", None)  # as in `TaskLabeler.inherit_labels`
            labels = root_labels | labels
            runs += self._list_runs(owned_root, checked_root, now)

        matching = list(self._store.commands.find_matching(task_id, root_id, labels, now))
        if not matching:
            checked.is_running = True
            return CheckResult(Decision(None, []), root_id, labels, [], is_starting)
        if request.starting is True:
            # The start time is unknown: this worker's clock is not comparable with the agent's event times.
            checked.run, checked.run_expires_at = Run.from_commands(task_id, 0, matching), now + _RUN_EXEMPTION_S
            runs.append(checked.run)
        command, nudges = decide_task(matching, is_root_start=is_starting and root_id == task_id, runs=runs)
        if not command or command.command == "drain":
            checked.is_running = not command
        nudges = [nudge for nudge in nudges if request.nudges is not False and not self._has_received(checked, nudge)]
        unacknowledged = [command] if command and command.id not in checked.acknowledged_ids else nudges
        if unacknowledged:
            known_ids = filter(self._store.commands.by_id.__contains__, checked.acknowledged_ids)
            checked.acknowledged_ids = frozenset([*known_ids, *(item.id for item in unacknowledged)])
        return CheckResult(Decision(command, nudges), root_id, labels, unacknowledged, is_starting)

    def record_heartbeat(self, task_id: str, interval_s: float, now: float) -> bool:
        """Return whether a heartbeat of the task that has just been checked is due to be published."""
        checked = self._checked_tasks[task_id]
        if is_due := now >= checked.heartbeat_at + interval_s:
            checked.heartbeat_at = now
        return is_due

    def _record_request(self, request: CheckRequest, config: Config) -> _CheckedTask:
        task_id, checked_tasks = request.task_id, self._checked_tasks
        if checked := checked_tasks.get(task_id):
            checked_tasks.move_to_end(task_id)
        else:
            checked = checked_tasks[task_id] = _CheckedTask(Task(task_id, "", 0))
            if len(checked_tasks) > MAX_CHECKED_TASKS:
                checked_tasks.popitem(last=False)
        checked.task.root_id = request.root_id or checked.task.root_id
        if request.starting is True and (request.task_type or request.labels):
            checked.task.labels = {}
        if request.task_type or request.agent or request.labels or request.url:
            if config is not self._config:
                self._config, self._labeler = config, TaskLabeler(DetectionContext(config).evidence)
            event = Event(task_id=task_id, task_type=request.task_type, agent=request.agent, labels=request.labels)
            self._labeler.update_labels(checked.task, event)
            if request.url:
                self._labeler.update_site(checked.task, request.url)
        return checked

    def _list_runs(self, owned: Task | None, checked: _CheckedTask | None, now: float) -> list[Run]:
        runs = [Run(owned.id, owned.started_at)] if owned else []
        return [*runs, checked.run] if checked and checked.run and now < checked.run_expires_at else runs

    def _has_received(self, checked: _CheckedTask, nudge: Command) -> bool:
        """The acknowledgements cover deliveries by other workers, and by this one before a restart."""
        if nudge.id in checked.acknowledged_ids:
            return True
        acknowledgements = self._store.get_all(Acknowledgements).get(nudge.id)
        return acknowledgements is not None and acknowledgements.has_task(checked.task.id)


def _is_waiting(task: Task | None) -> bool:
    """A start continues such a task, and begins no new run."""
    return bool(task and task.waits and not (task.ended_at or task.halts))


def _is_running(owned: Task | None, checked: _CheckedTask) -> bool:
    """Checks take precedence over events: an agent's telemetry may report a task that was refused."""
    if owned and owned.ended_at:
        return False
    return bool(owned and owned.active_at) if checked.is_running is None else checked.is_running
