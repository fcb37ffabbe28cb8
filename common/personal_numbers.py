"""Finds payment card numbers and US social security numbers."""

import re

from haltwire.common.prefilter import SPACE

NUMBER_HINT = (
    r"(?:^|[^0-9]|\\[ux][0-9a-fA-F]*)[2-6][0-9]{3}(?:[0-9]{10}|[ -][0-9]{6}[ -]|(?:[ -][0-9]{4}){3})"
    r"|[0-9]{3}-[0-9]{2}-[0-9]{4}"
)
SSN_LABEL_HINT = rf"(?i:(?:^|[^a-z]|{SPACE})ssn|social(?:.|{SPACE})?security)"
"""One of these two matches any text that has such a number. See `prefilter.py`."""

_SHAPE_TABLE = bytes(ord("0" if byte in b"0123456789" else "-" if byte in b" -" else "x") for byte in range(256))
# The patterns are tried only in the runs of digits and separators that begin like one of the formats.
_search_candidate = re.compile(rb"000(?:0{6}|0-0000-0000-|0-000000-|-00-0000)[-0]*").search

_START = r"(?:(?<![a-zA-Z\d])(?<!\d\.)|(?<=\\[nrt])|(?<=\\u[0-9a-fA-F]{4})|(?<=\\x[0-9a-f]{2}))"
_END = r"(?![a-zA-Z\d]|\.\d)"
_search_number = re.compile(
    rf"""(?=\d){_START}(?:
    (?P<card>[2-6]\d{{3}}(?:\d{{10,15}}|[ -]\d{{6}}[ -]\d{{4,5}}|(?:[ -]\d{{4}}){{3}}(?P<suffix>[ -]\d{{3}})?))
    |(?P<ssn>\d{{3}}(?P<separator>[ -]?)\d\d(?P=separator)\d{{4}})
    ){_END}""",
    re.ASCII | re.VERBOSE,
).search
# Each network's prefixes and lengths, without Visa's rare ones: 13 digits is also a barcode, and 19 a database id.
_match_card_digits = re.compile(
    r"(?:4\d{3}|5[1-5]\d\d|22\d\d|2[3-6]\d\d|27[0-2]\d|35[2-8]\d|6011|6[245]\d\d)\d{12}"
    r"|3[47]\d{13}|3(?:0[0-5]|[68]\d)\d{11}|62\d{17}"
).fullmatch
# The issued ranges, including taxpayer ids (ITINs), which start with 9. A further hyphen makes it a part number.
_match_ssn = re.compile(r"(?<!\w-)(?!000|666|9\d\d-[0-4])\d{3}-(?!00)\d\d-(?!0000)\d{4}(?!-\w)", re.ASCII).match
_search_ssn_label = re.compile(r"(?:(?<![a-z])ssn|social.?security)[^\d,;]{0,24}\Z", re.IGNORECASE).search
_MAX_LABEL_LENGTH = 40


def find_number_spans(text: str) -> list[tuple[int, int]]:
    shape, spans, end = text.encode("ascii", "replace").translate(_SHAPE_TABLE), [], 0
    while candidate := _search_candidate(shape, end):
        offset, end = candidate.span()
        while match := _search_number(text, offset, end + len(".0")):
            if offset := _find_valid_end(match):
                spans.append((match.start(), offset))
            else:
                offset = match.start() + 1
    return spans


def is_card_number(text: str) -> bool:
    digits = text.replace(" ", "").replace("-", "")
    return _match_card_digits(digits) is not None and _has_luhn_check_digit(digits)


def _find_valid_end(match: re.Match[str]) -> int:
    """Return the end offset of the number, or 0 if `match` is some other number."""
    text, (start, end) = match.string, match.span()
    if match["ssn"]:
        is_ssn = _match_ssn(text, start) or _search_ssn_label(text, max(0, start - _MAX_LABEL_LENGTH), start)
        return end if is_ssn else 0
    # Three digits after four groups are either the end of the number or its security code.
    return end if is_card_number(match[0]) or is_card_number(match[0].removesuffix(match["suffix"] or "")) else 0


def _has_luhn_check_digit(digits: str) -> bool:
    values = (int(digit) * (1 + index % 2) for index, digit in enumerate(reversed(digits)))
    return sum(value // 10 + value % 10 for value in values) % 10 == 0
