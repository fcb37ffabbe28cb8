"""The base class of the detectors that compare the extractions of one task type from one site."""

from collections.abc import Iterable
from typing import Any, Protocol

from haltwire.detection.detector import DetectionContext, FleetDetector
from haltwire.detection.flapping import FlapDamper
from haltwire.detection.fleet_messages import ExtractionReported
from haltwire.schemas.detectors import AlertSettings
from haltwire.schemas.records import NOTIFICATION_DELAY_KEY, Alert
from haltwire.state.table import Table

MAX_SITES = 10_000
IDLE_RETENTION_S = 8 * 86400  # longer than the interval between two runs of a weekly job


class SiteState(Protocol):
    updated_at: float
    alert: Alert | None
    damper: FlapDamper


class SiteDetector[S: AlertSettings, State: SiteState](FleetDetector[S]):
    state_type: type[State]

    def __init__(self, name: str, context: DetectionContext) -> None:
        super().__init__(name, context)
        self.table: Table[State] = Table(self.state_type)

    def expire_rows(self, now: float) -> None:
        for key, state in list(self.table.rows.items()):
            is_disabled = state.alert and not self.get_settings(key.partition("\n")[0]).enabled
            if is_disabled or state.updated_at + IDLE_RETENTION_S < now:
                self.table.pop(key)
                self.output.resolve_alert(state.alert, now)

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return (state.alert for state in self.table.rows.values())

    def update_state(self, message: ExtractionReported, now: float) -> State:
        """Return the row of the message's task type and site, marked as changed."""
        key = get_site_key(message)
        state = self.table.rows.get(key) or self.state_type()
        state.updated_at = now
        if evicted := self.table.put_newest(key, state, MAX_SITES):
            self.output.resolve_alert(evicted[1].alert, message.time)
        return state

    def record_unhealthy(self, state: State, message: ExtractionReported) -> bool:
        """Return whether to call `fire_alert`. A historic alert fires again when a live event confirms it."""
        if not state.alert:
            state.damper.record_firing(message.time)
            return True
        state.damper.record_unhealthy(message.time)
        return state.alert.historic and not message.historic

    def resolve_if_stable(self, state: State, message: ExtractionReported, summary: str, delay_s: float = 0) -> None:
        """Resolve the alert with `summary`, unless it has been flapping. The notification waits for `delay_s`."""
        if state.alert and state.damper.can_resolve(message.time):
            evidence = {NOTIFICATION_DELAY_KEY: delay_s} if delay_s else None
            self.output.resolve_alert(
                state.alert, message.time, f"{summary} {format_source(message)}".strip(), evidence
            )
            state.alert = None

    def fire_alert(self, state: State, message: ExtractionReported, summary: str, evidence: dict[str, Any]) -> None:
        state.alert = self.output.fire_alert(
            self.name,
            self.get_settings(message.partition_key),
            message.time,
            {name: value for name, value in message.labels.items() if name in ("task_type", "site")},
            summary,
            evidence,
            occurrence_key=(message.task_id, message.time),
            historic=message.historic,
        )


def get_site_key(message: ExtractionReported) -> str:
    return f"{message.partition_key}\n{message.labels.get('site', '')}"


def format_source(message: ExtractionReported) -> str:
    site = message.labels.get("site")
    return " ".join(
        filter(None, [site and f"on {site}", message.partition_key and f"for {message.partition_key} tasks"])
    )
