"""Matchers over a step and its task's labels: the routes' syntax, and numeric comparisons such as `args.amount>500`."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
from pydantic import AfterValidator
from pydantic_core import from_json

from haltwire.schemas.events import Event
from haltwire.schemas.masking_policy import CONTENT_FIELDS, is_content_hash
from haltwire.schemas.matchers import TEXT_OPERATORS, MatcherSyntax, compile_regex, quote_value
from haltwire.schemas.regex_prefilter import create_prefilter
from haltwire.schemas.settings.base import ACCEPT_SINGLE_STRING

type Labels = Mapping[str, str]
type ValueGetter = Callable[[Labels, Event], Any]

CALL_FIELDS = ("action", "model", "provider")
"""The step fields with few distinct values. A matcher's result for one of their values is worth caching."""
NUMERIC_FIELDS = ("duration_s", "cost_usd", "items", "input_tokens", "output_tokens")
STEP_FIELDS = (*CALL_FIELDS, "task_id", "target", "url", "result", "error", "args", *NUMERIC_FIELDS)

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_SYNTAX = MatcherSyntax((*TEXT_OPERATORS, *_COMPARISONS), 'action="refund" or args.amount>500')
_match_number = re.compile(r"[-+]?\$?(?:(?:\d{1,3}(?:,\d{3})++|\d++)(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?").fullmatch
_REFLECTION_TABLE = str.maketrans("<>", "><")
_MAX_INDEX_DIGITS = 9
_NUMBER_TYPES = (float, int)
_FLAG_BY_TEXT = {"true": True, "false": False}
_TRUNCATION_MARK = "…"
_UNKNOWN = object()
"""An argument that may have been truncated or dropped. Unlike a missing one, it fails every matcher."""


class Guard(NamedTuple):
    """A necessary condition of a matcher, as data, so that a hot loop can test it without a Python call.

    The matcher fails if the value is missing, or if its type is one of `value_types` and `may_match` is false.
    """

    field: str
    argument_name: str | None
    value_types: tuple[type, ...]
    may_match: Callable[[Any], object]


class StepMatcher:
    """One condition. A missing value is the empty string, and a value that is not a number fails every comparison."""

    __slots__ = ("get_value", "name", "operator", "test_value", "value")

    def __init__(self, name: str, operator: str, value: str) -> None:
        if name == "error" and operator in ("=", "!=") and value.lower() in _FLAG_BY_TEXT:  # any error, or none
            operator, value = "!=" if (operator == "=") == _FLAG_BY_TEXT[value.lower()] else "=", ""
        self.name, self.operator, self.value = name, operator, value
        self.get_value = create_value_getter(name)
        test = self.test_value = _create_predicate(name, operator, value)
        # A hash still shows that its field was set, so `result!=""` needs no content.
        if self.field in CONTENT_FIELDS and (value or name != self.field):
            self.test_value = lambda content: test(content) and not _is_unknown(content)

    @property
    def field(self) -> str | None:
        """The step field that is read, or None for a label."""
        return get_step_field(self.name)

    @property
    def guard(self) -> Guard | None:
        field, _, path = self.name.partition(".")
        if field != self.field or "." in path or "[" in path or self.test_value(None):
            return None
        if (limit := parse_number(self.value)) is not None and self.operator in _COMPARISONS:
            reflected = _COMPARISONS[self.operator.translate(_REFLECTION_TABLE)]
            return Guard(field, path or None, _NUMBER_TYPES, partial(reflected, limit))
        if self.operator == "=":
            return Guard(field, path or None, (str,), self.value.__eq__)
        prefilter = create_prefilter(self.value) if self.operator == "=~" else None
        return Guard(field, path or None, (str,), prefilter or bool)

    def __str__(self) -> str:
        return self.name + self.operator + (self.value if self.operator in _COMPARISONS else quote_value(self.value))


def parse_step_matchers(texts: Iterable[str]) -> list[StepMatcher]:
    """Parse the matchers in each of `texts`, ordered from cheapest to most expensive. Raises `ValueError`."""
    matchers = [StepMatcher(*parts) for text in texts for parts in _SYNTAX.split_expression(text)]
    return sorted(matchers, key=lambda matcher: ("~" in matcher.operator, matcher.field == "args"))


def matches_step(matchers: Iterable[StepMatcher], labels: Labels, step: Event) -> bool:
    """Whether all `matchers` hold, in time that is linear in the size of `step`."""
    return all(matcher.test_value(matcher.get_value(labels, step)) for matcher in matchers)


def get_step_field(name: str) -> str | None:
    """Return the step field that `name` refers to, or None if it refers to a label."""
    return "args" if name.startswith(("args.", "args[")) else name if name in STEP_FIELDS else None


def create_value_getter(name: str) -> ValueGetter:
    """`name` is a step field, `args.PATH`, a label, or `labels.NAME` for a label that has the name of a field."""
    field = get_step_field(name)
    if field is None:
        label_name = name.removeprefix("labels.")
        return lambda labels, _: labels.get(label_name)
    if field == "error":
        return lambda _, step: step.error or None
    if field == name:
        return lambda _, step: getattr(step, name)
    path = re.sub(r"\[(\d+)\]", r".\1", name).split(".")[1:]
    if not path or not all(path) or any(symbol in key for key in path for symbol in "[]*"):
        raise ValueError(f"{name}: expected keys and list indexes, like args.order.items.0.price")
    return lambda _, step: _get_argument(step.args, path)


def format_value(value: Any) -> str:
    """Return the text that a matcher compares: a string as it is, None as empty, and any other value as JSON."""
    if type(value) is str:
        return value
    if value is None or value is _UNKNOWN:
        return ""
    return str(int(value)) if type(value) is float and value.is_integer() else msgspec.json.encode(value).decode()


def _is_unknown(value: Any) -> bool:
    return value is _UNKNOWN or (type(value) is str and is_content_hash(value) is not None)


def _decode_truncated_json(text: str) -> Any:
    """Decode the part of an object or array that precedes the truncation. Other text has no arguments."""
    if not text.lstrip().startswith(("{", "[")):
        return _UNKNOWN if is_content_hash(text) else None
    try:  # a final number may have lost digits
        return from_json(text.rstrip(f"{_TRUNCATION_MARK}0123456789.\\"), allow_partial="trailing-strings")
    except ValueError:
        return _UNKNOWN


def _get_argument(value: Any, path: list[str]) -> Any:
    missing = None
    for index, key in enumerate(path):
        if type(value) is str:  # models produce arguments as JSON text
            try:
                value = msgspec.json.decode(value)
            except ValueError, RecursionError:
                value = _decode_truncated_json(value)
                missing = missing if value is None else _UNKNOWN
        if type(value) is dict:
            if key not in value:
                missing = _UNKNOWN if _TRUNCATION_MARK in value else missing
                return value.get(".".join(path[index:]), missing)  # a key that contains dots
            value = value[key]
        elif type(value) is list and key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS and int(key) < len(value):
            value = value[int(key)]
        else:
            return missing
    return value


def parse_number(text: str) -> float | None:
    """Parse text such as `600` or `$1,200.50`."""
    return float(text.replace(",", "").replace("$", "")) if _match_number(text.strip()) else None


def _create_predicate(name: str, operator: str, expected: str) -> Callable[[Any], bool]:
    if compare := _COMPARISONS.get(operator):
        if (limit := parse_number(expected)) is None:
            raise ValueError(f"expected a number with no unit after {name}{operator}, like {name}{operator}500")
        return lambda value: (
            compare(value, limit)
            if type(value) in _NUMBER_TYPES
            else type(value) is str and (number := parse_number(value)) is not None and compare(number, limit)
        )
    is_negated = operator[0] == "!"
    if "~" in operator:
        match = compile_regex(expected, dot_matches_newline=True)
        may_match = create_prefilter(expected)

        def test_pattern(value: Any) -> bool:
            text = value if type(value) is str else format_value(value)
            return is_negated if may_match and not may_match(text) else bool(match(text)) != is_negated

        return test_pattern
    # A number or a boolean equals each of its spellings, such as 500.00 and True.
    expected_number, expected_flag = parse_number(expected), _FLAG_BY_TEXT.get(expected.lower())

    def test_equality(value: Any) -> bool:
        is_equal = format_value(value) == expected or (
            value is expected_flag if type(value) is bool else type(value) in _NUMBER_TYPES and value == expected_number
        )
        return is_equal != is_negated

    return test_equality


def _validate_expression(text: str) -> str:
    parse_step_matchers([text])
    return text


StepMatchers = Annotated[list[Annotated[str, AfterValidator(_validate_expression)]], ACCEPT_SINGLE_STRING]
"""The type of a `matchers:` setting. Compile its value with `parse_step_matchers`."""
