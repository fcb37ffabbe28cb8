import random
from itertools import repeat

import msgspec
import pytest
from pydantic import BaseModel

from benchmarks.failure_rate import generate_alert_indexes, measure_detection_delays
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.failure_rate import FailureRate
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.schemas.config import Config
from tests.support.events import get_offset_s, make_end, run_replay


def make_ends(*phases, failure_outcome="failed", seed=0, task_type="price", make_fields=lambda rng, is_regression: {}):
    """Return one end per second. Each phase is a task count and the failures per 20 tasks, evenly spaced."""
    rng, events = random.Random(seed), []
    for task_count, failures_per_20 in phases:
        for number in range(task_count):
            is_failure = number * failures_per_20 % 20 < failures_per_20
            fields = make_fields(rng, is_failure and failures_per_20 > 1 and number % 20 > 0)
            outcome = failure_outcome if is_failure else "success"
            events.append(make_end(f"{task_type}{len(events)}", len(events), outcome, task_type=task_type, **fields))
    return events


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.2, 0.5])
def test_steady_rate_has_under_one_false_alert_per_100_000_tasks(rate):
    assert len(list(generate_alert_indexes(repeat(rate, 300_000), seed=7))) < 3


def test_increase_from_5_to_30_percent_is_detected_within_60_tasks_at_p90():
    detection_delays = measure_detection_delays(0.05, 0.3, baseline_count=400)
    assert detection_delays[len(detection_delays) * 9 // 10] <= 60
    assert detection_delays[-1] < 200


@pytest.mark.parametrize("failure_outcome", ["failed", "timeout", "loop", "empty", "hallucination"])
def test_failure_rate_fires_once_and_resolves_on_recovery(failure_outcome):
    result = run_replay(make_ends((300, 1), (500, 6), (100, 1), failure_outcome=failure_outcome))
    (alert,), (resolved,) = result.get_firing("failure_rate"), result.get_resolved("failure_rate")
    assert 300 < get_offset_s(alert) <= 360
    assert 800 < get_offset_s(resolved) < 900
    assert alert.labels == {"task_type": "price"}
    assert alert.evidence["outcomes"] == {failure_outcome: len(alert.evidence["tasks"])}
    assert alert.evidence["baseline_rate"] == pytest.approx(0.05, abs=0.005)
    assert resolved.fingerprint == alert.fingerprint


def test_failure_rate_fires_again_for_second_incident():
    assert len(run_replay(make_ends((300, 1), (80, 6), (200, 1), (80, 6))).get_firing("failure_rate")) == 2


def test_failure_rate_detects_small_increase():
    assert len(run_replay(make_ends((1000, 1), (1000, 3))).get_firing("failure_rate")) == 1


@pytest.mark.parametrize(
    "phases", [[(20, 0), (10, 20)], [(500, 0), (3, 20), (100, 0)], [(600, 12)], [(600, 16)], [(300, 8), (300, 1)]]
)
def test_failure_rate_ignores_small_samples_and_non_increasing_rates(phases):
    assert run_replay(make_ends(*phases)).get_firing("failure_rate") == []


@pytest.mark.parametrize("outcome", ["degraded", "aborted", "halted"])
def test_degraded_and_stopped_outcomes_are_not_failures(outcome):
    assert run_replay(make_ends((300, 1), (100, 20), failure_outcome=outcome)).get_firing("failure_rate") == []


def test_halted_tasks_do_not_resolve_failure_rate():
    halted_ends = [make_end(f"h{number}", 400, "halted", task_type="price") for number in range(200)]
    result = run_replay(make_ends((300, 1), (60, 6)) + halted_ends)
    assert (len(result.get_firing("failure_rate")), result.get_resolved()) == (1, [])


def test_failure_rate_baseline_is_per_task_type():
    events = make_ends((300, 1), (60, 8)) + make_ends((360, 8), task_type="hard")
    result = run_replay(sorted(events, key=lambda event: event["time"]))
    assert [alert.labels["task_type"] for alert in result.get_firing("failure_rate")] == ["price"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["version", "site", "model"])
def test_failure_rate_reports_label_correlated_with_failures(name, seed):
    def make_fields(rng, is_regression):
        values = {label: rng.choice("abcd") for label in ("version", "site", "model")} | (
            {name: "d"} if is_regression else {}
        )
        labels = {"version": values["version"], "team": "all", "order": str(rng.random())}
        return {"labels": labels, "url": f"https://{values['site']}/", "model": values["model"], "cost_usd": 0.01}

    (alert,) = run_replay(make_ends((300, 1), (60, 6), seed=seed, make_fields=make_fields)).get_firing("failure_rate")
    assert alert.summary.endswith(f"The failures share {name}=d")
    assert alert.labels == {"task_type": "price", name: "d"}


def test_failure_rate_reports_version_common_to_all_new_tasks():
    events = make_ends((300, 1), (60, 6))
    for number, event in enumerate(events):
        event["labels"] = {"version": "1.9" if number < 300 else "2.0"}
    (alert,) = run_replay(events).get_firing("failure_rate")
    assert alert.evidence["shared"] == {"version": "2.0"}


def test_elevated_rate_becomes_baseline_after_accept_after():
    events = make_ends((300, 1), (3000, 6))
    result = run_replay(events, {"detectors": {"failure_rate": {"accept_after": "10m"}}})
    assert len(result.get_firing("failure_rate")) == 1
    assert "30% failures as their baseline" in result.get_resolved("failure_rate")[0].summary


def send_outcomes(detector, outcomes, historic=False):
    for number, outcome in enumerate(outcomes):
        labels = {"order": f"order-{number}"}
        detector.on_task_ended(
            TaskEnded("price", number, f"{historic}{number}", "", labels, historic, outcome, 1, ""), number
        )


def test_historic_alert_fires_again_on_live_failures():
    context = DetectionContext(Config())
    detector = FailureRate("failure_rate", context)
    send_outcomes(detector, ["success"] * 100 + ["failed"] * 20, historic=True)
    send_outcomes(detector, ["failed"] * 20)
    assert [alert.historic for alert in context.output.records] == [True, False]


def test_failure_rate_state_is_bounded_and_serializable_with_unique_labels():
    detector = FailureRate("failure_rate", DetectionContext(Config()))
    send_outcomes(detector, ["success", "success", "failed"] * 10_000)
    (state,) = detector.table.rows.values()
    encoded = msgspec.msgpack.encode(state, enc_hook=BaseModel.model_dump)
    assert len(encoded) < 2000
    assert msgspec.msgpack.decode(encoded, type=detector.table.value_type) == state


def test_failure_rate_fires_for_type_whose_tasks_all_fail_or_are_halted():
    events = [make_end(str(number), number, "failed" if number % 4 else "halted") for number in range(100)]
    assert [get_offset_s(alert) for alert in run_replay(events).get_firing("failure_rate")] == [39]


def test_failure_rate_fires_for_type_that_never_worked_and_resolves_when_it_does():
    result = run_replay(make_ends((200, 20), (40, 0)))
    (alert,) = result.get_firing("failure_rate")
    assert "30 of the last 30 (100%)" in alert.summary
    assert [resolved.summary for resolved in result.get_resolved()] == ["Tasks of type price now succeed"]
