"""smolagents, through OpenInference."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.adapters.openinference import ARGUMENTS_REMEDY
from haltwire.ingest.attributes import parse_object
from haltwire.ingest.otlp.records import RawSpan


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.role == "tool":
        invocation = parse_object(fields.arguments)
        if "sanitize_inputs_outputs" in invocation and not invocation.get("args"):
            fields.arguments = invocation.get("kwargs", {})
    elif fields.role == "agent":
        fields.accounting = "running"
    elif fields.role == "chain":
        for event in span.decode_events():
            if event.name == "agent.step_recovery":  # a failed tool call leaves the step's status OK
                fields.error_message = event.attributes.get("message", event.name)


ADAPTER = Adapter(
    name="smolagents",
    scopes=("openinference.instrumentation.smolagents",),
    extra_keys=("message",),
    adjust_fields=_adjust_fields,
    arguments_remedy=ARGUMENTS_REMEDY,
)
