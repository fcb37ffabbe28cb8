import time

import pytest

from haltwire.drills.fake_receivers import Slack
from haltwire.schemas.status_records import AlertStatus
from tests.support.outcome import wait_for_events
from tests.support.programs import wait_until


@pytest.fixture
def slack():
    with Slack() as server:
        yield server


def test_worker_evaluates_window_rule_and_inhibits_alerts_of_throttled_tasks(kafka, slack):
    config = {
        "detectors": {"loop": {"halt": True, "errors": 5}},
        "rules": [{"name": "burst", "by": "model", "over": "3s", "above": 479}],
        "receivers": [{"name": "chat", "slack": {"url": slack.url}}],
    }
    kafka.start_worker(config)
    store, step = kafka.open_status_store(), {"action": "chat", "model": "gpt-4o", "error": "429", "time": time.time()}
    kafka.produce_events([step | {"task_id": f"t{number}"} for _ in range(8) for number in range(60)])
    wait_for_events(store, 480)

    def list_statuses(name):
        store.poll_records()
        return [status for status in store.get_all(AlertStatus).values() if status.alert.name == name]

    wait_until(lambda: [status.state for status in list_statuses("burst")] == ["resolved"])
    (dependency,) = list_statuses("dependency_failing")
    wait_until(lambda: sum(bool(status.deliveries) for status in list_statuses("loop")) == 60)
    assert list_statuses("burst")[0].alert.evidence["value"] == 480
    assert {status.mute.by for status in list_statuses("loop")} == {dependency.alert.fingerprint}
    assert "is looping" not in str(slack.messages)
    assert kafka.read_records("control") == []
