"""What an adapter declares, and the fields that it fills."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from haltwire.ingest.otlp.records import RawLog, RawSpan
from haltwire.schemas.spans import PROMPT_ACTION, Accounting, SpanRole
from haltwire.schemas.structs import specialize_stores

TOKENS_REMEDY = "request usage in streamed responses, for example with stream_options.include_usage"

type KeyTable = Mapping[str, tuple[str, ...]]
"""The attribute keys of each field of `SpanFields`, in precedence order."""
type RoleTable = Mapping[str, Mapping[str, SpanRole]]
"""Span roles by attribute key and lowercase attribute value."""


def list_conversation_keys(prefix: str) -> tuple[str, ...]:
    """Return the usual keys of a conversation id, for an SDK that exports the caller's metadata under `prefix`."""
    names = ("conversation_id", "conversationId", "session_id", "sessionId", "thread_id", "threadId")
    return tuple(prefix + name for name in names)


@specialize_stores
class SpanFields(Struct, gc=False):
    """A span's attribute values under standard names. A field of type `Any` is not validated yet."""

    role: SpanRole | None = None
    operation: Any = None
    agent: Any = None
    conversation_id: Any = None
    prompt: Any = None
    """The input of a model call or a run: messages in any SDK's format, or text. Only its hash is retained."""
    error_type: Any = None
    error_message: Any = None

    model: Any = None
    provider: Any = None
    server_address: Any = None
    server_port: Any = None
    service_tier: Any = None
    response_id: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    total_tokens: Any = None
    reasoning_tokens: Any = None
    tool_input_tokens: Any = None
    """The input from the provider's own tools, such as search, which `input_tokens` excludes."""
    cache_read_tokens: Any = None
    cache_write_tokens: Any = None
    cost_usd: Any = None
    usage: Any = None
    """A provider's usage object. It takes precedence over the token counts."""
    cache_write_1h_tokens: Any = None
    input_audio_tokens: Any = None
    output_audio_tokens: Any = None
    cache_audio_read_tokens: Any = None
    web_searches: Any = None

    tool: Any = None
    arguments: Any = None
    result: Any = None
    call_id: Any = None
    """Only for an SDK whose hooks report the same id. Other ids are not unique: some models number them from 0."""

    excludes_cache: bool = False
    """Whether `input_tokens` excludes the cache counts."""
    hides_errors: bool = False
    """Whether an agent span has no error although its run ends on a failed model call."""
    is_free: bool = False
    """Whether the call is known to cost nothing. A `cost_usd` of 0 is ignored."""
    is_progress: bool = False
    """Whether the call must never compare equal to another."""
    is_turn: bool = False
    """Whether the span covers the work for one prompt."""
    accounting: Accounting | None = None

    def set_result_size(self, size: Any) -> None:
        """Use the size in place of a result that the SDK omits, so that a result of another size is not a repeat."""
        if size is not None:
            self.result = f"(size {size})"

    def set_user_prompt(self) -> None:
        """Make the record a step that is progress: a call that a new prompt requests again is not a repeat."""
        self.role, self.tool, self.arguments, self.is_progress = "tool", PROMPT_ACTION, {}, True


@dataclass(frozen=True, kw_only=True, eq=False)
class Adapter:
    """One attribute convention, or one SDK's deviations from the conventions.

    A span's sender is the first adapter that matches its scope, or else the first that has a marker on it.
    """

    name: str
    scopes: tuple[str, ...] = ()
    """Prefixes of instrumentation scope names."""
    markers: tuple[str, ...] = ()
    """Attribute keys that identify the sender under any scope."""
    roles: RoleTable = field(default_factory=dict)
    keys: KeyTable = field(default_factory=dict)
    extra_keys: tuple[str, ...] = ()
    """Other attributes of spans and span events that the hooks read. The decoders drop undeclared attributes."""
    ignores_ok_status: bool = False
    """Whether the root span has the status OK even if the run fails."""
    groups_by_conversation: bool = False
    """Whether every model and tool record has the conversation id, which is then the task id."""
    has_two_signals: bool = False
    """Whether the SDK reports a call both as a span and as a log record, neither of which is nested in the other."""
    log_events: Container[str] = ("gen_ai.client.inference.operation.details",)
    """The event names of the log records to read."""
    adjust_fields: Callable[[SpanFields, RawSpan], None] | None = None
    """Corrects the fields that `roles` and `keys` gave."""
    extract_logs: Callable[[RawSpan], Iterable[RawLog]] | None = None
    """For an SDK that reports calls as span events. The records that it returns replace the span."""
    retained_spans: tuple[str, ...] = ()
    """The names of the spans that are read as well as their `extract_logs`."""
    arguments_remedy: str = "enable content capture in the instrumentation"
    tokens_remedy: str = TOKENS_REMEDY
