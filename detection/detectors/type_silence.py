"""`fleet_silent` for one task type: it used to start regularly and has stopped, while the rest of the fleet goes on.

Each type's history is a bitmap of the minutes in which a task started. The starts that a silence has missed are counted
in the same hours of comparable earlier days, so that a type's usual nights and weekends miss none.
"""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low
from zoneinfo import ZoneInfo

from msgspec import Struct, field

from haltwire.common.formatting import format_duration
from haltwire.detection.detector import DetectionContext
from haltwire.detection.evidence import format_task_type
from haltwire.detection.flapping import FlapDamper
from haltwire.detection.fleet_messages import TaskTypeStarted
from haltwire.schemas.detectors import AlertSettings
from haltwire.schemas.records import Alert, to_datetime
from haltwire.state.table import Table

MAX_TASK_TYPES = 1000
RETIREMENT_S = 8 * 86400
"""A type that has been silent for this long is forgotten, and its alert resolves."""
_DAY_MINUTES = 1440
_HISTORY_MINUTES = 30 * _DAY_MINUTES
_FLEET_KEY = "\n"
_MIN_GAPS, _MAX_GAPS = 8, 30
_MIN_PERIOD_MINUTES, _LONG_PERIOD_MINUTES = 5, 360
_MISSED_SCHEDULED_STARTS, _MISSED_RANDOM_STARTS = 3, 20
_REFERENCE_DAYS = 3
_MIN_WORKDAY_MINUTES, _EARLIEST_CLOSING_HOUR = 240, 16


class StartHistory(Struct, array_like=True):
    first_minute: int
    last_minute: int
    bitmap: bytes = b""
    """A little-endian integer. Bit n is set if a task started n minutes before `last_minute`."""
    alert: Alert | None = None
    damper: FlapDamper = field(default_factory=FlapDamper)
    missed_count: int = 0
    next_count_minute: int = 0

    def add_minute(self, minute: int) -> None:
        self.next_count_minute = 0
        shift = min(max(0, minute - self.last_minute), _HISTORY_MINUTES)
        self.first_minute, self.last_minute = min(self.first_minute, minute), max(self.last_minute, minute)
        bits = int.from_bytes(self.bitmap, "little") << shift | 1 << min(self.last_minute - minute, _HISTORY_MINUTES)
        bits &= (1 << _HISTORY_MINUTES) - 1
        self.bitmap = bits.to_bytes(math.ceil(bits.bit_length() / 8), "little")

    def count_minutes(self, start_minute: int, end_minute: int) -> int:
        """Count the minutes with a start, from `start_minute` until just before `end_minute`."""
        end_minute = min(end_minute, self.last_minute + 1)
        bits = int.from_bytes(self.bitmap, "little") >> (self.last_minute + 1 - end_minute)
        return (bits & (1 << max(0, end_minute - start_minute)) - 1).bit_count()

    def list_recent_gaps(self) -> list[int]:
        bits = int.from_bytes(self.bitmap, "little")
        ages: list[int] = []
        while bits and len(ages) <= _MAX_GAPS:
            ages.append((bits & -bits).bit_length())
            bits &= bits - 1
        return [older - newer for newer, older in pairwise(ages)]


class TypeSilence:
    def __init__(self, context: DetectionContext) -> None:
        self.table: Table[StartHistory] = Table(StartHistory)
        """A row for each task type, and one with the minutes in which the fleet had any event."""
        self._output, self._zone = context.output, context.config.zone
        self._settings = context.config.fleet_silence
        self._evaluated_minute = 0

    def rebuild_state(self, now: float) -> None:
        for task_type in [] if self._settings else list(self.table.rows):
            self._delete_history(task_type, now, "No longer in the configuration")

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return (history.alert for history in self.table.rows.values())

    def on_start(self, message: TaskTypeStarted) -> None:
        self._add_minute(_FLEET_KEY, message.time)
        history = self._add_minute(message.task_type, message.time)
        if message.time > history.damper.unhealthy_at > 0:
            history.damper.record_healthy()
            if history.alert and history.damper.can_resolve(message.time):
                self._output.resolve_alert(
                    history.alert, message.time, f"{format_task_type(message.task_type)} start again"
                )
                history.alert = None

    def advance_time(self, time: float, is_historic: bool) -> None:
        """`time` is that of the fleet's latest event. The starts before it must all have been processed."""
        minute = int(time // 60)
        if not self._settings or minute <= self._evaluated_minute:
            return
        self._evaluated_minute, after_minutes = minute, math.ceil(self._settings.after / 60)
        # After a silence of the whole fleet, which has its own alert, each type is given time to start again.
        fleet_history = self._add_minute(_FLEET_KEY, time)
        if not fleet_history.count_minutes(minute - 2 * after_minutes, minute - after_minutes + 1):
            return
        for task_type, history in list(self.table.rows.items()):
            silent_s = (minute - history.last_minute) * 60
            if silent_s > max(RETIREMENT_S, 2 * self._settings.after):
                self._delete_history(task_type, time, f"{format_task_type(task_type)} are no longer expected")
            elif silent_s >= self._settings.after and (
                missed_count := self._update_missed_count(task_type, history, minute)
            ):
                self._record_silence(task_type, history, time, missed_count, is_historic)

    def _update_missed_count(self, task_type: str, history: StartHistory, minute: int) -> int:
        """Counting takes longer as a silence grows, so it is repeated only after a further 2% of it."""
        if minute >= history.next_count_minute:
            history.missed_count = _count_missed_starts(history, minute, self._zone)
            history.next_count_minute = minute + (minute - history.last_minute) // 50
            self.table.touch(task_type)
        return history.missed_count

    def _add_minute(self, key: str, time: float) -> StartHistory:
        minute = int(time // 60)
        history = self.table.rows.get(key) or StartHistory(minute, minute)
        history.add_minute(minute)
        if evicted := self.table.put_newest(key, history, MAX_TASK_TYPES):
            self._output.resolve_alert(evicted[1].alert, time)
        return history

    def _delete_history(self, task_type: str, time: float, summary: str) -> None:
        if history := self.table.pop(task_type):
            self._output.resolve_alert(history.alert, time, summary)

    def _record_silence(
        self, task_type: str, history: StartHistory, time: float, missed_count: int, is_historic: bool
    ) -> None:
        assert self._settings
        self.table.touch(task_type)
        if not history.alert:
            history.damper.record_firing(time)
        elif is_historic or not history.alert.historic:
            history.damper.record_unhealthy(time)
            return
        last_start_time = history.last_minute * 60
        history.alert = self._output.fire_alert(
            "fleet_silent",
            AlertSettings(severity=self._settings.severity),
            time,
            {"task_type": task_type},
            f"{format_task_type(task_type)} have not started for {format_duration(time // 60 * 60 - last_start_time)};"
            f" at least {missed_count:,} usually start in that time",
            {"last_start": to_datetime(last_start_time).isoformat(), "missed_starts": missed_count},
            occurrence_key=(history.last_minute, is_historic),
            historic=is_historic,
        )


def _count_missed_starts(history: StartHistory, minute: int, zone: ZoneInfo) -> int:
    """Return the number of starts that were expected since the last one, or 0 if that many can be missed by chance."""
    gaps = history.list_recent_gaps()
    if len(gaps) < _MIN_GAPS:
        return 0
    period = median_low(gaps)
    regular_count = sum(abs(gap - period) <= max(1, period / 10) for gap in gaps)
    if period >= _MIN_PERIOD_MINUTES and regular_count >= 0.75 * len(gaps):
        min_count, jitter = 1 if period >= _LONG_PERIOD_MINUTES else _MISSED_SCHEDULED_STARTS, period // 4
    else:
        min_count, jitter = _MISSED_RANDOM_STARTS, 1
    last_minute, observed_minutes = history.last_minute, history.last_minute - history.first_minute
    # The time at which a working day begins varies more than the gaps within it.
    end_minute = minute - max(jitter, min(60, (minute - last_minute) // 10))
    missed_count = sum(
        _count_usual_starts(history, *interval) for interval in _split_by_day(last_minute + jitter, end_minute, zone)
    )
    # Before a whole day has been observed, the recent rate is the only reference, unless a working day may have ended.
    may_be_closed = (
        observed_minutes >= _MIN_WORKDAY_MINUTES
        and datetime.fromtimestamp(last_minute * 60, zone).hour >= _EARLIEST_CLOSING_HOUR
    )
    if observed_minutes < _DAY_MINUTES and not may_be_closed and not _has_night(history):
        missed_count = max(missed_count, history.count_minutes(2 * last_minute - end_minute, last_minute))
    return missed_count if missed_count >= min_count else 0


def _has_night(history: StartHistory) -> bool:
    """Whether the history has a pause of four hours. Each minute is one binary digit."""
    return "0" * _MIN_WORKDAY_MINUTES in f"{int.from_bytes(history.bitmap, 'little'):b}"


def _split_by_day(start_minute: int, end_minute: int, zone: ZoneInfo) -> Iterator[tuple[datetime, datetime]]:
    start, end = (datetime.fromtimestamp(minute * 60, zone) for minute in (start_minute, end_minute))
    while start < end:
        midnight = start.replace(hour=0, minute=0) + timedelta(days=1)
        yield start, min(midnight, end)
        start = midnight


def _count_usual_starts(history: StartHistory, start: datetime, end: datetime) -> int:
    """Count the starts between the same local times on earlier days, and return the lower of two medians.

    One is of the same weekday. The other is of the latest working days, or of the latest weekend days.
    """
    same_weekday: list[int] = []
    same_kind: list[int] = []
    for age in range(1, _HISTORY_MINUTES // _DAY_MINUTES):
        earlier_start, earlier_end = start - timedelta(days=age), end - timedelta(days=age)
        start_minute, end_minute = int(earlier_start.timestamp() // 60), int(earlier_end.timestamp() // 60)
        if end_minute <= history.first_minute or (same_kind and start_minute < history.first_minute):
            break
        if start_minute <= history.last_minute and (earlier_start.weekday() < 5) == (start.weekday() < 5):
            same_kind.append(history.count_minutes(start_minute, end_minute))
            if age % 7 == 0:
                same_weekday.append(same_kind[-1])
    return min((median_low(counts[:_REFERENCE_DAYS]) for counts in (same_weekday, same_kind) if counts), default=0)
