"""`haltwire hook`: translates one hook event of Claude Code or Codex to events and a check. It keeps no state.

A session is one task, which waits between prompts. Under `haltwire exec` the session is part of that command's task,
and `exec` reports the start and the end.
"""

import json
import os
import sys
import time

from haltwire.client.integrations.hook_replies import REPLY_BUILDERS, is_task_refused
from haltwire.client.integrations.task_identity import build_header
from haltwire.client.integrations.tool_calls import build_check_fields, build_step_fields
from haltwire.client.integrations.worker_api import JsonObject, WorkerApi
from haltwire.schemas.errors import HaltwireError

_IDLE_TIMEOUT_S = 30 * 86400
_GATING_EVENTS = ("UserPromptSubmit", "PreToolUse")
_IDLE_EVENTS = ("Stop", "StopFailure", "Interrupt", "Notification", "PermissionRequest")
_ALLOWED: JsonObject = {"allow": True}


def run_hook(agent_name: str, *, fail_closed: bool) -> int:
    """Read the event from standard input, write the reply to standard output, and return the exit code."""
    try:
        hook_input = json.loads(sys.stdin.buffer.read().decode(errors="replace"))
        event_name, session_id = hook_input["hook_event_name"], hook_input["session_id"]
    except ValueError, KeyError, TypeError, RecursionError:
        print("haltwire: expected a JSON object with hook_event_name and session_id on standard input", file=sys.stderr)
        return 2 if fail_closed else 1  # both agents refuse the action on 2, and only report 1
    try:
        reply = _Session(agent_name, session_id).handle_event(event_name, hook_input)
    except HaltwireError as error:
        print(f"haltwire: {error}", file=sys.stderr)
        if fail_closed and event_name in _GATING_EVENTS:
            reply = REPLY_BUILDERS[agent_name](event_name, {"allow": False, "reason": f"{error}; --fail-closed is set"})
        else:
            reply = {"systemMessage": f"haltwire: {error}. This session is not monitored, and cannot be halted."}
    print(json.dumps(reply))
    return 0


class _Session:
    def __init__(self, agent_name: str, session_id: str) -> None:
        exec_task_id = os.environ.get("HALTWIRE_TASK_ID")
        self._agent_name, self._is_under_exec = agent_name, bool(exec_task_id)
        self._header = build_header(exec_task_id or session_id, os.environ.get("HALTWIRE_TASK_TYPE") or agent_name, {})
        self._worker = WorkerApi()

    def handle_event(self, event_name: str, hook_input: JsonObject) -> JsonObject:
        """Return the reply. An event whose reply cannot reach the model must not receive nudges."""
        decision = _ALLOWED
        if event_name == "PreToolUse":
            decision = self._check_task(**build_check_fields(hook_input))
        elif event_name in ("PostToolUse", "PostToolUseFailure"):
            decision = self._finish_tool_call(hook_input)
        elif event_name == "UserPromptSubmit":
            decision = self._begin_turn()
        elif self._is_under_exec:
            pass
        elif event_name in _IDLE_EVENTS:
            self._worker.post_events([self._build_wait()])
        elif event_name == "SessionStart" and hook_input.get("source") != "compact":
            if self._check_task(starting=True, nudges=False)["allow"]:  # otherwise its first prompt is refused
                self._worker.post_events([self._build_start(), self._build_wait()])
        elif event_name == "SessionEnd":
            self._report_end()
        if is_task_refused(decision) and event_name != "UserPromptSubmit":
            self._try_post_events([self._build_wait()])  # a turn that a hook ends has no `Stop` event
        return REPLY_BUILDERS[self._agent_name](event_name, decision)

    def _begin_turn(self) -> JsonObject:
        """An unconditional `starting` would refuse a running session under a drain, and exempt it from its halt."""
        decision = self._check_task(starting=False if self._is_under_exec else "auto")
        if decision["allow"]:
            events = [self._build_start()] if decision.get("starting") else []
            # A new digest is progress: a call that the user requests again is not a repeat.
            self._try_post_events(
                [*events, self._build_event("step", action="user_prompt", digest=os.urandom(8).hex())]
            )
        return decision

    def _finish_tool_call(self, hook_input: JsonObject) -> JsonObject:
        events = [self._build_event("step", **build_step_fields(hook_input))]
        self._worker.post_events([*events, self._build_wait()] if hook_input.get("is_interrupt") else events)
        # A halt here saves Claude Code one model call. Codex cannot be stopped at this point.
        return self._check_task() if self._agent_name == "claude-code" else _ALLOWED

    def _report_end(self) -> None:
        decision = self._check_task(starting="auto", nudges=False)
        outcome = "success" if decision["allow"] else "halted"
        self._worker.post_events([self._build_event("end", outcome=outcome)])

    def _check_task(self, **fields: object) -> JsonObject:
        return self._worker.post_check(self._header | fields)

    def _try_post_events(self, events: list[JsonObject]) -> None:
        """Use after a check, whose refusal or nudges must reach the agent even if this fails."""
        try:
            self._worker.post_events(events)
        except HaltwireError as error:
            print(f"haltwire: {error}", file=sys.stderr)

    def _build_start(self) -> JsonObject:
        return self._build_event("start", id=os.urandom(8).hex())

    def _build_wait(self) -> JsonObject:
        return self._build_event("wait", reason="its user", timeout_s=_IDLE_TIMEOUT_S)

    def _build_event(self, event_type: str, **fields: object) -> JsonObject:
        return {"type": event_type, "time": time.time(), **self._header, **fields}
