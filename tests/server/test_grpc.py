"""OTLP over gRPC, with OpenTelemetry's own exporter and a broker."""

import logging
import socket

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from haltwire.schemas.errors import BrokerError, HaltwireError
from haltwire.server import grpc_listener
from haltwire.streams.kafka.ingest_producer import IngestProducer
from tests.support.sdk_records import MODEL_CALLS
from tests.support.spans import convert_export_to_protobuf, encode_protobuf_export, make_span

TRACES = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
LOGS = "/opentelemetry.proto.collector.logs.v1.LogsService/Export"
METRICS = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"
NO_PROXY = (("grpc.enable_http_proxy", 0),)
BODY = encode_protobuf_export([make_span("run")])


@pytest.fixture
def start_grpc(start_server, caplog):
    """A function that starts a server, and returns its gRPC address."""
    caplog.set_level(logging.INFO, grpc_listener.__name__)

    def start_with_settings(**settings):
        start_server({"server": {"grpc_listen": "127.0.0.1:0", **settings}})
        return next(message for message in reversed(caplog.messages) if "gRPC on" in message).split()[-1]

    return start_with_settings


def call_export(address, body, method=TRACES, **options):
    """Return the response, or the status code of the error."""
    with grpc.insecure_channel(address, NO_PROXY) as channel:
        try:
            return channel.unary_unary(method)(body, timeout=60, **options)
        except grpc.RpcError as error:
            return error.code()


def export_model_span(address, **options):
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = OTLPSpanExporter(address, insecure=True, channel_options=NO_PROXY, timeout=60, **options)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 1000}
    provider.get_tracer("test").start_span("chat", attributes=attributes).end()
    provider.shutdown()


def test_exporter_with_token_and_gzip_is_retried_until_span_is_published(start_grpc, kafka, monkeypatch):
    publish, errors = IngestProducer.publish_records, [BrokerError("Kafka is down")]

    def fail_once(self, records):
        if errors:
            raise errors.pop()
        return publish(self, records)

    monkeypatch.setattr(IngestProducer, "publish_records", fail_once)
    address = start_grpc(agent_token="agent")
    export_model_span(address, headers={"authorization": "Bearer agent"}, compression=grpc.Compression.Gzip)
    assert (errors, [(step["model"], step["input_tokens"]) for step in kafka.read_records("steps")]) == (
        [],
        [("gpt-4o", 1000)],
    )


def test_log_export_is_published(start_grpc, kafka):
    assert call_export(start_grpc(), convert_export_to_protobuf(MODEL_CALLS["Claude Code log"]), LOGS) == b""
    assert [step["input_tokens"] for step in kafka.read_records("steps")] == [1000]


def test_call_without_valid_token_is_unauthenticated(start_grpc):
    address = start_grpc(agent_token="agent", operator_token="operator")
    for metadata in ((), [("authorization", "Bearer wrong")]):
        for method in (TRACES, METRICS):
            assert call_export(address, BODY, method, metadata=metadata) == grpc.StatusCode.UNAUTHENTICATED
    assert call_export(address, b"", METRICS, metadata=[("authorization", "Bearer operator")]) == b""


def test_invalid_or_oversized_request_is_rejected_and_invalid_span_is_partial_success(start_grpc, kafka):
    address = start_grpc(max_body_mib=1)
    assert call_export(address, b"\xff\xff") == grpc.StatusCode.INVALID_ARGUMENT
    oversized_body = encode_protobuf_export([make_span("run", attributes={"text": "x" * 2**20})])
    for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
        assert call_export(address, oversized_body, compression=compression) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert call_export(address, b"") == b""
    body = encode_protobuf_export([make_span("run"), make_span("invalid", trace="0" * 32)])
    assert ExportTraceServiceResponse.FromString(call_export(address, body)).partial_success.rejected_spans == 1
    assert len(kafka.read_records("steps")) == 1


def test_non_loopback_address_without_token_is_refused(start_server):
    with pytest.raises(HaltwireError, match="requires a token"):
        start_server({"server": {"grpc_listen": "0.0.0.0:0"}})


def test_port_in_use_is_error_if_configured_and_warning_if_default(start_server, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other_server:
        port = other_server.getsockname()[1]
        with pytest.raises(HaltwireError, match=r"server\.grpc_listen"):
            start_server({"server": {"grpc_listen": f"127.0.0.1:{port}"}})
        with socket.create_server(("127.0.0.1", 0)) as probe:
            listen = f"127.0.0.1:{probe.getsockname()[1]}"
        monkeypatch.setattr(grpc_listener, "DEFAULT_LISTEN", listen)
        monkeypatch.setattr(grpc_listener, "DEFAULT_GRPC_PORT", port)
        assert start_server(listen=listen).get("/healthz").is_success
    assert f"cannot listen for OTLP over gRPC on 127.0.0.1:{port}" in caplog.text
