"""Semantic Kernel. Older versions have their own operation names and token keys."""

from haltwire.ingest.adapters.base import Adapter, SpanFields
from haltwire.ingest.otlp.records import RawSpan

_PROMPT_TOKENS_KEY = "gen_ai.response.prompt_tokens"
_OPERATIONS = ("chat.completions", "chat.streaming_completions", "text.completions", "text.streaming_completions")
_FUNCTION_SCOPES = ("semantic_kernel.functions.kernel_function", "Microsoft.SemanticKernel")


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.role is None and span.parent_id and span.scope in _FUNCTION_SCOPES:  # it has only the function's name
        fields.role = "tool"


ADAPTER = Adapter(
    name="Semantic Kernel",
    scopes=("semantic_kernel", "semantic-kernel", "Microsoft.SemanticKernel"),
    markers=(_PROMPT_TOKENS_KEY,),
    roles={"gen_ai.operation.name": dict.fromkeys((*_OPERATIONS, "text_completions"), "model")},
    keys={"input_tokens": (_PROMPT_TOKENS_KEY,), "output_tokens": ("gen_ai.response.completion_tokens",)},
    adjust_fields=_adjust_fields,
    arguments_remedy="use a current version, and set "
    "SEMANTICKERNEL_EXPERIMENTAL_GENAI_ENABLE_OTEL_DIAGNOSTICS_SENSITIVE=true",
)
