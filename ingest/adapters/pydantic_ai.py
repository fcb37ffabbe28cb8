"""Pydantic AI follows the GenAI conventions. Its older instrumentation formats give the agent span no operation."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.otlp.records import RawSpan

_DEFERRAL_KEY = "pydantic_ai.tool.deferral.name"
_ANTHROPIC_INPUT_KEY = "gen_ai.usage.details.input_tokens"


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.role is None and span.name == "agent run":
        fields.role = "agent"
    if fields.input_tokens is None and _ANTHROPIC_INPUT_KEY in span.attributes:  # version 1.0 may omit the totals
        fields.input_tokens, fields.excludes_cache = span.attributes[_ANTHROPIC_INPUT_KEY], True
    fields.error_type = span.attributes.get(_DEFERRAL_KEY, fields.error_type)


ADAPTER = Adapter(
    name="Pydantic AI",
    scopes=("pydantic-ai",),
    keys={
        "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.details.output_tokens"),
        "cache_read_tokens": (
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.details.cache_read_tokens",
            "gen_ai.usage.details.cache_read_input_tokens",
            "gen_ai.usage.details.cached_tokens",
        ),
        "cache_write_tokens": (
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.details.cache_write_tokens",
            "gen_ai.usage.details.cache_creation_input_tokens",
        ),
    },
    extra_keys=(_DEFERRAL_KEY, _ANTHROPIC_INPUT_KEY),
    adjust_fields=_adjust_fields,
    arguments_remedy="pass InstrumentationSettings(include_content=True)",
)
