"""Maps an alert's labels to route targets: one for each matching route and destination."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from haltwire.alerting.routes import RouteNode, build_route_tree
from haltwire.schemas.records import derive_id
from haltwire.schemas.settings.receivers import Destination, IntegrationType
from haltwire.schemas.settings.routing import Routing


class GroupTimers(NamedTuple):
    wait_s: float
    interval_s: float
    repeat_s: float


class RouteTarget(NamedTuple):
    group_key: str
    receiver: str
    kind: IntegrationType | None
    """None for a receiver with no destination."""
    identity: str
    route: str
    labels: dict[str, str]
    timers: GroupTimers
    send_resolved: bool

    def clear_group_labels(self) -> RouteTarget:
        return self._replace(group_key=_compute_group_key(self.route, self.receiver, self.identity), labels={})


class Router:
    def __init__(self, config: Routing) -> None:
        self._root = build_route_tree(config)
        self.receivers = {
            receiver.name: {destination.identity: destination for destination in receiver.destinations}
            for receiver in config.receivers
        }
        """Each receiver's destinations, by identity."""
        self.destinations = {key: value for receiver in self.receivers.values() for key, value in receiver.items()}
        self._nodes: defaultdict[tuple[str, str | None], list[RouteNode]] = defaultdict(list)
        """By path and receiver. Routes that are equal in both share their groups."""
        for node in self._root.iterate_nodes():
            self._nodes[node.path, node.receiver].append(node)

    def find_mute_reason(self, route: str, receiver: str, time: float) -> str | None:
        """Return why time intervals mute the groups of `route` at `time`, or None if they do not."""
        reasons = [node.find_mute_reason(time) for node in self._nodes.get((route, receiver), ())]
        return reasons[0] if reasons and all(reasons) else None

    def get_route_labels(self, route: str, receiver: str) -> dict[str, str]:
        return {name: value for node in self._nodes.get((route, receiver), ()) for name, value in node.labels.items()}

    def match_targets(self, labels: Mapping[str, str]) -> list[RouteTarget]:
        return [
            target
            for node in self._root.match_routes(labels)
            if node.receiver
            for target in self._build_targets(node, labels)
        ]

    def match_targets_excluding(
        self, labels: Mapping[str, str], identity: str, *, use_fallback: bool
    ) -> list[RouteTarget]:
        """Match the targets of an alert about destination `identity`, excluding that destination.

        With `use_fallback`, return the first other destination if the routes select none. A child route that explicitly
        selects a receiver with no destination disables the fallback.
        """
        all_targets = self.match_targets(labels)
        targets = [target for target in all_targets if target.identity != identity]
        if not use_fallback or any(target.kind or target.route != self._root.path for target in targets):
            return targets
        fallback_targets = (
            target for name in self.receivers for target in self._build_targets(RouteNode(receiver=name), labels)
        )
        return next(([target] for target in fallback_targets if target.kind and target.identity != identity), targets)

    def find_destination(self, receiver: str, identity: str) -> Destination | None:
        """Search `receiver` first and then all receivers, since it may have been renamed."""
        return self.receivers.get(receiver, {}).get(identity) or self.destinations.get(identity)

    def _build_targets(self, node: RouteNode, labels: Mapping[str, str]) -> list[RouteTarget]:
        receiver = node.receiver or ""
        timers = GroupTimers(node.group_wait, node.group_interval, node.repeat_interval)
        destinations: Mapping[str, Destination | None] = self.receivers.get(receiver) or {"": None}
        targets = []
        for identity, destination in destinations.items():
            kind, send_resolved = destination.kind if destination else None, getattr(destination, "send_resolved", True)
            group_labels = node.select_group_labels(labels, kind)
            key = _compute_group_key(node.path, receiver, identity, *group_labels.items())
            targets.append(RouteTarget(key, receiver, kind, identity, node.path, group_labels, timers, send_resolved))
        return targets


_compute_group_key = lru_cache(maxsize=1024)(derive_id)
