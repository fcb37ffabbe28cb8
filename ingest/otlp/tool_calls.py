"""Reads the name, arguments and result of a tool span."""

from typing import Any

from pydantic_core import from_json
from xxhash import xxh3_128_hexdigest

from haltwire.common.digests import hash_result
from haltwire.ingest.adapters import genai, langchain
from haltwire.ingest.adapters.base import SpanFields
from haltwire.ingest.attributes import to_name, to_text
from haltwire.ingest.otlp.records import RawSpan
from haltwire.schemas.events import Event
from haltwire.schemas.spans import Span

MAX_CONTENT_LENGTH = 16_000  # characters of arguments or result, so that an event never exceeds `MAX_EVENT_BYTES`
MAX_ARGUMENT_DEPTH = 50
_PLACEHOLDERS = ("__REDACTED__", "[REDACTED]", "<REDACTED>")


def read_tool_call(event: Event, span: Span, fields: SpanFields, raw_span: RawSpan) -> None:
    if fields.arguments is None or fields.result is None:
        genai.read_tool_events(fields, raw_span)
    event.action = to_name(fields.tool or raw_span.name.removeprefix("execute_tool ")) or "tool"
    if fields.arguments is not None and fields.arguments not in _PLACEHOLDERS:
        event.args = _parse_arguments(to_text(fields.arguments))
    if fields.result is not None and fields.result not in _PLACEHOLDERS:
        text, is_error = langchain.unwrap_tool_message(to_text(fields.result))
        event.result, event.error = text[:MAX_CONTENT_LENGTH], event.error or is_error or None
        if len(text) > MAX_CONTENT_LENGTH:
            event.digest = hash_result(text)
    if event.args is None or fields.is_progress:  # a call with unknown arguments may have changed anything
        event.digest = event.id
    if event.args is None and not event.goal and event.items is None:
        span.missing_content = "all" if event.result is None and not event.error and not span.status else "arguments"


def _parse_arguments(text: str) -> Any:
    """Decode `text` if it is JSON, so that comparisons ignore key order and the masker can match keys."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        value = text
    if (unwrapped := langchain.unwrap_arguments(value)) is not value:
        value, text = unwrapped, to_text(unwrapped)
    if len(text) > MAX_CONTENT_LENGTH or (
        text.count("[") + text.count("{") > MAX_ARGUMENT_DEPTH and _is_too_deep(value)
    ):
        return f"{text[:MAX_CONTENT_LENGTH]}… {xxh3_128_hexdigest(text.encode())}"
    return text if value is None else value


def _is_too_deep(value: Any, max_depth: int = MAX_ARGUMENT_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not max_depth or any(_is_too_deep(child, max_depth - 1) for child in children)
