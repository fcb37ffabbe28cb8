"""Replays past events to find the alerts and commands that a configuration would have produced."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from haltwire.common.commands import get_scope_task_id
from haltwire.common.decision import filter_stopping_commands
from haltwire.common.formatting import strip_control_characters
from haltwire.common.money import NANO_PER_USD
from haltwire.detection.task import Task
from haltwire.reports.calibration import RateComparison, TypeCalibration
from haltwire.reports.collector import RunCollector
from haltwire.reports.runs import ProgressSnapshot, ResourceUsage, Run, sum_usage
from haltwire.schemas.config import Config
from haltwire.schemas.detectors import Detectors
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert, Command, DeadLetter, Notification
from haltwire.streams.replay import OutputRecord

_NO_PROGRESS = ProgressSnapshot(0, 0, 0, ())


class CommandImpact(Struct):
    """A halt or a drain, and the usage in its scope after it was issued."""

    command: str
    time: datetime
    scope: dict[str, str]
    reason: str
    tasks_stopped: int
    steps_saved: int
    saved_usd: float
    succeeded: list[str]
    """The ids of the tasks that the command would have stopped, but that succeeded."""


class Backtest(Struct, kw_only=True):
    config: str
    events: int
    dead_letters: int
    tasks: int
    spend_usd: float
    spend_incomplete: bool
    alerts: dict[str, int]
    alerts_on_successes: dict[str, int]
    """The subset of `alerts` whose task succeeded."""
    messages: dict[str, int]
    halts: int
    drains: int
    tasks_stopped: int
    successes_stopped: int
    steps_saved: int
    saved_usd: float
    commands: list[CommandImpact]
    calibration: list[TypeCalibration]


def run_backtest(
    items: Iterable[Event | DeadLetter], config: Config, name: str, until: float | None = None
) -> Backtest:
    return _BacktestCollector(_disable_halt_ignored(config)).build_backtest(items, name, until)


def _disable_halt_ignored(config: Config) -> Config:
    """Disable `halt_ignored`, since the recorded agents never received the commands.

    It is disabled rather than filtered from the output, so that it causes no notification or inhibition.
    """
    return config.override_detectors(Detectors.model_validate({"halt_ignored": False}))


class _BacktestCollector(RunCollector):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._active_commands = self.replay.context.commands
        self._rate_comparison = RateComparison(self.replay.context, self.tasks, self.runs)
        self._alert_counts = Counter({rule.name: 0 for rule in config.rules if rule.enabled})
        self._task_alerts: list[tuple[str, Run]] = []
        self._notification_counts = Counter({receiver.name: 0 for receiver in config.receivers})
        self._commands: dict[str, Command] = {}
        self._stopped_runs: dict[Run, tuple[str, ProgressSnapshot]] = {}
        """For each run, the first command id that stops it and its progress at that time, so savings count once."""

    def on_record(self, record: OutputRecord) -> None:
        if isinstance(record, Notification):
            self._notification_counts[record.receiver] += 1
        elif isinstance(record, Command) and record.command in ("halt", "drain"):
            # A task that its drain would have refused could not have spent the drain's allowance.
            if not (record.parent and self.runs.get(get_scope_task_id(record)) in self._stopped_runs):
                self._commands.setdefault(record.id, record)
        elif isinstance(record, Alert) and record.status == "firing":
            self._alert_counts[record.name] += 1
            if run := self.runs.get(record.labels.get("task_id", "")):
                self._task_alerts.append((record.name, run))

    def on_event(self, event: Event, time: float) -> None:
        self._update_run(event, time)
        self._rate_comparison.on_event(event, time)

    def _update_run(self, event: Event, time: float) -> None:
        if not self._commands or event.type in ("ack", "verdict"):
            return super().on_event(event, time)
        previous_run = self.runs.get(event.task_id)
        # A command applies from the event after its trigger. The engine has processed `event`, but the run has not.
        command_id = (
            None
            if previous_run in self._stopped_runs
            else self._find_stopping_command(self.tasks[event.task_id], previous_run, time)
        )
        snapshot = previous_run.create_snapshot(time) if previous_run and command_id else _NO_PROGRESS
        super().on_event(event, time)
        if command_id:
            run = self.runs[event.task_id]
            self._stopped_runs[run] = (command_id, snapshot if run is previous_run else _NO_PROGRESS)
        return None

    def _find_stopping_command(self, task: Task, previous_run: Run | None, time: float) -> str | None:
        """Return the id of the command that stopped the task's root, or else of one that stops the task at `time`."""
        is_root = task.id == task.root_id
        if not is_root and (root := self.runs.get(task.root_id)) and (stop := self._stopped_runs.get(root)):
            return stop[0]
        is_root_start = is_root and (previous_run is None or (previous_run.end_time is not None and not task.ended_at))
        if is_root_start or self._active_commands.may_halt(task.id, task.root_id):
            matching = self._active_commands.find_matching(task.id, task.root_id, task.labels, time)
            for command in filter_stopping_commands(matching, is_root_start=is_root_start):
                if command.time.timestamp() <= time + 1e-6:
                    return command.id
        return None

    def build_backtest(self, items: Iterable[Event | DeadLetter], name: str, until: float | None) -> Backtest:
        runs, summary = self.collect_runs(items, until)
        stopped: defaultdict[str, dict[Run, ProgressSnapshot]] = defaultdict(dict)
        for run, (command_id, snapshot) in self._stopped_runs.items():
            stopped[command_id][run] = snapshot
        impacts = [self._build_impact(command, stopped[command.id]) for command in self._commands.values()]
        return Backtest(
            config=name,
            events=summary.events,
            dead_letters=summary.dead_letters,
            tasks=len(runs),
            spend_usd=round(sum(summary.spend_usd.values()), 9),
            spend_incomplete=summary.spend_incomplete,
            alerts=dict(self._alert_counts.most_common()),
            alerts_on_successes=dict(Counter(alert for alert, run in self._task_alerts if run.succeeded)),
            messages=dict(self._notification_counts.most_common()),
            halts=sum(impact.command == "halt" for impact in impacts),
            drains=sum(impact.command == "drain" for impact in impacts),
            tasks_stopped=len(self._stopped_runs),
            successes_stopped=sum(len(impact.succeeded) for impact in impacts),
            steps_saved=sum(impact.steps_saved for impact in impacts),
            saved_usd=round(sum(impact.saved_usd for impact in impacts), 9),
            commands=impacts,
            calibration=self._rate_comparison.build_calibrations(runs),
        )

    def _build_impact(self, command: Command, stopped: dict[Run, ProgressSnapshot]) -> CommandImpact:
        context = self.replay.context
        mask_name = context.evidence.mask_name
        savings = sum_usage([_compute_savings(run, snapshot) for run, snapshot in stopped.items()])
        return CommandImpact(
            command.command,
            command.time.astimezone(context.config.zone),
            {label: mask_name(value) for label, value in command.scope.items()},
            strip_control_characters(context.evidence.masker.mask_text(command.reason)),
            len(stopped),
            round(savings.step_count),
            round(savings.cost_nano_usd) / NANO_PER_USD,
            [mask_name(run.id) for run in stopped if run.succeeded],
        )


def _compute_savings(run: Run, snapshot: ProgressSnapshot) -> ResourceUsage:
    return run.get_total_usage() if snapshot is _NO_PROGRESS else run.get_usage_since(snapshot)
