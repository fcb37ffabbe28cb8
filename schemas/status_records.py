"""Records of the status topic, which is compacted. Every worker reads all of it."""

from typing import ClassVar, Literal, Self

from pydantic import AwareDatetime, Field, model_validator
from xxhash import xxh3_64_intdigest

from haltwire.schemas.matchers import Matchers, matches_all, parse_matchers
from haltwire.schemas.records import Alert, Record, derive_id
from haltwire.schemas.settings.receivers import IntegrationType


class StatusRecord(Record):
    """Stored under the Kafka key `key_prefix/key`. Each subclass defines both parts."""

    key_prefix: ClassVar[str]

    @property
    def key(self) -> str:
        raise NotImplementedError


class Baseline(StatusRecord):
    """What has been learnt from the successful tasks of one type. `detection/baselines/` computes it."""

    key_prefix = "baseline"
    task_type: str
    median_steps: float
    samples: int
    """The number of tasks from which `median_steps` is computed."""
    median_sub_tasks: float = 0
    limit_samples: int = 0
    """The number of tasks from which the limits are computed."""
    repeat_limit: int = 0
    effort_limit: int = 0
    step_limit: int = 0
    sub_task_limit: int = 0
    is_calibrated: bool = False
    """Whether there are enough samples for the false alarm rate. Until then the limits are extrapolated."""
    probe_margin: int = 0
    """The multiple of these limits up to which halts are deferred, to learn if such tasks succeed. 0 defers none."""

    @property
    def key(self) -> str:
        return self.task_type


class FailingDependency(StatusRecord):
    """A tool or model for which `dependency_failing` fires. Tasks that retry it are not halted."""

    key_prefix = "dependency"
    dependency: str
    """`action/NAME` or `model/NAME`."""
    failed_at: AwareDatetime
    """The time of a recent failure. It is refreshed about once a minute."""
    error_signatures: list[int] = []
    """The signatures of the outage's errors, or an empty list if every error is part of it."""

    @property
    def key(self) -> str:
        return self.dependency


class DaySpend(StatusRecord):
    """The fleet's total spend on one local day, whether or not a budget is configured."""

    key_prefix = "day"
    day: str
    spent_usd: float
    incomplete: bool
    """Whether some spend is at the fallback price, or `input_lost` is true."""
    input_lost: bool = False

    @property
    def key(self) -> str:
        return self.day


class Spender(Record):
    task_type: str
    agent: str
    spent_usd: float

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.task_type, self.agent))) or "unnamed tasks"


class BudgetStatus(StatusRecord):
    """One scope of a period budget, in the current period."""

    key_prefix = "budget"
    budget: str
    per: str
    scope: dict[str, str]
    period: str
    starts_at: AwareDatetime
    ends_at: AwareDatetime
    spent_usd: float
    warn_usd: float | None
    limit_usd: float | None
    raised_by: str | None
    overshoot_usd: float
    rate_usd_per_hour: float
    incomplete: bool
    top_spenders: list[Spender]
    history: list[tuple[float, float]]
    """Pairs of epoch seconds and cumulative spend in USD."""
    input_lost: bool = False
    """Whether input of this period is lost or cannot be read. `incomplete` is then true too."""
    spent_tokens: int = 0
    warn_tokens: int | None = None
    limit_tokens: int | None = None
    configured_limit_usd: float | None = None
    configured_limit_tokens: int | None = None
    """These two differ from `limit_usd` and `limit_tokens` while an operator's limit holds."""
    raised_scope: dict[str, str] = {}
    """The labels for which `raised_by` has set the limit. They may be fewer than those of `scope`."""
    no_limit: bool = False
    """Whether `raised_by` has removed the limit for this period."""
    unlabelled: bool = False
    """Whether this is spend with no limit because a value of `scope` is empty, masked or `(not stored)`."""

    @property
    def key(self) -> str:
        return derive_id(self.budget, self.scope)

    @property
    def utilization(self) -> float:
        """The higher of the two units' spend, as a fraction of the limit or else of the warning threshold."""
        thresholds = (
            (self.spent_usd, (self.limit_usd, self.configured_limit_usd, self.warn_usd)),
            (self.spent_tokens, (self.limit_tokens, self.configured_limit_tokens, self.warn_tokens)),
        )
        fractions = (
            next((spent / (amount or 1) for amount in amounts if amount is not None), 0)
            for spent, amounts in thresholds
        )
        return max(fractions)

    @property
    def is_exceeded(self) -> bool:
        return bool(self.overshoot_usd) or (self.limit_tokens is not None and self.spent_tokens > self.limit_tokens)


class BudgetScopeCount(StatusRecord):
    """The number of scopes with spend, for a budget that has too many to publish a `BudgetStatus` for each."""

    key_prefix = "budget-scopes"
    budget: str
    period: str
    count: int

    @property
    def key(self) -> str:
        return self.budget


class Acknowledgements(StatusRecord):
    """The acknowledgements of one command."""

    key_prefix = "acks"
    command_id: str
    count: int
    senders: list[str]
    """The first few senders, each formatted as `agent (task id)`."""
    task_hashes: frozenset[int] = frozenset()
    """For a nudge, `hash_task_id` of each task that has received it, so that no worker delivers it again."""

    @staticmethod
    def hash_task_id(task_id: str) -> int:
        return xxh3_64_intdigest(task_id.encode()) >> 16  # 48 bits are exact in every JSON reader

    def has_task(self, task_id: str) -> bool:
        return self.hash_task_id(task_id) in self.task_hashes

    @property
    def key(self) -> str:
        return self.command_id


class PartitionProgress(StatusRecord):
    """The progress of one partition of one stage. Its worker publishes it every few seconds."""

    key_prefix = "progress"
    stage: str
    partition: int
    worker: str
    time: AwareDatetime
    lag: int
    """The consumer lag, in records."""
    events: int = 0
    last_event_at: AwareDatetime | None = None
    is_recovering: bool = False
    """Whether an outage has just ended, so that agents may still be holding events."""
    partition_count: int = 0
    """Of the stage."""
    url: str = ""
    query_key: str = Field("", repr=False)
    """For a task partition, the address and the credential with which its tasks are queried."""

    @property
    def key(self) -> str:
        return f"{self.stage}-{self.partition}"


class UnlimitedTask(Record):
    """A running task tree that `budget` no longer limits, because `author` resumed its halt with no limit."""

    task_id: str
    budget: str
    author: str
    spent_usd: float


class HaltedTasks(StatusRecord):
    """The tasks of one partition that have a halt of their own, and have not ended."""

    key_prefix = "halted"
    partition: int
    task_ids: list[str]
    """The most recently active."""
    count: int
    unlimited_tasks: list[UnlimitedTask] = []

    @property
    def key(self) -> str:
        return str(self.partition)


DeliveryOutcome = Literal["grouped", "sending", "sent", "resolved", "silenced", "inhibited", "refused", "skipped"]


class Mute(Record):
    kind: Literal["silenced", "inhibited"]
    by: str
    """The id of the silence, or the fingerprint of the inhibiting alert."""
    reason: str


class Delivery(Record):
    """The delivery outcome of one alert at one receiver."""

    receiver: str
    kind: IntegrationType | None
    """None for a receiver with no destination."""
    route: str
    """The matchers of the selected route."""
    group: dict[str, str]
    outcome: DeliveryOutcome
    """`grouped` awaits the group's next notification. `resolved` means that the alert and its resolution were sent."""
    reason: str
    time: AwareDatetime


class AlertStatus(StatusRecord):
    """The latest alert with one fingerprint. It is retained after resolution, so that links to it still work."""

    key_prefix = "alert"
    alert: Alert
    """The firing record, with its evidence."""
    state: Literal["firing", "resolved", "announced"]
    """`announced` is the state of an alert that never resolves."""
    resolution: Alert | None = None
    """The resolved record. After a manual resolution, its summary has the author and the reason."""
    mute: Mute | None = None
    deliveries: list[Delivery] = []
    unsent: str | None = None
    """Why `deliveries` is empty: for example, the alert is historic or no receiver is configured."""

    @property
    def key(self) -> str:
        return self.alert.fingerprint


class ReceiverHealth(StatusRecord):
    """The health of one destination of one receiver. The counts are of notifications."""

    key_prefix = "receiver"
    receiver: str
    kind: IntegrationType
    state: Literal["ok", "retrying", "refusing"]
    owed: int
    accepted: int
    refused: int
    last_accepted_at: AwareDatetime | None
    failing_since: AwareDatetime | None
    error: str | None

    @property
    def key(self) -> str:
        return f"{self.receiver}/{self.kind}"


class Silence(StatusRecord):
    """Mutes matching alerts between `starts_at` and `ends_at`.

    It is both the operator's request and the status record, which is retained for a time after it expires.
    """

    key_prefix = "silence"
    kind: Literal["silence"] = "silence"
    id: str = Field(min_length=1, max_length=64)
    matchers: Matchers = Field(max_length=50)
    starts_at: AwareDatetime
    ends_at: AwareDatetime
    author: str = Field(min_length=1, max_length=200)
    reason: str = Field(min_length=1, max_length=1000)
    expired_by: str | None = None

    @property
    def key(self) -> str:
        return self.id

    def get_state(self, now: float) -> Literal["pending", "active", "expired"]:
        if self.expired_by is not None or now >= self.ends_at.timestamp():
            return "expired"
        return "active" if now >= self.starts_at.timestamp() else "pending"

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if matches_all(parse_matchers(self.matchers), {}):
            raise ValueError('a silence requires a matcher that does not match an empty label, like alertname="loop"')
        if self.ends_at <= self.starts_at and self.expired_by is None:
            raise ValueError("a silence must end after it starts")
        return self
