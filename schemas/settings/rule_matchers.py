"""Refuses the matchers of a rule that parse, but would never match, or always."""

import difflib
import re
from itertools import permutations
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from haltwire.schemas.step_matchers import (
    CALL_FIELDS,
    STEP_FIELDS,
    StepMatcher,
    create_value_getter,
    get_step_field,
    parse_step_matchers,
)

_BUILT_IN_LABELS = ("task_type", "agent", "site")
_UNSUPPORTED_NAMES = ("root_id", "alertname", "cache_read_tokens", "cache_write_tokens")
_QUOTED_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
_search_conjunction = re.compile(r"\s(?:and|or|&&|\|\|)\s+[\w.]+\s*[=!<>]", re.IGNORECASE).search
_search_trailing_wildcard = re.compile(r"(?<!\\)[\w/-]\*$").search
_FIELD_BY_MISTAKEN_NAME = {
    "tool": "action",
    "arguments": "args",
    "arg": "args",
    "cost": "cost_usd",
    "duration": "duration_s",
    "tokens": "input_tokens",
    "selector": "target",
}


def _validate_name(name: str) -> str:
    """Any unknown name is a label, so a misspelt field would give a rule that never fires."""
    create_value_getter(name)
    prefix, separator, path = name.partition(".")
    if get_step_field(name) or prefix == "labels" or name in _BUILT_IN_LABELS:
        return name
    if name == "outcome":
        raise ValueError("a step has no outcome; match error, or write labels.outcome for a label of that name")
    if name in _UNSUPPORTED_NAMES:
        raise ValueError(f"a rule cannot read {name}; expected a label or one of {', '.join(STEP_FIELDS)}")
    if "," in name:
        raise ValueError(f"expected a list of names, like [{name}]")
    similar = difflib.get_close_matches(prefix.lower(), (*STEP_FIELDS, "task_type"), n=1, cutoff=0.83)
    similar += [field for field in STEP_FIELDS if sorted(field) == sorted(prefix)]  # transposed letters
    if field := _FIELD_BY_MISTAKEN_NAME.get(prefix) or next(iter(similar), None):
        suggestion = field + separator + path if field == "args" else field
        raise ValueError(f"unknown field {name}; did you mean {suggestion}? For a label, write labels.{name}")
    return name


def _validate_value(matcher: StepMatcher) -> None:
    name, operator, value = matcher.name, matcher.operator, matcher.value
    is_identifier = name in (*CALL_FIELDS, *_BUILT_IN_LABELS)
    looks_like_pattern = value.endswith(".*") or value.startswith(".*") or (is_identifier and re.search("[*|]", value))
    if operator in ("=", "!=") and looks_like_pattern:
        raise ValueError(
            f"{operator} compares text exactly; expected {operator[0]}~ for a pattern, where .* matches any text"
        )
    if "~" in operator and _search_trailing_wildcard(value):
        raise ValueError(f"in a pattern, * repeats the character before it; did you mean {value[:-1]}.*?")
    if operator[0] in "<>" and name in CALL_FIELDS:
        raise ValueError(f"{name} is text; expected =, !=, =~ or !~")


def _validate_expression(text: str) -> str:
    if _search_conjunction(_QUOTED_TEXT.sub('""', text)):
        raise ValueError('expected a list of matchers, all of which must hold; for alternatives, write action=~"a|b"')
    for matcher in parse_step_matchers([text]):
        _validate_name(matcher.name)
        _validate_value(matcher)
    return text


def _are_exclusive(first: StepMatcher, second: StepMatcher) -> bool:
    if first.operator == "=":
        return not second.test_value(first.value or None)
    is_range = first.operator[0] == ">" and second.operator[0] == "<"
    return is_range and not (first.test_value(second.value) and second.test_value(first.value))


def _validate_combination(texts: list[str]) -> list[str]:
    for first, second in permutations(parse_step_matchers(texts), 2):
        if first.name == second.name and _are_exclusive(first, second):
            raise ValueError(
                f"all matchers must hold, and no step has both {first} and {second}; for alternatives, write"
                f' {first.name}=~"a|b" or two rules'
            )
    return texts


def _convert_to_list(value: Any) -> Any:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        raise ValueError("""expected a list of text, like ['action="refund"', 'args.amount>500']""")
    return [value] if isinstance(value, str) else value


RuleMatchers = Annotated[
    list[Annotated[str, AfterValidator(_validate_expression)]],
    Field(max_length=50),
    AfterValidator(_validate_combination),
    BeforeValidator(_convert_to_list, json_schema_input_type=str | list[str]),
]
GroupName = Annotated[str, AfterValidator(_validate_name)]
