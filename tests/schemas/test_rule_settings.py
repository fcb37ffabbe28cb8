import pytest

from haltwire.config.loader import load_yaml
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError


def load_rule(tmp_path, rule_text):
    path = tmp_path / "haltwire.yaml"
    path.write_text(f"conduct: [{{name: reads, at_most: 1}}]\nrules:\n  - {rule_text}\n")
    return load_yaml(path, Config).rules[0]


@pytest.mark.parametrize(
    ("rule_text", "message"),
    [
        ("{name: a}", "expected matchers, or a window"),
        ("{name: my rule, matchers: action=a}", "expected a name of letters"),
        ("rm_rf", "expected keys and values"),
        ("{name: loop, matchers: action=a}", "belongs to a built-in alert"),
        ("{name: a, matchers: ['acton=bash']}", "did you mean action?"),
        ("{name: a, matchers: ['arg.amount>5']}", "did you mean args.amount?"),
        ("{name: a, matchers: ['duration>5']}", "did you mean duration_s?"),
        ("{name: a, matchers: ['outcome=failed']}", "a step has no outcome"),
        ("{name: a, matchers: ['args.amount>many']}", "expected a number"),
        ("{name: a, matchers: ['result=~\"(\"']}", "not an RE2 regular expression"),
        ("{name: a, matchers: action=a, above: 3}", "above requires a window"),
        ("{name: a, matchers: ['result=x'], block: true}", "block cannot match result"),
        ("{name: a, over: 5m}", "expected either above or below"),
        ("{name: a, over: 5m, above: 2, below: 1}", "expected either above or below"),
        ("{name: a, over: 300, above: 2}", "expected a duration with its unit"),
        ("{name: a, over: 60d, above: 2}", "expected a window from 1s to 31d"),
        ("{name: a, over: 5m, above: 2, halt: true}", "cannot halt, nudge or block"),
        ("{name: a, over: 5m, above: 2, by: modle}", "did you mean model?"),
        ("{name: a, over: 5m, above: 2, measure: errors}", "'error_rate'"),
        ("{name: a, over: 5m, above: 20, measure: error_rate}", "like 0.2 or 20%"),
        ("{name: a, over: 5m, above: 20%}", "20% requires measure: error_rate"),
        ("{name: a, over: 5m, above: $10}", "$10 requires measure: cost_usd"),
        ("{name: a, over: 5m, above: 1M, measure: tokens}", "expected a number, like"),
        ("{name: a, over: 5m, above: 2, by: 'action, model'}", "like [action, model]"),
        ("{name: a, over: 5m, below: 5, min_steps: 5}", "expected min_steps under below"),
        ("{name: a, over: 5m, above: 0.2, measure: error_rate, matchers: error=true}", "remove the matcher on error"),
        ("{name: a, matchers: {action: refund}}", "expected a list of text"),
        ("{name: a, matchers: [action=a, action=b]}", 'no step has both action="a" and action="b"'),
        ("{name: a, matchers: ['args.amount>500', 'args.amount<100']}", "no step has both"),
        ("{name: a, matchers: action=a or action=b}", "for alternatives"),
        ("{name: a, matchers: 'action!=read|search'}", "expected !~ for a pattern"),
        ("{name: a, matchers: 'args.command=rm -rf.*'}", "expected =~ for a pattern"),
        ("{name: a, matchers: 'action=~delete_*'}", "did you mean delete_.*?"),
        ("{name: a, matchers: action>5}", "action is text"),
        ("{name: a, matchers: root_id=a}", "a rule cannot read root_id"),
    ],
)
def test_invalid_rule_is_rejected_with_file_line_and_expectation(tmp_path, rule_text, message):
    with pytest.raises(ConfigError, match=r"haltwire\.yaml:3: rules\[0\]") as error:
        load_rule(tmp_path, rule_text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "matchers",
    [
        "['args.amount>=5', 'args.amount<=5', args.amount=5]",
        "[action!=a, action!=b, 'action=~.+']",
        """['result="this or that=1"', 'args.command="rm *"']""",
        r"""['args.text=~"yes\s*"']""",
    ],
)
def test_rule_that_can_match_is_accepted(tmp_path, matchers):
    assert load_rule(tmp_path, f"{{name: a, matchers: {matchers}}}").matchers


@pytest.mark.parametrize(
    "rule_text",
    ["{name: reads, matchers: action=a}", "{name: a, matchers: action=a}\n  - {name: a, matchers: action=b}"],
)
def test_rule_name_that_is_already_used_is_rejected(tmp_path, rule_text):
    with pytest.raises(ConfigError, match=r"the name .* used"):
        load_rule(tmp_path, rule_text)


@pytest.mark.parametrize(
    ("measure", "text", "expected"),
    [("error_rate", "20%", 0.2), ("cost_usd", "'$1,000'", 1000), ("p95_duration_s", "1m30s", 90)],
)
def test_threshold_accepts_unit_of_its_measure(tmp_path, measure, text, expected):
    assert load_rule(tmp_path, f"{{name: a, over: 5m, above: {text}, measure: {measure}}}").above == expected
