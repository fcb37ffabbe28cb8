"""Runs the logic of the three stages in memory, on event time, without Kafka and without sending notifications."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.common.money import to_usd
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_processor import FleetProcessor
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event, get_event_time
from haltwire.schemas.records import Alert, Command, DeadLetter, Notification, Summary
from haltwire.schemas.status_records import Baseline, FailingDependency
from haltwire.streams.stages.task_pipeline import TaskPipeline

type OutputRecord = Alert | Command | Notification | DeadLetter

_MAINTENANCE_INTERVAL_S = 60
_WINDOW_FLUSH_INTERVAL_S = 1
_MAX_LOOKAHEAD_ITEMS = 1000


class Replay:
    """Calls `emit` with each output record, and `on_event` with each accepted event after it has been processed."""

    def __init__(
        self,
        config: Config,
        emit: Callable[[OutputRecord], None],
        on_event: Callable[[Event, float], None] | None = None,
    ) -> None:
        self._baselines: dict[str, Baseline] = {}
        self._failing_dependencies: dict[str, FailingDependency] = {}
        self.context = DetectionContext(
            config, get_failing_dependencies=lambda: self._failing_dependencies, baselines=self._baselines
        )
        self._pipeline = TaskPipeline(self.context, on_event)
        self.tasks = self._pipeline.processor
        self.fleet = FleetProcessor(self.context)
        self.watermark = -math.inf
        self._dispatcher = Dispatcher(config)
        self._emit = emit
        self._dead_letter_count = 0
        self._fleet_silence_s = config.fleet_silence.after if config.fleet_silence else math.inf
        self._next_maintenance_at = -math.inf
        self._next_deadline = -math.inf
        """The earliest deadline other than the task timers'."""
        self._headroom_nano_usd = self.fleet.compute_spend_headroom()
        """Spend totals are flushed early only once they exceed this, and so may cross a budget threshold."""

    def run(self, items: Iterable[Event | DeadLetter], until: float | None = None) -> Summary:
        """Process `items`, skipping events after `until`. The watermark ends at `until`, or else at the last event."""
        zone, now, end_time = self.context.config.zone, time.time(), math.inf if until is None else until
        output, pipeline, process_task_event = self.context.output, self._pipeline, self._pipeline.process_task_event
        timers, aggregator = self.tasks.timers, self.tasks.spend.aggregator
        for item in self._initialize_watermark(iter(items), now, end_time):
            if not isinstance(item, Event):  # faster than isinstance with a pydantic class
                self._dead_letter_count += 1
                self._emit(item)
                continue
            event_time = get_event_time(item, zone, now, self.watermark)
            if event_time > self.watermark:
                if event_time > end_time:
                    continue
                if event_time - self.watermark >= self._fleet_silence_s:
                    self._check_fleet_silence(event_time, has_new_event=True)
                if event_time > timers.next_deadline or event_time >= self._next_deadline:
                    self._fire_timers(event_time)
                self.watermark = event_time
            if item.span is None:
                process_task_event(item, event_time, self.watermark)
            else:
                pipeline.process_event(item, event_time, self.watermark, math.inf)
                self._next_deadline = min(self._next_deadline, pipeline.assembler.next_deadline)
            if output.messages or output.records or aggregator.unflushed_nano_usd > self._headroom_nano_usd:
                self._drain_output(self.watermark)
        return self._finish_replay(self.watermark if until is None else until)

    def _initialize_watermark(
        self, items: Iterator[Event | DeadLetter], now: float, end_time: float
    ) -> Iterator[Event | DeadLetter]:
        """Set the watermark to the first event time in `items`, which leading events without a time then inherit."""
        head, start_time, zone = [], min(now, end_time), self.context.config.zone
        for item in islice(items, _MAX_LOOKAHEAD_ITEMS):
            head.append(item)
            if isinstance(item, Event) and (event_time := get_event_time(item, zone, now, -1)) >= 0:
                start_time = min(event_time, end_time)
                break
        self.watermark = start_time
        return chain(head, items)

    def _fire_timers(self, until: float) -> None:
        """Advance the watermark deadline by deadline up to `until`, so that each timer fires at its own time."""
        timers, assembler, window_rules = self.tasks.timers, self._pipeline.assembler, self.fleet.window_rules
        if until >= self._next_maintenance_at:
            self._next_maintenance_at = until + _MAINTENANCE_INTERVAL_S
            self._run_maintenance()
        elif window_rules.measures:
            self._flush_aggregates(self.watermark)
        while True:
            other_deadline = min(
                self.fleet.next_deadline,
                assembler.next_deadline,
                self._dispatcher.next_deadline,
                window_rules.timers.next_deadline,
            )
            if timers.next_deadline < min(other_deadline, until):
                self.watermark = max(self.watermark, timers.next_deadline)
                timers.advance_watermark(math.nextafter(self.watermark, math.inf))
            elif other_deadline <= until:
                if other_deadline == self.fleet.next_deadline:
                    self._drain_output(self.watermark, flush_spend=True)
                self.watermark = max(self.watermark, other_deadline)
                self.fleet.advance_time(self.watermark)
                self._headroom_nano_usd = self.fleet.compute_spend_headroom()
                self._expire_traces(self.watermark)
                self._flush_aggregates(self.watermark)
                window_rules.advance_watermark(self.watermark)
                self._drain_output(self.watermark)
                self._emit_notifications(self.watermark)
            else:
                break
            self._drain_output(self.watermark)
        next_flush_at = until + _WINDOW_FLUSH_INTERVAL_S if window_rules.measures else math.inf
        self._next_deadline = min(other_deadline, self._next_maintenance_at, next_flush_at)

    def _flush_aggregates(self, now: float) -> None:
        self.tasks.flush_aggregates(now)
        self._drain_output(now)

    def _run_maintenance(self) -> None:
        self._flush_aggregates(self.watermark)
        self._drain_output(self.watermark, flush_spend=True)
        self.fleet.advance_time(self.watermark)
        # No checkpoint ever clears the changed keys in a replay.
        for component in (self._pipeline, self.fleet, self._dispatcher):
            for table in component.tables.values():
                table.changed.clear()

    def _expire_traces(self, until: float) -> None:
        self._pipeline.expire_traces(until, self.watermark, math.inf)
        self._next_deadline = min(self._next_deadline, self._pipeline.assembler.next_deadline)

    def _drain_output(self, now: float, flush_spend: bool = False) -> None:
        """Pass each stage's output directly to its consumer, as the topics do in a worker."""
        output, aggregator, fleet = self.context.output, self.tasks.spend.aggregator, self.fleet
        for message in output.messages:
            fleet.process_message("", message, now)
        output.messages.clear()
        while output.events:
            self._pipeline.process_event(output.events.pop(), now, now, math.inf)
        should_flush = flush_spend or aggregator.unflushed_nano_usd > self._headroom_nano_usd
        if should_flush and (totals := aggregator.flush_totals()):
            fleet.process_message("", totals, now)
            self._headroom_nano_usd = fleet.compute_spend_headroom()
            self._next_deadline = min(self._next_deadline, fleet.next_deadline)
        if output.status_updates:
            for status_record in output.status_updates.values():
                if isinstance(status_record, Baseline):
                    self._baselines[status_record.key] = status_record
            for (key_prefix, key), status_record in output.status_updates.items():
                if isinstance(status_record, FailingDependency):
                    self._failing_dependencies[key] = status_record
                elif key_prefix == FailingDependency.key_prefix:
                    self._failing_dependencies.pop(key, None)
            output.status_updates.clear()
        if output.records:
            for record in output.records:
                self._emit(record)
                if isinstance(record, Command):
                    self.context.commands.add_command(record)
                else:
                    self._dispatcher.process_alert(record, now)
            output.records.clear()
            self._next_deadline = min(self._next_deadline, self._dispatcher.next_deadline)

    def _check_fleet_silence(self, until: float, has_new_event: bool) -> None:
        """Fire `fleet_silent` for the gap from the watermark to `until`, and resolve it if an event ends the gap."""
        last_event_at, silent_at = self.watermark, self.watermark + self._fleet_silence_s
        self._fire_timers(silent_at)
        self._dispatcher.check_fleet_silence(last_event_at, silent_at)
        self._emit_notifications(silent_at)
        self._fire_timers(until)
        if has_new_event:
            self._dispatcher.check_fleet_silence(until, until)
            self._emit_notifications(until)

    def _emit_notifications(self, now: float, is_final: bool = False) -> None:
        for alert in self._dispatcher.drain_emitted_alerts():
            self._emit(alert)
        for notification in self._dispatcher.simulate_delivery(now, is_final=is_final):
            self._emit(notification)

    def _finish_replay(self, end_time: float) -> Summary:
        self._expire_traces(math.inf)
        self._flush_aggregates(self.watermark)
        self._drain_output(self.watermark, flush_spend=True)
        if end_time - self.watermark >= self._fleet_silence_s:
            self._check_fleet_silence(end_time, has_new_event=False)
        self._fire_timers(end_time)
        self.tasks.timers.finish_input(end_time)
        self.tasks.spend.label_gaps.report_gaps(math.inf)
        self._drain_output(end_time, flush_spend=True)
        self._emit_notifications(end_time, is_final=True)
        return Summary(
            events=self.tasks.event_count,
            dead_letters=self._dead_letter_count,
            spend_usd={day: to_usd(nano_usd) for day, nano_usd in sorted(self.fleet.spend_by_day.items())},
            spend_incomplete=self.fleet.is_spend_incomplete,
            input_tokens=self.tasks.spend.input_tokens,
            output_tokens=self.tasks.spend.output_tokens,
        )
