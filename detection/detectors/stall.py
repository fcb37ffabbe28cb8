"""An open task has had no activity for longer than its stall timeout. `task_timers.py` decides when to check."""

from datetime import datetime, tzinfo

from haltwire.common.formatting import format_duration, truncate_text
from haltwire.detection.detector import DetectionContext
from haltwire.detection.evidence import format_step
from haltwire.detection.task import Task, Wait
from haltwire.schemas.detectors import StallSettings


class StallDetector:
    def __init__(self, context: DetectionContext) -> None:
        config = context.config
        self._alerter, self._clock, self._zone = context.task_alerter, context.clock, config.zone
        self._settings_by_type = config.map_detector_settings(lambda settings: settings.stall)
        self.min_timeout_s = min(
            [config.detectors.stall.after, *(self._settings_by_type[key].after for key in config.task_types)]
        )

    def get_timeout_s(self, task: Task) -> float:
        """Return how long the task may be inactive. A wait extends this, and never shortens it."""
        timeout_s = self._get_settings(task).after
        return (
            max(timeout_s, _get_longest_wait(task.waits).deadline - task.last_activity_time)
            if task.waits
            else timeout_s
        )

    def is_gap_a_stall(self, task: Task, time: float) -> bool:
        """Whether the task's inactivity until the event time `time` exceeded its timeout."""
        start, timeout_s = task.last_activity_time, self.get_timeout_s(task)
        if time - start <= timeout_s:
            return False
        # A time with no offset in a repeated local hour may have been read as the wrong one of the two.
        timeout_s += max(_measure_ambiguity(start, self._zone), _measure_ambiguity(time, self._zone))
        deadline = self._clock.outages.compute_deadline(start, timeout_s)
        # Live events that fill the gap may still be waiting on a partition that forwards them.
        return deadline < time and deadline <= max(self._clock.forwarded_until, self._clock.first_start_time)

    def fire_alert(self, task: Task, *, has_resumed: bool = False) -> None:
        """Mark `task` as stalled. If it `has_resumed` already, the stall is reported but the task is not halted."""
        task.is_stalled = True
        settings = self._get_settings(task)
        timeout_s = self.get_timeout_s(task)
        description = f"has been silent for {format_duration(timeout_s)}"
        if task.waits:
            reason = _get_longest_wait(task.waits).reason
            description += f", past the timeout of its wait{f' for {truncate_text(reason, 60)}' if reason else ''}"
        if has_resumed:
            settings = settings.model_copy(update={"halt": False})
        elif task.recent_steps:
            description += f"; its last step was {format_step(task.last_step)}"
        time = task.last_activity_time + timeout_s
        self._alerter.fire_alert(task, "stall", settings, time, description, outlives_task=True)

    def resolve_alert(self, task: Task, time: float) -> None:
        task.is_stalled = False
        self._alerter.resolve_alert(task, "stall", time)

    def _get_settings(self, task: Task) -> StallSettings:
        return self._settings_by_type[task.task_type]


def _measure_ambiguity(time: float, zone: tzinfo) -> float:
    """Return the seconds between the two instants that have the local time of `time`, or 0 if only one has."""
    local_time = datetime.fromtimestamp(time, zone)
    return local_time.replace(fold=1).timestamp() - local_time.replace(fold=0).timestamp()


def _get_longest_wait(waits: dict[str, Wait]) -> Wait:
    return max(waits.values(), key=lambda wait: wait.deadline)
