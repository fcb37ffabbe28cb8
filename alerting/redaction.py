"""Removes the content of steps from an alert, for a destination without `include_content`.

Detectors keep content in three places: under the evidence keys in `_CONTENT_KEYS`, in a closing `("…")` of the summary,
and after an action's name in the summary, as the target of a step in the evidence. The reason of the engine's own halt
is such a summary, and `halt_ignored` quotes it.
"""

import re
from collections.abc import Mapping
from itertools import takewhile
from operator import eq
from typing import Any

from haltwire.schemas.records import ENGINE_AUTHOR, Alert

_CONTENT_KEYS = frozenset({"target", "args", "url", "urls", "result", "results", "error", "errors"})
_QUOTATION_START = ' ("'


def redact_alert(alert: Alert, firing_evidence: Mapping[str, Any]) -> Alert:
    """A resolved `alert` repeats the summary without the steps, which `firing_evidence` still has."""
    summary = alert.summary.partition(_QUOTATION_START)[0]
    steps = firing_evidence.get("steps")
    targets = [(step.get("action"), step.get("target")) for step in steps] if isinstance(steps, list) else []
    # Longest first, since one target may be a prefix of another.
    for action, target in sorted(filter(all, targets), key=lambda pair: -len(pair[1])):
        summary = _remove_target(summary, action, target.rstrip())
    evidence = _redact_value(alert.evidence)
    if alert.name == "halt_ignored" and evidence.get("author", ENGINE_AUTHOR) == ENGINE_AUTHOR:
        evidence.pop("reason", None)
    return alert.model_copy(update={"summary": summary, "evidence": evidence})


def _remove_target(summary: str, action: str, target: str) -> str:
    """Replace `action target` with `action`, also where it is truncated."""
    for match in reversed(list(re.finditer(re.escape(f"{action} "), summary))):
        rest = summary[match.end() :]
        length = sum(takewhile(bool, map(eq, rest, target, strict=False)))  # of the common prefix
        is_truncated = rest[length : length + 1] == "…"
        if is_truncated or (length == len(target) and not rest[length : length + 1].isalnum()):
            summary = summary[: match.end() - 1] + rest[length + is_truncated :]
    return summary


def _redact_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_redact_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    failure = {"error": True} if value.get("error") else {}
    return {key: _redact_value(item) for key, item in value.items() if key not in _CONTENT_KEYS} | failure
