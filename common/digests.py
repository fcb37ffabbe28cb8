"""Hashes of a step's call and of its result, excluding volatile values such as ids and timestamps."""

import re
from collections.abc import Callable
from contextlib import suppress
from string import digits
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from haltwire.schemas.events import Event

# A regex scan of a whole result costs more than the rest of a step's processing. The patterns are therefore tried
# only at candidate offsets in the result's shape: a copy with each hex digit as `0`, each `:` or `/` as `-`,
# and each non-ASCII byte as `?`.
_HEX_DIGITS = b"0123456789abcdefABCDEF"
_SHAPE_TABLE = bytes.maketrans(
    _HEX_DIGITS + b":/" + bytes(range(128, 256)), b"0" * len(_HEX_DIGITS) + b"--" + b"?" * 128
)
_SEPARATOR_SHAPE, _HEX_RUN_SHAPE, _YEAR_PREFIX = "0-0", "0" * 10, " 20"

_TIME_OF_DAY = rb":[0-5]\d(?!\d)(?::\d\d(?:[.,]\d+)?)?(?:Z|[-+]\d\d:?\d\d| ?[AaPp][Mm]\b)?"
_MONTH = rb"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
# Matches from the last digit before the first separator.
_match_uuid_or_datetime = re.compile(
    rb"(?<=\w{7})\w(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    rb"|(?:(?<=(?:19|20)\d)\d[-/][01]?\d[-/]\d\d?|\d[-/]\d\d?[-/](?:19|20)\d\d)(?!\d)(?:[T ]\d\d?%b)?"
    rb"|(?<!\d\d)\d%b" % (_TIME_OF_DAY, _TIME_OF_DAY)
).match
_match_epoch_or_hex_id = re.compile(
    rb"(?<![0-9a-fA-F])"
    rb"(?:1[7-9]\d{8}(?:\d{3}){0,3}(?![0-9a-fA-F])(?:\.\d+)?|(?!\d{0,23}(?![0-9a-fA-F]))[0-9a-fA-F]{12,})"
).match
_MAX_ID_LENGTH = 128
"""A longer hex string is data, not an id."""
_DAY_AND_MONTH = re.compile(rb"(?:[A-Z][a-z]{2,8}, )?(?:\d\d? %b|%b \d\d?(?:st|nd|rd|th)?),?$" % (_MONTH, _MONTH))
_YEARS = re.compile(rb" 20\d\d\b")
_LONG_RESULT_BYTES = 500

# Durations and short ids have no cheap prefilter, so only the header and footer of a result are searched for them.
_EDGE_LENGTH = 250
_DURATION = re.compile(
    r"\d(?<![\w.]\d)[\d.,]{0,15}+(?:[hm] ?\d[\d.]{0,15}+){0,2}"
    r" ?(?:[nuµm]?s|m?secs?|(?:milli)?seconds?|mins?|minutes?)\b"
)
_MEASUREMENT_NAMES = (
    "elapsed",
    "duration",
    "latency",
    "took",
    "time",
    "_ms",
    "pid",
    "request_id",
    "requestid",
    "request id",
)
_MEASUREMENT = re.compile(
    rf"""((?:{"|".join(_MEASUREMENT_NAMES)})\w{{0,12}}["']?[:= ]{{1,3}})\d[\d.]*+\b""", re.IGNORECASE
)
_LONG_WORD = re.compile(r"([a-zA-Z\d]{6,}+)(?!\.\w)")  # excludes file names
_match_hex_id = re.compile(r"(?=.*\d)[\da-f]+").fullmatch
_match_numbered_name = re.compile(r"[A-Za-z][a-z]*\d+|[A-Z]+\d+|\d+[a-zA-Z]*").fullmatch
_MIN_RANDOM_UPPERCASE_FRACTION = 0.3
_MAX_SHORT_IDS = 3
"""A result with more is a list of records, and its ids are data."""

_QUERY_TOKEN = re.compile(r"(?<=[=#])(?<![iI][dD]=)(?:(?=[^&#]*?\d)[\w%.~-]{8,}+|[\w-]{20,}+)")
_PATH_TOKEN = re.compile(r"(?<=[^/]/)(?=[a-zA-Z_-]*+\d)[\w-]{16,}+")
_MAX_URL_LENGTH = 2000

MIN_FULL_RESULT_LENGTH = 100

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_EMPTY_RESULT_HASH = xxh3_64_digest(b"")


def hash_result(text: str) -> str:
    """Return a step's `digest`: the hash of `text` without its ids, dates, times and durations."""
    return xxh3_64_digest(_strip_volatile_values(strip_run_metadata(text))).hex()


def seal_step(event: Event) -> tuple[bytes, bytes]:
    """Return the hashes to publish with a masked step. The detector cannot normalize its URL and result later."""
    event = normalize_url(event) or event
    return hash_step(normalize_result(event) or event)


def has_full_result(event: Event) -> bool:
    """A short result without a digest may be only an acknowledgement, such as "scrolled"."""
    return bool(event.digest) or len(event.result or "") >= MIN_FULL_RESULT_LENGTH


def normalize_url(event: Event) -> Event | None:
    """Return a copy of `event` without the tokens that the site added to a page's URL, or `None` if it has none."""
    if event.sealed or not event.url or not has_full_result(event) or len(event.url) > _MAX_URL_LENGTH:
        return None
    request = f"{event.target or ''}{event.args or ''}"

    def strip_token(match: re.Match[str]) -> str:
        return match[0] if match[0] in request else ""

    url = _QUERY_TOKEN.sub(strip_token, event.url)
    if request:  # otherwise the path is the request
        url = _PATH_TOKEN.sub(strip_token, url)
    return None if url == event.url else replace(event, url=url)


def normalize_result(event: Event) -> Event | None:
    """Return a copy of `event` with `strip_run_metadata` applied to its result, or `None` if no hash would change."""
    if event.sealed or event.digest or not event.result:
        return None
    result = strip_run_metadata(event.result)
    return None if result == event.result else replace(event, result=result)


def strip_run_metadata(text: str) -> str:
    """Remove the durations, process ids and short ids near each end of `text`, which differ in every run of a call."""
    if len(text) > 2 * _EDGE_LENGTH:
        return _strip_edge(text[:_EDGE_LENGTH]) + text[_EDGE_LENGTH:-_EDGE_LENGTH] + _strip_edge(text[-_EDGE_LENGTH:])
    return _strip_edge(text)


def hash_step(event: Event) -> tuple[bytes, bytes]:
    """Return the 8-byte hashes of the step's call and of its result."""
    if event.sealed:
        hashes = bytes.fromhex(event.sealed)
        return hashes[:8], hashes[8:]
    args = parse_step_args(event.args) if type(event.args) is str else event.args
    call_hash = xxh3_64_digest(_encode_sorted((event.action, event.target, args or None, event.url)))
    if event.digest:
        return call_hash, xxh3_64_digest(event.digest.encode())
    if event.error:
        return call_hash, xxh3_64_digest(_strip_volatile_values(f"{event.result}\n{event.error}"))
    return call_hash, xxh3_64_digest(_strip_volatile_values(event.result)) if event.result else _EMPTY_RESULT_HASH


def parse_step_args(args: Any) -> Any:
    """Decode `args` if it is a JSON object in a string, as models produce."""
    if isinstance(args, str) and args.startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(args)
    return args


def _strip_edge(text: str) -> str:
    if any(map(text.__contains__, digits)):
        # Long ids and timestamps go first, or their parts would match as short ids.
        text = _DURATION.sub("", _strip_volatile_values(text).decode())
        if any(map(text.lower().__contains__, _MEASUREMENT_NAMES)):
            text = _MEASUREMENT.sub(r"\1", text)
    ids = [word for word in _LONG_WORD.findall(text) if not (word.isalpha() and word[1:].islower()) and _is_id(word)]
    if len(ids) <= _MAX_SHORT_IDS and 2 * sum(map(len, ids)) < len(text):
        for short_id in ids:
            text = text.replace(short_id, "")
    return text


def _is_id(word: str) -> bool:
    """Whether `word` looks random, unlike `item12`, `104233`, `KeyError` or `FAILED`."""
    if word.isalpha():
        return _MIN_RANDOM_UPPERCASE_FRACTION <= sum(map(str.isupper, word)) / len(word) < 1
    return not word.isdigit() and bool(_match_hex_id(word) or not _match_numbered_name(word))


def _strip_volatile_values(text: str) -> bytes:
    try:
        data = text.encode()  # faster without arguments
    except UnicodeEncodeError:
        data = text.encode(errors="replace")
    is_long = len(data) > _LONG_RESULT_BYTES
    if is_long and not any(map(text.__contains__, digits)):  # a single-character search is very fast
        return data
    shape = data.translate(_SHAPE_TABLE).decode()  # `in` is several times faster on str than on bytes
    if "-" in shape and _SEPARATOR_SHAPE in shape:
        data, shape = _remove_matches(_match_uuid_or_datetime, _SEPARATOR_SHAPE, data, shape)
    if _HEX_RUN_SHAPE in shape:
        data, shape = _remove_matches(_match_epoch_or_hex_id, _HEX_RUN_SHAPE, data, shape)
    # A date with a month name changes only daily, which does not justify another pass over a long result.
    if not is_long and _YEAR_PREFIX in text:
        *prefixes, rest = _YEARS.split(data)
        years = _YEARS.findall(data)
        data = b"".join(map(_strip_date, prefixes, years, strict=True)) + rest
    return data


def _remove_matches(
    match_at: Callable[[bytes, int], re.Match[bytes] | None], marker: str, data: bytes, shape: str
) -> tuple[bytes, str]:
    """Remove each match that starts at an offset of `marker` in `shape`, with the hex digits that precede it."""
    pieces, copy_from, offset = [], 0, shape.find(marker)
    while offset >= 0:
        if match := match_at(data, offset):
            end = match.end()
            if end - offset <= _MAX_ID_LENGTH:
                pieces.append(data[copy_from:offset].rstrip(_HEX_DIGITS))
                copy_from = end
            offset = end
        else:
            offset += len(marker) - 1
        offset = shape.find(marker, offset)
    if not pieces:
        return data, shape
    data = b" ".join([*pieces, data[copy_from:]])
    return data, data.translate(_SHAPE_TABLE).decode()


def _strip_date(prefix: bytes, year: bytes) -> bytes:
    """Remove a trailing date, such as `Mon, 1 Jun 2026` or `June 1st, 2026`, from `prefix + year`."""
    match = _DAY_AND_MONTH.search(prefix, max(0, len(prefix) - 28))
    return prefix[: match.start()] if match else prefix + year
