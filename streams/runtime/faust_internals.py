"""The consumer, on private Faust and aiokafka APIs. Both are pinned, and a test fails if one of these APIs changes.

Faust spends about 150 µs per message, so the consumer here delivers one message per stage and fetch.
Faust's offset tracking is disabled: a stage starts from the offsets in its checkpoint.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import aiokafka
import faust
from aiokafka.errors import IllegalStateError, KafkaError
from faust.app.base import BootStrategy
from faust.assignor import PartitionAssignor
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage
from mode import Service
from mode.threads import WorkerThread

from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.runtime.consumer_security import build_security_options
from haltwire.streams.runtime.fetcher_internals import DecodedRecords, observe_offset_resets, patch_fetcher
from haltwire.streams.runtime.input_partition import Fetch, InputPartition

log = logging.getLogger("haltwire.streams")  # Faust uses this module's logger for the services below

_POLL_TIMEOUT_S = 0.1
_IDLE_POLL_TIMEOUT_S = 0.5
"""A broker answers a fetch as soon as it has a record, so this delays only the watermark."""
_BUSY_POLL_TIMEOUT_S = 0.015
_BUSY_RECORDS_PER_S = 500
_GROUP_CHECK_INTERVAL_S = 1
_EMBEDDED_SYNC_DELAY_S = 0.2
_NO_RECORDS = DecodedRecords()

type Batch = list[tuple[InputPartition, Fetch]]
"""The part of one fetch response that belongs to one stage."""

type Commits = Mapping[tuple[str, int], tuple[int, str]]
"""An offset and its metadata, by topic and partition."""


class PartitionOwner(Protocol):
    """The worker's interface to the consumer."""

    input_partitions: Mapping[tuple[str, int], InputPartition]

    @property
    def can_fetch(self) -> bool: ...

    async def assign_partitions(self, assigned: set[tuple[str, int]], generation: int) -> bool:
        """Called once the Faust tables are recovered. Returns False if ownership could not be confirmed."""

    async def revoke_partitions(self) -> None:
        """Called when a rebalance begins."""

    def record_progress(self) -> None: ...

    def handle_offset_reset(self, input_partition: InputPartition, old_offset: int, new_offset: int) -> None:
        """Called when `old_offset` was out of range, and the consumer has moved to the earliest offset."""


class BatchSchema(faust.Schema):  # type: ignore[type-arg]
    """Passes a message's value through undecoded, since it is already a `Batch`."""

    def loads_key(self, app: Any, message: Any, **options: Any) -> None:
        return None

    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


class _DaemonThread(WorkerThread):
    """Lets the process exit if the worker is stopped while Faust is still starting."""

    def start(self) -> None:
        self.daemon = True
        super().start()


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    Worker = _DaemonThread

    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> aiokafka.AIOKafkaConsumer:
        kafka: Kafka = self.app.kafka  # type: ignore[attr-defined]
        session_ms = int(kafka.session_timeout * 1000)
        return aiokafka.AIOKafkaConsumer(
            bootstrap_servers=[broker.strip() for broker in kafka.brokers.split(",")],
            client_id="haltwire",
            group_id=kafka.group,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            fetch_max_wait_ms=int(_POLL_TIMEOUT_S * 1000),
            metadata_max_age_ms=30_000,
            session_timeout_ms=session_ms,
            rebalance_timeout_ms=session_ms,
            heartbeat_interval_ms=min(1000, session_ms // 6),
            request_timeout_ms=session_ms + 10_000,
            max_poll_interval_ms=max(120_000, 2 * session_ms),
            **build_security_options(kafka),
        )

    async def on_thread_stop(self) -> None:
        with suppress(asyncio.CancelledError):  # aiokafka leaks it from a fetch that is in retry backoff
            await super().on_thread_stop()

    @property
    def has_group_error(self) -> bool:
        """Readable from any thread, which saves waking this one."""
        coordinator = self._consumer and self._consumer._coordinator
        return bool(coordinator and (coordinator._pending_exception or coordinator._coordination_task.done()))

    async def check_group_errors(self) -> None:
        """After a group error, aiokafka's coordinator blocks until the error is consumed, which Faust never does."""
        coordinator = self._ensure_consumer()._coordinator
        try:
            coordinator.check_errors()
        except KafkaError as error:
            if coordinator._coordination_task.done() or not _is_retriable(error):
                raise
            log.warning("rejoining the consumer group after an error: %s", error)


class BatchConsumer(driver.Consumer):
    _served_generation: int | None = None
    _record_rate = _rate_updated_at = 0.0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._offset_resets: deque[tuple[InputPartition, int, int]] = deque()
        """Appended to by the consumer thread."""

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    @property
    def _owner(self) -> PartitionOwner:
        return self.app.owner  # type: ignore[attr-defined,no-any-return]

    @Service.task
    async def _monitor_group(self) -> None:
        while not self.should_stop:
            await self.sleep(_GROUP_CHECK_INTERVAL_S)
            if self._thread.has_group_error:  # type: ignore[attr-defined]
                await self._thread.call_thread(self._thread.check_group_errors)  # type: ignore[attr-defined]

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        self._served_generation = None
        await self._owner.revoke_partitions()
        await super().on_partitions_revoked(revoked)

    async def seek_to_committed(self) -> Mapping[TP, int]:
        return {}

    async def verify_all_partitions_active(self) -> None:
        """Disabled: Faust would log that no message is acknowledged."""

    async def commit_offsets(self, commits: Commits) -> bool:
        """Return whether the coordinator accepted `commits`, which proves group membership."""
        offsets = {aiokafka.TopicPartition(*tp): commit for tp, commit in commits.items()}
        try:
            await self._run_in_thread(self._thread._ensure_consumer().commit(offsets))
        except KafkaError:
            return False
        return True

    async def fetch_commits(self, partitions: Collection[tuple[str, int]]) -> Commits:
        """Return the commits of those `partitions` that have one. It retries for as long as Kafka is unreachable."""
        coordinator = self._thread._ensure_consumer()._coordinator
        request = coordinator.fetch_committed_offsets([aiokafka.TopicPartition(*tp) for tp in partitions])
        return {tp: commit for tp, commit in (await self._run_in_thread(request)).items() if commit.offset >= 0}

    async def _run_in_thread(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Raises `KafkaError` if the consumer thread has stopped, or stops first, as it does when it crashes."""
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._thread.thread_loop)
        except RuntimeError:  # its event loop is closed
            coroutine.close()
            raise KafkaError("the consumer has stopped") from None
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise KafkaError("the consumer has stopped") from None

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, ConsumerMessage]]:
        if not self.flow_active:
            await self.wait(self.can_resume_flow)  # type: ignore[arg-type]
        generation = self.app.consumer_generation_id
        if self.should_stop:
            return
        if self.app.rebalancing:
            changelogs = {tp for tp in self._get_active_partitions() if self._is_changelog_tp(tp)}
            for tp, records in (await self._fetch_partitions(changelogs)).items():
                self._owner.record_progress()
                for record in records:
                    yield tp, _build_message(tp, record.offset, record.key, record.value, generation)
        elif self._served_generation != generation:
            await self._assign_partitions(generation)
        else:
            batches: defaultdict[str, Batch] = defaultdict(list)
            for input_partition, fetch in await self._fetch_inputs():
                batches[input_partition.stage].append((input_partition, fetch))
            for batch in batches.values():
                tp = TP(batch[0][0].topic, batch[0][0].partition)  # any input topic routes to the stage's agent
                self._read_offset[tp] = None
                yield tp, _build_message(tp, 0, None, batch, generation)

    async def _assign_partitions(self, generation: int) -> None:
        assigned = {(tp.topic, tp.partition) for tp in self.assignment()}
        if await self._owner.assign_partitions(assigned, generation) and self._is_current_generation(generation):
            has_seeked = await self._thread.call_thread(self._seek_all, list(self._owner.input_partitions.values()))
            if has_seeked and self._is_current_generation(generation):
                self._served_generation = generation
        else:
            await self.sleep(_POLL_TIMEOUT_S)

    def _is_current_generation(self, generation: int) -> bool:
        return not self.app.rebalancing and self.app.consumer_generation_id == generation

    async def _seek_all(self, input_partitions: list[InputPartition]) -> bool:
        consumer = self._thread._ensure_consumer()
        try:
            for input_partition in input_partitions:
                consumer.seek(tp := aiokafka.TopicPartition(*input_partition.id), input_partition.processed_offset)
                observe_offset_resets(
                    consumer._subscription._assigned_state(tp), partial(self._queue_offset_reset, input_partition)
                )
        except IllegalStateError:  # another rebalance has begun
            return False
        return True

    def _queue_offset_reset(self, input_partition: InputPartition, old_offset: int, new_offset: int) -> None:
        self._offset_resets.append((input_partition, old_offset, new_offset))

    async def _fetch_partitions(self, partitions: set[TP], timeout_s: float = _POLL_TIMEOUT_S) -> Any:
        # aiokafka reads an empty set as all partitions, and leaves the group if polling stops: poll a dummy one.
        try:
            return await self._thread.getmany(partitions or {TP("", 0)}, timeout_s if partitions else timeout_s / 2)
        except KafkaError as error:
            if not _is_retriable(error):
                raise
            return {}

    def _update_record_rate(self, record_count: int, now: float) -> None:
        self._record_rate = self._record_rate * math.exp(min(0, self._rate_updated_at - now)) + record_count
        self._rate_updated_at = now

    def _tune_fetcher(self, *, is_paused: bool) -> float:
        """Spread the fixed cost of a fetch over more records under load, or more time when idle. Return the timeout.

        `is_paused` is whether a partition is left out of the fetch: it is not resumed before the timeout.
        """
        is_busy = self._record_rate > _BUSY_RECORDS_PER_S
        topics: TopicCatalog = self.app.topic_catalog  # type: ignore[attr-defined]
        # The embedded broker answers a fetch only at its timeout.
        is_idle = not (is_busy or is_paused or topics.is_on_embedded_broker)
        timeout_s = _IDLE_POLL_TIMEOUT_S if is_idle else _POLL_TIMEOUT_S
        fetcher = self._thread._ensure_consumer()._fetcher
        fetcher._fetch_min_bytes = 2**20 if is_busy else 1
        fetcher._fetch_max_wait_ms = int(1000 * (_BUSY_POLL_TIMEOUT_S if is_busy else timeout_s))
        return timeout_s

    async def _fetch_inputs(self) -> Batch:
        input_partitions = self._owner.input_partitions
        fetchable = {TP(*tp) for tp, input_partition in input_partitions.items() if input_partition.can_fetch}
        fetchable = fetchable if self._owner.can_fetch else set()
        timeout_s = self._tune_fetcher(is_paused=len(fetchable) < len(input_partitions))
        records_by_partition = await self._fetch_partitions(fetchable, timeout_s)
        now, fetches = time.time(), []
        self._update_record_rate(sum(map(len, records_by_partition.values())), now)
        while self._offset_resets:
            self._owner.handle_offset_reset(*self._offset_resets.popleft())
        subscription = self._thread._ensure_consumer()._subscription.subscription
        if (
            self.app.rebalancing
            or input_partitions is not self._owner.input_partitions
            or not (subscription and subscription.assignment)
        ):
            return []
        for tp, input_partition in input_partitions.items():
            if (state := subscription.assignment.state_value(tp)) is None:
                continue
            records = records_by_partition.get(tp, _NO_RECORDS)
            # No fetch is in progress, but the consumer thread may reset the position at any time.
            next_offset = max(state._position or 0, records[-1].offset + 1 if records else 0)
            if records or next_offset > input_partition.fetched_offset:
                input_partition.mark_fetched(fetch := Fetch(records, next_offset, now, records.size_bytes))
                fetches.append((input_partition, fetch))
            response_time_ms, end_offset = state.timestamp, state.lso
            if response_time_ms and end_offset is not None:
                input_partition.update_end_offset(end_offset, response_time_ms / 1000, state.highwater)
        return fetches


class _CopartitionAssignor(PartitionAssignor):
    """Assigns the partitions that all topics of a stage have. Faust would assign topics of unequal size separately."""

    def assign(self, cluster: Any, member_metadata: Any) -> Any:
        topics: TopicCatalog = self.app.topic_catalog  # type: ignore[attr-defined]
        # The embedded broker rejects a member's SyncGroup request if it arrives after the leader's.
        if topics.is_on_embedded_broker and len(member_metadata) > 1:
            time.sleep(_EMBEDDED_SYNC_DELAY_S)
        common_partitions: dict[str, set[int]] = {}
        for group in topics.get_copartition_groups():
            partition_count = min(len(cluster.partitions_for_topic(name) or ()) for name in group)
            common_partitions |= {name: set(range(partition_count)) for name in group}
        cluster_view: Any = SimpleNamespace(partitions_for_topic=common_partitions.get)
        return super().assign(cluster_view, member_metadata)


class _CheckpointTable(faust.Table):  # type: ignore[type-arg]
    def apply_changelog_batch(self, batch: Iterable[Any]) -> None:
        """When rebalances overlap, Faust adds a revoked partition's records to another table's batch.

        Stages use the same chunk keys, so those records would replace this stage's checkpoint with the other's.
        """
        topic = self.changelog_topic.get_topic_name()
        super().apply_changelog_batch([event for event in batch if event.message.topic == topic])


class _Transport(driver.Transport):
    Consumer = BatchConsumer


class _ConsumerOnly(BootStrategy):
    enable_kafka_producer = False  # its flush may return with records unsent; `Publisher` is used instead
    enable_sensors = False


class App(faust.App):
    BootStrategy = _ConsumerOnly

    def __init__(self, kafka: Kafka, topic_catalog: TopicCatalog, owner: PartitionOwner) -> None:
        self.kafka, self.topic_catalog, self.owner = kafka, topic_catalog, owner
        patch_fetcher()
        super().__init__(
            kafka.group,
            broker_session_timeout=kafka.session_timeout,
            PartitionAssignor=_CopartitionAssignor,
            Table=_CheckpointTable,
            stream_wait_empty=False,
            stream_recovery_delay=0,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )

    def _new_transport(self) -> _Transport:
        return _Transport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """Disabled: a worker stores nothing on disk."""

    def get_crash_error(self) -> BaseException:
        """Return the cause of the crash, converting Kafka and network errors to `BrokerError`."""
        reason = self.crash_reason
        if reason is None or isinstance(reason, KafkaError | OSError):
            return BrokerError(f"the Kafka consumer failed: {reason or type(reason).__name__}")
        return reason

    @property
    def batch_consumer(self) -> BatchConsumer:
        assert isinstance(self.consumer, BatchConsumer)
        return self.consumer


def _build_message(tp: TP, offset: int, key: bytes | None, value: Any, generation: int) -> ConsumerMessage:
    return ConsumerMessage(
        tp.topic, tp.partition, offset, 0, 0, None, key, value, None, 0, 0, tp, generation_id=generation
    )


def _is_retriable(error: KafkaError) -> bool:
    """aiokafka raises the base class for an unexpected broker response, which is retriable too."""
    return type(error) is KafkaError or bool(error.retriable)
