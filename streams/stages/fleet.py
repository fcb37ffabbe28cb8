"""The fleet stage: consumes messages from all task partitions, and produces fleet alerts, commands and status."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from haltwire.common.kafka import compute_partition
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY, SpendTotals, TaskEnded
from haltwire.detection.fleet_processor import FleetProcessor
from haltwire.schemas.config import Config
from haltwire.schemas.events import dump_event
from haltwire.schemas.records import Alert
from haltwire.schemas.status_records import BudgetStatus
from haltwire.state.table import Table
from haltwire.status.pauses import get_reissued_commands
from haltwire.streams.runtime.envelopes import Envelope, SequencedMessage
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.runtime.serialization import get_json_decoder
from haltwire.streams.stages.base import IDLE_INTERVAL_S, LAG_THRESHOLD_S, DetectionStage, StageContext

_STATUS_INTERVAL_S = 0.5
_CLEANUP_INTERVAL_S = 600
_STALE_STATUS_DELAY_S = 10
"""The time after a restore in which the previous owner's last status records are read."""


class FleetStage(DetectionStage):
    kind = "fleet"

    def __init__(self, context: StageContext, config: Config) -> None:
        super().__init__(context, config)
        (self._input_partition,) = self.input_partitions.values()
        self._partition_count = context.topics.partition_counts[context.topics.fleet]
        self._owns_spend = compute_partition(SPEND_PARTITION_KEY, self._partition_count) == context.partition
        self._lagging_sources: set[str] = set()
        self._next_status_at = self._next_cleanup_at = 0.0
        self._stale_status_check_at = math.inf
        self._rebuilt_processor: FleetProcessor | None = None
        """During a reload, the processor that is being replaced."""
        self.build_processor()

    def build_processor(self) -> None:
        commands = self.context.status_store.commands
        self._processor = FleetProcessor(DetectionContext(self.config, commands, output=self.output, clock=self.clock))

    @property
    def tables(self) -> Mapping[str, Table[Any]]:
        return {**self._processor.tables, "facts": self.metadata}

    def list_firing_alerts(self) -> Iterable[Alert | None]:
        return self._processor.get_firing_alerts()

    def uses_processing_time(self, alert: Alert) -> bool:
        return self._processor.uses_processing_time(alert)

    def rebuild_indexes(self, now: float) -> None:
        self.clock.processing_time = now
        if self.metadata.rows.get("width", self._partition_count) != self._partition_count:
            self._drop_moved_rows(now)
        self.metadata.put("width", self._partition_count)
        if self.context.partition == 0:
            self._check_control_topic(now)
        self._processor.rebuild_state(now, self._rebuilt_processor)
        self._rebuilt_processor = self._processor
        self._stale_status_check_at = now + _STALE_STATUS_DELAY_S

    def process_fetch(self, input_partition: InputPartition, fetch: Fetch, now: float) -> None:
        self.clock.processing_time = now
        with self.isolate_errors(input_partition.topic, now):
            self._processor.advance_time(now)
        for envelope, is_new_epoch in self.read_envelopes(input_partition, fetch):
            if is_new_epoch:
                self._processor.reset_source(envelope.source, now)
            if envelope.is_lagging:
                self._lagging_sources.add(envelope.source)
            else:
                self._lagging_sources.discard(envelope.source)
            self._process_envelope(envelope, now)

    def process_pending(self, now: float) -> float:
        # Partition 0 alone maintains the control topic.
        context, commands = self.context, self.context.status_store.commands
        with self.isolate_errors(context.topics.fleet, now):
            self._processor.advance_time(now)
        is_scanning = self._processor.budgets.continue_scan(now)
        self._processor.budgets.reconcile_commands(now, self._was_lagging)
        if now >= self._stale_status_check_at:
            self._stale_status_check_at = math.inf
            self._processor.budgets.delete_stale_statuses(context.status_store.get_all(BudgetStatus))
        if now >= self._next_status_at:
            self._next_status_at = now + _STATUS_INTERVAL_S
            with self.isolate_errors(context.topics.fleet, now):
                self._processor.input_losses.expire_incidents(self._input_partition.watermark)
                self._processor.publish_status(now)
            if context.partition == 0:
                self.output.records += get_reissued_commands(commands, now)
        if context.partition == 0 and now >= self._next_cleanup_at:
            self._next_cleanup_at = now + _CLEANUP_INTERVAL_S
            for command_id in commands.find_obsolete_ids(now):
                context.publisher.send_bytes(context.topics.control, command_id, None)
        for event in self.output.events:
            context.publisher.send_bytes(context.topics.steps, event.root_id or event.task_id, dump_event(event))
        self.output.events.clear()
        is_lagging = bool(self._lagging_sources) or self._input_partition.watermark < now - LAG_THRESHOLD_S
        self.publish_output(now, is_lagging)
        return 0 if is_scanning else IDLE_INTERVAL_S

    def _process_envelope(self, envelope: Envelope, now: float) -> None:
        """Deduplicate by input offset, since a restored task partition sends its messages again."""
        row_key = f"taken/{envelope.source}"
        previous_offsets: dict[str, int] = self.metadata.rows.get(row_key, {})
        offsets, outcomes = dict(previous_offsets), []
        decode_item = get_json_decoder(SequencedMessage).decode
        for encoded_item in envelope.items:
            try:
                item = decode_item(encoded_item)
                message = item.message
                if item.input_id:
                    # Offsets are tracked per message type: an envelope may end between two messages of one event.
                    offset_key = item.input_id + "e" if type(message) is TaskEnded else item.input_id
                    if item.offset <= previous_offsets.get(offset_key, -1):
                        continue
                    offsets[offset_key] = item.offset
                if type(message) is TaskEnded:
                    outcomes.append(message.outcome)
                elif type(message) is SpendTotals and not self._owns_spend:
                    continue  # sent before partitions were added; the totals have since been sent to their new owner
                self._processor.process_message(envelope.source, message, now)
            except Exception as error:
                self.report_error(self._input_partition.topic, error, now)
        self.context.metrics.count_outcomes(outcomes)
        if offsets != previous_offsets:
            self.metadata.put(row_key, offsets)

    def _drop_moved_rows(self, now: float) -> None:
        """Partitions were added, so keys have moved. The task stage sends all totals again; other rows start empty."""
        if not self._owns_spend:
            for table in self._processor.tables.values():
                for key in list(table.rows):
                    table.pop(key)
        description = "was given more partitions, so baselines, streaks and raised limits start again"
        self.input_monitor.report_loss(self.context.topics.fleet, description, now)

    def _check_control_topic(self, now: float) -> None:
        topic = self.context.topics.control
        if topic_id := self.context.topics.ids.get(topic):
            if self.metadata.rows.get("control_topic_id", topic_id) != topic_id:
                description = "was deleted and created again; unless a worker was running, operators' halts are lost"
                self.input_monitor.report_loss(topic, description, now)
            self.metadata.put("control_topic_id", topic_id)
