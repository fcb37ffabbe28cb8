"""Notifications and masking, between the release and this checkout."""

from datetime import UTC, datetime

import httpx
import pytest

from haltwire.drills.fake_receivers import ROUTING_KEY, PagerDuty
from tests.support.programs import wait_until
from tests.upgrade.test_worker_upgrade import build_paid_step, get_json, list_dedup_keys

RELEASED_AGENT = """
import json, logging, sys, time
from haltwire.client import Client, Halted, Kafka

logging.basicConfig()
try:
    with Client(Kafka(**json.loads(sys.argv[1]))) as client, client.task("price") as task:
        for _ in range(600):
            task.step("find", result="nothing")
            time.sleep(0.05)
except Halted:
    print("halted")
"""


def count_sent_alerts(worker):
    alerts = get_json(worker, "/api/alerts?match=alertname=budget_exceeded")["alerts"]
    statuses = [get_json(worker, f"/api/alerts/{alert['fingerprint']}")["status"] for alert in alerts]
    return sum(delivery["outcome"] == "sent" for status in statuses for delivery in status["deliveries"])


@pytest.mark.timeout(300)
def test_incident_that_two_scopes_shared_resolves_and_a_new_breach_gets_its_own(kafka, release):
    with PagerDuty() as pagerduty:
        route = {"matchers": ['severity="critical"'], "receiver": "pager"}
        config = {
            "timezone": f"Etc/GMT{datetime.now(UTC).hour - 12:+d}",  # about noon, so the budget's day cannot end
            "budgets": [{"name": "team", "per": "day", "by": ["team"], "limit_usd": 10}],
            "route": {"receiver": "nobody", "group_interval": "200ms", "routes": [route]},
            "receivers": [
                {"name": "nobody"},
                {"name": "pager", "pagerduty": {"routing_key": ROUTING_KEY, "url": pagerduty.url}},
            ],
        }
        old_worker = kafka.start_worker(config, command=release.command)
        kafka.produce_events([build_paid_step(team, 11, team) for team in ("lab", "mail")])
        wait_until(lambda: count_sent_alerts(old_worker) == 2, description="both breaches to be sent")
        old_worker.process.terminate()
        assert old_worker.process.wait(60) == 0
        old_triggers = list_dedup_keys(pagerduty, "trigger")
        [shared_key] = set(old_triggers)

        new_worker = kafka.start_worker(config)
        kafka.produce_events([build_paid_step("shop", 11, "shop")])
        wait_until(lambda: len(pagerduty.incidents) == 2, description="the new breach's incident")
        for team in ("lab", "mail"):
            request = {"budget": "team", "scope": {"team": team}, "limit_usd": 100, "reason": "A launch"}
            httpx.post(
                f"{new_worker.url}/api/raise-limit", json=request, trust_env=False, timeout=60
            ).raise_for_status()
        wait_until(lambda: list_dedup_keys(pagerduty, "resolve") == [shared_key], description="the old incident's end")
    _, new_incident = pagerduty.incidents
    assert ("shop" in new_incident["summary"], new_incident["open"]) == (True, True)
    assert list_dedup_keys(pagerduty, "trigger") == [*old_triggers, new_incident["dedup_key"]]


def test_released_kafka_client_ignores_the_masking_policy_and_obeys_halts(kafka, release):
    kafka.start_worker({"mask": ["ACME"], "drop_content": True, "detectors": {"loop": {"halt": True}}})
    assert kafka.read_records("control", id="masking-policy")
    process = release.run_python("-c", RELEASED_AGENT, kafka.settings.model_dump_json(include={"brokers", "topics"}))
    assert (process.stdout, process.stderr) == ("halted\n", "")
