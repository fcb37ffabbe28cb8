"""The OTLP/HTTP endpoints."""

from functools import partial
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from haltwire.ingest.encoder import RecordEncoder, create_request_id
from haltwire.ingest.otlp.records import Signal
from haltwire.schemas.errors import InvalidEventError
from haltwire.server.auth import allow_agents
from haltwire.server.body_reader import RETRY_AFTER_HEADERS
from haltwire.server.ingest_service import INGEST_SERVICE, EncodedBody, Rejection

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"


def add_routes(app: web.Application) -> None:
    app.router.add_post("/v1/traces", _post_traces)
    app.router.add_post("/v1/logs", _post_logs)
    app.router.add_post("/v1/metrics", _discard_export)


@allow_agents
async def _post_traces(request: web.Request) -> web.Response:
    return await _ingest_export(request, "traces")


@allow_agents
async def _post_logs(request: web.Request) -> web.Response:
    return await _ingest_export(request, "logs")


async def _ingest_export(request: web.Request, signal: Signal) -> web.Response:
    as_json = _is_json_request(request)
    encode_body = partial(encode_export_body, as_json=as_json, signal=signal)
    try:
        _, rejections = await request.app[INGEST_SERVICE].ingest_request(request, encode_body)
    except InvalidEventError as error:
        return _build_error_response(web.HTTPBadRequest(text=str(error)), as_json)
    except web.HTTPException as error:
        return _build_error_response(error, as_json)
    return _build_response(build_export_response(rejections, signal), as_json)


def build_export_response(rejections: list[Rejection], signal: Signal) -> Message:
    response_type = ExportTraceServiceResponse if signal == "traces" else ExportLogsServiceResponse
    if not rejections:
        return response_type()
    count_field = "rejected_spans" if signal == "traces" else "rejected_log_records"
    partial_success: Any = {count_field: len(rejections), "error_message": rejections[0]["reason"]}
    return response_type(partial_success=partial_success)


def encode_export_body(body: bytes, encoder: RecordEncoder, as_json: bool, signal: Signal = "traces") -> EncodedBody:
    source = create_request_id("otlp")
    records, accepted_count, errors = encoder.encode_export(body, source, as_json=as_json, signal=signal)
    return records, accepted_count, [{"reason": str(error)} for error in errors]


@allow_agents
async def _discard_export(request: web.Request) -> web.Response:
    """An SDK with a single endpoint also exports metrics to it, and logs an error if they are rejected."""
    return web.json_response({}) if _is_json_request(request) else web.Response(content_type=_PROTOBUF)


def _is_json_request(request: web.Request) -> bool:
    """Raises 415 if the content type is neither JSON nor protobuf."""
    if request.content_type not in (_JSON, _PROTOBUF, "application/protobuf"):
        raise web.HTTPUnsupportedMediaType(text=f"Content-Type must be {_PROTOBUF} or {_JSON}")
    return request.content_type == _JSON


def _build_error_response(error: web.HTTPException, as_json: bool) -> web.Response:
    """OTLP requires a `google.rpc.Status` body, in which every field but `message` may be omitted."""
    headers = RETRY_AFTER_HEADERS if "Retry-After" in error.headers else None
    return _build_response(Status(message=error.text), as_json, error.status, headers)


def _build_response(
    message: Message, as_json: bool, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    if as_json:
        return web.json_response(MessageToDict(message), status=status, headers=headers)
    return web.Response(body=message.SerializeToString(), status=status, headers=headers, content_type=_PROTOBUF)
