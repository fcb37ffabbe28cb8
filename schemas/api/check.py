"""The request and response of `POST /v1/check`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from haltwire.schemas.event_coercion import coerce_labels
from haltwire.schemas.events import MAX_LABELS
from haltwire.schemas.records import Command, Record

_Id = Annotated[str, Field(min_length=1, max_length=512)]
_Labels = Annotated[dict[str, str], Field(max_length=MAX_LABELS)]


class CheckRequest(Record):
    """Asks whether a task may continue. As in an event, unknown fields are ignored and null is absent."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    task_id: _Id
    root_id: Annotated[str, Field(max_length=512)] | None = None
    task_type: str | None = None
    agent: str | None = None
    labels: Annotated[_Labels | None, BeforeValidator(coerce_labels)] = None
    url: str | None = None
    """The task's latest URL. Its host is the label `site`, as in an event."""
    starting: bool | Literal["auto"] | None = None
    """True before the task's `start` event. A drain refuses only a root task that is starting.

    With `auto`, the task is starting unless the worker knows that it is running, and is exempt from no halt.
    """
    action: str | None = None
    """The action that is about to run."""
    args: Any = None
    step_id: _Id | None = None
    """The `id` under which other telemetry may report the action, so that a blocked action counts once."""
    nudges: bool | None = None
    """False if the caller cannot reach the task's model. The nudges then remain undelivered."""
    heartbeat: bool | None = None
    """True if the check shows that the task is alive, so that it does not stall."""


class CheckResponse(Record):
    """Serialized without its null fields."""

    allow: bool
    nudges: list[Command] = []
    """The nudges that the task has not yet received. Each `message` is text for its model."""
    reason: str | None = None
    """Why the task or its action is refused."""
    command: Command | None = None
    """The halt or drain that refuses the task."""
    rule: str | None = None
    """The rule that refuses the action. The task itself may continue."""
    starting: bool | None = None
    """True if the request had `starting: auto` and the task is new, so that the caller sends its `start`."""
