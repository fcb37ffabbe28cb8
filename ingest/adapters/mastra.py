"""Mastra. Without `model_inference` spans, one `chat` span covers a whole tool loop and states its total usage."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.otlp.records import RawSpan

_TYPE_KEY, _STATUS_KEY = "mastra.span.type", "mastra.workflow_run.status"
_GENERATION_TYPES = ("model_generation", "llm_generation")


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if span.attributes.get(_TYPE_KEY) in _GENERATION_TYPES and fields.input_tokens is not None:
        fields.role, fields.accounting = "model", "total"
    elif span.attributes.get(_STATUS_KEY) == "suspended":
        fields.error_type = "Suspended"


ADAPTER = Adapter(
    name="Mastra",
    scopes=("@mastra/",),
    markers=(_TYPE_KEY,),
    roles={
        _TYPE_KEY: {
            **dict.fromkeys(("tool_call", "mcp_tool_call"), "tool"),
            **dict.fromkeys(("agent_run", "workflow_run"), "agent"),
            **dict.fromkeys(("model_step", "workflow_step"), "chain"),
        }
    },
    keys={
        "conversation_id": ("mastra.metadata.threadId",),
        "prompt": ("gen_ai.input.messages", "mastra.agent_run.input"),
        "error_message": ("error.message",),
        "arguments": ("gen_ai.tool.call.arguments", "gen_ai.tool.input", "input"),
        "result": ("gen_ai.tool.call.result", "gen_ai.tool.output", "output"),
    },
    extra_keys=(_STATUS_KEY,),
    adjust_fields=_adjust_fields,
    arguments_remedy="remove hideInput from tracingOptions",
)
