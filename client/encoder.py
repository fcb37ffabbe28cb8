"""Masks, truncates, validates and serializes events."""

import json
import logging
import math
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import count, islice
from typing import Any, NamedTuple

import msgspec
from pydantic import BaseModel, ValidationError

from haltwire.common.content_hashes import drop_event_content
from haltwire.common.digests import parse_step_args, seal_step
from haltwire.common.formatting import truncate_text
from haltwire.common.masking import Masker
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.event_coercion import convert_to_text
from haltwire.schemas.events import EVENT_ADAPTER, Event, dump_event
from haltwire.schemas.masking_policy import MaskingPolicy

MAX_NAME_LENGTH = 200
MAX_TEXT_LENGTH = 2000
MAX_ARGS_LENGTH = 8000
MAX_ITEMS = 50
MAX_DEPTH = 10

_MAX_LENGTHS = {
    **dict.fromkeys(
        ("action", "model", "provider", "service_tier", "response_id", "source", "digest", "reason"), MAX_NAME_LENGTH
    ),
    **dict.fromkeys(("target", "url", "result", "error"), MAX_TEXT_LENGTH),
    "args": MAX_ARGS_LENGTH,
}
_LABEL_FIELDS = {"task_type", "agent", "labels"}
_HASHED_FIELDS = {"task_id", "action", "target", "args", "url", "digest", "error"}

type EventFields = dict[str, Any]
"""An event's fields as the agent provided them, with `args` and `result` as snapshots."""

log = logging.getLogger("haltwire")


class EncodedEvent(NamedTuple):
    key: str
    is_step: bool
    body: bytes


def snapshot_value(value: object) -> str | bytes | None:
    """Return an immutable copy of `value`. This is the only encoding step that runs on the caller's thread."""
    if value is None or isinstance(value, str):
        return value
    try:
        return _encode_msgpack(value)
    except Exception:
        with suppress(Exception):  # an integer beyond 64 bits, or a lone surrogate
            return _encode_msgpack(
                _to_json_value(json.loads(json.dumps(value, default=_to_encodable), parse_int=_parse_bounded_int))
            )
    return describe_value(value)


def describe_value(value: object) -> str:
    """Return `str(value)`, prefixed with the type name for an exception, or only the type name if `str` raises."""
    with suppress(Exception):
        return f"{type(value).__name__}: {value}".removesuffix(": ") if isinstance(value, BaseException) else str(value)
    return f"<{type(value).__name__}>"


def _to_encodable(value: object) -> object:
    return dict(value) if isinstance(value, BaseModel) else describe_value(value)


def _parse_bounded_int(digits: str) -> int | str:
    return int(digits) if len(digits) < 19 else digits


_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_to_encodable).encode


class EventEncoder:
    def __init__(self, mask: Iterable[str | re.Pattern[str]], drop_content: bool = False) -> None:
        self._client_patterns, self._client_drop_content = list(mask), drop_content
        self._engine_policy: MaskingPolicy | None = None
        try:
            self._masker = Masker(self._client_patterns, drop_content)
        except re.error as error:
            raise HaltwireError(f"mask: not a regular expression: {error}") from None
        self._sequence_numbers = count(1)
        self._salt = secrets.token_bytes(16)
        self.reset_instance_id()

    def apply_policy(self, policy: MaskingPolicy | None) -> None:
        """Add the engine's settings to the client's own."""
        if policy and policy is not self._engine_policy:
            self._engine_policy = policy
            self._masker = Masker(
                [*self._client_patterns, *policy.mask], self._client_drop_content or policy.drop_content
            )

    def reset_instance_id(self) -> None:
        """Generate a new `instance_id`, so that a forked process does not reuse its parent's event ids."""
        self.instance_id = secrets.token_hex(6)

    def mask_text(self, value: object, max_length: int = MAX_NAME_LENGTH) -> str:
        return self._masker.mask_text(_replace_lone_surrogates(describe_value(value)), max_length)

    def mask_labels(self, labels: Mapping[str, object]) -> dict[str, str]:
        texts = {
            _replace_lone_surrogates(str(name)): _replace_lone_surrogates(describe_value(value))
            for name, value in labels.items()
            if value is not None
        }
        masked: dict[str, str] = self._masker.mask_value(texts, MAX_NAME_LENGTH)
        return masked

    def encode_event(self, raw_fields: EventFields) -> EncodedEvent:
        fields = {name: _restore_field(name, value) for name, value in raw_fields.items() if value is not None}
        fields["id"] = f"{self.instance_id}-{next(self._sequence_numbers)}"
        if fields["type"] == "step":
            fields["sealed"] = self._compute_fingerprint(fields)
        fields |= self._mask_fields(fields)
        if self._engine_policy and self._engine_policy.mask:  # these were masked before the policy was known
            fields |= {name: self._masker.mask_value(fields[name]) for name in _LABEL_FIELDS & fields.keys()}
        event = _validate_fields(fields)
        body = dump_event(drop_event_content(event) if self._masker.drop_content else event)
        return EncodedEvent(fields["root_id"], fields["type"] == "step", body)

    def encode_check(self, header: EventFields, action: str, args: str | bytes | None) -> bytes:
        """Mask `args` but do not truncate them: a rule must see all of a long command."""
        fields = {"action": _restore_field("action", action), "args": args and _restore_field("args", args)}
        return msgspec.json.encode(header | self._masker.mask_step(fields))

    def _compute_fingerprint(self, fields: dict[str, Any]) -> str:
        """Hash the step before masking and truncation, which could make distinct steps equal."""
        hashed_fields = {name: fields[name] for name in _HASHED_FIELDS & fields.keys()}
        if "result" in fields:
            hashed_fields["result"] = convert_to_text(fields["result"])
        return "".join(map(self._salt_hash, seal_step(Event(**hashed_fields))))

    def _salt_hash(self, step_hash: bytes) -> str:
        """An unsalted hash would let a consumer of the topic brute-force a short secret."""
        return blake2b(step_hash, key=self._salt, digest_size=8).hexdigest()

    def _mask_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(args := fields.get("args"), str) and len(args) > MAX_TEXT_LENGTH:
            fields = fields | {"args": parse_step_args(args)}  # truncating JSON text would lose its later arguments
        pruned = {name: _prune_value(fields[name]) for name in _MAX_LENGTHS.keys() & fields.keys()}
        if isinstance(pruned.get("result"), str):  # avoid scanning text that truncation will discard
            pruned["result"] = pruned["result"][: 2 * MAX_TEXT_LENGTH]
        masked = self._masker.mask_step(pruned, MAX_TEXT_LENGTH)
        if "result" in masked:
            masked["result"] = convert_to_text(masked["result"])
        for name, value in masked.items():
            if len(convert_to_text(value)) > _MAX_LENGTHS[name]:
                masked[name] = self._truncate_value(value, _MAX_LENGTHS[name])
        return masked

    def _truncate_value(self, value: Any, max_length: int) -> Any:
        """Truncate the long strings in a structure first, so that rules can still read the other arguments."""
        for max_item_length in (MAX_TEXT_LENGTH, MAX_NAME_LENGTH) if isinstance(value, dict | list) else ():
            if len(convert_to_text(shortened := self._masker.mask_value(value, max_item_length))) <= max_length:
                return shortened
        return truncate_text(convert_to_text(value), max_length)


def _validate_fields(fields: dict[str, Any]) -> Event:
    """Omit the invalid fields, so that the event and its spend are not lost."""
    try:
        return EVENT_ADAPTER.validate_python(fields)
    except ValidationError as error:
        errors = {detail["loc"][0]: detail["msg"] for detail in error.errors(include_input=False)}
    for name, message in errors.items():
        log.warning("omitted invalid field %s from a %s event: %s", name, fields["type"], message)
    return EVENT_ADAPTER.validate_python({name: value for name, value in fields.items() if name not in errors})


def _restore_field(name: str, value: Any) -> Any:
    if name in ("args", "result") and isinstance(value, bytes):
        return _to_json_value(msgspec.msgpack.decode(value))
    if name in _MAX_LENGTHS and not (name == "error" and value is True):
        return _replace_lone_surrogates(describe_value(value))
    return value


def _to_json_value(value: Any, depth: int = 0) -> Any:
    if isinstance(value, dict | list) and depth < 10 * MAX_DEPTH:
        if isinstance(value, list):
            return [_to_json_value(item, depth + 1) for item in value]
        return {str(_to_json_value(key)): _to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _replace_lone_surrogates(describe_value(value))


def _prune_value(value: Any, depth: int = 0) -> Any:
    if not isinstance(value, dict | list):
        return value
    if depth == MAX_DEPTH:
        return "…"
    if isinstance(value, list):
        return [_prune_value(item, depth + 1) for item in value[:MAX_ITEMS]] + ["…"] * (len(value) > MAX_ITEMS)
    pruned = {key: _prune_value(item, depth + 1) for key, item in islice(value.items(), MAX_ITEMS)}
    return pruned | {"…": "…"} if len(value) > MAX_ITEMS else pruned


def _replace_lone_surrogates(text: str) -> str:
    """JSON encoders reject lone surrogates."""
    return text if text.isascii() else text.encode(errors="replace").decode()
