"""The delivery stage: consumes alerts and operator requests, sends notifications, and publishes each alert's status.

It has one partition, so grouping, muting and the receivers' rate limits are exact for any number of workers.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.alerting.operator_alerts import build_command_alerts
from haltwire.schemas.config import Config
from haltwire.schemas.delivery_requests import DeliveryRequest
from haltwire.schemas.status_records import AlertStatus, ReceiverHealth
from haltwire.state.table import Table
from haltwire.streams.runtime.envelopes import (
    AlertMessage,
    CommandMessage,
    DeliveryInput,
    Envelope,
    FiringSnapshot,
    OperatorMessage,
)
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.runtime.serialization import get_json_decoder
from haltwire.streams.stages.base import IDLE_INTERVAL_S, LAG_THRESHOLD_S, Stage, StageContext
from haltwire.streams.stages.delivery_workers import DeliveryWorkers
from haltwire.streams.stages.limit_history import build_limit_entries, describe_limits
from haltwire.streams.stages.liveness import LivenessMonitor

_NO_SNAPSHOT_SUFFIX = "/off-roll"  # appended to the origin of an alert that no `FiringSnapshot` may resolve

_request_adapter: TypeAdapter[DeliveryRequest] = TypeAdapter(DeliveryRequest)


class DeliveryStage(Stage):
    kind = "delivery"

    def __init__(self, context: StageContext, config: Config) -> None:
        super().__init__(context, config)
        (self._input_partition,) = self.input_partitions.values()
        self._dispatcher = Dispatcher(config)
        self._delivery_workers = DeliveryWorkers(context, config, self._dispatcher, self._publish_changes)
        self._liveness_monitor = LivenessMonitor(context, config)
        self._published_health: dict[str, ReceiverHealth] = {}
        self._has_caught_up = self._is_reading_backlog = False
        self._started_at = self._next_maintenance_at = 0.0
        self._commands_version = -1

    @property
    def tables(self) -> Mapping[str, Table[Any]]:
        return {**self._dispatcher.tables, "facts": self.metadata}

    def rebuild_indexes(self, now: float) -> None:
        self._started_at = now
        if "first_start" not in self.metadata.rows:
            self.metadata.put("first_start", now)
        self._dispatcher.rebuild_indexes()
        self._record_limit_changes(now)

    def apply_config(self, config: Config, now: float) -> None:
        self.config = config
        self._dispatcher.apply_config(config)
        self._delivery_workers.apply_config(config)
        self._liveness_monitor.apply_config(config)
        self._record_limit_changes(now)
        self._publish_changes(now)

    def process_fetch(self, input_partition: InputPartition, fetch: Fetch, now: float) -> None:
        self._is_reading_backlog = bool(fetch.records) and fetch.records[0].timestamp / 1000 < now - LAG_THRESHOLD_S
        for envelope, _ in self.read_envelopes(input_partition, fetch):
            self._update_lagging_sources(envelope)
            for item in envelope.items:
                with self.isolate_errors(input_partition.topic, now):
                    self._process_message(get_json_decoder(DeliveryInput).decode(item), envelope.source, now)

    def process_pending(self, now: float) -> float:
        # A new owner catches up first: the backlog may silence or resolve an alert whose notification is due.
        if not self._has_caught_up and (self._input_partition.is_caught_up or now > self._started_at + LAG_THRESHOLD_S):
            self._has_caught_up = True
            self._dispatcher.reconcile_status(self.context.status_store.get_all(AlertStatus))
        topic, delay_s = self._input_partition.topic, IDLE_INTERVAL_S
        if self._has_caught_up:
            with self.isolate_errors(topic, now):
                if now >= self._next_maintenance_at:
                    self._next_maintenance_at = now + IDLE_INTERVAL_S / 2  # due at each idle call, despite jitter
                    self._run_maintenance(now)
                if self._dispatcher.next_deadline <= now:
                    self._dispatcher.advance_time(now)
                delay_s = min(IDLE_INTERVAL_S, max(0, self._dispatcher.next_deadline - now))
            with self.isolate_errors(topic, now):
                self._delivery_workers.start_workers()
        with self.isolate_errors(topic, now):
            self._publish_changes(now)
        return delay_s

    async def close(self) -> None:
        self.context.metrics.pending_messages.clear()
        await self._liveness_monitor.close()
        await self._delivery_workers.close()

    def _process_message(self, message: DeliveryInput, source: str, now: float) -> None:
        match message:
            case AlertMessage():
                origin = source if message.in_snapshot else source + _NO_SNAPSHOT_SUFFIX
                is_late = message.late or self._is_reading_backlog
                self._dispatcher.process_alert(message.alert, now, origin, is_late=is_late)
            case CommandMessage():
                self._dispatcher.process_command(message.command, now)
            case FiringSnapshot():
                self._dispatcher.reconcile_firing(source, message.fingerprints, now)
            case OperatorMessage():
                self._dispatcher.process_request(_request_adapter.validate_json(bytes(message.request)), now)

    def _update_lagging_sources(self, envelope: Envelope) -> None:
        lagging_sources = self.metadata.rows.get("sources_behind", [])
        if envelope.is_lagging != (envelope.source in lagging_sources):
            self.metadata.put("sources_behind", sorted({*lagging_sources} ^ {envelope.source}))

    def _run_maintenance(self, now: float) -> None:
        if self._input_partition.is_caught_up or not self._is_reading_backlog:
            lagging_sources = self.metadata.rows.get("sources_behind", [])
            lagging_origins = {source + suffix for source in lagging_sources for suffix in ("", _NO_SNAPSHOT_SUFFIX)}
            self._dispatcher.release_deferred(now, lagging_origins)
        self._liveness_monitor.check_liveness(now)
        if self.config.fleet_silence:
            last_event_at = self._liveness_monitor.last_event_at or self.metadata.rows["first_start"]
            if self._liveness_monitor.is_caught_up(now) or now < last_event_at + self.config.fleet_silence.after:
                self._dispatcher.check_fleet_silence(last_event_at, now)
        self._publish_receiver_health()
        if (commands := self.context.status_store.commands).version != self._commands_version:
            self._commands_version = commands.version
            for alert in build_command_alerts(commands, now):
                self._dispatcher.emit_alert(alert, now)

    def _record_limit_changes(self, now: float) -> None:
        limits = describe_limits(self.config)
        for entry in build_limit_entries(self.metadata.rows.get("limits", limits), limits, now):
            self.publish_history(entry)
        if limits != self.metadata.rows.get("limits"):
            self.metadata.put("limits", limits)

    def _publish_receiver_health(self) -> None:
        context, health = self.context, {record.key: record for record in self._dispatcher.list_receiver_health()}
        # The first comparison is with the status store, which may list receivers that have since been removed.
        published_health = self._published_health or context.status_store.get_all(ReceiverHealth)
        for key in health.keys() | published_health.keys():
            if health.get(key) != published_health.get(key):
                context.publisher.publish_status(context.topics.status, ReceiverHealth.key_prefix, key, health.get(key))
        if health != self._published_health:
            context.metrics.pending_messages.clear()
            for record in health.values():
                context.metrics.pending_messages.labels(record.receiver, record.kind).set(record.owed)
        self._published_health = health

    def _publish_changes(self, now: float) -> None:
        """Called after every change, so that no checkpoint includes a change that has not been published."""
        context = self.context
        for alert in self._dispatcher.drain_emitted_alerts():
            context.publisher.send_record(context.topics.alerts, alert.fingerprint, alert)
            context.metrics.count_record(alert, now)
        for record_type, key, record in self._dispatcher.drain_status_changes():
            context.publisher.publish_status(context.topics.status, record_type.key_prefix, key, record)
