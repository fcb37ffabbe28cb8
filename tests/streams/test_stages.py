"""The task and fleet stages agree with replay under any batching, reordering, redelivery or restart."""

import random
import zlib

import pytest

from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0, make_end, make_start, make_step, make_steps
from tests.support.fleets import (
    build_fleet_config,
    compute_expected,
    find_unresolved_alerts,
    generate_fleet_events,
    normalize_records,
)
from tests.support.stages import InMemoryStages

NOON = T0 + 3 * 3600
CONFIG = build_fleet_config(day_limit_usd=2) | {"timezone": "UTC"}
DAY_S = 86400


def compute_foreign_partition(key):
    return zlib.adler32(key.encode()) % 2


def assert_matches_replay(stages, events):
    records, spend = compute_expected(events, CONFIG)
    assert stages.read_daily_spend() == spend
    assert normalize_records(stages.read_output_records()) == normalize_records(records)
    assert not find_unresolved_alerts(stages.read_output_records())


@pytest.mark.parametrize("seed", range(25))
def test_stages_with_random_batches_restores_and_zombies_match_replay(seed):
    rng, events = random.Random(seed), generate_fleet_events(seed, task_count=60, end_time=NOON)
    stages, zombies, unsent_events = InMemoryStages(CONFIG, NOON), [], list(events)
    partitioner = (
        (lambda event: compute_foreign_partition(event.get("root_id") or event["task_id"])) if seed % 2 else None
    )
    while unsent_events:
        batch_size = rng.randint(1, 40)
        stages.produce_events(unsent_events[:batch_size], partitioner)
        del unsent_events[:batch_size]
        for _ in range(rng.randint(0, 12)):
            stages.now += rng.choice([0.001, 0.02])
            stage_key = rng.choice(list(stages.stages))
            stage = rng.choice([stages.stages[stage_key]] * 5 + zombies[-1:])
            # As with a real broker, each fetch response reports the end offsets of all of the stage's inputs.
            for topic, input_partition in stage.input_partitions.items():
                input_partition.update_end_offset(
                    len(stages.publisher.records[topic, input_partition.partition]), stages.now
                )
            stages.read_topic(stage, rng.choice(list(stage.input_partitions)), max_records=rng.randint(1, 30))
            if rng.random() < 0.15:
                stages.save_checkpoint(stage_key)
            if rng.random() < 0.08:
                zombies.append(stages.restart_stage(stage_key))
    stages.run_rounds()
    assert_matches_replay(stages, events)
    assert sum(stage.get_event_stats()[0] for stage in stages.stages.values()) == len(events)
    fleet_stages = [stage for stage in stages.stages.values() if stage.kind == "fleet"]
    samples = [
        counts.in_arrival_order for stage in fleet_stages for counts in stage.tables["step_anomaly"].rows.values()
    ]
    assert sum(map(len, samples)) == sum(event.get("outcome") == "success" for event in events)


@pytest.mark.parametrize("seed", range(5))
def test_stages_with_duplicate_events_match_replay(seed):
    rng, events = random.Random(seed), generate_fleet_events(seed, task_count=60, end_time=NOON, with_ids=True)
    stages = InMemoryStages(CONFIG, NOON)
    for index in range(0, len(events), 50):
        stages.produce_events(events[max(0, index - rng.randint(0, 80)) : index + 50])
        stages.run_rounds(0.3, rounds=6)
    stages.run_rounds()
    assert_matches_replay(stages, events)


@pytest.mark.parametrize("first_topic", ["steps", "tasks"])
def test_stages_with_a_backlog_match_replay_whichever_topic_is_read_first(first_topic):
    events, stages = generate_fleet_events(1, task_count=100, end_time=NOON), InMemoryStages(CONFIG, NOON)
    stages.produce_events(events, backdated=True)
    for _ in range(40):
        stages.now += 0.1
        for stage in [stage for stage in stages.stages.values() if stage.kind == "task"]:
            stages.read_topic(stage, getattr(stages.topics, first_topic), max_records=25)
    stages.run_rounds(max_records=40)
    assert_matches_replay(stages, events)


@pytest.mark.parametrize("steps_first", [True, False])
def test_spend_and_step_alerts_match_replay_when_one_topic_is_produced_after_the_other(steps_first):
    config = CONFIG | {"budgets": [{"name": "team", "per": "day", "by": ["team"], "limit_usd": 1000}]}
    events, stages = generate_fleet_events(2, task_count=100, end_time=NOON), InMemoryStages(config, NOON)
    for is_step in (steps_first, not steps_first):
        stages.produce_events([event for event in events if ("action" in event) == is_step])
        stages.run_rounds()
    records, spend = compute_expected(events, config)
    assert stages.read_daily_spend() == spend
    for name in ("loop", "reads", "stall"):
        assert normalize_records(stages.read_output_records(name)) == normalize_records(
            [record for record in records if record.get("name") == name]
        )
    fleet_stages = [stage for stage in stages.stages.values() if stage.kind == "fleet"]
    budget_states = [state for stage in fleet_stages for state in stage.tables["accounts"].rows.values()]
    assert {state.scope["team"] for state in budget_states if state.spend_nano_usd} == {"x", "y"}


@pytest.mark.parametrize("is_keyed", [True, False])
def test_spend_and_event_count_are_independent_of_input_partitioning(is_keyed):
    rng, stages = random.Random(0), InMemoryStages(CONFIG, NOON)
    events = generate_fleet_events(3, task_count=100, end_time=NOON)
    stages.produce_events(
        events, lambda event: compute_foreign_partition(event["task_id"]) if is_keyed else rng.randrange(2)
    )
    stages.run_rounds(max_records=50)
    assert stages.read_daily_spend() == compute_expected(events, CONFIG)[1]
    assert sum(stage.get_event_stats()[0] for stage in stages.stages.values()) == len(events)


@pytest.mark.parametrize("partitioner", [None, lambda event: compute_foreign_partition(event["task_id"])])
def test_stall_in_a_one_hour_backlog_fires_only_for_the_inactive_task(partitioner):
    active_steps = [
        make_step(f"alive-{n}", second, target=str(second)) for second in range(0, 3601, 60) for n in range(8)
    ]
    stages = InMemoryStages({}, T0 + 3600)
    stages.produce_events([make_step("silent", 0), *active_steps], partitioner, backdated=True)
    fast_stage, slow_stage = (stages.stages[TaskStage, partition] for partition in (0, 1))
    for _ in range(100):
        stages.now += 0.1
        for stage, max_records in ((fast_stage, 1000), (slow_stage, 4)):
            for topic in stage.input_partitions:
                stages.read_topic(stage, topic, max_records)
    stages.run_rounds()
    assert [alert["labels"]["task_id"] for alert in stages.read_output_records("stall")] == ["silent"]


@pytest.mark.parametrize(("age_s", "step_delay_s"), [(0, 0.015), (3600, 0.4)])
def test_end_event_that_arrives_before_its_steps_is_processed_after_them(age_s, step_delay_s):
    stages = InMemoryStages({}, T0 + age_s)
    stages.produce_events([make_end(at=4)])
    stages.run_rounds(step_delay_s, rounds=3)
    stages.produce_events(make_steps([{"target": "#price", "result": "missing"}] * 8, every=0.4, action="click"))
    stages.run_rounds()
    assert [alert["status"] for alert in stages.read_output_records("loop")] == ["firing", "resolved"]


def test_stall_timer_fires_without_input_but_not_without_fetch_responses():
    stages = InMemoryStages({}, T0)
    stages.produce_events([make_step("t")])
    stages.run_rounds()
    stages.now += 3600
    for stage in stages.stages.values():
        stage.process_pending(stages.now)
    assert not stages.read_output_records("stall")
    stages.run_rounds()
    assert len(stages.read_output_records("stall", "firing")) == 1


def test_stall_does_not_fire_for_agents_with_clock_skew():
    stages = InMemoryStages({"detectors": {"stall": {"after": "1m"}}}, T0)
    stages.run_rounds(1)
    for second in range(0, 300, 20):
        stages.produce_events(
            [make_step(name, second + skew) for name, skew in (("fast", 280), ("slow", -3600), ("right", 0))],
            backdated=True,
        )
        stages.run_rounds(20)
    assert not stages.read_output_records("stall")


def test_events_before_the_first_start_give_historic_alerts_and_no_drain():
    stages = InMemoryStages({"budgets": [{"name": "fleet", "per": "day", "limit_usd": 1}]}, T0 + 7 * DAY_S)
    old_events = [make_end(f"old-{n}", n, "hallucination", cost_usd=5, items=0) for n in range(3)]
    stages.produce_events(old_events, backdated=True)
    stages.run_rounds()
    assert {(alert["name"], alert["historic"]) for alert in stages.read_output_records()} == {
        ("false_success", True),
        ("empty_extraction", True),
        ("empty_streak", True),
    }
    assert stages.read_daily_spend() == {"2026-03-02": 15}

    stages.produce_events([make_end("new", 7 * DAY_S, items=0)])
    stages.run_rounds()
    assert [alert["historic"] for alert in stages.read_output_records("empty_streak")] == [True, False]


def test_daily_drain_is_resumed_at_midnight_without_input_after_a_restart():
    stages = InMemoryStages({"budgets": [{"name": "fleet", "per": "day", "limit_usd": 1}]}, T0)
    stages.produce_events([make_end(cost_usd=2)])
    stages.run_rounds()
    for stage_key in list(stages.stages):
        stages.save_checkpoint(stage_key)
        stages.restart_stage(stage_key)
    stages.run_rounds(DAY_S)
    (drain,), (resume,) = stages.read_output_records("drain"), stages.read_output_records("resume")
    assert (resume["lifts"], resume["time"]) == (drain["id"], "2026-03-03T00:00:00Z")


def test_restored_tasks_are_evicted_after_their_retention():
    stages = InMemoryStages({}, T0)
    stages.produce_events([make_start("ended"), make_end("ended", 1), *make_steps(["look"], "abandoned")])
    stages.run_rounds()
    for stage_key in list(stages.stages):
        stages.save_checkpoint(stage_key)
        stages.restart_stage(stage_key)
    stages.run_rounds(2 * 3600)
    assert set(stages.get_tasks()) == {"abandoned"}
    stages.run_rounds(DAY_S)
    assert not stages.get_tasks()
    assert [alert["status"] for alert in stages.read_output_records("stall")] == ["firing", "resolved"]


def test_reconfigure_preserves_state_and_evaluates_budgets_on_existing_spend():
    stages = InMemoryStages({}, T0)
    stages.produce_events([make_step(cost_usd=3)])
    stages.run_rounds()
    for limits_usd, expected_commands in (
        ([1], ["drain"]),
        ([5], ["drain", "resume"]),
        ([2], ["drain", "resume", "drain"]),
        ([], ["drain", "resume"] * 2),
    ):
        config = stages.config.model_validate(
            {"budgets": [{"name": "b", "per": "day", "limit_usd": limit} for limit in limits_usd]}
        )
        for stage in stages.stages.values():
            stage.apply_config(config, stages.now)
        stages.run_rounds()
        assert [
            record["command"] for record in stages.read_output_records() if record["kind"] == "command"
        ] == expected_commands
    assert stages.read_daily_spend() == {"2026-03-02": 3}
    assert stages.get_tasks()["t"].step_count == 1


def test_repartitioned_events_are_masked_and_keep_their_step_hashes():
    stages = InMemoryStages({}, T0)
    identical_steps = make_steps(
        [{"args": {"password": "hunter2-same"}}] * 6, "stuck", action="log_in", result="denied"
    )
    distinct_steps = make_steps([{"args": {"password": f"hunter2-{n}"}} for n in range(4)], "trying", action="log_in")
    for partition in (0, 1):
        stages.produce_events(
            [event | {"id": str(n)} for n, event in enumerate(identical_steps + distinct_steps)],
            lambda _, target=partition: target,
        )
    stages.run_rounds()
    assert [alert["labels"]["task_id"] for alert in stages.read_output_records("loop")] == ["stuck"]
    output_logs = [log for (topic, _), log in stages.publisher.records.items() if topic != stages.topics.steps]
    output_values = [record.value for log in output_logs for record in log]
    assert any(
        b"log_in" in record.value for n in (0, 1) for record in stages.publisher.records[stages.topics.forwarded, n]
    )
    assert not any(b"hunter2" in value for value in output_values if value)
