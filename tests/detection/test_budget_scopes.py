"""What a budget counts and whom it stops: matches, overrides, periods, tokens, labels, caps and allowances."""

from datetime import datetime

import pytest
from pydantic import ValidationError

from haltwire.detection.spend import ledger
from haltwire.schemas.config import Config
from tests.support.events import T0, get_offset_s, make_end, make_start, make_step, run_replay


def replay_budgets(events, *budgets, until=None, **config):
    budgets = [{"name": f"b{index}", "per": "day", **budget} for index, budget in enumerate(budgets)]
    return run_replay(events, {"budgets": budgets, "detectors": {"stall": "off"}, **config}, until)


def list_scopes(result, command_type="drain"):
    return [command.scope for command in result.commands if command.command == command_type]


def test_override_scales_an_explicit_warning_and_the_first_match_wins():
    overrides = [{"match": {"customer": "large"}, "limit_usd": limit} for limit in (200, 1)]
    events = [make_end(name, cost_usd=30, labels={"customer": name, "team": "x"}) for name in ("large", "small")]
    budget = {"match": {"team": "x"}, "by": ["customer"], "warn_usd": 4, "limit_usd": 5, "overrides": overrides}
    result = replay_budgets(events, budget)
    assert list_scopes(result) == [{"team": "x", "customer": "small"}]
    assert {alert.labels["customer"] for alert in result.get_firing()} == {"small"}


@pytest.mark.parametrize(
    ("zone", "per", "spent_at", "period_end"),
    [
        ("Asia/Kathmandu", "hour", "2026-03-02T09:00:00Z", "2026-03-02T09:15:00Z"),
        ("America/New_York", "hour", "2026-11-01T01:30:00-04:00", "2026-11-01T01:00:00-05:00"),
        ("America/New_York", "hour", "2026-11-01T01:30:00-05:00", "2026-11-01T02:00:00-05:00"),
        ("Asia/Tokyo", "week", "2026-03-08T23:00:00+09:00", "2026-03-09T00:00:00+09:00"),
        ("UTC", "week", "2026-12-29T00:00:00Z", "2027-01-04T00:00:00Z"),
    ],
)
def test_drain_expires_at_the_end_of_the_local_hour_or_week(zone, per, spent_at, period_end):
    events = [make_end(at=datetime.fromisoformat(spent_at).timestamp() - T0, cost_usd=2)]
    (drain,) = replay_budgets(events, {"per": per, "limit_usd": 1}, timezone=zone).commands
    assert drain.expires_at == datetime.fromisoformat(period_end)


@pytest.mark.parametrize("per", ["task", "day"])
def test_token_limit_counts_free_calls_and_cached_tokens_once(per):
    usage = {"input_tokens": 300, "cache_read_tokens": 200, "output_tokens": 100, "cost_usd": 0}
    (command,) = replay_budgets(
        [make_step(at=n, **usage) for n in range(3)], {"per": per, "limit_tokens": 800}
    ).commands
    assert get_offset_s(command) == 2
    assert "1,200 tokens" in command.reason


def test_budget_by_model_counts_each_step_under_its_own_model_and_only_alerts():
    events = [make_step(at=n, model=model, cost_usd=3) for n, model in enumerate(["large", "small", "large", None])]
    result = replay_budgets(events, {"by": ["model"], "limit_usd": 5})
    assert [(alert.labels["model"], alert.evidence["spent_usd"]) for alert in result.get_firing()] == [("large", 6)] * 2
    assert result.commands == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"by": ["model"], "enforce": True}, "cannot be enforced"),
        ({"match": {"provider": "groq"}, "enforce": True}, "cannot be enforced"),
        ({"per": "task", "match": {"model": "large"}}, "each step has its own"),
        ({"overrides": [{"match": {"team": "x"}, "limit_usd": 1}]}, "add team to by"),
        ({"by": "team", "overrides": [{"match": {"team": "x"}}]}, "an amount to override"),
        ({"by": "team, customer"}, "a list of label names"),
        ({"match": {"task_type": "ci-*"}}, "no wildcards"),
        ({"match": {"root_id": "t"}}, "use per: task"),
        ({"action": "halt", "drain_allowance_usd": 1}, "has no effect"),
    ],
)
def test_invalid_budget_error_names_the_cause(fields, message):
    with pytest.raises(ValidationError, match=message):
        Config.model_validate({"budgets": [{"name": "b", "per": "day", "limit_usd": 5, **fields}]})


def test_sub_task_spend_moves_to_a_label_that_its_root_gives_later_unless_it_has_its_own():
    events = [
        make_step("child", 1, root_id="root", cost_usd=6),
        make_step("other", 2, root_id="root", cost_usd=7, labels={"customer": "south"}),
        make_end("root", 3, labels={"customer": "north"}),
    ]
    result = replay_budgets(events, {"by": ["customer"], "limit_usd": 5})
    assert list_scopes(result) == [{"customer": "south"}, {"customer": "north"}]


def test_task_budget_does_not_halt_a_tree_before_its_root_selects_an_override():
    budget = {"per": "task", "limit_usd": 1, "overrides": [{"match": {"task_type": "coding"}, "limit_usd": 5}]}
    events = [make_step(f"{name}-child", 1, root_id=name, cost_usd=3) for name in ("coding", "price")]
    events += [make_start(name, 2, task_type=name) for name in ("coding", "price")]
    assert list_scopes(replay_budgets(events, budget), "halt") == [{"root_id": "price"}]


def test_task_budget_takes_the_highest_limit_in_each_unit_before_its_root_reports():
    overrides = [{"match": {"team": "a"}, "limit_usd": 9}, {"match": {"team": "b"}, "limit_tokens": 900}]
    events = [make_step("child", 1, root_id="root", input_tokens=500, cost_usd=0)]
    budget = {"per": "task", "limit_usd": 1, "limit_tokens": 100, "overrides": overrides}
    assert replay_budgets(events, budget).commands == []


def test_budget_exceeded_rejects_halt_and_names_the_setting_that_has_that_effect():
    with pytest.raises(ValidationError, match="set `action: halt` on the budget"):
        Config.model_validate({"detectors": {"budget_exceeded": {"halt": True}}})


@pytest.mark.parametrize(
    ("fields", "name", "values"),
    [
        ({"by": "api_key"}, "api_key", ["shop", "lab"]),
        ({"match": {"api_key": "shop"}}, "api_key", ["shop", "shop"]),
        ({"by": "customer"}, "customer", ["4111111111111111", "5500005555555559"]),
        ({"by": "customer"}, "customer", ["x" * 300 + suffix for suffix in "ab"]),
    ],
)
def test_masked_label_values_share_no_limit_and_raise_a_gap(fields, name, values):
    events = [make_step(f"t{n}", n, cost_usd=3, labels={name: value}) for n, value in enumerate(values)]
    result = replay_budgets(events, {"limit_usd": 5, **fields})
    assert result.commands == []
    assert ["masked as a secret" in alert.summary for alert in result.get_firing()] == [True]


def test_budget_by_site_raises_no_gap_for_spend_before_the_first_url():
    events = [make_step(cost_usd=1), make_step(at=1, url="https://a.example/", cost_usd=1)]
    assert replay_budgets(events, {"by": "site", "limit_usd": 5}).get_firing() == []


@pytest.mark.parametrize(("start_s", "expected_scopes"), [(0, []), (2, [{"root_id": "root"}])])
def test_end_total_counts_against_the_allowance_only_if_its_task_began_after_the_drain(start_s, expected_scopes):
    events = [make_step("root"), make_step("other", 1, cost_usd=6), make_start("child", start_s, root_id="root")]
    events = [*sorted(events, key=lambda event: event["time"]), make_end("child", 5, root_id="root", cost_usd=2)]
    assert list_scopes(replay_budgets(events, {"limit_usd": 5}), "halt") == expected_scopes


def test_drain_halts_only_a_tree_that_spends_more_than_the_allowance_after_it():
    events = [make_step("modest", 0, cost_usd=9), make_step("runaway", 10, cost_usd=2)]
    events += [make_step("modest", 11, cost_usd=3), make_step("modest", 5, cost_usd=4)]  # the second is from before
    events += [make_step(f"child-{n}", 20 + n, root_id="runaway", cost_usd=2) for n in range(3)]
    drain, halt = replay_budgets(events, {"limit_usd": 10, "drain_allowance_usd": 3}).commands
    assert (halt.scope, halt.parent, halt.expires_at) == ({"root_id": "runaway"}, drain.id, drain.expires_at)
    assert halt.reason.startswith(
        "Task runaway has spent $4.00 since the drain of the fleet, over its allowance of $3.00"
    )


@pytest.mark.parametrize("per", ["task", "day"])
def test_command_and_alert_say_that_spend_is_estimated_at_the_fallback_price(per):
    result = replay_budgets([make_step(model="unheard-of", input_tokens=10**6)], {"per": per, "limit_usd": 1})
    assert "fallback_price" in result.commands[0].reason
    assert "fallback_price" in result.get_firing("budget_exceeded")[0].summary


def test_breach_shows_enough_digits_to_differ_from_its_limit():
    (drain,) = replay_budgets([make_step(cost_usd=10.0004)], {"limit_usd": 10}).commands
    assert "$10.0004 today, over its limit of $10.00" in drain.reason


def test_rate_is_the_same_for_every_budget_and_a_passed_limit_resolves_its_projection():
    events = [make_end("early", 0, cost_usd=1), make_end("early-x", 1, cost_usd=1, labels={"team": "x"})]
    events += [make_end(f"t{n}", 7200 + n, cost_usd=1, labels={"team": "x"}) for n in range(10)]
    result = replay_budgets(events, {"by": "team", "limit_usd": 10}, {"per": "month", "limit_usd": 11})
    assert [alert.evidence["rate_usd_per_hour"] for alert in result.get_firing("budget_exceeded")] == [40, 40]
    assert [get_offset_s(alert) for alert in result.get_resolved("budget_warning")] == [7209, 7209]


def test_too_many_values_of_one_budget_raise_an_alert_and_affect_no_other_budget(monkeypatch):
    for name, value in (("SPEND_KEYS", 30), ("OVERFLOW_KEYS", 2), ("LABEL_VALUES", 10), ("BUDGET_SCOPES", 20)):
        monkeypatch.setattr(ledger, f"MAX_{name}", value)
    events = [make_end(f"t{n}", n, labels={"team": "a", "user": str(n)}, cost_usd=1) for n in range(300)]
    events += [
        make_end(f"u{n}", 400 + n, labels={"team": team, "user": "z"}, cost_usd=3) for n, team in enumerate("bcde")
    ]
    result = replay_budgets(
        events,
        {"match": {"team": "a"}, "by": "user", "limit_usd": 2},
        {"match": {"team": "e"}, "by": "user", "limit_usd": 2},
        {"by": "team", "limit_usd": 2},
        {"limit_usd": 311},
    )
    assert [alert.labels["budget"] for alert in result.get_firing("budget_scope_limit")] == ["b0"]
    expected_scopes = [*({"team": team} for team in "abcde"), {"team": "e", "user": "z"}, {}]
    assert sorted(map(str, list_scopes(result))) == sorted(map(str, expected_scopes))
    assert result.summary.spend_usd == {"2026-03-02": 312}
    assert len(result.engine.tasks.tables["ledger"].rows) < 70
