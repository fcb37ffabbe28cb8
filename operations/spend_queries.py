"""Answers a spend query from the stored daily totals or, for a label that they lack, from the input topics."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta

from haltwire.common.money import format_usd
from haltwire.detection.spend.aggregator import list_tracked_labels
from haltwire.detection.spend.history import HISTORY_DAYS, SpendChunk, build_chunks
from haltwire.ingest.files import EventOrDeadLetter
from haltwire.schemas.api.spend import DEFAULT_DAY_COUNT, SpendQuery, SpendReport
from haltwire.schemas.config import Config
from haltwire.schemas.detectors import Detectors
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.events import Event
from haltwire.schemas.settings.budgets import SpendSettings
from haltwire.schemas.time_options import parse_range_time
from haltwire.state.calendar import get_period
from haltwire.status.spend_report import build_report
from haltwire.streams.kafka.history import read_history
from haltwire.streams.kafka.spend_reader import read_spend_chunks
from haltwire.streams.replay import Replay

_LOOKBACK_S = 86400
"""Input is read from this long before the range, for the labels of tasks that began earlier. It also covers a spend
record that was written before its day began in the query's time zone."""
_PARTIAL_SCAN_TIMEOUT_S = 5
"""For a label that is stored on only some days. The stored totals are used if the input takes longer to read."""
_ROUNDING_NANO_USD = 5_000_000


def query_spend(config: Config, query: SpendQuery, now: float, timeout_s: float = math.inf) -> SpendReport:
    """Blocks while it reads Kafka. `timeout_s` limits a read of the input topics. Raises `HaltwireError`."""
    days = first_day, last_day = _resolve_days(query, config, now)
    start_time = get_period(first_day.isoformat(), "day", config.zone).start
    chunks = read_spend_chunks(config.kafka, first_day.isoformat(), last_day.isoformat(), start_time - _LOOKBACK_S)
    stored_names = set(list_tracked_labels(config)).union(*(chunk.labels for chunk in chunks))
    names = list(dict.fromkeys((*query.by, *query.match)))
    if missing_names := [name for name in names if name not in stored_names]:
        return _query_input(_InputScan(config, names, timeout_s), query, days, chunks, missing_names)
    report = build_report(chunks, query, days, config.timezone)
    if partial_days := {chunk.day for chunk in chunks if not all(map(chunk.is_stored_by, names))}:
        scan = _InputScan(config, names, min(timeout_s, _PARTIAL_SCAN_TIMEOUT_S))
        if replacements := _read_whole_days(scan, partial_days, chunks):
            replaced_days = {chunk.day for chunk in replacements}
            chunks = [chunk for chunk in chunks if chunk.day not in replaced_days] + replacements
            report = scan.mark_report(build_report(chunks, query, days, config.timezone), [])
    if query.since and start_time < now - HISTORY_DAYS * 86400:
        return report.model_copy(update={"notes": [*report.notes, f"Totals are retained for {HISTORY_DAYS} days."]})
    return report


def _resolve_days(query: SpendQuery, config: Config, now: float) -> tuple[date, date]:
    def get_day(seconds: float) -> date:
        # Earlier and later days have no spend, and arithmetic on them can overflow.
        return datetime.fromtimestamp(min(max(seconds, 86400 * 400), now + 86400 * 3650), config.zone).date()

    last_day = get_day(now)
    if query.until is not None:
        until = parse_range_time("until", query.until, config.zone, now)
        is_date = re.fullmatch(r"\s*\d{4}-\d\d-\d\d\s*", query.until)
        last_day = get_day(until if is_date else until - 0.001)
    if query.since is None:
        return last_day - timedelta(days=DEFAULT_DAY_COUNT - 1), last_day
    first_day = get_day(parse_range_time("since", query.since, config.zone, now))
    if first_day > last_day:
        raise HaltwireError(f"since ({first_day}) must not be later than until ({last_day})")
    return first_day, last_day


def _query_input(
    scan: _InputScan, query: SpendQuery, days: tuple[date, date], stored: list[SpendChunk], missing_names: list[str]
) -> SpendReport:
    chunks = scan.read_chunks(days[0].isoformat(), days[1].isoformat(), stored)
    notes = [scan.describe_source(missing_names)]
    stored_nano_usd, read_nano_usd = _sum_by_day(stored).total(), _sum_by_day(chunks).total()
    if stored_nano_usd - read_nano_usd >= _ROUNDING_NANO_USD:
        read_text, stored_text = format_usd(read_nano_usd), format_usd(stored_nano_usd)
        notes.append(f"They account for {read_text} of the {stored_text} spent in the range.")
    return scan.mark_report(build_report(chunks, query, days, scan.config.timezone), notes)


def _read_whole_days(scan: _InputScan, days: set[str], stored: list[SpendChunk]) -> list[SpendChunk]:
    """Return the chunks of those of `days` whose spend is all in the input topics."""
    try:
        chunks = scan.read_chunks(min(days), max(days), stored)
    except HaltwireError:  # the report then notes the days that lack the label
        return []
    stored_sums, read_sums = _sum_by_day(stored), _sum_by_day(chunks)
    whole_days = {day for day in days if stored_sums[day] - read_sums[day] < _ROUNDING_NANO_USD}
    return [chunk for chunk in chunks if chunk.day in whole_days]


def _sum_by_day(chunks: Iterable[SpendChunk]) -> Counter[str]:
    sums = Counter[str]()
    for chunk in chunks:
        sums[chunk.day] += sum(chunk.nano_usd)
    return sums


class _InputScan:
    """Charges past events again, with the same code as a worker, and with the query's labels in the spend keys."""

    def __init__(self, config: Config, names: list[str], timeout_s: float) -> None:
        # Only `unpriced_model` bears on spend.
        detectors = Detectors.model_validate(dict.fromkeys(Detectors.model_fields.keys() - {"unpriced_model"}, False))
        updates = {"budgets": [], "rules": [], "conduct": [], "task_types": {}, "detectors": detectors}
        self.config = config.model_copy(update=updates | {"spend": SpendSettings(labels=names)})
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._earliest_time: datetime | None = None

    def read_chunks(self, first_day: str, last_day: str, stored: list[SpendChunk]) -> list[SpendChunk]:
        """`stored` tells which days have lost input."""
        replay = Replay(self.config, lambda record: None)
        replay.run(self._read_events(first_day, last_day))
        ledger, estimated_days = replay.tasks.spend.aggregator.ledger, replay.fleet.unpriced_models.days.rows
        lost_days = {chunk.day for chunk in stored if chunk.input_lost}
        sections = [section for section in ledger.keys_by_section if first_day <= section <= last_day]
        chunks = [chunk for section in sections for chunk in build_chunks(ledger, section)]
        for chunk in chunks:
            chunk.input_lost = chunk.day in lost_days
            chunk.incomplete = chunk.input_lost or chunk.day in estimated_days
        return chunks

    def mark_report(self, report: SpendReport, notes: list[str]) -> SpendReport:
        updates = {"source": "input", "input_since": self._earliest_time, "notes": notes + report.notes}
        return report.model_copy(update=updates)

    def _read_events(self, first_day: str, last_day: str) -> Iterator[EventOrDeadLetter]:
        """Events after the range are read too: they may give a task's labels or correct its cost."""
        since = get_period(first_day, "day", self.config.zone).start - _LOOKBACK_S
        until = get_period(last_day, "day", self.config.zone).end + _LOOKBACK_S
        for item in read_history(self.config, since, until, on_read=self._check_deadline):
            if isinstance(item, Event) and isinstance(item.time, datetime):
                self._earliest_time = min(item.time, self._earliest_time or item.time)
            yield item

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise HaltwireError(
                f"timed out after {self._timeout_s:g} s reading the input topics; shorten the range, run "
                "`haltwire spend` with --config, or add the label to spend.labels"
            )

    def describe_source(self, missing_names: list[str]) -> str:
        coverage_text = "have no event in the range"
        if self._earliest_time:
            coverage_text = f"have events since {self._earliest_time.astimezone(self.config.zone):%Y-%m-%d %H:%M %Z}"
        return (
            f"Totals are not stored by {' or '.join(missing_names)} (see spend.labels), so this is from the input "
            f"topics, which {coverage_text}."
        )
