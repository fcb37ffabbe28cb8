"""The operator client that connects directly to Kafka. `http_client.py` has the same methods over HTTP."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from haltwire.operations.executor import RequestExecutor
from haltwire.schemas.api.history import History
from haltwire.schemas.api.requests import (
    HaltRequest,
    MatchPreview,
    NudgeRequest,
    OperationResult,
    OperatorRequest,
    PreviewQuery,
    ResumeRequest,
)
from haltwire.schemas.api.responses import AlertDetail, TaskDetail
from haltwire.schemas.api.spend import SpendQuery, SpendReport
from haltwire.schemas.api.tasks import TaskList
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.records import Alert, Command
from haltwire.schemas.settings.kafka import Kafka
from haltwire.schemas.time_options import parse_range_time
from haltwire.status.queries import StatusQueries
from haltwire.status.store import StatusStore
from haltwire.streams.kafka.action_history import read_action_history
from haltwire.streams.kafka.status_store import KafkaStatusStore
from haltwire.streams.kafka.tail import open_tail

if TYPE_CHECKING:
    from haltwire.operations.task_queries import TaskQueries

_FETCH_WAIT_MS = 10


class KafkaOperatorClient:
    def __init__(self, config: Config) -> None:
        self.config = config

    def submit_request(self, request: OperatorRequest) -> OperationResult:
        """No worker needs to be running."""
        with self._add_dev_hint(), closing(KafkaStatusStore(self.config.kafka, _FETCH_WAIT_MS)) as store:
            store.load_topics(commands_only=isinstance(request, HaltRequest | NudgeRequest | ResumeRequest))
            return asyncio.run(RequestExecutor(self.config, store, self._try_preview).execute_request(request))

    def get_queries(self) -> StatusQueries:
        """Return queries over a snapshot of the status and control topics."""
        return StatusQueries(self._read_status_store(), self.config, time.time())

    def get_alert(self, fingerprint: str) -> AlertDetail:
        return asyncio.run(self._query_tasks(lambda queries, _: queries.get_alert(fingerprint)))

    def list_tasks(self, match: str, sort: str, limit: int) -> TaskList:
        return asyncio.run(self._query_tasks(lambda queries, _: queries.list_tasks(match, sort, limit)))

    def get_task(self, task_id: str) -> TaskDetail:
        return asyncio.run(self._query_tasks(lambda queries, _: queries.get_task(task_id)))

    def preview_matches(self, query: PreviewQuery) -> MatchPreview:
        return asyncio.run(self._build_preview(query, None))

    def list_history(self, match: str, since: str, after: str, limit: int) -> History:
        since_time = parse_range_time("since", since, self.config.zone, time.time()) if since else 0
        with self._add_dev_hint():
            return read_action_history(self.config.kafka, match, since_time, after, limit)

    def query_spend(self, query: SpendQuery) -> SpendReport:
        # Imported lazily, so that loading the detectors does not delay a halt.
        from haltwire.operations.spend_queries import query_spend

        with self._add_dev_hint():
            return query_spend(self.config, query, time.time())

    def tail_records(self, on_start: Callable[[], None], on_record: Callable[[Alert | Command], None]) -> None:
        async def poll_forever() -> None:
            async with open_tail(self.config.kafka) as tail:
                on_start()
                while True:
                    for record in await tail.poll_records():
                        on_record(record)

        with self._add_dev_hint():
            asyncio.run(poll_forever())

    def _read_status_store(self) -> StatusStore:
        with self._add_dev_hint(), closing(KafkaStatusStore(self.config.kafka, _FETCH_WAIT_MS)) as store:
            store.load_topics()
        return store

    async def _query_tasks[R](self, run_query: Callable[[TaskQueries, StatusStore], Awaitable[R]]) -> R:
        # Imported lazily, so that loading the HTTP libraries does not delay a halt.
        from haltwire.operations.task_queries import TaskQueries, create_peer_session

        store = self._read_status_store()
        async with create_peer_session() as session:
            return await run_query(TaskQueries(store, self.config, session), store)

    async def _build_preview(self, query: PreviewQuery, ended_since: float | None) -> MatchPreview:
        from haltwire.operations.previews import build_preview

        def run_query(queries: TaskQueries, store: StatusStore) -> Awaitable[MatchPreview]:
            return build_preview(query, StatusQueries(store, self.config, time.time()), queries, ended_since)

        return await self._query_tasks(run_query)

    async def _try_preview(self, query: PreviewQuery, ended_since: float | None) -> MatchPreview:
        """A halt must succeed even if the status topic cannot be read."""
        try:
            return await self._build_preview(query, ended_since)
        except BrokerError as error:
            message = f"It is unknown what it matches: {error}."
            return MatchPreview(message=message, count=0, examples=[], is_complete=False)

    @contextmanager
    def _add_dev_hint(self) -> Iterator[None]:
        """Extend a `BrokerError` if `kafka.brokers` is the default, which the embedded broker does not listen on."""
        try:
            yield
        except BrokerError as error:
            if self.config.kafka.brokers != Kafka().brokers:
                raise
            raise BrokerError(f"{error}\nFor `haltwire dev`, run the `export` line that it printed.") from None
