"""The stored state of one task's spans. It is serialized as an array: add fields only at the end, with defaults."""

import msgspec

from haltwire.schemas.events import Event, TaskOutcome
from haltwire.schemas.spans import Span, SpanGroup
from haltwire.schemas.structs import specialize_stores

LABEL_PREFIX = "label:"
_CLOCK_SKEW_S = 1


class SpanEnd(msgspec.Struct, array_like=True, gc=False):
    time: float
    outcome: TaskOutcome
    items: int | None = None
    empty_ok: bool | None = None
    is_final: bool = False
    """Whether its status is the run's, whatever failed inside it. A request can succeed if its agent fails."""


@specialize_stores
class Trace(msgspec.Struct, array_like=True, gc=False):
    """One trace or, if `group` is set, all the traces and log records that have one task id."""

    last_arrival_time: float
    """The arrival time of the latest span."""
    start_time: float
    work_end_time: float = 0
    is_task: bool = False
    has_ended: bool = False
    timeout_count: int = 0
    """How many timeouts of `TraceAssembler._compute_deadline` have expired since `last_arrival_time`."""
    release_deadline: float | None = None
    """When to charge the deferred spans."""
    attributes: dict[str, tuple[int, float, str]] = {}
    """(rank, span start time, value) for the task type, the agent and each label. The lowest rank and time win."""
    model: str | None = None
    root_end: SpanEnd | None = None
    agent_end: SpanEnd | None = None
    """The end of the agent or chain span that ended last."""
    explicit_end: SpanEnd | None = None
    group: SpanGroup | None = None
    root_id: str | None = None
    paused_at: float = 0
    """The end time of the latest span that paused the run for a person."""
    failing_chains: tuple[str, ...] = ()
    """The names of the chain spans whose latest run was reported as a failed step."""
    is_joined: bool = False
    """Whether the task was running before its first span, because a hook, `exec` or a client started it."""
    calls_without_arguments: int | None = 0
    """None once a tool call has had arguments."""
    conversation_id: str | None = None
    """On a single trace, the first conversation id that arrived."""
    is_forwarded: bool = False
    """Whether the spans go to the task of `conversation_id`. The trace then has no task and no nodes."""
    has_annotations: bool = False
    """Whether a span has stated a goal, an item count or an outcome."""
    turn_count: int = 0
    """With the group `turns`, the number of turns in the current run."""
    turn_start_time: float = 0
    """That of the turn that began to arrive last."""
    prompt_hash: int = 0
    """On a single trace, the first that arrived."""
    turn_prompts: dict[int, int] = {}
    """The prompt hashes of the latest turns, by `SpanNode.trace_hash`."""
    has_new_prompt: bool = False
    """Whether the latest of `turn_prompts` differs from all the others."""
    is_session: bool = False
    """Whether a coding agent reports the conversation."""
    has_run_span: bool = False
    """Whether an agent, chain or root span has arrived that is not itself a call."""
    follows_own_end: bool = False
    """Whether the task's latest end came from spans, and not from the program that made them."""
    event_arrival_time: float = 0
    """The arrival time of the latest span that became an event. The task's stall timeout is measured from it."""

    @property
    def end_time(self) -> float:
        return max(self.work_end_time, self.root_end.time if self.root_end else 0)

    @property
    def is_open_ended(self) -> bool:
        """Whether no span marks the end of the task."""
        return self.group is not None and (self.group != "turns" or self.is_joined)

    def is_after_work(self, time: float) -> bool:
        return self.work_end_time <= time + _CLOCK_SKEW_S

    @property
    def is_covered_by_root(self) -> bool:
        """Whether the root span lasts until the work ends. A request that only enqueues a job ends earlier."""
        return self.root_end is not None and self.is_after_work(self.root_end.time)

    @property
    def waits_when_idle(self) -> bool:
        """Whether silence is normal. The program that started a task knows better than its spans."""
        is_paused = self.is_after_work(self.paused_at)
        return is_paused or self.group == "conversation" or (self.group == "task" and not self.is_joined)

    @property
    def outcome(self) -> TaskOutcome:
        root, agent = self.root_end, self.agent_end
        if self.explicit_end:
            return self.explicit_end.outcome
        if root and root.is_final:
            return root.outcome
        # Work after an inner failure shows that it was handled.
        if agent and agent.outcome != "success" and agent.time >= self.work_end_time:
            return agent.outcome
        return root.outcome if root else "success"

    def record_span(self, event: Event, span: Span, end_time: float) -> None:
        role = span.role
        if role != "other":
            self.is_task, self.work_end_time = True, max(self.work_end_time, end_time)
        if span.status == "paused":
            self.paused_at = max(self.paused_at, end_time)
        if event.goal or event.items is not None or span.stated_outcome:
            self.has_annotations = True
        is_root = span.parent_id is None and (role not in ("tool", "other") or span.group in (None, "turns"))
        is_run = role in ("agent", "chain")
        if not (is_root or is_run or span.stated_outcome):
            return
        span_end = SpanEnd(end_time, event.outcome or "success", is_final=role != "other" or span.status == "ok")
        if role not in ("model", "tool"):  # their `items` belong to the step event
            span_end.items, span_end.empty_ok, self.has_run_span = event.items, event.empty_ok, True
        if is_root:
            self.root_end = _select_later(self.root_end, span_end)
        elif is_run:
            self.agent_end = _select_later(self.agent_end, span_end)
        if span.stated_outcome:
            self.explicit_end = _select_later(self.explicit_end, span_end)


def _select_later(current: SpanEnd | None, new: SpanEnd) -> SpanEnd:
    return current if current and current.time > new.time else new
