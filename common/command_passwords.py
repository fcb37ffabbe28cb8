"""Finds passwords on command lines, where an option's meaning depends on the program: `mysql -pX`, but not `mkdir -p`.

A command may be shell text, an argument list in JSON, or arguments joined with `ARGUMENT_SEPARATOR`.
"""

import re

from haltwire.common.prefilter import SPACE

ARGUMENT_SEPARATOR = "\x1f"  # `\s` matches it

_QUOTE = r"""\\{0,15}["']"""
_GAP = rf"(?:[ \t\x1f]{{1,9}}|{_QUOTE}, ?(?={_QUOTE}))"
_SECRET_OPTION = r"(?:-(?:\w{1,15}+-){0,3}?|store|key)?(?i:pass(?:word|wd|phrase|in|out)?|pwd|token|secret|api-?key)"
_search_option = re.compile(
    rf"""-(?<=[\s"']-)(?=[-a-zA-Z]{{3}}|[pPawkNUS])(?:(?P<long>{_SECRET_OPTION})(?:-stdin)?(?![\w-])|(?P<short>[pPawkNUS]))"""
).search
_match_gap = re.compile(_GAP).match
_match_value = re.compile(
    rf"""(?<=\x1f)([^\x1f]+)|({_QUOTE})((?:(?!\2)[^\x1f\n]){{1,200}})|((?:[^\s"'\\;|]|\\(?![\\"'n]))+)"""
).match
_is_not_password = re.compile(r"-.*|[\d.]+:[\d:]+(?:/\w+)?|rint[0f]?|erm|ath|rune").fullmatch  # ports, and `find`

_WORD_START = r"(?:(?<![\w-])|(?<=\\n))"
_SAME_COMMAND = r"""(?:\.exe)?(?=[\s"'\\])(?:[^\n;|&]|(?<=\\)\n)*\Z"""
_MAX_COMMAND_LENGTH = 300


def _compile_programs(names: str) -> re.Pattern[str]:
    return re.compile(f"{_WORD_START}(?:{names}){_SAME_COMMAND}")


# With these, `-p` followed by a space prompts for the password, and the next argument is not one.
_ATTACHED_ONLY_NAMES = r"mysql\w{0,9}|mariadb[\w-]{0,9}|7z[arz]?|(?:un)?rar"
_NAMES_BY_OPTION = {
    "p": r"login|mongo\w{0,9}|cqlsh|cypher-shell|useradd",
    "P": r"sqlcmd|[oit]sql|bcp|ipmitool|(?:un)?zip|mosquitto_[ps]ub",
    "a": r"(?:redis|valkey)-(?:cli|benchmark)",
    "w": r"ldap\w{3,9}",
    "k": r"openssl",
    "N": r"ssh-keygen",
    "U": r"smbclient|rpcclient",
}
_ATTACHED_ONLY_PROGRAMS = _compile_programs(_ATTACHED_ONLY_NAMES)
_PROGRAMS_BY_OPTION = {option: _compile_programs(names) for option, names in _NAMES_BY_OPTION.items()}
_PROGRAMS_BY_OPTION["p"] = _compile_programs(rf"""{_NAMES_BY_OPTION["p"]}|sshpass(?=[\s"',\\]{{1,40}}\Z)""")
_search_piped_password = re.compile(
    rf"""\b(?:echo(?: -n)?|printf) (?:{_QUOTE})?([^|\n]{{1,200}}?)(?:{_QUOTE})? ?\| ?(?:sudo|\w+ login\b[^|\n]*) \Z"""
).search

_ALL_NAMES = "|".join([_ATTACHED_ONLY_NAMES, *_NAMES_BY_OPTION.values(), "sshpass", "sudo"])
_OPTION_START = rf"""(?:["']|{SPACE})-"""
_LONG_OPTION_HINT = rf"""{_OPTION_START}[^\s"']*(?i:pass|pwd|token|secret|api-?key)"""
OPTION_HINT = rf"{_LONG_OPTION_HINT}|{_OPTION_START}[pPawkNUS]"
"""Matches any text that has a password on a command line. See `prefilter.py`."""
COMMAND_HINT = rf"{_LONG_OPTION_HINT}|(?-u:{_ALL_NAMES})(?s:.*){_OPTION_START}[pPawkNUS]"
"""The same, but more selective."""


def find_password_spans(text: str) -> list[tuple[int, int]]:
    spans, offset = [], 0
    while option := _search_option(text, offset):
        is_piped = option[0].endswith(("-S", "-stdin"))
        span = _find_piped_password(text, option.start()) if is_piped else _find_option_value(text, option)
        offset = max(option.end(), span[1] if span else 0)
        if span:
            spans.append(span)
    return spans


def _find_piped_password(text: str, option_start: int) -> tuple[int, int] | None:
    """For example, `echo PASSWORD | sudo -S`."""
    match = _search_piped_password(text, max(0, option_start - _MAX_COMMAND_LENGTH), option_start)
    return match.span(1) if match else None


def _find_option_value(text: str, option: re.Match[str]) -> tuple[int, int] | None:
    gap = _match_gap(text, option.end())
    if letter := option["short"]:
        command = (text, max(0, option.start() - _MAX_COMMAND_LENGTH), option.start())
        takes_attached_value = letter == "p" and not gap and _ATTACHED_ONLY_PROGRAMS.search(*command)
        if not (takes_attached_value or _PROGRAMS_BY_OPTION[letter].search(*command)):
            return None
    elif not gap or option["long"].lower().startswith(("-no-", "-ask-", "-skip-")) or "bypass" in option["long"]:
        return None
    value = _match_value(text, gap.end() if gap else option.end())
    if not value or not value.lastindex or _is_not_password(value[value.lastindex]):
        return None
    return value.span(value.lastindex)
