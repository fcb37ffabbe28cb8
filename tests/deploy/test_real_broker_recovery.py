"""Recovery from changes to topics, which the embedded broker does not support."""

import sys
import time

import httpx
import pytest

from haltwire.client import Client, Halted
from tests.support.fleets import get_midday_zone
from tests.support.programs import run_haltwire, wait_until
from tests.support.topic_admin import TopicAdmin

CONFIG = {"timezone": get_midday_zone()}


@pytest.fixture
def admin(kafka):
    return TopicAdmin(kafka)


def produce_spend(kafka, name, usd):
    """Produce one task for each dollar. Half of them use another partitioner, and so are forwarded."""
    steps = [{"task_id": f"{name}-{index}", "action": "think", "cost_usd": 1} for index in range(usd)]
    kafka.produce_events(steps[::2])
    kafka.produce_events(steps[1::2], partitioner="murmur2_random")


def get_status(worker):
    assert worker.process.poll() is None
    return httpx.get(f"{worker.url}/api/status", trust_env=False, timeout=30).json()


def wait_for_spend(worker, usd, *, is_incomplete=False):
    def has_spend():
        today = get_status(worker)["today"]
        return (today["spent_usd"], today["incomplete"], today["input_lost"]) == (usd, is_incomplete, is_incomplete)

    wait_until(has_spend, description=f"spend of ${usd} with incomplete={is_incomplete}")


def wait_for_loss_alert(kafka, topic):
    alerts = wait_until(lambda: kafka.read_records("alerts", name="input_lost", labels={"topic": topic}))
    assert [(alert["status"], alert["severity"]) for alert in alerts] == [("firing", "critical")]


def start_worker_with_spend(kafka, usd):
    worker = kafka.start_worker(CONFIG)
    produce_spend(kafka, "before", usd)
    wait_for_spend(worker, usd)
    return worker


def stop_worker(worker):
    worker.process.terminate()
    assert worker.process.wait(60) == 0


@pytest.mark.parametrize("stage", ["task", "fleet", "delivery"])
@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_lost_state_topic_is_rebuilt_exactly_and_reported(kafka, admin, stage, is_running):
    for _ in range(2):  # so that the lost epochs are above the first
        stop_worker(kafka.start_worker(CONFIG))
    worker = start_worker_with_spend(kafka, 6)
    if not is_running:
        stop_worker(worker)
    admin.delete_topic(kafka.topics.state[stage])
    produce_spend(kafka, "after", 20)
    worker = worker if is_running else kafka.start_worker(CONFIG)
    wait_for_loss_alert(kafka, kafka.topics.state[stage])
    produce_spend(kafka, "last", 4)
    wait_for_spend(worker, 30)


def test_lost_state_topic_with_expired_input_marks_spend_incomplete(kafka, admin):
    stop_worker(start_worker_with_spend(kafka, 6))
    for topic in (kafka.topics.steps, kafka.topics.forwarded):
        admin.delete_records(topic)
    admin.delete_topic(kafka.topics.state["task"])
    produce_spend(kafka, "after", 20)
    wait_for_spend(kafka.start_worker(CONFIG), 20, is_incomplete=True)


def test_partitions_added_to_one_input_topic_are_read_by_running_workers(kafka, admin):
    workers = [kafka.start_worker(CONFIG), kafka.start_worker(CONFIG)]
    admin.add_partitions([kafka.topics.steps], 8)
    produce_spend(kafka, "after", 40)
    wait_for_spend(workers[0], 40)
    assert admin.count_partitions(kafka.topics.state["task"]) == 8
    assert not kafka.read_records("alerts", name="input_lost")


def test_partitions_added_to_the_fleet_topic_keep_spend(kafka, admin):
    worker = start_worker_with_spend(kafka, 6)
    admin.add_partitions([kafka.topics.fleet], 7)
    wait_for_loss_alert(kafka, kafka.topics.fleet)
    produce_spend(kafka, "after", 20)
    wait_for_spend(worker, 26)


@pytest.mark.parametrize("name", ["steps", "fleet", "delivery"])
def test_topic_recreated_under_a_running_worker_is_read_and_reported(kafka, admin, name):
    worker = start_worker_with_spend(kafka, 20)
    admin.recreate_topic(topic := getattr(kafka.topics, name))
    produce_spend(kafka, "after", 60)
    wait_for_loss_alert(kafka, topic)
    wait_for_spend(worker, 80, is_incomplete=name != "delivery")


def test_topic_recreated_and_filled_past_the_old_offset_is_read_from_its_start(kafka, admin):
    stop_worker(start_worker_with_spend(kafka, 200))
    admin.recreate_topic(kafka.topics.steps)
    produce_spend(kafka, "after", 400)
    wait_for_spend(kafka.start_worker(CONFIG), 600, is_incomplete=True)
    wait_for_loss_alert(kafka, kafka.topics.steps)


def test_retention_of_unread_records_is_reported_but_not_of_read_ones(kafka, admin):
    stop_worker(start_worker_with_spend(kafka, 20))
    admin.delete_records(kafka.topics.steps)
    produce_spend(kafka, "read", 20)
    wait_for_spend(worker := kafka.start_worker(CONFIG), 40)
    stop_worker(worker)
    produce_spend(kafka, "unread", 20)
    admin.delete_records(kafka.topics.steps)
    wait_for_spend(kafka.start_worker(CONFIG), 40, is_incomplete=True)
    wait_for_loss_alert(kafka, kafka.topics.steps)


def test_running_worker_restores_an_operator_halt_to_a_deleted_control_topic(kafka, admin):
    worker = kafka.start_worker(CONFIG)
    assert run_haltwire("halt", "team=mail", "--reason", "A test", "--url", worker.url).returncode == 0
    admin.delete_topic(kafka.topics.control)
    wait_for_loss_alert(kafka, kafka.topics.control)
    assert kafka.read_records("control", command="halt", scope={"team": "mail"})


def test_open_transaction_shows_as_lag_and_holds_back_stalls(kafka, admin):
    worker = kafka.start_worker(CONFIG | {"detectors": {"stall": {"after": "3s", "halt": True}}})
    kafka.produce_events([{"task_id": "healthy", "action": "fetch"}])
    producer = admin.open_transaction(kafka.topics.steps)

    def produce_step():
        lag = sum(stage["lag"] for stage in get_status(worker)["stages"])
        kafka.produce_events(
            [{"task_id": "healthy", "action": "fetch", "target": str(time.time()), "result": str(time.time())}]
        )
        return lag

    wait_until(lambda: produce_step() > 120, description="more than 6 s of lag")
    producer.commit_transaction(60)
    wait_until(lambda: produce_step() < 10, description="the lag to end")
    assert not kafka.read_records("alerts", name="stall")


WORKER_WITHOUT_ALTER_ACL = """
import sys
from haltwire.cli.main import main
from haltwire.streams.kafka.admin import ClusterAdmin
ClusterAdmin.add_partitions = lambda self, counts: dict.fromkeys(counts, "Topic authorization failed.")
sys.exit(main())
"""


def test_added_partitions_that_workers_may_not_match_are_reported_until_an_operator_does(kafka, admin):
    topics, command = kafka.topics, (sys.executable, "-c", WORKER_WITHOUT_ALTER_ACL)
    worker, _ = (kafka.start_worker(CONFIG, command=command) for _ in range(2))
    admin.add_partitions([topics.steps], 8)
    produce_spend(kafka, "after", 40)
    wait_for_loss_alert(kafka, topics.steps)
    wait_until(lambda: (today := get_status(worker)["today"])["input_lost"] and 0 < today["spent_usd"] < 40)
    admin.add_partitions([topics.tasks, topics.forwarded, topics.state["task"]], 8)
    wait_until(lambda: get_status(worker)["today"]["spent_usd"] == 40)
    wait_until(lambda: kafka.read_records("alerts", name="input_lost", status="resolved"))


@pytest.mark.parametrize("transport", ["kafka", "http"])
def test_client_sends_and_obeys_after_its_topics_are_recreated(kafka, admin, transport):
    worker = kafka.start_worker(CONFIG)

    def halt_and_wait(team):
        assert run_haltwire("halt", f"team={team}", "--reason", "A test", "--url", worker.url).returncode == 0

        def is_halted():
            try:
                with client.task("price", labels={"team": team}):
                    return False
            except Halted:
                return True

        wait_until(is_halted)

    with Client(kafka.settings if transport == "kafka" else worker.url) as client:
        for team, expected_usd in (("before", 1), ("after", 2)):
            with client.task("price") as task:
                task.step("think", cost_usd=1)
            wait_until(lambda usd=expected_usd: get_status(worker)["today"]["spent_usd"] == usd)
            halt_and_wait(team)
            if team == "before":
                for topic in (kafka.topics.steps, kafka.topics.control):
                    admin.recreate_topic(topic)
                for topic in (kafka.topics.steps, kafka.topics.control):
                    wait_for_loss_alert(kafka, topic)
