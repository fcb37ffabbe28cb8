"""Monitors the other stages' progress records, for the heartbeat and the `fleet_silent` alert."""

import asyncio
import logging
import math

from haltwire.alerting.receivers.http import WebhookClient
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.settings.routing import Heartbeat
from haltwire.schemas.status_records import PartitionProgress
from haltwire.status.health import FAILOVER_TIMEOUT_S, select_live_partitions
from haltwire.streams.stages.base import StageContext

log = logging.getLogger(__name__)

_MAX_PROGRESS_AGE_S = 5
_MIN_IDLE_S = 3  # spans several progress records, since a stage publishes its first before it knows its lag


class LivenessMonitor:
    def __init__(self, context: StageContext, config: Config) -> None:
        self.last_event_at: float | None = None
        self._context, self._config = context, config
        self._idle_since = math.inf
        self._next_heartbeat_at = 0.0
        self._heartbeat_task: asyncio.Task[None] | None = None
        topics = context.topics
        counts = {"task": topics.partition_counts[topics.steps], "fleet": topics.partition_counts[topics.fleet]}
        self._expected_keys = [f"{stage}-{partition}" for stage, count in counts.items() for partition in range(count)]

    def apply_config(self, config: Config) -> None:
        if config.heartbeat != self._config.heartbeat:
            self._next_heartbeat_at = 0
        self._config = config

    def check_liveness(self, now: float) -> None:
        heartbeat = self._config.heartbeat
        if not (heartbeat or self._config.fleet_silence):
            return
        progress_by_key = self._context.status_store.get_all(PartitionProgress)
        records = [progress_by_key[key] for key in self._expected_keys if key in progress_by_key]

        def are_all_live(timeout_s: float) -> bool:
            return len(select_live_partitions(records, now, timeout_s)) == len(self._expected_keys)

        last_event_times = (record.last_event_at.timestamp() for record in records if record.last_event_at)
        self.last_event_at = max(last_event_times, default=None)
        is_idle = are_all_live(_MAX_PROGRESS_AGE_S) and not any(
            record.lag or record.is_recovering for record in records
        )
        self._idle_since = min(self._idle_since, now) if is_idle else math.inf
        if (
            heartbeat
            and now >= self._next_heartbeat_at
            and are_all_live(FAILOVER_TIMEOUT_S)
            and (not self._heartbeat_task or self._heartbeat_task.done())
        ):
            self._next_heartbeat_at = now + heartbeat.interval
            self._heartbeat_task = asyncio.create_task(self._send_heartbeat(heartbeat))

    def is_caught_up(self, now: float) -> bool:
        """Whether every partition has had zero lag for `_MIN_IDLE_S`. If not, lag may explain a lack of events."""
        return now >= self._idle_since + _MIN_IDLE_S

    async def close(self) -> None:
        if self._heartbeat_task:
            self._heartbeat_task.cancel()
            await asyncio.wait([self._heartbeat_task])

    async def _send_heartbeat(self, heartbeat: Heartbeat) -> None:
        await self._context.save_checkpoint()  # a notification needs one too, so the heartbeat stops if it fails
        try:
            client = WebhookClient(heartbeat)
        except ConfigError as error:
            log.warning("the heartbeat failed: %s", error)
            return
        try:
            if failure := await client.post_json({"status": "ok"}):
                log.warning("the heartbeat failed: %s", failure.reason)
        finally:
            await client.close()
