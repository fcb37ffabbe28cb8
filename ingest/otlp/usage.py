"""Normalizes a span's usage: the input includes the cache counts, and the output includes reasoning."""

from contextlib import suppress
from operator import attrgetter

from haltwire.ingest.adapters.base import SpanFields
from haltwire.ingest.attributes import parse_amount, parse_count, to_name
from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.events import Event
from haltwire.schemas.spans import Span
from haltwire.schemas.usage import UsageDetail
from haltwire.schemas.usage_parser import convert_usage, has_output_count

_DETAILS: tuple[UsageDetail, ...] = (
    "cache_write_1h_tokens",
    "input_audio_tokens",
    "output_audio_tokens",
    "cache_audio_read_tokens",
    "web_searches",
)
_get_details = attrgetter(*_DETAILS)
_STANDARD_TIERS = ("default", "standard", "auto")
# An instrumentor of OpenAI's SDK names OpenAI as the provider of any compatible server.
_PROVIDERS_BY_HOST = {
    "api.groq.com": "groq",
    "openrouter.ai": "openrouter",
    "api.together.xyz": "together",
    "api.fireworks.ai": "fireworks",
    "api.cerebras.ai": "cerebras",
}
_OLLAMA_PORT = 11434


def read_provider(event: Event, fields: SpanFields) -> None:
    event.provider = to_name(fields.provider)
    if fields.server_address is not None:
        is_ollama = fields.server_port == _OLLAMA_PORT
        event.provider = "ollama" if is_ollama else _PROVIDERS_BY_HOST.get(str(fields.server_address), event.provider)
    if fields.service_tier is not None and fields.service_tier not in _STANDARD_TIERS:
        event.service_tier = to_name(fields.service_tier)


def has_usage(fields: SpanFields) -> bool:
    return not (
        fields.input_tokens is fields.output_tokens is fields.total_tokens is fields.cost_usd is fields.usage is None
    )


def read_usage(event: Event, fields: SpanFields) -> None:
    """Call after `event.model` and `event.provider` are set."""
    # SDKs state a cost of 0 for a model that they have no price for.
    event.cost_usd = 0.0 if fields.is_free else parse_amount(fields.cost_usd) or None
    if fields.usage and _read_usage_object(event, fields):
        return
    input_tokens, output_tokens = parse_count(fields.input_tokens), parse_count(fields.output_tokens)
    cache_read, cache_write = parse_count(fields.cache_read_tokens), parse_count(fields.cache_write_tokens)
    cached = (cache_read or 0) + (cache_write or 0)
    if cached and (fields.excludes_cache or cached > (input_tokens or 0)):  # a part cannot exceed the whole
        input_tokens = (input_tokens or 0) + cached
    if fields.reasoning_tokens and (reasoning := parse_count(fields.reasoning_tokens) or 0) > (output_tokens or 0):
        output_tokens = (output_tokens or 0) + reasoning
    if (remainder := (parse_count(fields.total_tokens) or 0) - (input_tokens or 0) - (output_tokens or 0)) > 0:
        if input_tokens is None or remainder == cached:
            input_tokens = (input_tokens or 0) + remainder
        elif _counts_cache_separately(event):
            input_tokens, cache_read = input_tokens + remainder, cache_read or remainder
        else:  # thinking tokens
            output_tokens = (output_tokens or 0) + remainder
    event.input_tokens, event.output_tokens = input_tokens, output_tokens
    event.cache_read_tokens, event.cache_write_tokens = cache_read or None, cache_write or None
    if any(values := _get_details(fields)):
        counts = zip(_DETAILS, map(parse_count, values), strict=True)
        event.usage_details = {unit: float(count) for unit, count in counts if count} or None


def add_tool_input_tokens(event: Event, span: Span, fields: SpanFields) -> None:
    """Call after `read_usage`."""
    span.prompt_tokens = event.input_tokens
    event.input_tokens = parse_count((event.input_tokens or 0) + (parse_count(fields.tool_input_tokens) or 0))


def _read_usage_object(event: Event, fields: SpanFields) -> bool:
    """Return whether `fields.usage` has token counts."""
    with suppress(InvalidEventError):
        values = convert_usage(fields.usage, has_counts=False)
        if "input_tokens" in values:
            for name, value in values.items():
                if getattr(event, name) is None:
                    setattr(event, name, value)
            if event.output_tokens == 0 and not has_output_count(fields.usage):
                event.output_tokens = parse_count(fields.output_tokens)
            return True
    return False


def _counts_cache_separately(event: Event) -> bool:
    """Anthropic and Bedrock include thinking in the output, so what only their total includes is cached input."""
    return "claude" in (event.model or "").lower() or "bedrock" in (event.provider or "").lower()
