"""Checks, nudges and second runs through a worker process."""

import itertools
import time

import httpx
import pytest

from haltwire.client import Client, Halted
from tests.support.programs import run_haltwire, wait_until

CONFIG = {"budgets": [{"name": "task", "per": "task", "limit_usd": 2}]}


def test_agents_receive_nudge_once_and_retry_under_halted_id(kafka):
    def send_event(**fields):
        event = {"task_id": "job", "id": str(next(event_ids)), "time": time.time(), **fields}
        http.post("/v1/events", json=event).raise_for_status()

    def check_task(task_id="job", **fields):
        return http.post("/v1/check", json={"task_id": task_id, **fields}).raise_for_status().json()

    worker, event_ids = kafka.start_worker(CONFIG), itertools.count()
    with httpx.Client(base_url=worker.url, trust_env=False) as http, Client(worker.url, start_timeout_s=60) as client:
        send_event(type="start", labels={"team": "shop"})
        with client.task("price", id="python", labels={"team": "shop"}) as task:
            result = run_haltwire("nudge", "team=shop", "--message", "Use the API.", "--url", worker.url)
            assert result.returncode == 0, result.stderr
            assert wait_until(task.pop_nudges) == ["Use the API."]
            assert [nudge["message"] for nudge in wait_until(lambda: check_task()["nudges"])] == ["Use the API."]
            assert check_task()["nudges"] == task.pop_nudges() == []
        wait_until(lambda: http.get("/api/status").json()["commands"][0]["acknowledged"] == 2)
        assert check_task("python")["nudges"] == []

        send_event(action="think", cost_usd=3)
        wait_until(lambda: not check_task()["allow"])
        send_event(outcome="halted")
        assert check_task(starting=True)["allow"]
        send_event(type="start")
        assert check_task()["allow"]
        wait_until(lambda: not http.get("/v1/commands").json()["commands"])

        for _ in range(2):
            with pytest.raises(Halted), client.task("price", id="retried") as task:
                task.step("think", cost_usd=1)
                task.step("think", cost_usd=2)
                wait_until(task.check)
        assert len({record["id"] for record in kafka.read_records("control") if record["command"] == "halt"}) == 3
