"""Formats steps and names for alert evidence: masks secrets, truncates, and strips control characters."""

import json
from collections.abc import Iterable
from typing import Any

from haltwire.common.content_hashes import RESULT_PADDING
from haltwire.common.formatting import strip_control_characters, truncate_text
from haltwire.common.masking import Masker, is_secret_name
from haltwire.detection.task import StepSummary
from haltwire.schemas.events import Event
from haltwire.schemas.records import to_datetime
from haltwire.state.cache import BoundedCache

MAX_NAME_LENGTH = 200
MAX_DETAIL_LENGTH = 300
_EVIDENCE_FIELDS = ("action", "target", "args", "url", "result", "error")


class EvidenceMasker:
    def __init__(self, masker: Masker) -> None:
        self.masker = masker
        self.mask_name = BoundedCache(self._mask_name).__getitem__
        self._has_secret_key = BoundedCache[tuple[str, ...], bool](lambda keys: any(map(is_secret_name, keys)), 1024)

    def _mask_name(self, text: str) -> str:
        """Mask and truncate an action, target, label or model name, so that it can be stored."""
        if self.masker.is_plain(text):
            return text
        return strip_control_characters(self.masker.mask_text(text, MAX_NAME_LENGTH))

    def mask_target(self, event: Event) -> str | None:
        """Mask `event.target`, including when it is a copy of a secret argument."""
        target, args = event.target, event.args
        if target and type(args) is dict and self._has_secret_key[tuple(args)]:
            target = self.masker.mask_step({"target": target, "args": args}, MAX_NAME_LENGTH)["target"]
        return target and self.mask_name(target)

    def mask_step(self, number: int, time: float, event: Event, max_length: int = MAX_DETAIL_LENGTH) -> dict[str, Any]:
        """Serialize and mask all evidence fields. This is slow: call it only for a step likely to be in an alert."""
        fields = {field: value for field in _EVIDENCE_FIELDS if (value := getattr(event, field))}
        if self.masker.drop_content and event.result:
            fields["result"] = event.result.rstrip(RESULT_PADDING)
        masked = self.masker.mask_step(fields, max_length)
        if not isinstance(masked.get("args", ""), str):
            masked["args"] = truncate_text(json.dumps(masked["args"], ensure_ascii=False), max_length)
        names = {
            field: strip_control_characters(truncate_text(masked[field], MAX_NAME_LENGTH))
            for field in ("action", "target")
            if field in masked
        }
        return {"number": number, "time": to_datetime(time).isoformat()} | masked | names


def serialize_steps(steps: Iterable[StepSummary]) -> list[dict[str, Any]]:
    return [
        {"number": number, "time": to_datetime(time).isoformat(), "action": action}
        | ({"target": target} if target else {})
        for number, time, action, target in steps
    ]


def format_step(step: StepSummary) -> str:
    """Format the action and target, as in `click #price`."""
    return truncate_text(f"{step[2]} {step[3] or ''}".strip(), 60)


def format_task_type(task_type: str) -> str:
    """Return the subject of a summary about all tasks of `task_type`."""
    return f"Tasks of type {truncate_text(task_type, 40)}" if task_type else "Tasks with no type"
