"""Stores each alert instance from its firing until `RETENTION_S` after its delivery completes."""

import math
from collections import OrderedDict
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from haltwire.schemas.matchers import get_matcher_labels
from haltwire.schemas.records import NOTIFICATION_DELAY_KEY, Alert, AlertState, to_datetime
from haltwire.schemas.settings.receivers import IntegrationType
from haltwire.schemas.status_records import AlertStatus, Delivery, DeliveryOutcome, Mute
from haltwire.state.table import Table

MAX_FIRING_ALERTS = 50_000
MAX_UNDELIVERED_ALERTS = 50_000  # non-firing alerts with a notification still to send
MAX_COMPLETED_ALERTS = 10_000  # non-firing alerts with no notification left to send
MAX_SEEN_IDS = 100_000
RETENTION_S = 3 * 86400


class StoredModel(BaseModel):
    """A row of a delivery checkpoint. A field's alias is its key in format 1, and must not change.

    Unknown keys are ignored, so renaming a field without an alias silently resets it to its default.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class DeliveryState(StoredModel):
    """The delivery state of one alert instance at one destination."""

    receiver: str
    kind: IntegrationType | None
    identity: str
    route: str
    group: dict[str, str]
    outcome: DeliveryOutcome
    reason: str
    time: float
    is_member: Annotated[bool, Field(alias="joined")] = True
    """Whether the alert is still a member of the group."""
    is_routed: Annotated[bool, Field(alias="routed")] = True
    """False once no route selects this destination. Only the alert's resolution is then sent to it."""
    is_notified: Annotated[bool, Field(alias="told")] = False
    """Whether the destination has received, or may have received, the firing notification."""
    pending_status: Annotated[AlertState | None, Field(alias="owed")] = None
    """The status of this alert in the group's pending notification."""


class AlertInstance(StoredModel):
    """One firing of an alert. Firing again after a resolution creates a new instance."""

    sequence_number: Annotated[int, Field(alias="number")]
    alert: Alert
    origin: str
    received_at: float
    resolution: Alert | None = None
    is_orphaned: Annotated[bool, Field(alias="orphaned")] = False
    """Whether it was resolved because its origin's firing snapshot omitted it."""
    is_deferred: Annotated[bool, Field(alias="held")] = False
    skip_reason: Annotated[str | None, Field(alias="unsent")] = None
    mute: Mute | None = None
    deliveries: Annotated[dict[str, DeliveryState], Field(alias="legs")] = {}
    """Keyed by group key."""
    completed_at: Annotated[float | None, Field(alias="retired_at")] = None

    @cached_property
    def labels(self) -> dict[str, str]:
        return get_matcher_labels(self.alert)

    @property
    def is_firing(self) -> bool:
        return self.alert.resolves and self.resolution is None

    def get_due_time(self, *, is_notified: bool) -> float:
        """Return when a destination may be sent the alert or, if it has been, the resolution. 0 is at once."""
        if not is_notified:
            delay_s: float = self.alert.evidence.get(NOTIFICATION_DELAY_KEY, 0)
            return delay_s and self.received_at + delay_s
        if self.resolution and (delay_s := self.resolution.evidence.get(NOTIFICATION_DELAY_KEY, 0)):
            return self.resolution.time.timestamp() + float(delay_s)
        return 0

    def update_alert(self, alert: Alert, origin: str) -> None:
        self.alert, self.origin = alert, origin
        self.__dict__.pop("labels", None)

    def build_status(self) -> AlertStatus:
        deliveries = [
            Delivery(
                receiver=delivery.receiver,
                kind=delivery.kind,
                route=delivery.route,
                group=delivery.group,
                outcome=delivery.outcome,
                reason=delivery.reason,
                time=to_datetime(delivery.time),
            )
            for delivery in self.deliveries.values()
        ]
        return AlertStatus(
            alert=self.alert,
            state="firing" if self.is_firing else "resolved" if self.resolution else "announced",
            resolution=self.resolution,
            mute=self.mute,
            deliveries=deliveries,
            unsent=self.skip_reason,
        )


class AlertStore:
    def __init__(self) -> None:
        self.instances = Table(AlertInstance)
        self.seen_ids = Table(float)
        self.changed_fingerprints: set[str] = set()
        """Fingerprints whose record in the status store is stale."""
        self.rebuild_indexes()

    def rebuild_indexes(self) -> None:
        instances = self.list_instances()
        self._last_sequence_number = instances[-1].sequence_number if instances else 0
        self.latest = {instance.alert.fingerprint: instance for instance in instances}
        self.firing = OrderedDict(
            (instance.alert.fingerprint, instance) for instance in instances if instance.is_firing
        )
        self._firing_by_task: dict[str, dict[str, None]] = {}
        for instance in self.firing.values():
            self._index_by_task(instance.alert)
        self.undelivered = OrderedDict(
            (instance.sequence_number, instance)
            for instance in instances
            if not instance.is_firing and instance.completed_at is None
        )
        completed = sorted(
            (instance for instance in instances if instance.completed_at is not None),
            key=lambda instance: instance.completed_at or 0,
        )
        self._completed = OrderedDict((instance.sequence_number, instance) for instance in completed)
        self._seen_order = OrderedDict.fromkeys(sorted(self.seen_ids.rows, key=self.seen_ids.rows.__getitem__))

    def list_instances(self) -> list[AlertInstance]:
        return sorted(self.instances.rows.values(), key=lambda instance: instance.sequence_number)

    def list_firing_for_task(self, task_id: str) -> list[AlertInstance]:
        return [self.firing[fingerprint] for fingerprint in self._firing_by_task.get(task_id, ())]

    def check_duplicate(self, record_id: str, now: float) -> bool:
        """Return whether `record_id` was seen before, and record it if not."""
        if record_id in self.seen_ids.rows:
            return True
        self.seen_ids.put(record_id, now)
        self._seen_order[record_id] = None
        if len(self._seen_order) > MAX_SEEN_IDS:
            self.seen_ids.pop(self._seen_order.popitem(last=False)[0])
        return False

    def create_instance(self, alert: Alert, origin: str, now: float) -> AlertInstance:
        self._last_sequence_number += 1
        instance = AlertInstance(
            sequence_number=self._last_sequence_number, alert=alert, origin=origin, received_at=now, deliveries={}
        )
        self.latest[alert.fingerprint] = self.instances.put(str(instance.sequence_number), instance)
        self.changed_fingerprints.add(alert.fingerprint)
        if alert.resolves:
            self.firing[alert.fingerprint] = instance
            self._index_by_task(alert)
        else:
            self.undelivered[instance.sequence_number] = instance
        return instance

    def resolve_instance(self, instance: AlertInstance, resolution: Alert) -> None:
        instance.resolution = resolution
        self.undelivered[instance.sequence_number] = self.firing.pop(instance.alert.fingerprint)
        if fingerprints := self._firing_by_task.get(task_id := instance.alert.labels.get("task_id", "")):
            fingerprints.pop(instance.alert.fingerprint, None)
            if not fingerprints:
                del self._firing_by_task[task_id]
        self.mark_changed(instance)

    def mark_changed(self, instance: AlertInstance) -> None:
        self.instances.touch(str(instance.sequence_number))
        self.changed_fingerprints.add(instance.alert.fingerprint)

    def complete_if_delivered(self, instance: AlertInstance, now: float) -> None:
        if (
            instance.sequence_number in self.undelivered
            and not instance.is_deferred
            and not any(delivery.is_member for delivery in instance.deliveries.values())
        ):
            instance.completed_at = now
            self._completed[instance.sequence_number] = self.undelivered.pop(instance.sequence_number)
            self.mark_changed(instance)
            if len(self._completed) > MAX_COMPLETED_ALERTS:
                self._evict_oldest()

    @property
    def next_deadline(self) -> float:
        oldest = next(iter(self._completed.values()), None)
        return (oldest.completed_at or 0) + RETENTION_S if oldest else math.inf

    def advance_time(self, now: float) -> None:
        while self.next_deadline <= now:
            self._evict_oldest()

    def _index_by_task(self, alert: Alert) -> None:
        if task_id := alert.labels.get("task_id"):
            self._firing_by_task.setdefault(task_id, {})[alert.fingerprint] = None

    def _evict_oldest(self) -> None:
        _, instance = self._completed.popitem(last=False)
        self.instances.pop(str(instance.sequence_number))
        if self.latest.get(instance.alert.fingerprint) is instance:
            del self.latest[instance.alert.fingerprint]
            self.changed_fingerprints.add(instance.alert.fingerprint)
