"""Alerts that concern a single task, and when they nudge or halt it."""

from collections.abc import Mapping
from typing import Any

from haltwire.common.formatting import truncate_text
from haltwire.common.money import to_usd
from haltwire.detection.clock import InputClock
from haltwire.detection.dependencies.retries import (
    FailingDependencies,
    build_retry_evidence,
    find_retried_dependency,
    is_unrelated_error,
    reset_withheld_halt,
    withhold_halt,
)
from haltwire.detection.evidence import serialize_steps
from haltwire.detection.nudge_messages import build_nudge_message
from haltwire.detection.output import OutputCollector
from haltwire.detection.task import Task
from haltwire.detection.task_commands import TaskCommander, record_repeat
from haltwire.schemas.config import Config
from haltwire.schemas.detectors import AlertSettings

DEFAULT_MIN_REPEATS = 3
"""A model call may already be in flight when a nudge arrives, and may request several tool calls."""


class TaskAlerter:
    def __init__(
        self,
        config: Config,
        output: OutputCollector,
        clock: InputClock,
        commander: TaskCommander,
        get_failing: FailingDependencies,
    ) -> None:
        self._max_retry_s = config.map_detector_settings(lambda settings: settings.dependency_failing.allow_retries)
        self._get_failing = get_failing
        self._commander = commander
        self._output = output
        self._clock = clock

    def fire_alert(
        self,
        task: Task,
        name: str,
        settings: AlertSettings,
        time: float,
        description: str,
        evidence: Mapping[str, Any] = {},
        *,
        labels: Mapping[str, str] = {},
        outlives_task: bool = False,
        may_halt: bool = True,
        occurrence: int = 0,
        **alert_fields: Any,
    ) -> None:
        """Fire the alert at most once for `task`, and nudge or halt the task as `settings` specify.

        `description` completes the summary "Task t1 …". The alert resolves when the task ends. With `outlives_task`,
        it can be resolved even if the task had already ended when it fired. A repeated call only escalates the
        alert. Without `may_halt`, the caller decides when to call `escalate_alert`. `occurrence` is the number of times
        that the alert has already fired and resolved in this run.
        """
        key = f"{name}/{labels['budget']}" if labels else name
        if not settings.enabled:
            return
        if key in task.alerts:
            if may_halt:
                self.escalate_alert(task, key, settings, time, description)
            return
        id_labels = {"task_id": task.id} if task.id == task.root_id else {"task_id": task.id, "root_id": task.root_id}
        summary = _format_summary(task, description)
        # Arrival order can shift `time`, so only the hour is hashed. An evicted id is reused an hour later at earliest.
        occurrence_key: object = None if outlives_task else time // 3600
        if task.run_number or occurrence:
            occurrence_key = (occurrence_key or time, task.run_number, occurrence)
        alert_fields.setdefault("resolves", outlives_task or not task.ended_at)
        evidence = {"spent_usd": to_usd(task.cost_nano_usd), **evidence} if task.cost_nano_usd else dict(evidence)
        if "steps" not in evidence:
            evidence["steps"] = serialize_steps(task.get_recent_steps())
        retried = find_retried_dependency(task, name)
        if retried and not is_unrelated_error(retried[1], self._get_failing().get(retried[0])):
            dependency, streak = retried
            evidence |= build_retry_evidence(dependency, is_shared=streak.is_shared, is_throttled=streak.is_throttled)
        task.alerts[key] = self._output.fire_alert(
            name,
            settings,
            time,
            {**task.labels, **labels, **id_labels},
            summary,
            evidence,
            fingerprint_key=(key, task.id),
            occurrence_key=occurrence_key,
            historic=self._clock.is_historic(task, time),
            **alert_fields,
        )
        if settings.nudge and not task.ended_at:
            message = settings.nudge
            if not isinstance(message, str):
                message = build_nudge_message(task, name, may_halt=settings.halt)
            self._commander.nudge_task(task, key, time, summary, message, occurrence_key or time)
        if may_halt:
            self.escalate_alert(task, key, settings, time, description)

    def escalate_alert(
        self,
        task: Task,
        key: str,
        settings: AlertSettings,
        time: float,
        description: str,
        *,
        min_repeats: int = DEFAULT_MIN_REPEATS,
    ) -> None:
        """Halt the task once if `settings.halt` is set. Call it for each step that repeats the cause of alert `key`.

        If the alert sent a nudge, the halt waits for `min_repeats` such steps, and for the nudge's delivery. A task
        that retries a dependency that fails across the fleet is halted only after `allow_retries`.
        """
        if not settings.halt or task.ended_at:
            return
        if withhold_halt(task, key, self._get_failing, self._max_retry_s[task.task_type]):
            return
        if task.nudges and key in task.nudges and not record_repeat(task, task.nudges[key], time, min_repeats):
            return
        self._commander.halt_task(task, time, _format_summary(task, description), cause=key)

    def resolve_alert(self, task: Task, name: str, time: float) -> None:
        """Resolve the alert `name`, and allow it to fire again for `task`."""
        reset_withheld_halt(task, name)
        self._output.resolve_alert(task.alerts.pop(name, None), time, evidence=build_resolution_evidence(task))


def build_resolution_evidence(task: Task) -> dict[str, Any]:
    """Return the task's cost and outcome, each if it has one."""
    evidence = {"spent_usd": to_usd(task.cost_nano_usd), "outcome": task.outcome}
    return {key: value for key, value in evidence.items() if value}


def _format_summary(task: Task, description: str) -> str:
    type_suffix = f" ({truncate_text(task.task_type, 40)})" if task.task_type else ""
    return f"Task {truncate_text(task.id, 60)}{type_suffix} {description}"
