"""Formats durations, counts and scopes, and truncates text."""

import json
import re
from collections.abc import Mapping

from haltwire.schemas.settings.base import SECONDS_PER_UNIT

PAST_TENSE_BY_COMMAND = {"halt": "halted", "drain": "drained", "nudge": "nudged", "resume": "resumed"}

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units, such as `1h5m`."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    remainder = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, remainder = divmod(remainder, int(SECONDS_PER_UNIT[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def strip_control_characters(text: str) -> str:
    return text if text.isprintable() else _CONTROL_CHARACTERS.sub(" ", text)


def format_scope(scope: Mapping[str, str]) -> str:
    """Format the scope of a command or a budget, in the syntax in which an operator can type it."""
    matchers = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in scope.items())
    return ", ".join(matchers) or "the fleet"
