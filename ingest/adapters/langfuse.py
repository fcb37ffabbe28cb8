"""The Langfuse SDKs."""

from typing import Any

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.attributes import parse_amount, parse_count, parse_object
from haltwire.ingest.otlp.records import RawSpan

_TYPE_KEY, _LEVEL_KEY, _MESSAGE_KEY, _USAGE_KEY, _COST_KEY = (
    f"langfuse.observation.{name}" for name in ("type", "level", "status_message", "usage_details", "cost_details")
)
_CACHE_READ_NAMES = ("cache_read", "cached")
_CACHE_WRITE_NAMES = ("cache_creation", "cache_write")


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    attributes = span.attributes
    if attributes.get(_LEVEL_KEY) == "ERROR":
        fields.error_message = attributes.get(_MESSAGE_KEY, "error")
    if attributes.get(_TYPE_KEY) == "embedding":
        fields.operation = "embeddings"
    if usage := parse_object(attributes.get(_USAGE_KEY)):
        if "input" in usage or "output" in usage:
            _sum_usage_types(fields, usage)
        else:
            fields.usage = usage
    if costs := parse_object(attributes.get(_COST_KEY)):
        total = costs.get("total", costs.get("total_cost"))
        fields.cost_usd = sum(parse_amount(cost) or 0 for cost in costs.values()) if total is None else total
        fields.is_free = fields.cost_usd == 0  # the application states it


def _sum_usage_types(fields: SpanFields, usage: dict[str, Any]) -> None:
    """Langfuse's usage types are disjoint: `input` excludes `input_cache_read`, for example."""
    counts = {name: parse_count(count) or 0 for name, count in usage.items()}

    def sum_counts(*substrings: str) -> int:
        return sum(count for name, count in counts.items() if any(substring in name for substring in substrings))

    fields.cache_read_tokens = sum_counts(*_CACHE_READ_NAMES)
    fields.cache_write_tokens = sum_counts(*_CACHE_WRITE_NAMES)
    fields.cache_write_1h_tokens = sum_counts("_1h")
    fields.input_audio_tokens, fields.output_audio_tokens = sum_counts("input_audio"), sum_counts("output_audio")
    fields.service_tier = next((tier for tier in ("priority", "flex") if sum_counts(tier)), None)
    counts = {name: count for name, count in counts.items() if "priority" not in name}  # these are not disjoint
    fields.input_tokens = sum_counts("input", *_CACHE_READ_NAMES, *_CACHE_WRITE_NAMES)
    fields.output_tokens = sum_counts("output", "reasoning", "thoughts") or parse_count(usage.get("output"))
    fields.total_tokens = usage.get("total")


ADAPTER = Adapter(
    name="Langfuse",
    scopes=("langfuse",),
    markers=(_TYPE_KEY,),
    roles={
        _TYPE_KEY: {
            **dict.fromkeys(("generation", "embedding"), "model"),
            **dict.fromkeys(("tool", "retriever"), "tool"),
            **dict.fromkeys(("chain", "span"), "chain"),
            "agent": "agent",
        }
    },
    keys={
        "conversation_id": ("session.id", "langfuse.session.id"),
        "prompt": ("langfuse.observation.input",),
        "model": ("langfuse.observation.model.name",),
        "arguments": ("langfuse.observation.input",),
        "result": ("langfuse.observation.output",),
    },
    extra_keys=(_LEVEL_KEY, _MESSAGE_KEY, _USAGE_KEY, _COST_KEY),
    adjust_fields=_adjust_fields,
    arguments_remedy="pass input= to tool observations, or capture_input=True to @observe",
    tokens_remedy="pass usage_details= to each generation",
)
