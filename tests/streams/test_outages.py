"""Silence that an outage or an open transaction causes is no stall, and real silence still is."""

import pytest

from haltwire.common.kafka import compute_partition
from haltwire.schemas.api.requests import HaltRequest
from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0
from tests.support.recovering_stages import RecoveringStages

CONFIG = {"detectors": {"stall": {"after": "20s", "halt": True}}}
HEALTHY_IDS = [f"healthy-{index}" for index in range(8)]


def build_steps(time, has_event_time=True):
    step = {"action": "fetch", "target": f"page-{time}", "result": str(time)} | (
        {"time": time} if has_event_time else {}
    )
    return [{"task_id": task_id, **step} for task_id in HEALTHY_IDS]


def run_healthy_tasks(stages, seconds, has_event_time=True, partitioner=None):
    for _ in range(seconds // 5):
        stages.produce_events(build_steps(stages.now, has_event_time), partitioner)
        stages.run_live(5)


def list_stalled_ids(stages):
    alerts = stages.read_output_records("stall", "firing")
    assert len(stages.read_output_records("halt")) == len(alerts)
    return [alert["labels"]["task_id"] for alert in alerts]


def select_wrong_partition(event):
    return 1 - compute_partition(event["task_id"], 2)


@pytest.mark.parametrize("has_event_time", [True, False])
@pytest.mark.parametrize("is_worker_restarted", [False, True], ids=["broker outage", "worker downtime"])
def test_outage_stalls_only_the_task_that_stays_silent_after_it(is_worker_restarted, has_event_time):
    stages = RecoveringStages(CONFIG, T0)
    stages.produce_events([{"task_id": "dead", "action": "fetch"}])
    run_healthy_tasks(stages, 10, has_event_time)
    stages.checkpoint_all()
    buffered_steps = [step for second in range(0, 300, 5) for step in build_steps(stages.now + second, has_event_time)]
    stages.now += 300
    if is_worker_restarted:
        stages.restart_all()
    stages.run_live(25)  # the agents' retry backoff
    assert list_stalled_ids(stages) == []
    stages.checkpoint_all()
    stages.restart_all()
    stages.produce_events(buffered_steps)
    run_healthy_tasks(stages, 40, has_event_time)
    assert list_stalled_ids(stages) == ["dead"]


def test_outage_of_a_forwarding_partition_stalls_no_task_on_its_target():
    stages = RecoveringStages(CONFIG, T0)
    run_healthy_tasks(stages, 10, partitioner=select_wrong_partition)
    buffered_steps = [step for second in range(0, 100, 5) for step in build_steps(stages.now + second)]
    unavailable_stage = stages.stages.pop((TaskStage, 0))
    stages.run_live(100)
    stages.stages[TaskStage, 0] = unavailable_stage
    stages.run_live(15)
    stages.produce_events(buffered_steps, select_wrong_partition)
    run_healthy_tasks(stages, 40, partitioner=select_wrong_partition)
    assert [task_id for task_id in list_stalled_ids(stages) if compute_partition(task_id, 2) == 1] == []


def test_step_that_overtakes_those_of_an_unavailable_forwarding_partition_reveals_no_stall():
    stages = RecoveringStages(CONFIG, T0)
    run_healthy_tasks(stages, 10, partitioner=select_wrong_partition)
    del stages.stages[TaskStage, 0]
    run_healthy_tasks(stages, 60, partitioner=select_wrong_partition)
    run_healthy_tasks(stages, 5)  # the producer has learnt the right partition
    assert stages.read_output_records("stall") == []


def test_open_transaction_shows_as_lag_stalls_no_task_and_is_reported_after_five_minutes():
    stages = RecoveringStages(CONFIG, T0, partition_count=1)
    run_healthy_tasks(stages, 10)
    steps = stages.stages[TaskStage, 0].input_partitions[stages.topics.steps]
    stages.stable_offsets[steps.id] = steps.processed_offset
    run_healthy_tasks(stages, 60)
    assert (steps.lag, stages.list_lost_topics()) == (12 * len(HEALTHY_IDS), [])
    run_healthy_tasks(stages, 260)
    assert stages.list_lost_topics() == [stages.topics.steps]
    stages.stable_offsets.clear()
    run_healthy_tasks(stages, 30)
    assert (steps.lag, list_stalled_ids(stages)) == (0, [])
    assert len(stages.read_output_records("input_lost", "resolved")) == 1


def test_halt_ignored_grace_period_excludes_an_outage():
    stages = RecoveringStages({"detectors": {"halt_ignored": {"after": "20s"}}}, T0)
    run_healthy_tasks(stages, 10)
    stages.submit_request(HaltRequest, scope={"task_id": HEALTHY_IDS[0]})
    buffered_steps = [step for second in range(0, 300, 5) for step in build_steps(stages.now + second)]
    stages.now += 300
    stages.produce_events(buffered_steps)
    run_healthy_tasks(stages, 40)
    assert stages.read_output_records("halt_ignored") == []
    run_healthy_tasks(stages, 20)
    assert len(stages.read_output_records("halt_ignored", "firing")) == 1


def test_offline_partition_is_reported_after_a_minute_but_an_outage_of_all_is_not(monkeypatch):
    stages = RecoveringStages(CONFIG, T0, partition_count=1)
    stages.run_live(10)
    stages.now += 600
    with monkeypatch.context() as patch:
        steps = stages.stages[TaskStage, 0].input_partitions[stages.topics.steps]
        patch.setattr(steps, "update_end_offset", lambda *_: None)
        stages.run_live(55)
        assert stages.list_lost_topics() == []
        stages.run_live(15)
        assert stages.list_lost_topics() == [stages.topics.steps]
    stages.run_live(30)
    assert len(stages.read_output_records("input_lost", "resolved")) == 1
