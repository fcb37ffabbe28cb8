"""The route tree, with Alertmanager's semantics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from haltwire.alerting.messages import DELIVERY_POLICIES
from haltwire.schemas.matchers import Matcher, matches_all
from haltwire.schemas.settings.receivers import IntegrationType
from haltwire.schemas.settings.routing import GROUP_BY_ALL, Route, Routing
from haltwire.schemas.settings.time_intervals import TimeInterval

_INHERITED_FIELDS = ("receiver", "group_by", "group_wait", "group_interval", "repeat_interval")


@dataclass(frozen=True, slots=True)
class RouteNode:
    """A route with its inherited settings resolved. The defaults are those of the root route."""

    path: str = "{}"
    """The matchers from the root to this node, in the format of Alertmanager's route key."""
    matchers: tuple[Matcher, ...] = ()
    continues: bool = False
    receiver: str | None = None
    group_by: list[str] | None = None
    """None selects the default labels."""
    group_wait: float = 0
    group_interval: float = 60
    repeat_interval: float = 4 * 3600
    labels: dict[str, str] = field(default_factory=dict)
    mute_intervals: tuple[TimeInterval, ...] = ()
    active_intervals: tuple[TimeInterval, ...] = ()
    children: tuple[RouteNode, ...] = ()

    def iterate_nodes(self) -> Iterator[RouteNode]:
        yield self
        for child in self.children:
            yield from child.iterate_nodes()

    def find_mute_reason(self, time: float) -> str | None:
        """Return why the route's time intervals mute it at `time`, or None if they do not."""
        if interval := next((interval for interval in self.mute_intervals if interval.contains_time(time)), None):
            return f"muted during the time interval {interval.name}"
        if self.active_intervals and not any(interval.contains_time(time) for interval in self.active_intervals):
            return f"muted outside the time interval {' or '.join(interval.name for interval in self.active_intervals)}"
        return None

    def match_routes(self, labels: Mapping[str, str]) -> list[RouteNode]:
        """Return the matching descendants, or this node if no child matches `labels`."""
        matched = [
            node
            for child, is_match in self.evaluate_children(labels)
            if is_match
            for node in child.match_routes(labels)
        ]
        return matched or [self]

    def evaluate_children(self, labels: Mapping[str, str]) -> Iterator[tuple[RouteNode, bool]]:
        """Yield each evaluated child in order, with whether it matches `labels`."""
        for child in self.children:
            is_match = matches_all(child.matchers, labels)
            yield child, is_match
            if is_match and not child.continues:
                return

    def select_group_labels(self, labels: Mapping[str, str], kind: IntegrationType | None = None) -> dict[str, str]:
        names = _get_default_group_by(labels, kind) if self.group_by is None else self.group_by
        return {name: labels[name] for name in sorted(labels if GROUP_BY_ALL in names else names) if labels.get(name)}


def _get_default_group_by(labels: Mapping[str, str], kind: IntegrationType | None) -> list[str]:
    """An alert that joins an acknowledged incident pages nobody.

    So a critical alert never joins a warning's incident, and each scope of a budget has its own.
    """
    names = ["alertname", "task_type"]
    if not (kind and DELIVERY_POLICIES[kind].tracks_incidents and labels.get("severity") == "critical"):
        return names
    return [GROUP_BY_ALL] if "budget" in labels and "task_id" not in labels else [*names, "severity", "budget"]


def build_route_tree(config: Routing) -> RouteNode:
    if config.route:
        intervals = {interval.name: interval for interval in config.time_intervals + config.mute_time_intervals}
        return _build_node(config.route, RouteNode(), "{}", intervals)
    return RouteNode(children=tuple(RouteNode(receiver=receiver.name, continues=True) for receiver in config.receivers))


def _build_node(route: Route, parent: RouteNode, path: str, intervals: Mapping[str, TimeInterval]) -> RouteNode:
    overrides = {name: value for name in _INHERITED_FIELDS if (value := getattr(route, name)) is not None}
    node = replace(
        parent,
        path=path,
        matchers=tuple(route.conditions),
        continues=route.continue_,
        labels=parent.labels | route.labels,
        mute_intervals=tuple(intervals[name] for name in route.mute_time_intervals),
        active_intervals=tuple(intervals[name] for name in route.active_time_intervals),
        **overrides,
    )
    children = (
        _build_node(child, node, f"{path}/{{{','.join(sorted(map(str, child.conditions)))}}}", intervals)
        for child in route.routes
    )
    return replace(node, children=tuple(children))
