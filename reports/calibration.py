"""Applies several values of `false_alarm_rate` to one replay, to show what each would flag and halt."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from haltwire.detection.baselines.learner import BaselineLearner
from haltwire.detection.dependencies.retries import is_retrying_failed_dependency
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.loop import get_loop_occurrence
from haltwire.detection.detectors.loop_policy import (
    NO_BASELINE,
    LoopSignal,
    Verdict,
    evaluate_loop,
    evaluate_step_count,
    evaluate_sub_task_count,
)
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.detection.task import Nudge, Task
from haltwire.detection.task_alerts import DEFAULT_MIN_REPEATS
from haltwire.detection.task_commands import NUDGE_DELIVERY_S, record_repeat
from haltwire.reports.runs import Run
from haltwire.schemas.detectors import Detectors
from haltwire.schemas.events import Event
from haltwire.schemas.records import Command, to_datetime
from haltwire.schemas.status_records import Baseline

COMPARED_RATES = (0.005, 0.01, 0.02, 0.05)

type _AlertKey = tuple[Run, str, int]
"""The run, the alert name and the occurrence."""


class RateImpact(Struct):
    """The tasks for which `loop` or `step_anomaly` would fire, and those that `loop: {halt: true}` would halt."""

    false_alarm_rate: float
    is_calibrated: bool
    """Whether the type has had enough successes for this rate by the end of the input."""
    flagged: int = 0
    successes_flagged: int = 0
    halted: int = 0
    successes_halted: int = 0
    steps_saved: int = 0


class TypeCalibration(Struct):
    task_type: str
    tasks: int
    successes: int
    rates: list[RateImpact]


class _RateSimulation:
    def __init__(self, context: DetectionContext, false_alarm_rate: float) -> None:
        config = context.config
        self._settings = config.map_detector_settings(lambda settings: settings)
        self._get_failing = context.get_failing_dependencies
        self._nudges: dict[_AlertKey, Nudge] = {}
        self._withheld_at: dict[_AlertKey, float] = {}
        """When the halt was first withheld because the task was retrying a failing dependency."""
        self.false_alarm_rate = false_alarm_rate
        self.baselines: dict[str, Baseline] = {}
        self._flagged_runs: set[Run] = set()
        self._step_count_at_halt: dict[Run, int] = {}
        overrides = Detectors.model_validate({"loop": {"false_alarm_rate": false_alarm_rate}})
        self._learner = BaselineLearner("step_anomaly", DetectionContext(config.override_detectors(overrides)))

    def get_baseline(self, task: Task) -> Baseline:
        return self.baselines.get(task.task_type, NO_BASELINE)

    def record_verdict(self, task: Task, run: Run, name: str, verdict: Verdict, time: float) -> None:
        """Record what `TaskAlerter` would do for the alert `name`, if `loop` had `halt: true`."""
        if not verdict or run in self._step_count_at_halt:
            return
        self._flagged_runs.add(run)
        settings, is_loop = getattr(self._settings[task.task_type], name), name == "loop"
        if task.ended_at or not (is_loop or settings.halt):
            return
        key = (run, name, get_loop_occurrence(task) if is_loop else 0)
        if settings.nudge and key not in self._nudges:
            command = Command(command="nudge", id=name, scope={"task_id": task.id}, time=to_datetime(time), reason=name)
            self._nudges[key] = Nudge(command, time + NUDGE_DELIVERY_S, task.progress)
        if not verdict.is_halt or self._withhold_halt(task, key):
            return
        if not settings.nudge or record_repeat(task, self._nudges[key], time, DEFAULT_MIN_REPEATS):
            self._step_count_at_halt[run] = run.step_count

    def learn_task(self, message: TaskEnded) -> None:
        self._learner.on_task_ended(message, message.time)
        updates = self._learner.output.status_updates
        self.baselines.update({record.key: record for record in updates.values() if isinstance(record, Baseline)})
        updates.clear()

    def build_impact(self, task_type: str, runs: list[Run]) -> RateImpact:
        impact = RateImpact(self.false_alarm_rate, self.baselines.get(task_type, NO_BASELINE).is_calibrated)
        for run in filter(self._flagged_runs.__contains__, runs):
            impact.flagged += 1
            impact.successes_flagged += run.succeeded
            if run in self._step_count_at_halt:
                impact.halted += 1
                impact.successes_halted += run.succeeded
                impact.steps_saved += run.step_count - self._step_count_at_halt[run]
        return impact

    def _withhold_halt(self, task: Task, key: _AlertKey) -> bool:
        if not is_retrying_failed_dependency(task, key[1], self._get_failing):
            return False
        max_duration_s = self._settings[task.task_type].dependency_failing.allow_retries
        return task.active_at < self._withheld_at.setdefault(key, task.active_at) + max_duration_s


class RateComparison:
    """Observes the replay that has `context`. `tasks` and `runs` are its current tasks and their runs, by task id."""

    def __init__(self, context: DetectionContext, tasks: Mapping[str, Task], runs: Mapping[str, Run]) -> None:
        config = context.config
        all_settings = [config.detectors, *map(config.get_detector_settings, config.task_types)]
        rates = sorted({*COMPARED_RATES, *(settings.loop.false_alarm_rate for settings in all_settings)})
        self._simulations = [_RateSimulation(context, rate) for rate in rates]
        self._step_settings = config.map_detector_settings(lambda settings: settings.step_anomaly)
        self._tasks, self._runs = tasks, runs
        self._signals: list[tuple[Task, LoopSignal]] = []
        context.on_loop_signal = lambda task, signal: self._signals.append((task, signal))

    def on_event(self, event: Event, time: float) -> None:
        """Call after the engine and the task's run have both processed `event`."""
        for signal_task, signal in self._signals:
            if run := self._runs.get(signal_task.id):
                for simulation in self._simulations:
                    verdict = evaluate_loop(signal, simulation.get_baseline(signal_task))
                    simulation.record_verdict(signal_task, run, "loop", verdict, time)
        self._signals.clear()
        if event.type == "step":
            self._evaluate_length(self._tasks[event.task_id], time)
        elif event.type == "end":
            message = TaskEnded.from_task(self._tasks[event.task_id], time, is_historic=False)
            message.halt_verdict = 0  # the recorded agents received no halts, so no run is censored
            for simulation in self._simulations:
                simulation.learn_task(message)

    def build_calibrations(self, runs: Iterable[Run]) -> list[TypeCalibration]:
        """Return one entry for each task type, the most frequent first."""
        runs_by_type: defaultdict[str, list[Run]] = defaultdict(list)
        for run in runs:
            runs_by_type[run.task_type].append(run)
        return [
            TypeCalibration(
                task_type,
                len(type_runs),
                sum(run.succeeded for run in type_runs),
                [simulation.build_impact(task_type, type_runs) for simulation in self._simulations],
            )
            for task_type, type_runs in sorted(runs_by_type.items(), key=lambda item: -len(item[1]))
        ]

    def _evaluate_length(self, task: Task, time: float) -> None:
        # The median does not depend on the rate, so one comparison excludes most steps.
        median_steps = self._simulations[0].get_baseline(task).median_steps
        checks = [(task, evaluate_step_count)] if 0 < median_steps < task.step_count else []
        if task.step_count == 1 and task.root_id != task.id:
            checks.append((self._tasks[task.root_id], evaluate_sub_task_count))
        for checked_task, evaluate_count in checks:
            settings, run = self._step_settings[checked_task.task_type], self._runs.get(checked_task.id)
            if settings.enabled and run and not checked_task.ended_at:
                for simulation in self._simulations:
                    verdict = evaluate_count(checked_task, simulation.get_baseline(checked_task), settings)
                    simulation.record_verdict(checked_task, run, "step_anomaly", verdict, time)
