"""Alertmanager's label matchers, such as `severity=~"warning|critical"`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated

import re2
from pydantic import AfterValidator

from haltwire.schemas.records import Alert
from haltwire.schemas.settings.base import ACCEPT_SINGLE_STRING

MAX_LENGTH = 10_000

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_ESCAPES = {"n": "\n", '"': '"', "\\": "\\"}


class MatcherSyntax:
    """Splits an expression into matchers with one of `operators`. `example` is shown in errors."""

    def __init__(self, operators: tuple[str, ...], example: str) -> None:
        symbols, alternatives = "".join(set("".join(operators))), "|".join(sorted(operators, key=len, reverse=True))
        name = rf"""{_QUOTED}|[^\s{{}}{symbols},\\"'`]+"""
        # Whitespace separates two matchers only before a name and an operator, so `team=big shop` has one value.
        gap = rf"\s++(?=(?:{_QUOTED}|[\w.:/-]++)\s*+(?:{alternatives}))"
        unquoted = rf"""(?!['`“‘{symbols.replace("!", "")}])(?:[^",\\\s]|\\.|(?!{gap})\s++)*+"""
        value = rf"\s*+{_QUOTED}|(?<=\S=)(?={gap})|\s*+{unquoted}"
        pattern = rf"\s*({name})\s*((?>{alternatives}))((?>{value}))(?:\s*+,\s*|{gap}|\Z)"
        self._match = re.compile(pattern, re.DOTALL).match
        self._expected = f"expected a matcher like {example}"
        self._operators_text = f"{', '.join(operators[:-1])} or {operators[-1]}"

    def split_expression(self, text: str) -> Iterator[tuple[str, str, str]]:
        """Yield the name, operator and value of each matcher, between commas or spaces. Raises `ValueError`."""
        text = text.strip()
        if len(text) > MAX_LENGTH:
            raise ValueError(f"a matcher is longer than the limit of {MAX_LENGTH:,} characters")
        if text.startswith("{") and text.endswith("}"):
            text = text[1:-1].strip()
        elif not text:
            raise ValueError(f"{self._expected}, not empty text")
        position = 0
        while position < len(text):
            if not (match := self._match(text, position)):
                raise ValueError(f"{self._expected}, with {self._operators_text} and double quotes")
            yield _unquote_value(match[1]), match[2], _unquote_value(match[3].strip())
            position = match.end()


TEXT_OPERATORS = ("=", "!=", "=~", "!~")
_LABEL_SYNTAX = MatcherSyntax(TEXT_OPERATORS, 'severity="critical"')


@dataclass(frozen=True, slots=True)
class Matcher:
    name: str
    operator: str
    value: str
    _predicate: Callable[[str], object] = field(compare=False, repr=False)

    @classmethod
    def from_parts(cls, name: str, operator: str, value: str) -> Matcher:
        return cls(name, operator, value, compile_regex(value) if "~" in operator else value.__eq__)

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        """A missing label is treated as the empty string."""
        return bool(self._predicate(labels.get(self.name, ""))) != (self.operator[0] == "!")

    def matches_value(self, value: str) -> bool:
        return self.matches_labels({self.name: value})

    def __str__(self) -> str:
        name = self.name if re.fullmatch(r"[\w.:/-]+", self.name) else quote_value(self.name)
        return f"{name}{self.operator}{quote_value(self.value)}"


def parse_matchers(texts: Iterable[str]) -> list[Matcher]:
    """Parse the matchers, optionally in braces, in each of `texts`. Raises `ValueError`."""
    return [Matcher.from_parts(*parts) for text in texts for parts in _LABEL_SYNTAX.split_expression(text)]


def matches_all(matchers: Iterable[Matcher], labels: Mapping[str, str]) -> bool:
    return all(matcher.matches_labels(labels) for matcher in matchers)


def get_matcher_labels(alert: Alert) -> dict[str, str]:
    """Return the labels to match. An agent's `severity` label is overridden, so it cannot change a route."""
    return {**alert.labels, "alertname": alert.name, "severity": alert.severity}


def quote_value(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def format_labels(labels: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name}={quote_value(value)}" for name, value in sorted(labels.items())) + "}"


def _unquote_value(text: str) -> str:
    # Other backslashes are preserved, so that "\d+" needs no double escaping.
    return re.sub(r'\\([n"\\])', lambda match: _ESCAPES[match[1]], text[1:-1] if text.startswith('"') else text)


def compile_regex(pattern: str, *, dot_matches_newline: bool = False) -> Callable[[str], object]:
    """Use RE2, which is Alertmanager's dialect and matches untrusted label values in linear time."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.dot_nl = dot_matches_newline
    try:
        compiled = re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(f"not an RE2 regular expression: {error.args[0].decode(errors='replace')}") from None
    return lambda value: compiled.fullmatch(value.encode(errors="replace"))


def _validate_matcher(text: str) -> str:
    parse_matchers([text])
    return text


Matchers = Annotated[list[Annotated[str, AfterValidator(_validate_matcher)]], ACCEPT_SINGLE_STRING]
