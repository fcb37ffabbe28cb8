"""A task reported a success that a validator or a verdict contradicts."""

from haltwire.detection.detector import DetectionContext, TaskDetector
from haltwire.detection.task import Task
from haltwire.schemas.detectors import AlertSettings
from haltwire.schemas.events import SUCCESS_OUTCOMES, Event
from haltwire.state.table import Table
from haltwire.state.timers import TimerQueue

UNKNOWN_TASK_DELAY_S = 30
"""How long a verdict waits for the first event of its task, which it may have overtaken."""


class FalseSuccess(TaskDetector[AlertSettings]):
    def on_end(self, task: Task, event: Event, time: float) -> None:
        if task.outcome == "hallucination":
            self._fire_alert(task, time, "claimed a result that failed validation")
        elif task.outcome in SUCCESS_OUTCOMES:
            self._check_verdict(task, time)
        else:
            if task.alerts:  # a verdict may have fired before the outcome was known
                self.context.task_alerter.resolve_alert(task, self.name, time)
            if task.verdict and (previous := task.previous_run) and not previous.verdict:
                # It came before this run had an outcome, and this run claims nothing for it to contradict.
                previous.verdict = task.verdict
                self._check_verdict(previous, time)

    def on_verdict(self, task: Task, event: Event, time: float) -> None:
        if event.ok:
            self.context.task_alerter.resolve_alert(task, self.name, time)
        else:
            self._check_verdict(task, time)

    def _check_verdict(self, task: Task, time: float) -> None:
        if task.verdict and task.outcome in SUCCESS_OUTCOMES:
            ok, source, _ = task.verdict
            if not ok:
                self._fire_alert(task, time, f"reported {task.outcome}, but {_format_verdict(source)}")

    def _fire_alert(self, task: Task, time: float, description: str) -> None:
        self.fire(task, time, description, {"outcome": task.outcome}, outlives_task=True, repeats=False)


class UnmatchedVerdicts:
    """Fires `false_success` for a failing verdict whose task has no known outcome. `TaskTimers` drives it."""

    def __init__(self, context: DetectionContext, tasks: Table[Task]) -> None:
        self.timers = TimerQueue()
        self._config, self._alerter, self._tasks = context.config, context.task_alerter, tasks

    def schedule_check(self, task: Task) -> None:
        if task.verdict and _is_unknown(task):
            self.timers.schedule_timer(task.id, task.last_arrival_time + UNKNOWN_TASK_DELAY_S)

    def advance_watermark(self, watermark: float) -> None:
        while timer := self.timers.pop_before(watermark):
            if (task := self._tasks.rows.get(timer[1])) and _is_unknown(task):
                self.fire_if_failing(task)
                self._tasks.touch(task.id)

    def fire_if_failing(self, task: Task) -> None:
        """Call when no outcome is expected any more."""
        if not task.verdict or task.verdict[0] or task.outcome:
            return
        _, source, time = task.verdict
        state = "is no longer known, and may have reported a success" if _is_unknown(task) else "reported no outcome"
        settings = self._config.get_detector_settings(task.task_type).false_success
        description, evidence = f"{state}; {_format_verdict(source)}", {"outcome": "unknown"}
        self._alerter.fire_alert(
            task, "false_success", settings, time, description, evidence, outlives_task=True, repeats=False
        )


def _is_unknown(task: Task) -> bool:
    return not (task.last_activity_time or task.outcome)


def _format_verdict(source: str) -> str:
    return f"{f'the check by {source}' if source else 'an outside check'} says that it took no effect"
