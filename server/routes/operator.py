"""The requests of the JSON API, and its stream. The console's dialogs use it, and so does `--url`."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from aiohttp import web
from pydantic_core import from_json

from haltwire.operations.executor import RequestExecutor
from haltwire.schemas.api.requests import REQUEST_TYPES, OperatorRequest
from haltwire.schemas.errors import BrokerError, HaltwireError
from haltwire.server.auth import PRINCIPAL
from haltwire.server.keys import SHUTDOWN_EVENT, WORKER
from haltwire.server.routes.queries import preview_matches
from haltwire.server.routes.responses import (
    STREAM_HEADERS,
    build_error_response,
    build_json_response,
    convert_errors,
)
from haltwire.streams.kafka.tail import open_tail

MAX_BODY_BYTES = 64 * 1024
MAX_TAILS = 16
_KEEP_ALIVE_S = 10
_TAIL_SEMAPHORE = web.AppKey("tail_semaphore", asyncio.Semaphore)


def add_routes(app: web.Application) -> None:
    app.router.add_get("/api/tail", convert_errors(_stream_tail))
    for request_type in REQUEST_TYPES:
        app.router.add_post(f"/api/{request_type.action}", convert_errors(partial(_submit_request, request_type)))
    app[_TAIL_SEMAPHORE] = asyncio.Semaphore(MAX_TAILS)


async def _submit_request(request_type: type[OperatorRequest], request: web.Request) -> web.Response:
    # CSRF protection: a cross-origin request with this content type requires a CORS preflight.
    if request.content_type != "application/json":
        return build_error_response(415, "Content-Type must be application/json")
    try:
        fields = from_json(await request.clone(client_max_size=MAX_BODY_BYTES).read())
    except web.HTTPRequestEntityTooLarge:
        return build_error_response(413, f"the body exceeds the limit of {MAX_BODY_BYTES // 1024} KiB")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise HaltwireError("the body must be a JSON object")
    worker, principal = request.app[WORKER], request[PRINCIPAL]
    author = principal.name if principal.is_verified else fields.get("author") or principal.name or "operator"
    executor = RequestExecutor(
        worker.config,
        worker.status_store,
        partial(preview_matches, request),
        is_author_verified=principal.is_verified,
        is_caller_waiting=lambda: request.transport is not None and not request.transport.is_closing(),
    )
    return build_json_response(await executor.execute_request(request_type.parse_fields(fields | {"author": author})))


async def _stream_tail(request: web.Request) -> web.StreamResponse:
    """Stream JSON Lines. A blank line after `_KEEP_ALIVE_S` of idleness lets both ends detect a disconnect."""
    app = request.app
    if app[_TAIL_SEMAPHORE].locked():
        return build_error_response(429, f"this worker has reached its limit of {MAX_TAILS} concurrent tails")
    response = web.StreamResponse(headers=STREAM_HEADERS)
    async with app[_TAIL_SEMAPHORE], open_tail(app[WORKER].config.kafka) as tail:
        with suppress(ConnectionError, BrokerError):
            await response.prepare(request)
            last_write_time = time.monotonic()
            while request.transport and not app[SHUTDOWN_EVENT].is_set():
                lines = [record.model_dump_json(exclude_none=True) for record in await tail.poll_records()]
                if lines or time.monotonic() > last_write_time + _KEEP_ALIVE_S:
                    await response.write("\n".join(lines).encode() + b"\n")
                    last_write_time = time.monotonic()
    return response
