import random

import pytest

from haltwire.schemas.events import Event
from haltwire.schemas.matchers import compile_regex
from haltwire.schemas.regex_prefilter import create_prefilter
from haltwire.schemas.step_matchers import matches_step, parse_step_matchers

LABELS = {"task_type": "support", "tier": "3", "model": "label"}


@pytest.mark.parametrize(
    ("expression", "fields", "expected"),
    [
        ('action="bash", task_type=support', {}, True),
        ('{action="bash", task_type!="support"}', {}, False),
        ('team=""', {}, True),
        ('model!=""', {}, False),
        ('labels.model="label"', {}, True),
        ("tier>=3", {}, True),
        ('error!=""', {"error": True}, True),
        ('error!=""', {"error": False}, False),
        ('error=~"429.*"', {"error": "429 rate limited"}, True),
        ('args.command=~".*rm -rf.*"', {"args": {"command": "cd /\nrm -rf data\n"}}, True),
        ('args.command=~"rm -rf"', {"args": {"command": "rm -rf data"}}, False),
        ('args.command=~".*rm -rf.*"', {"args": ' {"command": "rm -rf data"}'}, True),
        ('args.command=~".*rm -rf.*"', {"args": {"command": ["bash", "-lc", "rm -rf data"]}}, True),
        ('args.command!~"ls.*"', {"args": "not JSON"}, True),
        ('args=~".*secret.*"', {"args": {"path": "/secret"}}, True),
        ("args.amount>500", {"args": {"amount": 500}}, False),
        ("args.amount >= 500", {"args": {"amount": 500}}, True),
        ("args.amount>500", {"args": {"amount": "$1,200.50"}}, True),
        ("args.amount>500", {"args": {"amount": 10**400}}, True),
        ("args.amount<500", {"args": {"amount": "unknown"}}, False),
        ("args.amount<500", {"args": {"amount": True}}, False),
        ("args.amount<500", {}, False),
        ("args.amount<=-1.5", {"args": {"amount": -2}}, True),
        ("args.amount=500", {"args": {"amount": 500.0}}, True),
        ("args.amount=500.00", {"args": {"amount": 500}}, True),
        ("args.amount!=1", {"args": {"amount": True}}, True),
        ("args.force=true", {"args": {"force": True}}, True),
        ("args.force!=False", {"args": {"force": False}}, False),
        ("error=true", {"error": "HTTP 503"}, True),
        ("error!=true", {"error": "HTTP 503"}, False),
        ("error=false", {}, True),
        ("args.items.1.price>5", {"args": {"items": [{"price": 1}, {"price": 9}]}}, True),
        ("args.items[2].price>5", {"args": {"items": [{"price": 1}, {"price": 9}]}}, False),
        ("args.body.total>5", {"args": {"body": '{"total": 6}'}}, True),
        ("args.http.method=POST", {"args": {"http.method": "POST"}}, True),
        ("duration_s>60", {"duration_s": 61}, True),
    ],
)
def test_matches_step_evaluates_expression(expression, fields, expected):
    step = Event(task_id="t", action="bash", **fields)
    assert matches_step(parse_step_matchers([expression]), LABELS, step) is expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("action", "expected a matcher like"),
        ("action=='bash'", "expected a matcher like"),
        ("args.amount=>500", "expected a matcher like"),
        ("args.amount>1,000", "expected a matcher like"),
        ("args.amount<>5", "expected a matcher like"),
        ("args.amount>", "expected a number"),
        ("duration_s>5m", "expected a number with no unit"),
        ("args..amount>5", "expected keys and list indexes"),
        ("args.items[*].price>5", "expected keys and list indexes"),
        ('result=~"(?=a)"', "not an RE2 regular expression"),
    ],
)
def test_parse_step_matchers_rejects_invalid_expression(expression, message):
    with pytest.raises(ValueError, match=message):
        parse_step_matchers([expression])


def test_matches_step_terminates_on_input_that_causes_exponential_backtracking():
    step = Event(task_id="t", action="bash", result="a" * 400_000 + "!", target="1" * 400_000 + "!")
    assert not matches_step(parse_step_matchers(['result=~"(a+)+"']), {}, step)
    assert not matches_step(parse_step_matchers(["target>1"]), {}, step)


def test_prefilter_accepts_all_text_that_its_pattern_matches():
    rng, match_count = random.Random(0), 0
    tokens = [*"aak.*+?|()^$]", ".*", ".*", "(a|k)", "(ak)", "[ak]", "[^a]", r"\.", r"\b", r"\w", "{2}", "(?i)", r"\Qa"]
    texts = ["".join(rng.choices("aakA.]\N{KELVIN SIGN}", k=rng.randrange(5))) for _ in range(150)]
    for _ in range(3000):
        pattern = rng.choice(["", "(?i)"]) + "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        try:
            match = compile_regex(pattern)
        except ValueError:
            continue
        if may_match := create_prefilter(pattern):
            assert not [text for text in texts if not may_match(text) and match(text)], pattern
            match_count += 1
    assert match_count > 300
