"""Task queries over the whole fleet: sends each to the workers that own task partitions, and merges their responses."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from pydantic import ValidationError

from haltwire.operations.formatting import format_missing_partitions
from haltwire.schemas.api.requests import NotFoundError
from haltwire.schemas.api.responses import AlertDetail, TaskDetail
from haltwire.schemas.api.tasks import (
    MAX_TASK_LIMIT,
    TASK_PAGE_SIZE,
    TASK_SORTS,
    LabelValues,
    LiveTask,
    MissingPartitions,
    PeerRequest,
    PeerResponse,
    TaskList,
    TaskListQuery,
    TaskLookupQuery,
)
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError, UnavailableError
from haltwire.schemas.status_records import PartitionProgress
from haltwire.status.health import PROGRESS_TIMEOUT_S, select_live_partitions
from haltwire.status.label_suggestions import suggest_matchers
from haltwire.status.listing import parse_filter, validate_limit
from haltwire.status.queries import StatusQueries
from haltwire.status.store import StatusStore
from haltwire.status.task_queries import sort_summaries

PEER_PATH = "/internal/tasks"
PEER_TIMEOUT_S = 3
_MAX_MATCHERS = 50


class LocalPeer(NamedTuple):
    """The worker in this process, which is queried without HTTP."""

    partitions: list[int]
    execute_query: Callable[[PeerRequest], Awaitable[PeerResponse]]


def create_peer_session() -> aiohttp.ClientSession:
    """The session ignores proxy variables: workers reach each other directly."""
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PEER_TIMEOUT_S), cookie_jar=aiohttp.DummyCookieJar())


class TaskQueries:
    def __init__(
        self, store: StatusStore, config: Config, session: aiohttp.ClientSession, local_peer: LocalPeer | None = None
    ) -> None:
        self._store, self._config, self._session, self._local_peer = store, config, session, local_peer

    async def list_tasks(
        self, match: str = "", sort: str = "cost", limit: int = TASK_PAGE_SIZE, ended_since: float | None = None
    ) -> TaskList:
        """Return the running tasks that `match`, in descending order of `sort`."""
        if sort not in TASK_SORTS:
            raise HaltwireError(f"sort must be one of {', '.join(TASK_SORTS)}")
        validate_limit(limit, MAX_TASK_LIMIT)
        if len(matchers := parse_filter(match)) > _MAX_MATCHERS:
            raise HaltwireError(f"match must have at most {_MAX_MATCHERS} matchers")
        fields = {"matchers": [match] if matchers else [], "sort": sort, "limit": limit, "ended_since": ended_since}
        query = TaskListQuery.model_validate(fields)
        responses, missing = await self._query_fleet(query)
        tasks = sort_summaries((task for response in responses for task in response.tasks), query.sort)
        label_values: LabelValues = defaultdict(list)
        for response in responses:
            for name, values in response.label_values.items():
                label_values[name] += values
        return TaskList(
            tasks=tasks[:limit],
            count=sum(response.count for response in responses),
            missing=missing,
            suggestion=None if tasks or missing else suggest_matchers(matchers, label_values),
        )

    async def get_task(self, task_id: str) -> TaskDetail:
        """Raises `NotFoundError`, or `UnavailableError` if the task may be in a partition that did not answer."""
        task, missing = await self._find_task(task_id)
        if task:
            return self._create_status_queries().describe_task(task)
        if missing:
            raise UnavailableError(f"task {task_id} was not found. {format_missing_partitions(missing)}")
        raise NotFoundError(f"no task has the id {task_id}; a task is retained for an hour after its end")

    async def get_alert(self, fingerprint: str) -> AlertDetail:
        """Like `StatusQueries.get_alert`, with the present state of the alert's task."""
        detail = self._create_status_queries().get_alert(fingerprint)
        if not (task_id := detail.status.alert.labels.get("task_id")):
            return detail
        task, missing = await self._find_task(task_id)
        if task and not _is_later_run(task, detail):
            return detail.model_copy(update={"task": task})
        return detail.model_copy(update={"missing": [] if task else missing})

    def _create_status_queries(self) -> StatusQueries:
        return StatusQueries(self._store, self._config, time.time())

    async def _find_task(self, task_id: str) -> tuple[LiveTask | None, list[MissingPartitions]]:
        """Query every partition: a sub-task is in that of its root, which its id does not reveal."""
        responses, missing = await self._query_fleet(TaskLookupQuery(task_id=task_id))
        tasks = [response.task for response in responses if response.task]
        return max(tasks, key=lambda task: task.last_activity_at, default=None), missing

    async def _query_fleet(
        self, query: TaskListQuery | TaskLookupQuery
    ) -> tuple[list[PeerResponse], list[MissingPartitions]]:
        records = [record for record in self._store.get_all(PartitionProgress).values() if record.stage == "task"]
        local_partitions = self._local_peer.partitions if self._local_peer else []
        if not (records or local_partitions):
            return [], [MissingPartitions(partitions=[], reason="no worker has reported yet")]
        partition_count = max(max(record.partition_count, record.partition + 1) for record in records) if records else 0
        reasons = dict.fromkeys(set(range(partition_count)) - set(local_partitions), "no worker is serving")
        partitions_by_peer: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for record in select_live_partitions(records, time.time(), PROGRESS_TIMEOUT_S):
            if record.partition not in local_partitions:
                partitions_by_peer[record.url, record.query_key].append(record.partition)
        requests = {peer: PeerRequest(partitions=items, query=query) for peer, items in partitions_by_peer.items()}
        jobs: list[Awaitable[PeerResponse | str]] = [self._query_peer(*peer, item) for peer, item in requests.items()]
        sent_requests = list(requests.values())
        if self._local_peer and local_partitions:
            sent_requests.append(PeerRequest(partitions=local_partitions, query=query))
            jobs.append(self._local_peer.execute_query(sent_requests[-1]))
        responses = []
        for request, result in zip(sent_requests, await asyncio.gather(*jobs), strict=True):
            reasons |= dict.fromkeys(
                request.partitions, result if isinstance(result, str) else "a rebalance is running"
            )
            if isinstance(result, PeerResponse):
                responses.append(result)
                for partition in result.partitions:
                    reasons.pop(partition, None)
        partitions_by_reason = defaultdict(list)
        for partition, reason in sorted(reasons.items()):
            partitions_by_reason[reason].append(partition)
        missing = [MissingPartitions(partitions=items, reason=reason) for reason, items in partitions_by_reason.items()]
        return responses, missing

    async def _query_peer(self, url: str, query_key: str, request: PeerRequest) -> PeerResponse | str:
        """Return the response, or the reason why there is none. No operator's token is ever sent to `url`."""
        if not url:
            return "the worker is of an earlier release"
        headers = {"Authorization": f"Bearer {query_key}", "Content-Type": "application/json"}
        try:
            async with self._session.post(
                url + PEER_PATH, data=request.model_dump_json(), headers=headers, allow_redirects=False
            ) as response:
                if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    return f"{url} is another worker's address; check server.listen and server.advertised_url"
                return PeerResponse.model_validate_json(await response.read())
        except TimeoutError:
            return f"the worker at {url} timed out after {PEER_TIMEOUT_S} s"
        except ValidationError:
            return f"the response from {url} is invalid"
        except aiohttp.ClientError, ValueError:
            return f"cannot connect to the worker at {url}"


def _is_later_run(task: LiveTask, detail: AlertDetail) -> bool:
    resolution = detail.status.resolution
    has_ended = resolution is not None and "outcome" in resolution.evidence
    return task.started_at > detail.status.alert.time and (task.run > 1 or has_ended)
