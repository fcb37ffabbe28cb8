"""Finds the labels that an operator probably meant, for matchers that match nothing."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import islice

from haltwire.schemas.api.tasks import LabelValues
from haltwire.schemas.matchers import Matcher

_MAX_FUZZY_CANDIDATES = 500
_MAX_FUZZY_LENGTH = 64
_MAX_SEARCHED_NAMES = 16
_MIN_SIMILARITY = 0.75
_DIGITS = re.compile(r"\d+")


def select_close_labels(
    matchers: Iterable[Matcher], names: Collection[str], get_values: Callable[[str], Collection[str]]
) -> LabelValues:
    """Reduce all labels to the few that `suggest_matchers` needs. `get_values` returns the values of one of `names`."""
    selected: LabelValues = {}
    get_values = cache(get_values)
    for matcher in matchers:
        name = _find_closest(matcher.name, names)
        if name is not None:
            values = selected.setdefault(name, [])
            if matcher.operator == "=" and (value := _find_closest(matcher.value, get_values(name))):
                values.append(value)
                if value == matcher.value:
                    continue
        if matcher.operator == "=" and matcher.value:  # the value may belong to another label
            for other_name in sorted(names)[:_MAX_SEARCHED_NAMES]:
                if matcher.value in get_values(other_name):
                    selected.setdefault(other_name, []).append(matcher.value)
    return selected


def suggest_matchers(matchers: Sequence[Matcher], label_values: LabelValues) -> str | None:
    """Return `matchers` with each unknown name or value replaced by a similar known one, or None if there is none."""
    corrected = [_correct_matcher(matcher, label_values) for matcher in matchers]
    return ", ".join(map(str, corrected)) if corrected != list(matchers) else None


def _correct_matcher(matcher: Matcher, label_values: LabelValues) -> Matcher:
    name = _find_closest(matcher.name, label_values) or matcher.name
    if matcher.operator != "=" or not matcher.value:
        return Matcher.from_parts(name, matcher.operator, matcher.value)
    if value := _find_closest(matcher.value, label_values.get(name, ())):
        return Matcher.from_parts(name, "=", value)
    other_names = sorted(other_name for other_name, values in label_values.items() if matcher.value in values)
    return Matcher.from_parts(other_names[0] if other_names else name, "=", matcher.value)


def _find_closest(text: str, candidates: Collection[str]) -> str | None:
    if text in candidates or not text:
        return text or None
    folded_text = text.casefold().strip()
    if same_but_case := [candidate for candidate in candidates if candidate.casefold() == folded_text]:
        return min(same_but_case)
    if len(text) > _MAX_FUZZY_LENGTH:
        return None
    # A value with another number, such as the next customer's id, is another subject and not a misspelling.
    numbers, first_word = _DIGITS.findall(text), re.split(r"[\s;]", text)[0]
    similar = (
        candidate
        for candidate in candidates
        if abs(len(candidate) - len(text)) <= 4 and _DIGITS.findall(candidate) == numbers
    )
    by_folded_text = {candidate.casefold(): candidate for candidate in islice(similar, _MAX_FUZZY_CANDIDATES)}
    if closest := get_close_matches(folded_text, by_folded_text, 1, _MIN_SIMILARITY):
        return by_folded_text[closest[0]]
    return first_word if first_word and first_word in candidates else None
