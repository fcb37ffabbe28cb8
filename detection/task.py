"""The stored state of one task. It is serialized as an array: add fields only at the end, with defaults."""

from typing import Any

from msgspec import Struct

from haltwire.common.pricing import TokenCounts
from haltwire.schemas.records import Alert, Command
from haltwire.schemas.structs import specialize_stores
from haltwire.schemas.usage import UsageDetail

type StepSummary = tuple[int, float, str, str | None]
"""A step's number, event time, masked action and masked target."""

type StoredLimit = tuple[int | None, int | None]
"""Nano-dollars and tokens. None is no limit."""

MAX_RECENT_STEPS = 12
"""The capacity of `Task.recent_steps`, in steps: enough for evidence to show one period of a long cycle."""


class ReportedTotals(Struct, array_like=True, gc=False):
    """The total usage that an `end` event reported. `charged_*` is the part of it that no step has reported."""

    cost_nano_usd: int | None
    tokens: TokenCounts
    charged_nano_usd: int = 0
    charged_tokens: TokenCounts = (0, 0, 0, 0)
    service_tier: str | None = None
    usage_details: dict[UsageDetail, float] | None = None
    model: str | None = None
    """The model under which the remainder is charged."""


class Wait(Struct, array_like=True, gc=False):
    started_at: float
    timeout_s: float
    reason: str

    @property
    def deadline(self) -> float:
        return self.started_at + self.timeout_s


class Nudge(Struct, array_like=True, gc=False):
    """A nudge that was sent for one alert, and how the task has continued since."""

    command: Command
    delivered_by: float
    """The event time by which the task is assumed to have received it."""
    last_progress: int
    """`Task.progress` at the latest repeat, so that one event counts once."""
    repeat_count: int = 0
    """The number of steps that repeated the alert's cause, since the nudge or its acknowledgement."""
    is_acknowledged: bool = False
    repeats_after_issue: int = 0
    """The number of those steps that arrived after the nudge was issued, and so were not in a backlog."""


class Charge(Struct, array_like=True, gc=False):
    """What a task has added to one spend key."""

    key: str
    nano_usd: int
    tokens: int = 0
    hour: int = 0
    """The start of the hour in which it was spent, or 0 for an hour before the task's latest."""


class TaskBudgetState(Struct, array_like=True, gc=False):
    """A task tree's breach of one task budget."""

    terms: str = ""
    """The limit that is exceeded, and whether it is enforced. Empty once the breach has ended."""
    command_id: str = ""
    revision: int = 0
    """The number of earlier breaches, which is part of the ids of the alert and the halt."""
    raised_limit: StoredLimit | None = None
    """Set by an operator's resume."""
    raised_by: str = ""


class DrainSpend(Struct, array_like=True, gc=False):
    """What a task tree has spent since one drain."""

    nano_usd: int = 0
    tokens: int = 0
    revision: int = 0
    raised_limit: StoredLimit | None = None
    raised_by: str = ""


class SpanCalls(Struct, array_like=True, gc=False):
    """The recent model calls that a task's spans reported. `spend/call_log.py` defines the layout."""

    unmatched: bytes = b""
    matched: bytes = b""
    """Those that the task also reported itself."""


@specialize_stores
class Task(Struct, array_like=True, gc=False):
    id: str
    root_id: str
    last_arrival_time: float
    """The arrival time of the latest event. Timers use it, so that they do not depend on an agent's clock."""
    active_at: float = 0
    """The event time of the latest activity before the end. 0 if only verdicts or sub-task events have arrived."""
    ended_at: float = 0
    outcome: str = ""
    verdict: tuple[bool, str, float] | None = None
    """The `ok`, `source` and event time of the latest verdict."""

    task_type: str = ""
    labels: dict[str, str] = {}
    """Includes `task_type`, `agent` and `site`. Records share this dict, so replace it and never mutate it."""
    url_origin: str = ""
    """The origin of the latest URL. A URL with this prefix has the same site and is not parsed."""
    model: str = ""

    event_id_hashes: bytes = b""
    step_count: int = 0
    recent_steps: list[Any] = []
    """The time, action and target of each recent step, flattened: a tuple per step would double the size."""
    step_hashes: bytes = b""
    """The loop detector's action history. `detectors/step_classifier.py` defines the layout."""
    memory: dict[str, Any] = {}
    """Detector state as plain data, by detector name."""
    alerts: dict[str, Alert | None] = {}
    """Every alert that has fired for the task. The value is `None` unless the alert can still be resolved."""
    extraction_event_type: str | None = None
    """The type of the first event that reported an extraction: `step` or `end`."""
    is_stalled: bool = False
    violated_command_ids: tuple[str, ...] = ()
    """The commands for which a `CommandViolation` has been sent."""

    spend_nano_usd: int = 0
    tokenless_spend_nano_usd: int = 0
    tree_spend_nano_usd: int = 0
    """On a root task, the spend of the whole task tree."""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reported_totals: ReportedTotals | None = None
    spend_day: str = ""
    spend_key: str = ""
    """The `SpendAggregator` key to which the task's spend on `spend_day` is added."""
    spend_on_key: int = 0
    previous_charges: tuple[Charge, ...] = ()
    """The spend on earlier keys, so that it can be reassigned when a label arrives late."""
    sub_tasks_active_at: float = 0
    first_arrival_time: float = 0
    provider: str | None = None
    """The provider of `model`."""
    usage_details: dict[UsageDetail, float] | None = None
    """The sum over the task's steps."""
    tree_fallback_nano_usd: int = 0
    """The part of `tree_spend_nano_usd` that was charged at the fallback price."""

    started_at: float = 0
    """The event time of the run's latest start event."""
    run_number: int = 0
    """The number of earlier runs of this id since it was last evicted."""
    previous_run: Task | None = None
    """Receives the events of the previous run that arrive late."""
    is_superseded: bool = False
    """Whether this is the `previous_run` of another task."""
    halts: dict[str, Command] | None = None
    """The halts issued for this run, by cause."""
    nudges: dict[str, Nudge] | None = None
    """By the key of the alert in `alerts`."""
    waits: dict[str, Wait] | None = None
    """The open waits by task id: the task's own and, on a root task, those of its sub-tasks."""

    tokens_on_key: int = 0
    spend_hour: int = 0
    spend_model: str = ""
    """The hour and the model of `spend_on_key`."""
    tree_tokens: int = 0
    budget_states: dict[str, TaskBudgetState] | None = None
    """On a root task, by budget name."""
    drain_spends: dict[str, DrainSpend] | None = None
    """On a root task, by the id of the drain."""
    root_labels: dict[str, str] | None = None
    """On a sub-task, the labels of its root when it last inherited them."""
    inherited_labels: tuple[str, ...] = ()
    """The names in `labels` that the task has not given itself."""
    sub_task_ids: list[str] | None = None
    """On a root task, the latest sub-tasks, which inherit a label that it gives later."""
    repeat_streak: int = 0
    """The repeats and errors since the last step that made progress."""
    peak_repeats: int = 0
    """The largest `LoopSignal.repeats` so far."""
    wasted_effort: int = 0
    """1 for each step that made no progress, and 1 more if it repeated an earlier step."""
    sub_task_count: int = 0
    """On a root task, the number of sub-tasks that have started."""
    halt_verdict: int = 0
    """The first `loop_policy.Verdict` that halted the task on a learnt limit or deferred that halt, or 0."""

    own_calls: bytes = b""
    """The recent model calls that the task reported itself, and that no span has reported."""
    span_calls: SpanCalls | None = None
    unmetered_step_count: int = 0
    """The number of steps that named a model and had no usage."""
    is_single_call: bool = False
    """Whether the task is a trace of one model call outside any agent run. It is set at the end."""
    span_step_count: int = 0
    """The number of steps that spans have reported for a task that also sends events."""
    earlier_runs_nano_usd: int = 0
    """The cost of the `run_number` earlier runs."""
    item_count: int = 0
    """The sum of the steps' `items`."""

    def is_in_scope_by_inheritance(self, command: Command) -> bool:
        """Whether the scope of `command`, which matches the task, has a label that the task's process does not know."""
        return any(name in command.scope for name in self.inherited_labels)

    def get_run(self, time: float) -> Task:
        """Return the run to which an event with this event time belongs."""
        previous = self.previous_run
        return previous if previous and time <= previous.ended_at and time < self.started_at else self

    def get_recent_steps(self, limit: int = 5) -> list[StepSummary]:
        """Return the last `limit` steps, oldest first."""
        items = self.recent_steps[-3 * limit :]
        numbers = range(self.step_count - len(items) // 3 + 1, self.step_count + 1)
        return list(zip(numbers, items[::3], items[1::3], items[2::3], strict=True))

    @property
    def last_step(self) -> StepSummary:
        items = self.recent_steps
        return self.step_count, items[-3], items[-2], items[-1]

    @property
    def progress(self) -> int:
        """A number that grows with each step, sub-task and charge. A root that only delegates has no steps."""
        return self.step_count + self.sub_task_count + self.tree_spend_nano_usd

    @property
    def last_activity_time(self) -> float:
        return max(self.active_at, self.sub_tasks_active_at)

    @property
    def cost_nano_usd(self) -> int:
        """The task's spend, including the remainder charged for its `end` and, for a root task, its sub-tasks."""
        remainder = self.reported_totals.charged_nano_usd if self.reported_totals else 0
        return self.tree_spend_nano_usd or self.spend_nano_usd + remainder
