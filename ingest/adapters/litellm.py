"""LiteLLM, as a library or a proxy. The response's model may be a proxy's alias, and the span states the cost."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.attributes import is_true, parse_object, parse_python_counts
from haltwire.ingest.otlp.records import RawSpan

_USAGE_KEY, _PARAMS_KEY, _CACHE_HIT_KEY = "metadata.usage_object", "hidden_params", "litellm.cache_hit"


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    attributes = span.attributes
    if fields.role is None and fields.model is not None and (fields.operation or span.name == "litellm_request"):
        fields.role, fields.operation = "model", "embeddings" if "embedding" in str(fields.operation) else "chat"
    if fields.role != "model":
        return
    if fields.cost_usd is None:
        fields.cost_usd = parse_object(attributes.get(_PARAMS_KEY)).get("response_cost")
    fields.is_free = is_true(attributes.get(_CACHE_HIT_KEY))
    if fields.cache_read_tokens is None:
        fields.usage = parse_python_counts(attributes.get(_USAGE_KEY))


ADAPTER = Adapter(
    name="LiteLLM",
    scopes=("litellm",),
    markers=("litellm.call_id", "gen_ai.cost.total_cost", _USAGE_KEY),
    keys={
        "model": ("litellm.provider.model", "gen_ai.request.model"),
        "cost_usd": ("gen_ai.cost.total_cost", "litellm.cost.total"),
    },
    extra_keys=(_PARAMS_KEY, _CACHE_HIT_KEY),
    groups_by_conversation=True,
    adjust_fields=_adjust_fields,
    tokens_remedy="set always_include_stream_usage: true in general_settings",
)
