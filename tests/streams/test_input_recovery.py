"""After a topic is lost, recreated or resized, spend is exact or `input_lost` says that it is not."""

import zlib

import pytest

from haltwire.streams.stages.fleet import FleetStage
from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0, make_step
from tests.support.recovering_stages import RecoveringStages


def produce_spend(stages, name, usd):
    """One task for each dollar. About half are on the wrong partition."""
    steps = [make_step(f"{name}-{index}", stages.now - T0, cost_usd=1) for index in range(usd)]
    stages.produce_events(steps, lambda event: zlib.adler32(event["task_id"].encode()) % stages.partition_count)


def start_with_spend(usd, config=None, **options):
    stages = RecoveringStages(config or {}, T0, **options)
    for _ in range(3):  # so that the epochs are above a new deployment's
        stages.checkpoint_all()
        stages.restart_all()
    produce_spend(stages, "before", usd)
    stages.run_live(5)
    stages.checkpoint_all()
    return stages


def restart_and_read_spend(stages):
    stages.restart_all()
    stages.run_live(5)
    today = stages.read_today()
    assert today.incomplete == today.input_lost
    return today.spent_usd, "incomplete" if today.incomplete else "complete"


@pytest.mark.parametrize("has_topic_ids", [True, False])
def test_restart_with_intact_topics_reports_no_loss(has_topic_ids):
    stages = start_with_spend(6, has_topic_ids=has_topic_ids)
    produce_spend(stages, "after", 20)
    assert restart_and_read_spend(stages) == (26, "complete")
    assert stages.list_lost_topics() == []


@pytest.mark.parametrize("stage_type", [TaskStage, FleetStage])
def test_lost_state_topic_is_rebuilt_exactly_from_retained_input(stage_type):
    stages = start_with_spend(6)
    stages.stored[stage_type].clear()
    produce_spend(stages, "after", 20)
    assert restart_and_read_spend(stages) == (26, "complete")
    assert stages.list_lost_topics() == [stages.topics.state[stage_type.kind]]


def test_lost_state_topic_with_expired_input_marks_spend_incomplete():
    stages = start_with_spend(6)
    stages.stored[TaskStage].clear()
    for key, log in stages.publisher.records.items():
        stages.start_offsets[key] = len(log)
    produce_spend(stages, "after", 20)
    assert restart_and_read_spend(stages) == (20, "incomplete")


@pytest.mark.parametrize("has_topic_ids", [True, False])
@pytest.mark.parametrize("usd", [4, 400], ids=["below the old offset", "past the old offset"])
def test_recreated_input_topic_is_read_from_its_start(usd, has_topic_ids):
    stages = start_with_spend(200, has_topic_ids=has_topic_ids)
    stages.recreate_topic(stages.topics.steps)
    produce_spend(stages, "after", usd)
    assert restart_and_read_spend(stages) == (200 + usd, "incomplete")
    assert stages.list_lost_topics() == [stages.topics.steps]


def test_topic_with_a_new_id_and_the_same_records_is_not_counted_twice():
    stages = start_with_spend(20)
    stages.topics.ids[stages.topics.steps] = "mirrored"
    assert restart_and_read_spend(stages) == (20, "incomplete")


def test_truncated_topic_is_read_from_its_first_new_record():
    stages = start_with_spend(40)
    for partition in range(2):
        del stages.publisher.records[stages.topics.steps, partition][10:]
    produce_spend(stages, "after", 4)
    assert restart_and_read_spend(stages) == (44, "incomplete")


def test_task_whose_end_may_be_lost_does_not_stall_until_its_next_event():
    stages = start_with_spend(2, {"detectors": {"stall": {"after": "10s", "halt": True}}})
    stages.recreate_topic(stages.topics.tasks)
    stages.restart_all()
    stages.run_live(60)
    stages.produce_events([make_step("before-0", stages.now - T0)])
    stages.run_live(20)
    assert [alert["labels"]["task_id"] for alert in stages.read_output_records("stall")] == ["before-0"]


def test_stall_fires_after_state_loss_on_a_partition_to_which_events_were_once_forwarded():
    stages = start_with_spend(20, {"detectors": {"stall": {"after": "10s"}}})
    stages.stored[TaskStage].clear()
    for partition in range(2):
        stages.start_offsets[stages.topics.steps, partition] = len(
            stages.publisher.records[stages.topics.steps, partition]
        )
    stages.restart_all()
    stages.run_live(5)
    stages.produce_events([make_step("silent", stages.now - T0)])
    stages.run_live(20)
    assert "silent" in [alert["labels"]["task_id"] for alert in stages.read_output_records("stall")]


def test_partitions_that_cannot_be_served_fire_input_lost_until_they_can():
    stages = start_with_spend(6, {"detectors": {"stall": {"after": "10s"}}})
    stages.topics.actual_partition_counts[stages.topics.steps] = 4
    stages.run_live(30)
    assert (stages.list_lost_topics(), stages.read_today().incomplete) == ([stages.topics.steps], True)
    assert not stages.read_output_records("stall")
    stages.topics.actual_partition_counts.clear()
    stages.run_live(30)
    assert (len(stages.read_output_records("input_lost", "resolved")), stages.read_today().incomplete) == (1, False)


def test_recreated_control_topic_is_reported():
    stages = start_with_spend(1)
    stages.recreate_topic(stages.topics.control)
    assert restart_and_read_spend(stages) == (1, "complete")
    assert stages.list_lost_topics() == [stages.topics.control]
