"""The records that haltwire writes, on its topics and from `replay --json`."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict

Severity = Literal["info", "warning", "critical"]
AlertState = Literal["firing", "resolved"]
ScopeType = Literal["task", "labels", "fleet"]

ENGINE_AUTHOR = "haltwire"
NUDGE_TTL_S = 3600
MAX_NUDGE_LENGTH = 1000
NOTIFICATION_DELAY_KEY = "notification_delay_s"
"""In the evidence of a firing or resolved record that a later record may make obsolete: how long it is not sent."""


def derive_id(*inputs: object) -> str:
    """Hash `inputs` to a deterministic id, so that consumers can deduplicate a record that is written twice."""
    return hashlib.blake2b(json.dumps(inputs, sort_keys=True).encode(), digest_size=8).hexdigest()


def to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def get_scope_type(scope: Mapping[str, str]) -> ScopeType:
    return "task" if "task_id" in scope or "root_id" in scope else "labels" if scope else "fleet"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, use_attribute_docstrings=True)


class Alert(Record):
    """Written when an alert fires and, if `resolves` is true, again when it resolves."""

    kind: Literal["alert"] = "alert"
    id: str
    """The id of this record. Duplicates have the same id."""
    name: str
    severity: Severity
    status: AlertState = "firing"
    time: AwareDatetime
    starts_at: AwareDatetime
    fingerprint: str
    """Identifies the alert's subject. The firing and resolved records have the same fingerprint."""
    labels: dict[str, str]
    summary: str
    evidence: dict[str, Any] = {}
    resolves: bool = True
    """False for an alert that is written once and has no resolved record."""
    repeats: bool = True
    """Whether notifications are repeated while the alert fires."""
    historic: bool = False
    """Whether the alert comes from events before the engine's first start. It is then recorded but not delivered."""

    def build_resolved(self, time: float, summary: str | None = None) -> Alert:
        updates = {"id": derive_id(self.id, "resolved"), "status": "resolved", "time": to_datetime(time)}
        return self.model_copy(update={**updates, "summary": summary or self.summary, "evidence": {}})


class Command(Record):
    """`halt` stops running tasks, `drain` rejects new ones, `nudge` sends them a message, and `resume` cancels."""

    kind: Literal["command"] = "command"
    command: Literal["halt", "drain", "nudge", "resume"]
    id: str
    scope: dict[str, str]
    """Labels that must all match, which may include `task_id` and `root_id`. Empty for the whole fleet."""
    time: AwareDatetime
    reason: str
    author: str = ENGINE_AUTHOR
    expires_at: AwareDatetime | None = None
    lifts: str | None = None
    """On a resume, the id of the command that it cancels."""
    message: str | None = None
    """On a nudge, the text for the task's model."""
    cause_time: AwareDatetime | None = None
    """On the engine's command for one task, the event time of its cause. A run that starts later is exempt from it."""
    budget: str | None = None
    """The budget that issued this command. An operator's resume has none."""
    parent: str | None = None
    """On a task's halt, the id of the broader command that it enforces. It is resumed with that command."""
    allow_usd: float | None = None
    """On a resume of a budget's command, the further spend that it allows. On that command, the default."""
    allow_tokens: int | None = None
    """Like `allow_usd`, for a limit in tokens."""
    no_limit: bool | None = None
    """On a resume of a budget's command, whether it removes the limit for the rest of the period or task."""

    @property
    def scope_type(self) -> ScopeType:
        return get_scope_type(self.scope)

    @property
    def is_from_budget(self) -> bool:
        # Format 1 has no `budget` field.
        return bool(self.budget) or (self.author == ENGINE_AUTHOR and ", over its limit of $" in self.reason)

    def build_resume(self, time: float, reason: str, author: str = ENGINE_AUTHOR) -> Command:
        return Command(
            command="resume",
            id=derive_id(self.id, "resume", author),
            scope=self.scope,
            time=to_datetime(time),
            reason=reason,
            author=author,
            lifts=self.id,
        )


class Notification(Record):
    """A notification that a worker would have sent, as reported by a replay."""

    kind: Literal["notification"] = "notification"
    receiver: str
    status: AlertState
    time: AwareDatetime
    alerts: list[str]
    """The fingerprints of the alerts."""


class DeadLetter(Record):
    """A record that is not a valid event."""

    kind: Literal["dead_letter"] = "dead_letter"
    id: str
    reason: str
    source: str
    """`file:line` or `topic:partition:offset`."""
    excerpt: str = ""
    """A prefix of the record, with secrets masked."""


class Summary(Record):
    """The last line of a replay."""

    kind: Literal["summary"] = "summary"
    events: int
    dead_letters: int
    spend_usd: dict[str, float]
    """The spend of each local day."""
    spend_incomplete: bool
    """Whether any spend was charged at the fallback price."""
    input_tokens: int
    output_tokens: int
