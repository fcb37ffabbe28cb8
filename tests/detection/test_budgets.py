"""Budgets, the commands that they issue, and violations of those commands."""

from datetime import datetime

import pytest

from haltwire.detection.compliance import RESOLVE_DELAY_S
from tests.support.events import get_offset_s, make_end, make_event, make_start, make_step, run_replay

MIDNIGHT = 15 * 3600


def make_budget_config(**fields):
    return {"budgets": [{"name": "b", "per": "day", "limit_usd": 10} | fields], "detectors": {"stall": "off"}}


def test_day_budget_drains_once_at_first_event_above_limit():
    events = [make_end(f"t{n}", n / 10, cost_usd=0.1, task_type="price" if n % 4 else "audit") for n in range(150)]
    result = run_replay(events, make_budget_config())
    (drain,), (alert,) = result.commands, result.get_firing("budget_exceeded")
    assert (drain.command, drain.scope, get_offset_s(drain), get_offset_s(alert)) == ("drain", {}, 10, 10)
    assert alert.evidence["overshoot_usd"] == 0.1
    assert alert.summary.endswith("draining the fleet. Top spenders: price $7.50, audit $2.60")


def test_budget_warning_reports_projected_time_of_limit():
    (warning,) = run_replay(
        [make_end(f"t{n}", 60 * n, cost_usd=0.1) for n in range(90)], make_budget_config()
    ).get_firing()
    assert get_offset_s(warning) == 80 * 60
    assert warning.summary.endswith("at $6.00 an hour the $10.00 limit is reached in 19m, at 10:39 UTC")


@pytest.mark.parametrize(
    ("zone", "per", "period_end"),
    [
        ("UTC", "month", "2026-04-01T00:00:00Z"),
        ("Asia/Kathmandu", "day", "2026-03-03T00:00:00+05:45"),
        ("America/New_York", "month", "2026-04-01T00:00:00-04:00"),  # daylight saving time starts within the period
    ],
)
def test_period_budget_resumes_at_end_of_local_period(zone, per, period_end):
    result = run_replay([make_end(cost_usd=11)], make_budget_config(per=per) | {"timezone": zone}, until=40 * 86400)
    drain, resume = result.commands
    assert resume.lifts == drain.id
    assert resume.time == drain.expires_at == datetime.fromisoformat(period_end)
    assert "$1.00 over the limit" in resume.reason
    assert [alert.time for alert in result.get_resolved()] == [resume.time] * 2


def test_day_budget_issues_no_command_for_late_spend_in_ended_period():
    events = [
        make_end("a", 0, cost_usd=9),
        make_end("b", MIDNIGHT + 9, cost_usd=11),
        make_end("late", MIDNIGHT - 9, cost_usd=5),
    ]
    result = run_replay(events, make_budget_config())
    assert [get_offset_s(command) for command in result.commands] == [MIDNIGHT + 9]
    assert result.summary.spend_usd == {"2026-03-02": 14, "2026-03-03": 11}


def test_unlabelled_spend_raises_telemetry_gap_daily_and_drains_nobody():
    events = [make_end(f"t{n}", at, cost_usd=6, task_type="coding") for n, at in enumerate((1, 2, 3, 86400))]
    result = run_replay(events, make_budget_config(per="month", by=["team"], action="halt"))
    gaps = result.get_firing()
    assert [(gap.name, gap.severity, gap.labels) for gap in gaps] == [("telemetry_gap", "warning", {"budget": "b"})] * 2
    assert gaps[0].summary.startswith("Spend from coding has no team label")
    assert result.commands == []


def test_task_budget_halts_once_when_its_alert_is_disabled():
    config = make_budget_config(per="task") | {"detectors": {"budget_exceeded": "off"}}
    result = run_replay([make_step(at=n, cost_usd=6) for n in range(4)], config)
    assert (len(result.commands), result.get_firing()) == (1, [])


def test_task_budget_covers_task_tree_and_resolves_when_root_ends():
    events = [make_step(f"kid{n}", n, root_id="root", cost_usd=4) for n in range(4)] + [make_end("root", 9, "halted")]
    result = run_replay(events, make_budget_config(per="task", warn_usd=5))
    assert [
        (alert.name, alert.severity, alert.labels["task_id"], get_offset_s(alert)) for alert in result.get_firing()
    ] == [
        ("cost_spike", "warning", "root", 1),
        ("budget_exceeded", "warning", "root", 2),
    ]
    assert [(command.scope, get_offset_s(command)) for command in result.commands] == [({"root_id": "root"}, 2)]
    assert [get_offset_s(alert) for alert in result.get_resolved()] == [9]


@pytest.mark.parametrize("acknowledged", [True, False])
def test_halt_ignored_fires_once_after_grace_and_reports_acknowledgement(acknowledged):
    config, breach = make_budget_config(per="task"), make_step(cost_usd=11)
    (halt,) = run_replay([breach], config).commands
    acks = [make_event("ack", at=1, command_id=halt.id)] * acknowledged
    result = run_replay([breach, *acks, make_step(at=29), make_step(at=31), make_step(at=32), make_end(at=40)], config)
    (alert,) = result.get_firing("halt_ignored")
    assert (get_offset_s(alert), alert.evidence["acknowledged"]) == (31, acknowledged)
    assert ("never acknowledged" in alert.summary) != acknowledged
    assert [get_offset_s(alert) for alert in result.get_resolved("halt_ignored")] == [40]


def test_drain_is_violated_only_by_new_root_tasks_in_scope():
    events = [
        make_start("old", 0, labels={"team": "x"}),
        make_step("old", 1, cost_usd=11),
        make_start("just-after", 20, labels={"team": "x"}),
        make_step("old", 100),
        make_start("kid", 101, root_id="old", labels={"team": "x"}),
        make_start("other-team", 102, labels={"team": "y"}),
        make_event("wait", "refused", 102, labels={"team": "x"}),
        make_start("new-1", 103, labels={"team": "x"}),
        make_start("new-2", 104, labels={"team": "x"}),
        make_end("new-1", 110),
        make_end("new-2", 120),
    ]
    result = run_replay(events, make_budget_config(by=["team"]))
    assert [(get_offset_s(alert), alert.evidence["tasks"]) for alert in result.get_firing("halt_ignored")] == [
        (103, ["new-1"])
    ]
    assert result.get_resolved("halt_ignored") == []


def test_halt_ignored_is_one_alert_for_a_scheduled_agent_and_resolves_after_the_quiet_period():
    events = [make_end("big", cost_usd=11)]
    for n in range(1, 97):
        events += [
            make_step(f"w{n}", 300 * n, cost_usd=2),
            make_step(f"w{n}", 300 * n + 40),
            make_end(f"w{n}", 300 * n + 41),
        ]
    result = run_replay(events, make_budget_config(), until=12 * 3600)
    assert len([command for command in result.commands if command.parent]) == 96
    assert len(result.get_firing("halt_ignored")) == 1
    (resolved,) = result.get_resolved("halt_ignored")
    assert get_offset_s(resolved) >= 96 * 300 + 41 + RESOLVE_DELAY_S


def test_drain_is_violated_by_start_that_follows_a_verdict():
    events = [make_end("old", cost_usd=11), make_event("verdict", "new", 40, ok=True), make_start("new", 50)]
    assert [get_offset_s(alert) for alert in run_replay(events, make_budget_config()).get_firing("halt_ignored")] == [
        50
    ]


def test_budget_is_exceeded_when_late_label_reassigns_spend():
    events = [
        make_end("a", 0, cost_usd=6, labels={"team": "x"}),
        make_step("b", 1, cost_usd=6),
        make_end("b", 9, labels={"team": "x"}),
    ]
    assert [
        get_offset_s(alert)
        for alert in run_replay(events, make_budget_config(by=["team"])).get_firing("budget_exceeded")
    ] == [9]


def test_duplicate_ack_counts_as_one_event():
    assert run_replay([make_start(), *[make_event("ack", id="e", command_id="c")] * 3]).summary.events == 2


def test_top_spenders_include_tasks_without_type_or_agent():
    (alert,) = run_replay(
        [make_end("a", cost_usd=1, task_type="price"), make_end("b", cost_usd=20)], make_budget_config()
    ).get_firing("budget_exceeded")
    assert alert.summary.endswith("Top spenders: unnamed tasks $20.00, price $1.00")


def test_budget_alert_id_is_independent_of_breaching_event_time():
    results = [run_replay([make_step(at=time, cost_usd=11)], make_budget_config(per="task")) for time in (1, 2)]
    assert len({result.get_firing()[0].id for result in results}) == 1


@pytest.mark.parametrize(("sub_task_start", "expected_times"), [(10, []), (49, [50])])
def test_drain_check_uses_first_sub_task_arrival_as_root_start(sub_task_start, expected_times):
    events = [make_end("old", cost_usd=11), make_step("kid", sub_task_start, root_id="root"), make_step("root", 50)]
    assert [
        get_offset_s(alert) for alert in run_replay(events, make_budget_config()).get_firing("halt_ignored")
    ] == expected_times
