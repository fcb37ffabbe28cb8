"""Joins the traces that have one conversation id, and divides them into runs.

Only some spans of a trace may have the id, so all of them go to the trace's partition, which forwards them to the
conversation's. Spans that arrive before the id count under the trace id, and are then refunded and forwarded too.

A run is a sequence of turns that no person interrupts. It has one task budget, action history and outcome.
"""

from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

from haltwire.ingest.traces.span_node import NO_USAGE, SpanNode
from haltwire.ingest.traces.task_events import build_label_event, move_to_group
from haltwire.ingest.traces.trace import Trace
from haltwire.schemas.events import Event
from haltwire.schemas.spans import Span, SpanGroup

_MIN_TYPING_TIME_S = 1
"""A new prompt that follows the previous turn sooner than this is from a program."""
_MAX_PROMPTS = 16
_MOVED_ARGUMENTS = "(moved)"


def record_conversation(trace: Trace, span: Span) -> bool:
    """Record the first conversation id and prompt of a single trace, and return whether its spans can move now."""
    trace.conversation_id = trace.conversation_id or span.conversation_id
    trace.prompt_hash = trace.prompt_hash or span.prompt_hash or 0
    if not trace.is_task:  # a web request may have a session id and no agent
        return span.role != "other"
    return not (trace.has_ended or trace.is_joined or trace.has_annotations)


def create_link(trace: Trace, arrival_time: float) -> Trace:
    """Return the row that replaces `trace` once its spans have moved."""
    return Trace(
        arrival_time, trace.start_time, root_id=trace.root_id, conversation_id=trace.conversation_id, is_forwarded=True
    )


def address_span(trace: Trace, event: Event, span: Span) -> Event:
    """Return a copy of `event` for the conversation of `trace`."""
    span = replace(span, conversation_id=None)
    event = replace(event, root_id=trace.root_id or event.root_id, span=span)
    move_to_group(event, span, trace.conversation_id or "", "turns")
    return event


def build_first_spans(trace: Trace, nodes: Iterable[SpanNode], event: Event) -> list[Event]:
    """Return the spans of `nodes`, with hashes in place of their content, and `event`, for the conversation."""
    spans = sorted((node for node in nodes if node.role != "gap"), key=attrgetter("end_time", "id"))
    events = [*(_rebuild_span(event.task_id, trace, node) for node in spans), event]
    events = [address_span(trace, item, item.span) for item in events if item.span]
    if first_span := (first := events[0]).span:
        first_span.starts_turn, first_span.prompt_hash = True, trace.prompt_hash or None
        if spans:
            labels = build_label_event("usage", first.task_id, trace, 0)
            first.task_type, first.agent, first.labels = labels.task_type, labels.agent, labels.labels
            first_span.type_rank = trace.attributes.get("task_type", (None,))[0]
    return events


def select_group(trace: Trace, span: Span) -> SpanGroup | None:
    """Update and return `trace.group`. Turns divide a gateway's conversation, but not a coding agent's session."""
    if trace.group != "task" and span.has_two_signals:
        trace.group, trace.is_session = "conversation", True
    elif trace.group == "conversation" and span.starts_turn and not trace.is_session:
        trace.group = "turns"
    return trace.group


def is_next_run(trace: Trace, span: Span, start_time: float, turn_gap_s: float, idle_timeout_s: float) -> bool:
    """Whether the turn that `span` starts is apart from the run in `trace`. Turns in a backlog arrive in any order."""
    has_new_prompt = span.prompt_hash not in trace.turn_prompts.values() if span.prompt_hash else trace.has_new_prompt
    gap_s = start_time - trace.end_time if trace.is_after_work(start_time) else abs(start_time - trace.turn_start_time)
    if has_new_prompt:
        return gap_s > min(turn_gap_s, _MIN_TYPING_TIME_S)
    has_only_root_calls = trace.root_end and not trace.has_run_span  # tools without spans may run between them
    return gap_s > (idle_timeout_s if has_only_root_calls else min(turn_gap_s, idle_timeout_s))


def create_next_run(trace: Trace, start_time: float, arrival_time: float) -> Trace:
    next_run = Trace(arrival_time, start_time, group="turns", root_id=trace.root_id)
    next_run.turn_prompts, next_run.has_new_prompt = trace.turn_prompts, trace.has_new_prompt
    next_run.follows_own_end = True
    return next_run


def add_turn(trace: Trace, start_time: float) -> None:
    trace.turn_count, trace.turn_start_time = trace.turn_count + 1, start_time
    if trace.has_ended:  # its end was premature, and its next `start` event reopens it
        trace.has_ended, trace.is_task, trace.follows_own_end = False, False, True
    if trace.is_after_work(start_time):
        trace.root_end = trace.agent_end = trace.explicit_end = None


def record_prompt(trace: Trace, trace_hash: int, prompt_hash: int) -> bool:
    """Return whether this is the first prompt seen in its turn, is new, and follows another turn of the run."""
    if trace_hash in trace.turn_prompts:
        return False
    trace.has_new_prompt = prompt_hash not in trace.turn_prompts.values()
    trace.turn_prompts = dict([*trace.turn_prompts.items(), (trace_hash, prompt_hash)][-_MAX_PROMPTS:])
    return trace.has_new_prompt and trace.turn_count > 1


def _rebuild_span(trace_id: str, trace: Trace, node: SpanNode) -> Event:
    role = "other" if node.role == "gap" else node.role
    span = Span(role=role, parent_id=node.parent_id, source=node.source, accounting=node.accounting, is_moved=True)
    span.remote_parent = node.is_local_root or None
    event = Event(type="start", task_id=trace_id, root_id=trace.root_id, id=node.id, time=node.end_time, span=span)
    event.duration_s, event.model = node.end_time - node.start_time, node.model
    event.error = node.error or node.has_failed or None
    for span_end in (trace.agent_end, trace.root_end):
        if span_end and span_end.time == node.end_time and (node.has_failed or span_end.outcome == "success"):
            event.outcome, span.status = span_end.outcome, "ok" if span_end.is_final else None
    if node.end_time == trace.paused_at:
        span.status = "paused"
    if role in ("model", "tool"):
        event.type, event.action = "step", node.action or "chat"
    if node.step_hashes:
        event.args, event.sealed = _MOVED_ARGUMENTS, node.step_hashes.hex()
    elif role == "tool":
        event.digest, span.missing_content = node.id, "arguments"
    if node.is_duplicate:
        event.cost_usd = 0
    elif node.usage != NO_USAGE:
        event.input_tokens, event.output_tokens, event.cache_read_tokens, event.cache_write_tokens, _ = node.usage
        event.output_tokens = None if node.has_unknown_output else event.output_tokens
        event.provider, event.service_tier = node.provider, node.service_tier
        event.cost_usd, event.usage_details = node.cost_usd, node.usage_details
    return event
