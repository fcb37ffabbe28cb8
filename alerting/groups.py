"""Group membership, and the schedule on which each group is flushed.

A group has at most one pending notification and is not flushed again until that one completes. This orders a trigger
before its resolve, and bounds the backlog during an outage. Membership is stored in the alert instances, so a group's
row has constant size in an alert storm.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from haltwire.alerting.alert_store import AlertInstance, AlertStore, DeliveryState
from haltwire.alerting.messages import DELIVERY_POLICIES, SEVERITY_RANK, DeliveryFailure, Message, NotificationCause
from haltwire.alerting.notification_group import NotificationGroup, PendingNotification
from haltwire.alerting.router import RouteTarget
from haltwire.schemas.records import Alert, AlertState
from haltwire.schemas.settings.receivers import IntegrationType
from haltwire.schemas.status_records import DeliveryOutcome
from haltwire.state.table import Table
from haltwire.state.timers import TimerQueue

MAX_GROUPS = 10_000  # above this, new alerts share one group per route and destination


@dataclass(slots=True)
class _MembersByState:
    """A group's members, partitioned by notification state."""

    new: list[AlertInstance] = field(default_factory=list)
    notified: list[AlertInstance] = field(default_factory=list)
    resolved: list[AlertInstance] = field(default_factory=list)
    due_times: list[float] = field(default_factory=list)
    """Those of the members whose firing or resolution is delayed."""


class GroupScheduler:
    """Maintains group membership and flush timers. Calls `enqueue_group` when a group has a notification to send.

    `find_mute_reason` returns why time intervals mute a group at a time, or None.
    """

    def __init__(
        self,
        store: AlertStore,
        enqueue_group: Callable[[NotificationGroup], None],
        find_mute_reason: Callable[[NotificationGroup, float], str | None],
    ) -> None:
        self._find_mute_reason = find_mute_reason
        self.table = Table(NotificationGroup)
        self._store = store
        self._enqueue_group = enqueue_group
        self.rebuild_indexes()

    def rebuild_indexes(self) -> None:
        self._members: dict[str, dict[int, AlertInstance]] = {key: {} for key in self.table.rows}
        for instance in self._store.list_instances():
            for group, _ in self._list_memberships(instance):
                self._members[group.key][instance.sequence_number] = instance
        self._timers = TimerQueue(
            {key: group.flush_at for key, group in self.table.rows.items() if group.flush_at is not None}
        )

    @property
    def next_deadline(self) -> float:
        return self._timers.next_deadline

    def assign_targets(self, instance: AlertInstance, targets: Iterable[RouteTarget], now: float) -> None:
        """Make `instance` a member of the groups of `targets`.

        It also stays in each group that has notified it, so that its resolution reaches the same destination.
        """
        unassigned = {target.group_key: target for target in map(self._apply_group_limit, targets)}
        unrouted = [(key, delivery) for key, delivery in instance.deliveries.items() if key not in unassigned]
        routed_keys = {key for key, delivery in instance.deliveries.items() if delivery.is_routed}
        if unassigned.keys() != routed_keys or unrouted:
            self._store.mark_changed(instance)
        for key in unassigned.keys() & instance.deliveries.keys():
            self._update_delivery(instance.deliveries[key], unassigned.pop(key), now)
        for key, delivery in unrouted:
            if delivery.is_notified:
                equivalent_target = next(
                    (target for target in unassigned.values() if target.identity == delivery.identity), None
                )
                delivery.is_routed = bool(equivalent_target and unassigned.pop(equivalent_target.group_key))
            else:
                if delivery.is_member:
                    self._remove_member(self.table.rows[key], instance, now)
                del instance.deliveries[key]
        for target in unassigned.values():
            self._add_member(instance, target, now)
        self._store.complete_if_delivered(instance, now)

    def handle_unmute(self, instance: AlertInstance, now: float) -> None:
        """Flush at the next tick, not at `now`: an inhibited alert often resolves just after its source."""
        for group, _ in self._list_memberships(instance):
            self._schedule_flush(group, group.get_next_tick(now))

    def handle_halt(self, instance: AlertInstance, now: float) -> None:
        """A halt often follows the first notification, and a halted task may never report the end that resolves it."""
        for group, delivery in self._list_memberships(instance):
            if delivery.is_notified:
                group.needs_update = True
                self.table.touch(group.key)
                self._schedule_flush(group, group.get_next_tick(now))

    def flush_due_groups(self, instance: AlertInstance, now: float) -> None:
        for group, _ in self._list_memberships(instance):
            if group.flush_at is not None and group.flush_at <= now:
                self._flush_group(group, now)

    def handle_resolution(self, instance: AlertInstance, now: float) -> None:
        for group, delivery in self._list_memberships(instance):
            is_withheld = instance.mute or now < instance.get_due_time(is_notified=False)
            if delivery.is_notified or (group.has_notified and delivery.outcome == "grouped" and not is_withheld):
                self._schedule_flush(group, group.get_next_tick(now))
                continue
            if instance.mute:
                self._record_outcome(instance, delivery, instance.mute.kind, instance.mute.reason, now)
            elif delivery.outcome == "grouped":
                reason = "resolved while its task was retrying" if is_withheld else "resolved within group_wait"
                self._record_outcome(instance, delivery, "skipped", reason, now)
            self._remove_member(group, instance, now)

    def drop_instance(self, instance: AlertInstance, reason: str, now: float) -> None:
        for group, delivery in self._list_memberships(instance):
            self._record_outcome(instance, delivery, "skipped", reason, now)
            self._remove_member(group, instance, now)

    def advance_time(self, now: float, *, send_reminders: bool = True) -> None:
        while timer := self._timers.pop_due(now):
            _, key = timer
            self._flush_group(self.table.rows[key], now, send_reminders=send_reminders)

    def build_message(
        self, group: NotificationGroup, prepare_alert: Callable[[AlertInstance, Alert], Alert]
    ) -> Message | None:
        """Return None if the message would be empty, as when a queued reminder's alerts were silenced.

        `prepare_alert` converts an instance's firing or resolved record to the one that is sent.
        """
        pending = group.require_pending()
        message = Message(
            group.receiver, [group.key], pending.status, pending.cause, pending.time, group.route, group.labels,
            group.timers.interval_s,
        )  # fmt: skip
        expires_alerts = DELIVERY_POLICIES[group.kind].refresh_interval_s is not None
        for instance in self._members[group.key].values():
            delivery = instance.deliveries[group.key]
            if delivery.pending_status == "firing":
                message.new.append(prepare_alert(instance, instance.alert))
            elif delivery.pending_status == "resolved" and instance.resolution:
                message.resolved.append(prepare_alert(instance, instance.resolution))
                if not delivery.is_notified:
                    message.transient_alerts.append(prepare_alert(instance, instance.alert))
            elif delivery.is_notified and (expires_alerts or not instance.mute):
                message.ongoing.append(prepare_alert(instance, instance.alert))
        if DELIVERY_POLICIES[group.kind].tracks_incidents:
            return message if message.firing or pending.status == "resolved" else None
        return message if message.firing else replace(message, status="resolved") if message.resolved else None

    def schedule_retry(self, group: NotificationGroup, failure: DeliveryFailure, now: float) -> None:
        group.require_pending().attempt_count += 1
        self.table.touch(group.key)
        self._enqueue_group(group)
        for instance, delivery in self._list_pending_members(group):
            self._record_outcome(instance, delivery, "sending", f"will be tried again: {failure.reason}", now)

    def complete_notification(self, group: NotificationGroup, rejection: DeliveryFailure | None, now: float) -> None:
        """Complete the pending notification: accepted if `rejection` is None, otherwise permanently failed."""
        pending, included = group.require_pending(), self._list_pending_members(group)
        reason_suffix = f", with {len(included) - 1:,} more of its group" if len(included) > 1 else ""
        for instance, delivery in included:
            if rejection:
                self._record_outcome(instance, delivery, "refused", rejection.reason, now)
            elif delivery.pending_status == "firing":
                self._record_outcome(instance, delivery, "sent", pending.cause + reason_suffix, now)
            elif delivery.is_notified:
                self._record_outcome(instance, delivery, "resolved", "its resolution was sent" + reason_suffix, now)
            else:
                reason = "fired and resolved between two messages; sent as resolved" + reason_suffix
                self._record_outcome(instance, delivery, "resolved", reason, now)
            if delivery.pending_status == "resolved" or not instance.alert.resolves:
                self._remove_member(group, instance, now)
            elif rejection:
                delivery.is_notified = False  # the next notification includes it again
                if not delivery.is_routed:
                    self._remove_member(group, instance, now)
            delivery.pending_status = None
        may_be_delivered = not rejection or pending.attempt_count > 0
        opens_incident = may_be_delivered and any(instance.alert.resolves for instance, _ in included)
        group.has_open_incident = pending.status == "firing" and (group.has_open_incident or opens_incident)
        group.pending = None
        group.has_delivered |= not rejection
        self.table.touch(group.key)
        if pending.status == "resolved":
            group.has_notified = False
            self._flush_group(group, now)
        elif rejection and not self._has_changes(group):
            self._schedule_flush(group, max(group.reminder_at, group.get_next_tick(now)))
        else:
            self._schedule_flush(group, group.get_next_tick(now))

    def _has_changes(self, group: NotificationGroup) -> bool:
        members = self._members[group.key].values()
        return not members or any(
            instance.resolution or instance.deliveries[group.key].outcome == "grouped" for instance in members
        )

    def _flush_group(self, group: NotificationGroup, now: float, *, send_reminders: bool = True) -> None:
        self._cancel_flush(group)
        self.table.touch(group.key)
        mute_reason = self._find_mute_reason(group, now)
        policy, members = DELIVERY_POLICIES[group.kind], self._classify_members(group, mute_reason, now)
        is_closing = not members.notified and not any(instance.is_firing for instance in members.new)
        notified_flags = [instance.deliveries[group.key].is_notified for instance in members.resolved]
        closes_incident = policy.tracks_incidents and is_closing and group.has_open_incident
        if not group.send_resolved or (policy.tracks_incidents and not closes_incident):
            self._drop_resolved(group, members, now)
        needs_reminders = send_reminders and self._needs_reminders(group, members.notified, bool(mute_reason))
        is_muted = mute_reason or all(instance.mute for instance in members.notified)
        if closes_incident or (members.resolved and is_closing):
            self._create_notification(group, "all alerts resolved", _MembersByState(resolved=members.resolved), now)
        elif members.new:
            self._create_notification(
                group, "new alerts added" if group.has_notified else "first notification", members, now
            )
        elif members.resolved and not (all(notified_flags) and is_muted):
            self._create_notification(group, "some alerts resolved", members, now)
        elif needs_reminders and group.reminder_at <= now:
            self._create_notification(group, "reminder", members, now)
        elif needs_reminders:
            self._schedule_flush(group, group.reminder_at)
        elif not self._members[group.key]:
            self._cancel_flush(group)
            self.table.pop(group.key)
            del self._members[group.key]
        elif not members.notified:
            group.has_notified = False
        if due_time := min(members.due_times, default=0):
            self._schedule_flush(group, group.get_next_tick(due_time) if group.has_notified else due_time)
        if mute_reason and send_reminders and self._members.get(group.key):
            # A time interval can end only at a whole minute.
            self._schedule_flush(group, group.get_next_tick(now // 60 * 60 + 59.999))

    def _classify_members(self, group: NotificationGroup, mute_reason: str | None, now: float) -> _MembersByState:
        members = _MembersByState()
        self._merge_flaps(group, now)
        for instance in list(self._members[group.key].values()):
            delivery = instance.deliveries[group.key]
            if mute_reason and not delivery.is_notified:
                self._record_outcome(instance, delivery, "silenced", mute_reason, now)
                if not instance.is_firing:
                    self._remove_member(group, instance, now)
            elif not instance.mute and now < (due_time := instance.get_due_time(is_notified=delivery.is_notified)):
                members.due_times.append(due_time)
                members.notified += [instance] if delivery.is_notified else []
            elif instance.resolution:
                members.resolved.append(instance)
            elif delivery.is_notified:
                members.notified.append(instance)
            elif not instance.mute:
                members.new.append(instance)
            else:
                self._record_outcome(instance, delivery, instance.mute.kind, instance.mute.reason, now)
                if not instance.is_firing:
                    self._remove_member(group, instance, now)
        return members

    def _merge_flaps(self, group: NotificationGroup, now: float) -> None:
        """Merge an alert that resolved and fired again between two notifications, so that no resolution is sent."""
        resolved: dict[str, AlertInstance] = {}
        for instance in sorted(self._members[group.key].values(), key=lambda instance: instance.sequence_number):
            if resolved and instance.alert.resolves and (previous := resolved.pop(instance.alert.fingerprint, None)):
                if previous.deliveries[group.key].is_notified:
                    delivery = instance.deliveries[group.key]
                    delivery.is_notified = True
                    self._record_outcome(instance, delivery, "sent", "fired again before its resolution was sent", now)
                self._remove_member(group, previous, now)
            if instance.resolution:
                resolved[instance.alert.fingerprint] = instance

    def _drop_resolved(self, group: NotificationGroup, members: _MembersByState, now: float) -> None:
        for instance in members.resolved:
            if not (delivery := instance.deliveries[group.key]).is_notified:
                self._record_outcome(instance, delivery, "skipped", "fired and resolved between two messages", now)
            self._remove_member(group, instance, now)
        members.resolved = []

    def _needs_reminders(self, group: NotificationGroup, notified: list[AlertInstance], is_route_muted: bool) -> bool:
        policy = DELIVERY_POLICIES[group.kind]
        if policy.refresh_interval_s:
            return bool(notified)
        return (
            policy.sends_reminders
            and not is_route_muted
            and any(
                instance.alert.repeats and not instance.mute and instance.deliveries[group.key].is_routed
                for instance in notified
            )
        )

    def _create_notification(
        self, group: NotificationGroup, cause: NotificationCause, members: _MembersByState, now: float
    ) -> None:
        changed = members.new + members.resolved
        for instance in changed:
            delivery = instance.deliveries[group.key]
            delivery.pending_status = "resolved" if instance.resolution else "firing"
            delivery.is_notified |= not instance.resolution
            self._record_outcome(instance, delivery, "sending", cause, now)
        severity_rank = max((SEVERITY_RANK[member.alert.severity] for member in changed or members.notified), default=0)
        status: AlertState = "resolved" if cause == "all alerts resolved" else "firing"
        group.pending = PendingNotification(status=status, cause=cause, time=now, severity_rank=severity_rank)
        self._cancel_flush(group)
        group.interval_start = group.get_next_tick(now) - group.timers.interval_s if group.has_notified else now
        group.has_notified, group.needs_update = True, False
        self._enqueue_group(group)

    def _apply_group_limit(self, target: RouteTarget) -> RouteTarget:
        is_within_limit = len(self.table.rows) < MAX_GROUPS or target.group_key in self.table.rows
        return target if is_within_limit else target.clear_group_labels()

    def _add_member(self, instance: AlertInstance, target: RouteTarget, now: float) -> None:
        delivery = instance.deliveries[target.group_key] = DeliveryState(
            receiver=target.receiver, kind=target.kind, identity=target.identity, route=target.route,
            group=target.labels, outcome="grouped", reason="waits for its group's next message", time=now,
        )  # fmt: skip
        if target.kind is None:
            delivery.is_member = False
            self._record_outcome(instance, delivery, "skipped", "this receiver sends nothing", now)
            return
        group = self.table.rows.get(target.group_key) or self._create_group(target, target.kind, now)
        self._members[group.key][instance.sequence_number] = instance
        if instance.mute:
            self._record_outcome(instance, delivery, instance.mute.kind, instance.mute.reason, now)
        # `group_wait` starts at the alert's event time, so consumer lag does not extend it.
        wait_ends_at = min(instance.alert.time.timestamp(), now) + group.timers.wait_s
        self._schedule_flush(
            group, group.get_next_tick(now) if group.has_notified or instance.mute else max(wait_ends_at, now)
        )

    def _create_group(self, target: RouteTarget, kind: IntegrationType, now: float) -> NotificationGroup:
        self._members[target.group_key] = {}
        group = NotificationGroup(
            key=target.group_key, receiver=target.receiver, kind=kind, identity=target.identity, route=target.route,
            labels=target.labels, timers=target.timers, send_resolved=target.send_resolved, interval_start=now,
        )  # fmt: skip
        return self.table.put(target.group_key, group)

    def _update_delivery(self, delivery: DeliveryState, target: RouteTarget, now: float) -> None:
        group = self.table.rows.get(target.group_key)
        settings = (target.timers, target.send_resolved)
        if group and ((group.timers, group.send_resolved) != settings or not delivery.is_routed):
            group.timers, group.send_resolved = settings
            self.table.touch(group.key)
            self._schedule_flush(group, group.get_next_tick(now))
        delivery.is_routed = True

    def _remove_member(self, group: NotificationGroup, instance: AlertInstance, now: float) -> None:
        instance.deliveries[group.key].is_member = False
        del self._members[group.key][instance.sequence_number]
        if not self._members[group.key]:
            self._schedule_flush(group, group.get_next_tick(now))
        self._store.mark_changed(instance)
        self._store.complete_if_delivered(instance, now)

    def _schedule_flush(self, group: NotificationGroup, time: float) -> None:
        if group.pending is None and (group.flush_at is None or time < group.flush_at):
            group.flush_at = time
            self.table.touch(group.key)
            self._timers.reschedule_timer(group.key, time)

    def _cancel_flush(self, group: NotificationGroup) -> None:
        group.flush_at = None
        self._timers.cancel_timer(group.key)

    def _record_outcome(
        self, instance: AlertInstance, delivery: DeliveryState, outcome: DeliveryOutcome, reason: str, now: float
    ) -> None:
        if (delivery.outcome, delivery.reason) != (outcome, reason):
            delivery.outcome, delivery.reason, delivery.time = outcome, reason, now
            self._store.mark_changed(instance)

    def _list_memberships(self, instance: AlertInstance) -> list[tuple[NotificationGroup, DeliveryState]]:
        return [(self.table.rows[key], delivery) for key, delivery in instance.deliveries.items() if delivery.is_member]

    def _list_pending_members(self, group: NotificationGroup) -> list[tuple[AlertInstance, DeliveryState]]:
        return [
            (instance, delivery)
            for instance in self._members[group.key].values()
            if (delivery := instance.deliveries[group.key]).pending_status
        ]
