"""Finds secrets in any text: prose, URLs, commands, and escaped, truncated or invalid JSON.

Each pattern either consumes what it scans or has a bounded lookahead, so the running time is linear.
"""

import re
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from haltwire.common.command_passwords import COMMAND_HINT, OPTION_HINT, find_password_spans
from haltwire.common.personal_numbers import NUMBER_HINT, SSN_LABEL_HINT, find_number_spans
from haltwire.common.prefilter import SPACE, compile_prefilter, to_searchable_text
from haltwire.common.vendor_tokens import find_token_spans

MASK = "***"

_PASSWORD = r"pass[-_ ]?(?:word|phrase|code)|passwd"
_WORD_START = r"(?-i:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))"  # a word boundary, including in camelCase
_KEY = r"(?:api|access|private|secret|routing|license|account|subscription|signing|encryption|master)[-_ ]?key"
_FIELD_NOUN = rf"{_PASSWORD}|secret|{_KEY}|{_WORD_START}(?:pwd?|[to]?otp|pin|cv[vc]|ssn)"
_FIELD = rf"{_FIELD_NOUN}|token"
_NOUN = rf"{_FIELD_NOUN}|credential|authorization|cookie|{_WORD_START}jwt"
_QUALIFIER = r"[-_]?(?:key(?:_base)?|value|hash|confirm\w{0,5}|new|old|repeat|again|text|string|\d)"
_SECRET_NAME = rf"(?:{_NOUN}|token)(?:(?<!token)s|{_QUALIFIER})?"
_AMBIGUOUS_NAME = rf"(?:{_WORD_START}(?:pass|auth|sig)|signature)"
"""Secret names in a query string or as a JSON key, but ordinary words before a colon: `PASS: test_login`."""

LOCATOR_KEYS = "selector target element locator xpath css name label field id type placeholder key header".split()  # noqa: SIM905
"""Keys whose value may identify a secret field."""
INPUT_KEYS = "text value keys input content data string".split()  # noqa: SIM905
"""Keys whose value is the input to that field."""

search_secret_name = re.compile(rf"(?:{_SECRET_NAME}|{_AMBIGUOUS_NAME})$", re.IGNORECASE).search
_FIELD_WORD = rf"{_PASSWORD}|(?:{_FIELD}|{_WORD_START}pass)(?-i:(?![a-z]))|(?:authorization|cookie)(?![\w -])"
search_secret_field = re.compile(_FIELD_WORD, re.IGNORECASE).search

_QUOTE = r"""\\{0,15}["']"""
_ASSIGNMENT = r"\s{0,40}(?:=>|:=|[:=](?![:=]))\s{0,40}"
_SECRET_ASSIGNMENT = re.compile(
    r"(?=[-(\[]|[a-z]{2})"  # fails fast where no alternative can start
    rf"(?:{_SECRET_NAME}(?:{_QUOTE})?\]?{_ASSIGNMENT}|{_AMBIGUOUS_NAME}(?:{_QUOTE}{_ASSIGNMENT}|=)"
    r"|\bpassword (?:is|was):? "
    rf"|(?<![\w-])--[\w-]{{0,30}}{_SECRET_NAME} +(?!-)|tokens{_QUOTE}{_ASSIGNMENT}(?=\[?\s{{0,40}}{_QUOTE}\D)"
    rf"|key(?:{_QUOTE})?{_ASSIGNMENT}(?=(?:{_QUOTE})?(?=[a-z_-]{{0,40}}\d)[\w+-]{{20}})"
    # For example, fill("#password", "…") or ["Authorization", "…"].
    rf"""|[(\[]{_QUOTE}[^,\n(\[]{{0,60}}?(?:\[\w{{1,20}}=[\\"']{{0,4}})?"""
    rf"""{_SECRET_NAME}[\\"'\]]{{1,20}}, ?(?={_QUOTE}))"""
    r"(?:(?:bearer|basic|token|digest|negotiate|apikey) )?",
    re.IGNORECASE,
)
_SECRET_FIELD = re.compile(
    rf"(?<![a-z])(?:{'|'.join(LOCATOR_KEYS)})(?:{_QUOTE})?{_ASSIGNMENT}{_QUOTE}"
    rf"""(?:[^"'\n]{{0,100}}={_QUOTE})?[^"'\n]{{0,100}}?(?:{_FIELD_WORD})""",
    re.IGNORECASE,
)
_INPUT_ASSIGNMENT = re.compile(
    rf"(?<![a-z])(?:{'|'.join(INPUT_KEYS)}|args|result|error)(?:{_QUOTE}{_ASSIGNMENT}|=)", re.IGNORECASE
)

_match_opening_quote = re.compile(rf"[bru]?({_QUOTE})").match
_match_bare_value = re.compile(
    r"""(?!(?:true|false|null|None)\b[,}\s])(?:[^\s"&\\]|\\+(?![\\"n])|&(?![\w;.-]{1,40}=))*"""
).match
_match_number = re.compile(r"(?:\d+|\*\*\*)(?=[,}\]](?:[\s\"'\\}\]]|$))").match
_search_bracket_or_quote = re.compile(rf"[][{{}}]|({_QUOTE})").search
_find_quotes = re.compile(r"""\\+["']?|["']""").finditer
_ENCODED_RUN = re.compile(r"""(?<![^\s"'])[^\s"'%]*+%[^\s"']*""")
_MAX_ENCODING_DEPTH = 3


def _mask_assigned_values(name_pattern: re.Pattern[str], text: str) -> str:
    """Mask the value that follows each match of `name_pattern`."""
    pieces, copy_from = [], 0
    while match := name_pattern.search(text, copy_from):
        start, end = _find_value_span(text, match.end())
        pieces += [text[copy_from:start], MASK if end > start else ""]
        copy_from = end
    return "".join([*pieces, text[copy_from:]])


def _find_value_span(text: str, offset: int) -> tuple[int, int]:
    """Return the span of the value at `offset`. An unterminated value extends to the end of `text`."""
    if quote := _match_opening_quote(text, offset):
        return quote.end(), _find_closing_quote(text, quote[1], quote.end())[0]
    if text[offset : offset + 1] not in ("{", "["):
        bare = _match_number(text, offset) or _match_bare_value(text, offset)
        return offset, bare.end() if bare else offset
    depth, end = 0, offset
    while match := _search_bracket_or_quote(text, end):
        end = _find_closing_quote(text, match[1], match.end())[1] if match[1] else match.end()
        depth += (match[0] in "[{") - (match[0] in "]}")
        if not depth:
            return offset, end
    return offset, len(text)


def _find_closing_quote(text: str, quote: str, offset: int) -> tuple[int, int]:
    """Return the span of a string's closing quote. Each level of JSON encoding doubles its backslashes."""
    escapes = len(quote) - 1
    for match in _find_quotes(text, offset):
        if match[0][-1] == quote[-1] and (len(match[0]) - 1) % (2 * escapes + 2) == escapes:
            return match.end() - len(quote), match.end()
    return len(text), len(text)


def _mask_input_values(text: str) -> str:
    return _mask_assigned_values(_INPUT_ASSIGNMENT, text) if _SECRET_FIELD.search(text) else text


def _compile_mask_rule(pattern: str) -> Callable[[str], str]:
    """Return a function that masks each match of `pattern`, except for group 1."""
    return partial(re.compile(pattern, re.IGNORECASE | re.MULTILINE).sub, lambda match: match[1] + MASK)


_GAP = rf"""(?:{SPACE}|["'\]\\])*"""
_OPERATOR_HINT = rf"{_GAP}[:=][>=]?{_GAP}"
_NAME_HINT = rf"(?:(?:{_NOUN})s?|token|{_AMBIGUOUS_NAME})(?:{_QUALIFIER})?".replace(r"\w", ".")
# These two also match the keys, header pairs and input fields that `Masker` recognizes in structured data.
_ASSIGNMENT_HINT = (
    rf"""{_NAME_HINT}{_GAP}(?:[:=]|["']{_GAP},)|password (?:is|was)|--[^\s"']*{_NAME_HINT} """
    rf"""|tokens{_OPERATOR_HINT}\[?{_GAP}["']|key{_OPERATOR_HINT}[^\s"'.(]{{20}}"""
)
_FIELD_WORD_HINT = rf"(?:{_PASSWORD}|(?:{_FIELD}|pass|authorization|cookie)(?-i:[^a-z]|$))"
_FIELD_HINT = (
    rf"""(?:{"|".join(LOCATOR_KEYS)}|action){_OPERATOR_HINT}(?:"(?:[^"]|[\\=]")*|'(?:[^']|[\\=]')*|[\[{{](?s:.*))"""
    + _FIELD_WORD_HINT
)
# Each rule has a hint: see `prefilter.py`.
_RULES: list[tuple[str, Callable[[str], str]]] = [
    (
        "private key",
        _compile_mask_rule(
            r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,6}-----(?:[^-]|-(?!----))*(?:[-A-Z ]{0,50}-)?"
        ),
    ),
    (
        r':\\*/\\*/[^ "]*@',
        _compile_mask_rule(r"""(:\\{0,15}/\\{0,15}/)(?:[^\s/?#"]+|[\w.%-]{0,80}:(?!\d+[/?#])[^\s"@]{1,200})(?=@)"""),
    ),
    (
        r"hook(?:s\.slack|(?:s|b2)\\*/)",
        _compile_mask_rule(
            r"(hooks\.slack\.com\\?/\w{1,20}\\?/|/api/webhooks/|/hooks/catch/|/webhookb2/)(?:[\w/@-]|\\/)+"
        ),
    ),
    (
        "[?&;#](?:key|code)=|sess(?:ion)?_?id=",
        _compile_mask_rule(r"""([?&;#](?:key|code|\w{0,3}sess(?:ion)?_?id)=)[^\s&"'#\\]+"""),
    ),
    ("bearer", _compile_mask_rule(r"(\bbearer\s{1,3})(?![a-z]{1,11}(?![\w~+/=-]|\.\w))[\w.~+/=-]+")),
    (
        "basic [^ ]*=",
        _compile_mask_rule(r"(\bbasic )(?-i:(?=[a-z\d]{0,9}.[a-z\d]{0,9}[A-Z])[A-Za-z\d+/]{10,}={1,2})"),
    ),
    (
        "(?:cookie|authorization):",
        _compile_mask_rule(r"""(\b(?:cookie:[ \t]{0,3}|authorization: (?:digest|oauth|aws4\S{0,30}) ))[^\r\n]+"""),
    ),
    (
        f"(?:{_PASSWORD}) *[:=] ",
        _compile_mask_rule(rf"""((?:^|\\n) {{0,40}}[\w.-]{{0,30}}(?:{_PASSWORD}) ?(?::| =) )[^\s"'\\][^\r\n\\]*"""),
    ),
    (" -(?:u|-user) ?[^ ]*:", _compile_mask_rule(r"""( (?:-u ?|--user[ =])["']?[^\s:]{1,80}:)[^\s"']+""")),
    (f"{_NAME_HINT}>", _compile_mask_rule(rf"(<[\w:-]{{0,30}}{_SECRET_NAME}>)[^<]+(?=</)")),
    (_FIELD_HINT, _mask_input_values),
    (_ASSIGNMENT_HINT, partial(_mask_assigned_values, _SECRET_ASSIGNMENT)),
]
_ESCAPE_HINT = "%[0-9a-fA-F]{2}"


def _ignore_case(hint: str) -> str:
    """Also remove the lookarounds of the names that `hint` shares with a pattern."""
    return f"(?i:{hint.replace(_WORD_START, '')})"


_PREFILTERED_RULES = [(compile_prefilter(_ignore_case(hint)), mask) for hint, mask in _RULES]
_has_other_hint = compile_prefilter(_ESCAPE_HINT, SSN_LABEL_HINT, COMMAND_HINT)
# `_FIELD_HINT` and `COMMAND_HINT` remember context. That would multiply the states of this automaton until they exceed
# its cache, which makes it 30 times slower, so it has their less selective forms.
_has_any_hint = compile_prefilter(
    *(_ignore_case(_FIELD_WORD_HINT if hint is _FIELD_HINT else hint) for hint, _ in _RULES),
    _ESCAPE_HINT,
    SSN_LABEL_HINT,
    OPTION_HINT,
    NUMBER_HINT,
)
is_plain = re.compile(r"[a-zA-Z_#.()\[\]/-]{0,14}|(?!.*\d{3}-?\d\d-?\d{4})[\w#.()\[\]/-]{0,14}", re.ASCII).fullmatch
"""Matches text that is too short for a token, and has no assignment operator and no long number."""
_MAX_PLAIN_LENGTH = 14


def has_hint(text: str) -> bool:
    """A fast pre-check: if false, `mask_secrets` returns `text` unchanged."""
    if len(text) <= _MAX_PLAIN_LENGTH and is_plain(text):
        return False
    searchable = to_searchable_text(text)
    if _has_any_hint(searchable) and (
        any(may_match(searchable) for may_match, _ in _PREFILTERED_RULES)
        or _has_other_hint(searchable)
        or find_number_spans(text)
    ):
        return True
    return bool(find_token_spans(text))


def mask_spans(text: str, spans: list[tuple[int, int]]) -> str:
    """Replace each of `spans` with `MASK`, merging those that overlap."""
    pieces, copy_from = [], 0
    for start, end in sorted(spans):
        if start >= copy_from:
            pieces += [text[copy_from:start], MASK]
        copy_from = max(copy_from, end)
    return "".join([*pieces, text[copy_from:]])


def mask_secrets(text: str, depth: int = 0) -> str:
    text = mask_spans(text, find_token_spans(text) + find_number_spans(text) + find_password_spans(text))
    searchable = to_searchable_text(text)
    for may_match, mask in _PREFILTERED_RULES:
        if may_match(searchable):
            searchable = to_searchable_text(text := mask(text))
    if "%" in text and depth < _MAX_ENCODING_DEPTH:
        text = _ENCODED_RUN.sub(lambda run: _mask_url_encoded(run[0], depth), text)
    return text


def _mask_url_encoded(run: str, depth: int) -> str:
    """Mask secrets in percent-encoded text, such as `?next=%2Fin%3Ftoken%3D…`."""
    decoded = unquote(run)
    if decoded == run:
        return run
    decoded = decoded.replace("+", " ") if '"' in decoded else decoded
    masked = mask_secrets(decoded, depth + 1)
    return run if masked == decoded else masked
