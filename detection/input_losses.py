"""The `input_lost` alert, and the days whose spend may be wrong because of it."""

from collections.abc import Iterator
from datetime import date, timedelta

from msgspec import Struct

from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import InputLost
from haltwire.detection.spend.aggregator import RETENTION_DAYS
from haltwire.schemas.records import Alert
from haltwire.state.calendar import get_local_day
from haltwire.state.table import Table

BLOCKED_REPORT_INTERVAL_S = 5
"""How often a stage repeats its report while input is blocked."""
_BLOCKED_TTL_S = 3 * BLOCKED_REPORT_INTERVAL_S
_LOSS_TTL_S = 24 * 3600
_MERGE_WINDOW_S = 600
"""Reports for one topic within this time of the first are one incident: each partition sends its own."""


class LossIncident(Struct, array_like=True):
    report: InputLost
    expires_at: float
    alert: Alert | None


class InputLosses:
    def __init__(self, context: DetectionContext) -> None:
        self.incidents: Table[LossIncident] = Table(LossIncident)
        self.lost_days: Table[bool] = Table(bool)
        """The days from which input is permanently lost."""
        self.incomplete_days: set[str] = set()
        """`lost_days`, and the days of input that is blocked now. It is updated in place."""
        self._config = context.config
        self._output = context.output

    def rebuild_state(self) -> None:
        self._update_incomplete_days()

    def on_report(self, report: InputLost) -> None:
        if report.affects_spend and not report.is_blocked:
            for day in self._list_days(report.since, report.time):
                self.lost_days.put(day, True)
            for day in sorted(self.lost_days.rows)[:-RETENTION_DAYS]:
                self.lost_days.pop(day)
        key = f"{report.topic}/{'blocked' if report.is_blocked else 'lost'}"
        incident = self.incidents.rows.get(key)
        expires_at = report.time + (_BLOCKED_TTL_S if report.is_blocked else _LOSS_TTL_S)
        if incident and (report.is_blocked or report.time < incident.report.time + _MERGE_WINDOW_S):
            incident.expires_at = max(incident.expires_at, expires_at)
            self.incidents.touch(key)
        else:
            if incident:
                self._output.resolve_alert(incident.alert, report.time, "Replaced by a later loss on this topic.")
            self.incidents.put(key, LossIncident(report, expires_at, self._fire_alert(report)))
        self._update_incomplete_days()

    def expire_incidents(self, watermark: float) -> None:
        """Every report sent before `watermark` must have been processed."""
        for key in [key for key, incident in self.incidents.rows.items() if incident.expires_at < watermark]:
            incident = self.incidents.rows[key]
            summary = "Its input is being read again." if incident.report.is_blocked else "No further loss for a day."
            self._output.resolve_alert(incident.alert, incident.expires_at, f"Topic {incident.report.topic}: {summary}")
            self.incidents.pop(key)
            self._update_incomplete_days()

    def get_firing_alerts(self) -> Iterator[Alert | None]:
        return (incident.alert for incident in self.incidents.rows.values())

    def _fire_alert(self, report: InputLost) -> Alert | None:
        return self._output.fire_alert(
            "input_lost",
            self._config.detectors.input_lost,
            report.time,
            {"topic": report.topic},
            f"Topic {report.topic} {report.description}{'. Spend is incomplete' * report.affects_spend}",
            {"spend_incomplete": report.affects_spend},
            # A new fingerprint for each incident, so that it pages even if the previous one was only acknowledged.
            fingerprint_key=(report.topic, report.is_blocked, report.time),
            repeats=report.is_blocked,
        )

    def _update_incomplete_days(self) -> None:
        days = set(self.lost_days.rows)
        for incident in self.incidents.rows.values():
            if incident.report.is_blocked and incident.report.affects_spend:
                days.update(self._list_days(incident.report.since, incident.expires_at))
        if days != self.incomplete_days:
            self.incomplete_days.clear()
            self.incomplete_days.update(days)

    def _list_days(self, start_time: float, end_time: float) -> list[str]:
        first_day, last_day = (
            date.fromisoformat(get_local_day(time, self._config.zone)) for time in (min(start_time, end_time), end_time)
        )
        day_count = min((last_day - first_day).days + 1, RETENTION_DAYS)
        return [(last_day - timedelta(days=index)).isoformat() for index in range(day_count)]
