"""The fields that an event retains from its source OpenTelemetry span or log record."""

from typing import Annotated, Literal

from msgspec import Meta
from pydantic import Field

from haltwire.schemas.structs import ValidatedStruct, specialize_stores

SpanRole = Literal["model", "tool", "agent", "chain", "other"]
"""An `agent` span covers a whole run, a `chain` span any part of one. An `other` span is not from an agent."""

SpanGroup = Literal["conversation", "turns", "task"]
"""What the task id is, if not the trace id.

- `conversation`: a conversation id that every record has. No record marks an end.
- `turns`: the conversation id of a trace, which has a root span and may have spans without the id.
- `task`: a task id that the user has set.
"""

Accounting = Literal["partial", "running", "total"]
"""Why a span cannot be counted as it arrives.

- `partial`: a log record may report the same call in more detail.
- `running`: a model span's usage may include that of earlier calls, if a `running` tool span precedes it. An
  agent span's may include that of earlier runs.
- `total`: a model span's usage may be the sum of several calls.
"""

PROMPT_ACTION = "user_prompt"
"""The action of the step that represents a new prompt in a conversation."""

_Name = Annotated[str, Field(max_length=256), Meta(max_length=256)]


@specialize_stores
class Span(ValidatedStruct, kw_only=True):
    """The event's `id` is the span id and its `time` is the span's end time.

    Its `task_id` is the trace id, unless `group` is set.
    """

    role: SpanRole
    parent_id: Annotated[str, Field(max_length=64), Meta(max_length=64)] | None = None
    remote_parent: bool | None = None
    """Whether the parent span is in another process, which may not export to haltwire."""
    response_id: _Name | None = None
    type_rank: Annotated[int, Field(ge=0, le=1000), Meta(ge=0, le=1000)] | None = None
    """The index of the configured attribute that provided the task type. The lowest in a trace takes precedence."""
    stated_outcome: bool | None = None
    """Whether the event's outcome comes from an attribute rather than from the span's status."""
    source: _Name | None = None
    """On a call, the name of its adapter or else of its instrumentation scope."""
    process: _Name | None = None
    """On a model call, a hash that identifies the process that made it."""
    group: SpanGroup | None = None
    trace_id: _Name | None = None
    """Set together with `group`."""
    is_turn: bool | None = None
    """Whether the span covers one turn of a conversation."""
    is_log: bool | None = None
    has_two_signals: bool | None = None
    """Whether the SDK reports a call both as a span and as a log record."""
    call_id: _Name | None = None
    """The id under which a hook reports the same tool call."""
    missing_content: Literal["arguments", "all"] | None = None
    """On a tool call without arguments. `all` means that it has no result or error either."""
    accounting: Accounting | None = None
    is_retraction: bool | None = None
    """Whether the event only says that another task reports the call of the span with its id.

    On an end event, it says that other tasks report all of the task's spans.
    """
    status: Literal["ok", "paused", "inherited"] | None = None
    """`ok` is set only on a root span, and `paused` replaces an error that interrupts a run for a person.

    An agent span with `inherited` has failed if its last model call has.
    """
    prompt_tokens: Annotated[int, Field(ge=0), Meta(ge=0)] | None = None
    """The input tokens without those from the provider's own tools, which only one of two signals reports."""
    is_concurrent: bool | None = None
    """Set by trace assembly on a tool step that repeats another in parallel with it, or for a new prompt."""
    conversation_id: Annotated[str, Field(min_length=1, max_length=256), Meta(min_length=1, max_length=256)] | None = (
        None
    )
    """The task to which the span's whole trace belongs, if `group` is not set."""
    prompt_hash: Annotated[int, Field(ge=1, lt=2**32), Meta(ge=1, lt=2**32)] | None = None
    """A hash of the prompt that the trace answers."""
    starts_turn: bool | None = None
    """Set by trace assembly on the first span of a trace that it forwards to a conversation."""
    is_moved: bool | None = None
    """Set by trace assembly on a span that it forwards after rules have seen it under its trace id."""
