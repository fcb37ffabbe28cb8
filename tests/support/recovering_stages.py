"""In-memory stages that are restored and monitored as a worker's are, on topics that can be lost."""

import asyncio
from collections import defaultdict

from haltwire.schemas.status_records import DaySpend
from haltwire.streams.metrics.worker import WorkerMetrics
from haltwire.streams.runtime.checkpoints import CheckpointLog
from haltwire.streams.runtime.input_partition import Fetch, compute_fingerprint
from haltwire.streams.runtime.input_recovery import InputRecovery, parse_commit_metadata
from haltwire.streams.runtime.stage_runner import StageRunner
from haltwire.streams.stages.base import StageContext
from tests.support.stages import InMemoryStages


class RecoveringStages(InMemoryStages):
    """It is also the `InputLogs` of its stages."""

    def __init__(self, config, now, partition_count=2, *, has_topic_ids=True):
        self.commits, self.runners, self.start_offsets = {}, {}, defaultdict(int)
        self.stable_offsets = {}
        """By (topic, partition), where a transaction is open."""
        self._has_topic_ids = has_topic_ids
        super().__init__(config, now, partition_count)

    def restart_stage(self, stage_key):
        (stage_type, partition), stored = stage_key, self.stored[stage_key[0]]
        self.generation += 1
        if self._has_topic_ids:
            self.topics.ids = dict.fromkeys(self.topics.get_specs(), "id") | self.topics.ids
        commits = {
            topic: parse_commit_metadata(*self.commits[topic, partition])
            for topic in self.topics.inputs[stage_type.kind]
            if (topic, partition) in self.commits
        }
        min_epoch = max((commit.epoch for commit in commits.values()), default=0)
        log = self.checkpoint_logs[stage_key] = CheckpointLog(partition, stored, self.generation, min_epoch)
        context = StageContext(
            self.topics, self.status_store, self.publisher, WorkerMetrics(), partition, log.epoch, None
        )
        stage = self.stages[stage_key] = stage_type(context, self.config)
        runner = self.runners[stage_key] = StageRunner(stage, log, None, None)
        runner.restore_tables(stored)
        runner.seek_inputs(InputRecovery([stage], self, self.now), commits, has_served=False)
        stage.rebuild_indexes(self.now)
        self.commits |= runner.build_commits()

    def save_checkpoint(self, stage_key):
        super().save_checkpoint(stage_key)
        self.commits |= self.runners[stage_key].build_commits()

    def checkpoint_all(self):
        for stage_key in self.stages:
            self.save_checkpoint(stage_key)

    def restart_all(self):
        for stage_type in {stage_type for stage_type, _ in self.stages}:
            for partition in range(self.partition_count):
                self.restart_stage((stage_type, partition))

    def stop_all(self):
        for stage in self.stages.values():
            asyncio.run(stage.close())
        self.checkpoint_all()

    def recreate_topic(self, topic):
        if self._has_topic_ids:
            self.topics.ids[topic] += "-recreated"
        for partition in range(self.partition_count):
            self.publisher.records[topic, partition].clear()
            self.commits.pop((topic, partition), None)

    def read_topic(self, stage, topic, max_records=10**6):
        self.poll_control_topic()
        partition = stage.input_partitions[topic]
        log = self.publisher.records[partition.id]
        end_offset = self.stable_offsets.get(partition.id, len(log))
        partition.update_end_offset(end_offset, self.now, len(log))
        stage.check_inputs(self.now)
        end_offset = 0 if partition.is_paused else end_offset
        if records := log[partition.fetched_offset : end_offset][:max_records]:
            partition.mark_fetched(fetch := Fetch(records, records[-1].offset + 1, self.now))
            partition.received_offset = fetch.next_offset
            stage.process_fetch(partition, fetch, self.now)
        stage.process_pending(self.now)

    def run_live(self, seconds):
        """Run with a fetch response every second, so that no gap counts as an outage."""
        self.run_rounds(seconds, rounds=seconds)

    def read_today(self):
        values = [record.value for record in self.publisher.records[self.topics.status, 0] if "day/" in record.key]
        return DaySpend.model_validate_json(values[-1])

    def list_lost_topics(self):
        return [alert["labels"]["topic"] for alert in self.read_output_records("input_lost", "firing")]

    def get_offset_ranges(self, partitions):
        return {key: range(self.start_offsets[key], len(self.publisher.records[key])) for key in partitions}

    def find_offset_after(self, partition, timestamp_ms):
        return next((item.offset for item in self.publisher.records[partition] if item.timestamp > timestamp_ms), None)

    def read_fingerprints(self, offsets):
        records = {key: self.publisher.records[key][offset] for key, offset in offsets.items()}
        return {key: compute_fingerprint(item.offset, item.timestamp, item.value) for key, item in records.items()}
