"""The reply that has the intended effect on each agent. A reply that is invalid for the agent lets its tool run.

No reply says `allow`, which would skip the agent's own permission prompt.
"""

from haltwire.client.integrations.worker_api import JsonObject


def build_claude_code_reply(event_name: str, decision: JsonObject) -> JsonObject:
    reply = _build_common_reply(event_name, decision, "")
    if is_task_refused(decision) and event_name != "UserPromptSubmit":
        # The denial alone would let the model continue, and `continue` alone would let the tool run.
        reply |= {"continue": False, "stopReason": _format_refusal(decision)}
    return reply


def build_codex_reply(event_name: str, decision: JsonObject) -> JsonObject:
    """No reply ends a turn of Codex, and one with `continue` is invalid. Its model is told that tools are refused."""
    reply = _build_common_reply(event_name, decision, "\nEvery further tool call will be refused. End your turn now.")
    if is_task_refused(decision) and event_name == "PreToolUse":
        reply["systemMessage"] = _format_refusal(decision)
    return reply


REPLY_BUILDERS = {"claude-code": build_claude_code_reply, "codex": build_codex_reply}


def is_task_refused(decision: JsonObject) -> bool:
    """A rule refuses only one action."""
    return not (decision["allow"] or decision.get("rule"))


def _build_common_reply(event_name: str, decision: JsonObject, halt_advice: str) -> JsonObject:
    messages = [nudge["message"] for nudge in decision.get("nudges", ())]
    if decision["allow"]:
        output = {"additionalContext": "\n\n".join(messages)} if messages else {}
    elif event_name == "PreToolUse":
        reason = _format_refusal(decision) + halt_advice if is_task_refused(decision) else decision["reason"]
        output = {"permissionDecision": "deny", "permissionDecisionReason": "\n\n".join([reason, *messages])}
    else:
        return {"decision": "block", "reason": _format_refusal(decision)} if event_name == "UserPromptSubmit" else {}
    return {"hookSpecificOutput": {"hookEventName": event_name, **output}} if output else {}


def _format_refusal(decision: JsonObject) -> str:
    return f"haltwire: {decision.get('reason') or 'refused'}"
