import time

import pytest

from haltwire.common.commands import CommandSet
from haltwire.detection.task import Task
from haltwire.schemas.records import Command, to_datetime
from haltwire.schemas.status_records import Acknowledgements
from haltwire.status import command_feed
from tests.support.programs import wait_until
from tests.support.status import apply_record

ALLOWED = {"allow": True, "nudges": []}


def add_command(http, command_id, command_type="halt", scope=None, **fields):
    command = Command(
        command=command_type, id=command_id, scope=scope or {}, time=to_datetime(1), reason="why", **fields
    )
    http.worker.status_store.add_command(command)
    return command


def check_task(http, task_id="t", **fields):
    response = http.post("/v1/check", json={"task_id": task_id, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def test_check_refuses_halted_task_and_acknowledges_once(start_server, kafka):
    http = start_server()
    assert check_task(http) == ALLOWED
    add_command(http, "h", scope={"root_id": "t"})
    replies = [check_task(http, agent="a"), check_task(http), check_task(http, "sub", root_id="t")]
    assert {(reply["allow"], reply["reason"], reply["command"]["id"]) for reply in replies} == {
        (False, "halted by haltwire: why", "h")
    }
    assert check_task(http, "other") == ALLOWED
    acks = wait_until(lambda: len(events := kafka.read_records("tasks")) >= 2 and events)
    assert [(ack["type"], ack["task_id"], ack["command_id"]) for ack in acks] == [
        ("ack", "t", "h"),
        ("ack", "sub", "h"),
    ]


def test_check_under_drain_refuses_only_starting_root_task(start_server):
    http = start_server()
    add_command(http, "d", "drain", {"tier": "1"})
    assert check_task(http, labels={"tier": 1}) == ALLOWED
    assert check_task(http, "sub", root_id="t", starting=True) == ALLOWED
    assert check_task(http, "new", labels={"tier": 1}, starting=True)["command"]["command"] == "drain"


def test_check_by_id_alone_uses_labels_of_owned_task_earlier_check_or_root(start_server):
    http = start_server()
    http.worker.tasks["owned"] = Task("owned", "owned", 0, labels={"team": "shop"})
    http.worker.tasks["owned-sub"] = Task("owned-sub", "owned", 0)
    check_task(http, "checked", labels={"team": "shop"})
    add_command(http, "h", scope={"team": "shop"})
    assert [check_task(http, task_id)["allow"] for task_id in ("owned", "owned-sub", "checked")] == [False] * 3
    assert not check_task(http, "sub", root_id="checked")["allow"]
    assert check_task(http, "unknown") == check_task(http, "owned", starting=True, labels={"team": "b"}) == ALLOWED


def test_check_returns_nudge_once_to_each_task_unless_another_worker_has(start_server):
    http = start_server()
    add_command(http, "n", "nudge", message="use the API")
    task_hashes = {Acknowledgements.hash_task_id("elsewhere")}
    apply_record(
        http.worker.status_store, Acknowledgements(command_id="n", count=1, senders=[], task_hashes=task_hashes)
    )
    for task_id in ("a", "b"):
        reply = check_task(http, task_id)
        assert (reply["allow"], [nudge["message"] for nudge in reply["nudges"]]) == (True, ["use the API"])
        assert check_task(http, task_id) == ALLOWED
    assert check_task(http, "elsewhere") == ALLOWED


def test_starting_check_exempts_new_run_from_engine_halt_of_earlier_run_only(start_server):
    http = start_server()
    add_command(http, "first", scope={"root_id": "t"}, cause_time=to_datetime(1))
    assert not check_task(http)["allow"]
    assert check_task(http, starting=True) == check_task(http) == check_task(http, "sub", root_id="t") == ALLOWED
    add_command(http, "second", scope={"root_id": "t"}, cause_time=to_datetime(time.time()))
    assert check_task(http)["command"]["id"] == "second"
    add_command(http, "operator", scope={"root_id": "t"})
    assert check_task(http, starting=True)["command"]["id"] == "operator"


def test_invalid_check_gets_error_that_names_cause(start_server):
    http = start_server()
    for body, expected_status, expected_error in [
        (b"{}", 400, "task_id: Field required"),
        (b"[]", 400, "body: "),
        (b"{", 400, "body: Invalid JSON"),
        (b'{"task_id": "t", "labels": "a"}', 400, "labels: "),
        (b'{"task_id": "t", "args": %b}' % (b"[" * 999 + b"]" * 999), 400, "body: "),
        (b'{"task_id": "t", "args": "%b"}' % (b"x" * 2**20), 413, "the body exceeds"),
    ]:
        response = http.post("/v1/check", content=body)
        assert (response.status_code, response.json()["error"][: len(expected_error)]) == (
            expected_status,
            expected_error,
        )
    assert http.post("/v1/check", content=rb'{"task_id": 7, "args": "\ud83d", "labels": null}').json() == ALLOWED


@pytest.mark.parametrize("is_in_log", [True, False])
def test_commands_with_changes_returns_difference_on_any_worker_or_else_snapshot(start_server, monkeypatch, is_in_log):
    monkeypatch.setattr(command_feed, "MAX_CHANGES", 100 if is_in_log else 2)
    first, second = start_server(), start_server()
    for http in (first, second):
        halts = [add_command(http, f"h{index}", scope={"root_id": str(index)}) for index in range(50)]
    snapshot = first.get("/v1/commands?changes=true")
    assert (snapshot.headers["Content-Encoding"], len(snapshot.json()["commands"])) == ("gzip", 50)
    headers = {"If-None-Match": snapshot.headers["ETag"]}
    assert second.get("/v1/commands?changes=true", headers=headers).status_code == 304

    add_command(second, "new")
    add_command(second, "n", "nudge", message="text")
    second.worker.status_store.add_command(halts[0].build_resume(2, ""))
    reply = second.get("/v1/commands?changes=true", headers=headers).json()
    assert [nudge["id"] for nudge in reply["nudges"]] == ["n"]
    ids = [command["id"] for command in reply["commands"]]
    expected = (["new"], ["h0"]) if is_in_log else ([halt.id for halt in halts[1:]] + ["new"], None)
    assert (ids, reply.get("removed")) == expected


def test_long_poll_of_unchanged_commands_examines_no_command(start_server, monkeypatch):
    http = start_server()
    for index in range(50):
        add_command(http, f"h{index}", scope={"root_id": str(index)})
    headers, examined_commands = {"If-None-Match": http.get("/v1/commands").headers["ETag"]}, []
    monkeypatch.setattr(CommandSet, "is_active", lambda _, command, now: examined_commands.append(command))
    assert http.get("/v1/commands?wait=0.1", headers=headers).status_code == 304
    assert examined_commands == []
