"""Builds the task events that the assembler emits."""

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from haltwire.ingest.traces.span_node import Charge, SpanNode
from haltwire.ingest.traces.trace import LABEL_PREFIX, Trace
from haltwire.schemas.events import Event, EventType
from haltwire.schemas.spans import PROMPT_ACTION, Span, SpanGroup


def move_to_group(event: Event, span: Span, task_id: str, group: SpanGroup) -> None:
    """Assign `event` to a task that may have many traces. A span id is unique only within its trace."""
    span.group, span.trace_id, event.task_id = group, event.task_id, task_id
    event.id = xxh3_64_hexdigest(f"{span.trace_id}{event.id}".encode())
    span.parent_id = span.parent_id and xxh3_64_hexdigest(f"{span.trace_id}{span.parent_id}".encode())


def build_label_event(event_type: EventType, task_id: str, trace: Trace, time: float) -> Event:
    attributes = {name: value for name, (_, _, value) in trace.attributes.items()}
    task_type, agent = attributes.pop("task_type", None), attributes.pop("agent", None)
    labels = {name.removeprefix(LABEL_PREFIX): value for name, value in attributes.items()}
    return Event(type=event_type, task_id=task_id, time=time, task_type=task_type, agent=agent, labels=labels or None)


def build_step_event(event: Event, span: Span, node: SpanNode) -> Event:
    """Copy `event` as a step, without the task-level fields and the usage."""
    step = replace(event, type="step", id=span.call_id or node.id, time=node.end_time)
    step.outcome = step.task_type = step.agent = step.labels = step.usage_details = step.cost_usd = None
    step.input_tokens = step.output_tokens = step.cache_read_tokens = step.cache_write_tokens = None
    if node.role not in ("model", "tool"):
        step.items = None
    if node.has_failed and not step.error:
        step.error = True
    return step


def build_prompt_step(task_id: str, turn: SpanNode) -> Event:
    """Represent the prompt of a conversation turn. Its digest is unique, so that it is progress."""
    step_id = f"{turn.id}/prompt"  # a step with the span's own id would take the span's charge
    return Event(type="step", task_id=task_id, id=step_id, time=turn.start_time, action=PROMPT_ACTION, digest=step_id)


def build_held_step(task_id: str, node: SpanNode, action: str, call_id: str | None) -> Event:
    step = Event(type="step", task_id=task_id, id=call_id or node.id, time=node.end_time, action=action)
    step.duration_s, step.error = node.end_time - node.start_time, node.has_failed or None
    if node.role == "model":
        step.model, step.provider, step.span = node.model, node.provider, Span(role="model")
    else:
        step.digest = node.id
        step.span = Span(role="tool", source=node.source, missing_content="arguments" if node.has_failed else "all")
    return step


def apply_charge(event: Event, charge: Charge) -> Event:
    node, sign = charge.node, charge.sign
    input_tokens, output_tokens, cache_read, cache_write, _ = charge.usage
    event.time, event.model = node.end_time, node.charged_model
    event.provider, event.service_tier = node.provider, node.service_tier
    if node.role == "model" and not node.is_sum:
        event.action = event.action or "chat"  # an aggregate has no action: its size must not select a price tier
    event.input_tokens, event.output_tokens = (
        sign * input_tokens,
        None if node.has_unknown_output else sign * output_tokens,
    )
    event.cache_read_tokens, event.cache_write_tokens = sign * cache_read or None, sign * cache_write or None
    if charge.usage == node.usage:  # a partial aggregate is priced by its four token counts
        if node.cost_usd is not None:
            event.cost_usd = sign * node.cost_usd
        if node.usage_details:
            event.usage_details = {unit: sign * count for unit, count in node.usage_details.items()}
    return event


def build_usage_event(task_id: str, charge: Charge) -> Event:
    return apply_charge(Event(type="usage", task_id=task_id, span=Span(role="model")), charge)


def build_wait_event(task_id: str, trace: Trace) -> Event:
    reason = "its next turn" if trace.group else "a person"
    return Event(type="wait", task_id=task_id, time=trace.work_end_time, reason=reason)


def build_retraction_event(task_id: str, trace: Trace) -> Event:
    """End a task without an outcome, since other tasks report its spans."""
    span = Span(role="other", is_retraction=True)
    return Event(type="end", task_id=task_id, time=trace.end_time, outcome="aborted", span=span)


def build_end_event(task_id: str, trace: Trace, *, has_only_model_calls: bool) -> Event:
    """The event has a `span` only if `has_only_model_calls`."""
    span_ends = (trace.root_end, trace.agent_end, trace.explicit_end)
    end_with_items = next((span_end for span_end in span_ends if span_end and span_end.items is not None), None)
    return Event(
        type="end",
        task_id=task_id,
        time=trace.end_time,
        duration_s=max(0, trace.end_time - trace.start_time),
        outcome=trace.outcome,
        items=end_with_items.items if end_with_items else None,
        empty_ok=end_with_items.empty_ok if end_with_items else None,
        span=Span(role="model") if has_only_model_calls else None,
    )
