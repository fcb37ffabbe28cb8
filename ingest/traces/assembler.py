"""Assembles the spans of each trace or conversation into the events of one task. Does no I/O."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from haltwire.common.digests import hash_step
from haltwire.ingest.traces import task_events, turns
from haltwire.ingest.traces.node_builder import NodeBuilder, shorten_span_id
from haltwire.ingest.traces.span_node import NO_USAGE, Charge, SpanNode
from haltwire.ingest.traces.span_tree import SpanTree
from haltwire.ingest.traces.trace import Trace
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.schemas.spans import Span
from haltwire.state.table import Table
from haltwire.state.timers import TimerQueue

MAX_SPANS = 100_000
MAX_SPANS_PER_TRACE = 10_000
GROUP_IDLE_TIMEOUT_S = 20 * 3600
"""When a conversation ends. It is shorter than the retention of an idle task."""
_OPEN_TRACE_TTL_S = 86_400
_ENDED_TRACE_TTL_S = 3600
_NON_TASK_TRACE_TTL_S = 900  # for a trace that has no agent span yet
_MAX_UNCHECKED_CALLS = 20  # model calls without usage after which a running task is checked for a gap
_MAX_FAILING_CHAINS = 16
_NO_MODEL = "(none)"


class UnmeteredCall(NamedTuple):
    task_id: str
    time: float
    source: str


class ModelCall(Struct, gc=False):
    task_id: str
    root_id: str | None
    node: SpanNode
    process: str


class TraceAssembler:
    """`event_time` is the end time of a span. Timeouts are measured from its `arrival_time`.

    Only the first event of a run is a `start`. `is_movable` takes a trace's id and row, and returns whether its
    task allows the spans to move to a conversation.
    """

    def __init__(self, config: Config, is_movable: Callable[[str, Trace], bool] = lambda *_: True) -> None:
        self.traces = Table(Trace)
        """By task id."""
        self.unmetered_calls: list[UnmeteredCall] = []
        """Model calls whose usage no span reports. The caller drains it."""
        self.model_calls: list[ModelCall] = []
        """Model calls that another task may also report. The caller drains it."""
        self.forwarded_spans: list[Event] = []
        """Spans that have moved from their trace to its conversation. The caller drains it."""
        self._is_movable, self._turn_gap_s = is_movable, config.otlp.turn_gap
        self._nodes = Table(SpanNode)
        self.tables: dict[str, Table[Any]] = {"traces": self.traces, "spans": self._nodes}
        self._builder = NodeBuilder(config)
        self._stall_timeouts_s = config.map_detector_settings(lambda settings: settings.stall.after)
        timeouts_s = [config.detectors.stall.after, *(self._stall_timeouts_s[name] for name in config.task_types)]
        self._grace_s = min(config.otlp.grace, min(timeouts_s) / 2)
        self.rebuild_indexes()

    def rebuild_indexes(self) -> None:
        """Rebuild the span trees and the timers from the tables."""
        self._trees = {task_id: SpanTree() for task_id in self.traces.rows}
        for key, node in sorted(self._nodes.rows.items(), key=lambda row: row[1].end_time):
            self._trees[key.partition(" ")[2]].index_node(node)
        deadlines = {task_id: self._compute_deadline(trace) for task_id, trace in self.traces.rows.items()}
        self._timers = TimerQueue(deadlines)
        self.next_deadline = self._timers.next_deadline

    def add_span(self, event: Event, event_time: float, arrival_time: float) -> list[Event]:
        span, task_id = event.span, event.task_id
        if span is None or not event.id:
            return []
        trace = self.traces.rows.get(task_id)
        if trace and trace.is_forwarded:
            if arrival_time > trace.last_arrival_time + self._grace_s:  # the TTL needs no more precision
                trace.last_arrival_time = arrival_time
                self.traces.touch(task_id)
            self.forwarded_spans.append(turns.address_span(trace, event, span))
            return []
        if span.is_retraction:
            return self._retract_span(task_id, event.id)
        span_id, start_time = shorten_span_id(event.id), event_time - (event.duration_s or 0)
        if trace is None:
            trace = self.traces.put(task_id, Trace(arrival_time, start_time, group=span.group))
            self._trees[task_id] = SpanTree()
        tree = self._trees[task_id]
        if tree.has_span(span_id):
            return []
        has_conversation = (span.conversation_id or trace.conversation_id) and not trace.group
        if has_conversation and turns.record_conversation(trace, span) and self._is_movable(task_id, trace):
            return self._move_trace(trace, event, arrival_time)
        events: list[Event] = []
        if span.group and turns.select_group(trace, span) == "turns" and span.starts_turn:
            trace, events = self._begin_turn(task_id, trace, span, start_time, arrival_time)
        # In a backlog, the pause between two turns passes in event time without firing a timer.
        if trace.is_task and event_time - trace.work_end_time > self._grace_s and self._has_waited(trace, event_time):
            events.append(task_events.build_wait_event(task_id, trace))
        trace.last_arrival_time = max(trace.last_arrival_time, arrival_time)
        trace.start_time = min(trace.start_time, start_time)
        trace.timeout_count, trace.root_id, was_task = 0, event.root_id or trace.root_id, trace.is_task
        has_new_labels = self._builder.merge_attributes(trace, event, span, start_time)
        if span.status == "inherited" and not event.outcome and tree.ends_with_failed_call(span_id):
            event = replace(event, outcome="failed")
        trace.record_span(event, span, event_time)
        if trace.is_task and (has_new_labels or not was_task):
            events.append(task_events.build_label_event("usage" if was_task else "start", task_id, trace, event_time))
        node = SpanNode(span_id, span.role, start_time, event_time, arrival_time)
        self._builder.populate_node(trace, event, span, node)
        if (
            span.prompt_hash
            and trace.group == "turns"
            and turns.record_prompt(trace, node.trace_hash, span.prompt_hash)
        ):
            events.append(task_events.build_prompt_step(task_id, node))
        events += self._add_node(trace, tree, event, span, node)
        if events:
            trace.event_arrival_time = arrival_time
        if trace.release_deadline is None and (tree.deferred_nodes or tree.held_nodes):
            trace.release_deadline = trace.last_arrival_time + self._grace_s
        self.traces.touch(task_id)
        if self._timers.deadlines.get(task_id, math.inf) > arrival_time + self._grace_s:  # no deadline is earlier
            self._schedule_timer(task_id, trace)
        if len(tree.unmetered_nodes) > _MAX_UNCHECKED_CALLS:
            self._check_usage_coverage(task_id, skip_count=_MAX_UNCHECKED_CALLS // 2)
        if len(tree.nodes) > MAX_SPANS_PER_TRACE:
            self._trim_trace(task_id, tree)
        if len(self._nodes.rows) > MAX_SPANS or len(self._trees) > MAX_SPANS:
            self._evict_traces()
        return _set_root_id(events, trace)

    def advance_time(self, now: float) -> list[Event]:
        events: list[Event] = []
        while timer := self._timers.pop_due(now):
            deadline, task_id = timer
            trace = self.traces.rows[task_id]
            if trace.release_deadline is not None and trace.release_deadline <= deadline:
                events += _set_root_id(self._release_deferred(task_id, trace, deadline), trace)
            elif self._compute_deadline(trace) <= deadline:
                if trace.is_task:
                    events += _set_root_id(self._handle_timeout(task_id, trace), trace)
                if trace.timeout_count > 2 or not trace.is_task:
                    self._evict_trace(task_id)
                    continue
            self._schedule_timer(task_id, trace)
        self.next_deadline = self._timers.next_deadline
        return events

    def remove_trace(self, task_id: str) -> list[tuple[str, str, Any]]:
        """Delete a trace, and return the table name, key and value of each of its rows."""
        rows = [("spans", f"{span_id} {task_id}", node) for span_id, node in sorted(self._trees[task_id].nodes.items())]
        trace = self.traces.rows[task_id]
        self._evict_trace(task_id)
        return [("traces", task_id, trace), *rows]

    def _compute_deadline(self, trace: Trace) -> float:
        """Return the next deadline of `trace`.

        An idle task has three timeouts: for late spans, for its root span (just before it would stall), and its TTL.
        """
        if trace.release_deadline is not None:
            return trace.release_deadline
        if not trace.is_task:
            return trace.last_arrival_time + (_ENDED_TRACE_TTL_S if trace.is_forwarded else _NON_TASK_TRACE_TTL_S)
        if trace.timeout_count == 0:
            return trace.last_arrival_time + self._grace_s
        if trace.timeout_count == 1:
            return (trace.event_arrival_time or trace.last_arrival_time) + self._get_idle_timeout_s(trace)
        if trace.is_open_ended:
            return trace.last_arrival_time + GROUP_IDLE_TIMEOUT_S
        return trace.last_arrival_time + (_ENDED_TRACE_TTL_S if trace.has_ended else _OPEN_TRACE_TTL_S)

    def _get_idle_timeout_s(self, trace: Trace) -> float:
        return 0.8 * self._stall_timeouts_s[trace.attributes.get("task_type", (0, 0, ""))[2]]

    def _has_waited(self, trace: Trace, event_time: float) -> bool:
        return trace.waits_when_idle and event_time - trace.work_end_time > self._get_idle_timeout_s(trace)

    def _schedule_timer(self, task_id: str, trace: Trace) -> None:
        """An earlier timer is retained. `advance_time` recomputes the deadline when it fires."""
        self.traces.touch(task_id)
        self._timers.schedule_timer(task_id, self._compute_deadline(trace))
        self.next_deadline = self._timers.next_deadline

    def _move_trace(self, trace: Trace, event: Event, arrival_time: float) -> list[Event]:
        """Forward the trace's spans so far and `event`, and return the events that retract its task."""
        task_id, tree = event.task_id, self._trees[event.task_id]
        self.forwarded_spans += turns.build_first_spans(trace, tree.nodes.values(), event)
        refunds = [charge for node in tree.nodes.values() for charge in tree.mark_duplicate(node)]
        events = self._emit_events(task_id, trace, refunds, [])
        if trace.is_task:
            events.append(task_events.build_retraction_event(task_id, trace))
        self._evict_nodes(task_id)
        self._trees[task_id] = SpanTree()
        self._schedule_timer(task_id, self.traces.put(task_id, turns.create_link(trace, arrival_time)))
        if len(self._trees) > MAX_SPANS:
            self._evict_traces()
        return _set_root_id(events, trace)

    def _begin_turn(
        self, task_id: str, trace: Trace, span: Span, start_time: float, arrival_time: float
    ) -> tuple[Trace, list[Event]]:
        """Return the run to which the turn belongs, and the events that end the previous run."""
        events, idle_timeout_s = [], self._get_idle_timeout_s(trace)
        is_own_run = trace.is_task and not trace.is_joined
        if is_own_run and turns.is_next_run(trace, span, start_time, self._turn_gap_s, idle_timeout_s):
            events = self._release_deferred(task_id, trace, math.inf)
            if not trace.has_ended:
                events.append(end := self._end_task(task_id, trace))
                if start_time - trace.end_time > idle_timeout_s and not (trace.root_end or trace.agent_end):
                    end.outcome = "aborted"
            trace = self.traces.put(task_id, turns.create_next_run(trace, start_time, arrival_time))
        turns.add_turn(trace, start_time)
        return trace, events

    def _add_node(self, trace: Trace, tree: SpanTree, event: Event, span: Span, node: SpanNode) -> list[Event]:
        step = None
        if span.role == "chain" and not event.goal and (event.error or trace.failing_chains):
            step = self._build_chain_step(trace, tree, event, span, node)
        elif span.role == "tool" and tree.failed_nodes and span.call_id:  # a child span reports the tool's failure
            node.has_failed |= any(other.parent_id == node.id and other.role == "other" for other in tree.failed_nodes)
        is_call, charges = tree.add_node(node)
        if span.process and node.billable_usage != NO_USAGE:
            self.model_calls.append(ModelCall(event.task_id, trace.root_id, node, span.process))
        if not is_call and node.held_step:
            node.held_step = None
            del tree.held_nodes[node.id]
        elif event.action and (is_call or event.goal) and not node.held_step:
            step = task_events.build_step_event(event, span, node)
            if span.role == "tool" and not span.missing_content:
                _mark_concurrency(trace, tree, step, span, node)
        steps = [step] if step else []
        if step and tree.held_nodes and span.role == "tool" and not span.is_log:  # steps must keep their order
            steps[:0] = self._release_held_steps(event.task_id, tree, math.inf)
        if span.is_turn and trace.is_task:
            steps.append(task_events.build_prompt_step(event.task_id, node))
        return self._emit_events(event.task_id, trace, charges, steps)

    def _retract_span(self, task_id: str, span_id: str) -> list[Event]:
        if not ((tree := self._trees.get(task_id)) and (node := tree.nodes.get(span_id))):
            return []
        trace = self.traces.rows[task_id]
        return _set_root_id(self._emit_events(task_id, trace, tree.mark_duplicate(node), []), trace)

    def _build_chain_step(self, trace: Trace, tree: SpanTree, event: Event, span: Span, node: SpanNode) -> Event | None:
        """Return a step for a failure that no nested span reports, and for the next success of the same chain."""
        name = self._builder.masked_names[event.action or ""]
        other_names = tuple(other for other in trace.failing_chains if other != name)
        if not (name and node.parent_id):
            return None
        if not event.error:
            if other_names == trace.failing_chains:
                return None
            trace.failing_chains, event.digest = other_names, node.id
        elif any(
            other.role != "other" and (node.contains_span(other) or other.contains_span(node))
            for other in tree.failed_nodes
        ):
            return None
        else:
            trace.failing_chains = (*other_names, name)[-_MAX_FAILING_CHAINS:]
        return task_events.build_step_event(event, span, node)

    def _emit_events(self, task_id: str, trace: Trace, charges: list[Charge], steps: list[Event]) -> list[Event]:
        """Return an event for each charge, and store the dirty nodes. `steps` are last and carry their own charges."""
        events = []
        for charge in charges:
            if charge.sign > 0:
                charge.node.charged_model = charge.node.model or trace.model or _NO_MODEL
            for step in steps:
                if step.id == charge.node.id:
                    task_events.apply_charge(step, charge)
                    break
            else:
                events.append(task_events.build_usage_event(task_id, charge))
        dirty_nodes = self._trees[task_id].dirty_nodes
        for span_id, node in dirty_nodes.items():
            self._nodes.put(f"{span_id} {task_id}", node)
        dirty_nodes.clear()
        return events + steps

    def _release_held_steps(self, task_id: str, tree: SpanTree, max_arrival_time: float) -> list[Event]:
        steps = []
        for node in list(tree.held_nodes.values()):
            if node.held_step and node.arrival_time <= max_arrival_time:
                steps.append(task_events.build_held_step(task_id, node, *node.held_step))
                node.held_step, tree.dirty_nodes[node.id] = None, tree.held_nodes.pop(node.id)
        return steps

    def _release_deferred(self, task_id: str, trace: Trace, now: float) -> list[Event]:
        """Charge the deferred spans. This has a separate deadline, since the trace of a runaway task is never idle."""
        tree, idle_deadline = self._trees[task_id], trace.last_arrival_time + self._grace_s
        trace.release_deadline = None if idle_deadline <= now else idle_deadline
        max_arrival_time = math.inf if idle_deadline <= now else now - self._grace_s
        steps = self._release_held_steps(task_id, tree, max_arrival_time)
        return self._emit_events(task_id, trace, tree.release_deferred(max_arrival_time), steps)

    def _handle_timeout(self, task_id: str, trace: Trace) -> list[Event]:
        trace.timeout_count += 1
        if trace.has_ended:
            return []
        tree, is_overdue = self._trees[task_id], trace.timeout_count == 2
        if trace.is_open_ended:
            is_finished = trace.timeout_count > 2 and not trace.is_joined
        elif is_overdue:
            is_finished = trace.root_end is not None or tree.is_complete(trace.start_time)
        else:  # a program that has sent two turns may send a third, whose first span arrives only when it ends
            is_finished = trace.is_covered_by_root and trace.turn_count < 2
        if is_finished:
            return [self._end_task(task_id, trace)]
        if is_overdue:
            self._check_usage_coverage(task_id)
        return [task_events.build_wait_event(task_id, trace)] if is_overdue and trace.waits_when_idle else []

    def _end_task(self, task_id: str, trace: Trace) -> Event:
        trace.has_ended, nodes = True, self._trees[task_id].nodes.values()
        self._check_usage_coverage(task_id)
        has_only_model_calls = {"agent", "chain", "tool"}.isdisjoint(map(attrgetter("role"), nodes))
        if (
            has_only_model_calls
            and not trace.group
            and all(node.is_duplicate for node in nodes if node.role == "model")
        ):
            trace.is_task = False
            return task_events.build_retraction_event(task_id, trace)
        return task_events.build_end_event(task_id, trace, has_only_model_calls=has_only_model_calls)

    def _check_usage_coverage(self, task_id: str, skip_count: int = 0) -> None:
        tree = self._trees[task_id]
        if tree.unmetered_nodes and (call := tree.find_unmetered_call(skip_count)):
            self.unmetered_calls.append(UnmeteredCall(task_id, call.end_time, call.source or ""))

    def _trim_trace(self, task_id: str, tree: SpanTree) -> None:
        for node in sorted(tree.nodes.values(), key=attrgetter("end_time"))[: len(tree.nodes) // 2]:
            if node.id not in tree.deferred_nodes and not node.held_step and (node.role != "gap" or node.trace_hash):
                tree.remove_node(node)
                self._nodes.pop(f"{node.id} {task_id}")
        if len(tree.nodes) > MAX_SPANS_PER_TRACE * 0.9:  # only gaps and aggregates remain: a malformed trace
            self._evict_trace(task_id)

    def _evict_traces(self) -> None:
        """Evict non-task traces first, then ended tasks, then the least recently active.

        The row of a conversation or of a forwarded trace is small and still needed, so only its nodes are evicted.
        """
        traces = self.traces.rows
        sort_keys = {
            key: (trace.is_task, not trace.has_ended, trace.last_arrival_time) for key, trace in traces.items()
        }
        for task_id in sorted(sort_keys, key=sort_keys.__getitem__):
            if (traces[task_id].group or traces[task_id].is_forwarded) and len(traces) <= MAX_SPANS * 0.8:
                self._evict_nodes(task_id)
                self._trees[task_id] = SpanTree()
            else:
                self._evict_trace(task_id)
            if max(len(self._nodes.rows), len(traces)) <= MAX_SPANS * 0.8:
                break

    def _evict_trace(self, task_id: str) -> None:
        self.traces.pop(task_id)
        self._timers.cancel_timer(task_id)
        self._evict_nodes(task_id)

    def _evict_nodes(self, task_id: str) -> None:
        for span_id in self._trees.pop(task_id).nodes:
            self._nodes.pop(f"{span_id} {task_id}")


def _mark_concurrency(trace: Trace, tree: SpanTree, step: Event, span: Span, node: SpanNode) -> None:
    call_hash, result_hash = hash_step(step)
    node.call_hash, node.step_hashes = int.from_bytes(call_hash) >> 1 or 1, call_hash + result_hash
    calls = tree.concurrent_calls
    if calls.classify_call(node) or (trace.has_new_prompt and calls.is_first_of_later_turn(node)):
        step.span = replace(span, is_concurrent=True)
    calls.add_node(node)


def _set_root_id(events: list[Event], trace: Trace) -> list[Event]:
    if trace.root_id:
        for event in events:
            event.root_id = trace.root_id
    return events
