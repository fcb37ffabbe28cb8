"""Builds the messages of the queued groups, and applies the result of each attempt to send one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from haltwire.alerting import internal_alerts
from haltwire.alerting.actions import ActionLog
from haltwire.alerting.alert_store import AlertInstance
from haltwire.alerting.groups import GroupScheduler
from haltwire.alerting.messages import DELIVERY_POLICIES, DeliveryFailure, Message, build_digest
from haltwire.alerting.notification_group import NotificationGroup
from haltwire.alerting.outbox import Outbox
from haltwire.alerting.redaction import redact_alert
from haltwire.alerting.router import Router
from haltwire.schemas.records import Alert, Notification
from haltwire.schemas.settings.receivers import Destination, PagerDuty
from haltwire.state.table import Table

DELAYED_AFTER_S = 300
REMOVED_DESTINATION_TIMEOUT_S = 3600  # retry limit for a destination that was removed from the configuration


class Notifier:
    """Calls `emit_alert` with each alert about a failed delivery."""

    def __init__(
        self, router: Router, groups: GroupScheduler, outbox: Outbox, emit_alert: Callable[[Alert, float], None]
    ) -> None:
        self.actions = ActionLog()
        self.secret_sources = Table(dict[str, str])
        """Each PagerDuty key's variable or file reference, from which another worker can rebuild its destination."""
        self._router, self._groups, self._outbox, self._emit_alert = router, groups, outbox, emit_alert
        self._removed_destinations: dict[str, Destination] = {}
        """By identity, for resolving their open incidents. They hold secrets, so they are kept in memory only."""

    def apply_router(self, router: Router) -> None:
        """Keep the state of a removed destination only while a group references it."""
        referenced_identities = {group.identity for group in self._groups.table.rows.values()}
        known, self._router = self._removed_destinations | self._router.destinations, router
        self._removed_destinations = {identity: known[identity] for identity in referenced_identities & known.keys()}
        for table in (self.secret_sources, self._outbox.states):
            for identity in table.rows.keys() - referenced_identities - router.destinations.keys():
                table.pop(identity)
        for identity, destination in router.destinations.items():
            if isinstance(destination, PagerDuty) and destination.sources:
                self.secret_sources.put(identity, destination.sources)

    def pop_message(self, identity: str, now: float) -> tuple[Message, Destination | None] | None:
        messages = self._build_messages(self._outbox.pop_groups(identity, self._groups.table), now)
        if not messages:
            return None
        destination = self._router.find_destination(messages[0].receiver, identity)
        destination = destination or self._removed_destinations.get(identity)
        return build_digest(messages) if len(messages) > 1 else messages[0], destination

    def record_attempt(self, groups: list[NotificationGroup], failure: DeliveryFailure | None, now: float) -> None:
        """`groups` are those of one message, so they have the same destination."""
        first_group = groups[0]
        state = self._outbox.record_attempt(first_group.identity, first_group.kind, failure, now)
        if failure is None or failure.is_partial:
            for group in groups:
                self._groups.complete_notification(group, None, now)
        elif self._router.find_destination(first_group.receiver, first_group.identity):
            for group in groups:
                self._record_failure(group, failure, now, is_final=failure.is_permanent)
        else:
            for group in groups:
                self._record_removed_destination_failure(group, failure, now)
            return
        if failure and (failure.is_permanent or now - (state.failing_since or now) >= DELAYED_AFTER_S):
            self._emit_alert(internal_alerts.build_delivery_failure_alert(first_group, failure, now), now)

    def simulate_pending(self, now: float) -> list[Notification]:
        """Complete every queued notification as if it were accepted."""
        notifications, groups = [], self._groups.table.rows
        while identities := self._outbox.pending_destinations:
            queued_groups = [groups[key] for key in self._outbox.drain_queue(identities[0])]
            for message in self._build_messages(queued_groups, now):
                group = groups[message.group_keys[0]]
                self._groups.complete_notification(group, None, message.time)
                if not (message.cause == "reminder" and DELIVERY_POLICIES[group.kind].refresh_interval_s):
                    notifications.append(message.build_notification())
        return notifications

    def _record_failure(
        self, group: NotificationGroup, failure: DeliveryFailure, now: float, *, is_final: bool
    ) -> None:
        if is_final:
            self._groups.complete_notification(group, failure, now)
        else:
            self._groups.schedule_retry(group, failure, now)

    def _record_removed_destination_failure(
        self, group: NotificationGroup, failure: DeliveryFailure, now: float
    ) -> None:
        """The group's alerts are already rerouted, so retries only serve to resolve an open incident."""
        has_timed_out = now - group.require_pending().time >= REMOVED_DESTINATION_TIMEOUT_S
        is_final = failure.is_permanent or has_timed_out or not group.has_delivered
        if is_final and group.has_delivered and DELIVERY_POLICIES[group.kind].tracks_incidents:
            self._emit_alert(internal_alerts.build_incident_left_open_alert(group, failure, now), now)
        self._record_failure(group, failure, now, is_final=is_final)

    def _build_messages(self, groups: list[NotificationGroup], now: float) -> list[Message]:
        messages = []
        for group in groups:
            destination = self._router.find_destination(group.receiver, group.identity)
            prepare_alert = partial(_prepare_alert, self.actions, bool(destination and destination.include_content))
            if message := self._groups.build_message(group, prepare_alert):
                messages.append(
                    replace(message, route_labels=self._router.get_route_labels(group.route, group.receiver))
                )
            else:
                self._groups.complete_notification(group, None, now)
        return messages


def _prepare_alert(actions: ActionLog, include_content: bool, instance: AlertInstance, alert: Alert) -> Alert:
    if commands := actions.list_commands(instance):
        alert = alert.model_copy(update={"evidence": {**alert.evidence, "commands": commands}})
    return alert if include_content else redact_alert(alert, instance.alert.evidence)
