"""any-agent."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.attributes import parse_amount
from haltwire.ingest.otlp.records import RawSpan

_COST_KEYS = ("gen_ai.usage.input_cost", "gen_ai.usage.output_cost")


def _sum_costs(fields: SpanFields, span: RawSpan) -> None:
    fields.cost_usd = sum(parse_amount(span.attributes.get(key)) or 0 for key in _COST_KEYS) or fields.cost_usd


ADAPTER = Adapter(
    name="any-agent",
    scopes=("any_agent",),
    markers=("gen_ai.tool.args", "gen_ai.output", *_COST_KEYS),
    roles={"gen_ai.operation.name": {"call_llm": "model"}},
    keys={"arguments": ("gen_ai.tool.args",), "result": ("gen_ai.output",)},
    adjust_fields=_sum_costs,
    arguments_remedy="keep the default callbacks, which record gen_ai.tool.args",
)
