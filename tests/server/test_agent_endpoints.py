"""The agents' endpoints, on a broker."""

import gzip
import json
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from haltwire.ingest import json_records
from haltwire.schemas.config import Config
from haltwire.schemas.records import Command, to_datetime
from haltwire.streams.kafka import ingest_producer
from tests.support.events import make_end, make_step
from tests.support.spans import (
    TRACE_ID,
    encode_json_export,
    encode_protobuf_export,
    make_nested_run,
    make_span,
    make_tool_span,
)

PROTOBUF_HEADERS = {"Content-Type": "application/x-protobuf"}
JSON_HEADERS = {"Content-Type": "application/json"}
GZIP_HEADERS = {"Content-Encoding": "gzip"}


def encode_json_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def test_events_in_each_body_format_are_published_before_response(start_server, kafka):
    http, events = start_server(), [make_step("sub", root_id="root"), make_end("root")]
    requests = [
        (encode_json_lines(events), {}),
        (json.dumps(events), JSON_HEADERS),
        (gzip.compress(encode_json_lines(events[:1])) + gzip.compress(encode_json_lines(events[1:])), GZIP_HEADERS),
    ]
    for body, headers in requests:
        assert http.post("/v1/events", content=body, headers=headers).json() == {"accepted": 2, "rejected": []}
    assert http.post("/v1/events", content=json.dumps(events[0], indent=2)).json()["accepted"] == 1
    assert [key for key, _ in kafka.read_raw(kafka.topics.steps)] == [b"root"] * 4
    assert (len(kafka.read_records("steps", **events[0])), kafka.read_records("tasks")) == (4, [events[1]] * 3)
    assert 'haltwire_http_records_total{path="/v1/events",result="accepted"} 7' in http.get("/metrics").text


def test_invalid_events_are_reported_and_dead_lettered_with_secrets_masked(start_server, kafka):
    http, secret = start_server(), {"password": "hunter2"}
    response = http.post("/v1/events", json=["junk", make_step(args=secret), make_step(args=secret, cost_usd=-1)])
    assert (response.status_code, response.json()["accepted"]) == (200, 1)
    assert [(rejection["index"], rejection["reason"][:8]) for rejection in response.json()["rejected"]] == [
        (0, "not a JS"),
        (2, "cost_usd"),
    ]
    assert http.post("/v1/events", content=b"{").status_code == 400
    http.post(
        "/v1/traces",
        content=encode_json_export([make_tool_span("t", "run", 0, 1, json.dumps(secret))]),
        headers=JSON_HEADERS,
    )
    for attributes in ({"haltwire.label.api_key": "hunter2"}, {"gen_ai.agent.name": "https://me:hunter2@host"}):
        http.post(
            "/v1/traces", content=encode_json_export([make_span("s", attributes=attributes)]), headers=JSON_HEADERS
        )
    records = kafka.read_records("steps") + kafka.read_records("dead_letters")
    assert len(records) == 7
    assert "hunter2" not in json.dumps(records)


def test_reloaded_mask_applies_to_small_and_large_requests(start_server, kafka):
    http, span = start_server(), make_span("s", attributes={"gen_ai.agent.name": "ACME-17"})
    for patterns in ([], [r"ACME-\d+"]):
        http.worker.config = Config.model_validate({"kafka": kafka.section, "mask": patterns})
        for padding in (b"", b" " * 100_000):
            http.post("/v1/traces", content=encode_json_export([span]) + padding, headers=JSON_HEADERS)
    assert [record["agent"] for record in kafka.read_records("steps")] == ["ACME-17", "ACME-17", "***", "***"]


def test_spans_in_each_encoding_are_keyed_by_trace_id(start_server, kafka):
    http, spans = start_server(), make_nested_run()
    for body, headers, expected in [
        (encode_protobuf_export(spans), PROTOBUF_HEADERS, b""),
        (gzip.compress(encode_protobuf_export(spans)), PROTOBUF_HEADERS | GZIP_HEADERS, b""),
        (zlib.compress(encode_json_export(spans)), JSON_HEADERS | {"Content-Encoding": "deflate"}, b"{}"),
        (b"", PROTOBUF_HEADERS, b""),
    ]:
        response = http.post("/v1/traces", content=body, headers=headers)
        assert (response.status_code, response.content) == (200, expected)
        assert response.headers["Content-Type"].startswith(headers["Content-Type"])
    assert [key for key, _ in kafka.read_raw(kafka.topics.steps)] == [TRACE_ID.encode()] * 3 * len(spans)
    assert http.post("/v1/metrics", content=b"", headers=PROTOBUF_HEADERS).status_code == 200


def test_otlp_errors_use_partial_success_and_rpc_status(start_server):
    http, spans = start_server(), [make_span("good"), make_span("bad", trace="0" * 32)]
    export_response = ExportTraceServiceResponse.FromString(
        http.post("/v1/traces", content=encode_protobuf_export(spans), headers=PROTOBUF_HEADERS).content
    )
    assert export_response.partial_success.rejected_spans == 1
    assert (
        http.post("/v1/traces", content=encode_json_export(spans), headers=JSON_HEADERS).json()["partialSuccess"][
            "rejectedSpans"
        ]
        == "1"
    )
    message = b"not an OTLP export of traces in protobuf"
    response = http.post("/v1/traces", content=b"\xff", headers=PROTOBUF_HEADERS)
    assert (response.status_code, response.content) == (400, bytes([2 << 3 | 2, len(message)]) + message)
    response = http.post("/v1/traces", content=b"{", headers=JSON_HEADERS)
    assert (response.status_code, list(response.json())) == (400, ["message"])
    assert http.post("/v1/traces", content=b"", headers={"Content-Type": "text/plain"}).status_code == 415


def test_oversized_or_malformed_body_is_rejected_and_publishes_nothing(start_server, kafka, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORDS", 10)
    http, oversized_body = (
        start_server({"server": {"max_body_mib": 1}}),
        encode_json_lines([make_step()]) + b" " * 2**20,
    )
    for path in ("/v1/events", "/v1/traces"):
        for body, headers, expected_status in [
            (oversized_body, {}, 413),
            (iter([oversized_body]), {}, 413),
            (gzip.compress(oversized_body), GZIP_HEADERS, 413),
            (gzip.compress(encode_json_lines([make_step()]))[:-3], GZIP_HEADERS, 400),
            (b"plain", GZIP_HEADERS, 400),
            (b"x", {"Content-Encoding": "br"}, 415),
            (
                encode_json_lines([make_step()] * 11)
                if path == "/v1/events"
                else encode_json_export(make_nested_run()),
                {},
                413,
            ),
        ]:
            assert http.post(path, content=body, headers=JSON_HEADERS | headers).status_code == expected_status
    assert kafka.read_records("steps") == []


def test_unresponsive_broker_returns_503_with_retry_after(start_server, monkeypatch):
    monkeypatch.setattr(ingest_producer, "DELIVERY_TIMEOUT_S", 1)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_broker, ThreadPoolExecutor() as pool:
        http = start_server({"kafka": {"brokers": f"127.0.0.1:{unresponsive_broker.getsockname()[1]}"}})
        futures = [
            pool.submit(http.post, "/v1/events", json=make_step()),
            pool.submit(
                http.post, "/v1/traces", content=encode_protobuf_export(make_nested_run()), headers=PROTOBUF_HEADERS
            ),
        ]
        assert [(future.result().status_code, future.result().headers["Retry-After"]) for future in futures] == [
            (503, "1")
        ] * 2


def test_commands_long_poll_returns_on_change_or_expiry(start_server):
    http = start_server()
    store = http.worker.status_store
    first = http.get("/v1/commands?wait=30")
    conditional_headers = {"If-None-Match": first.headers["ETag"]}
    assert first.json() == {"commands": []}
    store.version += 1
    assert http.get("/v1/commands?wait=0.1", headers=conditional_headers).status_code == 304
    assert http.get("/v1/commands?wait=nan").status_code == 400

    halt = Command(command="halt", id="h", scope={}, time=to_datetime(0), reason="why")
    with ThreadPoolExecutor() as pool:
        long_poll = pool.submit(http.get, "/v1/commands?wait=30", headers=conditional_headers)
        store.add_command(halt)
        assert [Command.model_validate(fields) for fields in long_poll.result().json()["commands"]] == [halt]

    store.add_command(halt.build_resume(1, ""))
    assert http.get("/v1/commands", headers=conditional_headers).status_code == 304

    store.add_command(halt.model_copy(update={"id": "expiring", "expires_at": to_datetime(time.time() + 0.3)}))
    response = http.get("/v1/commands")
    if response.json()["commands"]:
        response = http.get("/v1/commands?wait=30", headers={"If-None-Match": response.headers["ETag"]})
    assert response.json() == {"commands": []}
