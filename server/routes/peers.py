"""The endpoint through which other workers, and the command line, query this worker's tasks.

It requires the worker's query key, a random value that the worker publishes on the status topic. So workers share no
configured secret, and whoever may read the fleet's status from Kafka may read its tasks.
"""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING

import aiohttp
from aiohttp import web
from pydantic import ValidationError

from haltwire.operations.task_queries import PEER_PATH, LocalPeer, TaskQueries, create_peer_session
from haltwire.schemas.api.tasks import PeerRequest, PeerResponse
from haltwire.server.auth import skip_authorization
from haltwire.server.keys import WORKER
from haltwire.status.task_queries import LocalTaskQueries

if TYPE_CHECKING:
    from haltwire.streams.worker import Worker

_PEER_SESSION = web.AppKey("peer_session", aiohttp.ClientSession)


def add_routes(app: web.Application) -> None:
    app.router.add_post(PEER_PATH, _post_query)
    app.cleanup_ctx.append(_run_peer_session)


def create_task_queries(request: web.Request) -> TaskQueries:
    worker = request.app[WORKER]
    local_peer = LocalPeer(list(worker.task_indexes), partial(_execute_query, worker))
    return TaskQueries(worker.status_store, worker.config, request.app[_PEER_SESSION], local_peer)


async def _run_peer_session(app: web.Application) -> AsyncIterator[None]:
    async with create_peer_session() as session:
        app[_PEER_SESSION] = session
        yield


@skip_authorization
async def _post_query(request: web.Request) -> web.Response:
    worker, header = request.app[WORKER], request.headers.get("Authorization", "")
    if not hmac.compare_digest(header.encode(errors="replace"), f"Bearer {worker.query_key}".encode()):
        raise web.HTTPUnauthorized(text="This route requires the worker's query key.")
    try:
        peer_request = PeerRequest.model_validate_json(await request.read())
    except ValidationError:
        raise web.HTTPBadRequest(text="The body is not a task query.") from None
    return web.json_response(text=(await _execute_query(worker, peer_request)).model_dump_json())


async def _execute_query(worker: Worker, request: PeerRequest) -> PeerResponse:
    queries = LocalTaskQueries(
        request.query, worker.status_store.commands, time.time(), drop_content=worker.config.drop_content
    )
    for partition in set(request.partitions):
        if index := worker.task_indexes.get(partition):
            queries.query_partition(partition, index)
            await asyncio.sleep(0)  # a first query scans the partition, so the stages run between two scans
    return queries.build_response()
