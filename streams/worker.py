"""A worker: runs one `GroupSession` after another, watches the topics, and reports its health."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from contextlib import suppress

from haltwire.common.price_list import load_price_list
from haltwire.detection.task import Task
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.masking_policy import MaskingPolicy
from haltwire.status.task_index import TaskIndex
from haltwire.streams.group_session import GroupSession
from haltwire.streams.kafka.masking_publisher import publish_masking_policy
from haltwire.streams.kafka.publisher import Publisher
from haltwire.streams.kafka.status_store import KafkaStatusStore
from haltwire.streams.kafka.topic_monitor import TopicIdentity, TopicMonitor
from haltwire.streams.kafka.topics import TopicCatalog, find_copartition_errors, prepare_topics
from haltwire.streams.metrics.worker import WorkerMetrics
from haltwire.streams.stages.base import Stage
from haltwire.streams.stages.task import TaskStage

log = logging.getLogger(__name__)

_STATUS_FETCH_WAIT_MS = 250
_TOPIC_POLL_INTERVAL_S = 1
_REPAIR_DELAY_S = 5
"""An operator who is recreating or resizing topics has this long after each change before the worker does the rest."""
_OUTAGE_AFTERMATH_S = 60
"""A Kafka error within this time of an outage is attributed to it, and restarts the session instead of the process."""


class Worker:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.url = ""
        """The URL at which other workers query this one's tasks."""
        self.query_key = secrets.token_urlsafe(16)
        self.topics = TopicCatalog(config.kafka)
        self.status_store = KafkaStatusStore(config.kafka)
        self.metrics = WorkerMetrics()
        self.registry = self.metrics.registry
        self._session: GroupSession | None = None
        self._identities: dict[str, TopicIdentity] = {}
        """The topics as they were at the start of the session."""
        self._masking_policy = MaskingPolicy()
        """The latest that this worker has published. Comparing with the topic could alternate two policies."""
        self._last_progress_at = time.monotonic()
        self._last_outage_at = -math.inf

    @property
    def stages(self) -> list[Stage]:
        """The stage partitions that this worker serves."""
        return self._session.stages if self._session else []

    @property
    def task_indexes(self) -> dict[int, TaskIndex]:
        """By partition. It is empty without the lease, since another worker may then own the partitions."""
        stages = self.stages if self.is_ready else []
        return {stage.context.partition: stage.task_index for stage in stages if isinstance(stage, TaskStage)}

    @property
    def is_ready(self) -> bool:
        """Whether the worker has joined the group and is serving its assigned partitions."""
        return self._session is not None and self._session.is_ready

    @property
    def health_error(self) -> str | None:
        return self._describe_stall(self._last_progress_at)

    @property
    def liveness_error(self) -> str | None:
        """As `health_error`, but only for a stall that no Kafka outage explains, and so a restart may end."""
        return self._describe_stall(max(self._last_progress_at, self._last_outage_at))

    def find_task(self, task_id: str) -> Task | None:
        """Return the state of a task, if this worker owns its partition."""
        tasks = (stage.get_task(task_id) for stage in self.stages if isinstance(stage, TaskStage))
        return next(filter(None, tasks), None)

    def record_progress(self) -> None:
        self._last_progress_at = time.monotonic()

    def apply_config(self, config: Config) -> None:
        """Apply `config` immediately, except for its `kafka` section, which needs a restart."""
        self.config = config.model_copy(update={"kafka": self.config.kafka})
        for stage in self.stages:
            stage.apply_config(self.config, time.time())

    async def connect_to_kafka(self) -> None:
        """Prepare the topics and load the status store. Must be called before `run`."""
        self.topics = await asyncio.to_thread(prepare_topics, self.config)
        # First, since waiting clients start to send once the topics exist.
        self._masking_policy = await publish_masking_policy(self.config, self._masking_policy)
        self.topic_monitor = TopicMonitor(self.config.kafka, self.topics)
        self._set_identities(await self._describe_topics())
        if not self.topics.is_on_embedded_broker:  # which answers a fetch only at its timeout
            self.status_store.fetch_wait_ms = _STATUS_FETCH_WAIT_MS
        await asyncio.gather(asyncio.to_thread(self.status_store.load_topics), asyncio.to_thread(load_price_list))
        self.status_store.confirm_current()
        if self._masking_policy == MaskingPolicy():  # remove the policy of an earlier configuration
            await publish_masking_policy(self.config, self.status_store.masking_policy)

    async def run(self, stop: asyncio.Event) -> None:
        """Process until `stop` is set, then checkpoint and leave the group. A fatal error sets `stop` and is raised."""
        self.record_progress()
        sessions_task = asyncio.create_task(self._run_sessions(stop))
        jobs = (stop.wait(), self.status_store.follow_topics(), self._poll_topics())
        tasks = [*map(asyncio.create_task, jobs), sessions_task]
        try:
            done_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            stop.set()
            if self._session:
                self._session.stop()
                await sessions_task
            for task in done_tasks:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.status_store.close()

    async def check_topics(self) -> bool:
        session, expected_identities = self._session, self._identities
        if (await self._describe_topics()) == expected_identities:
            return True
        if session:
            session.stop()
        return False

    async def _run_sessions(self, stop: asyncio.Event) -> None:
        is_restart = False
        while not stop.is_set():
            publisher = Publisher(self.config.kafka, list(self.topics.state.values()))
            self._session = GroupSession(self, self.topics, publisher, is_restart=is_restart)
            try:
                error = await self._session.run()
            finally:
                self._session = None
            if error and (stop.is_set() or not await self._is_recoverable(error)):
                raise error
            if not stop.is_set():
                log.warning("restarting the stages: %s", error or "a topic was deleted, recreated or resized")
                publisher.close()
                del error  # its traceback refers to the stages
                await self._reconnect_to_kafka()
                is_restart = True

    async def _is_recoverable(self, error: BaseException) -> bool:
        with suppress(BrokerError):
            if not await self.check_topics():
                return True
        return isinstance(error, BrokerError) and time.monotonic() < self._last_outage_at + _OUTAGE_AFTERMATH_S

    async def _reconnect_to_kafka(self) -> None:
        """Repair the topics, and retry until that succeeds. The HTTP server goes on serving the known commands."""
        last_message = None
        while True:
            try:
                await self._wait_for_stable_topics()
                topics = await asyncio.to_thread(prepare_topics, self.config)
                identities = await self._describe_topics()
                if any(identities.get(name) != self._identities.get(name) for name in (topics.control, topics.status)):
                    await self._republish_commands()
                    await self.status_store.reload_topics()
                    self._masking_policy = self.status_store.masking_policy
            except BrokerError as error:
                if str(error) != last_message:
                    log.warning("cannot restart the stages yet: %s", last_message := str(error))
                await asyncio.sleep(_TOPIC_POLL_INTERVAL_S)
            else:
                self.topics = topics
                self._set_identities(identities)
                return

    async def _wait_for_stable_topics(self) -> None:
        """Return once the topics need no repair, or have not changed for `_REPAIR_DELAY_S`."""
        previous_identities, repair_at = None, math.inf
        while time.monotonic() < repair_at:
            identities = await self._describe_topics()
            counts = {name: identity.partition_count for name, identity in identities.items()}
            if counts.keys() == self.topics.get_specs().keys() and not any(
                find_copartition_errors(self.topics, counts)
            ):
                return
            if identities != previous_identities:
                previous_identities, repair_at = identities, time.monotonic() + _REPAIR_DELAY_S
            await asyncio.sleep(_TOPIC_POLL_INTERVAL_S / 4)

    async def _republish_commands(self) -> None:
        """Write this worker's copy of the control topic to it. Duplicates have no effect."""
        publisher = Publisher(self.config.kafka)
        try:
            # Resumes first, so that no agent obeys a command that has been resumed.
            for command in sorted(self.status_store.commands.by_id.values(), key=lambda command: not command.lifts):
                publisher.send_record(self.topics.control, command.id, command)
            await publisher.flush(self.config.kafka.session_timeout)
        finally:
            publisher.close()

    def _set_identities(self, identities: dict[str, TopicIdentity]) -> None:
        self.topics.ids = {name: identity.id for name, identity in identities.items()}
        # With the counts that the stages will use: a topic that was resized since then ends the session.
        counts = self.topics.actual_partition_counts
        self._identities = {name: TopicIdentity(self.topics.ids.get(name, ""), count) for name, count in counts.items()}

    async def _describe_topics(self) -> dict[str, TopicIdentity]:
        try:
            identities, offline_topics = await asyncio.to_thread(self.topic_monitor.describe_topics)
        except BrokerError:
            self._last_outage_at = time.monotonic()
            raise
        if offline_topics:
            self._last_outage_at = time.monotonic()
        control = self.topics.control
        if (
            control not in offline_topics
            and control in identities
            and identities[control] == self._identities.get(control)
        ):
            self.status_store.confirm_current()
        return identities

    async def _poll_topics(self) -> None:
        while True:
            await asyncio.sleep(_TOPIC_POLL_INTERVAL_S)
            with suppress(BrokerError):
                if await self.check_topics():
                    self._masking_policy = await publish_masking_policy(self.config, self._masking_policy)

    def _describe_stall(self, since: float) -> str | None:
        stalled_s = time.monotonic() - since
        if stalled_s > max(20, 3 * self.config.kafka.session_timeout):
            return f"no progress with Kafka for {stalled_s:.0f} s"
        return None
