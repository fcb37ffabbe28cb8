"""`haltwire spend` against a worker that has been killed and replaced."""

import csv
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from haltwire.cli.main import main
from haltwire.config.loader import load_yaml
from haltwire.operations.spend_queries import query_spend
from haltwire.schemas.api.spend import SpendQuery
from haltwire.schemas.config import Config
from haltwire.schemas.settings.budgets import SpendSettings
from tests.support.kafka import create_test_cluster
from tests.support.programs import wait_until

FORMULA = '=HYPERLINK("x");+1'
TODAY = datetime.now(UTC).date()


def build_step(task_id, days_ago, cost_usd, **labels):
    step_time = datetime.combine(TODAY - timedelta(days=days_ago), datetime.min.time(), UTC).isoformat()
    usage = {"model": "gpt-4o", "input_tokens": 100, "cost_usd": cost_usd}
    return {"task_id": task_id, "id": "1", "time": step_time, "action": "call", "labels": labels, **usage}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with create_test_cluster(tmp_path_factory.mktemp("spend")) as kafka:
        settings, config = {"spend": {"labels": ["customer"]}}, Config(kafka=kafka.settings)

        def wait_for_total(total_usd):
            query = SpendQuery(since="399d")
            wait_until(lambda: query_spend(config, query, time.time()).total_usd == total_usd)

        first_worker = kafka.start_worker(settings)
        kafka.produce_events(
            [build_step("a", 1, 4, customer="north", region="eu"), build_step("old", 300, 64, customer="north")]
        )
        wait_for_total(68)
        first_worker.kill()
        kafka.produce_events(
            [build_step("b", 2, 2, customer=FORMULA), build_step("c", 1, 1), build_step("d", 2, 8, customer="north")]
        )
        second_worker = kafka.start_worker(settings)
        wait_for_total(79)
        yield second_worker


@pytest.fixture(params=["--config", "--url"])
def run_spend(request, worker, capsys):
    def run_command(*arguments, exit_code=0):
        target = str(worker.config_path) if request.param == "--config" else worker.url
        assert main(["spend", *arguments, request.param, target]) == exit_code, capsys.readouterr()
        return capsys.readouterr()[exit_code]

    return run_command


def test_csv_has_a_column_for_each_label_and_no_formula(run_spend):
    assert list(csv.reader(run_spend("--by", "customer,model", "--csv").splitlines())) == [
        ["customer", "model", "spent_usd", "tokens"],
        ["north", "gpt-4o", "12.0", "200"],
        ["'=HYPERLINK(\"x\");'+1", "gpt-4o", "2.0", "100"],
        ["", "gpt-4o", "1.0", "100"],
    ]


def test_daily_rows_with_a_limit_add_up_to_the_total(run_spend):
    report = json.loads(run_spend("--by", "customer", "--by", "day", "--limit", "1", "--since", "7d", "--json"))
    rows = [(row["labels"]["customer"], row["spent_usd"], row["remainder"]) for row in report["rows"]]
    assert rows == [("north", 8, False), ("(other)", 2, True), ("north", 4, False), ("(other)", 1, True)]
    assert (report["total_usd"], report["group_count"], report["source"]) == (15, 3, "totals")


def test_until_date_includes_its_day_and_match_filters(run_spend):
    day = (TODAY - timedelta(days=300)).isoformat()
    assert run_spend("customer=north", "--since", day, "--until", day).startswith(f"$64.00 spent on {day} (UTC)")
    assert "(unlabelled)" in run_spend("customer=", "--by", "customer")


def test_label_that_is_not_stored_is_read_from_the_input_topics(run_spend):
    report = json.loads(run_spend("--by", "region", "--json"))
    assert [(row["labels"]["region"], row["spent_usd"]) for row in report["rows"]] == [("", 11), ("eu", 4)]
    assert f"input topics, which have events since {TODAY - timedelta(days=2)} 00:00 UTC" in report["notes"][0]


def test_days_before_a_label_was_stored_are_read_from_the_input_topics(worker):
    config = load_yaml(worker.config_path, Config).model_copy(update={"spend": SpendSettings(labels=["region"])})
    report = query_spend(config, SpendQuery(by=["region"]), time.time())
    assert ([(row.labels["region"], row.spent_usd) for row in report.rows], report.notes) == ([("", 11), ("eu", 4)], [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--since", "last week"], "since"),
        (["--since", "1d", "--until", "5d"], "must not be later"),
        (["--by", "task_id"], "not by task_id"),
        (["--limit", "0"], "limit"),
        (["customer"], "expected name=value"),
    ],
)
def test_invalid_query_error_names_the_cause(run_spend, arguments, message):
    assert message in run_spend(*arguments, exit_code=1)
