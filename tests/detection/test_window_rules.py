import math
import random

import pytest

from haltwire.common.kafka import compute_partition
from haltwire.detection.rules import window_aggregator, window_rules
from haltwire.schemas.config import Config
from haltwire.streams.stages.fleet import FleetStage
from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0, get_offset_s, make_end, make_event, make_step, run_replay
from tests.support.stages import InMemoryStages

BASE_CONFIG = {"detectors": {"stall": "off", "dependency_failing": "off", "loop": "off"}}
MEASURES = ["count", "error_rate", "cost_usd", "tokens", "p50_duration_s", "p95_duration_s", "p99_duration_s"]


def replay_rule(events, until=None, **rule):
    return run_replay(events, BASE_CONFIG | {"rules": [{"name": "rule", **rule}]}, until)


def list_transitions(result, name="rule"):
    return [(alert.status, round(get_offset_s(alert))) for alert in result.get_records("alert") if alert.name == name]


def make_calls(times, **fields):
    return [make_step(f"t{time}", time, **fields) for time in times]


def compute_naive_value(measure, steps):
    if measure.endswith("duration_s"):
        durations = sorted(step["duration_s"] for step in steps if "duration_s" in step)
        return durations[math.ceil(len(durations) * int(measure[1:3]) / 100) - 1]
    return {
        "count": len(steps),
        "error_rate": sum(step["error"] for step in steps) / len(steps),
        "cost_usd": sum(step["cost_usd"] for step in steps),
        "tokens": sum(step["input_tokens"] + step["output_tokens"] for step in steps),
    }[measure]


def read_window_values(stages, end_time):
    values = {}
    for (stage_type, _), stage in stages.stages.items():
        for key, window in stage.tables["rule_windows"].rows.items() if stage_type is FleetStage else ():
            measure_key, *group = key.split("\n")
            measure = stage._processor.window_rules.measures[measure_key]
            buckets = window.list_buckets(measure, end_time)
            values[measure.rule.name, *group] = measure.compute_value(*window.sum_buckets(measure, end_time), buckets)
    return values


@pytest.mark.parametrize("seed", range(3))
def test_each_measure_equals_naive_computation_across_batch_cuts_and_restores(seed):
    rng, steps = random.Random(seed), []
    rules = [
        {
            "name": measure,
            "measure": measure,
            "over": "2m",
            "above": 0.9,
            "by": ["action", "team"],
            "matchers": matchers,
        }
        for measure, matchers in zip(MEASURES, [[], ["items>0"]] * 4, strict=False)
    ]
    stages = InMemoryStages(BASE_CONFIG | {"rules": rules}, T0)
    for _ in range(60):
        batch = [
            make_step(
                f"t{(number := rng.randrange(12))}",
                stages.now - T0 - rng.choice([0, 0.5, 3, 40]),
                rng.choice("ab"),
                labels={"team": "xy"[number % 2]},
                items=rng.randrange(3),
                error=rng.random() < 0.3,
                cost_usd=rng.randrange(1, 99) / 1000,
                input_tokens=rng.randrange(999),
                output_tokens=rng.randrange(99),
                **({"duration_s": rng.lognormvariate(0, 2)} if rng.random() < 0.8 else {}),
            )
            for _ in range(rng.randrange(20))
        ]
        steps += batch
        stages.produce_events(batch, lambda _: rng.randrange(2))
        stages.run_rounds(rng.uniform(1, 6), max_records=rng.randint(3, 15), rounds=rng.randint(1, 3))
        if rng.random() < 0.4:
            stages.save_checkpoint(rng.choice(list(stages.stages)))
        if rng.random() < 0.2:
            stages.restart_stage(rng.choice(list(stages.stages)))
    stages.run_rounds(1, rounds=15)
    window_start = stages.now // 2 * 2 + 2 - 120
    values = read_window_values(stages, stages.now)
    assert len(values) == 4 * len(rules)
    for rule in rules:
        for action, team in ("ax", "ay", "bx", "by"):
            selected = [
                step
                for step in steps
                if (step["action"], step["labels"]["team"]) == (action, team)
                and step["time"] >= window_start
                and (step["items"] or not rule["matchers"])
            ]
            tolerance = 0.025 if "duration" in rule["name"] else 1e-9
            expected = pytest.approx(compute_naive_value(rule["name"], selected), rel=tolerance)
            assert values[rule["name"], action, team] == expected


def test_cost_rule_fires_at_step_that_crosses_threshold_and_resolves_when_window_has_passed():
    result = replay_rule(make_calls([0, 400, 500, 600, 650], cost_usd=5), 2000, over="5m", measure="cost_usd", above=10)
    assert list_transitions(result) == [("firing", 600), ("resolved", 860)]
    assert result.get_firing()[0].summary == "Rule rule: $15.00 in the last 5m; the limit is $10.00"


def test_cost_rule_names_only_tasks_that_spent():
    events = [make_step("free", 0), make_step("dear", 0.1, cost_usd=11)]
    (alert,) = replay_rule(events, over="5m", measure="cost_usd", above=10).get_firing()
    assert alert.evidence["tasks"] == ["dear"]


def test_cost_rule_counts_usage_events_and_totals_on_end_once():
    events = [
        make_step(cost_usd=1),
        make_event("usage", at=1, cost_usd=2),
        make_end(at=2, cost_usd=7),
        make_step(at=1.5, cost_usd=3),
    ]
    assert list_transitions(replay_rule(events, over="5m", measure="cost_usd", above=6.99)) == [("firing", 2)]
    assert list_transitions(replay_rule(events, over="5m", measure="cost_usd", above=7)) == []


def test_error_rate_rule_fires_for_group_with_min_steps():
    events = sorted(
        make_calls(range(0, 40, 2), action="crm", error=True) + make_calls(range(1, 19, 2), action="mail", error=True),
        key=lambda event: event["time"],
    )
    (alert,) = replay_rule(events, over="5m", measure="error_rate", above=0.2, min_steps=10, by="action").get_firing()
    assert (alert.labels, get_offset_s(alert), alert.evidence["value"]) == ({"action": "crm"}, 18, 1)


@pytest.mark.parametrize(
    ("limit", "duration_s", "alert_count"),
    [({"above": 20}, 20, 0), ({"above": 20}, 20.001, 1), ({"below": 20}, 20, 0), ({"below": 20}, 19.999, 1)],
)
def test_percentile_rule_compares_with_threshold_exactly(limit, duration_s, alert_count):
    result = replay_rule(make_calls(range(9), duration_s=duration_s), 100, over="5m", measure="p95_duration_s", **limit)
    assert len(result.get_firing()) == alert_count


def test_below_rule_fires_after_whole_window_even_if_no_step_ever_matched():
    events = make_calls(range(0, 1000, 50)) + make_calls([1000], action="sync")
    result = replay_rule(events, 1200, over="10m", below=1, matchers='action="sync"')
    assert list_transitions(result) == [("firing", 600), ("resolved", 1060)]


def test_below_rule_fires_for_group_that_stops():
    events = sorted(
        make_calls(range(0, 1500, 60), action="a") + make_calls([1, 301], action="b"), key=lambda e: e["time"]
    )
    (alert,) = replay_rule(events, over="10m", below=1, by="action").get_firing()
    assert (alert.labels, round(get_offset_s(alert))) == ({"action": "b"}, 910)


@pytest.mark.parametrize(("interval_s", "minimum"), [(300, 12), (3600, 1)])
def test_below_rule_does_not_fire_for_job_that_meets_minimum_exactly(interval_s, minimum):
    assert replay_rule(make_calls(range(59, 20_000, interval_s)), over="1h", below=minimum).get_firing() == []


def test_value_that_hovers_at_threshold_fires_at_most_twice():
    times = [start + offset for start in range(0, 7200, 300) for offset in range(3)]
    transitions = list_transitions(replay_rule(make_calls(times), 20_000, over="1m", above=2))
    assert [status for status, _ in transitions] == ["firing", "resolved"] * 2


def test_rule_with_too_many_groups_fires_overflow_alert_and_recovers(monkeypatch):
    for module in (window_aggregator, window_rules):
        monkeypatch.setattr(module, "MAX_GROUPS", 3)
    result = replay_rule(make_calls([0, 2, 4, 6, 8, 5000]), over="1m", above=0, by="task_id")
    assert [alert.labels["task_id"] for alert in result.get_firing("rule")] == ["t0", "t2", "t4", "t5000"]
    assert list_transitions(result, "rule_overflow") == [("firing", 6), ("resolved", 1808)]


def test_reload_keeps_windows_of_unchanged_rules_and_resolves_removed_rule():
    kept, removed = {"name": "kept", "over": "5m", "above": 3}, {"name": "removed", "over": "5m", "above": 1}
    stages = InMemoryStages({"rules": [removed, kept]}, T0 + 5)
    stages.produce_events(make_calls(range(3)))
    stages.run_rounds()
    for stage in stages.stages.values():
        stage.apply_config(Config.model_validate({"rules": [kept | {"severity": "critical"}]}), stages.now)
    stages.produce_events(make_calls([4]))
    stages.run_rounds()
    assert [(record["name"], record["status"]) for record in stages.read_output_records()] == [
        ("removed", "firing"),
        ("removed", "resolved"),
        ("kept", "firing"),
    ]


@pytest.mark.parametrize("interruption", ["restore", "reload"])
def test_steps_since_last_flush_survive_interruption(interruption):
    config = BASE_CONFIG | {"rules": [{"name": "rule", "over": "5m", "above": 100}]}
    stages = InMemoryStages(config, T0 + 5, partition_count=1)
    for number in range(10):
        stages.produce_events(make_calls([stages.now - T0]))
        stages.run_rounds(0.06, rounds=2)
        if number % 3 == 0 and interruption == "restore":
            stages.save_checkpoint((TaskStage, 0))
            stages.restart_stage((TaskStage, 0))
        elif number % 3 == 0:
            stages.reload_config(config)
    stages.run_rounds(1, rounds=5)
    assert read_window_values(stages, stages.now) == {("rule",): 10}


def test_below_rule_does_not_fire_while_task_partition_is_down():
    stages = InMemoryStages(BASE_CONFIG | {"rules": [{"name": "rule", "over": "1m", "below": 1}]}, T0)
    stages.run_rounds(5, rounds=5)
    stage_key = (TaskStage, compute_partition("t", 2))
    stages.save_checkpoint(stage_key)
    del stages.stages[stage_key]
    for _ in range(10):
        stages.produce_events([make_step("t", stages.now - T0)])
        stages.run_rounds(30, rounds=3)
    stages.restart_stage(stage_key)
    stages.run_rounds(10, rounds=10)
    assert stages.read_output_records() == []
    stages.run_rounds(60, rounds=10)
    assert [record["status"] for record in stages.read_output_records("rule")] == ["firing"]
