"""Decoded OTLP records, before any adapter has read them."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from haltwire.ingest.attributes import Attributes
from haltwire.schemas.errors import InvalidEventError

LABEL_PREFIX = "haltwire.label."
STATUS_OK, STATUS_ERROR = 1, 2

type Signal = Literal["traces", "logs"]
type RawRecord = RawSpan | RawLog | InvalidEventError


class SpanEvent(NamedTuple):
    name: str
    time_ns: float
    attributes: Attributes


class RawSpan(Struct, gc=False):
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: float
    end_ns: float
    flags: int
    status_code: int
    status_message: str
    attributes: Attributes
    resource: Attributes
    scope: str
    decode_events: Callable[[], Iterable[SpanEvent]] = tuple
    """Span events are decoded on demand, since most of them are prompts."""
    is_log: bool = False
    """Whether `logs.py` built this span from a log record."""


class RawLog(Struct, gc=False):
    trace_id: str
    span_id: str
    event_name: str
    time_ns: float
    attributes: Attributes
    resource: Attributes
    scope: str
