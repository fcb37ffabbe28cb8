"""OTLP over gRPC. It needs the `grpc` extra, so only `grpc_listener.py` imports it, lazily."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import grpc
from grpc import StatusCode

from haltwire.common.urls import is_loopback
from haltwire.ingest.json_records import TooManyRecordsError
from haltwire.ingest.otlp.records import Signal
from haltwire.operations.tokens import Role, list_credentials
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError, InvalidEventError
from haltwire.schemas.settings.server import join_address
from haltwire.server.auth import authenticate_header, get_default_role
from haltwire.server.ingest_service import IngestService
from haltwire.server.routes.otlp import build_export_response, encode_export_body

type _Context = grpc.aio.ServicerContext[bytes, bytes]

_SERVICE_PREFIX = "opentelemetry.proto.collector"
_MAX_EXPORTS_IN_FLIGHT = 32
_MAX_BODIES_IN_FLIGHT = 4  # the limit on bytes in flight, as a multiple of the limit on one message
_READ_TIMEOUT_S = 30
_SHUTDOWN_TIMEOUT_S = 5
_MAX_CONNECTION_AGE_MS = 300_000  # an exporter then reconnects, which spreads the load over new workers


@asynccontextmanager
async def run_grpc_server(
    get_config: Callable[[], Config], ingest_service: IngestService, host: str, port: int
) -> AsyncIterator[int]:
    """Serve until the block exits, and yield the bound port. Raises `OSError` if the address cannot be bound."""
    max_bytes = get_config().server.max_body_mib << 20
    service = _ExportService(get_config, ingest_service, max_bytes, is_loopback(host))
    methods: dict[str, Callable[[AsyncIterator[bytes], _Context], Awaitable[bytes]]] = {
        "trace.v1.TraceService": partial(service.export_records, "traces"),
        "logs.v1.LogsService": partial(service.export_records, "logs"),
        "metrics.v1.MetricsService": service.discard_export,
    }
    # A unary call is a stream of one message. A streaming handler can reject the call before the message is read.
    handlers = [
        grpc.method_handlers_generic_handler(
            f"{_SERVICE_PREFIX}.{name}", {"Export": grpc.stream_unary_rpc_method_handler(method)}
        )
        for name, method in methods.items()
    ]
    options = {
        "grpc.max_receive_message_length": max_bytes,  # applies after decompression too
        "grpc.so_reuseport": 0,  # by default, it would silently share the port with a Collector
        "grpc.max_connection_age_ms": _MAX_CONNECTION_AGE_MS,
        "grpc.max_connection_age_grace_ms": 2 * _READ_TIMEOUT_S * 1000,
    }
    server = grpc.aio.server(handlers=handlers, options=list(options.items()))
    try:
        bound_port = server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise OSError(str(error)) from None
    await server.start()
    try:
        yield bound_port
    finally:
        await server.stop(_SHUTDOWN_TIMEOUT_S)


class _ExportService:
    """Exporters retry `UNAVAILABLE` and `DEADLINE_EXCEEDED`, and drop the batch on the other errors here."""

    def __init__(
        self, get_config: Callable[[], Config], ingest_service: IngestService, max_bytes: int, is_loopback_host: bool
    ) -> None:
        self._get_config = get_config
        self._ingest_service = ingest_service
        self._is_loopback_host = is_loopback_host
        self._read_slots = asyncio.Semaphore(_MAX_EXPORTS_IN_FLIGHT)
        self._available_bytes = max_bytes * _MAX_BODIES_IN_FLIGHT

    async def export_records(self, signal: Signal, messages: AsyncIterator[bytes], context: _Context) -> bytes:
        await self._authorize_call(context)
        body = await self._read_message(messages, context)
        if len(body) > self._available_bytes:
            await context.abort(StatusCode.UNAVAILABLE, "too many bytes in flight; retry later")
        self._available_bytes -= len(body)
        try:
            encode_body = partial(encode_export_body, as_json=False, signal=signal)
            _, rejections = await self._ingest_service.ingest_body(body, encode_body, f"grpc:{signal}")
        except InvalidEventError as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error))
        except TooManyRecordsError as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, f"{error}; send smaller batches")
        except BrokerError as error:
            await context.abort(StatusCode.UNAVAILABLE, str(error))
        finally:
            self._available_bytes += len(body)
        return build_export_response(rejections, signal).SerializeToString()

    async def discard_export(self, messages: AsyncIterator[bytes], context: _Context) -> bytes:
        """An SDK with a single endpoint also exports metrics to it, and logs an error if they are rejected."""
        await self._authorize_call(context)
        return b""

    async def _authorize_call(self, context: _Context) -> None:
        credentials = list_credentials(self._get_config().server)
        header = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
        role = authenticate_header(str(header), credentials).role
        if role is Role.ANYONE and self._is_loopback_host:
            role = get_default_role(credentials)
        if not role.includes_role(Role.AGENT):
            await context.abort(StatusCode.UNAUTHENTICATED, "Send the agent token as `authorization: Bearer TOKEN`.")

    async def _read_message(self, messages: AsyncIterator[bytes], context: _Context) -> bytes:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_S), self._read_slots:
                body = await anext(aiter(messages), None)
        except TimeoutError:
            await context.abort(
                StatusCode.DEADLINE_EXCEEDED, f"timed out after {_READ_TIMEOUT_S} s reading the request"
            )
        if body is None:
            await context.abort(StatusCode.INVALID_ARGUMENT, "the request is missing, or exceeds server.max_body_mib")
        return body
