"""Finds the conversation id and the prompt of each trace in one request. `traces/turns.py` acts on them."""

from typing import Any

from pydantic_core import from_json
from xxhash import xxh32_intdigest

from haltwire.ingest.adapters.base import SpanFields
from haltwire.ingest.attributes import get_first, to_name
from haltwire.ingest.otlp.records import RawSpan
from haltwire.schemas.events import Event

_DEFAULT_ID = "default"  # Spring AI gives it to every call that has none
_TEXT_KEYS = ("parts", "content", "text", "data")
_TOOL_RESULT_TYPES = ("tool_result", "tool-result", "tool_call_response")
_MAX_MESSAGE_DEPTH = 8


class ConversationFinder:
    """A sub-agent may have an id and a prompt of its own, so those of the earliest span are the trace's."""

    def __init__(self) -> None:
        self._ids: dict[str, tuple[float, str | None]] = {}
        self._prompts: dict[str, tuple[tuple[bool, float], Any]] = {}

    def add_span(self, span: RawSpan, fields: SpanFields) -> None:
        """Call for a span that has a `conversation_id`."""
        trace_id, start_ns = span.trace_id, span.start_ns
        if trace_id not in self._ids or start_ns < self._ids[trace_id][0]:
            self._ids[trace_id] = (start_ns, to_name(fields.conversation_id))
        if fields.prompt is not None and (fields.role in ("model", "agent") or not span.parent_id):
            precedence = (fields.role != "model", start_ns)  # a model's input is always a list of messages
            if trace_id not in self._prompts or precedence < self._prompts[trace_id][0]:
                self._prompts[trace_id] = (precedence, fields.prompt)

    def annotate_events(self, events: list[Event]) -> None:
        """Set the id and the prompt on the first event of each trace, so that all of its events follow the id."""
        for event in events if self._ids else ():
            if (match := self._ids.pop(event.task_id, None)) and event.span:
                if match[1] in (event.task_id, _DEFAULT_ID):
                    continue
                event.span.conversation_id = match[1]
                if prompt := self._prompts.get(event.task_id):
                    event.span.prompt_hash = _hash_prompt(prompt[1])


def _hash_prompt(prompt: Any) -> int:
    """Hash the last message of the user, or the whole of an input that has no messages. The hash is not 0."""
    try:
        messages = from_json(prompt) if type(prompt) is str else prompt
    except ValueError:
        messages = None
    text = _find_user_text(messages, _MAX_MESSAGE_DEPTH) or (prompt if type(prompt) is str else "")
    return xxh32_intdigest(text.encode(errors="replace")) or 1


def _find_user_text(value: Any, max_depth: int) -> str:
    if type(value) is dict:
        if value.get("role") == "user" or value.get("type") == "human":
            return _join_text(value, _MAX_MESSAGE_DEPTH)
        value = list(value.values())
    children = reversed(value) if type(value) is list and max_depth else ()
    return next(filter(None, (_find_user_text(child, max_depth - 1) for child in children)), "")


def _join_text(value: Any, max_depth: int) -> str:
    """Some providers send a tool's result as a part of a user message. It is not text from the user."""
    if type(value) is dict and max_depth and value.get("type") not in _TOOL_RESULT_TYPES:
        return _join_text(get_first(value, _TEXT_KEYS), max_depth - 1)
    if type(value) is list and max_depth:
        return "".join(_join_text(part, max_depth - 1) for part in value)
    return value if type(value) is str else ""
