"""Strands Agents. It reports prompts and tool content in span events."""

from typing import Any

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.adapters.genai import INPUT_KEY
from haltwire.ingest.otlp.records import RawSpan

_STATUS_KEYS = ("gen_ai.tool.status", "tool.status")


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if span.name == "execute_event_loop_cycle":
        fields.role = "chain"
    elif span.name.startswith("Tool: "):
        fields.role = "tool"
    elif fields.role == "agent":
        fields.accounting = "running"
        if fields.conversation_id is not None:
            fields.prompt = _read_prompt(span) or fields.prompt
    if fields.role == "tool" and any(span.attributes.get(key) == "error" for key in _STATUS_KEYS):
        fields.error_type = fields.error_type or "ToolError"


def _read_prompt(span: RawSpan) -> Any:
    inputs = (
        attributes.get("content") if name == "gen_ai.user.message" else attributes.get(INPUT_KEY)
        for name, _, attributes in span.decode_events()
    )
    return next(filter(None, inputs), None)


ADAPTER = Adapter(
    name="Strands Agents",
    scopes=("strands",),
    markers=("gen_ai.event.start_time",),
    keys={"arguments": ("tool.parameters",), "result": ("tool.result",)},  # version 0.1
    extra_keys=_STATUS_KEYS,
    adjust_fields=_adjust_fields,
    arguments_remedy="remove gen_ai_unredacted_attributes from OTEL_SEMCONV_STABILITY_OPT_IN",
)
