"""The metrics of one worker with a mixed workload, read from /metrics and through Prometheus."""

import json
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from haltwire.drills.fake_receivers import Slack
from tests.support.kafka import create_test_cluster
from tests.support.programs import find_free_port, require_program, wait_until

ROOT = Path(__file__).parents[2]
TEAM_COUNT = 40


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with create_test_cluster(tmp_path_factory.mktemp("metrics")) as kafka, Slack() as slack:
        config = {
            # Avoid a day boundary during the test.
            "timezone": "Etc/GMT+12" if datetime.now(UTC).hour == 23 else "UTC",
            "budgets": [
                {"name": "task", "per": "task", "limit_usd": 4},
                {"name": "fleet", "per": "day", "limit_usd": 500},
                {"name": "team", "per": "month", "by": "team", "limit_usd": 2},
                {"name": "watched", "per": "day", "warn_usd": 900},
            ],
            "receivers": [{"name": "chat", "slack": {"url": slack.url}}],
        }
        worker = kafka.start_worker(config)
        initial_samples = read_samples(worker)
        costs = [5, 3] + [1] * (TEAM_COUNT - 2)
        names = [f'chosen "by"\nagent {number}' for number in range(TEAM_COUNT)]
        kafka.produce_events(
            {
                "task_id": name,
                "task_type": name,
                "agent": name,
                "labels": {"team": name},
                "action": name,
                "cost_usd": usd,
            }
            for name, usd in zip(names, costs, strict=True)
        )
        kafka.produce_events([b"not an event", {"task_id": "done", "outcome": "timeout"}])
        httpx.post(f"{worker.url}/v1/events", content=b"nor this", trust_env=False, timeout=30)
        yield kafka, worker, initial_samples


def scrape_metrics(worker):
    return httpx.get(f"{worker.url}/metrics", trust_env=False, timeout=30).text


def read_samples(worker):
    families = text_string_to_metric_families(scrape_metrics(worker))
    return {(s.name.removeprefix("haltwire_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_metrics_have_expected_values_and_no_agent_defined_series(fleet):
    _, worker, initial_samples = fleet
    expected = {
        ("ready",): 1,
        ("events_total",): TEAM_COUNT + 1,
        ("dead_letters_total",): 2,
        ("tasks_total", "timeout"): 1,
        ("alerts_total", "budget_exceeded", "warning"): 1,
        ("alerts_total", "budget_exceeded", "critical"): 2,
        ("spent_today_usd",): 46,
        ("budget_spent_usd", "fleet", "day"): 46,
        ("budget_limit_usd", "fleet", "day"): 500,
        ("budget_spent_usd", "watched", "day"): 46,
        ("budget_spent_usd", "team", "month"): 5,
        ("budget_limit_usd", "team", "month"): 2,
        ("budget_exceeded_scopes", "team", "month"): 2,
        ("standing_commands", "halt", "task"): 1,
        ("standing_commands", "drain", "labels"): 2,
        ("standing_commands", "halt", "fleet"): 0,
        ("unserved_partitions", "task"): 0,
        ("unserved_partitions", "fleet"): 0,
        ("unserved_partitions", "delivery"): 0,
        ("receiver_up", "slack", "chat"): 1,
    }
    with suppress(AssertionError):
        wait_until(lambda: expected.items() <= read_samples(worker).items())
    final_samples = read_samples(worker)
    assert {key: final_samples.get(key) for key in expected} == expected
    assert ("budget_limit_usd", "watched", "day") not in final_samples
    assert "chosen" not in scrape_metrics(worker)
    assert {
        key for key in final_samples if key[0].endswith("_total") and key[0] != "http_records_total"
    } <= initial_samples.keys()


def test_promtool_accepts_metrics(fleet):
    result = subprocess.run(
        [require_program("promtool"), "check", "metrics"], input=scrape_metrics(fleet[1]).encode(), capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_docs_and_dashboard_have_every_metric_and_rules_use_only_exported_metrics(fleet):
    def find_metric_names(text):
        return set(re.findall(r"\b(?:haltwire|process)_\w+", text))

    wait_until(lambda: "haltwire_receiver_up{" in scrape_metrics(fleet[1]))
    exported_names = find_metric_names("\n".join(re.findall("^# TYPE .*", scrape_metrics(fleet[1]), re.MULTILINE)))
    assert find_metric_names((ROOT / "monitoring/rules.yml").read_text()) <= exported_names
    assert find_metric_names((ROOT / "docs/operating.md").read_text()) == {
        name for name in exported_names if name.startswith("haltwire")
    }
    dashboard = (ROOT / "monitoring/grafana/dashboard.json").read_text()
    assert not [name for name in exported_names if name.startswith("haltwire") and name not in dashboard]


def test_every_dashboard_query_returns_data_from_prometheus(fleet, tmp_path):
    kafka, worker, _ = fleet
    config = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "250ms"
    config["rule_files"] = [str(ROOT / "monitoring" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [worker.url.removeprefix("http://")]}]
    config["scrape_configs"][0]["authorization"]["credentials_file"] = "token"
    (tmp_path / "token").write_text("m-token")
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    panels = json.loads((ROOT / "monitoring/grafana/dashboard.json").read_text())["panels"]
    variables = {"$job": "haltwire", "$namespace": ".*", "$__rate_interval": "5m"}
    queries = [re.sub(r"\$\w+", lambda v: variables[v[0]], target["expr"]) for p in panels for target in p["targets"]]
    address = f"127.0.0.1:{find_free_port()}"

    def has_data(query):
        with suppress(httpx.TransportError):
            response = client.get("/api/v1/query", params={"query": query})
            assert response.status_code in (200, 503), response.text
            return response.is_success and any(s["value"][1] != "NaN" for s in response.json()["data"]["result"])

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        subprocess.Popen([require_program("prometheus"), *options], cwd=tmp_path) as prometheus,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as client,
    ):
        try:
            wait_until(lambda: has_data("haltwire_ready == 1"), description="the first scrape")
            kafka.produce_events([{"task_id": "later", "outcome": "timeout"}])
            for query in queries:
                wait_until(lambda query=query: has_data(query), description=query)
        finally:
            prometheus.kill()
    assert len(queries) >= len(panels) > 10
