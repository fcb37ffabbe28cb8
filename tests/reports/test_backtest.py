import random

import pytest

from tests.detection.test_dependencies import make_queries, make_stuck_task
from tests.support.events import make_end, make_step, make_steps, make_verdict, run_replay
from tests.support.reports import backtest_events, make_task, make_tasks, sort_by_time

ONE_DOLLAR_STEP = {"action": "think", "cost_usd": 1}
TASK_BUDGET = {"budgets": [{"name": "task", "per": "task", "limit_usd": 2}]}
ROUTES = {
    "route": {"receiver": "chat", "routes": [{"matchers": ['severity="critical"'], "receiver": "pager"}]},
    "receivers": [
        {"name": "chat", "slack": {"url": "https://chat.example/hook"}},
        {"name": "pager", "pagerduty": {"routing_key": "k" * 32}},
    ],
}


def test_halt_reports_later_usage_as_savings_and_lists_stopped_successes():
    events = (
        make_task("cheap", 0, [ONE_DOLLAR_STEP])
        + make_task("failing", 0, [ONE_DOLLAR_STEP] * 10, "failed")
        + make_task("expensive", 0, [ONE_DOLLAR_STEP] * 5)
    )
    result = backtest_events(
        [*events, *make_task("refuted", 0, [ONE_DOLLAR_STEP] * 4), make_verdict("refuted", 20, ok=False)], TASK_BUDGET
    )
    saved = {halt.scope["root_id"]: (halt.saved_usd, halt.succeeded) for halt in result.commands}
    assert saved == {"failing": (7, []), "expensive": (2, ["expensive"]), "refuted": (1, [])}
    assert (result.halts, result.saved_usd, result.steps_saved, result.successes_stopped) == (3, 10, 10, 1)
    assert (result.alerts["budget_exceeded"], result.alerts_on_successes) == (3, {"budget_exceeded": 1})


def test_rule_that_never_fires_is_listed_with_no_alerts():
    config = {"rules": [{"name": "refund", "matchers": 'action="refund"'}]}
    assert backtest_events(make_task("t", 0, [ONE_DOLLAR_STEP]), config).alerts == {"refund": 0}


def test_halt_after_task_end_stops_no_task():
    result = backtest_events(make_task("t", 0, cost_usd=9), TASK_BUDGET)
    assert (result.tasks_stopped, result.saved_usd, result.successes_stopped) == (0, 0, 0)


def test_halt_stops_root_task_and_sub_tasks():
    sub_task = [make_step("sub", at, root_id="t", cost_usd=1) for at in range(1, 7)] + [
        make_end("sub", 7, "failed", root_id="t")
    ]
    (halt,) = backtest_events(make_task("t", 0, [], elapsed_s=9) + sub_task, TASK_BUDGET).commands
    assert (halt.saved_usd, halt.tasks_stopped, halt.succeeded) == (3, 2, ["t"])


def test_cost_reported_only_at_end_is_prorated_over_steps():
    events = make_task("t", 0, ["a"] * 10, "failed", cost_usd=5)
    assert backtest_events(events, {"conduct": [{"name": "short", "at_most": 3, "halt": True}]}).saved_usd == 3


@pytest.mark.parametrize(
    ("action", "expected"),
    [("drain", [("drain", 4, ["next"]), ("halt", 1, ["first"])]), ("halt", [("halt", 6, ["first", "next"])])],
)
def test_day_budget_stops_its_scope_until_day_ends(action, expected):
    def make_team_task(name, at, team, step_count=4):
        return make_task(name, at, [ONE_DOLLAR_STEP] * step_count, labels={"team": team})

    events = (
        make_team_task("first", 0, "red", 7)
        + make_team_task("next", 100, "red")
        + make_team_task("b", 100, "blue")
        + make_team_task("new", 86400, "red")
    )
    budget = {"name": "team", "per": "day", "by": ["team"], "limit_usd": 4, "action": action}
    commands = backtest_events(events, {"budgets": [budget]}).commands
    assert [(command.command, command.saved_usd, command.succeeded) for command in commands] == expected


def test_overlapping_commands_count_savings_once():
    budgets = [*TASK_BUDGET["budgets"], {"name": "fleet", "per": "day", "limit_usd": 4, "action": "halt"}]
    result = backtest_events(make_task("t", 0, [ONE_DOLLAR_STEP] * 10), {"budgets": budgets})
    assert (result.halts, result.saved_usd, result.successes_stopped) == (2, 7, 1)


def test_backtest_counts_match_replay_without_halt_ignored():
    config = {**TASK_BUDGET, **ROUTES, "task_types": {"call": {"halt_ignored": {"enabled": True}}}}
    events = make_task("t", 0, [ONE_DOLLAR_STEP] * 60) + make_tasks(2, "slow", outcome="timeout")
    replayed, result = run_replay(sort_by_time(events), config), backtest_events(events, config)
    receivers = [notification.receiver for notification in replayed.get_records("notification")]
    assert replayed.get_firing("halt_ignored") and "pager" in receivers
    assert result.alerts == {"timeout": 2, "budget_exceeded": 1}
    assert result.messages == {"chat": receivers.count("chat"), "pager": 0}


def make_waiting_tasks():
    """Return 300 tasks that wait up to 15 times in a row. Every 25th waits 30 times and fails."""
    rng, events = random.Random(0), []
    for number in range(300):
        is_stuck = number % 25 == 24
        wait_count = 30 if is_stuck else min(15, 1 + int(rng.expovariate(0.4)))
        calls = [{"action": "wait", "args": {"seconds": 1}, "result": "waited"}] * wait_count
        events += make_steps(calls, f"t{number}", number * 40, task_type="portal")
        events.append(make_end(f"t{number}", number * 40 + 35, "failed" if is_stuck else "success"))
    return events


@pytest.mark.parametrize("nudge", [False, True])
def test_rate_comparison_equals_a_backtest_at_each_rate(nudge):
    events, task_types = make_waiting_tasks(), {"p*": {"loop": {"false_alarm_rate": 0.1, "nudge": nudge}}}
    (calibration,) = backtest_events(events, {"task_types": task_types}).calibration
    assert (calibration.task_type, calibration.tasks, calibration.successes) == ("portal", 300, 288)
    assert [impact.false_alarm_rate for impact in calibration.rates] == [0.005, 0.01, 0.02, 0.05, 0.1]
    assert calibration.rates[0].successes_flagged < calibration.rates[-1].successes_flagged
    for impact in calibration.rates[::2]:
        config = {"detectors": {"loop": {"halt": True, "nudge": nudge, "false_alarm_rate": impact.false_alarm_rate}}}
        result, alerts = backtest_events(events, config), run_replay(events, config).get_firing()
        flagged_ids = {alert.labels["task_id"] for alert in alerts if alert.name in ("loop", "step_anomaly")}
        assert (impact.flagged, impact.successes_flagged) == (len(flagged_ids), len(flagged_ids) - 12)
        assert (impact.halted, impact.successes_halted) == (result.halts, result.successes_stopped)
        assert impact.steps_saved == result.steps_saved


@pytest.mark.parametrize(("allow_retries", "expected_halts"), [("5m", 1), ("2h", 0)])
def test_rate_comparison_halts_task_that_retries_outage_after_allow_retries(allow_retries, expected_halts):
    events = make_queries(50, lambda _: "HTTP 503") + make_stuck_task("HTTP 503", 50, 300, every=10)
    config = {"detectors": {"loop": {"halt": True}, "dependency_failing": {"allow_retries": allow_retries}}}
    result = backtest_events(events, config)
    impacts = [calibration.rates[1] for calibration in result.calibration]
    assert sum(impact.halted for impact in impacts) == result.halts == expected_halts
    assert sum(impact.steps_saved for impact in impacts) == result.steps_saved
