"""The engine's `mask` and `drop_content` reach a client that writes straight to Kafka."""

import asyncio
import json

from haltwire.client import Client
from haltwire.common.commands import CommandSet
from haltwire.config.loader import load_yaml
from haltwire.schemas.config import Config
from haltwire.schemas.masking_policy import MASKING_POLICY_KEY, MaskingPolicy
from haltwire.schemas.records import Command
from haltwire.streams.kafka.masking_publisher import publish_masking_policy
from haltwire.streams.worker import Worker
from tests.support.programs import wait_until


def send_step(client, kafka):
    with client.task("ACME-1", labels={"customer": "ACME-2"}) as task:
        task.step("find", args={"query": "ACME-3 OWN-4 kettle"})
    assert client.flush(30)
    [step] = kafka.read_records("steps", task_id=task.id)
    return step


def test_client_applies_the_workers_patterns_from_its_first_event_and_follows_a_reload(kafka):
    worker = kafka.start_worker({"mask": [r"ACME-\d"]})
    with Client(kafka.settings, mask=r"OWN-\d") as client:
        assert send_step(client, kafka)["args"] == {"query": "*** *** kettle"}
        assert "ACME" not in json.dumps(kafka.read_records("steps") + kafka.read_records("tasks"))
        worker.config_path.write_text(json.dumps({"kafka": kafka.section, "drop_content": True}))
        wait_until(lambda: "kettle" not in json.dumps(send_step(client, kafka)))
    assert kafka.open_status_store().commands.by_id == {}


def test_policy_record_is_a_valid_command_that_has_no_effect():
    commands = CommandSet()
    commands.add_command(Command.model_validate_json(MaskingPolicy(mask=["a"], drop_content=True).model_dump_json()))
    assert commands.list_active(0) == []


def test_policy_omits_a_pattern_from_a_variable_and_is_deleted_when_unset(kafka, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    config = load_yaml(kafka.write_config_file({"mask": ["${SECRET}", "ACME"]}), Config)
    policy = asyncio.run(publish_masking_policy(config, MaskingPolicy()))
    assert [record["mask"] for record in kafka.read_records("control")] == [["ACME"]]
    asyncio.run(publish_masking_policy(Config(kafka=kafka.settings), policy))
    assert kafka.open_status_store().masking_policy == MaskingPolicy()


def test_worker_that_starts_without_a_policy_deletes_that_of_an_earlier_configuration(kafka):
    asyncio.run(publish_masking_policy(Config(kafka=kafka.settings, drop_content=True), MaskingPolicy()))
    worker = Worker(Config(kafka=kafka.settings))
    asyncio.run(worker.connect_to_kafka())
    worker.status_store.close()
    assert kafka.read_raw(kafka.topics.control)[-1] == (MASKING_POLICY_KEY.encode(), None)
