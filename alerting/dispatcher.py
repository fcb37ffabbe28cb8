"""Turns alerts into pending notifications. It does no I/O and takes the time as an argument.

An alert is deduplicated (alert_store), checked for muting (silences, inhibition), routed (router) and grouped (groups).
A group with changes creates a pending notification, which is queued for its destination (outbox) and then becomes a
message (notifier).
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from haltwire.alerting import alert_store, internal_alerts
from haltwire.alerting.alert_store import AlertInstance, AlertStore
from haltwire.alerting.groups import GroupScheduler
from haltwire.alerting.inhibition import RESOLVE_TIMEOUT_S, Inhibitor
from haltwire.alerting.messages import DeliveryFailure, Message
from haltwire.alerting.notification_group import NotificationGroup
from haltwire.alerting.notifier import Notifier
from haltwire.alerting.outbox import Outbox
from haltwire.alerting.router import Router
from haltwire.alerting.silences import SilenceStore
from haltwire.common.commands import get_scope_task_id
from haltwire.schemas.delivery_requests import DeliveryRequest, ExpireSilence, ResolveAlert
from haltwire.schemas.records import Alert, Command, Notification
from haltwire.schemas.settings.receivers import Destination
from haltwire.schemas.settings.routing import Routing
from haltwire.schemas.status_records import AlertStatus, ReceiverHealth, Silence, StatusRecord
from haltwire.state.table import Table

STALE_AFTER_S = 3600  # a deferred alert older than this is skipped unless it is firing or critical
MAX_DEFERRAL_S = 30

_INTERNAL_ORIGIN = "delivery"  # the origin of alerts that the dispatcher emits


class Dispatcher:
    def __init__(self, config: Routing) -> None:
        self._store = AlertStore()
        self._silences = SilenceStore()
        self._clock = Table(float)
        self.outbox = Outbox()
        self._router = Router(config)
        self._groups = GroupScheduler(self._store, self.outbox.enqueue_group, self._find_mute_reason)
        self._notifier = Notifier(self._router, self._groups, self.outbox, self.emit_alert)
        self.secret_sources = self._notifier.secret_sources
        self.tables: dict[str, Table[Any]] = {
            "alerts": self._store.instances,
            "seen": self._store.seen_ids,
            "silences": self._silences.table,
            "groups": self._groups.table,
            "lines": self.outbox.states,
            "sources": self.secret_sources,
            "clock": self._clock,
            "actions": self._notifier.actions.table,
        }
        self.next_deadline = math.inf
        """The earliest time at which `advance_time` has work to do."""
        self._deferred: dict[int, AlertInstance] = {}
        self._emitted_alerts: list[Alert] = []
        self.apply_config(config)

    def rebuild_indexes(self) -> None:
        """Rebuild the indexes from the tables, whose rows may have been written under another configuration."""
        self._store.rebuild_indexes()
        self._groups.rebuild_indexes()
        self.outbox.rebuild_queues(self._groups.table.rows.values())
        self._deferred = {
            instance.sequence_number: instance for instance in self._store.list_instances() if instance.is_deferred
        }
        self._silences.advance_time(self._now)
        self.apply_config(self._config)

    def apply_config(self, config: Routing) -> None:
        self._router, self._config, now = Router(config), config, self._now
        self._notifier.apply_router(self._router)
        for instance in [instance for instance in self._store.firing.values() if instance.origin == _INTERNAL_ORIGIN]:
            if not self._is_subject_configured(instance.alert):
                self._emit_resolution(instance, "No longer in the configuration.", now)
        instances = [
            instance
            for instance in self._store.list_instances()
            if not instance.resolution and not instance.alert.historic
        ]
        self._inhibitor = Inhibitor(config.inhibit_rules, self._update_mute)
        for instance in instances:
            if instance.is_firing or instance.received_at + RESOLVE_TIMEOUT_S > now:
                self._inhibitor.add_instance(instance, now, skip_updates=True)
        for instance in instances:
            if instance.completed_at is None:
                self._update_mute(instance, now)
                if not instance.is_deferred:
                    self._route_instance(instance, now)
        self._update_next_deadline(now)

    def process_alert(self, alert: Alert, now: float, origin: str = "", *, is_late: bool = False) -> None:
        """Process a firing or resolved record.

        `is_late` marks a record from a backlog, which may also contain its resolution. It is deferred until
        `release_deferred`.
        """
        current = self._store.firing.get(alert.fingerprint)
        if self._store.check_duplicate(alert.id, now) and not self._is_replayed_orphan(alert):
            return
        if alert.status == "resolved":
            if current:
                self._apply_resolution(current, alert, now)
            elif (latest := self._store.latest.get(alert.fingerprint)) and latest.resolution and alert.evidence:
                # It was resolved manually. Its source's resolution adds the task's final cost.
                latest.resolution = latest.resolution.model_copy(update={"evidence": alert.evidence})
                self._store.mark_changed(latest)
        elif current and alert.resolves:
            self._update_instance(current, alert, origin, now, is_late)
        else:
            if current:
                self._apply_resolution(current, current.alert.build_resolved(alert.time.timestamp()), now)
            self._process_instance(self._store.create_instance(alert, origin, now), now, is_late)
            self._enforce_limits(now)
        self._update_next_deadline(now)

    def process_command(self, command: Command, now: float) -> None:
        """Record a command that the engine has issued, for the notifications about its subject."""
        if self._notifier.actions.add_command(command) and command.command == "halt":
            for instance in self._store.list_firing_for_task(get_scope_task_id(command)):
                self._groups.handle_halt(instance, now)
            self._update_next_deadline(now)

    def emit_alert(self, alert: Alert, now: float) -> None:
        """Process an alert that the delivery stage has derived, unless it is firing or was already emitted."""
        if alert.fingerprint not in self._store.firing and alert.id not in self._store.seen_ids.rows:
            self._emitted_alerts.append(alert)
            self.process_alert(alert, now, _INTERNAL_ORIGIN)

    def release_deferred(self, now: float, lagging_origins: Collection[str] = ()) -> None:
        """Route the deferred alerts that are firing, critical or recent, and skip the rest.

        Alerts from `lagging_origins` stay deferred for up to `MAX_DEFERRAL_S`.
        """
        ready = [
            instance
            for instance in self._deferred.values()
            if instance.origin not in lagging_origins or now >= instance.received_at + MAX_DEFERRAL_S
        ]
        for instance in ready:
            is_stale = now - instance.alert.time.timestamp() > STALE_AFTER_S
            if is_stale and not instance.is_firing and instance.alert.severity != "critical":
                self._skip_deferred(instance, "found in a backlog, over an hour after it happened", now)
            else:
                del self._deferred[instance.sequence_number]
                instance.is_deferred = False
                self._store.mark_changed(instance)
                self._route_instance(instance, now)
            self._update_next_deadline(now)

    def reconcile_firing(self, origin: str, fingerprints: Collection[str], now: float) -> None:
        """Resolve the alerts of `origin` that are not in `fingerprints`: their resolution was lost or never sent."""
        firing_fingerprints = set(fingerprints)
        for instance in list(self._store.firing.values()):
            if instance.origin == origin and instance.alert.fingerprint not in firing_fingerprints:
                instance.is_orphaned = True
                self._emit_resolution(instance, "No longer holds.", now)
        self._update_next_deadline(now)

    def process_request(self, request: DeliveryRequest, now: float) -> None:
        match request:
            case Silence():
                self._silences.add_silence(request, now)
            case ExpireSilence():
                self._silences.expire_silence(request.id, request.author, now)
            case ResolveAlert() if instance := self._store.firing.get(request.fingerprint):
                self._emit_resolution(instance, f"Resolved by {request.author}: {request.reason}", now)
        self._advance_silences(now)
        self._update_next_deadline(now)

    def check_fleet_silence(self, last_event_at: float, now: float) -> None:
        """Fire or resolve `fleet_silent`. The caller must have consumed all events up to `now`."""
        if not (settings := self._config.fleet_silence):
            return
        if now >= last_event_at + settings.after:
            self.emit_alert(internal_alerts.build_fleet_silent_alert(settings, last_event_at), now)
        elif instance := self._store.firing.get(internal_alerts.FLEET_SILENT_FINGERPRINT):
            self._emit_resolution(instance, "Events are arriving again.", now)
            self._update_next_deadline(now)

    def advance_time(self, now: float) -> None:
        if self._silences.next_deadline <= now:
            self._advance_silences(now)
        self._inhibitor.advance_time(now)
        self._groups.advance_time(now)
        self._store.advance_time(now)
        self._update_next_deadline(now)

    def pop_message(self, identity: str, now: float) -> tuple[Message, Destination | None] | None:
        """Pop the next message for the ready destination `identity`. The caller must then call `record_attempt`."""
        next_delivery = self._notifier.pop_message(identity, now)
        self._update_next_deadline(now)
        return next_delivery

    def record_attempt(self, message: Message, failure: DeliveryFailure | None, now: float) -> None:
        groups = [self._groups.table.rows[key] for key in message.group_keys]
        self._notifier.record_attempt(groups, failure, now)
        for fingerprint in () if failure else internal_alerts.list_destination_fingerprints(groups[0].identity):
            if instance := self._store.firing.get(fingerprint):
                self._emit_resolution(instance, f"{groups[0].receiver} accepts messages again.", now)
        self._update_next_deadline(now)

    def simulate_delivery(self, now: float, is_final: bool = False) -> list[Notification]:
        """Advance to `now` as if every notification were accepted when due.

        With `is_final`, also flush the groups that are scheduled after `now`, without reminders.
        """
        notifications = self._simulate_pending()
        while self.next_deadline <= now:
            self.advance_time(self.next_deadline)
            notifications += self._simulate_pending()
        while is_final and self._groups.next_deadline < math.inf:
            self._groups.advance_time(self._groups.next_deadline, send_reminders=False)
            notifications += self._simulate_pending()
        self._store.changed_fingerprints.clear()
        self._update_next_deadline(now)
        return notifications

    def drain_emitted_alerts(self) -> list[Alert]:
        """Drain the firing and resolved records that the dispatcher created, for the alerts topic."""
        emitted, self._emitted_alerts = self._emitted_alerts, []
        return emitted

    def drain_status_changes(self) -> Iterator[tuple[type[StatusRecord], str, StatusRecord | None]]:
        """Drain the changed status records of alerts and silences. A None record is a deletion."""
        while self._store.changed_fingerprints:
            instance = self._store.latest.get(fingerprint := self._store.changed_fingerprints.pop())
            yield AlertStatus, fingerprint, instance.build_status() if instance else None
        while self._silences.changed_ids:
            yield Silence, (key := self._silences.changed_ids.pop()), self._silences.table.rows.get(key)

    def reconcile_status(self, published_statuses: Mapping[str, AlertStatus]) -> None:
        """Mark as stale the status records that are missing, or that a previous owner did not checkpoint."""
        self._store.changed_fingerprints.update(self._store.latest.keys() - published_statuses.keys())
        self._silences.changed_ids.update(self._silences.table.rows)
        for fingerprint, status in published_statuses.items():
            instance = self._store.latest.get(fingerprint)
            if instance is None or instance.is_firing != (status.state == "firing"):
                self._store.changed_fingerprints.add(fingerprint)

    def list_receiver_health(self) -> list[ReceiverHealth]:
        return [
            self.outbox.get_health(name, destination.kind, identity)
            for name, destinations in self._router.receivers.items()
            for identity, destination in destinations.items()
        ]

    def _process_instance(self, instance: AlertInstance, now: float, is_late: bool) -> None:
        if instance.alert.historic:
            instance.skip_reason = "historic: found in events from before the engine's first start"
            self._store.complete_if_delivered(instance, now)
            return
        self._inhibitor.add_instance(instance, now)
        self._update_mute(instance, now)
        if instance.is_deferred or (is_late and not instance.deliveries):
            instance.is_deferred = True
            instance.skip_reason = "deferred while a backlog is read, which may contain its resolution"
            self._deferred[instance.sequence_number] = instance
        else:
            self._route_instance(instance, now)

    def _update_instance(self, instance: AlertInstance, alert: Alert, origin: str, now: float, is_late: bool) -> None:
        if instance.alert.historic or not alert.historic:
            self._inhibitor.remove_instance(instance, now)
            instance.update_alert(alert, origin)
            self._store.mark_changed(instance)
            self._process_instance(instance, now, is_late)

    def _route_instance(self, instance: AlertInstance, now: float) -> None:
        if instance.origin == _INTERNAL_ORIGIN and (identity := instance.alert.labels.get("destination")):
            is_critical = instance.alert.severity == "critical"
            targets = self._router.match_targets_excluding(instance.labels, identity, use_fallback=is_critical)
        else:
            targets = self._router.match_targets(instance.labels)
        self._groups.assign_targets(instance, targets, now)
        instance.skip_reason = None if instance.deliveries else "no receiver to send it to"

    def _apply_resolution(self, instance: AlertInstance, resolution: Alert, now: float) -> None:
        # Flush due groups first, so that the result does not depend on batch boundaries.
        self._groups.flush_due_groups(instance, now)
        self._store.resolve_instance(instance, resolution.model_copy(update={"labels": instance.alert.labels}))
        self._inhibitor.remove_instance(instance, now)
        self._groups.handle_resolution(instance, now)
        if instance.is_deferred:
            self._skip_deferred(instance, "found in a backlog, and already over", now)
        self._store.complete_if_delivered(instance, now)

    def _skip_deferred(self, instance: AlertInstance, reason: str, now: float) -> None:
        del self._deferred[instance.sequence_number]
        instance.is_deferred, instance.skip_reason = False, reason
        self._store.complete_if_delivered(instance, now)

    def _is_replayed_orphan(self, alert: Alert) -> bool:
        """A restarted stage may omit an alert from its firing snapshot, then reprocess its events and re-emit it."""
        latest = self._store.latest.get(alert.fingerprint)
        return latest is not None and latest.is_orphaned and latest.alert.id == alert.id

    def _emit_resolution(self, instance: AlertInstance, summary: str, now: float) -> None:
        self._emitted_alerts.append(resolution := instance.alert.build_resolved(now, summary))
        self._apply_resolution(instance, resolution, now)

    def _update_mute(self, instance: AlertInstance, now: float) -> None:
        mute = self._silences.find_mute(instance) or self._inhibitor.find_mute(instance)
        if mute != instance.mute and instance.completed_at is None:
            instance.mute = mute
            self._store.mark_changed(instance)
            if not mute:
                self._groups.handle_unmute(instance, now)

    def _advance_silences(self, now: float) -> None:
        if self._silences.advance_time(now):
            for instance in [*self._store.firing.values(), *self._store.undelivered.values()]:
                if not instance.resolution:
                    self._update_mute(instance, now)

    def _enforce_limits(self, now: float) -> None:
        if len(self._store.firing) > alert_store.MAX_FIRING_ALERTS:
            oldest = next(iter(self._store.firing.values()))
            summary = f"Closed as the oldest of more than {alert_store.MAX_FIRING_ALERTS:,} firing alerts."
            self._emit_resolution(oldest, summary, now)
        while len(self._store.undelivered) > alert_store.MAX_UNDELIVERED_ALERTS:
            reason = f"dropped as the oldest of more than {alert_store.MAX_UNDELIVERED_ALERTS:,} undelivered alerts"
            if (oldest := next(iter(self._store.undelivered.values()))).is_deferred:
                self._skip_deferred(oldest, reason, now)
            self._groups.drop_instance(oldest, reason, now)

    def _is_subject_configured(self, alert: Alert) -> bool:
        identity = alert.labels.get("destination")
        return bool(self._router.find_destination("", identity) if identity else self._config.fleet_silence)

    def _find_mute_reason(self, group: NotificationGroup, time: float) -> str | None:
        return self._router.find_mute_reason(group.route, group.receiver, time)

    def _simulate_pending(self) -> list[Notification]:
        notifications = self._notifier.simulate_pending(self._now)
        self._update_next_deadline(self._now)
        return notifications

    @property
    def _now(self) -> float:
        """The maximum `now` passed to any method."""
        return self._clock.rows.get("now", 0)

    def _update_next_deadline(self, now: float) -> None:
        if now > self._now:
            self._clock.put("now", now)
        self.next_deadline = min(
            self._groups.next_deadline,
            self._silences.next_deadline,
            self._inhibitor.next_deadline,
            self._store.next_deadline,
        )
