"""Builds and serves a worker's HTTP application: health, metrics, the agents' endpoints and the console."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from aiohttp import web

from haltwire.common.urls import is_loopback
from haltwire.operations.tokens import check_tokens
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.settings.server import join_address, split_address
from haltwire.server.auth import create_auth_middleware
from haltwire.server.console import pages, sign_in
from haltwire.server.grpc_listener import serve_grpc
from haltwire.server.ingest_service import INGEST_SERVICE, run_ingest_service
from haltwire.server.keys import SHUTDOWN_EVENT, WORKER
from haltwire.server.routes import check, commands, events, export, health, litellm, operator, otlp, peers, queries

if TYPE_CHECKING:
    from haltwire.streams.worker import Worker

log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_S = 5


@asynccontextmanager
async def serve_http(worker: Worker, listen: str | None = None) -> AsyncIterator[str]:
    """Serve until the block exits, and yield the server's URL. `listen` overrides `server.listen`."""
    settings = worker.config.server
    try:
        host, port = split_address(listen or settings.listen)
    except ValueError as error:
        raise HaltwireError(f"--listen: {error}") from None
    check_tokens(settings, host)
    with _bind_socket(host, port, is_explicit=bool(listen) or "listen" in settings.model_fields_set) as listener:
        app = _create_app(worker, is_loopback_listener=is_loopback(host))
        # `body_reader.py` decompresses instead, and says why.
        runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            port = listener.getsockname()[1]
            async with serve_grpc(lambda: worker.config, app[INGEST_SERVICE], host, port):
                yield f"http://{join_address(host, port)}"
        finally:
            await runner.cleanup()


def _create_app(worker: Worker, *, is_loopback_listener: bool) -> web.Application:
    auth_middleware = create_auth_middleware(
        lambda: worker.config, sign_in.get_sign_in_page, is_loopback_listener=is_loopback_listener
    )
    app = web.Application(middlewares=[auth_middleware])
    app[WORKER], app[SHUTDOWN_EVENT] = worker, asyncio.Event()
    app.cleanup_ctx.append(run_ingest_service)
    app.on_response_prepare.append(_add_nosniff_header)
    app.on_shutdown.append(_set_shutdown_event)
    health.add_routes(app)
    events.add_routes(app)
    otlp.add_routes(app)
    commands.add_routes(app)
    check.add_routes(app)
    litellm.add_routes(app)
    operator.add_routes(app)
    export.add_routes(app)
    queries.add_routes(app)
    peers.add_routes(app)
    pages.add_routes(app)
    sign_in.add_routes(app)
    return app


def _bind_socket(host: str, port: int, *, is_explicit: bool) -> socket.socket:
    """If `port` is in use and is only the default, bind an ephemeral port instead."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and not is_explicit:
            log.warning("port %d is in use, so this worker binds an ephemeral port; set one with --listen", port)
            return _bind_socket(host, 0, is_explicit=True)
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise HaltwireError(f"cannot listen on {host}:{port}: {cause}; set another address with --listen") from None


async def _add_nosniff_header(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Content-Type-Options"] = "nosniff"


async def _set_shutdown_event(app: web.Application) -> None:
    app[SHUTDOWN_EVENT].set()
