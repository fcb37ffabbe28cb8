"""Reads a provider's usage object. Keys are matched in snake case, and nested keys are joined by dots."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import asdict

from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.usage import UsageDetail

MAX_TOKEN_COUNT = 10**12
MAX_AMOUNT = 10**9
_MAX_DEPTH = 3
_MAX_KEY_LENGTH = 40
_USD_PER_TICK = 1e-10
_STANDARD_TIERS = frozenset({"", "standard", "default"})
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_KEY_ALIASES = {
    **dict.fromkeys(
        ("prompt_tokens_details", "input_tokens_details", "input_token_details", "input_tokens_by_modality"), "in"
    ),
    **dict.fromkeys(("completion_tokens_details", "output_tokens_details", "output_token_details"), "out"),
    **dict.fromkeys(("candidates_tokens_details", "response_tokens_details", "output_tokens_by_modality"), "out"),
    **dict.fromkeys(("cache_tokens_details", "cached_tokens_details", "cached_tokens_by_modality"), "cache"),
    **dict.fromkeys(("cache_creation_token_details", "cache_details"), "cache_creation"),
    **{f"{name}_tokens": name for name in ("audio", "image", "video")},
    "ephemeral_5m_input_tokens": "5m",
    "ephemeral_1h_input_tokens": "1h",
    # LangChain prefixes these with OpenAI's service tier.
    **{f"{tier}_{key}": key for tier in ("flex", "priority") for key in ("cache_read", "cache_creation", "reasoning")},
}

# Each table is in precedence order.
_INPUT = (
    "billed_units.input_tokens",  # Cohere
    "prompt_tokens",
    "input_tokens",
    "prompt_token_count",  # Gemini
    "total_input_tokens",
    "prompt_eval_count",  # Ollama
    "input_token_count",
    "tokens.input_tokens",
    "input_tokens.total",  # Vercel AI SDK
    "input",
)
_OUTPUT = (
    "billed_units.output_tokens",
    "completion_tokens",
    "output_tokens",
    "candidates_token_count",
    "response_token_count",
    "total_output_tokens",
    "eval_count",
    "output_token_count",
    "generation_token_count",
    "tokens.output_tokens",
    "output_tokens.total",
    "output",
)
_TOTAL = ("total_tokens", "total_token_count")
_CACHE_READ = (
    "in.cached_tokens",
    "in.cache_read",
    "in.cache_read_tokens",
    "in.cache_read_input_tokens",
    "cached_content_token_count",
    "total_cached_tokens",
    "cache_read_tokens",
    "cached_input_tokens",
    "cached_tokens",
    "prompt_cached_tokens",
    "prompt_cache_hit_tokens",  # DeepSeek
    "cached_prompt_text_tokens",  # xAI
    "input_tokens.cache_read",
)
_CACHE_WRITE = (
    "in.cache_write_tokens",
    "in.cache_creation",
    "in.cache_creation_tokens",
    "in.cache_creation_input_tokens",
    "cache_write_tokens",
    "input_tokens.cache_write",
)
# Anthropic's and Bedrock's `input_tokens` excludes these. A gateway that repeats them beside a key above includes them.
_SEPARATE_CACHE_READ = ("cache_read_input_tokens",)
_SEPARATE_CACHE_WRITE = ("cache_creation_input_tokens", "cache_write_input_tokens")
_CACHE_WRITE_5M = ("cache_creation.5m", "in.cache_creation.5m", "in.5m")
_ADDITIONAL_CACHE_WRITE = ("prompt_cache_creation_tokens",)  # browser-use
_ADDITIONAL_INPUT = ("tool_use_prompt_token_count", "total_tool_use_tokens")
_ADDITIONAL_REASONING = ("thoughts_token_count", "total_thought_tokens")
_DETAIL_ALIASES: dict[UsageDetail, tuple[str, ...]] = {
    "cache_write_1h_tokens": ("cache_creation.1h", "in.cache_creation.1h", "in.1h", "prompt_cache_creation_1h_tokens"),
    "input_audio_tokens": ("in.audio",),
    "output_audio_tokens": ("out.audio",),
    "cache_audio_read_tokens": ("cache.audio", "in.cache.audio"),
    "input_image_tokens": ("in.image", "prompt_image_tokens"),
    "output_image_tokens": ("out.image",),
    "cache_image_read_tokens": ("cache.image", "in.cache.image"),
    "input_video_tokens": ("in.video",),
    "output_video_tokens": ("out.video",),
    "output_reasoning_tokens": (
        *_ADDITIONAL_REASONING,
        *("out.reasoning_tokens", "out.thinking_tokens", "out.reasoning"),
        *("reasoning_tokens", "reasoning_output_tokens"),
    ),
    "output_citation_tokens": ("citation_tokens",),
    "web_searches": (
        *("server_tool_use.web_search_requests", "in.web_search_requests"),
        *("num_search_queries", "tool_calls_details.search_web.invocation"),
    ),
    "audio_seconds": ("billable_audio_seconds", "prompt_audio_seconds", "seconds"),
    "input_document_pages": ("pages_processed",),
}
_DETAILS = {unit: (unit, *_DETAIL_ALIASES.get(unit, ())) for unit in get_args(UsageDetail)}
_DETAIL_BY_PATH = {path: unit for unit, paths in _DETAILS.items() for path in paths}
_COST = ("cost_usd", "cost.total_cost", "cost", "total_cost")
_GENERIC_PATHS = frozenset({"input", "output", "cost", "seconds"})
"""Text under one of these may be the sender's own field, so it is ignored rather than rejected."""


class _ParsedUsage(Struct, kw_only=True, gc=False):
    """The event fields of the same names. The input includes the cache counts, and the output includes reasoning."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None
    service_tier: str | None = None
    usage_details: dict[UsageDetail, float] | None = None


def convert_usage(usage: Mapping[str, Any], has_counts: bool) -> dict[str, Any]:
    """Return the event fields that `usage` gives, for use where the event has none of that name.

    `has_counts` is whether the event has a token count or a cost. If not, an invalid `usage` raises
    `InvalidEventError`, and one without a known count is marked by an empty `usage` field.
    """
    try:
        parsed = _parse_usage(usage)
    except InvalidEventError:
        if not has_counts:
            raise
        parsed = None
    if parsed is None:
        return {} if has_counts else {"usage": {}}
    if has_counts:  # a cost would override the event's token counts
        parsed.cost_usd = None
    return {name: value for name, value in asdict(parsed).items() if value is not None}


def has_output_count(usage: Mapping[str, Any]) -> bool:
    """Whether `usage` states its output tokens. `convert_usage` returns 0 for an absent count."""
    return not _UsageValues(usage).paths.keys().isdisjoint(_OUTPUT)


def _parse_usage(usage: Mapping[str, Any]) -> _ParsedUsage | None:
    values = _UsageValues(usage)
    details = {
        unit: count
        for path in values.paths
        if (unit := _DETAIL_BY_PATH.get(path)) and (count := values.find_number(_DETAILS[unit], MAX_AMOUNT))
    }
    parsed = _ParsedUsage(cost_usd=_read_cost(values), usage_details=details or None)
    _read_tokens(values, details, parsed)
    if parsed.input_tokens is None and parsed.cost_usd is None and not details:
        return None
    if values.paths.get("speed") == "fast":
        parsed.service_tier = "fast"
    elif isinstance(tier := values.paths.get("service_tier") or values.paths.get("traffic_type"), str):
        tier = tier[:_MAX_KEY_LENGTH].lower().removeprefix("on_demand").lstrip("_")  # Vertex AI has this prefix
        parsed.service_tier = None if tier in _STANDARD_TIERS else tier
    return parsed


class _UsageValues:
    def __init__(self, usage: Mapping[str, Any]) -> None:
        self.paths: dict[str, Any] = {}
        self._source_paths: dict[str, str] = {}
        self._flatten_object(usage, "", "usage.", _MAX_DEPTH)

    def find_number(self, paths: tuple[str, ...], limit: int) -> float | None:
        """Return the first nonzero value of `paths`, or else 0 if one of them is present."""
        number = None
        for path in paths:
            if path in self.paths and (number := self._parse_number(path, limit)):
                break
        return number

    def find_count(self, paths: tuple[str, ...]) -> int | None:
        number = self.find_number(paths, MAX_TOKEN_COUNT)
        return None if number is None else round(number)

    def _parse_number(self, path: str, limit: int) -> float | None:
        number = value = self.paths[path]
        if type(value) not in (int, float):
            number = math.nan
            if isinstance(value, str):
                with suppress(ValueError):
                    number = float(value)
            if math.isnan(number) and path in _GENERIC_PATHS:
                return None
        if not 0 <= number <= limit:
            raise InvalidEventError(f"{self._source_paths[path]}: expected a number from 0 to {limit:,}")
        return float(number)

    def _flatten_object(self, fields: Mapping[str, Any], prefix: str, source_prefix: str, max_depth: int) -> None:
        for key, value in fields.items():
            if value is None or value == "" or len(key) > _MAX_KEY_LENGTH:
                continue
            path = prefix + _normalize_key(key)
            if type(value) is list:
                value = _index_entries(value)
            if type(value) is not dict:
                self.paths[path], self._source_paths[path] = value, source_prefix + key
            elif max_depth > 1:
                self._flatten_object(value, f"{path}.", f"{source_prefix}{key}.", max_depth - 1)


@lru_cache(maxsize=1024)
def _normalize_key(key: str) -> str:
    name = _WORD_BOUNDARY.sub("_", key).lower()
    return _KEY_ALIASES.get(name, name)


def _index_entries(entries: list[Any]) -> dict[str, Any]:
    """Convert Gemini's counts by modality, or Bedrock's by TTL, to an object."""
    return {
        name: next((entry[key] for key in ("tokenCount", "token_count", "inputTokens", "tokens") if key in entry), None)
        for entry in entries
        if type(entry) is dict and isinstance(name := entry.get("modality") or entry.get("ttl"), str)
    }


def _read_tokens(values: _UsageValues, details: Mapping[UsageDetail, float], parsed: _ParsedUsage) -> None:
    input_, output, total = map(values.find_count, (_INPUT, _OUTPUT, _TOTAL))
    cache_read, cache_write = values.find_count(_CACHE_READ), values.find_count(_CACHE_WRITE)
    includes_cache = cache_read is not None or cache_write is not None or "prompt_tokens" in values.paths
    additional_write = values.find_count(_ADDITIONAL_CACHE_WRITE) or 0
    cache_read = cache_read or values.find_count(_SEPARATE_CACHE_READ) or 0
    cache_write = (
        cache_write
        or additional_write
        or values.find_count(_SEPARATE_CACHE_WRITE)
        or (values.find_count(_CACHE_WRITE_5M) or 0) + round(details.get("cache_write_1h_tokens", 0))
    )
    reasoning, cached = round(details.get("output_reasoning_tokens", 0)), cache_read + cache_write
    if input_ is None and output is None and total is None and not (cached or reasoning):
        return
    has_input = input_ is not None
    input_ = (input_ or 0) + additional_write + (values.find_count(_ADDITIONAL_INPUT) or 0)
    if not includes_cache or cached > input_:
        input_ += cached
    output = output or 0
    if "citation_tokens" in values.paths:  # Perplexity's completion count excludes both
        output += reasoning + round(details.get("output_citation_tokens", 0))
    elif reasoning > output or values.find_count(_ADDITIONAL_REASONING):
        output += reasoning
    if (remainder := (total or 0) - input_ - output) > 0:
        if has_input and remainder != cached:  # thinking tokens that only the total includes
            output += remainder
        else:
            input_ += remainder
    parsed.input_tokens, parsed.output_tokens = min(input_, MAX_TOKEN_COUNT), min(output, MAX_TOKEN_COUNT)
    parsed.cache_read_tokens, parsed.cache_write_tokens = cache_read or None, min(cache_write, MAX_TOKEN_COUNT) or None


def _read_cost(values: _UsageValues) -> float | None:
    if ticks := values.find_number(("cost_in_usd_ticks",), 10**18):  # xAI
        return ticks * _USD_PER_TICK
    cost = values.find_number(_COST, MAX_AMOUNT)
    if values.paths.get("is_byok") is True:  # OpenRouter's `cost` is then only its own fee
        upstream_cost = values.find_number(("cost_details.upstream_inference_cost",), MAX_AMOUNT)
        return min(upstream_cost + (cost or 0), MAX_AMOUNT) if upstream_cost else None
    return cost
