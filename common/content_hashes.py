"""Replaces the content of an event with hashes, for `drop_content`.

The replacements keep what detectors need: which fields were set, which values are equal, whether a result is short,
whether text is prose, and the site of a URL.
"""

import re

from msgspec.structs import replace
from xxhash import xxh32_hexdigest

from haltwire.common.digests import MIN_FULL_RESULT_LENGTH, hash_result, seal_step, strip_run_metadata
from haltwire.common.prose import get_args_tag, get_result_tag
from haltwire.common.urls import extract_site, remove_page_path
from haltwire.schemas.events import BLOCKED_ERROR_PREFIX, Event

RESULT_PADDING = "."
_HEX_TO_LETTERS = str.maketrans("0123456789abcdef", "ghjkmnpqrstvwxyz")
"""A result's hash ignores hex ids, so replacements in hex would all be equal."""
_match_blocked_error = re.compile(rf"{BLOCKED_ERROR_PREFIX}[\w.-]{{1,100}}\. ").match
"""The rule's name is kept: without the arguments, only it shows which rule matched."""


def drop_event_content(event: Event) -> Event:
    """Return a copy of `event` with no content, and with the same step hashes."""
    sealed = b"".join(seal_step(event)).hex() if event.action else event.sealed
    blocked_error = isinstance(event.error, str) and _match_blocked_error(event.error)
    return replace(
        event,
        sealed=sealed,
        selector=None,
        reason=None,
        target=event.target and _hash_text(event.target),
        args=event.args and get_args_tag(event) + _hash_text((sealed or "")[:16]),
        url=event.url and _hash_url(event.url),
        result=event.result and _hash_result(event.result, event.url or "", get_result_tag(event)),
        digest=event.digest and _hash_text(event.digest),
        error=blocked_error[0] if blocked_error else event.error and True,
    )


def _hash_text(text: str) -> str:
    return f"#{xxh32_hexdigest(text.encode(errors='replace')).translate(_HEX_TO_LETTERS)}"


def _hash_url(url: str) -> str:
    site = extract_site(url)
    return f"//{f'[{site}]' if ':' in site else site}/{_hash_text(url)}"


def _hash_result(result: str, url: str, tag: str) -> str:
    text = tag + _hash_text(hash_result(strip_run_metadata(remove_page_path(result, url))))
    return text.ljust(MIN_FULL_RESULT_LENGTH, RESULT_PADDING) if len(result) >= MIN_FULL_RESULT_LENGTH else text
