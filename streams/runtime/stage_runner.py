"""Runs one stage partition while this worker owns it: its processing timer and its checkpoints."""

import asyncio
import time
from collections.abc import Callable, Mapping

from haltwire.common.formatting import format_count
from haltwire.streams.runtime.checkpoints import CHUNK_BYTES, CheckpointLog, PendingCheckpoint
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.runtime.input_recovery import (
    UNKNOWN_CHECKPOINT_ID,
    CommitMetadata,
    InputRecovery,
    build_commit_metadata,
)
from haltwire.streams.stages.base import IDLE_INTERVAL_S, Stage

_MIN_CHECKPOINT_INTERVAL_S = 1
_MAX_CHECKPOINT_INTERVAL_S = 30
_CHECKPOINT_CPU_FRACTION = 0.005
"""Per partition. The checkpoint interval grows with the amount of changed state, to keep within this fraction."""
_COPY_PAUSE_S = 0.01


class StageRunner:
    def __init__(
        self,
        stage: Stage,
        checkpoint_log: CheckpointLog,
        holds_lease: Callable[[], bool],
        on_fatal_error: Callable[[BaseException], None],
    ) -> None:
        self.stage = stage
        self.checkpointed_offsets: dict[str, int] = {}
        """The input offsets of the last checkpoint, by topic."""
        self._checkpoint_log = checkpoint_log
        self._stored_offsets: dict[str, int] | None = None
        self._lost_checkpoint_id = (0, 0)
        """Committed until there is a new checkpoint, so that a successor detects the loss too."""
        self._holds_lease = holds_lease
        self._on_fatal_error = on_fatal_error
        self._checkpoint_lock = asyncio.Lock()
        self._checkpoint_interval_s: float = _MIN_CHECKPOINT_INTERVAL_S
        self._last_progress: list[tuple[int, float]] = []
        self._pending_fetches: list[tuple[InputPartition, Fetch]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._checkpoint_task: asyncio.Task[None] | None = None
        self._write_task: asyncio.Task[None] | None = None

    def restore_tables(self, stored: Mapping[str, bytes]) -> None:
        self._stored_offsets = self._checkpoint_log.restore_tables(stored, self.stage.tables)

    def seek_inputs(self, recovery: InputRecovery, commits: Mapping[str, CommitMetadata], *, has_served: bool) -> None:
        """Call after `restore_tables`. It blocks. Without `commits`, `has_served` rules out a first start."""
        stage = self.stage
        if self._stored_offsets is None:
            default_id = UNKNOWN_CHECKPOINT_ID if has_served else (0, 0)
            self._lost_checkpoint_id = max((commit.checkpoint_id for commit in commits.values()), default=default_id)
            recovery.start_stage(stage, commits, has_lost_state=any(self._lost_checkpoint_id))
        else:
            recovery.resume_stage(stage, self._stored_offsets)
        if row_count := self._checkpoint_log.dropped_row_count:
            description = f"held {format_count(row_count, 'row')} that cannot be decoded"
            stage.input_monitor.report_loss(stage.context.topics.state[stage.kind], description, time.time())
        self.checkpointed_offsets = self._get_processed_offsets()

    def build_commits(self) -> dict[tuple[str, int], tuple[int, str]]:
        checkpoint_id = max(self._checkpoint_log.latest_id, self._lost_checkpoint_id)
        return {
            (topic, self.stage.context.partition): (offset, build_commit_metadata(self.stage, topic, checkpoint_id))
            for topic, offset in self.checkpointed_offsets.items()
        }

    def start(self) -> None:
        self._checkpoint_task = asyncio.create_task(self._checkpoint_periodically())
        self._run_stage()

    def process_fetches(self, fetches: list[tuple[InputPartition, Fetch]]) -> None:
        if self._checkpoint_task:
            self._pending_fetches += fetches
            self._run_stage()

    def has_progressed(self) -> bool:
        """Whether an input has been processed, or confirmed to have nothing to read, since the previous call."""
        progress = [
            (partition.processed_offset, partition.last_response_time if partition.is_caught_up else 0)
            for partition in self.stage.input_partitions.values()
        ]
        previous_progress, self._last_progress = self._last_progress, progress
        return progress != previous_progress

    async def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._checkpoint_task:
            self._checkpoint_task.cancel()
        self._timer = self._checkpoint_task = None
        await self.stage.close()

    def cancel_checkpoint(self) -> None:
        if self._write_task:
            self._write_task.cancel()

    async def save_checkpoint(self) -> None:
        """Checkpoint the stage. The write is shielded from cancellation, which would leave a gap in the log."""
        async with self._checkpoint_lock:
            if self._write_task:
                await asyncio.shield(self._write_task)
            has_new_offsets = self._get_processed_offsets() != self.checkpointed_offsets
            if (
                not self._write_task
                or has_new_offsets
                or any(table.has_changes for table in self.stage.tables.values())
            ):
                self._write_task = asyncio.create_task(self._write_checkpoint())
                await asyncio.shield(self._write_task)

    async def _write_checkpoint(self) -> None:
        """The commit order. After a crash, the next owner restores the last checkpoint that completed step 3.

        1. Snapshot the state and the input offsets atomically. A crash here has no effect.
        2. Flush all output produced so far. After a crash it is produced again, with the same ids.
        3. Write the checkpoint's chunks. If any is missing the checkpoint is ignored, as after a crash in step 2.
        4. Delete the chunks that it supersedes. The next owner deletes any that a crash leaves.

        The group's offsets are committed later. A stage never restores from them, but they reveal a lost state topic.
        """
        publisher, partition = self.stage.context.publisher, self.stage.context.partition
        topic = self.stage.context.topics.state[self.stage.kind]
        checkpoint, offsets = await self._snapshot_state()
        await publisher.flush()
        is_large = checkpoint.size_bytes > CHUNK_BYTES
        chunks = await asyncio.to_thread(checkpoint.build_chunks) if is_large else checkpoint.build_chunks()
        for key, chunk in chunks.items():
            publisher.send_bytes(topic, key, chunk, partition)
        await publisher.flush()
        self.checkpointed_offsets = offsets
        for key in self._checkpoint_log.commit_checkpoint(checkpoint, list(chunks)):
            publisher.send_bytes(topic, key, None, partition)

    def _get_processed_offsets(self) -> dict[str, int]:
        return {topic: partition.processed_offset for topic, partition in self.stage.input_partitions.items()}

    async def _snapshot_state(self) -> tuple[PendingCheckpoint, dict[str, int]]:
        """Serialize the tables, yielding between batches, and set the next interval from the CPU time used."""
        checkpoint = self._checkpoint_log.begin_checkpoint(self.stage.tables)
        cpu_time_s, started_at = 0.0, time.thread_time()
        while checkpoint.copy_batch(self.stage.tables):
            cpu_time_s += time.thread_time() - started_at
            await asyncio.sleep(_COPY_PAUSE_S if self._checkpoint_task else 0)
            started_at = time.thread_time()
        offsets = self._get_processed_offsets()
        self.stage.prepare_snapshot()
        checkpoint.finish_snapshot(self.stage.tables, offsets)
        interval_s = (cpu_time_s + time.thread_time() - started_at) / _CHECKPOINT_CPU_FRACTION
        self._checkpoint_interval_s = min(_MAX_CHECKPOINT_INTERVAL_S, max(_MIN_CHECKPOINT_INTERVAL_S, interval_s))
        return checkpoint, offsets

    async def _checkpoint_periodically(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._checkpoint_interval_s)
                if self._holds_lease():
                    await self.save_checkpoint()
        except Exception as error:
            self._on_fatal_error(error)

    def _run_stage(self) -> None:
        if self._timer:
            self._timer.cancel()
        try:
            delay_s = self._process_fetches(time.time()) if self._holds_lease() else IDLE_INTERVAL_S
        except Exception as error:
            self._on_fatal_error(error)
        else:
            loop = asyncio.get_running_loop()
            run_at = loop.time() + delay_s
            if delay_s == IDLE_INTERVAL_S:  # idle stages share one wake-up, which costs more than their work
                run_at -= run_at % IDLE_INTERVAL_S
            self._timer = loop.call_at(run_at, self._run_stage)

    def _process_fetches(self, now: float) -> float:
        """Pass the pending fetches to the stage, and return the delay in seconds until it must run again."""
        self.stage.check_inputs(now)
        fetches, self._pending_fetches = self._pending_fetches, []
        for input_partition, fetch in fetches:
            input_partition.received_offset = fetch.next_offset
            self.stage.process_fetch(input_partition, fetch, now)
        return self.stage.process_pending(now)
