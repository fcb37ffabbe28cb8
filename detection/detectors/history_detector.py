"""The base class of the detectors that test a site's latest extractions against its earlier ones."""

from typing import NamedTuple

from haltwire.detection.detectors.extraction_history import (
    MAX_SERIES,
    MIN_RUN_LENGTH,
    Extraction,
    ExtractionHistory,
    Incident,
    Series,
)
from haltwire.detection.detectors.site_detector import SiteDetector
from haltwire.detection.flapping import MIN_HEALTHY_SAMPLES
from haltwire.detection.fleet_messages import ExtractionReported
from haltwire.schemas.detectors import AlertSettings

_MAX_PROBABILITY = 5e-7
_MAX_NOVEL_PROBABILITY, _MAX_NOVEL_RUN_PROBABILITY = 2e-5, 2e-4
"""For values unlike any earlier one. Only a short history needs these, so a site has few chances to pass them."""
_LONG_RUN_LENGTH = 5
_MAX_PAST_PERIODS = 10
_MAX_SERIES_IDLE_S = 86400
"""An alert resolves if its series has no extraction for this long, while another series does."""


class Anomaly(NamedTuple):
    length: int
    """The number of the latest extractions that it spans."""
    abnormal_count: int
    reference: float


class HistoryDetector[S: AlertSettings](SiteDetector[S, ExtractionHistory]):
    """One alert covers all series of a site. It outlasts an incident if the site has been flapping."""

    state_type = ExtractionHistory
    recovery_summary: str

    def find_anomaly(self, history: ExtractionHistory, series: Series, settings: S) -> Anomaly | None:
        """Test the latest extractions of `series`, which has more than `MIN_RUN_LENGTH`."""
        raise NotImplementedError

    def is_abnormal(self, value: int, reference: float, settings: S) -> bool:
        raise NotImplementedError

    def report_incident(self, history: ExtractionHistory, message: ExtractionReported, settings: S) -> None:
        """Called for each abnormal extraction of `history.incident`."""
        raise NotImplementedError

    def add_value(self, history: ExtractionHistory, message: ExtractionReported, value: int, settings: S) -> None:
        key, incident = message.series_key, history.incident
        if (incident or history.alert) and key != history.incident_series_key:
            self._check_idle_series(history, message)
            if incident:
                return
        series = history.series.get(key) or _create_series(history, key)
        extraction = Extraction(message.time, value, message.task_id, message.result_hash, message.page_hash)
        series.add_extraction(extraction, is_baseline_frozen=incident is not None)
        can_test = not incident and len(series.recent) > MIN_RUN_LENGTH
        if can_test and (anomaly := self.find_anomaly(history, series, settings)):
            series.baseline, series.recent = series.list_values(anomaly.length), series.recent[-anomaly.length :]
            is_intermittent = anomaly.abnormal_count < anomaly.length
            history.incident = Incident(series.recent[0].time, series.last_time, is_intermittent)
            history.incident_series_key, history.reference = key, anomaly.reference
            self.report_incident(history, message, settings)
        elif key == history.incident_series_key and message.time >= series.last_time:  # not from a partition that lags
            if not self.is_abnormal(value, history.reference, settings):
                self._record_normal(history, message)
            elif incident:
                incident.is_intermittent |= incident.normal_count > 0
                incident.last_abnormal_at, incident.normal_count = message.time, 0
                self.report_incident(history, message, settings)

    def _record_normal(self, history: ExtractionHistory, message: ExtractionReported) -> None:
        history.damper.record_healthy()
        if incident := history.incident:
            incident.normal_count += 1
            if incident.normal_count < (MIN_HEALTHY_SAMPLES if incident.is_intermittent else MIN_RUN_LENGTH):
                return
            _end_incident(history, incident)
        self.resolve_if_stable(history, message, self.recovery_summary)

    def _check_idle_series(self, history: ExtractionHistory, message: ExtractionReported) -> None:
        series = history.series.get(history.incident_series_key or "", Series())
        if message.time > max(series.last_time, history.damper.unhealthy_at) + _MAX_SERIES_IDLE_S:
            if history.incident:
                _end_incident(history, history.incident)
            self.output.resolve_alert(history.alert, message.time)
            history.alert = None


def get_max_probability(abnormal_count: int, normal_count: int, *, is_novel: bool) -> float:
    """Return the significance level for a suffix with these numbers of extractions."""
    if not is_novel:
        return _MAX_PROBABILITY
    is_long_run = abnormal_count >= _LONG_RUN_LENGTH and not normal_count
    return _MAX_NOVEL_RUN_PROBABILITY if is_long_run else _MAX_NOVEL_PROBABILITY


def format_fraction(count: int, total_count: int, noun: str) -> str:
    return f"{count} {noun} in a row" if count == total_count else f"{count} of the last {total_count} {noun}"


def _create_series(history: ExtractionHistory, key: str) -> Series:
    if len(history.series) == MAX_SERIES:
        del history.series[min(history.series, key=lambda other_key: history.series[other_key].last_time)]
    return history.series.setdefault(key, Series())


def _end_incident(history: ExtractionHistory, incident: Incident) -> None:
    period = incident.started_at, incident.last_abnormal_at
    history.incident, history.past_periods = None, [*history.past_periods[1 - _MAX_PAST_PERIODS :], period]
    for series in history.series.values():
        series.recent = [extraction for extraction in series.recent if extraction.time < incident.started_at]
