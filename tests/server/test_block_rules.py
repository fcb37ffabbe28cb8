import pytest

from haltwire.client import Blocked, CheckFailed, Client, Halted, Memory
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from tests.server.test_check import ALLOWED, add_command, check_task
from tests.support.events import run_replay
from tests.support.programs import find_free_port, wait_until

RULES = [
    {"name": "large_refund", "matchers": ['action="refund"', "args.amount>500", 'team="support"'], "block": True},
    {"name": "rm_rf", "matchers": 'args.command=~".*rm -rf.*"', "block": True, "nudge": "Move it to the trash."},
    {"name": "any_refund", "matchers": 'action="refund"'},
]


def test_check_refuses_only_matching_action_and_follows_reload(start_server):
    http = start_server({"rules": RULES})
    assert check_task(http, labels={"team": "support"}) == ALLOWED
    assert check_task(http, action="refund", args={"amount": 500}) == ALLOWED
    assert check_task(http, "other", action="refund", args={"amount": 501}) == ALLOWED
    assert check_task(http, action="refund", args='{"amount": 501}') == {
        "allow": False,
        "nudges": [],
        "reason": "Blocked by the rule large_refund. Do not retry this action.",
        "rule": "large_refund",
    }
    http.worker.config = Config(kafka=http.worker.config.kafka)
    assert check_task(http, action="refund", args={"amount": 501}) == ALLOWED


def test_blocked_action_is_recorded_without_secrets_and_fires_its_rule(start_server, kafka):
    http = start_server({"rules": RULES})
    check_task(http, "short", action="bash", args={"command": "rm -rf x", "password": "hunter2x"})
    reply = check_task(http, "long", action="bash", args={"command": " " * 900_000 + "rm -rf x"})
    assert reply["reason"] == "Blocked by the rule rm_rf. Move it to the trash."
    steps = wait_until(lambda: len(events := kafka.read_records("steps")) == 2 and events)
    assert "hunter2x" not in str(steps)
    assert {alert.summary for alert in run_replay(steps, {"rules": RULES}).get_firing()} == {
        f"Task {task_id} was blocked by the rule rm_rf: bash" for task_id in ("short", "long")
    }


def test_client_raises_blocked_before_action_and_task_continues(start_server):
    http = start_server({"rules": RULES})
    with Client(Memory(), check_url=str(http.base_url), labels={"team": "support"}) as client:
        with client.task("chat", id="t") as task:
            task.check_action("refund", {"amount": 20})
            for action, args in (("refund", {"amount": 900}), ("bash", {"command": "ls; " * 9000 + "rm -rf /"})):
                with pytest.raises(Blocked, match="Blocked by the rule") as error:
                    task.check_action(action, args)
            assert error.value.rule == "rm_rf"
        assert task.outcome == "success"
        add_command(http, "h")
        with pytest.raises(Halted), client.task("chat") as task:
            task.check_action("search")


def test_client_refuses_action_if_worker_is_unreachable():
    client = Client(Memory(), check_url=f"http://127.0.0.1:{find_free_port()}")
    with client, client.task("chat") as task, pytest.raises(CheckFailed, match="could not be checked"):
        task.check_action("refund", {"amount": 1})


def test_kafka_client_without_check_url_raises(kafka, monkeypatch):
    monkeypatch.delenv("HALTWIRE_URL", raising=False)
    with Client(kafka.settings) as client, client.task("chat") as task, pytest.raises(HaltwireError, match="check_url"):
        task.check_action("refund")
