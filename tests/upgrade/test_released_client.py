"""The released client against a worker of this checkout, which has a command type that the client does not know."""

import json

import pytest

from tests.support.programs import run_haltwire

LOOPING_AGENT = """
import sys, time
from haltwire.client import Client, Halted, Kafka

destination = Kafka.model_validate_json(sys.argv[1]) if sys.argv[1].startswith("{") else sys.argv[1]
deadline = time.monotonic() + 60
try:
    with Client(destination, start_timeout_s=60).task("price") as task:
        while time.monotonic() < deadline:
            task.step("find", target="#price", result="no such element")
            time.sleep(0.05)
except Halted as error:
    print(error)
"""


@pytest.mark.parametrize("transport", ["http", "kafka"])
def test_released_client_obeys_halt_while_nudges_are_active(kafka, release, transport):
    worker = kafka.start_worker({"detectors": {"loop": {"nudge": True, "halt": True}}})
    nudge = run_haltwire("nudge", "task_type=price", "--message", "Use the API.", "--url", worker.url)
    assert nudge.returncode == 0, nudge.stderr
    agent = release.run_python("-c", LOOPING_AGENT, worker.url if transport == "http" else json.dumps(kafka.section))
    assert agent.stdout.startswith("halted by haltwire: "), agent.stderr
    assert sorted(record["command"] for record in kafka.read_records("control")) == ["halt", "nudge", "nudge"]
