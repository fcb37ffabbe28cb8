"""The OpenAI Agents SDK, through OpenInference or OpenLLMetry."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.otlp.records import RawSpan

_AGENT_KEY = "graph.node.id"


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.role in ("agent", "chain") and _AGENT_KEY not in span.attributes and fields.operation is None:
        fields.role = "other"  # the spans around an agent succeed even if the run raises an exception
    elif fields.role == "tool" and span.name.startswith("handoff to "):
        fields.tool, fields.arguments = "handoff", {"to": span.name.removeprefix("handoff to ")}


ADAPTER = Adapter(
    name="OpenAI Agents",
    scopes=("openinference.instrumentation.openai_agents", "opentelemetry.instrumentation.openai_agents"),
    extra_keys=(_AGENT_KEY,),
    ignores_ok_status=True,
    adjust_fields=_adjust_fields,
    arguments_remedy="pass RunConfig(trace_include_sensitive_data=True), and unset OPENINFERENCE_HIDE_INPUTS",
    tokens_remedy="pass ModelSettings(include_usage=True) and RunConfig(trace_include_sensitive_data=True)",
)
