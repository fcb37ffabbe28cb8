"""The read-only part of the JSON API. The console's pages call the same functions."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from aiohttp import web

from haltwire.operations.previews import build_preview
from haltwire.operations.spend_csv import write_csv
from haltwire.operations.spend_queries import query_spend
from haltwire.schemas.api.history import History
from haltwire.schemas.api.requests import MatchPreview, PreviewQuery
from haltwire.schemas.api.responses import (
    AlertDetail,
    AlertList,
    BudgetList,
    CommandList,
    FleetStatus,
    SilenceList,
    TaskDetail,
)
from haltwire.schemas.api.spend import SpendQuery, SpendReport
from haltwire.schemas.api.tasks import TASK_PAGE_SIZE, TaskList
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Record
from haltwire.schemas.time_options import parse_range_time
from haltwire.server.keys import WORKER
from haltwire.server.routes.peers import create_task_queries
from haltwire.server.routes.responses import NO_STORE_HEADERS, build_json_response, convert_errors
from haltwire.status.listing import PAGE_SIZE
from haltwire.status.queries import StatusQueries
from haltwire.streams.kafka.action_history import read_action_history

_MAX_TOPIC_QUERIES = 2
_INPUT_SCAN_TIMEOUT_S = 30
_TOPIC_QUERY_SEMAPHORE = web.AppKey("topic_query_semaphore", asyncio.Semaphore)

type _Query = Callable[[web.Request], Awaitable[Record]]


def add_routes(app: web.Application) -> None:
    queries: dict[str, _Query] = {
        "status": get_status,
        "alerts": list_alerts,
        "alerts/{fingerprint}": get_alert,
        "budgets": list_budgets,
        "commands": list_commands,
        "history": list_history,
        "preview": _get_preview,
        "silences": list_silences,
        "spend": get_spend,
        "task": get_task,
        "tasks": list_tasks,
        "tasks/{id:.+}": get_task,
    }
    for path, query in queries.items():
        app.router.add_get(f"/api/{path}", convert_errors(partial(_respond_with_json, query)))
    app.router.add_get("/api/spend.csv", convert_errors(_get_spend_csv))
    app[_TOPIC_QUERY_SEMAPHORE] = asyncio.Semaphore(_MAX_TOPIC_QUERIES)


def create_status_queries(request: web.Request) -> StatusQueries:
    worker = request.app[WORKER]
    return StatusQueries(worker.status_store, worker.config, time.time())


async def get_status(request: web.Request) -> FleetStatus:
    return create_status_queries(request).get_status()


async def list_alerts(request: web.Request) -> AlertList:
    get = request.query.get
    skip, limit = _parse_integer(request, "skip", 0), _parse_integer(request, "limit", PAGE_SIZE)
    queries = create_status_queries(request)
    return queries.list_alerts(get("match", ""), get("state", "open"), skip, limit, get("after", ""))


async def get_alert(request: web.Request) -> AlertDetail:
    return await create_task_queries(request).get_alert(request.match_info["fingerprint"])


async def list_budgets(request: web.Request) -> BudgetList:
    limit = _parse_integer(request, "limit", PAGE_SIZE)
    return create_status_queries(request).list_budgets(request.query.get("match", ""), limit)


async def list_commands(request: web.Request) -> CommandList:
    get, limit = request.query.get, _parse_integer(request, "limit", PAGE_SIZE)
    return create_status_queries(request).list_commands(get("match", ""), get("after", ""), limit)


async def list_silences(request: web.Request) -> SilenceList:
    return create_status_queries(request).list_silences()


async def list_tasks(request: web.Request) -> TaskList:
    get, limit = request.query.get, _parse_integer(request, "limit", TASK_PAGE_SIZE)
    return await create_task_queries(request).list_tasks(get("match", ""), get("sort", "cost"), limit)


async def get_task(request: web.Request) -> TaskDetail:
    """A query parameter can hold any id. In a path, clients and proxies alter one such as `a/../b`."""
    if not (task_id := request.match_info.get("id") or request.query.get("id")):
        raise HaltwireError("id is required")
    return await create_task_queries(request).get_task(task_id)


async def list_history(request: web.Request) -> History:
    config, get = request.app[WORKER].config, request.query.get
    since = parse_range_time("since", text, config.zone, time.time()) if (text := get("since")) else 0
    limit = _parse_integer(request, "limit", PAGE_SIZE)
    query = partial(read_action_history, config.kafka, get("match", ""), since, get("after", ""), limit)
    return await _run_topic_query(request, query)


async def get_spend(request: web.Request, defaults: Mapping[str, object] = {}) -> SpendReport:
    lists = {name: list(filter(str.strip, request.query.getall(name, ()))) for name in ("by", "match")}
    fields = {name: value for name, value in {**request.query, **lists}.items() if value}
    query, config = SpendQuery.parse_fields({**defaults, **fields}), request.app[WORKER].config
    return await _run_topic_query(request, lambda: query_spend(config, query, time.time(), _INPUT_SCAN_TIMEOUT_S))


async def preview_matches(request: web.Request, query: PreviewQuery, ended_since: float | None) -> MatchPreview:
    return await build_preview(query, create_status_queries(request), create_task_queries(request), ended_since)


async def _get_preview(request: web.Request) -> MatchPreview:
    fields = {name: list(filter(str.strip, request.query.getall(name))) for name in request.query}
    return await preview_matches(request, PreviewQuery.parse_fields(fields), None)


async def _get_spend_csv(request: web.Request) -> web.Response:
    report, output = await get_spend(request), io.StringIO()
    await asyncio.to_thread(write_csv, report, output)
    disposition = f'attachment; filename="spend-{report.first_day}-to-{report.last_day}.csv"'
    headers = NO_STORE_HEADERS | {"Content-Disposition": disposition}
    return web.Response(text=output.getvalue(), content_type="text/csv", headers=headers)


async def _respond_with_json(query: _Query, request: web.Request) -> web.Response:
    return build_json_response(await query(request))


async def _run_topic_query[R](request: web.Request, query: Callable[[], R]) -> R:
    """Concurrency is limited: each query runs in a thread, which competes with the stages for the interpreter."""
    async with request.app[_TOPIC_QUERY_SEMAPHORE]:
        return await asyncio.to_thread(query)


def _parse_integer(request: web.Request, name: str, default: int) -> int:
    try:
        return int(request.query.get(name, default))
    except ValueError:
        raise HaltwireError(f"{name} must be an integer") from None
