"""Consecutive extractions for one task type and site are empty, which usually means that the page has changed."""

from msgspec import Struct, field

from haltwire.common.formatting import format_count
from haltwire.detection.detectors.site_detector import SiteDetector, format_source, get_site_key
from haltwire.detection.evidence import serialize_steps
from haltwire.detection.flapping import MAX_HOLD_S, FlapDamper
from haltwire.detection.fleet_messages import ExtractionReported
from haltwire.schemas.detectors import EmptyStreakSettings
from haltwire.schemas.records import Alert

_MAX_EVIDENCE_ITEMS = 10
_CONFIRMING_EXTRACTIONS = 15


class Streak(Struct, array_like=True):
    length: int = 0
    updated_at: float = 0
    recent_extractions: list[ExtractionReported] = []
    alert: Alert | None = None
    damper: FlapDamper = field(default_factory=FlapDamper)


class EmptyStreak(SiteDetector[EmptyStreakSettings, Streak]):
    state_type = Streak

    def on_extraction(self, message: ExtractionReported, now: float) -> None:
        if message.is_empty:
            self._extend_streak(message, now)
        elif self.table.rows and (key := get_site_key(message)) in self.table.rows:
            streak = self.update_state(message, now)
            streak.damper.record_healthy()
            self.resolve_if_stable(streak, message, "Data is back", _compute_confirmation_s(streak))
            streak.length, streak.recent_extractions = 0, []
            if not streak.alert and streak.damper.has_expired(message.time):
                self.table.pop(key)

    def _extend_streak(self, message: ExtractionReported, now: float) -> None:
        streak, settings = self.update_state(message, now), self.get_settings(message.partition_key)
        streak.length += 1
        if streak.alert:  # the extractions that resolve it must be consecutive
            streak.damper.healthy_count = 0
        streak.recent_extractions = [*streak.recent_extractions[1 - _MAX_EVIDENCE_ITEMS :], message]
        if streak.length < settings.length or not settings.enabled:
            return
        summary = f"{format_count(streak.length, 'extraction')} in a row found nothing {format_source(message)}".strip()
        if should_fire := self.record_unhealthy(streak, message):
            extractions = streak.recent_extractions
            evidence = {
                "tasks": list(dict.fromkeys(extraction.task_id for extraction in extractions)),
                "steps": serialize_steps(extraction.step for extraction in extractions if extraction.step),
            }
            self.fire_alert(streak, message, summary, evidence)
        # Each new streak halts its task, also while the alert of an earlier streak is held open.
        if settings.halt and (should_fire or streak.length == settings.length):
            self.context.task_commander.halt_task_by_id(
                message.task_id, message.root_id, now, message.time, summary, cause=self.name
            )


def _compute_confirmation_s(streak: Streak) -> int:
    """One extraction with data proves little. Return the time in which a relapse would show, at the streak's rate."""
    times = [extraction.time for extraction in streak.recent_extractions]
    if streak.damper.hold_s or len(times) < 2:
        return 0
    return min(MAX_HOLD_S, round(_CONFIRMING_EXTRACTIONS * (max(times) - min(times)) / (len(times) - 1)))
