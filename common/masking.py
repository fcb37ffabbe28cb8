"""Masks passwords, tokens, keys, and card and social security numbers in everything that is stored, logged or sent."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote, quote_plus

from pydantic_core import from_json

from haltwire.common.command_passwords import ARGUMENT_SEPARATOR, find_password_spans
from haltwire.common.digests import parse_step_args
from haltwire.common.personal_numbers import is_card_number
from haltwire.common.secret_patterns import (
    INPUT_KEYS,
    LOCATOR_KEYS,
    MASK,
    has_hint,
    is_plain,
    mask_secrets,
    mask_spans,
    search_secret_field,
    search_secret_name,
)

__all__ = ["MASK", "Masker", "find_masked_values", "is_secret_name"]


_LOOKAHEAD_LENGTH = 1000
_MAX_BARE_SECRET_LENGTH = 300
_MAX_FIELD_NAME_LENGTH = 200
_MIN_KNOWN_SECRET_LENGTH = 3
_MAX_KNOWN_SECRETS = 20


class Masker:
    """Replaces secrets with `***`. Each match of the user-defined `patterns` is masked entirely.

    With `drop_content`, the callers that store or publish an event must also remove its content.
    """

    def __init__(self, patterns: Iterable[str | re.Pattern[str]] = (), drop_content: bool = False) -> None:
        self.drop_content = drop_content
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self.is_plain: Callable[[str], object] = (lambda _: False) if self._patterns else is_plain
        """The cheapest pre-check: if true, the text has no secret. It is true for most actions and selectors."""

    def may_hold_secret(self, text: str) -> bool:
        """A fast pre-check with no false negatives."""
        return bool(self._patterns) or has_hint(text)

    def mask_text(self, text: str, limit: int | None = None, known_secrets: Sequence[str] = ()) -> str:
        """Mask secrets and each of `known_secrets` in `text`, and truncate it to `limit` characters."""
        if limit is not None and len(text) > limit:
            return self._mask_and_truncate(text, limit, known_secrets)
        for secret in known_secrets:
            text = text.replace(secret, MASK)
        for pattern in self._patterns:
            text = pattern.sub(_mask_unless_empty, text)
        return mask_secrets(text) if has_hint(text) else text

    def mask_value(self, value: Any, limit: int | None = None, known_secrets: Sequence[str] = ()) -> Any:
        """Mask secrets in JSON data recursively, and truncate each string to `limit` characters."""
        if isinstance(value, str):
            return self.mask_text(value, limit, known_secrets)
        if isinstance(value, list | tuple):
            # A header as a (name, value) pair.
            if len(value) == 2 and isinstance(value[0], str) and is_secret_name(value[0]):
                return [self.mask_text(value[0], limit), _mask_whole_value(value[1])]
            return [self.mask_value(item, limit, known_secrets) for item in _mask_argument_list(value)]
        if not isinstance(value, dict):
            is_card = type(value) is int and 10**13 <= value < 10**19 and is_card_number(str(value))
            return MASK if is_card or any(pattern.fullmatch(str(value)) for pattern in self._patterns) else value
        # For example, {"selector": "#password", "text": …} or {"name": "Authorization", "value": …}.
        locates_secret = any(_is_secret_field(value[key]) for key in LOCATOR_KEYS if key in value)
        return {
            self.mask_text(str(key), limit): (
                _mask_whole_value(item)
                if _is_secret_entry(str(key), item) or (locates_secret and key in INPUT_KEYS)
                else self.mask_value(item, limit, known_secrets)
            )
            for key, item in value.items()
        }

    def mask_args(self, args: Any, target: str | None, limit: int | None = None) -> Any:
        """Mask a step's arguments. If `target` is a secret field, its input is masked regardless of the key."""
        if _is_secret_field(target):
            if not isinstance(args, dict):
                return args and MASK
            args = {
                key: item if _is_locator(key, item, target) else _mask_whole_value(item) for key, item in args.items()
            }
        return self.mask_value(args, limit)

    def mask_step(self, fields: dict[str, Any], limit: int | None = None) -> dict[str, Any]:
        """Mask an event's fields. A secret in `args` is also masked in the others, as in the result "Typed hunter2".

        String fields are truncated to `limit` characters; structured fields may be longer in total.
        """
        if not self.may_hold_secret(repr(fields)):
            return {name: _truncate_if_text(item, limit) for name, item in fields.items()}
        args, target = parse_step_args(fields.get("args")), fields.get("target") or fields.get("selector")
        action = fields.get("action")
        is_secret_input = _is_secret_field(action) and isinstance(args, dict) and not args.keys().isdisjoint(INPUT_KEYS)
        masked = self.mask_args(args, action if is_secret_input else target)
        known_secrets = _list_encodings(find_masked_values(args, masked))
        fields_to_scan = {"args": masked} | {
            name: fields.get(name) for name in ("target", "selector", "url", "result", "error")
        }
        return {
            self.mask_text(name, limit): (
                self.mask_value(fields_to_scan[name], limit, known_secrets)
                if name in fields_to_scan
                else _mask_whole_value(item)
                if _is_secret_entry(name, item)
                else self.mask_value(item, limit)
            )
            for name, item in fields.items()
        }

    def mask_record(self, text: str, limit: int) -> str:
        """Mask a record that may be invalid JSON."""
        with suppress(ValueError):
            fields = from_json(text)
            masked = self.mask_step(fields, limit) if isinstance(fields, dict) else self.mask_value(fields, limit)
            return _truncate_if_text(json.dumps(masked, ensure_ascii=False), limit)
        # Mask before truncating: the key that marks a value as secret may come long after it.
        return self.mask_text(self.mask_text(text), limit)

    def _mask_and_truncate(self, text: str, limit: int, known_secrets: Sequence[str]) -> str:
        # Scan past `limit`, so that a secret that spans the truncation point is still detected.
        masked = self.mask_text(text[: limit + _LOOKAHEAD_LENGTH], None, known_secrets)
        if len(text) <= limit + _LOOKAHEAD_LENGTH:
            return _truncate_if_text(masked, limit)
        if not masked.endswith(MASK):  # masking shortens the text, which may move a partial secret before `limit`
            masked = masked[: max(len(masked) - _MAX_BARE_SECRET_LENGTH, masked.rfind(MASK) + len(MASK))]
        return masked[: limit - 1] + "…"


def find_masked_values(original: Any, masked: Any) -> Iterator[str]:
    """Yield the values of `original` that are entirely replaced by `MASK` in `masked`."""
    if isinstance(original, dict | list):
        items = list(original.values() if isinstance(original, dict) else original)
        if masked == MASK or type(masked) is type(original):
            masked_items = (
                [MASK] * len(items) if masked == MASK else masked.values() if isinstance(masked, dict) else masked
            )
            for pair in zip(items, masked_items, strict=False):
                yield from find_masked_values(*pair)
    elif masked == MASK and type(original) in (str, int) and len(str(original)) >= _MIN_KNOWN_SECRET_LENGTH:
        yield str(original)


def is_secret_name(name: str) -> bool:
    return _has_secret_suffix(name[-40:])


@lru_cache(maxsize=4096)
def _has_secret_suffix(name: str) -> bool:
    return search_secret_name(name) is not None


def _mask_argument_list(items: Sequence[Any]) -> Sequence[Any]:
    """Mask the passwords in a command such as `["mysql", "-pSECRET"]`, which no single item reveals."""
    if not all(type(item) is str for item in items):
        return items
    command = ARGUMENT_SEPARATOR + ARGUMENT_SEPARATOR.join(items)
    spans = find_password_spans(command)
    return mask_spans(command, spans).split(ARGUMENT_SEPARATOR)[1:] if spans else items


def _is_secret_entry(key: str, item: Any) -> bool:
    if is_secret_name(key):
        return True
    if not key.lower().endswith(("key", "tokens")) or not isinstance(item, str | list):
        return False
    # For these keys, the format of the value determines whether it is a secret.
    pair = json.dumps({"key" if key.lower().endswith("key") else "tokens": item[:60]}, default=str)
    return f'"{MASK}"' in (masked := mask_secrets(pair)) or f": {MASK}" in masked


def _is_secret_field(name: object) -> bool:
    return isinstance(name, str) and len(name) < _MAX_FIELD_NAME_LENGTH and search_secret_field(name) is not None


def _is_locator(key: str, item: Any, target: str | None) -> bool:
    """Whether an argument specifies the input's target or options, rather than its content."""
    return key not in INPUT_KEYS and (item == target or isinstance(item, int | float) or key in LOCATOR_KEYS)


def _mask_whole_value(item: Any) -> Any:
    return item if item is None or item == "" or isinstance(item, bool) else MASK


def _list_encodings(secrets: Iterable[str]) -> list[str]:
    """List the encodings of `secrets`, longest first, so that a secret that contains another is fully masked."""
    encodings = {
        encoding
        for secret in islice(secrets, _MAX_KNOWN_SECRETS)
        for encoding in (secret, json.dumps(secret)[1:-1], quote(secret, safe=""), quote_plus(secret))
    }
    return sorted(encodings, key=lambda encoding: (-len(encoding), encoding))


def _truncate_if_text[T](item: T, limit: int | None) -> T | str:
    return item[: limit - 1] + "…" if limit and isinstance(item, str) and len(item) > limit else item


def _mask_unless_empty(match: re.Match[str]) -> str:
    return match[0] and MASK
