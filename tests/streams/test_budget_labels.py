"""Spend whose label is missing, arrives late, changes, or was not being stored."""

import pytest

from haltwire.detection.spend import scope_totals
from haltwire.operations.formatting import format_budget_scope
from haltwire.schemas.api.spend import SpendQuery
from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import BudgetStatus
from haltwire.status.spend_report import build_report
from haltwire.streams.stages import fleet_buffer
from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0, make_end, make_step
from tests.support.stages import InMemoryStages

BY_CUSTOMER = {"name": "b", "per": "day", "by": "customer", "limit_usd": 5}
NORTH = {"customer": "north"}


def create_stages(*budgets, **config):
    stages = InMemoryStages({"budgets": budgets, **config}, T0, partition_count=1)
    stages.run_rounds(rounds=3)  # a stage lags until it has read its input once
    return stages


def send_events(stages, *events, seconds=3):
    stages.produce_events(event | {"time": stages.now} for event in events)
    stages.run_rounds(1, rounds=2)
    stages.run_rounds(seconds, rounds=4)


def list_gaps(stages):
    return [alert["summary"] for alert in stages.read_output_records("telemetry_gap")]


def get_statuses(stages):
    statuses = stages.poll_status_topic().get_all(BudgetStatus).values()
    return {format_budget_scope(status): (status.spent_usd, status.rate_usd_per_hour) for status in statuses}


@pytest.mark.parametrize(
    ("cost_usd", "delay_s", "labels", "expected_count"),
    [(1, 200, NORTH, 0), (6, 5, NORTH, 0), (6, 30, NORTH, 1), (1, 600, NORTH, 1), (1, 1, {}, 1)],
)
def test_unlabelled_spend_raises_gap_only_once_its_label_is_not_expected(cost_usd, delay_s, labels, expected_count):
    stages = create_stages(BY_CUSTOMER)
    send_events(stages, make_step("child", root_id="root", cost_usd=cost_usd), seconds=delay_s)
    send_events(stages, make_end("child", root_id="root"), make_end("root", labels=labels), seconds=5)
    assert len(list_gaps(stages)) == expected_count


@pytest.mark.parametrize("fields", [{}, {"by": [], "match": NORTH}])
def test_budget_on_a_new_label_counts_the_tasks_in_memory_and_reports_the_rest(fields):
    stages = create_stages()
    send_events(stages, make_end("evicted", cost_usd=7, labels=NORTH), seconds=8000)
    send_events(stages, make_end("ended", cost_usd=4, labels=NORTH), seconds=1200)
    send_events(stages, make_step("running", cost_usd=2, labels=NORTH))
    stages.reload_config({"budgets": [BY_CUSTOMER | fields]})
    send_events(stages, seconds=40)
    assert [command.scope for command in stages.list_active_commands()] == [NORTH]
    assert get_statuses(stages) == {'customer="north"': (6, 8), "not counted (before customer was stored)": (7, 0)}
    stages.save_checkpoint((TaskStage, 0))
    stages.restart_stage((TaskStage, 0))
    send_events(stages, seconds=40)
    assert [gap.split(";")[0] for gap in list_gaps(stages)] == [
        "Budget b does not count $7.00 of this day's spend, from before customer was stored"
    ]
    day = to_datetime(T0).date()
    report = build_report(stages.read_spend_chunks(), SpendQuery(by=["customer"]), (day, day), "UTC")
    assert report.notes == [f"Spend from before customer was stored counts as unlabelled, on {day}."]


def test_spend_that_moves_to_another_scope_ends_the_breach_that_it_caused():
    stages = create_stages(BY_CUSTOMER)
    send_events(stages, make_step("root", labels=NORTH), make_step("child", root_id="root", cost_usd=6))
    assert [command.scope for command in stages.list_active_commands()] == [NORTH]
    send_events(stages, make_end("child", root_id="root", labels={"customer": "south"}))
    stages.run_rounds(6, rounds=3)
    assert [command.scope for command in stages.list_active_commands()] == [{"customer": "south"}]
    (resolution,) = stages.read_output_records("budget_exceeded", "resolved")
    assert "has spent $0.00 today after a correction, which is within $5.00" in resolution["summary"]


def test_spend_that_moves_in_a_split_message_does_not_end_a_breach_of_the_fleet(monkeypatch):
    monkeypatch.setattr(fleet_buffer, "_MAX_SPEND_KEY_LENGTH", 1)
    stages = create_stages({"name": "b", "per": "day", "limit_usd": 5}, spend={"labels": ["customer"]})
    send_events(stages, make_step(cost_usd=6))
    send_events(stages, make_end(labels=NORTH))
    assert [len(stages.read_output_records(name)) for name in ("drain", "resume")] == [1, 0]


def test_reloads_and_spend_during_the_scan_for_a_new_budget_leave_its_totals_exact(monkeypatch):
    monkeypatch.setattr(scope_totals, "_SCANNED_ROWS_PER_CALL", 1)
    stages = create_stages(spend={"labels": ["customer"]})
    events = [make_step(f"t{n}", cost_usd=1, labels={"customer": f"c{n}"}) for n in range(6)]
    send_events(stages, *events)
    for _ in range(2):
        stages.reload_config({"budgets": [{"name": "b", "per": "hour", "limit_usd": 0.5}]})
        stages.produce_events(events)
        stages.run_rounds(0.2, rounds=2)
    stages.run_rounds(rounds=30)
    assert get_statuses(stages) == {"": (18, 72)}
    assert [" has spent $18.00 " in command["reason"] for command in stages.read_output_records("drain")] == [True]
