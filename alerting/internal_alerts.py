"""Alerts that the delivery stage emits about itself and about fleet silence."""

from haltwire.alerting.messages import DeliveryFailure
from haltwire.alerting.notification_group import NotificationGroup
from haltwire.common.formatting import format_duration
from haltwire.schemas.matchers import format_labels
from haltwire.schemas.records import Alert, Severity, derive_id, to_datetime
from haltwire.schemas.settings.routing import FleetSilence

FLEET_SILENT_FINGERPRINT = derive_id("fleet_silent", "")


def list_destination_fingerprints(identity: str) -> list[str]:
    """Return the fingerprints of the alerts that resolve when destination `identity` accepts a message."""
    return [derive_id(name, identity) for name in ("delivery_failed", "delivery_delayed")]


def build_fleet_silent_alert(settings: FleetSilence, last_event_at: float) -> Alert:
    summary = f"No agent has sent an event for {format_duration(settings.after)}."
    return _build_alert("fleet_silent", "", settings.severity, last_event_at + settings.after, summary, {})


def build_delivery_failure_alert(group: NotificationGroup, failure: DeliveryFailure, now: float) -> Alert:
    destination_name = f"{group.receiver} ({group.kind})"
    if failure.is_permanent:
        summary = f"{destination_name} refused the message about {format_labels(group.labels)}: {failure.reason}"
        return _build_alert(
            "delivery_failed", group.identity, "critical", now, summary, _build_destination_labels(group), repeats=False
        )
    summary = f"{destination_name} is not accepting messages, which are kept and tried again: {failure.reason}"
    return _build_alert("delivery_delayed", group.identity, "warning", now, summary, _build_destination_labels(group))


def build_incident_left_open_alert(group: NotificationGroup, failure: DeliveryFailure, now: float) -> Alert:
    summary = (
        f"Resolve the incident about {format_labels(group.labels)} at {group.receiver} ({group.kind}) manually: "
        f"{failure.reason}"
    )
    return _build_alert(
        "incident_left_open", group.key, "warning", now, summary, _build_destination_labels(group), resolves=False
    )


def build_test_alert(now: float) -> Alert:
    summary = "This is a test from `haltwire check`. Nothing is wrong."
    return _build_alert("test", str(now), "critical", now, summary, {}, resolves=False)


def _build_destination_labels(group: NotificationGroup) -> dict[str, str]:
    return {"receiver": group.receiver, "integration": group.kind, "destination": group.identity}


def _build_alert(
    name: str, fingerprint_key: str, severity: Severity, time: float, summary: str, labels: dict[str, str],
    *, repeats: bool = True, resolves: bool = True,
) -> Alert:  # fmt: skip
    return Alert(
        id=derive_id(name, fingerprint_key, time),
        name=name,
        severity=severity,
        time=to_datetime(time),
        starts_at=to_datetime(time),
        fingerprint=derive_id(name, fingerprint_key),
        labels=labels,
        summary=summary,
        repeats=repeats,
        resolves=resolves,
    )
