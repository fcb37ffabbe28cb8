"""A task that is running when partitions are added continues on its new partition, with its state."""

import random
import zlib

import pytest

from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import PartitionProgress
from haltwire.streams.stages.task import TaskStage
from haltwire.streams.stages.task_migration import MIGRATION_TIMEOUT_S
from tests.support.events import T0
from tests.support.recovering_stages import RecoveringStages

TASK_IDS = [f"task-{index}" for index in range(20)]
CONFIG = {
    "budgets": [{"name": "task", "per": "task", "limit_usd": 3.5}],
    "detectors": {"stall": {"after": "60s", "halt": True}},
}


def produce_to_all_tasks(stages, is_misrouted=False, **fields):
    def select_other_partition(event):
        return zlib.adler32(event["task_id"].encode()) % stages.partition_count

    events = [{"task_id": task_id, **fields} for task_id in TASK_IDS]
    stages.produce_events(events, select_other_partition if is_misrouted else None)


def produce_steps(stages, is_misrouted=False):
    produce_to_all_tasks(stages, is_misrouted, action="fetch", target=str(stages.now), cost_usd=1)


def start_tasks(is_misrouted=False):
    stages = RecoveringStages(CONFIG, T0)
    produce_to_all_tasks(stages, type="start", task_type="crawl")
    produce_steps(stages, is_misrouted)
    stages.run_live(3)
    time = to_datetime(stages.now)
    progress = PartitionProgress(stage="task", partition=0, worker="worker", time=time, lag=0, events=1)
    stages.status_store.apply_status_record(
        f"{progress.key_prefix}/{progress.key}", progress.model_dump_json().encode()
    )
    return stages


def add_partition(stages):
    counts = stages.topics.partition_counts
    stages.partition_count += 1
    for topic in stages.topics.inputs["task"]:
        counts[topic] = stages.partition_count
    stages.restart_all()


def read_spend(stages):
    today = stages.read_today()
    return today.spent_usd, "incomplete" if today.incomplete else "complete"


@pytest.mark.parametrize("seed", range(12))
def test_end_total_is_charged_once_through_added_partitions_and_crashes(seed):
    rng = random.Random(seed)
    is_misrouted = rng.random() < 0.7

    def read_at_random():
        for _ in range(rng.randrange(12)):
            stages.now += 0.05
            stage = rng.choice(list(stages.stages.values()))
            stages.read_topic(stage, rng.choice(list(stage.input_partitions)), rng.choice([1, 100]))

    stages = start_tasks(is_misrouted)
    for _ in range(2):
        produce_steps(stages, is_misrouted)
        read_at_random()
        stages.stop_all()
        add_partition(stages)
        if stages.partition_count == 4:
            produce_to_all_tasks(stages, is_misrouted, outcome="success", cost_usd=3.25)
        read_at_random()
        for stage_key in rng.sample(list(stages.stages), 3):
            stages.save_checkpoint(stage_key)
        stages.restart_all()
        stages.run_live(6)  # until the watermark shows that the crash has been reprocessed
    stages.run_rounds(120, rounds=48)
    assert read_spend(stages) == (20 * 3.25, "complete")
    assert stages.read_output_records() == []
    assert {(task.task_type, task.step_count, task.outcome) for task in stages.get_tasks().values()} == {
        ("crawl", 3, "success")
    }


def test_moved_task_keeps_its_budget_spend_and_stall_timer_without_the_downtime():
    stages = start_tasks()
    stages.stop_all()
    stages.now += 600
    add_partition(stages)
    stages.run_live(60)
    assert stages.read_output_records() == []
    stages.produce_events([{"task_id": task_id, "action": "think", "cost_usd": 3} for task_id in TASK_IDS[:10]])
    stages.run_live(40)
    assert {alert["labels"]["task_id"] for alert in stages.read_output_records("stall")} == set(TASK_IDS[10:])
    assert {alert["labels"]["task_id"] for alert in stages.read_output_records("budget_exceeded")} == set(TASK_IDS[:10])
    assert len(stages.list_active_commands()) == len(TASK_IDS)


def test_partition_that_is_not_served_pauses_the_others_until_the_timeout_and_is_reported():
    stages = start_tasks()
    stages.stop_all()
    add_partition(stages)
    unserved_stage = stages.stages.pop((TaskStage, 0))
    produce_steps(stages)
    stages.run_live(MIGRATION_TIMEOUT_S - 1)
    assert {task.step_count for task in stages.get_tasks().values()} == {1}
    stages.run_live(5)
    stages.stages[TaskStage, 0] = unserved_stage
    stages.run_live(5)
    assert read_spend(stages) == (40, "incomplete")


def test_partitions_added_after_the_crash_of_a_forwarding_partition_mark_spend_incomplete():
    stages = start_tasks(is_misrouted=True)
    stages.checkpoint_all()
    add_partition(stages)
    stages.run_live(5)
    assert read_spend(stages) == (20, "incomplete")


def test_partitions_added_before_a_crash_has_been_reprocessed_mark_spend_incomplete():
    stages = start_tasks(is_misrouted=True)
    stages.checkpoint_all()
    stages.restart_all()
    for stage in stages.stages.values():
        stage.check_inputs(stages.now)
    stages.stop_all()
    add_partition(stages)
    stages.run_live(5)
    assert read_spend(stages) == (20, "incomplete")


def test_state_that_is_rebuilt_after_a_migration_does_not_adopt_the_moved_rows_again():
    stages = start_tasks()
    stages.stop_all()
    add_partition(stages)
    stages.run_live(5)
    stages.checkpoint_all()
    stages.stored[TaskStage].clear()
    stages.restart_all()
    stages.run_live(5)
    assert {task.cost_nano_usd for task in stages.get_tasks().values()} == {10**9}


def test_moved_trace_ignores_a_span_that_it_has_and_ends_with_its_root_span():
    def produce_spans(span_id, **fields):
        produce_to_all_tasks(stages, id=span_id, **fields)

    stages = start_tasks()
    for _ in range(2):
        produce_spans("call", action="chat", cost_usd=1, span={"role": "model", "parent_id": "root"})
        stages.run_live(20)
        stages.stop_all()
        add_partition(stages)
    stages.run_live(20)
    assert read_spend(stages) == (40, "complete")
    traces = [key for stage in stages.stages.values() if stage.kind == "task" for key in stage.tables["traces"].rows]
    assert sorted(traces) == sorted(TASK_IDS)
