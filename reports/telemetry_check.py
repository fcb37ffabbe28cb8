"""Replays a saved export, and records how each kind of span or log record was read."""

import re
from collections import Counter
from dataclasses import dataclass, field
from io import BufferedReader
from typing import NamedTuple

from haltwire.common.masking import Masker
from haltwire.ingest.files import EventFileReader
from haltwire.ingest.otlp.logs import get_event_name
from haltwire.ingest.otlp.records import RawLog, RawSpan
from haltwire.ingest.otlp.spans import SpanConverter
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert, DeadLetter
from haltwire.streams.replay import OutputRecord, Replay

IGNORED = "ignored"
_ROLE_NAMES = {"model": "model call", "tool": "tool call", "agent": "agent run", "chain": "part of a run"}
_TRAILING_NUMBER = re.compile(r"(?<=[ _-])\d+$")
_MAX_NAME_LENGTH = 60
_MAX_KINDS = 1000


class RecordKind(NamedTuple):
    source: str
    name: str
    role: str
    fields: tuple[str, ...]
    """What was found in it, and what is missing."""


@dataclass
class TelemetryCheck:
    kinds: Counter[RecordKind] = field(default_factory=Counter)
    step_counts: Counter[str] = field(default_factory=Counter)
    """By task id."""
    outcomes: Counter[str] = field(default_factory=Counter)
    spend_usd: float = 0
    alerts: list[Alert] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)


class _RecordingConverter(SpanConverter):
    def __init__(self, config: Config, kinds: Counter[RecordKind]) -> None:
        super().__init__(config.otlp)
        self._kinds, self._masker = kinds, Masker(config.mask, config.drop_content)

    def convert_record(self, record: RawSpan | RawLog) -> list[Event]:
        events = super().convert_record(record)
        name = record.name if isinstance(record, RawSpan) else f"log {get_event_name(record)}"
        source, name = (
            self._masker.mask_text(text, _MAX_NAME_LENGTH)
            for text in (self.get_source(record), _TRAILING_NUMBER.sub("N", name))
        )
        for role, fields in map(_describe_event, events) if events else [(IGNORED, ())]:
            # Unlike an action, the name of any other span may hold a URL or a query.
            is_content = self._masker.drop_content and role == IGNORED and isinstance(record, RawSpan)
            kind = RecordKind(source, name.partition(" ")[0] if is_content else name, role, fields)
            if kind in self._kinds or len(self._kinds) < _MAX_KINDS:
                self._kinds[kind] += 1
        return events


def check_telemetry(name: str, stream: BufferedReader, config: Config) -> TelemetryCheck:
    result = TelemetryCheck()

    def add_record(record: OutputRecord) -> None:
        if isinstance(record, DeadLetter):
            result.dead_letters.append(record)
        elif isinstance(record, Alert) and record.status == "firing":
            result.alerts.append(record)

    def add_event(event: Event, _: float) -> None:
        result.step_counts[event.task_id] += event.type == "step"
        if event.span and event.span.is_retraction:
            del result.step_counts[event.task_id]
        elif event.type == "end" and event.outcome:
            result.outcomes[event.outcome] += 1

    reader = EventFileReader(name, config, converter=_RecordingConverter(config, result.kinds))
    result.spend_usd = sum(Replay(config, add_record, add_event).run(reader.read_events(stream)).spend_usd.values())
    return result


def _describe_event(event: Event) -> tuple[str, tuple[str, ...]]:
    role = event.span.role if event.span else "other"
    has_tokens = event.input_tokens or event.output_tokens
    fields = {
        "model": role == "model" and event.model,
        "no model": role == "model" and not event.model,
        "tokens" if role == "model" else "total tokens": has_tokens,
        "no tokens": role == "model" and not has_tokens and not event.error,
        "cache": event.cache_read_tokens or event.cache_write_tokens,
        "cost": event.cost_usd is not None,
        "arguments": event.args is not None,
        "no arguments": event.span and event.span.missing_content,
        "result": event.result is not None,
        "error": event.error,
        "pause": event.span and event.span.status == "paused",
    }
    return _ROLE_NAMES.get(role, IGNORED), tuple(name for name, value in fields.items() if value)
