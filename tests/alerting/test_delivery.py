"""The dispatcher and the real senders, against fake receivers, with a fake clock."""

import asyncio
import logging
import math

import pytest

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.alerting.messages import ADDRESS_UNKNOWN
from haltwire.alerting.receivers.senders import send_once
from haltwire.drills.fake_receivers import FaultResponse, PagerDuty, Slack
from haltwire.schemas.config import Config
from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import Silence
from tests.support.alerts import (
    ROUTING_KEY,
    T0,
    build_alert,
    build_tiered_config,
    checkpoint_rows,
    restart_dispatcher,
    restore_dispatcher,
)
from tests.support.programs import find_free_port


class DeliveryHarness:
    def __init__(self):
        self.now = T0
        self.slack, self.pagerduty = Slack(clock=lambda: self.now), PagerDuty(clock=lambda: self.now)
        self.dispatcher = None
        self.attempts = []

    def build_settings(self, **route):
        return build_tiered_config(self.slack.url, self.pagerduty.url, **route)

    def apply_settings(self, settings):
        self.config = Config.model_validate(settings)
        self.dispatcher = self.dispatcher or Dispatcher(self.config)
        self.dispatcher.apply_config(self.config)

    def restart_dispatcher(self):
        self.dispatcher = restart_dispatcher(self.dispatcher, self.config)

    def fire_alert(self, name="false_success", severity="critical", **fields):
        self.dispatcher.process_alert(alert := build_alert(name, self.now, severity=severity, **fields), self.now)
        return alert

    def resolve_alert(self, alert):
        self.dispatcher.process_alert(alert.build_resolved(self.now), self.now)

    def run_for(self, seconds):
        end_time, outbox = self.now + seconds, self.dispatcher.outbox
        while True:
            ready_time, identity = min(
                ((outbox.get_ready_time(key), key) for key in outbox.pending_destinations), default=(math.inf, None)
            )
            self.now = max(self.now, min(ready_time, self.dispatcher.next_deadline, end_time))
            if self.dispatcher.next_deadline <= self.now:
                self.dispatcher.advance_time(self.now)
            elif ready_time > self.now:
                return
            elif popped := self.dispatcher.pop_message(identity, self.now):
                message, destination = popped
                self.attempts.append((message.receiver, self.now - T0))
                failure = asyncio.run(send_once(message, destination, self.config)) if destination else ADDRESS_UNKNOWN
                self.dispatcher.record_attempt(message, failure, self.now)

    def get_attempt_times(self, receiver):
        return [time for name, time in self.attempts if name == receiver]

    def get_health(self, receiver):
        return next(health for health in self.dispatcher.list_receiver_health() if health.receiver == receiver)

    def get_open_flags(self):
        return [incident["open"] for incident in self.pagerduty.incidents]


@pytest.fixture
def harness():
    harness = DeliveryHarness()
    with harness.slack, harness.pagerduty:
        harness.apply_settings(harness.build_settings())
        yield harness
    assert harness.slack.violations == harness.pagerduty.violations == []


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_retriable_status_is_retried_with_backoff(harness, status):
    harness.pagerduty.faults += [FaultResponse(status)] * 3
    harness.fire_alert()
    harness.run_for(60)
    assert (harness.get_attempt_times("pager"), harness.get_attempt_times("chat"), harness.get_open_flags()) == (
        [0, 1, 3, 7],
        [0],
        [True],
    )
    assert harness.get_health("pager").state == "ok"


def test_retry_after_delays_whole_destination_across_restart(harness):
    harness.slack.faults.append(FaultResponse(429, retry_after_s=45))
    harness.fire_alert("loop", "warning")
    harness.run_for(5)
    harness.restart_dispatcher()
    harness.fire_alert("stall", "warning")
    harness.run_for(100)
    assert (harness.get_attempt_times("chat"), len(harness.slack.messages)) == ([0, 45, 46], 2)


def test_timeout_after_accepted_trigger_creates_one_incident(harness):
    settings = harness.build_settings()
    settings["receivers"][2]["pagerduty"]["timeout"] = "500ms"
    harness.apply_settings(settings)
    harness.pagerduty.faults.append(FaultResponse(hang=True))
    harness.fire_alert()
    harness.run_for(0)
    assert harness.get_health("pager").error.startswith("no response")
    harness.run_for(60)
    assert (harness.get_open_flags(), harness.get_health("pager").state) == ([True], "ok")


def test_ten_minute_connection_outage_loses_no_notification(harness):
    port = find_free_port()
    harness.apply_settings(build_tiered_config(harness.slack.url, f"http://127.0.0.1:{port}{PagerDuty.path}"))
    alert = harness.fire_alert()
    harness.run_for(200)
    harness.resolve_alert(alert)
    harness.restart_dispatcher()
    harness.run_for(400)
    health = harness.get_health("pager")
    assert (health.state, health.owed, health.error) == ("retrying", 1, "the connection was refused")
    assert "delivery_delayed" in harness.slack.messages[-1]["text"]
    with PagerDuty(port=port) as pagerduty:
        harness.run_for(200)
    assert [event["event_action"] for event in pagerduty.messages] == ["trigger", "resolve"]
    assert [incident["open"] for incident in pagerduty.incidents] == [False]
    assert harness.slack.messages[-1]["text"].startswith("Resolved: delivery_delayed")


def test_crash_between_send_and_checkpoint_creates_one_incident(harness):
    alert = harness.fire_alert()
    harness.dispatcher.advance_time(harness.now)
    checkpoint = checkpoint_rows(harness.dispatcher)
    harness.run_for(5)
    harness.dispatcher = restore_dispatcher(checkpoint, harness.config)
    harness.resolve_alert(alert)
    harness.run_for(120)
    assert [event["event_action"] for event in harness.pagerduty.messages] == ["trigger", "trigger", "resolve"]
    assert harness.get_open_flags() == [False]


def test_rejection_is_recorded_and_alerted_and_not_retried_before_repeat_interval(harness):
    harness.pagerduty.faults.append(FaultResponse(400))
    alert = harness.fire_alert(repeats=False)
    harness.run_for(3600)
    assert harness.get_attempt_times("pager") == [0]
    assert (harness.get_health("pager").state, harness.get_health("pager").refused) == ("refusing", 1)
    assert sum("delivery_failed" in message["text"] for message in harness.slack.messages) == 1
    status = {key: record for _, key, record in harness.dispatcher.drain_status_changes()}[alert.fingerprint]
    assert {delivery.receiver: delivery.outcome for delivery in status.deliveries} == {
        "chat": "sent",
        "pager": "refused",
    }
    harness.run_for(4 * 3600)
    assert harness.get_open_flags() == [True]
    assert [(alert.name, alert.status) for alert in harness.dispatcher.drain_emitted_alerts()] == [
        ("delivery_failed", "firing"),
        ("delivery_failed", "resolved"),
    ]


def test_delivery_failed_alert_uses_fallback_when_routes_select_no_other_receiver(harness):
    harness.apply_settings(harness.build_settings(receiver="chat", routes=[]))
    harness.slack.faults.append(FaultResponse(404))
    harness.fire_alert()
    harness.run_for(10)
    assert "chat (slack) refused" in harness.pagerduty.incidents[0]["summary"]


def test_two_rejecting_receivers_cause_no_alert_loop(harness):
    for receiver in (harness.slack, harness.pagerduty):
        receiver.faults += [FaultResponse(403)] * 99
    harness.fire_alert()
    harness.run_for(3600)
    assert len(harness.attempts) == 4


def test_corrected_url_receives_pending_notification(harness):
    harness.apply_settings(build_tiered_config(f"http://127.0.0.1:{find_free_port()}/mistyped", harness.pagerduty.url))
    harness.fire_alert("cost_spike", "warning", resolves=False)
    harness.run_for(30)
    harness.apply_settings(harness.build_settings())
    harness.run_for(3600)
    assert len(harness.slack.messages) == 1
    assert not harness.dispatcher.outbox.pending_destinations


def test_repeatedly_failing_message_does_not_block_queue(harness):
    harness.pagerduty.faults += [FaultResponse(500)] * 3
    harness.fire_alert("first")
    harness.fire_alert("second", task_type="other")
    harness.run_for(0)
    groups = harness.dispatcher.tables["groups"].rows
    failing_key = next(group.key for group in groups.values() if group.pending and group.pending.attempt_count)
    harness.run_for(60)
    assert harness.pagerduty.incidents[1]["dedup_key"].endswith(failing_key)


def test_incident_is_resolved_after_later_trigger_is_rejected(harness):
    first = harness.fire_alert(task_id="a")
    harness.run_for(5)
    harness.resolve_alert(first)
    second = harness.fire_alert(task_id="b")
    harness.pagerduty.faults.append(FaultResponse(400))
    harness.run_for(60)
    harness.resolve_alert(second)
    harness.run_for(120)
    assert harness.get_open_flags() == [False]


def test_queued_reminder_is_dropped_when_silenced(harness):
    harness.fire_alert()
    harness.run_for(4 * 3600 - 1)
    harness.pagerduty.faults.append(FaultResponse(429, retry_after_s=60))
    harness.run_for(5)
    times = {"starts_at": to_datetime(harness.now), "ends_at": to_datetime(harness.now + 3600)}
    harness.dispatcher.process_request(
        Silence(id="s", matchers=["severity=critical"], author="a", reason="r", **times), harness.now
    )
    harness.run_for(600)
    assert (len(harness.pagerduty.messages), harness.dispatcher.outbox.pending_destinations) == (1, [])


def test_incident_is_resolved_after_receiver_is_removed(harness):
    alert = harness.fire_alert()
    harness.run_for(5)
    harness.apply_settings({"receivers": harness.build_settings()["receivers"][:2]})
    harness.resolve_alert(alert)
    harness.run_for(120)
    assert harness.get_open_flags() == [False]


def test_removed_routing_key_after_restart_fires_incident_left_open(harness):
    alert = harness.fire_alert()
    harness.run_for(5)
    harness.apply_settings({"receivers": harness.build_settings()["receivers"][:2]})
    harness.restart_dispatcher()
    harness.resolve_alert(alert)
    harness.run_for(120)
    assert any("incident_left_open" in message["text"] for message in harness.slack.messages)


def test_ten_thousand_alerts_send_three_messages_and_one_incident(harness):
    steps = [{"number": step_number, "action": "click", "result": "no such element"} for step_number in range(3)]
    for index in range(10_000):
        harness.fire_alert("loop", task_id=str(index), evidence={"steps": steps})
        if index % 1000 == 0:
            harness.run_for(10)
    harness.run_for(600)
    assert (len(harness.slack.messages), harness.get_open_flags()) == (3, [True])
    assert "10,000 tasks" in harness.slack.messages[-1]["text"]
    group_rows = [row for (table, _), row in checkpoint_rows(harness.dispatcher).items() if table == "groups"]
    assert max(map(len, group_rows)) < 1000


def test_many_groups_send_one_slack_digest_and_respect_pagerduty_rate_limit(harness):
    harness.apply_settings(
        harness.build_settings(routes=[{"receiver": "chat", "continue": True}, {"receiver": "pager"}])
    )
    for index in range(125):
        harness.fire_alert("loop", "warning", task_type=str(index))
    harness.fire_alert("false_success")
    harness.run_for(59)
    assert (len(harness.slack.messages), len(harness.get_open_flags())) == (1, 120)
    assert "126 groups" in str(harness.slack.messages)
    assert "false_success" in harness.pagerduty.incidents[0]["summary"]
    harness.run_for(2)
    assert len(harness.get_open_flags()) == 126


def test_secrets_are_absent_from_logs_checkpoints_and_status_records(harness, caplog):
    caplog.set_level(logging.DEBUG)
    harness.slack.faults += [FaultResponse(500), FaultResponse(404)]
    harness.pagerduty.faults.append(FaultResponse(400))
    harness.fire_alert()
    harness.run_for(60)
    dispatcher = harness.dispatcher
    outputs = [
        checkpoint_rows(dispatcher),
        list(dispatcher.drain_status_changes()),
        dispatcher.list_receiver_health(),
        dispatcher.drain_emitted_alerts(),
    ]
    output_text = repr([outputs, harness.config]) + caplog.text
    assert "refused" in output_text
    assert "stand-in-secret" not in output_text
    assert ROUTING_KEY not in output_text
