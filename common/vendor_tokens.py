"""Finds API keys and tokens by their form: a vendor's prefix, or their position in a URL's path.

Every token is a long run of token characters. In text that passes the prefilter, a substring search finds those runs,
and the patterns are tried only at the start of each.
"""

import re
from string import ascii_letters, digits

from haltwire.common.prefilter import compile_prefilter

_TOKEN_CHARACTERS = (ascii_letters + digits + "_-").encode()
_SHAPE_TABLE = bytes(ord("a" if byte in _TOKEN_CHARACTERS else " ") for byte in range(256))
_search_long_run = re.compile(b"a" * 15 + b"+").search
_ESCAPES = (r"\\u[0-9a-fA-F]{4}", r"\\x[0-9a-f]{2}", r"\\[nrtbf]")
_match_escape = re.compile("|".join(_ESCAPES)).match

# Each is followed by at least 16 token characters.
_DISTINCT_PREFIXES = r"""
    sk-|[sr]k_|gsk_|gh[pousr]_|github_pat_|gl(?:pat|dt|rt|ptt|cbt|ft|imt|oas|soat|agent|ffct)-|GR1348941|xapp-\d-
    |whsec_|do[opr]_v1_|shp(?:at|ca|pa|ss)_|sq0(?:atp|csp)-|lin_(?:api|oauth)_|lsv2_(?:pt|sk)_|pscale_(?:tkn|pw|oauth)_
    |sntry[su]_|sb_secret_|apify_api_|tvly-|nvapi-|pcsk_|xkeysib-|xsmtpsib-|PMAK-|HRKU-|NRAK-|GOCSPX-|AGE-SECRET-KEY-
    |pypi-Ag|dckr_(?:pat|oat)_|tskey-|ATATT|ATCTT|FLWSECK|tgp_v1_|glsa_|figd_|sgp_|ops_eyJ|bedrock-api-key-
    |(?:duffel|shippo)_(?:live|test)_|pat-(?:na|eu)\d-
"""
# These also begin ordinary names, so each is followed by at least 20 letters and digits.
_AMBIGUOUS_PREFIXES = r"""
    hf_|npm_|api_org_|xai-|pplx-|r8_|ntn_|secret_|sbp_|glc_|pul-|pnu_|rdme_|rubygems_|ph[xs]_|e2b_|jina_|fw_|csk-
    |fm[12][ar]?_|fo1_|nfp_|rnd_|rpa_
"""
_ALNUM = r"[a-zA-Z\d]"
_FORMATS = rf"""
    (?:{_DISTINCT_PREFIXES})[\w-]{{16,}}(?:[+/][\w+/-]{{20,}})?=*
    |(?:{_AMBIGUOUS_PREFIXES}){_ALNUM}{{20}}[\w-]*(?:[+/][\w+/-]{{20,}})?=*
    |xox[a-z]-[\w-]{{10,}} | A[KS]IA[A-Z\d]{{16}} | AIza[\w-]{{30,}} | LTAI{_ALNUM}{{12,20}}\b | AKCp\w{{60,}}
    |(?:ABSK|EAA[A-Z])[\w+/-]{{56,}}=* | (?:SK|dapi|key-|fc-)[0-9a-f]{{32}}\b | [0-9a-f]{{32}}-us\d\d?\b
    |re_{_ALNUM}{{8}}_{_ALNUM}{{24}}\b | pat{_ALNUM}{{14}}\.[0-9a-f]{{64}}
    |eyJ[\w-]{{8,}}+\.[\w-]{{4,}}(?:\.[\w-]*)?               # JWT
    |[MNO][\w-]{{23,25}}\.[\w-]{{6}}\.[\w-]{{27,}}           # Discord
"""
# These end in a character that is not part of the run.
_LEADING_WORDS = (r"SG\.", r"hv[sbr]\.", r"dp\.[pscr][ta]\.")
_LEADING_PARTS = (r"ya29\.", r"dt0c01\.", r"\.atlasv1\.", "sha256~", r"\dQ~")
_LOOKBEHINDS = [
    *(f"(?<={start}{word})" for word in _LEADING_WORDS for start in (r"\b", *_ESCAPES)),
    *(f"(?<={part})" for part in _LEADING_PARTS),
]
_match_token = re.compile(
    rf"""{_FORMATS}
    |(?:(?<=\d{{6}}:)A|(?<=bot\d{{10}}:)|(?<=bot\d{{9}}:))[\w-]{{30,}}  # Telegram
    |(?:{"|".join(_LOOKBEHINDS)})[\w-]{{20,}}(?:[.~][\w-]{{8,}})*
    |(?P<unlisted>[a-z][a-z\d]{{1,11}}(?:[_-][a-z\d]{{1,8}}){{0,2}}[_-](?P<body>{_ALNUM}{{32,}}+)[\w-]*)
    """,
    re.ASCII | re.VERBOSE,
).match

_SLASH = r"\\{0,15}/"
_MAX_PATH_PREFIX_LENGTH = 40
_SECRET_PATH_PREFIX = rf"""(?:
    /(?:(?:access|api|auth)[-_]?)?(?:token|key|secret)s?
    |/(?:(?:web|incoming)?hooks?(?:b2)?|invites?|invitations?|verify|confirm|magic[-_]?link|unsubscribe)
    |/(?:password[-_]?reset|reset(?:[-_]?password)?)(?:{_SLASH}\w{{1,12}})?
    |(?:infura\.io|alchemy(?:api)?\.(?:com|io)|exchangerate-api\.com)(?:{_SLASH}ws)?{_SLASH}v\d
    |quiknode\.pro|hc-ping\.com|nosnch\.in|cronitor\.link{_SLASH}p|hook\.\w{{1,9}}\.make\.com|/heartbeat|/api{_SLASH}push
    ){_SLASH}"""
_search_secret_path_prefix = re.compile(rf"{_SECRET_PATH_PREFIX}\Z", re.IGNORECASE | re.VERBOSE).search
_match_path_segment = re.compile(r"[\w=-]++(?:\.[\w=-]{6,}+)*+(?!\.\w)", re.ASCII).match  # not a file name
_search_opaque_part = re.compile(r"(?=[a-zA-Z]{0,40}\d)[a-zA-Z\d]{12}").search

_TOKEN_HINT = rf"""(?x:
    (?:^|[^a-zA-Z0-9_-]|{"|".join(_ESCAPES)})(?-u:{_FORMATS})
    |(?-u:(?:\d{{6}}:|{"|".join(_LEADING_WORDS + _LEADING_PARTS)}|(?i:{_SECRET_PATH_PREFIX}))[\w-]{{15}})
    |(?-u:[_-](?:[a-z\d]*[A-Z]{_ALNUM}{{15}}|{_ALNUM}{{16,}}[A-Z]))  # an unlisted token has a capital letter
)"""
_has_token_hint = compile_prefilter(_TOKEN_HINT)


def find_token_spans(text: str) -> list[tuple[int, int]]:
    if not _has_token_hint(text if text.isascii() else text.encode("ascii", "replace").decode()):
        return []
    shape, spans, offset = text.encode("ascii", "replace").translate(_SHAPE_TABLE), [], 0
    while run := _search_long_run(shape, offset):
        start, offset = run.span()
        preceding = text[start - 1] if start else ""
        if preceding == "\\" and (escape := _match_escape(text, start - 1)):
            start = escape.end()
        match = _match_token(text, start)
        if not match or (match["unlisted"] and not _is_random(match["body"])):
            match = _match_path_token(text, start) if preceding == "/" else None
        if match:
            spans.append(match.span())
            offset = max(offset, match.end())
    return spans


def _match_path_token(text: str, start: int) -> re.Match[str] | None:
    match = _match_path_segment(text, start)
    is_opaque = match and (_search_opaque_part(match[0]) or _is_random(match[0]))
    return (
        match
        if is_opaque and _search_secret_path_prefix(text, max(0, start - _MAX_PATH_PREFIX_LENGTH), start)
        else None
    )


def _is_random(text: str) -> bool:
    """Random base 62 has both cases, and 42% of it is lowercase. About 75% of a camelCase name is."""
    return not (text.islower() or text.isupper()) and sum(map(str.islower, text)) < 0.64 * len(text)
