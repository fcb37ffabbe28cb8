"""Drills and the simulated fleet against an engine that is already running."""

import json
import subprocess

import pytest
import yaml

from haltwire.cli.output.drill import DRILL_RULES_PATH
from haltwire.drills.fake_receivers import FakeReceiver
from tests.support.programs import HALTWIRE, run_haltwire, wait_until

RESTART_LOOP_POLICY = """
import time
def decide(observation):
    time.sleep(max(0, observation.tick - 2) * 0.5)  # a growing delay, so the halt arrives first on any machine
    return {"action_type": "restart_service", "service": "payments-api"}
"""


@pytest.fixture
def webhook():
    with FakeReceiver() as receiver:
        yield receiver


def test_drill_with_send_alerts_through_configured_routes_and_is_halted(kafka, webhook, tmp_path):
    routes = {
        "route": {"receiver": "team", "routes": [{"matchers": ['drill="true"'], "receiver": "rehearsals"}]},
        "receivers": [{"name": "team"}, {"name": "rehearsals", "webhook": {"url": webhook.url}}],
    }
    worker = kafka.start_worker(yaml.safe_load(DRILL_RULES_PATH.read_text()) | routes)
    (tmp_path / "mine.py").write_text(RESTART_LOOP_POLICY)
    arguments = ["--policy", f"{tmp_path}/mine.py:decide", "--scenario", "s01", "--pace", "0"]
    result = run_haltwire("drill", *arguments, "--send", "--config", worker.config_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "halted by haltwire" in result.stdout
    wait_until(lambda: all(rule in json.dumps(webhook.messages) for rule in ("blind_fix", "repeated_restarts")))
    assert all(message["commonLabels"]["task_type"] == "drill" for message in webhook.messages)
    assert [end["outcome"] for end in kafka.read_records("tasks", type="end")] == ["halted"]

    with subprocess.Popen([HALTWIRE, "demo", "--url", worker.url], stdout=subprocess.DEVNULL) as demo_process:
        try:
            wait_until(
                lambda: any(
                    alert["labels"]["task_type"] == "price" for alert in kafka.read_records("alerts", name="loop")
                )
            )
        finally:
            demo_process.terminate()
    assert demo_process.returncode == 0
