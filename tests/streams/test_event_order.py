"""Waits and second starts are on the tasks topic, and must be ordered among their task's steps."""

import random

import pytest

from haltwire.common.kafka import compute_partition
from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0, make_end, make_event, make_start, make_step
from tests.support.stages import InMemoryStages

CONFIG = {"budgets": [{"name": "task", "per": "task", "limit_usd": 2}]}


@pytest.mark.parametrize("partition_offset", [0, 1])
@pytest.mark.parametrize("max_records", [2, 1000])
def test_backlog_with_waits_and_second_runs_raises_no_false_alert(partition_offset, max_records):
    events = []
    for at in (0, 5000, 5010):
        events += [make_start(at=at), make_step(at=at + 1, cost_usd=0.75), make_event("wait", at=at + 2)]
        step_at = 4000 if at == 0 else at + 3
        events += [make_step(at=step_at, cost_usd=0.75), make_end(at=step_at + 1, outcome="timeout")]
    stages = InMemoryStages(CONFIG, T0 + 5020)
    stages.produce_events(events, lambda _: (compute_partition("t", 2) + partition_offset) % 2)
    stages.run_rounds(6, max_records, rounds=60)
    assert [record["name"] for record in stages.read_output_records()] == ["timeout"] * 3
    assert stages.get_tasks()["t"].step_count == 2


@pytest.mark.parametrize("seed", range(8))
def test_immediate_retries_with_restores_give_one_halt_for_each_run(seed):
    generator, stages = random.Random(seed), InMemoryStages(CONFIG, T0, partition_count=1)
    for _ in range(5):
        at = stages.now - T0
        events = [make_start(at=at + 0.001), make_step(at=at + 0.002, cost_usd=3), make_end(at=at + 0.003)]
        stages.now += 0.004
        stages.produce_events(events)
        for _ in range(generator.randrange(4)):
            stages.run_rounds(0.015, rounds=1)
            generator.choice([stages.save_checkpoint, stages.restart_stage])(next(iter(stages.stages)))
    stages.run_rounds()
    assert len({halt["id"] for halt in stages.read_output_records("halt")}) == 5
    assert (stages.get_tasks()["t"].run_number, sum(stages.read_daily_spend().values())) == (4, 15)


def test_second_start_on_wrong_partition_survives_crash_after_preceding_end_is_forwarded():
    stages, partition = InMemoryStages(CONFIG, T0 + 3), (compute_partition("t", 2) + 1) % 2
    stage_key = (TaskStage, partition)
    stages.produce_events([make_start(), make_step(at=1, cost_usd=1.5)], lambda _: partition)
    stages.run_rounds(0.1)
    for event in (make_end(at=2), make_start(at=3)):
        stages.produce_events([event], lambda _: partition)
        stages.run_rounds(0.015, rounds=1)
    stages.run_rounds(0.01, rounds=1)
    assert stages.stages[stage_key].input_partitions[stages.topics.tasks].processed_offset == 2
    stages.save_checkpoint(stage_key)
    stages.restart_stage(stage_key)
    stages.produce_events([make_step(at=4, cost_usd=1.5)], lambda _: partition)
    stages.run_rounds()
    assert (stages.get_tasks()["t"].run_number, stages.read_output_records("halt")) == (1, [])
