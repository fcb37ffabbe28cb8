"""Different pages of one site return the same result, such as a sign-in page, although they used to differ."""

from itertools import pairwise, starmap
from operator import eq

from haltwire.common.formatting import truncate_text
from haltwire.detection.detectors.extraction_history import ExtractionHistory, Series
from haltwire.detection.detectors.history_detector import (
    Anomaly,
    HistoryDetector,
    format_fraction,
    get_max_probability,
)
from haltwire.detection.detectors.site_detector import format_source
from haltwire.detection.fleet_messages import ExtractionReported
from haltwire.detection.statistics import compute_suffix_probability
from haltwire.schemas.detectors import IdenticalResultsSettings

_MIN_PAGES, _MIN_TASKS = 5, 3
_MIN_PAGES_OF_FEW_TASKS = 12
"""The pages of one task are related, as the sizes of a product are, and so may have one result."""


class IdenticalResults(HistoryDetector[IdenticalResultsSettings]):
    recovery_summary = "Pages give different results again"

    def on_extraction(self, message: ExtractionReported, now: float) -> None:
        if not message.result_hash or not (settings := self.get_settings(message.partition_key)).enabled:
            return
        history = self.update_state(message, now)
        if (series := history.series.get(message.series_key)) and series.recent:
            last = series.recent[-1]
            if last.page_hash == message.page_hash and last.result_hash == message.result_hash:
                return
        if message.result:
            history.excerpt = message.result_hash, message.result
        self.add_value(history, message, message.result_hash, settings)

    def is_abnormal(self, value: int, reference: float, settings: IdenticalResultsSettings) -> bool:
        return value == reference

    def find_anomaly(
        self, history: ExtractionHistory, series: Series, settings: IdenticalResultsSettings
    ) -> Anomaly | None:
        result_hash = series.recent[-1].value
        if not result_hash == series.recent[-2].value == series.recent[-3].value:
            return None
        values = series.list_values()
        if series.baseline.count(result_hash) > len(values) / 2:  # it is the usual result
            return None
        result_count = values.count(result_hash)
        for length, identical in series.iterate_suffixes(lambda value: value == result_hash):
            earlier_count, known_count = len(values) - length, result_count - len(identical)
            if earlier_count < settings.min_samples:
                return None
            page_count = len({extraction.page_hash for extraction in identical})
            has_few_tasks = len({extraction.task_id for extraction in identical}) < _MIN_TASKS
            normal_count = length - len(identical)
            probability = compute_suffix_probability(page_count, normal_count, known_count, earlier_count)
            if (
                page_count >= (_MIN_PAGES_OF_FEW_TASKS if has_few_tasks else _MIN_PAGES)
                and probability <= get_max_probability(page_count, normal_count, is_novel=not known_count)
                # On some sites, it is normal for consecutive pages to give one result.
                and sum(starmap(eq, pairwise(values[:earlier_count]))) <= earlier_count / 2
            ):
                return Anomaly(length, len(identical), result_hash)
        return None

    def report_incident(
        self, history: ExtractionHistory, message: ExtractionReported, settings: IdenticalResultsSettings
    ) -> None:
        if not self.record_unhealthy(history, message):
            return
        series, source, result_hash = history.series[message.series_key], format_source(message), history.reference
        page_count = len({extraction.page_hash for extraction in series.recent if extraction.value == result_hash})
        other_count = sum(extraction.value != result_hash for extraction in series.recent)
        subject = format_fraction(page_count, page_count + other_count, "different pages")
        summary = f"{subject}{source and ' '}{source} gave the same result"
        evidence = {"page_count": page_count, "samples": len(series.baseline), "tasks": series.list_task_ids()}
        if history.excerpt[0] == result_hash:
            summary += f' ("{truncate_text(history.excerpt[1], 80)}")'
            evidence["result"] = history.excerpt[1]
        self.fire_alert(history, message, summary, evidence)
