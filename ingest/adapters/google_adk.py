"""Google ADK follows the GenAI conventions, but its older schema has its own keys for tool content."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.attributes import parse_object
from haltwire.ingest.otlp.records import RawSpan

_ARGUMENTS_KEY, _RESPONSE_KEY = "gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.llm_response"


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.tool == "(merged tools)":  # a summary of parallel calls, each of which has its own span
        fields.role = "other"
    elif fields.arguments == "{}" == fields.result:  # content capture is disabled
        fields.arguments = fields.result = None
    elif span.name == "call_llm":  # before version 2, only the response has the cached and the thinking tokens
        fields.role = "model"
        fields.usage = parse_object(parse_object(span.attributes.get(_RESPONSE_KEY)).get("usage_metadata"))
    elif span.name.startswith("agent_run ["):
        fields.role = "agent"


ADAPTER = Adapter(
    name="Google ADK",
    scopes=("gcp.vertex.agent",),
    markers=(_ARGUMENTS_KEY,),
    keys={
        "conversation_id": ("gen_ai.conversation.id", "gcp.vertex.agent.session_id"),
        "prompt": ("gen_ai.input.messages", "gcp.vertex.agent.llm_request"),
        "arguments": ("gen_ai.tool.call.arguments", _ARGUMENTS_KEY),
        "result": ("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response"),
    },
    extra_keys=(_RESPONSE_KEY,),
    adjust_fields=_adjust_fields,
    arguments_remedy="set OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental and "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY, and unset ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS",
)
