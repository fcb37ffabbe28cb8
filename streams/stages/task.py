"""The task stage: consumes events, and produces task alerts, task halts and messages for the fleet stage."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from typing import Any

from haltwire.common.kafka import compute_partition
from haltwire.detection.detector import DetectionContext
from haltwire.detection.task import Task
from haltwire.ingest.dead_letters import build_dead_letter
from haltwire.ingest.event_masking import mask_event
from haltwire.ingest.traces.assembler import MAX_SPANS_PER_TRACE
from haltwire.schemas.config import Config
from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import MAX_CLOCK_LEAD_S, Event, dump_event, get_event_time
from haltwire.schemas.records import Alert
from haltwire.schemas.status_records import FailingDependency
from haltwire.state.table import Table
from haltwire.status.task_index import TaskIndex
from haltwire.streams.runtime.envelopes import RepartitionedEvent
from haltwire.streams.runtime.input_partition import Fetch, InputPartition, KafkaRecord
from haltwire.streams.stages.availability import AvailabilityTracker
from haltwire.streams.stages.base import IDLE_INTERVAL_S, LAG_THRESHOLD_S, DetectionStage, StageContext
from haltwire.streams.stages.fleet_buffer import FleetMessageBuffer
from haltwire.streams.stages.halted_tasks import HaltedTaskPublisher
from haltwire.streams.stages.reorder_buffer import BufferedEvent, ReorderBuffer
from haltwire.streams.stages.repartitioner import Repartitioner
from haltwire.streams.stages.spend_sink import SpendSink
from haltwire.streams.stages.task_migration import TaskMigrator
from haltwire.streams.stages.task_pipeline import TaskPipeline

_MAX_SLICES_PER_CALL = 2
_MAX_SPANS_PER_RECORD = 2 * MAX_SPANS_PER_TRACE
_FLUSH_INTERVAL_S = 0.05
"""The least time between two flushes to the fleet stage, whose fixed cost would otherwise be paid for each fetch."""
_get_timestamp = attrgetter("timestamp")


class TaskStage(DetectionStage):
    kind = "task"

    def __init__(self, context: StageContext, config: Config) -> None:
        super().__init__(context, config)
        topics = context.topics
        self._steps, self._tasks, self._forwarded = (self.input_partitions[topic] for topic in topics.inputs["task"])
        self._reorder_buffer = ReorderBuffer(self._steps, self._tasks)
        self._partition_count = topics.partition_counts[topics.steps]
        self._repartitioner = Repartitioner(self, self._forwarded, self._partition_count)
        self._fleet_buffer = FleetMessageBuffer(self)
        self._spend_sink = SpendSink(context, self._fleet_buffer)
        self._availability = AvailabilityTracker(self.metadata, (self._steps, self._tasks))
        self._migrator = TaskMigrator(self, (self._steps, self._tasks), self._repartitioner, self._availability)
        self._halted_tasks = HaltedTaskPublisher(context)
        self._watermark = self._flushed_at = 0.0
        self.build_processor()

    def build_processor(self) -> None:
        store = self.context.status_store
        context = DetectionContext(
            self.config,
            store.commands,
            store.baselines,
            output=self.output,
            clock=self.clock,
            get_failing_dependencies=lambda: store.get_all(FailingDependency),
        )
        self._pipeline = TaskPipeline(context, is_local=lambda key: self._get_partition(key) == self.context.partition)
        self._processor = self._pipeline.processor
        self.task_index = TaskIndex(self._processor.tasks)
        self._spend_sink.attach_aggregator(self.config, self._processor.spend.aggregator, self._processor.tasks)
        self._masker, self._zone = context.evidence.masker, self.config.zone

    @property
    def tables(self) -> Mapping[str, Table[Any]]:
        return {**self._pipeline.tables, **self._spend_sink.tables, "facts": self.metadata}

    def list_firing_alerts(self) -> Iterable[Alert | None]:
        return self._processor.get_firing_alerts()

    def get_task(self, task_id: str) -> Task | None:
        return self._processor.tasks.rows.get(task_id)

    def get_event_stats(self) -> tuple[int, float | None]:
        return self.metadata.rows.get("events", 0), self.metadata.rows.get("last_event")

    def rebuild_indexes(self, now: float) -> None:
        self.clock.first_start_time = self.metadata.rows.get("first_start") or self.metadata.put("first_start", now)
        self.clock.processing_time = now
        self.clock.outages = self._availability.outages
        self._availability.rebuild_state(now)
        self._pipeline.rebuild_indexes()
        self._spend_sink.rebuild_state(now)
        self._processor.spend.halts.rebuild_state(now)

    def check_inputs(self, now: float) -> None:
        super().check_inputs(now)
        has_unserved_partitions = any(map(self.input_monitor.has_unserved_partitions, self.input_partitions))
        self._availability.check_availability(now, has_unserved_partitions=has_unserved_partitions)
        self._migrator.check_migration(self._pipeline, now)

    def prepare_snapshot(self) -> None:
        super().prepare_snapshot()
        self._flush_aggregates(self.clock.processing_time, self._was_lagging, force=True)

    def is_recovering(self, now: float) -> bool:
        return self._availability.is_recovering(now)

    def handle_input_loss(self, input_partition: InputPartition, description: str, now: float) -> None:
        super().handle_input_loss(input_partition, description, now)
        self._availability.record_input_loss(now)

    def handle_state_loss(self, now: float, *, is_replayable: bool) -> None:
        self.metadata.put("is_replayable", is_replayable)
        self.metadata.put("rebuilt_at", now)
        self._report_state_loss(now, spend_since=None if is_replayable else 0)
        self._availability.record_input_loss(now)  # the outages of the past are not known

    async def close(self) -> None:
        self._availability.store_available_time()
        self._migrator.record_clean_stop()

    def process_fetch(self, input_partition: InputPartition, fetch: Fetch, now: float) -> None:
        self.clock.processing_time = now
        if input_partition is self._forwarded:
            self._process_repartitioned(fetch, now)
        elif input_partition is self._steps:
            self._reorder_buffer.add_steps(fetch, lambda records: self._get_last_event_time(records, now))
        else:
            self._receive_task_events(fetch, now)

    def process_pending(self, now: float) -> float:
        self.clock.processing_time, self.clock.forwarded_until = now, self._repartitioner.source_watermark
        has_more_ready = self._process_ready_events(now)

        read_watermark = min(self._steps.watermark, self._tasks.watermark)
        input_watermark = self._availability.hold_watermark(read_watermark)
        forwarded_watermark = self._repartitioner.watermark
        self._watermark = min(input_watermark, forwarded_watermark)
        self._fire_timers(now)

        is_lagging = min(read_watermark, forwarded_watermark) < now - LAG_THRESHOLD_S
        delay_s = 0 if has_more_ready else self._reorder_buffer.get_delay_s(now) or IDLE_INTERVAL_S
        if 0 <= now - self._flushed_at < _FLUSH_INTERVAL_S:
            delay_s = min(delay_s, self._flushed_at + _FLUSH_INTERVAL_S - now)
        else:
            self._flushed_at = now
            with self.isolate_errors(self._steps.topic, now):
                self._processor.spend.halts.reconcile_commands(now, self._was_lagging)
            self._flush_aggregates(now, is_lagging)
            self.task_index.expire_views(now)
        self._repartitioner.flush(now, input_watermark)
        self.publish_output(now, is_lagging)
        self._halted_tasks.publish_changes(self._processor.tasks.rows, self._processor.spend.halts, now)
        return delay_s

    def _flush_aggregates(self, now: float, is_lagging: bool, *, force: bool = False) -> None:
        with self.isolate_errors(self._steps.topic, now):
            self._processor.flush_aggregates(self._watermark, force=force)
        self._fleet_buffer.drain_messages(self.output.messages)
        self._spend_sink.flush_spend(now)
        self._fleet_buffer.flush(is_lagging)
        self._update_event_counts(now)

    def _fire_timers(self, now: float) -> None:
        watermark, topic = self._watermark, self._steps.topic
        if self._pipeline.assembler.next_deadline <= watermark:
            with self.isolate_errors(topic, now):
                self._pipeline.expire_traces(watermark, watermark, now)
        if self._processor.timers.next_deadline < watermark:
            with self.isolate_errors(topic, now):
                self._processor.timers.advance_watermark(watermark)
        self._fleet_buffer.drain_messages(self.output.messages)

    def _process_ready_events(self, now: float) -> bool:
        """Process a bounded amount of input, to avoid starving other partitions. Returns whether more may be ready."""
        input_id = self._get_input_id(self._tasks)
        for _ in range(_MAX_SLICES_PER_CALL):
            if steps := self._reorder_buffer.pop_ready_steps(now):
                self._process_steps(steps, now)
            for item in self._reorder_buffer.pop_ready_events(now):
                self._route_event(item.event, item.event_time, item.arrival_time, item.record, input_id, now)
            if not steps:
                return False
        return True

    def _process_steps(self, fetch: Fetch, now: float) -> None:
        """The hot path. It inlines `_route_event` for the common case: a step of a task in this partition's table."""
        input_id, zone, watermark = self._get_input_id(self._steps), self._zone, self._watermark or 1
        tasks, messages = self._processor.tasks.rows, self.output.messages
        process_task_event, barriers = self._pipeline.process_task_event, self._reorder_buffer.barriers
        for record in fetch.records:
            try:
                event = parse_event(record.value or b"")
                if barriers and event.task_id in barriers:
                    self._process_barriers(event, record, now)
                arrival_time = record.timestamp / 1000
                if watermark <= arrival_time <= now and event.task_id in tasks and event.span is None:
                    process_task_event(event, get_event_time(event, zone, now, arrival_time), arrival_time)
                    if messages:
                        self._fleet_buffer.drain_messages(messages, input_id, record.offset)
                else:
                    arrival_time = _get_arrival_time(record, now)
                    event_time = get_event_time(event, zone, now, arrival_time)
                    self._route_event(event, event_time, arrival_time, record, input_id, now)
            except Exception as error:
                self._reject_record(record.value, input_id, record.offset, error)
        earliest_arrival = min(map(_get_timestamp, fetch.records), default=0) / 1000
        self._steps.mark_processed(fetch.next_offset, min(earliest_arrival, now))

    def _process_barriers(self, step: Event, record: KafkaRecord, now: float) -> None:
        input_id = self._get_input_id(self._tasks)
        step_time = get_event_time(step, self._zone, now, _get_arrival_time(record, now))
        for item in self._reorder_buffer.pop_events_before_step(step.task_id, step_time):
            self._route_event(item.event, item.event_time, item.arrival_time, item.record, input_id, now)

    def _must_buffer_start(self, task_id: str) -> bool:
        """Whether a start may begin a new run or end a wait, and so must not overtake the task's earlier events."""
        task = self._processor.tasks.rows.get(task_id)
        if task and (task.ended_at or task.halts or task.waits):
            return True
        return self._reorder_buffer.has_end_or_barrier(task_id)

    def _receive_task_events(self, fetch: Fetch, now: float) -> None:
        # Starts are processed ahead of the partition's processed offset, so they have their own input id and offset.
        starts_id = f"{self._get_input_id(self._tasks)}/starts"
        last_start_offset, event_time = self.metadata.rows.get(starts_id, -1), 0.0
        # The exceptions are the buffered starts, whose offsets tell a later owner that they may be unprocessed.
        stored_offsets = self.metadata.rows.get(buffered_id := f"{starts_id}/buffered", [])
        buffered_offsets = {offset for offset in stored_offsets if offset >= self._tasks.processed_offset}
        for record in fetch.records:
            try:
                event, arrival_time = parse_event(record.value or b""), _get_arrival_time(record, now)
                event_time = get_event_time(event, self._zone, now, arrival_time)
            except Exception as error:
                self._reject_record(record.value, starts_id, record.offset, error)
                continue
            if event.type == "start" and not event.span:
                if record.offset <= last_start_offset:
                    task = self._processor.tasks.rows.get(event.task_id)
                    if record.offset not in buffered_offsets or (task and event_time <= task.started_at):
                        continue  # it was processed before the checkpoint
                elif self._must_buffer_start(event.task_id):
                    buffered_offsets.add(record.offset)
                else:
                    self._route_event(event, event_time, arrival_time, record, starts_id, now)
                    continue
            self._reorder_buffer.add_event(BufferedEvent(record, event, event_time, arrival_time, fetch.fetched_at))
        self.metadata.put(starts_id, max(last_start_offset, fetch.next_offset - 1))
        if buffered_offsets or stored_offsets:
            self.metadata.put(buffered_id, sorted(buffered_offsets))
        self._reorder_buffer.finish_tasks_fetch(event_time)

    def _process_repartitioned(self, fetch: Fetch, now: float) -> None:
        for item in self._migrator.read_own_events(self._pipeline, fetch, now):
            try:
                self._pipeline.process_event(parse_event(item.record), item.event_time, item.arrival_time, now)
                if self.output.messages:
                    self._fleet_buffer.drain_messages(self.output.messages, item.input_id, item.offset)
                if self._pipeline.outgoing_spans:
                    self._forward_spans(item.input_id, item.offset, item.arrival_time, now)
            except Exception as error:
                self._reject_record(item.record, item.input_id, item.offset, error)

    def _route_event(
        self, event: Event, event_time: float, arrival_time: float, record: KafkaRecord, input_id: str, now: float
    ) -> None:
        """Process `event`, or repartition it if its root task belongs to another partition."""
        # A record read now cannot have arrived before the watermark, whatever timestamp its producer set.
        arrival_time = max(min(arrival_time, now), self._watermark)
        target_partition = self.context.partition
        try:
            if event.task_id not in self._processor.tasks.rows and event.type != "ack":
                target_partition = self._get_partition(event.root_id or event.task_id)
            if target_partition == self.context.partition:
                self._pipeline.process_event(event, event_time, arrival_time, now)
                if self.output.messages:
                    self._fleet_buffer.drain_messages(self.output.messages, input_id, record.offset)
                if self._pipeline.outgoing_spans:
                    self._forward_spans(input_id, record.offset, arrival_time, now)
            else:
                masked_value = mask_event(event, record.value or b"", self._masker)
                item = RepartitionedEvent(input_id, record.offset, event_time, arrival_time, masked_value)
                self._repartitioner.add_event(target_partition, item)
        except Exception as error:
            self._reject_record(record.value, input_id, record.offset, error)

    def _forward_spans(self, input_id: str, offset: int, arrival_time: float, now: float) -> None:
        """Send the spans that one record has moved to a conversation. Each gets its own offset, for deduplication."""
        spans, self._pipeline.outgoing_spans = self._pipeline.outgoing_spans, []
        input_id = f"{input_id}/turns-{self.context.partition}"
        if spans[0].span and spans[0].span.is_moved:
            self._flushed_at = 0  # the fleet stage must receive their refund before the conversation's charge
        for span_offset, event in enumerate(spans, offset * _MAX_SPANS_PER_RECORD):
            event_time = get_event_time(event, self._zone, now, arrival_time)
            value = mask_event(event, dump_event(event), self._masker)
            item = RepartitionedEvent(input_id, span_offset, event_time, arrival_time, value)
            self._repartitioner.add_event(self._get_partition(event.root_id or event.task_id), item)

    def _get_partition(self, root_id: str) -> int:
        return compute_partition(root_id, self._partition_count)

    def _reject_record(self, value: bytes | None, input_id: str, offset: int, error: Exception) -> None:
        """Send a dead letter for the record, unless it is blank."""
        if not (value and value.strip()):
            return
        reason, source = str(error), f"{input_id.partition('#')[0]}:{offset}"
        topic, now = input_id.partition(":")[0], self.clock.processing_time
        if not isinstance(error, InvalidEventError):
            reason = f"haltwire failed on it with {type(error).__name__}"
            self.report_error(topic, error, now)
        with self.isolate_errors(topic, now):
            dead_letter = build_dead_letter(value, reason, source, self._masker)
            self.context.publisher.send_record(self.context.topics.dead_letters, dead_letter.id, dead_letter)
        self.context.metrics.dead_letters.inc()

    def _get_last_event_time(self, records: Sequence[KafkaRecord], now: float) -> float:
        for record in islice(reversed(records), 10):
            with suppress(Exception):  # the record is rejected when it is processed
                return get_event_time(parse_event(record.value or b""), self._zone, now, _get_arrival_time(record, now))
        return 0

    def _get_input_id(self, input_partition: InputPartition) -> str:
        """Return the id under which offsets are compared. It changes when offsets restart in a recreated topic."""
        rewind_count = self.metadata.rows.get(f"rewinds/{input_partition.topic}", 0)
        return f"{input_partition.topic}:{input_partition.partition}#{rewind_count}"

    def _update_event_counts(self, now: float) -> None:
        if evicted_count := self._processor.timers.evicted_count:
            self._processor.timers.evicted_count = 0
            self.context.metrics.evicted_tasks.inc(evicted_count)
        if event_count := self._processor.event_count:
            self._processor.event_count = 0
            self.context.metrics.events.inc(event_count)
            self.metadata.put("events", self.metadata.rows.get("events", 0) + event_count)
            self.metadata.put("last_event", now)


def _get_arrival_time(record: KafkaRecord, now: float) -> float:
    """Return the record's timestamp if it is plausible, so that reprocessing gives the same times and ids."""
    timestamp = record.timestamp / 1000
    return timestamp if 0 < timestamp <= now + MAX_CLOCK_LEAD_S else now
