"""Queries over a status store with known records."""

import random
from collections import Counter

import pytest

from haltwire.cli.output.status import render_alert_detail, render_alert_list, render_overview
from haltwire.operations import formatting
from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import AlertStatus, Baseline, HaltedTasks, Mute, ReceiverHealth
from haltwire.server.console.chart import build_budget_chart
from haltwire.status.queries import StatusQueries
from tests.support.alerts import T0, build_alert
from tests.support.status import (
    CONFIG,
    apply_record,
    build_budget_status,
    build_command,
    build_firing_status,
    build_progress,
    build_store,
    get_record_key,
)


def get_status(store, now=T0):
    return StatusQueries(store, CONFIG, now).get_status()


@pytest.mark.parametrize("seed", range(10))
def test_status_is_independent_of_record_order_and_overwritten_records(seed):
    rng, store, latest = random.Random(seed), build_store(), {}
    for _ in range(400):
        index = rng.randrange(60)
        labels = {"task_id": str(index), "task_type": f"type-{index % 7}", "site": f"site-{index % 4}"}
        alert = build_alert("loop", T0 - rng.randrange(5), severity=rng.choice(["warning", "critical"]), **labels)
        state = rng.choice(["firing", "firing", "resolved", "announced"])
        mute = rng.choice([None, Mute(kind="silenced", by="s", reason="why")])
        resolution = alert.build_resolved(T0) if state == "resolved" else None
        apply_record(store, record := AlertStatus(alert=alert, state=state, mute=mute, resolution=resolution))
        latest[index] = record
        if rng.random() < 0.2:
            store.apply_status_record(get_record_key(latest.pop(index)), None)
    status = get_status(store)
    assert status == get_status(build_store(*rng.sample(list(latest.values()), len(latest))))
    assert Counter(status.open_alerts) == Counter(
        record.alert.severity for record in latest.values() if record.state == "firing"
    )


@pytest.mark.parametrize("seed", range(10))
def test_status_commands_equal_active_commands(seed):
    rng, store = random.Random(seed), build_store()
    expiry_times = [None, to_datetime(T0 - 1), to_datetime(T0), to_datetime(T0 + 1)]
    halts = [
        build_command(str(index), root_id=str(index)).model_copy(update={"expires_at": rng.choice(expiry_times)})
        for index in range(20)
    ]
    for record in rng.choices(halts + [halt.build_resume(T0, "why") for halt in halts[:8]], k=60):
        apply_record(store, record)
    store.apply_control_record("19", None)
    status, active_commands = get_status(store), store.commands.list_active(T0)
    assert {entry.command.id for entry in status.commands} == {active.id for active in active_commands}
    assert status.command_count == len(active_commands)


@pytest.mark.parametrize("seed", range(10))
def test_command_pages_without_a_filter_equal_those_of_a_filter_that_matches_all(seed):
    rng = random.Random(seed)
    scopes = [{}, {"team": "shop"}, *({"root_id": str(index)} for index in range(30))]
    commands = [build_command(str(index), at=T0 - rng.randrange(20), **rng.choice(scopes)) for index in range(40)]
    resumes = [command.build_resume(T0, "why") for command in commands[:8]]
    pauses = [resume.model_copy(update={"expires_at": to_datetime(T0 + 60)}) for resume in resumes[:4]]
    running = HaltedTasks(partition=0, task_ids=[str(index) for index in rng.sample(range(30), 8)], count=8)
    queries = StatusQueries(build_store(*commands, *pauses, *resumes[4:], running), CONFIG, T0)
    pages = [queries.list_commands(limit=5)]
    while pages[-1].next:
        pages.append(queries.list_commands(after=pages[-1].next, limit=5))
    expected = queries.list_commands("command=halt")
    assert [entry for page in pages for entry in page.commands] == expected.commands
    assert {page.count for page in pages} == {expected.count} == {36}


def test_status_with_many_alerts_and_halts_keeps_other_alert_names_and_fleet_command():
    loop_alerts = [build_firing_status(task_id=str(index), task_type=f"type-{index % 30}") for index in range(600)]
    halts = [build_command(f"task-{index}", root_id=str(index)) for index in range(600)]
    old_alerts = (
        build_firing_status("stall", T0 - 9999),
        build_firing_status("false_success", T0 - 9999, severity="critical"),
    )
    status = get_status(build_store(*old_alerts, build_command("wide", "drain", T0 - 9999), *loop_alerts, *halts))
    counts_by_name = [
        (summary.name, summary.count, summary.group_count, len(summary.groups)) for summary in status.alerts
    ]
    assert counts_by_name == [("false_success", 1, 1, 1), ("loop", 600, 30, 5), ("stall", 1, 1, 1)]
    assert (status.commands[0].command.id, len(status.commands), status.command_count) == ("wide", 20, 601)


def test_list_alerts_filters_and_paginates():
    queries = StatusQueries(
        build_store(*(build_firing_status(at=T0 + index, task_id=str(index)) for index in range(250))), CONFIG, T0
    )
    pages = [queries.list_alerts(skip=skip).alerts for skip in (0, 100, 200)]
    assert [int(item.labels["task_id"]) for page in pages for item in page] == list(range(249, -1, -1))
    assert queries.list_alerts('alertname=loop, task_id=~"1."').count == 10
    assert queries.list_alerts(state="closed").count == 0


def test_budget_alert_detail_has_only_matching_budget_and_command():
    exceeded = build_firing_status("budget_exceeded", task_type="", budget="team", team="a")
    store = build_store(
        exceeded,
        build_budget_status("a"),
        build_budget_status("b"),
        build_command("team-a", team="a"),
        build_command("team-b", team="b"),
    )
    detail = StatusQueries(store, CONFIG, T0).get_alert(exceeded.key)
    assert [entry.command.id for entry in detail.commands] == ["team-a"]
    assert [budget.scope for budget in detail.budgets] == [detail.scope] == [{"team": "a"}]
    assert detail.silence_labels == {"alertname": "budget_exceeded", "budget": "team", "team": "a"}


def test_store_skips_invalid_records():
    store = build_store(build_firing_status())
    for key in "alert/x", "budget/x", "baseline/x":
        store.apply_status_record(key, b'{"alert": 1')
    store.apply_control_record("x", b'{"alert": 1')
    assert get_status(store).open_alerts["warning"] == 1


def test_problems_report_stale_progress_and_failing_receivers():
    store = build_store(build_progress(0, T0), build_progress(1, T0 + 60))
    assert get_status(store).problems == []
    assert "No worker is serving 1 partition" in get_status(store, T0 + 60).problems[0]
    assert "No worker has reported for 5m" in get_status(store, T0 + 360).problems[0]
    times = {"last_accepted_at": None, "failing_since": to_datetime(T0)}
    counts = {"owed": 1, "accepted": 0, "refused": 0}
    apply_record(
        store, ReceiverHealth(receiver="chat", kind="slack", state="retrying", error="HTTP 500", **times | counts)
    )
    assert get_status(store).problems == ["Messages are not reaching chat (slack): HTTP 500"]


def test_spend_rate_is_zero_after_rate_window():
    store = build_store(build_budget_status())
    assert formatting.format_spend_rate(get_status(store).budgets[0], T0) == "$20.00 an hour · reaches the limit in 2h"
    (idle_budget,) = get_status(store, T0 + 3600).budgets
    assert (idle_budget.rate_usd_per_hour, formatting.format_spend_rate(idle_budget, T0 + 3600)) == (
        0,
        "nothing spent for 1h",
    )


def test_budget_chart_scales_time_and_spend():
    chart = build_budget_chart(build_budget_status(spent=25), T0 + 600)
    assert (chart.points, chart.limit_y) == ("0.0,100.0 50.0,53.7 100.0,53.7", 7.4)


def test_terminal_output_strips_control_characters_and_ignores_markup():
    text = "[red]x[/red]\x1b[2J\x9b1m\r\n"
    evidence = {"steps": [{"number": 1, "action": text, "result": text}], "tasks": [text], text: text}
    record = build_firing_status(text, summary=text, evidence=evidence, task_type=text)
    queries = StatusQueries(
        build_store(record, build_command(text, task_type=text), build_budget_status(text)), CONFIG, T0
    )
    lines = [
        *render_overview(queries.get_status()),
        *render_alert_detail(queries.get_alert(record.key), T0),
        *render_alert_list(queries.list_alerts(), T0),
    ]
    output = "".join(line.plain for line in lines)
    assert "[red]x[/red]" in output
    assert not {"\x1b", "\x9b", "\r"} & set(output)


def test_store_baselines_reference_reflects_later_records():
    store = build_store()
    baselines, baseline = store.baselines, Baseline(task_type="price", median_steps=4, samples=20)
    apply_record(store, baseline)
    assert baselines == {"price": baseline}
    store.apply_status_record(get_record_key(baseline), None)
    assert baselines == {}
