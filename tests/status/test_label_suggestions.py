"""Suggestions for matchers that match nothing."""

import pytest

from haltwire.schemas.matchers import parse_matchers
from haltwire.status.label_suggestions import select_close_labels, suggest_matchers

LABEL_VALUES = {"customer": {"x", "acme", "customer-41"}, "team": {"shop", "growth"}, "task_type": {"price"}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("custmer=x", 'customer="x"'),
        ("customer=X", 'customer="x"'),
        ("Team=SHOP", 'team="shop"'),
        ("task-type=prices team=shop", 'task_type="price", team="shop"'),
        ("team=acme", 'customer="acme"'),
        ("client=acme", 'customer="acme"'),
        ("team=shop and customer=x", 'team="shop", customer="x"'),
        ("taem=~sh.*", 'team=~"sh.*"'),
        ("customer=customer-42", None),
        ("team=support", None),
        ("team=shop customer=acme", None),
        ("region=north", None),
    ],
)
def test_suggestion_corrects_only_similar_names_and_values(text, expected):
    matchers = parse_matchers([text])
    assert suggest_matchers(matchers, select_close_labels(matchers, LABEL_VALUES, LABEL_VALUES.get)) == expected
