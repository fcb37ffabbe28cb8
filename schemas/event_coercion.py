"""Coerces alternative field formats. Used only for records that fail schema validation."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic_core import from_json

from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.usage import UsageAliases

OUTCOME_ALIASES = {"extraction_empty": "empty", "validator_error": "hallucination"}
_FREE_TEXT_FIELDS = ("target", "selector", "result", "digest")
_COUNT_FIELDS = ("items", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_USAGE_OBJECT_FIELDS = ("usage", "usage_metadata", "usageMetadata", "token_usage")
_USAGE_ALIASES = frozenset(UsageAliases.__struct_fields__)
_USAGE_KEY = re.compile("token|eval_count|^cache|^server_tool_use$", re.IGNORECASE)
# Truncating a UTF-16 string (JavaScript, Java) can leave a lone surrogate. Rejecting it would lose the step's cost.
_LONE_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[T ]+(\d\d?)(:[\d:.,]+) ?(?:Z|UTC|GMT)??([-+][\d:]+)?")
_JAVASCRIPT_DATE = re.compile(r"(\w{3} \w{3} \d\d \d{4} [\d:]+) GMT([-+]\d{4})")
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b")


def coerce_fields(raw: bytes) -> dict[str, Any]:
    """Return the fields of `raw` in the schema's formats. Raises `ValueError` if `raw` is not JSON."""
    try:
        record = from_json(replace_lone_surrogates(raw).decode())
    except UnicodeDecodeError:
        raise InvalidEventError("not UTF-8 text; save or send it as UTF-8") from None
    if not isinstance(record, dict):
        raise InvalidEventError("not a JSON object")
    fields = {name: value for name, value in record.items() if value != "" or name in _FREE_TEXT_FIELDS}
    for name in ("type", "outcome"):
        if isinstance(enum_value := fields.get(name), str):
            enum_value = enum_value.strip().lower()
            fields[name] = OUTCOME_ALIASES.get(enum_value, enum_value)
    for name in _FREE_TEXT_FIELDS:
        if fields.get(name) is not None:
            fields[name] = convert_to_text(fields[name])
    for name in _COUNT_FIELDS:
        if isinstance(number := fields.get(name), str):
            with suppress(ValueError):
                fields[name] = float(number)  # as in "1e3"
    if isinstance(error := fields.get("error"), dict | list):
        fields["error"] = convert_to_text(error) if error else None
    if "labels" in fields:
        fields["labels"] = None if fields["labels"] == [] else coerce_labels(fields["labels"])
    if fields.get("time") is not None:
        fields["time"] = parse_time(fields["time"])
    if "usage" in fields or not _USAGE_ALIASES.isdisjoint(fields):
        fields["usage"] = _collect_usage(fields)
    return {name: value for name, value in fields.items() if name not in _USAGE_ALIASES}


def _collect_usage(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the record's usage object, which may be JSON text, have another name, or be merged into the record."""
    usage = next((fields[name] for name in _USAGE_OBJECT_FIELDS if fields.get(name) is not None), None)
    if isinstance(usage, str):
        with suppress(ValueError):
            usage = from_json(usage)
    if isinstance(usage, dict):
        return usage
    merged = {name: value for name, value in fields.items() if value is not None and _USAGE_KEY.search(name)}
    if "input_tokens" in merged or "output_tokens" in merged:
        merged.pop("total_tokens", None)  # beside haltwire's own fields, it may be a running total
    if _USAGE_ALIASES.isdisjoint(merged):
        return None if usage is None else {}
    if "cache_read_input_tokens" in merged or "cache_creation_input_tokens" in merged:
        fields.pop("input_tokens", None)  # it is Anthropic's count, which excludes them
    return merged


def coerce_labels(labels: object) -> object:
    if isinstance(labels, dict):
        return {name: convert_to_text(value) for name, value in labels.items() if value is not None}
    return None if labels == [] else labels  # an empty map, as PHP and Lua write it


def replace_lone_surrogates(raw: bytes) -> bytes:
    if b"\\ud" not in raw and b"\\uD" not in raw:
        return raw
    return _LONE_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", raw)


def parse_time(value: object) -> float | datetime:
    """Parse a timestamp in any unambiguous format, or raise `InvalidEventError`."""
    text = str(value).strip().replace(":59:60", ":59:59")  # a leap second
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    with suppress(ValueError, OverflowError):
        local_text = re.sub(r" ?(Z|UTC|GMT)$", "", text)
        if match := _YEAR_FIRST.fullmatch(local_text):
            year, month, day, hour, rest, offset = match.groups("")
            time = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest}{offset}")
            return time if offset or local_text == text else time.replace(tzinfo=UTC)
        if re.fullmatch(r"(\w{3}, )?\d\d? \w{3} \d{4} [\d:]+ (GMT|UTC|[-+]\d{4})", text):
            time = parsedate_to_datetime(text)
            return time if time.tzinfo else time.replace(tzinfo=UTC)
        if match := _JAVASCRIPT_DATE.match(text):
            return parsedate_to_datetime(f"{match[1]} {match[2]}")
    if _YEAR_LAST.match(text):
        raise InvalidEventError("time: the order of day and month is ambiguous; use a format like 2026-06-01T09:00:00Z")
    raise InvalidEventError("time: expected RFC 3339, like 2026-06-01T09:00:00Z, or epoch seconds")


def convert_to_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
