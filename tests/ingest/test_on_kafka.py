"""Span ingestion through a worker and a Collector's topic, and reading event history from Kafka."""

import gzip
import json
import random
import socket
import time

import httpx
import pytest
from confluent_kafka import Producer

from haltwire.common.kafka import build_client_options
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka import admin, history
from tests.support.events import T0, make_end, make_step
from tests.support.programs import run_haltwire, wait_until
from tests.support.sdk_records import CLAUDE_LOGS
from tests.support.spans import (
    TRACE_ID,
    convert_export_to_protobuf,
    encode_json_export,
    encode_protobuf_export,
    make_agent_span,
    make_log,
    make_nested_run,
    make_scoped_export,
    make_tool_span,
)


def test_spans_from_http_and_collector_topic_count_once_and_raise_alerts(kafka):
    topic, now, other_trace_id = f"{kafka.settings.group}-otlp_spans", time.time() - 10, "7" * 32
    loop_spans = [
        make_tool_span(f"t{n}", "run", n, n + 1, '{"q": 1}', "nothing", trace=other_trace_id, origin=now)
        for n in range(9)
    ]
    loop_spans.append(
        make_agent_span("run", None, 0, 9, trace=other_trace_id, origin=now, failure="TimeoutError: too slow")
    )
    collector = Producer(build_client_options(kafka.settings))
    for body in (b"\xff", encode_protobuf_export(loop_spans[:2]), encode_json_export(loop_spans[2:])):
        collector.produce(topic, body)
    log = make_log("api_error", 0, {"session.id": "session", "error": "429"}, origin=now)
    collector.produce(f"{topic}-logs", convert_export_to_protobuf(make_scoped_export(CLAUDE_LOGS, [log])))
    assert collector.flush(60) == 0
    collector.close()
    worker = kafka.start_worker(
        {
            "otlp": {"topic": topic, "logs_topic": f"{topic}-logs", "grace": "1s"},
            "prices": {"house": {"input": 1, "output": 10}},
            "budgets": [{"name": "task", "per": "task", "warn_usd": "0.00579", "limit_usd": "0.0058"}],
        }
    )
    spans = make_nested_run(origin=now) * 2
    random.Random(1).shuffle(spans)
    with httpx.Client(base_url=worker.url, trust_env=False, timeout=60) as http:
        for n in range(1, 5):
            export = make_scoped_export(
                CLAUDE_LOGS, [make_log("api_error", n, {"session.id": "session", "error": "429"}, origin=now)]
            )
            http.post("/v1/logs", json=export).raise_for_status()
        for span in spans:
            http.post(
                "/v1/traces", content=encode_json_export([span]), headers={"Content-Type": "application/json"}
            ).raise_for_status()

    def read_firing_alerts():
        return {(alert["name"], alert["labels"]["task_id"]) for alert in kafka.read_records("alerts", status="firing")}

    expected = {("cost_spike", TRACE_ID), ("loop", other_trace_id), ("timeout", other_trace_id), ("loop", "session")}
    wait_until(lambda: read_firing_alerts() >= expected)
    assert read_firing_alerts() == expected
    assert kafka.read_records("alerts", name="cost_spike")[0]["evidence"]["spent_usd"] == 0.0058
    assert [dead_letter["source"].partition(":")[0] for dead_letter in kafka.read_records("dead_letters")] == [topic]

    exported = run_haltwire("export", "-c", worker.config_path, "--task", TRACE_ID).stdout
    summary = json.loads(run_haltwire("replay", "--json", "-", input=exported).stdout.splitlines()[-1])
    assert (summary["input_tokens"], summary["output_tokens"]) == (4500, 130)


def test_read_history_merges_and_filters_by_event_time(kafka, monkeypatch):
    monkeypatch.setattr(history, "_MAX_BUFFERED_RECORDS", 5)
    monkeypatch.setattr(history, "_BATCH_RECORDS", 5)
    events = [(make_end if at % 10 == 9 else make_step)(f"t{at // 10}", at) for at in range(100)]
    kafka.produce_events([*events, b"junk", {"task_id": "sub", "root_id": "t3", "action": "untimed"}])
    config = Config(kafka=kafka.settings)

    def read_time_offsets(**filters):
        return [event.time.timestamp() - T0 for event in history.read_history(config, **filters)]

    assert read_time_offsets(until=T0 + 1000) == list(range(100))
    assert read_time_offsets(since=T0 + 15, until=T0 + 42) == list(range(15, 43))
    assert read_time_offsets(since=time.time() + 3600) == []
    *tree, untimed = read_time_offsets(task="t3")
    assert (tree, untimed > 1000) == (list(range(30, 40)), True)


def test_export_masks_secrets_and_replaces_file_only_on_success(kafka, tmp_path):
    kafka.produce_events([make_step(args={"password": "hunter2"}), make_end(at=1), b"junk"])
    path = tmp_path / "events.jsonl.gz"
    process = run_haltwire("export", "-c", kafka.write_config_file(), "-o", path)
    assert (process.returncode, process.stderr) == (0, "Exported 2 events, leaving out 1 dead letter.\n")
    exported_bytes = path.read_bytes()
    assert [json.loads(line).get("args") for line in gzip.decompress(exported_bytes).splitlines()] == [
        {"password": "***"},
        None,
    ]

    other_config = kafka.write_config_file(
        {"kafka": {"brokers": kafka.settings.brokers, "topics": {"steps": "x", "tasks": "y"}}}
    )
    process = run_haltwire("export", "-c", other_config, "-o", path)
    assert (process.returncode, "shows no topic x or y" in process.stderr, path.read_bytes()) == (
        1,
        True,
        exported_bytes,
    )
    assert not list(tmp_path.glob(".*partial"))


def test_read_history_reports_unresponsive_broker(monkeypatch):
    monkeypatch.setattr(admin, "CONNECT_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        brokers = f"127.0.0.1:{silent_server.getsockname()[1]}"
        with pytest.raises(BrokerError, match=f"cannot reach Kafka at {brokers}"):
            list(history.read_history(Config(kafka=Kafka(brokers=brokers))))
