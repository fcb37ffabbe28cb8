"""The `time_intervals:` section, with Alertmanager's syntax and semantics."""

import calendar
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from haltwire.schemas.settings.base import Settings, validate_timezone

_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MINUTES_PER_DAY = 24 * 60
_SHORTEST_MONTH_DAYS = 28
_SYSTEM_LOCATION = "Local"


class Range(NamedTuple):
    """Includes both ends."""

    first: int
    last: int


def _parse_range(value: object, expected: str, names: Sequence[str] = (), *, allows_numbers: bool = True) -> Range:
    """Parse `a` or `a:b`. Each is a number, or one of `names`, which are numbered from 1."""
    parts = [part.strip() for part in str(value).lower().split(":")]
    if len(parts) > 2 or not all(
        part in names or (allows_numbers and re.fullmatch(r"-?[0-9]{1,4}", part)) for part in parts
    ):
        raise ValueError(f"expected {expected}")
    numbers = [names.index(part) + 1 if part in names else int(part) for part in parts]
    return Range(numbers[0], numbers[-1])


def _parse_weekdays(value: object) -> Range:
    days = _parse_range(value, "a day or a range, like saturday or monday:friday", _WEEKDAYS, allows_numbers=False)
    if days.first > days.last:
        raise ValueError("a week starts on sunday, so a range cannot pass saturday; list the days separately")
    return days


def _parse_ascending_range(value: object, *, expected: str, maximum: int, names: Sequence[str] = ()) -> Range:
    numbers = _parse_range(value, expected, names)
    if not 1 <= numbers.first <= numbers.last <= maximum:
        raise ValueError(f"expected {expected}, with the earlier one first")
    return numbers


def _parse_months(value: object) -> Range:
    return _parse_ascending_range(value, expected="a month or a range, like may or 1:3", maximum=12, names=_MONTHS)


def _parse_years(value: object) -> Range:
    return _parse_ascending_range(value, expected="a year or a range, like 2030:2032", maximum=9999)


def _parse_days_of_month(value: object) -> Range:
    expected = "a day from 1 to 31, or from -1 (the last) to -31, or a range like 1:5"
    days = _parse_range(value, expected)
    if not all(1 <= abs(day) <= 31 for day in days):
        raise ValueError(f"expected {expected}")
    first, last = (day + _SHORTEST_MONTH_DAYS if day < 0 else day for day in days)
    if first > last or days.first < 0 < days.last:
        raise ValueError("the first day of the range must not be after its last day, in any month")
    return days


def _parse_time_of_day(value: object) -> int:
    """Return the minutes since midnight. A YAML 1.1 parser has already converted an unquoted `17:00` to that."""
    if type(value) is int:
        minutes = value
    else:
        match = re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])", str(value).strip())
        minutes = 60 * int(match[1]) + int(match[2]) if match else -1
    if not 0 <= minutes <= _MINUTES_PER_DAY:
        raise ValueError("expected a time from 00:00 to 24:00")
    return minutes


def _validate_location(name: str) -> str:
    return name if name == _SYSTEM_LOCATION else validate_timezone(name)


_SCALAR_SCHEMA = WithJsonSchema({"type": ["string", "integer"]})
TimeOfDay = Annotated[int, BeforeValidator(_parse_time_of_day), _SCALAR_SCHEMA]


class TimeRange(Settings):
    start_time: TimeOfDay
    end_time: TimeOfDay
    """Exclusive."""

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.start_time >= self.end_time:
            raise ValueError("start_time must be before end_time; split a night into two ranges at 24:00")
        return self


class TimePeriod(Settings):
    """Contains the times that match every field that is set. A field matches if any of its items does."""

    times: list[TimeRange] | None = None
    weekdays: list[Annotated[Range, BeforeValidator(_parse_weekdays), _SCALAR_SCHEMA]] | None = None
    days_of_month: list[Annotated[Range, BeforeValidator(_parse_days_of_month), _SCALAR_SCHEMA]] | None = None
    months: list[Annotated[Range, BeforeValidator(_parse_months), _SCALAR_SCHEMA]] | None = None
    years: list[Annotated[Range, BeforeValidator(_parse_years), _SCALAR_SCHEMA]] | None = None
    location: Annotated[str, AfterValidator(_validate_location)] = "UTC"
    """An IANA time zone, or `Local` for the worker's."""

    def contains_time(self, time: float) -> bool:
        local = datetime.fromtimestamp(time, None if self.location == _SYSTEM_LOCATION else ZoneInfo(self.location))
        day_count = calendar.monthrange(local.year, local.month)[1]
        times = None if self.times is None else [Range(item.start_time, item.end_time - 1) for item in self.times]
        days = self.days_of_month and [
            Range(*(day + day_count + 1 if day < 0 else day for day in days)) for days in self.days_of_month
        ]
        return (
            _matches_any(times, 60 * local.hour + local.minute)
            and _matches_any(self.weekdays, local.isoweekday() % 7 + 1)
            and _matches_any(days, local.day)
            and _matches_any(self.months, local.month)
            and _matches_any(self.years, local.year)
        )


def _matches_any(ranges: list[Range] | None, value: int) -> bool:
    return ranges is None or any(first <= value <= last for first, last in ranges)


class TimeInterval(Settings):
    name: str = Field(min_length=1, max_length=100)
    time_intervals: list[TimePeriod] = []

    def contains_time(self, time: float) -> bool:
        return any(period.contains_time(time) for period in self.time_intervals)
