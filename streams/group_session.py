"""A worker's membership of the consumer group: partition assignment, the ownership lease, and an ordered stop."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from aiokafka.errors import KafkaError

from haltwire.common.formatting import format_count
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import PartitionProgress
from haltwire.streams.app import STAGE_TYPES, create_app
from haltwire.streams.kafka.publisher import Publisher
from haltwire.streams.kafka.status_store import KafkaStatusStore
from haltwire.streams.kafka.topic_monitor import TopicMonitor
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.metrics.worker import WorkerMetrics
from haltwire.streams.runtime.checkpoints import CheckpointLog
from haltwire.streams.runtime.faust_internals import Batch, Commits
from haltwire.streams.runtime.input_partition import InputPartition
from haltwire.streams.runtime.input_recovery import CommitMetadata, InputRecovery, parse_commit_metadata
from haltwire.streams.runtime.memory import release_memory
from haltwire.streams.runtime.stage_runner import StageRunner
from haltwire.streams.stages.base import Stage, StageContext
from haltwire.streams.stages.delivery import DeliveryStage

log = logging.getLogger(__name__)

_ERROR_POLL_INTERVAL_S = 1
_PROGRESS_INTERVAL_S = 1
_STOP_TIMEOUT_S = 10
_LEASE_SESSION_FRACTION = 0.8
"""The lease expires before the group's session timeout lets another worker take the partitions."""


class SessionHost(Protocol):
    """The parts of a worker that outlive a session."""

    name: str
    url: str
    query_key: str
    config: Config
    status_store: KafkaStatusStore
    metrics: WorkerMetrics
    topic_monitor: TopicMonitor

    def record_progress(self) -> None: ...

    async def check_topics(self) -> bool:
        """Return whether the topics are those of the session, and stop it if not. Raises `BrokerError`."""


class GroupSession:
    """It ends when a topic is recreated or resized, since the Kafka clients and the stages assume that none is."""

    def __init__(self, host: SessionHost, topics: TopicCatalog, publisher: Publisher, *, is_restart: bool) -> None:
        self.record_progress = host.record_progress
        self.input_partitions: Mapping[tuple[str, int], InputPartition] = {}
        """By (topic, partition)."""
        self._host, self._topics, self._publisher = host, topics, publisher
        self._session_timeout_s = host.config.kafka.session_timeout
        self._runners: dict[tuple[str, int], StageRunner] = {}
        """By (stage kind, partition)."""
        self._is_serving = False
        self._has_garbage = is_restart
        self._rebalance_count = 0
        self._lease_expires_at = 0.0
        self._fatal_error: BaseException | None = None
        self._stop = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self._is_serving and self._holds_lease()

    @property
    def can_fetch(self) -> bool:
        return not self._publisher.has_backpressure

    @property
    def stages(self) -> list[Stage]:
        return [runner.stage for runner in self._runners.values()]

    def stop(self) -> None:
        self._stop.set()

    async def run(self) -> BaseException | None:
        """Process until `stop` is called, then checkpoint and leave the group. Returns the error that stopped it."""
        self._app = create_app(self._host.config.kafka, self._topics, self, self._process_batch)
        jobs = (self._app.start, self._monitor_errors, self._maintain_lease, self._publish_progress)
        async with asyncio.TaskGroup() as task_group:
            background_tasks = [task_group.create_task(self._run_background_job(job)) for job in jobs]
            await self._stop.wait()
            await self.revoke_partitions(is_shutdown=True)
            for task in background_tasks:
                task.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._app.stop(), _STOP_TIMEOUT_S)
        return self._fatal_error

    async def assign_partitions(self, assigned: set[tuple[str, int]], generation: int) -> bool:
        if self._is_serving or self._stop.is_set():
            return self._is_serving
        if self._has_garbage:
            self._has_garbage = False
            release_memory()
        rebalance_count = self._rebalance_count
        try:
            runners = await self._restore_runners(assigned, generation)
        except (BrokerError, KafkaError, TimeoutError) as error:
            log.warning("cannot restore the assigned partitions yet: %s", str(error) or "Kafka does not respond")
            return False
        # Ownership is confirmed only after the state has been restored, so a later owner's epoch is always higher.
        if (
            self._stop.is_set()
            or not await self._renew_lease(runners.values())
            or rebalance_count != self._rebalance_count
        ):
            self._has_garbage = True
            for runner in runners.values():
                await runner.stop()
            return False
        self._runners, self._is_serving = runners, True
        self.input_partitions = {
            partition.id: partition for stage in self.stages for partition in stage.input_partitions.values()
        }
        for runner in runners.values():
            if runner.stage.config is not self._host.config:
                runner.stage.apply_config(self._host.config, time.time())
            runner.start()
        log.info("serving %s", ", ".join(stage.name for stage in self.stages) or "no partitions")
        return True

    async def revoke_partitions(self, is_shutdown: bool = False) -> None:
        self._rebalance_count += 1
        runners = list(self._runners.values())
        self._runners, self.input_partitions, self._is_serving = {}, {}, False
        self._has_garbage |= bool(runners)
        for runner in runners:
            await runner.stop()
        # A final checkpoint only shortens the next owner's recovery, so it must not delay the rebalance.
        if runners and self._holds_lease() and not self._fatal_error:
            with suppress(TimeoutError, BrokerError):
                async with asyncio.timeout(self._session_timeout_s / 2):
                    await asyncio.gather(*(runner.save_checkpoint() for runner in runners))
                    if is_shutdown:
                        await self._app.batch_consumer.commit_offsets(_build_commits(runners))
        for runner in runners:
            runner.cancel_checkpoint()
        self._lease_expires_at = 0

    def handle_offset_reset(self, input_partition: InputPartition, old_offset: int, new_offset: int) -> None:
        if self.input_partitions.get(input_partition.id) is not input_partition:
            return
        stage = self._runners[input_partition.stage, input_partition.partition].stage
        if new_offset > old_offset:
            record_count = format_count(new_offset - old_offset, "record")
            description = f"lost {record_count} of partition {input_partition.partition}, deleted before being read"
        else:
            description = "was recreated or truncated, so its unread records are lost"
            # The next restore decides where to continue. No record may be processed under the old offsets.
            self.input_partitions = {}
            self.stop()
        stage.handle_input_loss(input_partition, description, time.time())

    def _process_batch(self, stage_type: type[Stage], batch: Batch) -> None:
        fetches_by_partition: defaultdict[int, Batch] = defaultdict(list)
        for input_partition, fetch in batch:
            # A batch that was queued during a rebalance refers to revoked `InputPartition` objects.
            if self.input_partitions.get(input_partition.id) is input_partition:
                fetches_by_partition[input_partition.partition].append((input_partition, fetch))
        for partition, fetches in fetches_by_partition.items():
            self._runners[stage_type.kind, partition].process_fetches(fetches)

    async def _restore_runners(
        self, assigned: set[tuple[str, int]], generation: int
    ) -> dict[tuple[str, int], StageRunner]:
        topics = self._topics
        owned = [
            (stage_type, partition)
            for stage_type in STAGE_TYPES
            for topic, partition in sorted(assigned)
            if topic == topics.state[stage_type.kind] and (partition == 0 or stage_type is not DeliveryStage)
        ]
        if not await self._host.check_topics():
            return {}
        async with asyncio.timeout(self._session_timeout_s):
            inputs = [(topic, partition) for stage_type, partition in owned for topic in topics.inputs[stage_type.kind]]
            raw_commits = await self._app.batch_consumer.fetch_commits(inputs)
        runners, commits = {}, {}
        for stage_type, partition in owned:
            commits[key := (stage_type.kind, partition)] = {
                topic: parse_commit_metadata(*raw_commits[topic, partition])
                for topic in topics.inputs[stage_type.kind]
                if (topic, partition) in raw_commits
            }
            runners[key] = await self._create_runner(stage_type, partition, generation, commits[key].values())
        progress_records = self._host.status_store.get_all(PartitionProgress)
        served_names = {name for name, progress in progress_records.items() if progress.events}

        def seek_inputs() -> None:
            stages = [runner.stage for runner in runners.values()]
            recovery = InputRecovery(stages, self._host.topic_monitor, time.time())
            for key, runner in runners.items():
                runner.seek_inputs(recovery, commits[key], has_served=runner.stage.name in served_names)

        await asyncio.to_thread(seek_inputs)
        for runner in runners.values():
            runner.stage.rebuild_indexes(time.time())
        return runners

    async def _create_runner(
        self, stage_type: type[Stage], partition: int, generation: int, commits: Collection[CommitMetadata]
    ) -> StageRunner:
        host, stored = self._host, self._app.tables[stage_type.kind].data  # type: ignore[attr-defined]

        async def save_checkpoint() -> None:
            await runner.save_checkpoint()
            while not (runner in self._runners.values() and await self._renew_lease(self._runners.values())):
                await asyncio.sleep(0.2)

        # Without a committed epoch, the clock gives one above all that a lost state topic may have held.
        min_epoch = max((commit.epoch for commit in commits), default=0) or int(time.time()) << 32
        checkpoint_log = CheckpointLog(partition, stored, generation, min_epoch)
        if not all(checkpoint_log.has_checkpoint(commit.checkpoint_id) for commit in commits):
            # Faust's recovery can end early when rebalances overlap, which leaves an older checkpoint in its table.
            state_partition = self._topics.state[stage_type.kind], partition
            log.info("reading %s:%d again: its last checkpoint was not recovered", *state_partition)
            stored = await asyncio.to_thread(host.topic_monitor.read_latest_values, state_partition)
            checkpoint_log = CheckpointLog(partition, stored, generation, min_epoch)
        context = StageContext(
            self._topics,
            host.status_store,
            self._publisher,
            host.metrics,
            partition,
            checkpoint_log.epoch,
            save_checkpoint,
        )
        runner = StageRunner(stage_type(context, host.config), checkpoint_log, self._holds_lease, self._on_fatal_error)
        runner.restore_tables(stored)
        return runner

    def _holds_lease(self) -> bool:
        """A worker that was suspended or disconnected may have been replaced, so it processes only under the lease."""
        return time.monotonic() < self._lease_expires_at

    async def _renew_lease(self, runners: Collection[StageRunner]) -> bool:
        """Extend the lease if the group coordinator accepts an offset commit, which proves ownership."""
        requested_at, rebalance_count = time.monotonic(), self._rebalance_count
        is_confirmed = not runners or await self._app.batch_consumer.commit_offsets(_build_commits(runners))
        if is_confirmed and rebalance_count == self._rebalance_count:
            lease_s = _LEASE_SESSION_FRACTION * self._session_timeout_s
            self._lease_expires_at = max(self._lease_expires_at, requested_at + lease_s)
            return True
        return False

    async def _run_background_job(self, job: Callable[[], Awaitable[None]]) -> None:
        """An error starts the ordered shutdown in `run`. Raised into the task group, it would cancel that shutdown."""
        try:
            await job()
        except Exception as error:
            self._on_fatal_error(error)

    async def _maintain_lease(self) -> None:
        while True:
            await asyncio.sleep(min(1, self._session_timeout_s / 6))
            if self._is_serving and await self._renew_lease(self._runners.values()):
                has_progressed = all(runner.has_progressed() for runner in self._runners.values())
                if has_progressed and not self._publisher.has_backpressure:
                    self.record_progress()

    async def _publish_progress(self) -> None:
        while True:
            lag_by_stage: Counter[str] = Counter()
            for progress in map(self._build_progress_record, self.stages if self.is_ready else ()):
                lag_by_stage[progress.stage] += progress.lag
                self._publisher.publish_status(self._topics.status, progress.key_prefix, progress.key, progress)
            for stage_type in STAGE_TYPES:
                self._host.metrics.lag.labels(stage_type.kind).set(lag_by_stage[stage_type.kind])
            await asyncio.sleep(_PROGRESS_INTERVAL_S)

    def _build_progress_record(self, stage: Stage) -> PartitionProgress:
        event_count, last_event_at = stage.get_event_stats()
        return PartitionProgress(
            stage=stage.kind,
            partition=stage.context.partition,
            worker=self._host.name,
            time=to_datetime(time.time()),
            lag=sum(input_partition.lag for input_partition in stage.input_partitions.values()),
            events=event_count,
            last_event_at=to_datetime(last_event_at) if last_event_at else None,
            is_recovering=stage.is_recovering(time.time()),
            partition_count=self._topics.partition_counts[self._topics.state[stage.kind]],
            url=self._host.url if stage.kind == "task" else "",
            query_key=self._host.query_key if stage.kind == "task" else "",
        )

    async def _monitor_errors(self) -> None:
        while not self._app.crashed:
            self._publisher.raise_on_error()
            await asyncio.sleep(_ERROR_POLL_INTERVAL_S)
        self._on_fatal_error(self._app.get_crash_error())

    def _on_fatal_error(self, error: BaseException) -> None:
        self._fatal_error = self._fatal_error or error
        self.stop()


def _build_commits(runners: Iterable[StageRunner]) -> Commits:
    return {partition: commit for runner in runners for partition, commit in runner.build_commits().items()}
