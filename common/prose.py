"""Recognizes a step that holds the agent's own text, such as a plan or a summary, and so is no evidence of progress.

`drop_content` replaces text with a hash. It prefixes the hash with a tag, so that each test here keeps its result.
"""

from typing import Any

from haltwire.common.digests import parse_step_args
from haltwire.schemas.events import Event

MIN_SENTENCE_WORDS = 5
_MAX_PROSE_LENGTH = 1000
_MIN_PROSE_WORD_FRACTION = 0.8
_PROSE_TAG, _PLAN_TAG, _ECHOED_PLAN_TAG = "#prose", "#plan", "#plan-echo"


def has_prose_result(event: Event) -> bool:
    return _has_tag(event.result, _PROSE_TAG) or _is_prose(event.result or "")


def has_plan_args(event: Event) -> bool:
    return _has_tag(event.args, _PLAN_TAG) or _has_tag(event.args, _ECHOED_PLAN_TAG) or bool(_get_plan_text(event))


def has_echoed_plan(event: Event) -> bool:
    """Whether `event.args` is a plan whose first phrase the result repeats."""
    if _has_tag(event.args, _ECHOED_PLAN_TAG):
        return True
    plan = _get_plan_text(event)
    return bool(plan) and plan[:_MAX_PROSE_LENGTH].split("\n")[0] in (event.result or "")


def get_result_tag(event: Event) -> str:
    """Return the prefix for the hash that replaces `event.result`."""
    return _PROSE_TAG if not event.url and has_prose_result(event) else ""


def get_args_tag(event: Event) -> str:
    """Return the prefix for the hash that replaces `event.args`."""
    if not has_plan_args(event):
        return ""
    return _ECHOED_PLAN_TAG if has_echoed_plan(event) else _PLAN_TAG


def _has_tag(value: Any, tag: str) -> bool:
    return type(value) is str and value.startswith(f"{tag}#")


def _get_plan_text(event: Event) -> str:
    """Return the phrases in `event.args`, one per line, if they are prose and the call names no file or record."""
    args = parse_step_args(event.args)
    values = list(args.values()) if type(args) is dict else [args]
    if (event.target and " " not in event.target) or any(type(value) is str and " " not in value for value in values):
        return ""
    phrases = []
    for value in values:  # appending to `values` makes this a breadth-first traversal
        if type(value) in (dict, list):
            values += value.values() if type(value) is dict else value
        elif type(value) is str and " " in value:
            phrases.append(value)
    text = "\n".join(phrases)
    return text if _is_prose(text) else ""


def _is_prose(text: str) -> bool:
    words = text[:_MAX_PROSE_LENGTH].split()
    word_count = sum(word.strip(".,:;!?-*#`'\"()").isalpha() or word in ("-", "*") for word in words)
    return word_count >= max(MIN_SENTENCE_WORDS, _MIN_PROSE_WORD_FRACTION * len(words))
