"""Trace assembly followed by task detection, for both the task stage and replay."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from haltwire.common.content_hashes import drop_event_content
from haltwire.detection.detector import DetectionContext
from haltwire.detection.task import Task
from haltwire.detection.task_processor import TaskProcessor
from haltwire.ingest.traces.assembler import TraceAssembler
from haltwire.ingest.traces.trace import Trace
from haltwire.schemas.events import Event, get_event_time
from haltwire.state.table import Table
from haltwire.streams.stages.derived_events import (
    SpanGapReporter,
    build_call_message,
    is_movable,
    join_task,
    match_own_step,
)

_MIN_RUN_INTERVAL_S = 0.001


class TaskPipeline:
    """Converts spans to task events, and applies task events to `processor`.

    `on_event` is called with each accepted task event and its event time, after `processor` has applied it. In the
    methods below, `now` limits how far in the future an event derived from spans may be dated.
    `is_local` returns whether this pipeline owns a root task id.
    """

    def __init__(
        self,
        context: DetectionContext,
        on_event: Callable[[Event, float], None] | None = None,
        is_local: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self.processor = TaskProcessor(context)
        self.assembler = TraceAssembler(
            context.config,
            lambda task_id, trace: is_movable(self.processor.tasks.rows.get(task_id), trace, context.config),
        )
        self.outgoing_spans: list[Event] = []
        """Spans for a conversation that another pipeline owns. The caller drains it after `process_event`."""
        self._is_local = is_local
        self.process_task_event: Callable[[Event, float, float], None] = (
            self.processor.process_event if on_event is None else self._process_and_notify
        )
        """Takes (event, event time, arrival time). A hot loop calls it directly for an event that is not a span."""
        self._drops_content = context.config.drop_content
        if self._drops_content:
            process = self.process_task_event
            self.process_task_event = lambda event, time, arrival: process(drop_event_content(event), time, arrival)
        self._on_event = on_event
        self._output = context.output
        self._gaps = SpanGapReporter(context)
        self._zone = context.config.zone

    @property
    def tables(self) -> Mapping[str, Table[Any]]:
        return {**self.processor.tables, **self.assembler.tables}

    def rebuild_indexes(self) -> None:
        """Rebuild derived state after `tables` have been restored."""
        self.processor.rebuild_state()
        self.assembler.rebuild_indexes()

    def process_event(self, event: Event, event_time: float, arrival_time: float, now: float) -> None:
        if event.span is None:
            self.process_task_event(event, event_time, arrival_time)
        else:
            # Turns from several partitions interleave. An earlier time would move the stall deadline back.
            if event.span.group and (trace := self.assembler.traces.rows.get(event.task_id)):
                arrival_time = max(arrival_time, trace.last_arrival_time)
            event = drop_event_content(event) if self._drops_content else event
            self._process_derived_events(self.assembler.add_span(event, event_time, arrival_time), arrival_time, now)
            if spans := self.assembler.forwarded_spans:
                self.assembler.forwarded_spans = []
                self._route_spans(spans, arrival_time, now)

    def expire_traces(self, until: float, arrival_time: float, now: float) -> None:
        """Fire the trace timers that are due by `until`, and process the resulting events at `arrival_time`."""
        self._process_derived_events(self.assembler.advance_time(until), arrival_time, now)

    def _route_spans(self, spans: list[Event], arrival_time: float, now: float) -> None:
        for event in spans:
            if self._is_local(event.root_id or event.task_id):
                self.process_event(event, get_event_time(event, self._zone, now, arrival_time), arrival_time, now)
            else:
                self.outgoing_spans.append(event)

    def _process_derived_events(self, events: list[Event], arrival_time: float, now: float) -> None:
        processor, tasks, traces = self.processor, self.processor.tasks.rows, self.assembler.traces.rows
        for event in events:
            task_id, time = event.task_id, get_event_time(event, self._zone, now, arrival_time)
            task, trace, span = tasks.get(task_id), traces.get(task_id), event.span
            if span and span.is_retraction:
                self._discard_task(task, event, time)
                continue
            may_be_shared = trace and (trace.group or trace.is_joined or event.type == "start")
            if may_be_shared and task and trace and self._apply_to_task(task, trace, event, time, arrival_time):
                continue
            previous_count = processor.event_count
            self.process_task_event(event, time, arrival_time)
            is_new_tool_call = span and span.role == "tool" and processor.event_count > previous_count
            if is_new_tool_call and trace:
                self._gaps.check_tool_call(tasks[task_id], trace, event, time)
        for call in self.assembler.model_calls:
            self._output.messages.append(build_call_message(call))
        self.assembler.model_calls.clear()
        while self.assembler.unmetered_calls:
            task_id, time, source = self.assembler.unmetered_calls.pop()
            if task := tasks.get(task_id):
                self._gaps.report_unmetered_call(task, time, source)

    def _apply_to_task(self, task: Task, trace: Trace, event: Event, time: float, arrival_time: float) -> bool:
        """Return True if `event` has been applied, or False if it has at most been adapted."""
        if event.type == "start" and trace.follows_own_end and task.ended_at:
            self._start_turn(task, trace, event, time, arrival_time)
            return True
        if event.span is None:
            if event.type in ("start", "usage"):
                join_task(task, trace, event, time)
        elif event.type == "step" and trace.is_joined and match_own_step(task, event):
            event.type, event.id = "usage", None
        elif event.type == "step" and event.span.is_moved:
            self.process_task_event(replace(event, type="usage", id=None), time, arrival_time)
            self.processor.adopt_step(event, time)
            self._notify_observer(event, time)
            return True
        return False

    def _start_turn(self, task: Task, trace: Trace, start: Event, time: float, arrival_time: float) -> None:
        """Continue the ended `task`, or begin its next run. An alert that has resolved cannot fire again in one run."""
        if trace.turn_count > 1 and not task.alerts and self.processor.timers.reopen_task(task, time):
            self.process_task_event(replace(start, type="usage"), time, arrival_time)
            return
        start_time = max(time, task.ended_at + _MIN_RUN_INTERVAL_S, task.started_at + _MIN_RUN_INTERVAL_S)
        self.process_task_event(start, start_time, arrival_time)
        if start_time > time:  # the turn was delayed, and its steps must not be taken for the previous run's
            self.processor.tasks.rows[task.id].previous_run = None

    def _discard_task(self, task: Task | None, retraction: Event, time: float) -> None:
        if task:
            self._notify_observer(retraction, time)
            self.processor.timers.close_task(task, time)
            self.processor.timers.discard_task(task)
            task.active_at = task.step_count = 0  # a report may still refer to it

    def _notify_observer(self, event: Event, time: float) -> None:
        if self._on_event:
            self._on_event(event, time)

    def _process_and_notify(self, event: Event, event_time: float, arrival_time: float) -> None:
        previous_count = self.processor.event_count
        self.processor.process_event(event, event_time, arrival_time)
        if self._on_event and self.processor.event_count > previous_count:
            self._on_event(event, event_time)
