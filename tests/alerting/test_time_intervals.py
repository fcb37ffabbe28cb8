import json
import subprocess
from datetime import datetime

import pytest
from pydantic import ValidationError

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.config.loader import load_yaml
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.settings.routing import Routing
from haltwire.schemas.settings.time_intervals import TimePeriod
from tests.alerting.test_dispatcher import HOUR_S, Timeline
from tests.support.alerts import T0, build_alert, build_routing, build_tiered_config
from tests.support.programs import require_program


def build_times(start, end):
    return {"times": [{"start_time": start, "end_time": end}]}


def build_config(key, period):
    """T0 is 09:00 UTC on a Monday."""
    config = build_tiered_config()
    for route in config["route"]["routes"]:
        route[key] = ["window"]
    return config | {"time_intervals": [{"name": "window", "time_intervals": [period]}]}


MUTED_FROM_10_TO_16 = build_config("mute_time_intervals", build_times("10:00", "16:00"))


@pytest.mark.parametrize(
    ("period", "inside", "outside"),
    [
        (build_times("09:00", "17:00"), ["2026-06-01T09:00", "2026-06-01T16:59:59"], ["2026-06-01T17:00"]),
        (build_times(1020, "24:00"), ["2026-06-01T17:00", "2026-06-01T23:59:59"], ["2026-06-02T00:00"]),
        ({"weekdays": ["Monday:friday", "sunday"]}, ["2026-06-05T12:00", "2026-06-07T12:00"], ["2026-06-06T12:00"]),
        ({"days_of_month": ["-2:-1"]}, ["2028-02-28T12:00", "2028-02-29T12:00"], ["2028-03-29T12:00"]),
        ({"days_of_month": ["30:31"]}, ["2026-04-30T12:00"], ["2026-02-28T12:00"]),
        ({"months": ["may:7"], "years": [2026]}, ["2026-07-31T12:00"], ["2026-08-01T12:00", "2027-06-01T12:00"]),
        ({"weekdays": ["monday"], "location": "Asia/Tokyo"}, ["2026-05-31T15:00"], ["2026-06-01T15:00"]),
        (build_times("09:00", "10:00") | {"location": "Europe/Berlin"}, ["2026-03-29T07:00"], ["2026-03-28T07:00"]),
    ],
)
def test_time_period_contains_times_that_match_every_field(period, inside, outside):
    contains = TimePeriod.model_validate(period).contains_time
    assert [time for time in inside + outside if contains(datetime.fromisoformat(f"{time}Z").timestamp())] == inside


def test_time_period_validation_matches_amtool(tmp_path):
    values = {
        "weekdays": ["sunday:saturday", "saturday:sunday", "mon", "1", "Friday"],
        "days_of_month": ["0", "32", "-31", "-32", "1:-1", "-3:5", "29:-1", "27:-1", "5:1", "-1:-3", "1:2:3"],
        "months": ["november:february", "1:december", "smarch"],
        "years": ["2030", "2031:2030"],
    }
    periods = [{key: [value]} for key in values for value in values[key]] + [{"location": "Mars/Olympus"}]
    periods += [build_times(*ends.split()) for ends in ("00:00 24:00", "22:00 06:00", "09:00 09:00", "09:00 24:01")]
    path = tmp_path / "alertmanager.yml"
    for period in periods:
        config = {"route": {"receiver": "r"}, "receivers": [{"name": "r"}]}
        path.write_text(json.dumps(config | {"time_intervals": [{"name": "i", "time_intervals": [period]}]}))
        if subprocess.run([require_program("amtool"), "check-config", path], capture_output=True).returncode:
            with pytest.raises(ConfigError, match=r"time_intervals\[0\]\.time_intervals\[0\]"):
                load_yaml(path, Routing)
        else:
            load_yaml(path, Routing)


def test_unquoted_times_are_read_as_times_of_day(tmp_path):
    path = tmp_path / "haltwire.yaml"
    path.write_text(
        "mute_time_intervals:\n- name: a\n  time_intervals:\n  - times:\n    - start_time: 09:00\n      end_time: 17:00"
    )
    [times] = load_yaml(path, Routing).mute_time_intervals[0].time_intervals[0].times
    assert (times.start_time, times.end_time) == (9 * 60, 17 * 60)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"time_intervals": []}, "no time interval is named window"),
        ({"mute_time_intervals": [{"name": "window"}]}, "the name window is used twice"),
        ({"route": {"receiver": "chat", "active_time_intervals": ["window"]}}, "the root route cannot have"),
    ],
)
def test_routing_rejects_invalid_interval_references(sections, message):
    with pytest.raises(ValidationError, match=message):
        build_routing(MUTED_FROM_10_TO_16, **sections)


@pytest.mark.parametrize(
    "config", [MUTED_FROM_10_TO_16, build_config("active_time_intervals", build_times("16:00", "17:00"))]
)
def test_muted_route_sends_only_what_still_fires_when_the_mute_ends(config):
    timeline = Timeline(config)
    lasting, brief = (timeline.fire_alert(2 * HOUR_S + 20, task_id=task_id) for task_id in "ab")
    timeline.resolve_alert(3 * HOUR_S, brief)
    assert "time interval window" in timeline.get_status(lasting).deliveries[0].reason
    assert timeline.get_sent(8 * HOUR_S) == [(7 * HOUR_S + 20, "firing", 1)]


def test_paged_incident_resolves_during_a_mute():
    timeline = Timeline(MUTED_FROM_10_TO_16)
    paged = timeline.fire_alert(0, severity="critical", task_id="a")
    timeline.fire_alert(2 * HOUR_S, severity="critical", task_id="b")
    timeline.resolve_alert(3 * HOUR_S, paged)
    assert timeline.get_sent(6 * HOUR_S, "pager") == [(0, "firing", 1), (3 * HOUR_S + 60, "resolved", 1)]


def test_reminder_waits_for_the_end_of_a_mute():
    timeline = Timeline(MUTED_FROM_10_TO_16)
    timeline.fire_alert(0)
    assert timeline.get_sent(8 * HOUR_S) == [(0, "firing", 1), (7 * HOUR_S, "firing", 1)]


def test_child_route_does_not_inherit_time_intervals():
    config = build_config("mute_time_intervals", {})
    config["route"]["routes"][1]["routes"] = [{"matchers": ["team=search"], "group_by": ["team"]}]
    timeline = Timeline(config)
    timeline.fire_alert(0, team="search")
    timeline.fire_alert(1, team="mail")
    assert timeline.get_sent(HOUR_S) == [(0, "firing", 1)]


def test_final_flush_terminates_for_a_route_that_is_always_muted():
    dispatcher = Dispatcher(build_routing(build_config("mute_time_intervals", {})))
    dispatcher.process_alert(build_alert(), T0)
    assert dispatcher.simulate_delivery(T0, is_final=True) == []
