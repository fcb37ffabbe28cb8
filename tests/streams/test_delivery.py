"""Delivery from worker processes to fake receivers."""

import json
import signal
import time

import pytest
from confluent_kafka import Producer
from msgspec import Raw

from haltwire.common.kafka import build_client_options
from haltwire.drills.fake_receivers import ROUTING_KEY, FakeReceiver, FaultResponse, PagerDuty, Slack
from haltwire.schemas.delivery_requests import ResolveAlert
from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import AlertStatus, PartitionProgress, ReceiverHealth, Silence
from haltwire.streams.runtime.envelopes import OPERATOR_SOURCE, AlertMessage, Envelope, OperatorMessage, encode_msgpack
from haltwire.streams.runtime.serialization import encode_json
from tests.support.alerts import build_alert, build_tiered_config
from tests.support.programs import wait_until


@pytest.fixture
def slack():
    with Slack() as receiver:
        yield receiver


@pytest.fixture
def pagerduty():
    with PagerDuty() as receiver:
        yield receiver


def send_delivery_envelope(kafka, *items, source=OPERATOR_SOURCE, is_lagging=False):
    producer = Producer(build_client_options(kafka.settings))
    producer.produce(
        kafka.topics.delivery,
        encode_msgpack(Envelope(source, list(map(encode_json, items)), is_lagging=is_lagging)),
        partition=0,
    )
    assert producer.flush(60) == 0


def send_operator_request(kafka, request):
    send_delivery_envelope(kafka, OperatorMessage(Raw(request.model_dump_json())))


def read_status_records(store, record_type):
    store.poll_records()
    return list(store.get_all(record_type).values())


def read_delivery_outcomes(store, name):
    statuses = [status for status in read_status_records(store, AlertStatus) if status.alert.name == name]
    return [delivery.outcome for status in statuses for delivery in status.deliveries]


def build_end_events(outcome, count, **fields):
    return [{"task_id": f"{outcome}-{n}", "outcome": outcome, "task_type": "price", **fields} for n in range(count)]


def test_notification_in_flight_when_the_worker_is_killed_is_resent_and_resolved(kafka, slack, pagerduty):
    config = build_tiered_config(slack.url, pagerduty.url, group_interval="200ms")
    config["receivers"][2]["pagerduty"]["timeout"] = "5m"
    pagerduty.faults.append(FaultResponse(hang=True))
    config["receivers"][2]["pagerduty"] |= {"routing_key": "${PAGER_KEY}", "url": "${PAGER_URL}"}
    secrets = {"PAGER_KEY": ROUTING_KEY, "PAGER_URL": pagerduty.url}
    first_worker = kafka.start_worker(config, env=secrets)
    kafka.produce_events(build_end_events("hallucination", 1))
    wait_until(
        lambda: pagerduty.messages and slack.messages, description="a Slack message while the PagerDuty request hangs"
    )
    first_worker.kill()

    # The next owner has different routes and no PagerDuty receiver.
    config = {"route": {"receiver": "nobody"}, "receivers": config["receivers"][:2]}
    second_worker, store = kafka.start_worker(config, env=secrets), kafka.open_status_store()
    wait_until(lambda: len(pagerduty.messages) == 2, description="the trigger to be resent")
    [status] = read_status_records(store, AlertStatus)
    send_operator_request(kafka, ResolveAlert(fingerprint=status.key, author="on-call", reason="refunded"))
    wait_until(lambda: not pagerduty.incidents[0]["open"], description="the incident to be resolved")
    assert [event["event_action"] for event in pagerduty.messages] == ["trigger", "trigger", "resolve"]
    assert (
        wait_until(lambda: kafka.read_records("alerts", status="resolved"))[0]["summary"]
        == "Resolved by on-call: refunded"
    )
    logs_and_records = str(
        [first_worker.log, second_worker.log, kafka.read_raw(kafka.topics.status), kafka.read_raw(kafka.topics.alerts)]
    )
    assert ROUTING_KEY not in logs_and_records
    assert "stand-in-secret" not in logs_and_records


def test_two_workers_notify_a_group_once_and_share_silences_and_inhibitions(kafka, pagerduty):
    config = build_tiered_config(pagerduty=pagerduty.url, receiver="pager", routes=[], group_interval="1h")
    config["detectors"] = {"failure_rate": "off"}
    config["inhibit_rules"] = [{"source_matchers": ["alertname=false_success"], "target_matchers": ["alertname=loop"]}]
    workers, store = [kafka.start_worker(config, wait=False) for _ in range(2)], kafka.open_status_store()

    def are_both_serving():
        worker_names = {
            progress.worker for progress in read_status_records(store, PartitionProgress) if progress.stage == "task"
        }
        return len(worker_names) == 2 and all(worker.get_status_code("/readyz") == 200 for worker in workers)

    wait_until(are_both_serving, 120)
    times = {"starts_at": to_datetime(time.time()), "ends_at": to_datetime(time.time() + 3600)}
    send_operator_request(
        kafka, Silence(id="s", matchers=["alertname=timeout"], author="on-call", reason="known", **times)
    )
    wait_until(lambda: read_status_records(store, Silence))
    kafka.produce_events(build_end_events("hallucination", 20))
    wait_until(lambda: len(results := read_delivery_outcomes(store, "false_success")) == 20 and "sent" in results)
    kafka.produce_events(build_end_events("loop", 20) + build_end_events("timeout", 20))
    expected = ["inhibited"] * 20 + ["silenced"] * 20
    wait_until(lambda: read_delivery_outcomes(store, "loop") + read_delivery_outcomes(store, "timeout") == expected)
    assert all(worker.get_metric("haltwire_alerts_total") for worker in workers)
    assert [event["payload"]["class"] for event in pagerduty.messages] == ["false_success"]


def test_delivery_skips_resolved_backlog_reports_a_rejection_and_applies_a_reload(kafka, slack):
    topic = f"team-of-{kafka.settings.group}"
    config = {"receivers": [{"name": "chat", "slack": {"url": slack.url}}, {"name": "team", "kafka": {"topic": topic}}]}
    worker, store = kafka.start_worker(config), kafka.open_status_store()
    slack.faults.append(FaultResponse(410))
    ended_alert, firing_alert = build_alert("ended"), build_alert("ongoing")
    backlog = (ended_alert, firing_alert, ended_alert.build_resolved(time.time()))
    late_messages = [AlertMessage(alert, late=True) for alert in backlog]
    send_delivery_envelope(kafka, *late_messages[:2], source="task-99", is_lagging=True)
    send_delivery_envelope(kafka, late_messages[2], source="task-99")
    wait_until(lambda: [record["name"] for record in kafka.read_records(topic)] == ["ongoing", "delivery_failed"])
    expected_states = {"chat": "refusing", "team": "ok"}
    wait_until(
        lambda: (
            {health.receiver: health.state for health in read_status_records(store, ReceiverHealth)} == expected_states
        )
    )
    assert worker.get_metric('haltwire_deliveries_total{receiver="chat",result="refused"}') == 1

    with Slack() as new_slack:
        config["receivers"] = [{"name": "ops", "slack": {"url": new_slack.url}}]
        worker.config_path.write_text(json.dumps({"kafka": kafka.section, **config}))
        worker.process.send_signal(signal.SIGHUP)
        assert wait_until(lambda: new_slack.messages)[0]["text"] == "Warning: ongoing · price"
    wait_until(lambda: [health.receiver for health in read_status_records(store, ReceiverHealth)] == ["ops"])


def test_idle_fleet_sends_heartbeats_and_fires_fleet_silent_until_an_event_arrives(kafka, pagerduty):
    with FakeReceiver() as heartbeat_receiver:
        liveness_config = {
            "heartbeat": {"url": heartbeat_receiver.url, "interval": "500ms"},
            "fleet_silence": {"after": "4s"},
        }
        config = build_tiered_config(pagerduty=pagerduty.url, group_interval="200ms", routes=[{"receiver": "pager"}])
        kafka.start_worker(config | liveness_config)
        wait_until(lambda: len(heartbeat_receiver.messages) >= 2, description="two heartbeats")
        assert "fleet_silent" in wait_until(lambda: pagerduty.incidents)[0]["summary"]

        def produce_step_and_check_resolved():
            kafka.produce_events([{"task_id": "t", "action": "work"}])
            return not pagerduty.incidents[0]["open"]

        wait_until(produce_step_and_check_resolved)
