"""What a notification says about the engine's actions, and what it omits of the steps' content."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.alerting.receivers import formatting
from haltwire.alerting.receivers.senders import send_once
from haltwire.alerting.redaction import redact_alert
from haltwire.drills.fake_receivers import ROUTING_KEY, FakeReceiver, PagerDuty, Slack
from haltwire.schemas.config import Config
from haltwire.schemas.records import Alert, Command
from tests.alerting.test_multiple_targets import Alertmanager
from tests.support.alerts import build_alert, restart_dispatcher
from tests.support.events import make_end, make_step, make_steps, run_replay
from tests.support.programs import wait_until

CONTENT = {
    "target": "PRIVATE-target",
    "args": {"query": "PRIVATE-args"},
    "url": "https://shop.example/PRIVATE-url",
    "result": "PRIVATE-result",
    "error": "PRIVATE-error",
}
WEBHOOK = {"webhook": {"url": "https://hook.test"}}


def make_looping_task(step_count=8, every=1, **end_fields):
    return [*make_steps([CONTENT] * step_count, every=every, cost_usd=0.25), make_end(at=50, **end_fields)]


def list_messages(events, receiver=WEBHOOK, **sections):
    """Replay `events`, and return the config and each message with its destination. Restarts after each record."""
    config = Config.model_validate({"receivers": [{"name": "team", **receiver}], **sections})
    dispatcher, messages = Dispatcher(config), []

    def collect_messages(now):
        dispatcher.advance_time(now)
        while identities := dispatcher.outbox.pending_destinations:
            messages.append(dispatcher.pop_message(identities[0], now))
            dispatcher.record_attempt(messages[-1][0], None, now)

    now = 0
    for record in [record for record in run_replay(events, sections).records if isinstance(record, Alert | Command)]:
        if record.time.timestamp() > now:
            collect_messages(now)
            now = record.time.timestamp()
        if isinstance(record, Alert):
            dispatcher.process_alert(record, now)
        else:
            dispatcher.process_command(record, now)
        dispatcher = restart_dispatcher(dispatcher, config)
    collect_messages(now)
    for delay_s in (60, 120, 180):
        collect_messages(now + delay_s)
    return config, messages


def list_texts(events, name, **sections):
    return [
        (formatting.format_title(message), formatting.format_summary(alert, 500))
        for message, _ in list_messages(events, **sections)[1]
        for alert in message.new + message.resolved
        if alert.name == name
    ]


@pytest.mark.parametrize("include_content", [None, True])
def test_every_receiver_kind_gets_actions_and_cost_and_content_only_on_request(kafka, include_content):
    with ExitStack() as cleanup:
        servers = {"slack": Slack(clock=iter(range(0, 999, 2)).__next__), "pagerduty": PagerDuty()}
        servers |= {"alertmanager": Alertmanager(), "webhook": FakeReceiver(), "apprise": FakeReceiver()}
        receiver = {kind: {"url": cleanup.enter_context(server).url} for kind, server in servers.items()}
        receiver["pagerduty"]["routing_key"] = ROUTING_KEY
        receiver["apprise"]["url"] = receiver["apprise"]["url"].replace("http:", "json:")
        receiver["kafka"] = {"topic": (topic := f"{kafka.settings.group}-out")}
        receiver = {kind: settings | {"include_content": include_content} for kind, settings in receiver.items()}
        events, detectors = make_looping_task(every=0, outcome="halted"), {"loop": {"halt": True}}
        config, messages = list_messages(events, receiver, detectors=detectors, kafka=kafka.section)
        for message, destination in messages:
            assert asyncio.run(send_once(message, destination, config)) is None
    for kind, server in servers.items():
        firing, *_, resolved = map(json.dumps, server.messages)
        assert "haltwire halted the task. Cost so far: $" in firing, kind
        assert "haltwire halted the task. Outcome: halted. Cost: $2.00." in resolved, kind
        assert ("PRIVATE" in firing, "PRIVATE" in resolved) == (bool(include_content),) * 2, kind
    firing, resolved = kafka.read_records(topic)
    assert resolved["evidence"] == {"spent_usd": 2, "outcome": "halted", "commands": ["halt"]}
    assert ("PRIVATE" in json.dumps([firing, resolved])) == bool(include_content)


def test_halt_after_the_first_notification_is_sent_once_at_the_next_interval():
    texts = [
        (message.cause, formatting.format_title(message))
        for message, _ in list_messages(make_looping_task()[:-1], detectors={"loop": {"halt": True}})[1]
    ]
    assert texts == [("first notification", "Warning: loop · 1 task"), ("reminder", "Warning: loop · 1 task · halted")]


def test_notification_claims_no_action_if_there_was_none():
    firing, resolved = list_texts(make_looping_task(), "loop")
    assert "haltwire" not in firing[1] + resolved[1]
    assert resolved[1].endswith(". Outcome: success. Cost: $2.00.")


def test_fleet_alert_reports_the_halt_that_it_caused():
    events = [make_step(f"t{index}", index, items=0, url="https://shop.example") for index in range(5)]
    [(_, text)] = list_texts(events, "empty_streak", detectors={"empty_streak": {"halt": True}})
    assert text.endswith("haltwire halted the latest task.")


def test_slack_message_reports_halt_of_task(kafka):
    with Slack() as slack:
        receivers = [{"name": "chat", "slack": {"url": slack.url}}]
        kafka.start_worker({"receivers": receivers, "detectors": {"loop": {"halt": True}}})
        kafka.produce_events([{"task_id": "t", "action": "find", "cost_usd": 1, **CONTENT}] * 8)
        wait_until(lambda: slack.messages)
    assert slack.messages[0]["text"] == "Warning: loop · 1 task · halted"
    assert "PRIVATE" not in json.dumps(slack.messages)


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ('find PRIVATE-target failed 6 times ("PRIVATE ("x")")', "find failed 6 times"),
        ("repeats find PRIVATE-ta… → find PRIVATE → open 3 times", "repeats find → find → open 3 times"),
        ("its last step was find PRIVATE-target", "its last step was find"),
        ("open failed twice", "open failed twice"),
    ],
)
def test_redact_alert_removes_targets_and_quotations_from_the_summary(summary, expected):
    steps = [{"action": "find", "target": "PRIVATE"}, {"action": "find", **CONTENT}, {"action": "open", "target": "f"}]
    alert = build_alert(summary=summary, evidence={"steps": steps, "errors": ["PRIVATE"], "tasks": ["t"]})
    redacted = redact_alert(alert, alert.evidence)
    assert redacted.summary == expected
    assert redacted.evidence["steps"][1:] == [{"action": "find", "error": True}, {"action": "open"}]
    assert "PRIVATE" not in redacted.model_dump_json()


def test_resolution_reports_a_halt_that_followed_a_nudge_and_the_cost_in_the_end_event():
    events = make_looping_task(30, outcome="halted", cost_usd=9)
    firing, resolved = list_texts(events, "loop", detectors={"loop": {"halt": True, "nudge": True}})
    assert (firing[0], resolved[0]) == ("Warning: loop · 1 task · nudged", "Resolved: loop · 1 task · halted")
    assert resolved[1].endswith("haltwire nudged and then halted the task. Outcome: halted. Cost: $9.00.")


def test_budget_notification_reports_only_the_drain_of_its_own_budget():
    budgets = [
        {"name": "enforced", "per": "day", "by": ["team"], "limit_usd": 1},
        {"name": "watched", "per": "day", "by": ["team"], "limit_usd": 1, "enforce": False},
    ]
    texts = list_texts([make_step(cost_usd=2, labels={"team": "a"})], "budget_exceeded", budgets=budgets)
    assert {text.split()[1]: "haltwire drained its scope." in text for _, text in texts} == {
        "enforced": True,
        "watched": False,
    }


def test_redact_alert_removes_content_that_halt_ignored_quotes_from_the_halt():
    steps = make_steps([{"action": "click", "target": "PRIVATE-target", "error": "PRIVATE-error"}] * 30, every=5)
    (alert,) = run_replay(steps, {"detectors": {"loop": {"halt": True}}}).get_firing("halt_ignored")
    assert "PRIVATE" in alert.evidence["reason"]
    assert "PRIVATE" not in redact_alert(alert, alert.evidence).model_dump_json()
