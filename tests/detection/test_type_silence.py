import pytest

from tests.support.events import T0, get_offset_s, make_end, make_start, run_replay
from tests.support.stages import InMemoryStages

HOUR, DAY = 3600, 86400  # offset 0 is a Monday at 09:00 UTC
CONFIG = {"fleet_silence": {"after": "30m"}, "detectors": {"stall": "off"}}


def make_fleet(job_times, end_s, other_times=None):
    """Return a task of the type `job` at each of `job_times`, and one of another type every 20 minutes."""
    events = [make_start(f"job{time}", time, task_type="job") for time in job_times]
    events += [make_end(f"chat{time}", time, task_type="chat") for time in other_times or range(7, end_s, 1200)]
    return sorted(events, key=lambda event: event["time"])


def list_transitions(events, config=CONFIG):
    alerts = run_replay(events, config).get_records("alert")
    return [(alert.labels.get("task_type"), alert.status, int(get_offset_s(alert) // HOUR)) for alert in alerts]


def list_office_times(day_count):
    return [day * DAY + time for day in range(day_count) if day % 7 < 5 for time in range(0, 8 * HOUR + 1, 1200)]


def test_job_that_stops_fires_and_resolves_at_next_start():
    events = make_fleet([*range(0, 2 * HOUR, 300), 5 * HOUR], 6 * HOUR)
    assert list_transitions(events) == [("job", "firing", 2), ("job", "resolved", 5)]
    assert list_transitions(events, {"detectors": {"stall": "off"}}) == []


def test_nights_and_weekends_are_quiet_and_missed_monday_fires():
    assert list_transitions(make_fleet(list_office_times(14), 15 * DAY)) == [("job", "firing", 14 * 24 + 2)]


def test_nightly_job_fires_on_day_that_it_misses():
    events = make_fleet([day * DAY + 17 * HOUR for day in range(10)], 12 * DAY)
    assert list_transitions(events) == [("job", "firing", 10 * 24 + 23)]


@pytest.mark.parametrize("job_times", [[0, 300, 600], [0, 100, 900, 1000, 2500, 2600, 4000, 5900, 6000, 6400, 7000]])
def test_type_that_never_started_regularly_is_quiet(job_times):
    assert list_transitions(make_fleet(job_times, DAY)) == []


def test_silence_of_whole_fleet_is_one_alert():
    other_times = [*range(7, 2 * HOUR, 600), *range(5 * HOUR, 6 * HOUR, 600)]
    events = make_fleet([*range(0, 2 * HOUR, 300), *range(5 * HOUR + 240, 6 * HOUR, 300)], 0, other_times)
    assert list_transitions(events) == [(None, "firing", 2), (None, "resolved", 5)]


def test_stages_fire_once_across_restores():
    stages = InMemoryStages(CONFIG, T0)
    for event in make_fleet(range(0, HOUR, 300), 3 * HOUR):
        stages.run_rounds(event["time"] - stages.now, rounds=3)
        stages.produce_events([event])
        for stage_key in list(stages.stages):
            stages.save_checkpoint(stage_key)
            stages.restart_stage(stage_key)
        stages.run_rounds(5, rounds=4)
    assert [record["labels"] for record in stages.read_output_records()] == [{"task_type": "job"}]
