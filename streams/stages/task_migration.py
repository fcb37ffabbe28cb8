"""Moves the state of running tasks to their new partitions, after partitions have been added.

Each partition sends the rows that now hash to another through the forwarded topic, and reads no steps or task events
until it has every other partition's. An end event's total is then not charged on top of the steps that it includes.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Raw, Struct
from msgspec.structs import replace

from haltwire.common.kafka import compute_partition
from haltwire.detection.outages import Outages
from haltwire.detection.task_timers import COMPACTION_DELAY_S
from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.status_records import PartitionProgress
from haltwire.streams.runtime.envelopes import RepartitionedEvent
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.runtime.serialization import encode_json, get_json_decoder
from haltwire.streams.stages.availability import AvailabilityTracker
from haltwire.streams.stages.base import Stage
from haltwire.streams.stages.repartitioner import Repartitioner
from haltwire.streams.stages.task_pipeline import TaskPipeline

MIGRATION_TIMEOUT_S = 30
"""How long a partition pauses its input for one that is not served. Nothing is enforced meanwhile."""
_OUTAGES = "outages"
_HOP_SEPARATOR = ">"


class _MovedRow(Struct, array_like=True):
    root_id: str
    table: str
    key: str
    value: Raw


_decode_row = get_json_decoder(_MovedRow).decode


class TaskMigrator:
    """Each method takes the current `pipeline`, since a reload replaces it."""

    def __init__(
        self,
        stage: Stage,
        inputs: Collection[InputPartition],
        repartitioner: Repartitioner,
        availability: AvailabilityTracker,
    ) -> None:
        self._stage, self._metadata, self._inputs = stage, stage.metadata, inputs
        self._repartitioner, self._availability = repartitioner, availability
        self._partition, self._topic = stage.context.partition, stage.context.topics.steps
        self._partition_count = stage.context.topics.partition_counts[self._topic]
        self._resume_at: float | None = None
        self._reprocess_until = 0.0
        """After a crash, input that arrived before this time may have been forwarded already."""

    def check_migration(self, pipeline: TaskPipeline, now: float) -> None:
        """Call before input is processed. The first call sends the rows that have moved."""
        if self._resume_at is None:
            self._resume_at = now + MIGRATION_TIMEOUT_S
            self._start_migration(pipeline, now)
        if source_count := self._metadata.rows.get("migrating_from"):
            sources = {f"{self._stage.kind}-{index}" for index in range(source_count) if index != self._partition}
            is_paused = now < self._resume_at and not sources <= self._repartitioner.flushed_sources
            for input_partition in self._inputs:
                input_partition.is_paused = is_paused
            if not is_paused:
                self._metadata.pop("migrating_from")

    def record_clean_stop(self) -> None:
        """Call when no more input will be processed, before the final checkpoint. A crash must have been caught up."""
        if all(
            item.watermark >= self._reprocess_until or item.processed_offset == item.end_offset for item in self._inputs
        ):
            self._metadata.put("is_stopped", True)

    def read_own_events(self, pipeline: TaskPipeline, fetch: Fetch, now: float) -> Iterator[RepartitionedEvent]:
        """Yield the forwarded events to process. It stores moved rows, and forwards again what has moved on."""
        has_new_spans, rebuilt_at = False, self._metadata.rows.get("rebuilt_at", 0)
        for item, partition_count in self._repartitioner.read_events(fetch):
            is_outdated = partition_count < self._partition_count
            target = self._find_target(pipeline, item) if is_outdated else self._partition
            is_migrated = item.is_row or target != self._partition or _HOP_SEPARATOR in item.input_id
            if is_migrated and item.arrival_time < rebuilt_at:
                continue  # the state was lost since, so the original record is read and routed again
            if target != self._partition:
                # A new input id, since the target deduplicates the source's own, later, offsets under the old one.
                hop_id = f"{item.input_id}{_HOP_SEPARATOR}{self._partition}"
                self._repartitioner.add_event(target, replace(item, input_id=hop_id))
            elif item.is_row:
                with self._stage.isolate_errors(self._topic, now):
                    self._store_row(pipeline, row := _decode_row(item.record), now)
                    has_new_spans |= row.table in pipeline.assembler.tables
            else:
                if has_new_spans:
                    has_new_spans = False
                    pipeline.assembler.rebuild_indexes()
                yield item
        if has_new_spans:
            pipeline.assembler.rebuild_indexes()

    def _start_migration(self, pipeline: TaskPipeline, now: float) -> None:
        metadata, previous_count = self._metadata, self._metadata.rows.get("width")
        has_stopped_cleanly = metadata.pop("is_stopped")
        self._reprocess_until = 0 if has_stopped_cleanly or previous_count is None else now
        metadata.put("width", self._partition_count)
        if previous_count is None:  # a new partition, unless this is the first start
            if any(record.events for record in self._stage.context.status_store.get_all(PartitionProgress).values()):
                metadata.put("migrating_from", self._partition_count)
        elif previous_count != self._partition_count:
            metadata.put("migrating_from", min(previous_count, self._partition_count))
            metadata.put("is_replayable", False)
            if metadata.rows.get("forwards_to") and not has_stopped_cleanly:
                self._report_loss(
                    "while a worker failed, so the events that it last forwarded may be lost or count twice", now
                )
            with self._stage.isolate_errors(self._topic, now):
                self._send_rows(self._remove_moved_rows(pipeline, previous_count, now), now)

    def _remove_moved_rows(self, pipeline: TaskPipeline, previous_count: int, now: float) -> Iterator[_MovedRow]:
        """Yield the same rows for the same checkpoint. Tasks that ended long ago, which are most, are only deleted."""
        processor, assembler = pipeline.processor, pipeline.assembler
        cutoff = self._metadata.rows.get("last_event", 0) - COMPACTION_DELAY_S
        for task_id, task in sorted(processor.tasks.rows.items()):
            if self._get_owner(task.root_id) != self._partition:
                processor.timers.close_task(task, now)
                was_own = compute_partition(task.root_id, previous_count) == self._partition
                if was_own and (not task.ended_at or task.last_arrival_time > cutoff):
                    yield _build_row(task.root_id, "tasks", task_id, task)
                processor.timers.discard_task(task)
        for task_id, trace in sorted(assembler.traces.rows.items()):
            if self._get_owner(root_id := trace.root_id or task_id) != self._partition:
                rows = assembler.remove_trace(task_id)
                if not trace.has_ended or trace.last_arrival_time > cutoff:
                    yield from (_build_row(root_id, *row) for row in rows)

    def _send_rows(self, rows: Iterable[_MovedRow], now: float) -> None:
        """A row's index is its offset, so that its target ignores it if a successor of this stage sends it again."""
        input_id, targets = f"{self._stage.name}/rows/{self._partition_count}", set()

        def prepend_outages() -> Iterator[_MovedRow]:
            for row in rows:
                if (target := self._get_owner(row.root_id)) not in targets:
                    targets.add(target)
                    yield _build_row(row.root_id, _OUTAGES, "", self._availability.outages)
                yield row

        for index, row in enumerate(prepend_outages()):
            item = RepartitionedEvent(input_id, index, now, now, encode_json(row), is_row=True)
            self._repartitioner.add_event(self._get_owner(row.root_id), item)

    def _store_row(self, pipeline: TaskPipeline, row: _MovedRow, now: float) -> None:
        if row.table == _OUTAGES:
            self._availability.merge_outages(get_json_decoder(Outages).decode(row.value))
        elif row.key not in (table := pipeline.tables[row.table]).rows:
            value_type: Any = table.value_type  # mypy does not accept a class as a hashable cache key
            value = table.put(row.key, get_json_decoder(value_type).decode(row.value))
            if table is pipeline.processor.tasks:
                pipeline.processor.adopt_task(value, now)
        elif table is pipeline.processor.tasks:
            self._report_loss("and a task's state arrived after its events, so its total may count twice", now)

    def _find_target(self, pipeline: TaskPipeline, item: RepartitionedEvent) -> int:
        with suppress(InvalidEventError, DecodeError):  # it is reported when it is processed
            if item.is_row:
                return self._get_owner(_decode_row(item.record).root_id)
            if (event := parse_event(item.record)).task_id not in pipeline.processor.tasks.rows:
                return self._get_owner(event.root_id or event.task_id)
        return self._partition

    def _get_owner(self, root_id: str) -> int:
        return compute_partition(root_id, self._partition_count)

    def _report_loss(self, description: str, now: float) -> None:
        self._stage.input_monitor.report_loss(self._topic, f"was given more partitions {description}", now, now)


def _build_row(root_id: str, table: str, key: str, value: Any) -> _MovedRow:
    return _MovedRow(root_id, table, key, Raw(encode_json(value)))
