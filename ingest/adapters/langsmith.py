"""LangSmith's OpenTelemetry exporter."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

from haltwire.ingest.adapters import langchain
from haltwire.ingest.adapters.base import Adapter, SpanFields, list_conversation_keys
from haltwire.ingest.attributes import parse_object, parse_python_counts
from haltwire.ingest.otlp.records import RawSpan

_KIND_KEY = "langsmith.span.kind"
_BASE64_PREFIXES = ("eyJ", "e30=")
_USAGE_KEY = "langsmith.metadata.usage_metadata"
_INPUT_DETAILS_KEY, _OUTPUT_DETAILS_KEY = "gen_ai.usage.input_token_details", "gen_ai.usage.output_token_details"


def _adjust_fields(fields: SpanFields, span: RawSpan) -> None:
    if fields.role in ("model", "tool"):
        fields.result = _decode_content(fields.result)
    if fields.conversation_id is not None:
        fields.prompt = _decode_content(fields.prompt)
    if fields.role == "model":
        _read_usage(fields, span)
    elif fields.role == "tool":
        fields.arguments = _decode_content(fields.arguments)


def _decode_content(value: Any) -> Any:
    """Older versions export a JSON object as bytes, which arrive in base64. Hidden content is an empty object."""
    if type(value) is str and value.startswith(_BASE64_PREFIXES):
        with suppress(ValueError):
            value = b64decode(value, validate=True).decode()
    return None if value == "{}" else value


def _read_usage(fields: SpanFields, span: RawSpan) -> None:
    """The GenAI keys have no cache counts. Depending on the version, one of three other attributes has them."""
    attributes = span.attributes
    if usage := parse_object(attributes.get(_USAGE_KEY)):
        fields.usage = usage
    elif _INPUT_DETAILS_KEY in attributes:
        fields.usage = {
            "input_tokens": fields.input_tokens,
            "output_tokens": fields.output_tokens,
            "input_token_details": parse_python_counts(attributes[_INPUT_DETAILS_KEY]),
            "output_token_details": parse_python_counts(attributes.get(_OUTPUT_DETAILS_KEY)),
        }
    if not (fields.usage and fields.model):
        langchain.read_generation(fields)


ADAPTER = Adapter(
    name="LangSmith",
    scopes=("langsmith",),
    markers=(_KIND_KEY,),
    # The GenAI operation is wrong for prompt templates (`chat`) and retrievers (`embeddings`).
    roles={
        _KIND_KEY: {
            **dict.fromkeys(("llm", "embedding"), "model"),
            **dict.fromkeys(("tool", "retriever"), "tool"),
            **dict.fromkeys(("chain", "prompt", "parser"), "chain"),
        }
    },
    keys={
        "conversation_id": list_conversation_keys("langsmith.metadata."),
        "model": ("gen_ai.response.model", "langsmith.metadata.ls_model_name"),
        "provider": ("langsmith.metadata.ls_provider",),
        "arguments": ("gen_ai.tool.call.arguments", "gen_ai.prompt"),
        "result": ("gen_ai.tool.call.result", "gen_ai.completion"),
    },
    extra_keys=(_USAGE_KEY, _INPUT_DETAILS_KEY, _OUTPUT_DETAILS_KEY),
    adjust_fields=_adjust_fields,
    arguments_remedy="unset LANGSMITH_HIDE_INPUTS",
    tokens_remedy="pass stream_usage=True to the chat model, and unset LANGSMITH_HIDE_OUTPUTS",
)
