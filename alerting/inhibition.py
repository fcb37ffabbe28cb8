"""Inhibition: mutes target alerts while a matching source alert fires, with Alertmanager's semantics."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from haltwire.alerting.alert_store import AlertInstance
from haltwire.schemas.matchers import format_labels, matches_all
from haltwire.schemas.records import Alert
from haltwire.schemas.settings.routing import InhibitRule
from haltwire.schemas.status_records import Mute

# An alert with `resolves=False` counts as firing for this long, Alertmanager's default `resolve_timeout`.
RESOLVE_TIMEOUT_S = 300

type _InstanceIndex = defaultdict[tuple[str, ...], dict[int, AlertInstance]]


class _IndexedRule:
    """One rule's sources and targets, indexed by their `equal` label values so that no update scans all alerts."""

    def __init__(self, name: str, rule: InhibitRule) -> None:
        self._name = name
        self._source, self._target, self._equal = rule.source, rule.target, rule.equal
        self._sources: _InstanceIndex = defaultdict(dict)
        self._two_sided: _InstanceIndex = defaultdict(dict)
        self._targets: _InstanceIndex = defaultdict(dict)

    def update_indexes(self, instance: AlertInstance, is_present: bool) -> list[AlertInstance]:
        """Add or remove `instance`. Return the targets whose inhibition may have changed."""
        values = self._get_equal_values(instance)
        if is_target := self._is_target(instance):
            _update_index(self._targets, values, instance, is_present)
        if not matches_all(self._source, instance.labels):
            return []
        sources = self._two_sided if is_target else self._sources
        had_sources = values in sources
        _update_index(sources, values, instance, is_present)
        return list(self._targets.get(values, {}).values()) if had_sources != (values in sources) else []

    def find_mute(self, instance: AlertInstance) -> Mute | None:
        values = self._get_equal_values(instance)
        if instance.sequence_number not in self._targets.get(values, ()):
            return None
        sources = self._sources.get(values)
        # Alerts that match both sides do not inhibit each other.
        if not sources and instance.sequence_number not in self._two_sided.get(values, ()):
            sources = self._two_sided.get(values)
        if not sources:
            return None
        source = next(iter(sources.values())).alert
        return Mute(kind="inhibited", by=source.fingerprint, reason=self._describe_source(source, values))

    def _describe_source(self, source: Alert, values: tuple[str, ...]) -> str:
        equal_labels = dict(zip(self._equal, values, strict=True))
        equal_labels_text = f" with the same {format_labels(equal_labels)}" if values else ""
        return f"inhibited by {source.name}{equal_labels_text} ({self._name})"

    def _is_target(self, instance: AlertInstance) -> bool:
        return matches_all(self._target, instance.labels)

    def _get_equal_values(self, instance: AlertInstance) -> tuple[str, ...]:
        return tuple(instance.labels.get(name, "") for name in self._equal)


class _DependencyRule(_IndexedRule):
    """A dependency's alert inhibits each alert whose evidence names that dependency under `retrying`."""

    def __init__(self) -> None:
        super().__init__("built in", InhibitRule(source_match={"alertname": "dependency_failing"}))

    def _is_target(self, instance: AlertInstance) -> bool:
        return "retrying" in instance.alert.evidence

    def _get_equal_values(self, instance: AlertInstance) -> tuple[str, ...]:
        labels = instance.alert.evidence.get("retrying", instance.labels)
        return labels.get("action", ""), labels.get("model", "")

    def _describe_source(self, source: Alert, values: tuple[str, ...]) -> str:
        return f"inhibited by {source.name} for {format_labels(source.labels)}, which the task is retrying"


# A sign-in page causes both alerts, and `identical_results` is the more specific.
_SIGN_IN_PAGE_RULE = InhibitRule(
    source_match={"alertname": "identical_results"},
    target_match={"alertname": "extraction_drop"},
    equal=["task_type", "site"],
)


def _update_index(index: _InstanceIndex, values: tuple[str, ...], instance: AlertInstance, is_present: bool) -> None:
    if is_present:
        index[values][instance.sequence_number] = instance
    else:
        index[values].pop(instance.sequence_number, None)
        if not index[values]:
            del index[values]


class Inhibitor:
    """Evaluates the configured and the built-in inhibit rules.

    Calls `update_mute` for each alert whose inhibition may have changed.
    """

    def __init__(self, rules: Iterable[InhibitRule], update_mute: Callable[[AlertInstance, float], None]) -> None:
        self._rules = [_IndexedRule(rule.name or f"inhibit_rules[{index}]", rule) for index, rule in enumerate(rules)]
        self._has_configured_rules = bool(self._rules)
        self._rules += [_DependencyRule(), _IndexedRule("built in", _SIGN_IN_PAGE_RULE)]
        self._update_mute = update_mute
        self._expiry_queue: deque[AlertInstance] = deque()

    def add_instance(self, instance: AlertInstance, now: float, *, skip_updates: bool = False) -> None:
        if not instance.alert.resolves and (self._has_configured_rules or "retrying" in instance.alert.evidence):
            self._expiry_queue.append(instance)
        targets = self._update_indexes(instance, is_present=True)
        for target in () if skip_updates else targets:
            self._update_mute(target, now)

    def remove_instance(self, instance: AlertInstance, now: float) -> None:
        for target in self._update_indexes(instance, is_present=False):
            self._update_mute(target, now)

    def find_mute(self, instance: AlertInstance) -> Mute | None:
        return next(filter(None, (rule.find_mute(instance) for rule in self._rules)), None)

    @property
    def next_deadline(self) -> float:
        return self._expiry_queue[0].received_at + RESOLVE_TIMEOUT_S if self._expiry_queue else math.inf

    def advance_time(self, now: float) -> None:
        while self.next_deadline <= now:
            self.remove_instance(self._expiry_queue.popleft(), now)

    def _update_indexes(self, instance: AlertInstance, *, is_present: bool) -> list[AlertInstance]:
        return [target for rule in self._rules for target in rule.update_indexes(instance, is_present)]
