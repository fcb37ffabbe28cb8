"""The latest extractions for one task type and site have far fewer items than its earlier ones."""

from bisect import bisect_right
from statistics import median

from haltwire.common.formatting import format_count
from haltwire.detection.detectors.extraction_history import Extraction, ExtractionHistory, Incident, Series
from haltwire.detection.detectors.history_detector import (
    Anomaly,
    HistoryDetector,
    format_fraction,
    get_max_probability,
)
from haltwire.detection.detectors.site_detector import format_source
from haltwire.detection.fleet_messages import ExtractionReported, TaskEnded
from haltwire.detection.statistics import compute_suffix_probability
from haltwire.schemas.detectors import ExtractionDropSettings

_MIN_SAMPLES = 4
_MIN_MISSING_ITEMS = 3
_IDENTICAL_PAGE_COUNT = 13
"""Enough for `identical_results` to fire first, and so to inhibit this alert."""
_SAME_TASK_INTERVAL_S = 300
"""The counts of one task, such as the pages of one short list, are one sample within this interval."""
_DAY_S, _WEEK_S = 86400, 7 * 86400
_MAX_PERIOD_S_BY_SEASON = {_DAY_S: 18 * 3600, _WEEK_S: 3 * _DAY_S}
"""The longest night and the longest weekend."""
_MIN_SEASONAL_PERIOD_S, _SEASON_MARGIN_S = 3 * 3600, 3600
_MAX_BRIEF_PERIOD_S = 900


class ExtractionDrop(HistoryDetector[ExtractionDropSettings]):
    """Ranks the latest counts among the earlier ones, so that a site whose counts vary needs more small ones."""

    recovery_summary = "Item counts are back to normal"

    def on_task_ended(self, message: TaskEnded, now: float) -> None:
        """A task's total falls when pagination breaks, although each page that it reads is full."""
        if message.item_count:
            self.on_extraction(ExtractionReported.from_task_total(message), now)

    def on_extraction(self, message: ExtractionReported, now: float) -> None:
        settings = self.get_settings(message.partition_key)
        if not (message.item_count and settings.enabled):  # `empty_streak` covers a count of 0
            return
        history, item_count = self.update_state(message, now), message.item_count
        if (series := history.series.get(message.series_key)) and series.recent:
            last = series.recent[-1]
            if last.task_id == message.task_id and message.time < last.time + _SAME_TASK_INTERVAL_S:
                last.value, series.max_value = max(last.value, item_count), max(series.max_value, item_count)
                return
        self.add_value(history, message, item_count, settings)

    def is_abnormal(self, value: int, reference: float, settings: ExtractionDropSettings) -> bool:
        return value <= reference * settings.ratio and value <= reference - _MIN_MISSING_ITEMS

    def find_anomaly(
        self, history: ExtractionHistory, series: Series, settings: ExtractionDropSettings
    ) -> Anomaly | None:
        recent = series.recent
        min_usual_count = max(recent[-1].value, recent[-2].value, recent[-3].value) / settings.ratio
        if min_usual_count > series.max_value:  # the common case
            return None
        counts = sorted(series.list_values())
        max_median = counts[min(len(counts) - 1, (len(counts) + len(recent)) // 2)]  # of the counts before any suffix
        if min_usual_count > max_median:
            return None
        for length, small in series.iterate_suffixes(lambda count: count < min_usual_count):
            largest_count, earlier_count = max(extraction.value for extraction in small), len(counts) - length
            if earlier_count < settings.min_samples or largest_count > max_median * settings.ratio:
                return None
            sample_count = len({(other.task_id, other.time // _SAME_TASK_INTERVAL_S) for other in small})
            similar_count, normal_count = bisect_right(counts, largest_count) - len(small), length - len(small)
            probability = compute_suffix_probability(sample_count, normal_count, similar_count, earlier_count)
            is_novel = largest_count <= counts[len(small)] * settings.ratio
            max_probability = get_max_probability(sample_count, normal_count, is_novel=is_novel)
            if sample_count < _MIN_SAMPLES or probability > max_probability:
                continue
            usual_count = median(series.list_values(length))
            if self.is_abnormal(largest_count, usual_count, settings):
                should_wait = any(_may_be_sign_in_page(other.recent) for other in history.series.values())
                return None if should_wait else Anomaly(length, len(small), usual_count)
        return None

    def report_incident(
        self, history: ExtractionHistory, message: ExtractionReported, settings: ExtractionDropSettings
    ) -> None:
        assert history.incident
        series, source = history.series[message.series_key], format_source(message)
        if history.alert and message.time > history.alert.time.timestamp() + settings.accept_after:
            summary = f"{format_count(message.item_count, 'item')} is the new baseline {source}"
            self.output.resolve_alert(history.alert, message.time, summary.strip())
            history.alert, history.incident, history.series = None, None, {}
        elif not _is_expected(history.incident, history.past_periods) and self.record_unhealthy(history, message):
            counts = [extraction.value for extraction in series.recent]
            small_counts = [count for count in counts if self.is_abnormal(count, history.reference, settings)]
            subject = format_fraction(len(small_counts), len(counts), "extractions" if message.series_key else "tasks")
            summary = (
                f"{subject}{source and ' '}{source} found about {format_count(round(median(small_counts)), 'item')},"
                f" against {history.reference:,.0f} before"
            )
            evidence = {
                "item_counts": counts,
                "median_items": history.reference,
                "samples": len(series.baseline),
                "tasks": series.list_task_ids(),
            }
            self.fire_alert(history, message, summary, evidence)


def _is_expected(incident: Incident, past_periods: list[tuple[float, float]]) -> bool:
    """Whether the counts have recovered from such a drop before."""
    time = incident.last_abnormal_at
    # In each batch of tasks that start together, those with the fewest items end first.
    brief_durations_s = [
        end - start for start, end in past_periods if end - start <= _MAX_BRIEF_PERIOD_S and time < end + _WEEK_S
    ]
    if len(brief_durations_s) > 1 and time - incident.started_at <= 2 * max(brief_durations_s):
        return True
    return any(
        start - _SEASON_MARGIN_S <= time - season_s <= end + _SEASON_MARGIN_S
        for start, end in past_periods
        for season_s, max_period_s in _MAX_PERIOD_S_BY_SEASON.items()
        if _MIN_SEASONAL_PERIOD_S <= end - start <= max_period_s
    )


def _may_be_sign_in_page(recent: list[Extraction]) -> bool:
    """Whether different pages have just begun to give one result."""
    pages = {extraction.page_hash for extraction in recent if extraction.result_hash == recent[-1].result_hash}
    results = {extraction.result_hash for extraction in recent}
    return _MIN_SAMPLES <= len(pages) < _IDENTICAL_PAGE_COUNT and len(results) > _MIN_SAMPLES
