"""A worker process on a broker."""

import json
import sys
from contextlib import ExitStack

import httpx

from haltwire.client import Client, Offline
from haltwire.schemas.status_records import Baseline
from tests.support.broker_process import start_broker_process
from tests.support.fleets import (
    build_fleet_config,
    compute_expected,
    find_unresolved_alerts,
    generate_fleet_events,
    normalize_records,
)
from tests.support.kafka import KafkaCluster
from tests.support.outcome import read_daily_spend, read_output_records, read_progress, wait_for_events
from tests.support.programs import find_free_port, run_haltwire, wait_until


def test_worker_matches_replay_for_backlog_and_live_events_with_any_partitioner_and_codec(kafka):
    config, store = build_fleet_config(), kafka.open_status_store()
    backlog, by_murmur2, by_task = (generate_fleet_events(seed, task_count=150) for seed in range(3))
    kafka.produce_events(backlog, **{"compression.type": "zstd"})
    worker = kafka.start_worker(config)
    kafka.produce_events(by_murmur2, partitioner="murmur2_random", **{"compression.type": "snappy"})
    kafka.produce_events(by_task, key=lambda event: event["task_id"], **{"compression.type": "gzip"})
    events = sorted(backlog + by_murmur2 + by_task, key=lambda event: event["time"])
    wait_for_events(store, len(events))

    records, spend_usd = compute_expected(events, config)
    assert read_daily_spend(store) == spend_usd
    # Ids may differ: a repartitioned sub-task is reordered with its root, so another event may cross a threshold.
    assert {item[:2] for item in normalize_records(read_output_records(kafka))} == {
        item[:2] for item in normalize_records(records)
    }
    assert not find_unresolved_alerts(read_output_records(kafka))
    assert worker.get_metric("haltwire_events_total") == len(events)

    worker.process.terminate()
    assert worker.process.wait(30) == 0
    record_count = len(read_output_records(kafka))
    successor = kafka.start_worker(config)
    kafka.produce_events([{"task_id": "one-more", "action": "look"}])
    wait_for_events(store, len(events) + 1)
    assert (successor.get_metric("haltwire_events_total"), len(read_output_records(kafka))) == (1, record_count)


def test_worker_dead_letters_invalid_records_and_processes_the_valid_ones(kafka):
    kafka.start_worker({"detectors": {"stall": {"after": "2s"}}})
    valid_value = json.dumps({"task_id": "t", "action": "look", "cost_usd": 1}).encode()
    invalid_values = [
        b'{"task_id": "t", "args": {"password": "hunter2-plain", ',
        b"\xff\xfe",
        json.dumps({"task_id": "t", "action": "a", "result": "x" * 600_000}).encode(),
        b'{"task_id": "t", "action": "a", "args": ' + b"[" * 5000 + b"]" * 5000 + b"}",
    ]
    kafka.produce_events([valid_value, *invalid_values, b"", valid_value])
    (stall,) = wait_until(lambda: kafka.read_records("alerts", name="stall"))
    dead_letters = sorted(kafka.read_records("dead_letters"), key=lambda record: record["source"])
    assert [record["source"] for record in dead_letters] == [f"{kafka.topics.steps}:0:{n}" for n in (1, 2, 3, 4)]
    assert ["limit" in dead_letters[2]["reason"], "nested" in dead_letters[3]["reason"]] == [True, True]
    assert "hunter2" not in json.dumps(dead_letters)
    assert len(stall["evidence"]["steps"]) == 2


def test_step_count_baseline_reaches_every_task_partition(kafka):
    store = kafka.open_status_store()
    kafka.start_worker()

    def build_steps(task_id, count):
        return [{"task_id": task_id, "task_type": "price", "action": "click", "target": str(n)} for n in range(count)]

    successes = [[*build_steps(f"ok-{n}", 4), {"task_id": f"ok-{n}", "outcome": "success"}] for n in range(12)]
    kafka.produce_events([event for task_events in successes for event in task_events])
    wait_for_events(store, 60)
    assert store.get_all(Baseline)["price"].median_steps == 4
    kafka.produce_events([event for n in range(8) for event in build_steps(f"slow-{n}", 13)])
    wait_until(lambda: len(kafka.read_records("alerts", name="step_anomaly")) == 8)


def test_worker_that_has_lost_its_broker_stays_live_and_serves_commands_with_their_age(tmp_path):
    with ExitStack() as cleanup:
        broker, address = start_broker_process(cleanup)
        worker = KafkaCluster(address, tmp_path, cleanup).start_worker()
        assert run_haltwire("halt", "team=mail", "--reason", "A test", "--url", worker.url).returncode == 0
        client = cleanup.enter_context(Client(worker.url, max_offline_s=1))

        def is_client_offline():
            try:
                with client.task("price"):
                    return False
            except Offline:
                return True

        assert not is_client_offline()
        assert worker.get_status_code("/healthz") == 200
        broker.kill()
        wait_until(is_client_offline, 15)
        response = httpx.get(f"{worker.url}/v1/commands", trust_env=False)
        assert int(response.headers["Age"]) >= 4
        assert [command["scope"] for command in response.json()["commands"]] == [{"team": "mail"}]
        client.close(0)

        wait_until(lambda: worker.get_status_code("/healthz") == 503)
        assert (worker.get_status_code("/readyz"), worker.get_status_code("/livez")) == (503, 200)
        worker.process.terminate()
        assert worker.process.wait(60) == 0
        assert "Traceback" not in worker.log


def test_worker_terminated_during_startup_exits_cleanly(kafka):
    worker = kafka.start_worker(wait=False)
    assert worker.url
    worker.process.terminate()
    assert worker.process.wait(30) == 0
    assert "Traceback" not in worker.log


def test_run_with_an_unreachable_broker_prints_a_one_line_error():
    address = f"127.0.0.1:{find_free_port()}"
    result = run_haltwire("run", "--brokers", address)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"haltwire: cannot reach Kafka at {address}")


FAILING_JOB_SCRIPT = """
import sys
from haltwire.cli.main import main
from haltwire.schemas.errors import BrokerError
from haltwire.streams.kafka.publisher import Publisher

def raise_on_error(publisher):
    raise BrokerError("injected delivery error")

Publisher.raise_on_error = raise_on_error
sys.exit(main())
"""


def test_worker_exits_with_the_error_of_a_failed_background_job(kafka):
    worker = kafka.start_worker(wait=False, command=(sys.executable, "-c", FAILING_JOB_SCRIPT))
    assert worker.process.wait(60) == 1
    assert worker.log.splitlines()[-1] == "haltwire: injected delivery error"
    assert "Traceback" not in worker.log


INCOMPLETE_RECOVERY_SCRIPT = """
import sys
from faust.stores.memory import Store
from haltwire.cli.main import main

Store.apply_changelog_batch = lambda *arguments, **options: None
sys.exit(main())
"""


def test_worker_whose_table_recovery_is_incomplete_still_restores_the_last_checkpoint(kafka):
    store, worker = kafka.open_status_store(), kafka.start_worker()
    kafka.produce_events([{"task_id": "before", "action": "look"}])
    wait_until(lambda: worker.get_metric("haltwire_events_total") == 1)
    worker.process.terminate()
    assert worker.process.wait(30) == 0
    successor = kafka.start_worker(command=(sys.executable, "-c", INCOMPLETE_RECOVERY_SCRIPT))
    kafka.produce_events([{"task_id": "after", "action": "look"}])
    wait_until(lambda: sum(record.events for record in read_progress(store)) == 2)
    assert "its last checkpoint was not recovered" in successor.log
    assert (successor.get_metric("haltwire_events_total"), kafka.read_records("alerts")) == (1, [])
