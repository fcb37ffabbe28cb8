"""The LiteLLM guardrail, and the fields of a check that it, hooks and `exec` rely on."""

import pytest

from haltwire.detection.task import Task
from haltwire.schemas.records import to_datetime
from tests.server.test_check import ALLOWED, add_command, check_task
from tests.support.programs import wait_until

PATH = "/beta/litellm_basic_guardrail_api"


def post_call(http, trace_id="t", roles=("user",), **fields):
    messages = [{"role": role, "content": "text"} for role in roles]
    body = {"input_type": "request", "litellm_trace_id": trace_id, "structured_messages": messages, **fields}
    return http.post(PATH, json=body)


def get_action(http, *arguments, **fields):
    return post_call(http, *arguments, **fields).raise_for_status().json()["action"]


def test_guardrail_blocks_halted_task_with_large_prompt_and_api_key(start_server):
    http = start_server({"server": {"agent_token": "agent-token-of-this-test"}})
    add_command(http, "h", scope={"root_id": "t"})
    assert post_call(http).status_code == 401
    http.headers["x-api-key"] = "agent-token-of-this-test"
    reply = post_call(http, texts=["x" * 5_000_000]).json()
    assert reply == {"action": "BLOCKED", "blocked_reason": "haltwire: halted by haltwire: why"}
    assert get_action(http, "other") == get_action(http, input_type="response") == "NONE"
    assert http.post(PATH, content=b"[").status_code == 400


def test_guardrail_reads_task_and_labels_from_headers_and_key(start_server):
    http = start_server()
    for index, scope in enumerate([{"root_id": "job"}, {"team": "shop"}, {"litellm_team": "search"}]):
        add_command(http, str(index), scope=scope)
    add_command(http, "n", "nudge", message="Use the API.")
    blocked_cases = [
        {"request_headers": {"X-Haltwire-Task-Id": "job"}},
        {"request_headers": {"x-haltwire-root-id": "job"}},
        {"request_headers": {"x-haltwire-labels": "tier=1, team=shop"}},
        {"request_headers": {"x-haltwire-task-id": "[present]"}},
        {"request_data": {"user_api_key_team_alias": "search"}},
    ]
    assert {get_action(http, f"t{index}", **fields) for index, fields in enumerate(blocked_cases)} == {"BLOCKED"}
    assert get_action(http) == "NONE" and len(check_task(http)["nudges"]) == 1


def test_drain_refuses_only_task_that_is_not_known_to_run(start_server):
    http = start_server()
    assert check_task(http, "checked", starting="auto") == ALLOWED | {"starting": True}
    http.worker.tasks["reported"] = Task("reported", "reported", 1, active_at=1)
    http.worker.tasks["ended"] = Task("ended", "ended", 1, active_at=1, ended_at=2)
    add_command(http, "d", "drain")
    assert check_task(http, "checked", starting="auto") == ALLOWED
    assert get_action(http, "reported") == get_action(http, "answered", ["user", "assistant", "tool"]) == "NONE"
    assert get_action(http, "ended") == get_action(http, "new") == "BLOCKED"
    http.worker.tasks["new"] = Task("new", "new", 1, active_at=1)  # telemetry of the refused call
    assert get_action(http, "new") == "BLOCKED"


@pytest.mark.parametrize(("starting", "is_allowed"), [("auto", False), (True, True)])
def test_only_explicit_start_is_exempt_from_the_engines_halt(start_server, starting, is_allowed):
    http = start_server()
    add_command(http, "h", scope={"root_id": "t"}, cause_time=to_datetime(1))
    assert check_task(http, starting=starting)["allow"] == is_allowed


def test_heartbeats_publish_one_event_for_each_interval(start_server, kafka):
    http = start_server()
    for task_id in ("t", "t", "t", "other"):
        check_task(http, task_id, root_id="t", heartbeat=True)
    wait_until(lambda: kafka.read_records("tasks", task_id="other"))
    assert [(event["type"], event["timeout_s"]) for event in kafka.read_records("tasks", task_id="t")] == [("wait", 0)]
