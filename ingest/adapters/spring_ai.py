"""Spring AI. In version 1, each model span of a tool loop states the usage of the loop so far."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.otlp.records import RawSpan

_KIND_KEY = "spring.ai.kind"


def _mark_running_totals(fields: SpanFields, span: RawSpan) -> None:
    # The model spans of both versions look the same. Only version 1 gives tool spans this operation.
    if fields.role == "model" or (fields.role == "tool" and fields.operation == "framework"):
        fields.accounting = "running"


ADAPTER = Adapter(
    name="Spring AI",
    scopes=("org.springframework", "io.micrometer"),
    markers=(_KIND_KEY,),
    roles={
        _KIND_KEY: {"tool_call": "tool", "chat_client": "agent", "advisor": "other"},
        "gen_ai.operation.name": {"embedding": "model", "image": "model"},
    },
    keys={
        "conversation_id": ("spring.ai.chat.client.conversation.id",),
        "tool": ("spring.ai.tool.definition.name",),
        "arguments": ("spring.ai.tool.call.arguments",),
        "result": ("spring.ai.tool.call.result",),
    },
    adjust_fields=_mark_running_totals,
    arguments_remedy="set spring.ai.tools.observations.include-content=true",
    tokens_remedy="enable the chat option stream-usage",
)
