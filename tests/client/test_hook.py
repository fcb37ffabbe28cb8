"""`haltwire hook` against a stub worker. tests/frameworks shows that its replies work on the real agents."""

import io
import json
import os
import subprocess
import sys

import pytest

from haltwire.client.integrations.hook import run_hook
from haltwire.schemas.api.check import CheckRequest
from haltwire.schemas.event_parser import parse_event
from tests.support.events import run_replay
from tests.support.programs import HALTWIRE, find_free_port, run_haltwire
from tests.support.stub_worker import DRAINED, HALTED, run_stub_worker

AGENT_NAMES = ["claude-code", "codex"]
TOOL_CALL = {"tool_name": "Bash", "tool_input": {"command": "ls", "description": "List"}, "tool_use_id": "call-1"}


@pytest.fixture
def worker(monkeypatch):
    for name in [name for name in os.environ if name.startswith("HALTWIRE_")]:
        monkeypatch.delenv(name)
    with run_stub_worker() as worker:
        monkeypatch.setenv("HALTWIRE_URL", worker.url)
        yield worker


@pytest.fixture
def call_hook(worker, monkeypatch, capsys):
    def call_with_event(event_name, agent_name="claude-code", fail_closed=False, **fields):
        body = json.dumps({"hook_event_name": event_name, "session_id": "s", **TOOL_CALL, **fields})
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(body.encode())))
        assert run_hook(agent_name, fail_closed=fail_closed) == 0
        return json.loads(capsys.readouterr().out)

    return call_with_event


@pytest.mark.parametrize("agent_name", AGENT_NAMES)
def test_halt_denies_the_tool_and_ends_only_claude_codes_turn(call_hook, worker, agent_name):
    assert call_hook("PreToolUse", agent_name) == {}
    worker.check_response = HALTED
    reply = call_hook("PreToolUse", agent_name)
    assert reply["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert reply.get("continue", "absent") == (False if agent_name == "claude-code" else "absent")
    assert call_hook("UserPromptSubmit", agent_name) == {
        "decision": "block",
        "reason": "haltwire: halted by on-call: why",
    }
    assert call_hook("Stop", agent_name) == {}


@pytest.mark.parametrize("agent_name", AGENT_NAMES)
def test_rule_denies_only_the_action_and_keeps_nudges(call_hook, worker, agent_name):
    worker.check_response = {"allow": False, "reason": "Blocked.", "rule": "r", "nudges": [{"message": "Stop it."}]}
    output = {"permissionDecision": "deny", "permissionDecisionReason": "Blocked.\n\nStop it."}
    assert call_hook("PreToolUse", agent_name) == {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}}
    assert worker.events == []


def test_session_is_one_task_that_waits_between_prompts(call_hook, worker):
    turn = ["UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"]
    for event_name in ["SessionStart", *turn, *turn, "SessionEnd"]:
        call_hook(event_name, tool_response={"stdout": "a", "stderr": "", "interrupted": False})
    call_hook("SessionStart", source="compact")
    events = [parse_event(json.dumps(event).encode()) for event in worker.events]
    assert [event.type for event in events] == ["start", "wait", *["step", "step", "wait"] * 2, "end"]
    assert [check.get("starting") for check in worker.checks].count(True) == 1
    step = events[3]
    assert (step.task_id, step.id, step.args, step.result) == ("s", "call-1", {"command": "ls"}, "a")


def test_drained_session_never_starts(call_hook, worker):
    worker.check_response = DRAINED
    replies = [call_hook(event_name) for event_name in ("SessionStart", "UserPromptSubmit", "SessionEnd")]
    assert replies[1]["decision"] == "block" and [event["type"] for event in worker.events] == ["end"]


@pytest.mark.parametrize(("has_prompts", "alert_count"), [(True, 0), (False, 1)])
def test_repeated_call_is_a_loop_unless_the_user_requests_it(call_hook, worker, has_prompts, alert_count):
    for index in range(12):
        if has_prompts:
            call_hook("UserPromptSubmit")
        call_hook("PostToolUse", tool_use_id=str(index), tool_response={"stdout": "3 tests failed\n" * 20})
    assert len(run_replay(worker.events, {}).get_firing("loop")) == alert_count


def test_same_call_of_two_subagents_has_two_targets(call_hook, worker):
    for agent_id in ("a", "b"):
        call_hook("PostToolUseFailure", agent_id=agent_id, error="Exit code 1")
    assert [(event["target"], event["error"]) for event in worker.events] == [
        ("ls (subagent a)", "Exit code 1"),
        ("ls (subagent b)", "Exit code 1"),
    ]


@pytest.mark.parametrize(
    "content", ["😀" * 100_000, ["x" * 200] * 6000, json.loads("[" * 300 + "]" * 300)], ids=["long", "wide", "deep"]
)
def test_oversized_call_fits_the_workers_limits(call_hook, worker, content):
    for event_name in ("PreToolUse", "PostToolUse"):
        call_hook(event_name, "codex", tool_input={"command": "rm -rf x", "content": content}, tool_response=content)
    body = json.dumps(worker.checks[0])
    assert len(body) < 1 << 20 and CheckRequest.model_validate_json(body).args["command"] == "rm -rf x"
    assert parse_event(json.dumps(worker.events[0]).encode()).args["command"] == "rm -rf x"


def test_long_results_that_differ_only_in_the_middle_stay_different(call_hook, worker):
    for middle in "ab":
        call_hook("PostToolUse", tool_response="x" * 100_000 + middle + "x" * 100_000)
    assert worker.events[0]["result"] != worker.events[1]["result"]


@pytest.mark.parametrize(
    ("variables", "response", "expected_text"),
    [
        ({"HALTWIRE_URL": "127.0.0.1:{free_port}"}, {}, "cannot reach the worker"),
        ({"HALTWIRE_URL": "https://127.0.0.1:{free_port}"}, {}, "cannot reach the worker"),
        ({"HALTWIRE_URL": "http://127.0.0.1:port"}, {}, "HALTWIRE_URL must be"),
        ({"HALTWIRE_LABELS": "shop"}, {}, "HALTWIRE_LABELS must be"),
        ({}, {"status": 401}, "HALTWIRE_AGENT_TOKEN"),
        ({}, {"check_response": "<html>"}, "unexpected response"),
        ({}, {"age_s": 40}, "cannot reach Kafka"),
    ],
)
def test_failure_is_shown_and_refuses_only_if_fail_closed(
    call_hook, worker, monkeypatch, variables, response, expected_text
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(free_port=find_free_port()))
    vars(worker).update(response)
    reply = call_hook("PreToolUse")
    assert reply.keys() == {"systemMessage"} and expected_text in reply["systemMessage"]
    assert call_hook("PreToolUse", fail_closed=True)["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert "decision" not in call_hook("Stop", fail_closed=True)


def test_url_path_and_token_are_sent(call_hook, worker, monkeypatch):
    monkeypatch.setenv("HALTWIRE_URL", f" {worker.url}/haltwire/\n")
    monkeypatch.setenv("HALTWIRE_AGENT_TOKEN", "secret\n")
    call_hook("PreToolUse")
    request = worker.last_request
    assert (request.path, request.headers["Authorization"]) == ("/haltwire/v1/check", "Bearer secret")


@pytest.mark.parametrize(("arguments", "exit_code"), [("codex", 1), ("codex --fail-closed", 2), ("claude", 1)])
def test_mistake_exits_with_the_refusal_code_only_if_fail_closed(worker, arguments, exit_code):
    result = run_haltwire("hook", *arguments.split(), input="[]")
    assert result.returncode == exit_code and "Traceback" not in result.stderr


def test_hook_imports_no_slow_module(worker):
    body = json.dumps({"hook_event_name": "PostToolUse", "session_id": "s", **TOOL_CALL})
    command = [sys.executable, "-X", "importtime", HALTWIRE, "hook", "claude-code"]
    result = subprocess.run(command, input=body, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "json" in modules and len(worker.events) == 1
    assert not modules & {"pydantic", "msgspec", "httpx", "typing", "argparse", "dataclasses", "http.client", "ssl"}
