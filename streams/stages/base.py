"""The stage interface. A stage writes to Kafka only by passing records to the publisher."""

import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from haltwire.common.formatting import truncate_text
from haltwire.detection.clock import InputClock
from haltwire.detection.output import OutputCollector
from haltwire.schemas.api.history import HistoryEntry
from haltwire.schemas.config import Config
from haltwire.schemas.records import Alert
from haltwire.state.table import Table
from haltwire.status.action_history import build_engine_entry
from haltwire.status.store import ReadOnlyStatusStore
from haltwire.streams.kafka.publisher import Publisher
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.metrics.worker import WorkerMetrics
from haltwire.streams.runtime.envelopes import (
    AlertMessage,
    CommandMessage,
    Envelope,
    FiringSnapshot,
    encode_msgpack,
    parse_envelope,
    split_into_batches,
)
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.runtime.serialization import encode_json
from haltwire.streams.stages.input_monitor import InputMonitor

IDLE_INTERVAL_S = 0.25
"""The interval between calls of `process_pending` when no input arrives."""
LAG_THRESHOLD_S = 30
"""A stage is lagging when its watermark trails processing time by more than this."""
_SNAPSHOT_INTERVAL_S = 60
_MAX_SNAPSHOT_FINGERPRINTS = 40_000  # a snapshot must fit in one record
_MAX_ALERT_BYTES = 200_000  # its status record holds it twice


@dataclass
class StageContext:
    """The dependencies that a worker provides to a stage."""

    topics: TopicCatalog
    status_store: ReadOnlyStatusStore
    publisher: Publisher
    metrics: WorkerMetrics
    partition: int
    epoch: int
    save_checkpoint: Callable[[], Awaitable[None]]
    """Returns once the stage's state is in Kafka and the worker has confirmed that it still owns the partition.
    It blocks during an outage. If the partition is revoked meanwhile, it never returns and the stage is closed."""


class Stage:
    """One partition of one stage. Each rebalance creates a new instance."""

    kind: ClassVar[str]
    carries_spend: ClassVar[bool] = False
    """Whether spend is wrong if a record of its input is not processed."""

    def __init__(self, context: StageContext, config: Config) -> None:
        self.context = context
        self.config = config
        self.name = f"{self.kind}-{context.partition}"
        self.input_partitions = {
            topic: InputPartition(self.kind, topic, context.partition) for topic in context.topics.inputs[self.kind]
        }
        self.metadata: Table[Any] = Table(object)
        """The stage's own checkpointed values, as plain data. Stored as the table `facts`."""
        self.input_monitor = InputMonitor(self.name, context.topics, context.publisher)

    @property
    def is_replayable(self) -> bool:
        """Whether processing its input topics from the start would give the stage's spend again."""
        return bool(self.metadata.rows.get("is_replayable", True))

    @property
    def tables(self) -> Mapping[str, Table[Any]]:
        """All durable state. It is checkpointed atomically with the input offsets, between method calls."""
        raise NotImplementedError

    def rebuild_indexes(self, now: float) -> None:
        """Called after `tables` and the input offsets have been restored from a checkpoint."""

    def process_fetch(self, input_partition: InputPartition, fetch: Fetch, now: float) -> None:
        """Process `fetch`, now or in a later `process_pending`, and then call `input_partition.mark_processed`."""
        raise NotImplementedError

    def process_pending(self, now: float) -> float:
        """Fire due timers, flush output, and return the seconds until the next call. Also follows `process_fetch`."""
        raise NotImplementedError

    def apply_config(self, config: Config, now: float) -> None:
        raise NotImplementedError

    def check_inputs(self, now: float) -> None:
        """Called by a worker before each `process_fetch` and `process_pending`."""
        self.input_monitor.check_inputs(self.input_partitions.values(), now, affects_spend=self.carries_spend)

    def prepare_snapshot(self) -> None:
        """Called just before `tables` are stored or copied. Fingerprints tell a successor whether offsets apply."""
        for topic, partition in self.input_partitions.items():
            if partition.fingerprint:
                self.metadata.put(f"fingerprint/{topic}", list(partition.fingerprint))

    def is_recovering(self, now: float) -> bool:
        """Whether an outage has just ended, so that a lack of input means nothing."""
        return False

    def handle_input_loss(self, input_partition: InputPartition, description: str, now: float) -> None:
        """Called when records after the last processed one may be lost. `description` follows the topic's name."""
        fingerprint = input_partition.fingerprint
        since = fingerprint.timestamp_ms / 1000 if fingerprint else self.metadata.rows.get("last_event", now)
        self.metadata.put("is_replayable", False)
        self.input_monitor.report_loss(input_partition.topic, description, now, since if self.carries_spend else None)

    def handle_state_loss(self, now: float, *, is_replayable: bool) -> None:
        """Called before `rebuild_indexes` when the checkpoints are gone, and all retained input will be read again."""
        self.metadata.put("is_replayable", is_replayable)
        self._report_state_loss(now, spend_since=None)

    @contextmanager
    def isolate_errors(self, topic: str, now: float) -> Iterator[None]:
        """Report an exception and continue: after a crash, the next owner would fail on the same input."""
        try:
            yield
        except Exception as error:
            self.report_error(topic, error, now)

    def report_error(self, topic: str, error: Exception, now: float) -> None:
        # The error's message is left out, since it may quote an event.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        description = f"has input that {self.name} cannot process ({cause})"
        self.input_monitor.report_loss(topic, description, now, now if self.carries_spend else None)

    async def close(self) -> None:
        """Stop background tasks. A final checkpoint follows if the worker still holds the lease."""

    def get_event_stats(self) -> tuple[int, float | None]:
        """Return the number of accepted events, and the processing time of the last one."""
        return 0, None

    def read_envelopes(self, input_partition: InputPartition, fetch: Fetch) -> Iterator[tuple[Envelope, bool]]:
        """Yield each envelope, except those of a stale epoch, with whether it starts a new epoch of its source."""
        for record in fetch.records:
            if (envelope := parse_envelope(record.value)) is None:
                description, now = f"has a record that is not an envelope, at offset {record.offset}", fetch.fetched_at
                self.input_monitor.report_loss(
                    input_partition.topic, description, now, now if self.carries_spend else None
                )
                continue
            latest_epoch = self.metadata.rows.get(f"epoch/{envelope.source}", 0)
            if envelope.epoch > latest_epoch:
                self.metadata.put(f"epoch/{envelope.source}", envelope.epoch)
            if envelope.epoch >= latest_epoch:
                yield envelope, envelope.epoch > latest_epoch
        input_partition.mark_processed(fetch.next_offset, fetch.records[-1].timestamp / 1000 if fetch.records else 0)

    def send_envelopes(
        self, topic: str, partition: int, items: Iterable[bytes], is_lagging: bool = False, watermark: float = 0
    ) -> None:
        """Send `items` in one or more envelopes. Only the last carries `watermark`."""
        batches, partition_count = list(split_into_batches(items)), self.context.topics.partition_counts[topic]
        for batch in batches:
            batch_watermark = watermark if batch is batches[-1] else 0
            envelope = Envelope(
                self.name, batch, self.context.epoch, is_lagging, batch_watermark, partition_count=partition_count
            )
            self.context.publisher.send_bytes(topic, None, encode_msgpack(envelope), partition)

    def publish_history(self, entry: HistoryEntry) -> None:
        self.context.publisher.send_bytes(self.context.topics.history, entry.id, entry.model_dump_json().encode(), 0)

    def _report_state_loss(self, now: float, spend_since: float | None) -> None:
        description = "has lost its checkpoints; the state is rebuilt from the input that Kafka still retains"
        self.input_monitor.report_loss(self.context.topics.state[self.kind], description, now, spend_since)


class DetectionStage(Stage):
    """A stage whose processor emits alerts and commands. `output` and `clock` outlive a reconfiguration."""

    carries_spend = True

    def __init__(self, context: StageContext, config: Config) -> None:
        super().__init__(context, config)
        self.output = OutputCollector()
        self.clock = InputClock()
        self._was_lagging = False
        self._next_snapshot_at = 0.0

    def list_firing_alerts(self) -> Iterable[Alert | None]:
        raise NotImplementedError

    def uses_processing_time(self, alert: Alert) -> bool:
        """Whether `alert` is evaluated on processing time, and so is not late even while the stage is lagging."""
        return False

    def build_processor(self) -> None:
        """Create the processor, with empty tables, for `self.config`."""
        raise NotImplementedError

    def apply_config(self, config: Config, now: float) -> None:
        self.prepare_snapshot()
        previous_tables, self.config = self.tables, config
        self.build_processor()
        for name, table in self.tables.items():
            if table is not previous_tables[name]:
                table.rows.update(previous_tables[name].rows)
                previous_tables[name].collect_changes()
                table.changed.update(previous_tables[name].changed)
        self.rebuild_indexes(now)

    def publish_output(self, now: float, is_lagging: bool) -> None:
        """Publish the processor's output. The delivery stage gets only a copy of a command, and so cannot delay it."""
        context, output, delivery_items = self.context, self.output, []
        for record in output.records:
            with self.isolate_errors(context.topics.inputs[self.kind][0], now):
                if isinstance(record, Alert):
                    delivery_items.append(self._publish_alert(record, is_lagging))
                else:
                    context.publisher.send_record(context.topics.control, record.id, record)
                    self.publish_history(build_engine_entry(record, context.status_store.commands))
                    if record.command != "resume":
                        delivery_items.append(encode_json(CommandMessage(record)))
                context.metrics.count_record(record, now)
        output.records.clear()
        for (key_prefix, key), status_record in output.status_updates.items():
            with self.isolate_errors(context.topics.inputs[self.kind][0], now):
                context.publisher.publish_status(context.topics.status, key_prefix, key, status_record)
        output.status_updates.clear()
        if now >= self._next_snapshot_at and not is_lagging:
            delivery_items += self._encode_firing_snapshot(now)
        if delivery_items or is_lagging != self._was_lagging:
            self.send_envelopes(context.topics.delivery, 0, delivery_items, is_lagging)
        self._was_lagging = is_lagging

    def _publish_alert(self, alert: Alert, is_lagging: bool) -> bytes:
        """Write `alert` to the alerts topic, and return its message for the delivery stage."""
        message = AlertMessage(alert, is_lagging and not self.uses_processing_time(alert), in_snapshot=alert.repeats)
        if len(item := encode_json(message)) > _MAX_ALERT_BYTES:
            message.alert = alert.model_copy(update={"evidence": {}, "summary": truncate_text(alert.summary, 1000)})
            item = encode_json(message)
        self.context.publisher.send_record(self.context.topics.alerts, alert.fingerprint, message.alert)
        return item

    def _encode_firing_snapshot(self, now: float) -> list[bytes]:
        # The first snapshot is delayed: a new owner must first reprocess the input after the last checkpoint.
        is_first, self._next_snapshot_at = not self._next_snapshot_at, now + _SNAPSHOT_INTERVAL_S
        if is_first:
            self._next_snapshot_at = now + _SNAPSHOT_INTERVAL_S / 6
            return []
        fingerprints = [alert.fingerprint for alert in self.list_firing_alerts() if alert]
        return [encode_json(FiringSnapshot(fingerprints))] if len(fingerprints) <= _MAX_SNAPSHOT_FINGERPRINTS else []
