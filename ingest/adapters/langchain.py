"""LangChain's instrumentors wrap tool content in envelopes that differ on every call, which would hide a loop.

They appear under every convention, so the `unwrap_*` functions apply to the tool calls of all senders.
"""

from typing import Any

from haltwire.ingest.adapters.base import SpanFields
from haltwire.ingest.attributes import get_first, parse_object, to_text


def unwrap_arguments(arguments: Any) -> Any:
    """Remove the run counters and ids that OpenLLMetry adds, or the id of a whole tool call."""
    if type(arguments) is dict:
        if "input_str" in arguments:
            return arguments.get("inputs") or arguments["input_str"]
        if arguments.get("type") == "tool_call" and "args" in arguments:
            return arguments["args"]
    return arguments


def unwrap_tool_message(text: str) -> tuple[str, bool]:
    """Return the `content` of a serialized tool message without its unique ids, and whether its status is an error."""
    message: Any = parse_object(text) if "tool_call_id" in text else None
    while type(message) is dict:
        if "tool_call_id" in message and "content" in message:
            return to_text(message["content"]), message.get("status") == "error"
        message = message.get("output") or message.get("data") or message.get("kwargs")
    return text, False


def read_generation(fields: SpanFields) -> None:
    """Read the usage and the model from a model span's output. Older instrumentors misreport or omit them."""
    match parse_object(fields.result):
        case {"generations": [[{"message": {"kwargs": dict(message)}}, *_], *_]} | ({"usage_metadata": _} as message):
            fields.usage = parse_object(message.get("usage_metadata")) or fields.usage
            metadata = parse_object(message.get("response_metadata"))
            fields.model = fields.model or get_first(metadata, ("model_name", "model", "model_id"))
