"""The routing sections: `route:`, `inhibit_rules:`, `receivers:` and related settings."""

import re
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from haltwire.schemas.matchers import Matcher, Matchers, parse_matchers
from haltwire.schemas.records import Severity
from haltwire.schemas.settings.base import Duration, NameList, Settings, has_unset_variable
from haltwire.schemas.settings.receivers import Endpoint, Receiver, validate_http_url
from haltwire.schemas.settings.time_intervals import TimeInterval

Location = tuple[str | int, ...]

GROUP_BY_ALL = "..."
PLACEHOLDER = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")


def _validate_link_template(text: str) -> str:
    if re.search(r"\{\{|\}\}", PLACEHOLDER.sub("", text)) or re.search(r"\{\{\s*\.", text):
        raise ValueError("expected labels to be written like {{ task_id }}")
    if re.match(r"\s*\w+://[^/?#]*\{\{", text):
        raise ValueError("a label cannot be part of the host, because agents control label values")
    return validate_http_url(text)


def _validate_regexes(patterns: dict[str, str]) -> dict[str, str]:
    _combine_matchers([], {}, patterns)
    return patterns


def _combine_matchers(matchers: list[str], equal: dict[str, str], regexes: dict[str, str]) -> list[Matcher]:
    equality_matchers = [Matcher.from_parts(name, "=", value) for name, value in equal.items()]
    return (
        parse_matchers(matchers)
        + equality_matchers
        + [Matcher.from_parts(name, "=~", value) for name, value in regexes.items()]
    )


Regexes = Annotated[dict[str, str], AfterValidator(_validate_regexes)]


class Route(Settings):
    """Unset fields, except `continue` and the time intervals, are inherited from the parent route."""

    receiver: str | None = None
    matchers: Matchers = []
    match: dict[str, str] = {}
    match_re: Regexes = {}
    continue_: bool = Field(False, alias="continue")
    group_by: NameList | None = None
    group_wait: Duration | None = None
    group_interval: Annotated[Duration, Field(ge=0.001)] | None = None
    repeat_interval: Annotated[Duration, Field(ge=0.001)] | None = None
    mute_time_intervals: NameList = []
    """The route sends nothing during any of these."""
    active_time_intervals: NameList = []
    """The route sends only during one of these."""
    labels: dict[str, str] = {}
    """Merged with the parent's, and sent to webhooks as `routeLabels`. They affect neither matching nor grouping."""
    routes: list[Route] = []

    @property
    def conditions(self) -> list[Matcher]:
        return _combine_matchers(self.matchers, self.match, self.match_re)

    def iterate_routes(self, location: Location) -> Iterator[tuple[Location, Route]]:
        yield location, self
        for index, child in enumerate(self.routes):
            yield from child.iterate_routes((*location, "routes", index))

    @field_validator("group_by")
    @classmethod
    def _validate_group_by(cls, names: list[str] | None) -> list[str] | None:
        if names and GROUP_BY_ALL in names and len(names) > 1:
            raise ValueError("'...' groups by every label and cannot be mixed with names")
        return names


class InhibitRule(Settings):
    name: str | None = Field(None, max_length=100)
    """Shown as the reason why an alert was not sent."""
    source_matchers: Matchers = []
    source_match: dict[str, str] = {}
    source_match_re: Regexes = {}
    target_matchers: Matchers = []
    target_match: dict[str, str] = {}
    target_match_re: Regexes = {}
    equal: NameList = []

    @property
    def source(self) -> list[Matcher]:
        return _combine_matchers(self.source_matchers, self.source_match, self.source_match_re)

    @property
    def target(self) -> list[Matcher]:
        return _combine_matchers(self.target_matchers, self.target_match, self.target_match_re)


class Heartbeat(Endpoint):
    interval: Duration = Field(60, gt=0)


class FleetSilence(Settings):
    after: Duration = Field(gt=0)
    severity: Severity = "critical"


class Routing(Settings):
    route: Route | None = None
    """Default: every receiver gets every alert."""
    inhibit_rules: list[InhibitRule] = []
    receivers: list[Receiver] = []
    time_intervals: list[TimeInterval] = []
    mute_time_intervals: list[TimeInterval] = []
    """Alertmanager's former name for `time_intervals`."""
    external_url: Annotated[str, AfterValidator(lambda url: validate_http_url(url).rstrip("/"))] | None = None
    """The web console's URL, for links in notifications."""
    links: dict[Annotated[str, Field(max_length=50)], Annotated[str, AfterValidator(_validate_link_template)]] = Field(
        {}, max_length=5
    )
    """Titles and URL templates, such as `Runbook: https://wiki.example/{{ alertname }}`."""
    heartbeat: Heartbeat | None = None
    """A dead man's switch that is called periodically while the engine is healthy."""
    fleet_silence: FleetSilence | None = None
    """Raise `fleet_silent` when no agent has sent an event for this long."""

    def get_missing_variables(self) -> dict[str, list[str]]:
        """Return, by receiver, the unset variables because of which a destination is disabled."""
        return {item.name: list(item.missing_variables) for item in self.receivers if item.missing_variables}

    @model_validator(mode="after")
    def _validate_routes(self) -> Self:
        if errors := list(self._find_routing_errors()):
            raise ValidationError.from_exception_data(
                type(self).__name__,
                [
                    {"type": "value_error", "loc": location, "input": None, "ctx": {"error": message}}
                    for location, message in errors
                ],
                hide_input=True,
            )
        return self

    def _find_routing_errors(self) -> Iterator[tuple[Location, str]]:
        names = [receiver.name for receiver in self.receivers]
        for index, name in enumerate(names):
            if name in names[:index]:
                yield ("receivers", index, "name"), f"the name {name} is used twice"
        interval_names = []
        for section in ("time_intervals", "mute_time_intervals"):
            for index, interval in enumerate(getattr(self, section)):
                if interval.name in interval_names:
                    yield (section, index, "name"), f"the name {interval.name} is used twice"
                interval_names.append(interval.name)
        if not self.route:
            return
        if self.route.receiver is None:
            yield ("route",), "the root route requires a receiver"
        if self.route.conditions or self.route.continue_:
            yield ("route",), "the root route matches every alert; put matchers and continue under routes"
        for location, route in self.route.iterate_routes(("route",)):
            for key in ("mute_time_intervals", "active_time_intervals"):
                for name in getattr(route, key):
                    if route is self.route:
                        yield (*location, key), "the root route cannot have time intervals; put them under routes"
                    elif name not in interval_names:
                        yield (*location, key), f"no time interval is named {name}; add it under time_intervals"
            if route.receiver is not None and route.receiver not in names and not has_unset_variable(route.receiver):
                yield (*location, "receiver"), f"no receiver is named {route.receiver}; add it under receivers"
