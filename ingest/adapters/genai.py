"""The OpenTelemetry GenAI semantic conventions, with their older keys and the variants that SDKs add."""

from typing import Any

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.attributes import parse_object, to_text
from haltwire.ingest.otlp.records import RawSpan

INPUT_KEY, _OUTPUT_KEY = "gen_ai.input.messages", "gen_ai.output.messages"
_ARGUMENTS_KEY, _RESULT_KEY = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"


def read_tool_events(fields: SpanFields, span: RawSpan) -> None:
    """Read the arguments and the result that a tool span lacks from its events, in the older or the newer format."""
    arguments = result = None
    for name, _, attributes in span.decode_events():
        if name == "gen_ai.tool.message":
            arguments = attributes.get("content")
        elif name == "gen_ai.choice":
            result = attributes.get("message")
        else:
            arguments = attributes.get(
                _ARGUMENTS_KEY, _get_part_field(attributes.get(INPUT_KEY), "arguments", arguments)
            )
            result = attributes.get(_RESULT_KEY, _get_part_field(attributes.get(_OUTPUT_KEY), "response", result))
    if fields.arguments is None:
        fields.arguments = arguments
    if fields.result is None:
        fields.result = result


def _get_part_field(messages: Any, name: str, default: Any) -> Any:
    match parse_object(f'{{"messages": {to_text(messages)}}}'):
        case {"messages": [{"parts": [dict(part), *_]}, *_]}:
            return part.get(name, default)
    return default


ADAPTER = Adapter(
    name="OpenTelemetry GenAI",
    roles={
        "gen_ai.operation.name": {
            **dict.fromkeys(("chat", "text_completion", "generate_content", "embeddings", "rerank"), "model"),
            **dict.fromkeys(("execute_tool", "retrieval"), "tool"),
            **dict.fromkeys(("invoke_agent", "invoke_workflow"), "agent"),
            "agent_step": "chain",
            "create_agent": "other",
        }
    },
    keys={
        "operation": ("gen_ai.operation.name",),
        "agent": ("gen_ai.agent.name", "agent_name"),
        "conversation_id": ("gen_ai.conversation.id", "session.id"),
        "prompt": (INPUT_KEY, "gen_ai.prompt"),
        "error_type": ("error.type",),
        "model": ("gen_ai.response.model", "gen_ai.request.model"),
        "provider": ("gen_ai.provider.name", "gen_ai.system"),
        "server_address": ("server.address",),
        "server_port": ("server.port",),
        # A requested tier is not always granted, so only the response's tier is read.
        "service_tier": (
            "openai.response.service_tier",
            "gen_ai.openai.response.service_tier",
            "gen_ai.response.service_tier",
            "anthropic.response.service_tier",
        ),
        "response_id": ("gen_ai.response.id",),
        "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        "total_tokens": ("gen_ai.usage.total_tokens",),
        "reasoning_tokens": ("gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens"),
        "cache_read_tokens": (
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.cache_read_input_tokens",
            "gen_ai.usage.input_tokens.cached",
            "gen_ai.usage.cached_input_tokens",
            "gen_ai.usage.details.cache_read_tokens",
        ),
        "cache_write_tokens": (
            "gen_ai.usage.cache_write.input_tokens",
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
            "gen_ai.usage.cache_write_input_tokens",
            "gen_ai.usage.input_tokens.cache_write",
            "gen_ai.usage.details.cache_write_tokens",
        ),
        "cache_write_1h_tokens": (
            "gen_ai.usage.cache_creation.ephemeral_1h_input_tokens",
            "gen_ai.usage.cache_creation.1h_input_tokens",
            "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
            "gen_ai.usage.details.ephemeral_1h_input_tokens",
        ),
        "input_audio_tokens": (
            "gen_ai.usage.audio.input_tokens",
            "gen_ai.usage.audio_input_tokens",
            "gen_ai.usage.details.input_audio_tokens",
        ),
        "output_audio_tokens": (
            "gen_ai.usage.audio.output_tokens",
            "gen_ai.usage.audio_output_tokens",
            "gen_ai.usage.details.output_audio_tokens",
        ),
        "cache_audio_read_tokens": ("gen_ai.usage.details.cache_audio_read_tokens",),
        "web_searches": (
            "gen_ai.usage.details.web_search_requests",
            "gen_ai.usage.server_tool_use.web_search_requests",
            "anthropic.usage.server_tool_use.web_search_requests",
        ),
        "cost_usd": ("gen_ai.usage.cost", "gen_ai.usage.total_cost", "operation.cost"),
        "tool": ("gen_ai.tool.name",),
        "arguments": (_ARGUMENTS_KEY, "tool_arguments"),
        "result": (_RESULT_KEY, "tool_response"),
    },
    extra_keys=("content", "message", _OUTPUT_KEY),
    arguments_remedy="record gen_ai.tool.call.arguments on tool spans, which most instrumentations do with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY",
)
