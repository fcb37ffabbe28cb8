"""The OpenInference conventions."""

from haltwire.ingest.adapters import langchain
from haltwire.ingest.adapters.base import TOKENS_REMEDY, Adapter, SpanFields
from haltwire.ingest.attributes import parse_object
from haltwire.ingest.otlp.records import RawSpan

_SCOPE_PREFIX = "openinference.instrumentation."
_KIND_KEY = "openinference.span.kind"
ARGUMENTS_REMEDY = "unset OPENINFERENCE_HIDE_INPUTS"
ATTRIBUTE_LIMIT_REMEDY = "if only long conversations lack them, set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000"
"""Each message is several attributes, and beyond 128 the SDK drops others."""


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.role == "model" and span.attributes.get(_KIND_KEY) == "EMBEDDING":
        fields.operation = "embeddings"
    elif fields.role == "model" and None in (fields.total_tokens, fields.cache_read_tokens):
        if "usage_metadata" in str(fields.result):
            langchain.read_generation(fields)
    elif fields.role == "tool" and span.scope.endswith(".google_adk"):  # the envelope has the call's unique id
        fields.result = parse_object(fields.result).get("response", fields.result)
    fields.excludes_cache = span.scope.endswith((".claude_agent_sdk", "-claude-agent-sdk"))


ADAPTER = Adapter(
    name="OpenInference",
    scopes=(_SCOPE_PREFIX, "@arizeai/"),
    markers=(_KIND_KEY,),
    roles={
        _KIND_KEY: {
            **dict.fromkeys(("llm", "embedding"), "model"),
            **dict.fromkeys(("tool", "retriever"), "tool"),
            "agent": "agent",
            "chain": "chain",
        }
    },
    keys={
        "agent": ("agent.name",),
        "prompt": ("input.value",),
        "model": ("llm.response.model_name", "llm.model_name", "llm.request.model_name", "embedding.model_name"),
        "provider": ("llm.provider", "llm.system"),
        "input_tokens": ("llm.token_count.prompt",),
        "output_tokens": ("llm.token_count.completion",),
        "total_tokens": ("llm.token_count.total",),
        "reasoning_tokens": ("llm.token_count.completion_details.reasoning",),
        "cache_read_tokens": ("llm.token_count.prompt_details.cache_read",),
        "cache_write_tokens": ("llm.token_count.prompt_details.cache_write",),
        "input_audio_tokens": ("llm.token_count.prompt_details.audio",),
        "output_audio_tokens": ("llm.token_count.completion_details.audio",),
        "cost_usd": ("llm.cost.total",),
        "tool": ("tool.name",),
        "arguments": ("input.value",),
        "result": ("output.value",),
    },
    adjust_fields=_adjust_fields,
    arguments_remedy=ARGUMENTS_REMEDY,
    tokens_remedy=f"{TOKENS_REMEDY}; {ATTRIBUTE_LIMIT_REMEDY}",
)
