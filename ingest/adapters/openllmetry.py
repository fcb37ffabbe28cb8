"""The OpenLLMetry (Traceloop) conventions. They report models and usage under the GenAI keys."""

from haltwire.ingest.adapters.base import Adapter, SpanFields, list_conversation_keys
from haltwire.ingest.otlp.records import RawSpan

_KIND_KEY, _REQUEST_TYPE_KEY = "traceloop.span.kind", "llm.request.type"


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.operation is None and span.attributes.get(_REQUEST_TYPE_KEY) == "embedding":
        fields.operation = "embeddings"


ADAPTER = Adapter(
    name="OpenLLMetry",
    scopes=("traceloop", "@traceloop/", "opentelemetry.instrumentation.langchain"),
    markers=(_KIND_KEY, _REQUEST_TYPE_KEY),
    roles={
        _KIND_KEY: {"tool": "tool", "agent": "agent", "workflow": "agent", "task": "chain"},
        _REQUEST_TYPE_KEY: dict.fromkeys(("chat", "completion", "embedding", "rerank"), "model"),
    },
    keys={
        "agent": ("gen_ai.agent.name", "traceloop.workflow.name"),
        "conversation_id": ("gen_ai.conversation.id", *list_conversation_keys("traceloop.association.properties.")),
        "prompt": ("gen_ai.input.messages", "traceloop.entity.input"),
        "total_tokens": ("llm.usage.total_tokens",),
        "reasoning_tokens": ("llm.usage.reasoning_tokens",),
        "tool": ("gen_ai.tool.name", "traceloop.entity.name"),
        "arguments": ("gen_ai.tool.call.arguments", "traceloop.entity.input"),
        "result": ("gen_ai.tool.call.result", "traceloop.entity.output"),
    },
    adjust_fields=_adjust_fields,
    arguments_remedy="set TRACELOOP_TRACE_CONTENT=true",
)
