"""The limits that `loop` and `step_anomaly` learn for each task type, and the halts that depend on them."""

import random
from collections import deque

import pytest

from haltwire.detection.baselines.limits import (
    MIN_WINDOW,
    RunMeasures,
    compute_limits,
    extrapolate_limits,
)
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.loop_policy import Verdict, evaluate_sub_task_count
from haltwire.detection.fleet_processor import FleetProcessor
from haltwire.detection.task import Task
from haltwire.detection.task_processor import TaskProcessor
from haltwire.schemas.config import Config
from haltwire.schemas.detectors import StepAnomalySettings
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert, Command
from haltwire.schemas.status_records import Baseline
from tests.detection.test_restore import restore_processor
from tests.support.events import T0

WAIT = {"action": "wait", "args": {"seconds": 2}, "result": "waited"}


def make_work(count, start=0):
    return [{"action": "read", "target": str(n), "result": f"row {n}"} for n in range(start, start + count)]


def make_errors(count):
    return [{"action": "edit", "target": str(n), "error": f"bad line {n}"} for n in range(count)]


class ObedientFleet:
    """Runs tasks of one type in sequence. A task stops at its halt, as a real agent does."""

    def __init__(self, step_anomaly=None, **loop_settings):
        config = Config.model_validate({"detectors": {"loop": loop_settings, "step_anomaly": step_anomaly or {}}})
        self.context, self.time, self.regression_alerts = DetectionContext(config), T0, []
        self.tasks, self.fleet = TaskProcessor(self.context), FleetProcessor(self.context)

    def run_task(self, calls, outcome="success"):
        """Return the task's first alert, and the number of the step at which it was halted."""
        output, task_id, alerts, halt_step = self.context.output, str(self.time), [], None
        for number, call in enumerate(calls, 1):
            self._process_event(Event(type="step", task_id=task_id, task_type="job", **call))
            alerts += [record for record in output.records if isinstance(record, Alert)]
            if any(isinstance(record, Command) for record in output.records):
                halt_step, outcome = number, "halted"
                break
        self._process_event(Event(type="end", task_id=task_id, outcome=outcome))
        for message in output.messages:
            self.fleet.process_message("", message, self.time)
        self.context.baselines.update(
            {key: record for (prefix, key), record in output.status_updates.items() if prefix == "baseline"}
        )
        output.messages.clear()
        self.regression_alerts += [
            record for record in output.records if getattr(record, "name", "") == "loop_regression"
        ]
        return (alerts[0] if alerts else None), halt_step

    def run_tasks(self, count, calls, outcome="success"):
        """Return the number of tasks that were flagged, and the number that were halted."""
        results = [self.run_task(calls, outcome) for _ in range(count)]
        return sum(bool(alert) for alert, _ in results), sum(bool(step) for _, step in results)

    def _process_event(self, event):
        self.time += 1
        self.context.output.records.clear()
        self.tasks.process_event(event, self.time, self.time)


@pytest.mark.parametrize("rate", [0.01, 0.05])
@pytest.mark.parametrize("is_correlated", [False, True])
def test_limits_are_jointly_exceeded_at_the_false_alarm_rate(rate, is_correlated):
    rng, window, exceeded_count = random.Random(0), deque(maxlen=MIN_WINDOW), 0
    for number in range(20_500):
        values = [int(rng.lognormvariate(6, 1)) for _ in range(3)]
        sample = RunMeasures(*([values[0]] * 3 if is_correlated else values))
        if number >= MIN_WINDOW:
            if number % 100 == 0:
                limits = compute_limits(list(zip(*window, strict=True)), rate, RunMeasures())
            exceeded_count += any(value > limit for value, limit in zip(sample, limits, strict=True))
        window.append(sample)
    assert 0.55 * rate < exceeded_count / 20_000 < 1.15 * rate


@pytest.mark.parametrize(
    ("step_counts", "timeout_step_counts", "expected_limit"),
    [
        ([10, 20], [], 40),
        ([10] * 49 + [20], [], 23),
        ([10, 20], [40], 25),
        ([10, 20], [1, 40, 40], 25),
        ([10, 20], [400], 40),
        ([10, 20], [2], 40),
        ([10, 20, 40], [40], 25),
        ([10, 40, 40], [40], 80),
        ([40], [40], 80),
    ],
)
def test_extrapolated_limit_stays_below_step_count_of_timeouts(step_counts, timeout_step_counts, expected_limit):
    assert int(extrapolate_limits([step_counts], [timeout_step_counts], 0.01)[0]) == expected_limit


@pytest.mark.parametrize(("outcome", "expected_count"), [("timeout", 4), ("failed", 0)])
def test_first_timeout_lowers_step_limit_of_uncalibrated_type(outcome, expected_count):
    fleet = ObedientFleet()
    fleet.run_tasks(10, make_work(5))
    fleet.run_task(make_work(14))
    assert fleet.run_tasks(5, make_work(20), outcome) == (expected_count, 0)


def test_repeats_below_a_rule_raise_limit_of_uncalibrated_type():
    fleet = ObedientFleet()
    assert fleet.run_tasks(3, [WAIT] * 5) == (0, 0)
    assert fleet.run_task([WAIT] * 7) == (None, None)


def test_configured_min_samples_fires_step_anomaly_at_factor_times_median():
    fleet = ObedientFleet(step_anomaly={"min_samples": 2})
    for step_count in (5, 7):
        fleet.run_task(make_work(step_count))
    assert fleet.run_task(make_work(30))[0].evidence["step_count"] == 19


@pytest.mark.parametrize(
    ("retry_interval", "is_flagged", "is_halted"), [(20, False, False), (5, True, False), (1, True, True)]
)
def test_large_job_is_halted_for_effort_only_if_it_wastes_more_than_its_type(retry_interval, is_flagged, is_halted):
    fleet = ObedientFleet(step_anomaly="off", halt=True)
    fleet.run_tasks(99, make_work(10))
    calls = [
        call
        for number, error in enumerate(make_errors(200 // retry_interval))
        for call in (error, *make_work(retry_interval, number * retry_interval))
    ]
    assert fleet.run_tasks(1, calls) == (is_flagged, is_halted)


def test_large_job_with_usual_share_of_repeats_is_not_halted():
    fleet = ObedientFleet(step_anomaly="off", halt=True)
    fleet.run_tasks(99, [call for step in make_work(10) for call in (step, WAIT)])
    assert fleet.run_tasks(1, [call for step in make_work(100) for call in (step, WAIT)]) == (1, 0)


def test_learnt_habit_is_quiet_and_longer_loop_reports_the_limit():
    fleet = ObedientFleet()
    assert fleet.run_tasks(120, [WAIT] * 9) == (1, 0)
    alert, _ = fleet.run_task([WAIT] * 30, "failed")
    assert alert.summary.endswith("10 times in a row; successful runs of this type repeat at most 8 times")
    assert alert.evidence["calibration"].items() >= {"repeats": 9, "repeat_limit": 8, "is_calibrated": True}.items()


def test_failed_runs_are_not_learnt():
    assert ObedientFleet().run_tasks(30, [WAIT] * 9, "failed") == (30, 0)


@pytest.mark.parametrize("healthy_count", [0, 20, 120])
def test_release_that_makes_every_task_loop_is_never_learnt(healthy_count):
    fleet = ObedientFleet(false_alarm_rate=0.02)
    fleet.run_tasks(healthy_count, make_work(3))
    assert fleet.run_tasks(60, [WAIT] * 25) == (60, 0)
    assert "6 times in a row" in fleet.run_task([WAIT] * 7)[0].summary


@pytest.mark.parametrize("healthy_count", [10, 120])
@pytest.mark.parametrize("loop_calls", [[WAIT] * 6, [WAIT] * 14, make_errors(7), [WAIT] * 25])
def test_release_that_makes_every_task_loop_fires_loop_regression_until_reverted(healthy_count, loop_calls):
    fleet = ObedientFleet()
    fleet.run_tasks(healthy_count, make_work(3))
    fleet.run_tasks(50, make_work(3) + loop_calls)
    (alert,) = fleet.regression_alerts
    assert (
        alert.summary == "Tasks of type job have begun to loop: 18 of the last 20 successes repeated more than 4 times"
    )
    assert (alert.labels, len(alert.evidence["tasks"])) == ({"task_type": "job"}, 5)
    fleet.run_tasks(15, make_work(3))
    assert [alert.status for alert in fleet.regression_alerts] == ["firing", "resolved"]


def test_loop_regression_outlasts_window_and_restore_and_resolves_once_type_is_idle():
    fleet = ObedientFleet(halt=True)
    fleet.run_tasks(20, make_work(1))
    fleet.run_tasks(650, [WAIT] * 6)
    fleet.fleet = restore_processor(fleet.fleet, fleet.context, fleet.time)
    for idle_days, expected_names in ((6, ["loop_regression"]), (8, [])):
        fleet.fleet.advance_time(fleet.time + idle_days * 86400)
        assert [alert.name for alert in fleet.fleet.get_firing_alerts() if alert] == expected_names


def test_gradually_longer_loops_fire_loop_regression():
    fleet = ObedientFleet(false_alarm_rate=0.05)
    for wait_count in range(1, 9):
        fleet.run_tasks(20, [WAIT] * wait_count)
    assert len(fleet.regression_alerts) == 1


@pytest.mark.parametrize(("healthy_count", "period", "settings"), [(0, 1, {}), (30, 2, {}), (30, 1, {"repeats": 15})])
def test_repetition_that_is_original_occasional_or_allowed_is_no_regression(healthy_count, period, settings):
    fleet = ObedientFleet(**settings)
    fleet.run_tasks(healthy_count, make_work(10))
    alerts = [fleet.run_task(make_work(10) + [WAIT] * 14 * (number % period == 0))[0] for number in range(60)]
    assert not any(alerts[2:] + fleet.regression_alerts)


@pytest.mark.parametrize(("sub_task_count", "expected"), [(11, Verdict.PROBE), (41, Verdict.LEARNT_HALT)])
def test_probe_is_bounded_for_a_type_that_has_never_delegated(sub_task_count, expected):
    baseline = Baseline(
        task_type="job", median_steps=5, samples=50, limit_samples=99, is_calibrated=True, probe_margin=4
    )
    root = Task("root", "root", T0, sub_task_count=sub_task_count)
    assert evaluate_sub_task_count(root, baseline, StepAnomalySettings()) == expected


def test_limits_decrease_once_a_habit_has_left_the_window():
    fleet = ObedientFleet()
    fleet.run_tasks(20, [WAIT] * 9)
    fleet.run_tasks(620, make_work(3))
    assert "6 times in a row" in fleet.run_task([WAIT] * 7)[0].summary


def test_effort_limit_finds_interleaved_repeats_but_not_a_few_retries():
    fleet = ObedientFleet()
    fleet.run_tasks(20, make_work(12))
    assert fleet.run_task(make_work(20) + make_errors(1) * 4, "failed") == (None, None)
    alert, _ = fleet.run_task([call for step in make_work(9) for call in (step, WAIT)], "failed")
    assert alert.summary.endswith(
        "5 of its last 12 steps made no progress; its effort is 22, and successful runs of this type need at most 18"
    )


@pytest.mark.parametrize(("sample_count", "is_flagged"), [(4, False), (5, True)])
def test_effort_limit_applies_from_five_successes(sample_count, is_flagged):
    fleet = ObedientFleet()
    fleet.run_tasks(sample_count, make_work(12))
    alert, _ = fleet.run_task([call for step in make_work(12) for call in (step, WAIT)], "failed")
    assert bool(alert) == is_flagged


def test_loop_resolves_although_effort_stays_above_its_limit():
    fleet = ObedientFleet(step_anomaly="off")
    fleet.run_tasks(20, make_work(3))
    thoughts = [{"action": "think", "args": f"the next row to read is {n}", "result": "OK"} for n in range(12)]
    fleet.run_task([WAIT] * 6 + [call for pair in zip(make_work(12), thoughts, strict=True) for call in pair], "failed")
    assert not fleet.context.output.records  # the end had no alert to resolve


def test_threshold_below_learnt_limit_fires_without_quoting_the_limit():
    fleet = ObedientFleet(repeats=2)
    fleet.run_tasks(20, [WAIT] * 9)
    assert fleet.run_task([WAIT] * 9)[0].summary.endswith("3 times in a row")


@pytest.mark.parametrize(("repeats", "expected_step"), [(3, 4), (5, 6), (30, 31)])
def test_configured_threshold_wins_over_learnt_limits(repeats, expected_step):
    fleet = ObedientFleet(step_anomaly="off", repeats=repeats, halt=True)
    fleet.run_tasks(120, make_work(2))
    assert {fleet.run_task([WAIT] * 40)[1] for _ in range(15)} == {expected_step}


def test_polling_task_is_not_flagged_for_its_effort():
    fleet = ObedientFleet(step_anomaly="off", polling={"status": "1h"})
    fleet.run_tasks(20, make_work(3))
    assert fleet.run_task([{"action": "status", "result": "queued"}, WAIT] * 30) == (None, None)


@pytest.mark.parametrize(
    ("calls", "uncalibrated_step", "calibrated_step"),
    [([WAIT] * 30, 8, 6), ([WAIT, *make_work(1)] * 15, 9, 7), (make_errors(30), 20, 5)],
)
def test_weak_evidence_halts_only_a_calibrated_type(calls, uncalibrated_step, calibrated_step):
    fleet = ObedientFleet(halt=True)
    fleet.run_tasks(98, make_work(15))
    alert, halt_step = fleet.run_task(calls)
    assert (alert.evidence["steps"][-1]["number"], halt_step) == (calibrated_step, uncalibrated_step)
    fleet.run_task(make_work(15))
    assert fleet.run_task(calls)[1] == calibrated_step


@pytest.mark.parametrize("healthy_count", [0, 200])
def test_lasting_change_is_learnt_although_its_tasks_are_halted(healthy_count):
    fleet = ObedientFleet(halt=True)
    fleet.run_tasks(healthy_count, make_work(10))
    assert fleet.run_tasks(20, make_work(10) + [WAIT] * 10)[1] == 10
    assert fleet.run_tasks(20, make_work(10) + [WAIT] * 10) == (0, 0)


@pytest.mark.parametrize("calls", [[WAIT] * 15, make_work(60)])
def test_change_beyond_first_probe_margin_is_learnt_by_a_later_probe(calls):
    fleet = ObedientFleet(halt=True, step_anomaly={"halt": True})
    fleet.run_tasks(99, make_work(5))
    assert fleet.run_tasks(40, calls)[1] == 32
    assert fleet.run_tasks(5, calls) == (0, 0)


def test_probes_of_endless_tasks_return_to_smallest_margin():
    fleet = ObedientFleet(step_anomaly={"halt": True})
    fleet.run_tasks(99, make_work(5))
    halt_steps = [fleet.run_task(make_work(100))[1] for _ in range(44)]
    assert [step for step in halt_steps if step != 16] == [21, 41, 81, 21]


def test_probe_that_fails_restores_early_halts():
    fleet = ObedientFleet(halt=True)
    assert [fleet.run_task([WAIT] * 50)[1] for _ in range(13)] == [8] * 10 + [21, 8, 8]


def test_halts_do_not_lower_the_limits_of_a_steady_type():
    fleet, rng = ObedientFleet(halt=True, false_alarm_rate=0.05), random.Random(0)
    results = [fleet.run_task([WAIT] * min(18, 1 + int(rng.expovariate(0.35)))) for _ in range(1500)][750:]
    assert sum(bool(alert) for alert, _ in results) / len(results) < 0.075
    assert sum(bool(step) for _, step in results) / len(results) < 0.05


def test_type_of_mixed_length_is_quiet_until_longer_than_its_long_runs():
    fleet = ObedientFleet()
    assert not any(fleet.run_task(make_work(40 if number % 5 == 0 else 4))[0] for number in range(110))
    alert, _ = fleet.run_task(make_work(60))
    assert (alert.name, alert.evidence["step_count"]) == ("step_anomaly", 41)
    assert alert.summary.endswith("successful runs of this type take at most 40")


@pytest.mark.parametrize(
    ("settings", "sample_count", "expected_step"), [({}, 99, 16), ({}, 98, None), ({"factor": 3}, 10, 16)]
)
def test_step_anomaly_halts_only_a_calibrated_type_unless_factor_is_set(settings, sample_count, expected_step):
    fleet = ObedientFleet(step_anomaly={"halt": True, **settings})
    fleet.run_tasks(sample_count, make_work(5))
    assert fleet.run_task(make_work(50))[1] == expected_step


def test_restore_after_every_task_gives_the_same_baselines():
    fleets, rng = (ObedientFleet(halt=True), ObedientFleet(halt=True)), random.Random(0)
    for _ in range(150):
        calls = make_work(rng.randint(1, 5)) + [WAIT] * rng.choice([0, 0, 0, 6, 7, 25])
        assert fleets[0].run_task(calls) == fleets[1].run_task(calls)
        fleets[1].fleet = restore_processor(fleets[1].fleet, fleets[1].context, fleets[1].time)
    assert fleets[0].context.baselines == fleets[1].context.baselines
    assert fleets[0].context.baselines["job"].is_calibrated
