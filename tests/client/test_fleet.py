"""End to end: agents exceed a budget, the engine drains them, they acknowledge, and an operator resumes them."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from haltwire.client import Client, Halted
from haltwire.schemas.status_records import Acknowledgements, BudgetStatus
from tests.support.examples import EXAMPLES_DIRECTORY, assert_example_is_halted, run_dev_engine
from tests.support.fleets import get_midday_zone
from tests.support.programs import run_haltwire, wait_until

TEST_DIRECTORY = Path(__file__).parent


def start_agents(name, kafka, cleanup):
    command = [sys.executable, TEST_DIRECTORY / "fleet_process.py", name, kafka.settings.model_dump_json()]
    process = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    cleanup.callback(process.kill)
    return process


def read_reports(processes, state):
    reports = [json.loads(process.stdout.readline()) for process in processes for _ in range(5)]
    assert [report["state"] for report in reports] == [state] * 20
    return reports


def test_twenty_agents_over_daily_budget_are_drained_and_resumed(kafka):
    budget = {"name": "fleet", "per": "day", "limit_usd": 20}
    worker, status_store = (
        kafka.start_worker({"timezone": get_midday_zone(), "budgets": [budget]}),
        kafka.open_status_store(),
    )

    def poll_records(record_type):
        status_store.poll_records(0.05)
        return list(status_store.get_all(record_type).values())

    def assert_reported_spend(reports):
        spent_usd = sum(report["cents"] for report in reports) / 100
        wait_until(
            lambda: any(status.spent_usd >= spent_usd for status in poll_records(BudgetStatus)),
            description=f"${spent_usd}",
        )
        (status,) = poll_records(BudgetStatus)
        assert (status.spent_usd, status.overshoot_usd) == (
            spent_usd,
            0 if status.no_limit else round(spent_usd - 20, 2),
        )

    with ExitStack() as cleanup:
        processes = [start_agents(f"host{index}", kafka, cleanup) for index in range(4)]
        agents = {report["agent"] for report in read_reports(processes, "working")}
        for process in processes:
            process.stdin.write(b"go\n")
            process.stdin.flush()

        drained = read_reports(processes, "drained")
        assert_reported_spend(drained)
        (drain,) = kafka.read_records("control")
        assert (drain["command"], drain["scope"]) == ("drain", {})
        assert {report["command"] for report in drained} == {drain["id"]}

        def get_acknowledging_agents():
            return {sender.split()[0] for acks in poll_records(Acknowledgements) for sender in acks.senders}

        wait_until(lambda: get_acknowledging_agents() == agents, description="all 20 acknowledgements")
        # The agents kept retrying throughout, yet every task that started has ended.
        task_count = sum(report["cents"] for report in drained) // 21
        wait_until(lambda: len(kafka.read_records("tasks", type="end", outcome="success")) == task_count)
        assert len(kafka.read_records("tasks", type="start")) == task_count

        resume = run_haltwire("resume", "--no-limit", "--reason", "worth it", "--yes", "--config", worker.config_path)
        assert resume.returncode == 0, resume.stderr
        resumed = read_reports(processes, "resumed")
        assert all(report["delivered"] for report in resumed)
        assert_reported_spend(resumed)
        assert [process.wait(60) for process in processes] == [0] * 4

    assert sorted(command["command"] for command in kafka.read_records("control")) == ["drain", "resume"]
    assert len(kafka.read_records("alerts", name="budget_exceeded", status="firing")) == 1
    assert not kafka.read_records("alerts", name="halt_ignored")


@pytest.fixture(scope="module")
def engine():
    with run_dev_engine("--config", EXAMPLES_DIRECTORY / "haltwire.yaml") as engine:
        yield engine


def test_engine_halts_plain_example(engine):
    assert_example_is_halted(engine, "plain_agent.py")


def test_engine_halts_looping_agent_over_http(engine):
    with Client(engine.url, start_timeout_s=60) as client:
        with pytest.raises(Halted, match="loop"), client.task("price") as task:
            for _ in range(12):
                task.step("find", target="#price", result=f"nothing at {time.strftime('%H:%M:%S')}")
            wait_until(task.check)
        assert (client.flush(60), client.dropped) == (True, 0)
