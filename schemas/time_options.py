"""Parses the start or end of a time range, as an operator writes it."""

from datetime import datetime, tzinfo

from haltwire.schemas.errors import HaltwireError, InvalidEventError
from haltwire.schemas.event_coercion import parse_time
from haltwire.schemas.events import MIN_EPOCH_MILLISECONDS
from haltwire.schemas.settings.base import parse_duration

_MAX_EPOCH_MILLISECONDS = 1e14


def parse_range_time(option: str, text: str, zone: tzinfo, now: float) -> float:
    """Convert `text` to epoch seconds. It is an event timestamp, or a duration before `now` such as `2h`."""
    try:
        return now - parse_duration(text)
    except ValueError:
        pass
    try:
        value = parse_time(text)
    except InvalidEventError:
        examples = "a duration like 7d, a date like 2026-06-01, a time like 2026-06-01T09:00:00Z, or epoch seconds"
        raise HaltwireError(f"{option}: expected {examples}") from None
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=zone)).timestamp()
    if not 0 <= value < _MAX_EPOCH_MILLISECONDS:
        raise HaltwireError(f"{option}: expected epoch seconds or milliseconds, got {value:g}")
    return value / 1000 if value > MIN_EPOCH_MILLISECONDS else value
