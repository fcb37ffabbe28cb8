"""Operator requests and their result, shared by the CLI, the web console and the JSON API."""

import getpass
import os
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, ValidationError, model_validator

from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.matchers import Matchers, parse_matchers
from haltwire.schemas.records import MAX_NUDGE_LENGTH, NUDGE_TTL_S, Command, Record, ScopeType, get_scope_type
from haltwire.schemas.settings.base import Duration, NameList, Settings, UsdAmount
from haltwire.schemas.settings.budgets import TokenCount
from haltwire.schemas.status_records import Silence

MAX_PAUSE_S = 12 * 3600
"""A resumed command is deleted after a day, and must still exist when its pause ends."""


class NotFoundError(HaltwireError):
    """The request refers to an object that does not exist."""


class ConfirmationRequiredError(HaltwireError):
    """`confirm` is false, and the request affects the whole fleet or seems mistyped. The message says which."""


class RequestExpiredError(HaltwireError):
    """The request's `deadline` has passed, or its caller has disconnected, so it was not applied."""


def get_os_user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no passwd entry
        return f"uid {os.getuid()}"


def _parse_scope(value: object) -> object:
    """Also accept a scope in matcher syntax, as haltwire prints it: `team=shop, site="a.example"`."""
    texts = [value] * bool(value.strip()) if isinstance(value, str) else value
    if not isinstance(texts, list):
        return value
    try:
        matchers = parse_matchers(map(str, texts))
    except ValueError:
        raise ValueError("expected name=value, like team=shop or root_id=t1") from None
    scope: dict[str, str] = {}
    for matcher in matchers:
        if matcher.operator != "=":
            raise ValueError(f"a scope supports only name=value, not {matcher.operator}")
        if scope.setdefault(matcher.name, matcher.value) != matcher.value:
            raise ValueError(f"{matcher.name} has two different values, so the scope matches no task")
    return scope


def _require_scope_values(scope: dict[str, str]) -> dict[str, str]:
    if empty_labels := [name for name, value in scope.items() if not value]:
        raise ValueError(f"the scope has no value for {empty_labels[0]}")
    return scope


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Reason = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000), AfterValidator(_collapse_whitespace)
]
Scope = Annotated[
    dict[Name, Annotated[str, Field(max_length=1000)]], Field(max_length=32), BeforeValidator(_parse_scope)
]
PositiveDuration = Annotated[Duration, Field(gt=0)]


class RequestModel(Settings):
    @classmethod
    def parse_fields(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first_error = error.errors()[0]
            is_blank = first_error["type"] in ("missing", "string_too_short")
            message = "is required" if is_blank else first_error["msg"].removeprefix("Value error, ")
            raise HaltwireError(": ".join([*map(str, first_error["loc"][:1]), message])[:300]) from None


class PreviewQuery(RequestModel):
    """Asks which open alerts `matchers` match or, if there are none, which running tasks `scope` matches."""

    scope: Annotated[Scope, AfterValidator(_require_scope_values)] = {}
    matchers: Matchers = Field([], max_length=50)


class MatchPreview(Record):
    message: str
    count: int
    examples: list[str]
    """Some task ids, or alert fingerprints."""
    suggestion: str | None = None
    """If nothing matches, similar matchers with known names and values."""
    is_complete: bool
    """Whether every partition has answered."""


class OperatorRequest(RequestModel):
    action: ClassVar[str]
    """The last segment of the request's path, `/api/<action>`."""
    author: Name = Field(default_factory=get_os_user)
    """A named token overrides it."""
    confirm: bool = False
    """Required for a request that affects the whole fleet."""
    check_match: bool = False
    """Also require `confirm` if the scope or the matchers match nothing, and similar ones are known."""
    request_id: Name | None = None
    """Makes a retry idempotent: the same request with the same id gives the same command or silence."""
    deadline: float | None = None
    """In epoch seconds on the worker's clock. A worker that reads the request after it does nothing."""

    def build_preview_query(self) -> PreviewQuery | None:
        return None


class HaltRequest(OperatorRequest):
    action = "halt"
    scope: Scope = {}
    reason: Reason
    drain: bool = False
    duration: PositiveDuration | None = None
    """Default: until the command is resumed, or one day for a task scope."""

    @property
    def scope_type(self) -> ScopeType:
        return get_scope_type(self.scope)

    def build_preview_query(self) -> PreviewQuery:
        return PreviewQuery(scope=self.scope)

    @model_validator(mode="after")
    def _validate_scope(self) -> Self:
        _require_scope_values(self.scope)
        if self.drain and self.scope_type == "task":
            raise ValueError("a drain only rejects new tasks; to stop this task, halt it")
        return self


class NudgeRequest(OperatorRequest):
    """Sends `message` once to each task in `scope`, including tasks that start within `duration`."""

    action = "nudge"
    scope: Annotated[Scope, AfterValidator(_require_scope_values)] = {}
    message: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NUDGE_LENGTH)]
    reason: Reason | None = None
    """For operators; the model does not see it. Default: the message."""
    duration: PositiveDuration = NUDGE_TTL_S

    def build_preview_query(self) -> PreviewQuery:
        return PreviewQuery(scope=self.scope)


class ResumeRequest(OperatorRequest):
    """Resumes the commands with these `ids`, or those with exactly this `scope`, or `all`."""

    action = "resume"
    ids: NameList = Field([], max_length=1000)
    scope: Scope = {}
    all: bool = False
    reason: Reason = "Resumed manually"
    duration: PositiveDuration | None = None
    """Makes the resume temporary: the engine reissues the commands after this duration."""
    allow_usd: Annotated[UsdAmount, Field(gt=0)] | None = None
    """For a budget's command, the further spend after which it is enforced again. Default: a tenth of its limit."""
    allow_tokens: Annotated[TokenCount, Field(gt=0)] | None = None
    no_limit: bool = False
    """For a budget's command, removes the limit for the rest of the period or task."""

    @property
    def has_allowance(self) -> bool:
        return self.allow_usd is not None or self.allow_tokens is not None or self.no_limit

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if bool(self.ids) + bool(self.scope) + self.all > 1:
            raise ValueError("ids, scope and all are mutually exclusive")
        if bool(self.allow_usd or self.allow_tokens) + self.no_limit + bool(self.duration) > 1:
            raise ValueError("an allowance, no limit and a duration are mutually exclusive")
        if (self.duration or 0) > MAX_PAUSE_S:
            raise ValueError(f"duration must be at most {MAX_PAUSE_S // 3600}h; omit it to resume permanently")
        return self


class RaiseLimitRequest(OperatorRequest):
    """Sets a limit until the period ends. It may be lower than an earlier request's, down to the configured limit."""

    action = "raise-limit"
    budget: Name
    limit_usd: UsdAmount | None = None
    limit_tokens: TokenCount | None = None
    scope: Scope = {}
    """Default: all of the budget's scopes."""
    reason: Reason

    @model_validator(mode="after")
    def _validate_unit(self) -> Self:
        if (self.limit_usd is None) == (self.limit_tokens is None):
            raise ValueError("expected either limit_usd or limit_tokens")
        return self


class AddSilenceRequest(OperatorRequest):
    action = "silence"
    matchers: Matchers = Field(min_length=1, max_length=50)
    reason: Reason
    duration: PositiveDuration = 3600
    starts_in: Duration = 0

    def build_preview_query(self) -> PreviewQuery:
        return PreviewQuery(matchers=self.matchers)


class ExpireSilenceRequest(OperatorRequest):
    action = "expire-silence"
    id: Name
    reason: Reason = "Expired manually"


class ResolveAlertRequest(OperatorRequest):
    action = "resolve"
    fingerprint: Name
    reason: Reason


REQUEST_TYPES: tuple[type[OperatorRequest], ...] = (
    HaltRequest,
    NudgeRequest,
    ResumeRequest,
    RaiseLimitRequest,
    AddSilenceRequest,
    ExpireSilenceRequest,
    ResolveAlertRequest,
)


class OperationResult(Record):
    """The result of a request, returned only after Kafka has acknowledged it."""

    message: str
    commands: list[Command] = []
    """The commands that were written."""
    standing: list[Command] = []
    """After a resume, the first few commands that are still active."""
    silence: Silence | None = None
    preview: MatchPreview | None = None
    """What a halt, drain, nudge or silence matched when it was given."""
