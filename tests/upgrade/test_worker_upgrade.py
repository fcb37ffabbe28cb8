"""A worker of the release is replaced by one of this checkout. Both are driven through public interfaces."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest

from haltwire.client import Client, Drained
from haltwire.drills.fake_receivers import ROUTING_KEY, FakeReceiver, PagerDuty
from tests.support.programs import run_haltwire, wait_until

REPEATED_STEP = {"action": "find", "target": "#price", "result": "no such element"}


@pytest.fixture
def pagerduty():
    with PagerDuty() as receiver:
        yield receiver


@pytest.fixture
def webhook():
    with FakeReceiver() as receiver:
        yield receiver


def build_config(pagerduty_url, webhook_url):
    """Only settings that the release accepts. Each loop and exceeded budget opens an incident of its own."""
    route = {"matchers": ['alertname=~"loop|budget_exceeded"'], "receiver": "pager"}
    grouping = {"group_by": ["alertname", "task_id", "team"], "group_wait": "100ms", "group_interval": "200ms"}
    return {
        # It is about noon in this zone, so the test cannot span two budget days.
        "timezone": f"Etc/GMT{datetime.now(UTC).hour - 12:+d}",
        "budgets": [
            {"name": "task", "per": "task", "limit_usd": 5},
            {"name": "team", "per": "day", "by": ["team"], "limit_usd": 10},
        ],
        "route": {"receiver": "nobody", "routes": [route], **grouping},
        "receivers": [
            {"name": "nobody"},
            {
                "name": "pager",
                "pagerduty": {"routing_key": ROUTING_KEY, "url": pagerduty_url},
                "webhook": {"url": webhook_url},
            },
        ],
    }


def build_loop_steps(task_id, step_count, task_type="price"):
    return [{"task_id": task_id, "task_type": task_type, **REPEATED_STEP}] * step_count


def build_paid_step(task_id, cost_usd, team):
    event_id = f"{task_id}-{cost_usd}"
    return {"task_id": task_id, "id": event_id, "action": "think", "cost_usd": cost_usd, "labels": {"team": team}}


def get_json(worker, path):
    return httpx.get(worker.url + path, trust_env=False, timeout=30).raise_for_status().json()


def get_spend_usd(worker):
    return get_json(worker, "/api/status")["today"]["spent_usd"]


def get_active_commands(worker):
    commands = [entry["command"] for entry in get_json(worker, "/api/status")["commands"]]
    return {command["id"]: command for command in commands}


def get_delivery_outcomes(worker, task_id):
    alerts = get_json(worker, f"/api/alerts?match=task_id={task_id}")["alerts"]
    statuses = [get_json(worker, f"/api/alerts/{alert['fingerprint']}")["status"] for alert in alerts]
    return {delivery["outcome"] for status in statuses for delivery in status["deliveries"]}


def list_dedup_keys(pagerduty, event_action):
    return [message["dedup_key"] for message in pagerduty.messages if message["event_action"] == event_action]


def list_notified_subjects(webhook, status):
    """The task id or team of each notification with `status`, sorted."""
    groups = [message["groupLabels"] for message in webhook.messages if message["status"] == status]
    return sorted(labels.get("task_id") or labels["team"] for labels in groups)


def find_dedup_key(pagerduty, text):
    """Wait for the incident that has `text` in its summary."""
    [incident] = wait_until(
        lambda: [incident for incident in pagerduty.incidents if text in incident["summary"]],
        description=f"an incident with {text!r}",
    )
    return incident["dedup_key"]


def assert_succeeded(process):
    assert process.returncode == 0, process.stderr


def test_release_fixture_imports_the_release_not_this_checkout(release):
    process = release.run_python("-c", "import haltwire.client; print(haltwire.client.__file__)")
    assert_succeeded(process)
    assert ".venv-release" in Path(process.stdout.strip()).parts


@pytest.mark.timeout(300)
def test_upgraded_worker_continues_spend_tasks_incidents_silences_and_drains(kafka, pagerduty, webhook, release):
    config = build_config(pagerduty.url, webhook.url)
    old_worker = kafka.start_worker(config, command=release.command)
    for arguments in (
        ("silence", "add", "task_type=muted", "--for", "4h"),
        ("halt", "team=mail", "--drain"),
    ):
        assert_succeeded(release.run_haltwire(*arguments, "--reason", "Maintenance", "--url", old_worker.url))
    old_events = [
        *build_loop_steps("paged", 8),
        *build_loop_steps("muted-before", 8, task_type="muted"),
        *build_loop_steps("spans-upgrade", 4),  # too few for an alert, as are the 4 after the upgrade
        build_paid_step("costly", 4, "shop"),
        *(build_paid_step(f"experiment-{index}", 4, "lab") for index in range(3)),
    ]
    kafka.produce_events(old_events)
    loop_key, budget_key = find_dedup_key(pagerduty, "paged"), find_dedup_key(pagerduty, "lab")
    wait_until(lambda: len(webhook.messages) == 2, description="both webhook notifications")
    wait_until(lambda: get_delivery_outcomes(old_worker, "paged") == {"sent"}, description="the page to be recorded")
    wait_until(
        lambda: get_delivery_outcomes(old_worker, "muted-before") == {"silenced"}, description="the silenced alert"
    )
    wait_until(lambda: get_spend_usd(old_worker) == 16, description="spend of $16")
    wait_until(lambda: get_json(old_worker, "/api/status")["events"] == len(old_events), description="all events")
    wait_until(lambda: len(get_active_commands(old_worker)) == 2, description="the operator's and the budget's drain")
    old_drains = get_active_commands(old_worker)
    [old_silence] = get_json(old_worker, "/api/silences")["silences"]
    old_worker.process.terminate()
    assert old_worker.process.wait(60) == 0
    assert len(pagerduty.messages) == 2

    # Agents keep sending while no worker runs.
    downtime_events = [build_paid_step("downtime", 1, "shop")]
    kafka.produce_events(downtime_events)
    new_worker = kafka.start_worker(config)
    wait_until(lambda: get_spend_usd(new_worker) == 17, description="spend of $17")

    # Open tasks keep their step history, their cost and their event ids.
    new_events = [
        *build_loop_steps("spans-upgrade", 4),
        *build_loop_steps("muted-after", 8, task_type="muted"),
        build_paid_step("costly", 2, "shop"),
    ]
    kafka.produce_events([build_paid_step("costly", 4, "shop"), *new_events])
    new_keys = [find_dedup_key(pagerduty, "spans-upgrade"), find_dedup_key(pagerduty, "costly")]
    [task_budget_alert] = [alert for alert in kafka.read_records("alerts") if alert["labels"].get("budget") == "task"]
    assert task_budget_alert["evidence"]["spent_usd"] == 6
    wait_until(
        lambda: kafka.read_records("control", command="halt", scope={"root_id": "costly"}),
        description="the task's halt",
    )
    wait_until(lambda: get_spend_usd(new_worker) == 19, description="spend of $19")

    # The silence mutes the alert from before the upgrade and a new one.
    [new_silence] = get_json(new_worker, "/api/silences")["silences"]
    assert old_silence.items() <= new_silence.items()
    wait_until(
        lambda: get_delivery_outcomes(new_worker, "muted-after") == {"silenced"}, description="the silenced alert"
    )
    assert get_delivery_outcomes(new_worker, "muted-before") == {"silenced"}

    # The worker resumed from the checkpoints. Reading the topics from the start would give the same totals.
    assert new_worker.get_metric("haltwire_events_total") == len(downtime_events) + len(new_events)

    # Both drains are active, under their old ids.
    active_commands = get_active_commands(new_worker)
    assert {key for key, command in active_commands.items() if command["command"] == "drain"} == old_drains.keys()
    assert all(old_drains[key].items() <= active_commands[key].items() for key in old_drains)
    with Client(new_worker.url) as client:
        for team in ("mail", "lab"):
            with pytest.raises(Drained), client.task("price", labels={"team": team}):
                pass

    # The old incidents are still open, and resolve under their old keys.
    assert list_dedup_keys(pagerduty, "resolve") == []
    kafka.produce_events([{"task_id": "paged", "outcome": "failed"}])
    wait_until(
        lambda: list_dedup_keys(pagerduty, "resolve") == [loop_key], description="the loop's incident to resolve"
    )
    request = {"budget": "team", "scope": {"team": "lab"}, "limit_usd": 100, "reason": "A launch"}
    httpx.post(f"{new_worker.url}/api/raise-limit", json=request, trust_env=False, timeout=60).raise_for_status()
    wait_until(
        lambda: budget_key in list_dedup_keys(pagerduty, "resolve"), description="the budget's incident to resolve"
    )
    assert_succeeded(run_haltwire("resume", "team=mail", "--url", new_worker.url))
    wait_until(lambda: not get_active_commands(new_worker).keys() & old_drains.keys(), description="both drains to end")
    # A webhook is sent a resolution only for an alert that is stored as notified.
    wait_until(lambda: list_notified_subjects(webhook, "resolved") == ["lab", "paged"], description="both resolutions")

    # Nothing was sent or written twice.
    new_worker.process.terminate()
    assert new_worker.process.wait(60) == 0
    assert Counter(list_dedup_keys(pagerduty, "trigger")) == dict.fromkeys([loop_key, budget_key, *new_keys], 1)
    assert list_dedup_keys(pagerduty, "resolve") == [loop_key, budget_key]
    assert list_notified_subjects(webhook, "firing") == ["costly", "lab", "paged", "spans-upgrade"]
    assert list_notified_subjects(webhook, "resolved") == ["lab", "paged"]
    assert pagerduty.violations == []
    record_ids = [record["id"] for record in kafka.read_records("alerts") + kafka.read_records("control")]
    assert len(record_ids) == len(set(record_ids))
