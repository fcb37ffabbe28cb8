"""Reduces an error to a signature. An outage gives many tasks one signature, and the agents' own mistakes do not."""

import re
from collections import Counter
from collections.abc import Iterable
from zlib import crc32

from haltwire.schemas.events import Event

UNAVAILABLE = 1
"""The signature of every error that reports a service as unreachable, overloaded or refusing credentials."""
_EDGE_LENGTH = 200
"""A message has its cause at the start, and a traceback at the end."""
_BEFORE_STATUS = r"(?:^|\b(?:http|status|status_code|code|error|returned)[\W_]{0,4})"
_RATE_LIMIT = rf"{_BEFORE_STATUS}429\b|rate.?limit|too many requests|throttl|overloaded|resource.?exhausted|at capacity"
_search_rate_limit = re.compile(_RATE_LIMIT).search
_search_unavailability = re.compile(
    rf"{_RATE_LIMIT}|{_BEFORE_STATUS}(?:40[138]|5\d\d)\b"
    r"|timed out|time-?out(?:error|exception|\W*$|:| (?:after|of|exceeded|while))|deadline.?exceeded"
    r"|unavailable|unreachable|bad gateway|internal server error"
    r"|too many connections|quota|unauthorized|unauthenticated"
    r"|connect(?:ion)?.?(?:error|refused|reset|closed|aborted|failed)|(?:n't|not|to|lost) connect"
    r"|econn|etimedout|enotfound|name resolution|name or service not known"
).search
_VARIABLE_TEXT = re.compile(r"https?://\S+|\b[^\W\d]*+\d\w*+")
"""URLs, numbers and ids."""


def get_error_text(event: Event) -> str:
    """Return the start and the end of a failed step's message."""
    text = event.error if isinstance(event.error, str) else event.result or ""
    return text if len(text) <= 2 * _EDGE_LENGTH else f"{text[:_EDGE_LENGTH]} {text[-_EDGE_LENGTH:]}"


def compute_signature(error_text: str) -> int:
    text = error_text.lower()
    if _search_unavailability(text):
        return UNAVAILABLE
    return crc32(_VARIABLE_TEXT.sub("", text).encode(errors="replace"))


def is_rate_limit(error_text: str) -> bool:
    return bool(_search_rate_limit(error_text.lower()))


def count_tasks_by_signature(failures: Iterable[tuple[str, int]]) -> Counter[int]:
    """Each failure is a task id and a signature."""
    return Counter(signature for _, signature in set(failures))
