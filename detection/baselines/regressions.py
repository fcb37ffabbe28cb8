"""`loop_regression`: nearly all successful tasks of a type have begun to loop.

The learnt limits follow such a change, and `loop` stops firing for each task. This alert lasts until it is reverted.
"""

from msgspec import Struct

from haltwire.common.formatting import format_count
from haltwire.detection.detectors.loop_policy import UNMISTAKABLE_STREAK
from haltwire.detection.evidence import format_task_type
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.detection.output import OutputCollector
from haltwire.schemas.detectors import Detectors
from haltwire.schemas.records import Alert

_MIN_REFERENCE_SAMPLES = 10
_WINDOW_SIZE = 20
_FIRING_COUNT = 18
_RESOLVING_COUNT = 5
_IDLE_TIMEOUT_S = 7 * 86400
_MAX_EVIDENCE_TASKS = 5


class LoopRegression(Struct, array_like=True):
    reference_repeats: int = UNMISTAKABLE_STREAK - 1
    """The lowest value that the type's maximum repeats have had. A gradual increase raises only the current maximum."""
    looping_run_bits: int = 0
    """One bit for each of the last `_WINDOW_SIZE` successful runs, set if it looped."""
    task_ids: list[str] = []
    looped_at: float = 0
    alert: Alert | None = None

    def update_reference(self, max_repeats: int, sample_count: int) -> None:
        if sample_count >= _MIN_REFERENCE_SAMPLES:
            self.reference_repeats = min(self.reference_repeats, max_repeats)

    def record_success(self, message: TaskEnded, settings: Detectors, output: OutputCollector) -> None:
        if message.has_retried_outage:  # `dependency_failing` reports that
            return
        threshold = max(self.reference_repeats, settings.loop.repeats - 1)
        is_looping = message.peak_repeats > threshold
        self.looping_run_bits = (self.looping_run_bits << 1 | is_looping) % 2**_WINDOW_SIZE
        looping_count = self.looping_run_bits.bit_count()
        if is_looping:
            self.task_ids, self.looped_at = [*self.task_ids[1 - _MAX_EVIDENCE_TASKS :], message.task_id], message.time
            if looping_count >= _FIRING_COUNT and (not self.alert or (self.alert.historic and not message.historic)):
                self._fire_alert(message, settings, output, looping_count, threshold)
        elif self.alert and looping_count <= _RESOLVING_COUNT:
            summary = f"{format_task_type(message.partition_key)} no longer loop"
            self.resolve_alert(output, message.time, summary)

    def is_alert_expired(self, settings: Detectors, now: float) -> bool:
        is_enabled = settings.loop.enabled and settings.loop_regression.enabled
        return not is_enabled or now > self.looped_at + _IDLE_TIMEOUT_S

    def resolve_alert(self, output: OutputCollector, time: float, summary: str | None = None) -> None:
        output.resolve_alert(self.alert, time, summary)
        self.alert = None

    def _fire_alert(
        self, message: TaskEnded, settings: Detectors, output: OutputCollector, looping_count: int, threshold: int
    ) -> None:
        task_type = message.partition_key
        self.alert = output.fire_alert(
            "loop_regression",
            settings.loop_regression,
            message.time,
            {"task_type": task_type} if task_type else {},
            f"{format_task_type(task_type)} have begun to loop:"
            f" {looping_count} of the last {_WINDOW_SIZE} successes"
            f" repeated more than {format_count(threshold, 'time')}",
            {"looping_tasks": looping_count, "repeat_threshold": threshold, "tasks": self.task_ids},
            fingerprint_key=task_type,
            occurrence_key=(message.task_id, message.time),
            historic=message.historic,
        )
