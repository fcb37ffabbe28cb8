"""Messages from the task stage to the fleet stage.

Each is serialized as an array of its tag and its fields, so tags and field order must not change.
"""

from typing import Self

from msgspec import Struct

from haltwire.detection.dependencies.retries import find_retried_dependency, has_retried_unavailable_dependency
from haltwire.detection.task import StepSummary, Task
from haltwire.schemas.events import SUCCESS_OUTCOMES
from haltwire.schemas.records import Command

SPEND_PARTITION_KEY = "spend"
DEPENDENCY_PARTITION_KEY = "dependencies"
WATERMARK_PARTITION_KEY = "watermarks"
"""The key of the watermarks, and of the messages whose evaluation depends on them."""

type CallTotals = tuple[int, int, int]
"""One partition's running totals for a dependency: successes, failures excluding retries, and errors including them."""


class _FleetMessage(Struct, array_like=True, tag=True, gc=False):
    partition_key: str
    """Messages with the same key go to the same fleet partition."""
    time: float


class _TaskMessage(_FleetMessage):
    """`partition_key` is the task type."""

    task_id: str
    root_id: str
    labels: dict[str, str]
    historic: bool


class TaskEnded(_TaskMessage, tag="Ending"):
    outcome: str
    step_count: int
    model: str
    peak_repeats: int = 0
    wasted_effort: int = 0
    sub_task_count: int = 0
    halt_verdict: int = 0
    retried_dependency: str = ""
    """The dependency that failed in the last steps of a task that did not succeed."""
    item_count: int = 0
    """The sum over the steps of a task that succeeded."""
    has_retried_outage: bool = False

    @classmethod
    def from_task(cls, task: Task, time: float, is_historic: bool) -> Self:
        retried = task.memory and task.outcome not in SUCCESS_OUTCOMES and find_retried_dependency(task, "failure_rate")
        return cls(
            task.task_type,
            time,
            task.id,
            task.root_id,
            task.labels,
            is_historic,
            task.outcome,
            0 if task.is_single_call else task.step_count,  # a baseline is learnt only from agent runs
            task.model,
            task.peak_repeats,
            task.wasted_effort,
            task.sub_task_count,
            task.halt_verdict,
            retried[0] if retried else "",
            task.item_count if task.outcome == "success" else 0,
            task.peak_repeats > 0 and has_retried_unavailable_dependency(task),
        )


class ExtractionReported(_TaskMessage, tag="Extraction"):
    is_empty: bool
    step: StepSummary | None
    item_count: int = 0
    result_hash: int = 0
    """0 if the extraction is empty, or has neither a result nor a digest."""
    page_hash: int = 0
    result: str = ""
    """A masked excerpt, if the result has occurred before."""
    series_key: str = ""
    """Extractions are compared only with those of the same key. It is empty for a task's total."""

    @classmethod
    def from_task_total(cls, end: TaskEnded) -> Self:
        return cls(
            end.partition_key, end.time, end.task_id, end.root_id, end.labels, end.historic, False, None, end.item_count
        )


class DependencyTotals(_FleetMessage):
    arrival_time: float
    totals: dict[str, CallTotals]


class DependencyFailed(_FleetMessage):
    """`totals` includes this failure, so it orders the failure among the successes and identifies a duplicate."""

    arrival_time: float
    dependency: str
    totals: CallTotals
    run_id: str
    """The task's id, a newline and its first arrival time: a scheduled job may use one id for every run."""
    task_type: str
    error: str
    historic: bool
    error_signature: int = 0


class WindowBucket(Struct, array_like=True, gc=False):
    """One partition's running totals for one time bucket of a rule's group. `count` only grows."""

    count: int = 0
    total: int = 0
    task_ids: list[str] = []
    histogram: dict[int, int] = {}


class WindowTotals(_FleetMessage):
    """`time` is that of the latest sample, and so identifies the bucket."""

    key: str
    bucket: WindowBucket
    arrival_time: float
    historic: bool


class GroupLimitReached(_FleetMessage):
    measure_key: str
    historic: bool


class TaskTypeStarted(_FleetMessage):
    """A task of this type started in the minute of `time`."""

    task_type: str


class WatermarkAdvanced(_FleetMessage):
    """The partition has sent the messages for all input that arrived before `time`."""

    last_event_time: float
    last_arrival_time: float
    historic: bool


class SpendTotals(_FleetMessage, tag="Spend"):
    """Running totals by spend key. They are not deltas, so redelivery is idempotent. `ledger.py` has the layout."""

    totals: dict[str, tuple[int, int, int, int, int] | int]
    has_more: bool = False
    """Whether the next message completes this one. Spend that moves between two keys may be split across them."""


class UnpricedModelUsed(_FleetMessage, tag="Unpriced"):
    model: str
    day: str
    task_id: str
    historic: bool


class TelemetryGapFound(_FleetMessage, tag="TelemetryGap"):
    gap: str
    labels: dict[str, str]
    summary: str
    affects_budget: bool
    task_id: str = ""
    historic: bool = False


class InputLost(_FleetMessage, tag="InputLost"):
    """Input that arrived from `since` on may be lost. `partition_key` is `SPEND_PARTITION_KEY`."""

    topic: str
    description: str
    """Completes the summary "Topic agent.steps …"."""
    since: float
    affects_spend: bool
    is_blocked: bool = False
    """Whether the input still exists but cannot be read. The report is then repeated until it can."""


class ModelCallReported(_FleetMessage, tag="Call"):
    """A model call that another task may also report. `time` is its end, and `partition_key` follows from `tokens`."""

    task_id: str
    root_id: str | None
    call_id: str
    tokens: tuple[int, int]
    """Input and output."""
    source: str
    duration_s: float = 0
    process: str | None = None
    """None for a client's step."""
    response_hash: int = 0
    is_root: bool = False
    # The fleet stage sets these.
    is_retracted: bool = False
    retracted_sources: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.call_id} {self.task_id}"


def get_call_partition_key(input_tokens: int) -> str:
    return f"calls/{input_tokens % 64}"


class LimitOverrideRequested(_FleetMessage, tag="RaiseLimit"):
    """An operator set a limit for the current period. An empty `scope` matches every scope of the budget."""

    budget: str
    scope: dict[str, str]
    limit_nano_usd: int | None
    author: str
    reason: str
    limit_tokens: int | None = None
    """None, in either unit, leaves that unit unchanged."""
    no_limit: bool = False


class _CommandMessage(_FleetMessage):
    """`partition_key` is the command id."""

    task_id: str


class CommandAcknowledged(_CommandMessage, tag="Ack"):
    agent: str


class CommandViolation(_CommandMessage, tag="Offence"):
    command: Command
    root_id: str
    labels: dict[str, str]
    recent_steps: list[StepSummary]


class CommandViolationEnded(_CommandMessage, tag="OffenceOver"):
    pass


FleetMessage = (
    TaskEnded
    | ExtractionReported
    | DependencyTotals
    | DependencyFailed
    | WindowTotals
    | GroupLimitReached
    | TaskTypeStarted
    | WatermarkAdvanced
    | SpendTotals
    | UnpricedModelUsed
    | TelemetryGapFound
    | ModelCallReported
    | InputLost
    | LimitOverrideRequested
    | CommandAcknowledged
    | CommandViolation
    | CommandViolationEnded
)
