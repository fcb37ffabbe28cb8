"""The Vercel AI SDK's `ai.*` attributes. Version 7 follows GenAI, except with its legacy integration."""

from haltwire.ingest.adapters.base import Adapter, SpanFields, list_conversation_keys
from haltwire.ingest.attributes import parse_object
from haltwire.ingest.otlp.records import RawSpan

_OPERATION_KEY, _METADATA_KEY = "ai.operationId", "ai.response.providerMetadata"
_CACHE_READ_KEY, _USER_AGENT_KEY = "ai.usage.inputTokenDetails.cacheReadTokens", "ai.request.headers.user-agent"
_RUNS = ("generatetext", "streamtext", "generateobject", "streamobject")
_CALLS = (
    *("generatetext.dogenerate", "streamtext.dostream", "generateobject.dogenerate", "streamobject.dostream"),
    *("embed.doembed", "embedmany.doembed", "rerank.dorerank"),
)


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    attributes = span.attributes
    if "Embed" in str(attributes.get(_OPERATION_KEY)):
        fields.operation = "embeddings"
    fields.hides_errors = fields.role == "agent"  # a stream reports its error to a callback
    if fields.role == "tool" or _OPERATION_KEY not in attributes:
        return
    # Before version 6, the input count was the provider's own, and these two providers exclude the cache from it.
    user_agent, provider = str(attributes.get(_USER_AGENT_KEY)), str(fields.provider)
    is_before_6 = _CACHE_READ_KEY not in attributes and not ("ai/" in user_agent and "ai/5." not in user_agent)
    fields.excludes_cache = is_before_6 and ("anthropic" in provider or "bedrock" in provider)
    if fields.role != "model":  # the metadata of a run is that of its last call
        return
    match parse_object(attributes.get(_METADATA_KEY)):
        case {"anthropic": {"usage": dict(usage)}}:  # in a stream, its output count may be that of the first chunk
            fields.usage = usage | {"output_tokens": fields.output_tokens}
        case {"google": {"usageMetadata": dict(usage)}} | {"vertex": {"usageMetadata": dict(usage)}}:
            fields.usage = usage
        case {"openrouter": {"usage": dict(usage)}}:
            fields.usage = usage
        case {"anthropic": dict(metadata)} | {"bedrock": {"usage": dict(metadata)}} if is_before_6:
            fields.cache_read_tokens = metadata.get("cacheReadInputTokens", fields.cache_read_tokens)
            fields.cache_write_tokens = metadata.get("cacheCreationInputTokens", metadata.get("cacheWriteInputTokens"))
        case {"openai": dict(metadata)}:
            fields.cache_read_tokens = metadata.get("cachedPromptTokens", fields.cache_read_tokens)
            fields.service_tier = metadata.get("serviceTier")


ADAPTER = Adapter(
    name="Vercel AI SDK",
    scopes=("gen_ai",),
    markers=(_OPERATION_KEY,),
    roles={
        _OPERATION_KEY: {
            **{f"ai.{name}": "model" for name in _CALLS},
            **{f"ai.{name}": "agent" for name in _RUNS},
            **dict.fromkeys(("ai.embed", "ai.embedmany", "ai.rerank"), "chain"),
            "ai.toolcall": "tool",
        }
    },
    keys={
        "agent": ("ai.telemetry.functionId",),
        "conversation_id": (
            *list_conversation_keys("ai.telemetry.metadata."),
            *list_conversation_keys("ai.settings.context."),
        ),
        "prompt": ("ai.prompt",),
        "model": ("ai.response.model", "ai.model.id"),
        "provider": ("ai.model.provider",),
        "input_tokens": ("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
        "output_tokens": ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        "total_tokens": ("ai.usage.totalTokens",),
        "reasoning_tokens": ("ai.usage.reasoningTokens",),
        "cache_read_tokens": (_CACHE_READ_KEY, "ai.usage.cachedInputTokens"),
        "cache_write_tokens": ("ai.usage.inputTokenDetails.cacheWriteTokens",),
        "tool": ("ai.toolCall.name",),
        "arguments": ("ai.toolCall.args", "ai.toolCall.input"),
        "result": ("ai.toolCall.result", "ai.toolCall.output"),
    },
    extra_keys=(_METADATA_KEY, _USER_AGENT_KEY),
    adjust_fields=_adjust_fields,
    arguments_remedy="set recordInputs: true in the telemetry options",
    tokens_remedy="set includeUsage: true on an OpenAI-compatible provider",
)
