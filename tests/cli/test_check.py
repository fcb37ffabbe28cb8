import json

import pytest

from haltwire.cli.main import main
from haltwire.drills.fake_receivers import FaultResponse, PagerDuty, Slack
from tests.support.alerts import build_tiered_config


@pytest.fixture
def run_check(tmp_path, capsys):
    def run_check(config, *arguments):
        (tmp_path / "f.yaml").write_text(json.dumps(config, indent=1))
        exit_code = main(["check", "--config", str(tmp_path / "f.yaml"), *arguments])
        return exit_code, "".join(capsys.readouterr())

    return run_check


def test_check_with_unset_variable_names_it_and_exits_0(run_check):
    exit_code, output = run_check(
        build_tiered_config("${NO_SUCH_SLACK_URL}") | {"budgets": [{"name": "fleet", "per": "day", "limit_usd": 50}]}
    )
    assert exit_code == 0
    for text in (
        "is valid",
        "NO_SUCH_SLACK_URL",
        "fleet: limit $50 per day",
        'severity="critical" → pager, and continue',
    ):
        assert text in output
    assert "pagerduty.test" not in output


def test_check_notes_an_unreachable_override_and_a_masked_budget_label(run_check):
    overrides = [{"match": match, "limit_usd": 9} for match in ({"team": "x"}, {"team": "x", "api_key": "a"})]
    budget = {"name": "b", "per": "day", "by": ["team", "api_key"], "limit_usd": 5, "overrides": overrides}
    _, output = run_check({"budgets": [budget]})
    assert 'budget b never uses its override for team="x", api_key="a"' in output
    assert output.count("budget b cannot tell tasks apart by api_key") == 1


def test_check_with_invalid_config_reports_line_and_exits_1(run_check):
    exit_code, output = run_check(build_tiered_config(receiver="nobdy"))
    assert (exit_code, "f.yaml:3: route.receiver: no receiver is named nobdy" in output) == (1, True)


def test_check_route_explains_each_match_and_inhibition(run_check):
    rule = {"source_matchers": ["alertname=empty_streak"], "target_matchers": ["alertname=loop"], "equal": ["site"]}
    _, output = run_check(
        build_tiered_config() | {"inhibit_rules": [rule]}, "--route", "alertname=loop", "task_type=price"
    )
    assert output.splitlines()[2:] == [
        'An alert with {alertname="loop", severity="warning", task_type="price"}',
        '  ✗ severity="critical": severity is warning',
        '  ✓ severity=~"warning|critical"',
        "goes to chat (slack)",
        '  in the group {alertname="loop", task_type="price"}',
        "  first after 0s, then changes every 1m and reminders every 4h",
        'unless an alert with alertname="empty_streak" and the same site is firing (inhibit_rules[0])',
    ]


def test_check_send_to_pagerduty_opens_and_resolves_incident(run_check):
    with PagerDuty() as pagerduty:
        assert run_check(build_tiered_config(pagerduty=pagerduty.url), "--send", "pager")[0] == 0
    assert [incident["open"] for incident in pagerduty.incidents] == [False]


def test_check_send_when_rejected_exits_1_and_omits_url(run_check):
    with Slack() as slack:
        slack.faults.append(FaultResponse(404))
        exit_code, output = run_check(build_tiered_config(slack.url), "--send", "chat")
    assert (exit_code, "HTTP 404" in output, "stand-in-secret" in output) == (1, True, False)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--send", "chat"], "needs NO_SUCH_SLACK_URL"),
        (["--send", "nobody"], "receiver nobody has no destinations"),
        (["--send", "pagr"], "expected one of: nobody, chat, pager"),
        (["--route", "loop"], "expected labels like"),
    ],
)
def test_check_with_invalid_option_prints_cause_and_exits_1(run_check, arguments, expected_message):
    exit_code, output = run_check(build_tiered_config("${NO_SUCH_SLACK_URL}"), *arguments)
    assert (exit_code, expected_message in output) == (1, True)
