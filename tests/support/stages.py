"""Runs the task and fleet stages on in-memory topics, with a clock that the test controls."""

import json
from collections import defaultdict
from types import SimpleNamespace

from haltwire.common.kafka import compute_partition
from haltwire.detection.spend.history import decode_chunks
from haltwire.operations.planner import plan_request
from haltwire.schemas.config import Config
from haltwire.schemas.status_records import DaySpend
from haltwire.status.store import StatusStore
from haltwire.streams.kafka.publisher import Publisher
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.metrics.worker import WorkerMetrics
from haltwire.streams.runtime.checkpoints import CheckpointLog
from haltwire.streams.runtime.input_partition import Fetch
from haltwire.streams.stages.base import StageContext
from haltwire.streams.stages.fleet import FleetStage
from haltwire.streams.stages.task import TaskStage


class InMemoryPublisher(Publisher):
    def __init__(self, clock):
        self.clock, self.records = clock, defaultdict(list)
        self._oversized_topics = set()

    def send_bytes(self, topic, key, value, partition=-1, arrival_time=None):
        log = self.records[topic, max(partition, 0)]
        timestamp = int((arrival_time or self.clock()) * 1000)
        log.append(SimpleNamespace(offset=len(log), timestamp=timestamp, key=key, value=value))


class InMemoryStages:
    """`stages` and `checkpoint_logs` are keyed by a `stage_key`: (stage type, partition)."""

    def __init__(self, config, now, partition_count=2):
        self.config, self.now, self.partition_count = Config.model_validate(config), now, partition_count
        self.topics = TopicCatalog(self.config.kafka)
        self.topics.partition_counts = defaultdict(lambda: self.partition_count)
        self.publisher = InMemoryPublisher(lambda: self.now)
        self.status_store, self.control_offset, self.status_offset = StatusStore(), 0, 0
        self.stored, self.stages, self.checkpoint_logs, self.generation = defaultdict(dict), {}, {}, 0
        for stage_type in (TaskStage, FleetStage):
            for partition in range(partition_count):
                self.restart_stage((stage_type, partition))

    def produce_events(self, events, partitioner=None, backdated=False):
        """Append `events` to the input topics. With `backdated`, each record's timestamp is its event time."""
        for event in events:
            topic = self.topics.steps if "action" in event else self.topics.tasks
            key = event.get("root_id") or event.get("task_id", "")
            partition = partitioner(event) if partitioner else compute_partition(key, self.partition_count)
            self.publisher.send_bytes(topic, None, json.dumps(event).encode(), partition, backdated and event["time"])

    def restart_stage(self, stage_key):
        """Replace a stage with one restored from the last checkpoint, and return the replaced stage."""
        (stage_type, partition), replaced_stage = stage_key, self.stages.get(stage_key)
        self.generation += 1
        log = self.checkpoint_logs[stage_key] = CheckpointLog(partition, self.stored[stage_type], self.generation)
        context = StageContext(
            self.topics, self.status_store, self.publisher, WorkerMetrics(), partition, log.epoch, None
        )
        stage = self.stages[stage_key] = stage_type(context, self.config)
        offsets = log.restore_tables(self.stored[stage_type], stage.tables) or {}
        for topic, input_partition in stage.input_partitions.items():
            input_partition.seek(offsets.get(topic, 0))
        stage.rebuild_indexes(self.now)
        stage.process_pending(self.now)
        return replaced_stage

    def reload_config(self, config):
        self.config = Config.model_validate(config)
        for stage in self.stages.values():
            stage.apply_config(self.config, self.now)

    def submit_request(self, request_type, **fields):
        """Write an operator's request, and return its result."""
        self.poll_status_topic()
        request = request_type.parse_fields({"reason": "A test", "author": "on-call", "confirm": True, **fields})
        plan = plan_request(request, self.status_store, self.config, self.now)
        for topic, key, value in plan.writes:
            partition = compute_partition(key, self.partition_count) if topic == self.topics.fleet else 0
            self.publisher.send_bytes(topic, key, value, partition)
        return plan.result

    def delete_control_topic(self):
        self.publisher.records[self.topics.control, 0], self.control_offset = [], 0
        for command_id in list(self.status_store.commands.by_id):
            self.status_store.apply_control_record(command_id, None)

    def list_active_commands(self):
        self.poll_control_topic()
        return self.status_store.commands.list_active(self.now)

    def poll_status_topic(self):
        """Bring the status store up to date, and return it. The stages see no status record until this is called."""
        log = self.publisher.records[self.topics.status, 0]
        for record in log[self.status_offset :]:
            self.status_store.apply_status_record(record.key, record.value)
        self.status_offset = len(log)
        return self.status_store

    def read_spend_chunks(self):
        records = {}
        for record in self.publisher.records[self.topics.spend, 0]:
            records.pop(record.key, None)
            records |= {record.key: record.value} if record.value else {}
        return list(decode_chunks(records))

    def save_checkpoint(self, stage_key):
        stage, log, stored = self.stages[stage_key], self.checkpoint_logs[stage_key], self.stored[stage_key[0]]
        checkpoint = log.begin_checkpoint(stage.tables)
        offsets = {topic: partition.processed_offset for topic, partition in stage.input_partitions.items()}
        stage.prepare_snapshot()
        checkpoint.finish_snapshot(stage.tables, offsets)
        stored.update(chunks := checkpoint.build_chunks())
        for key in log.commit_checkpoint(checkpoint, list(chunks)):
            del stored[key]

    def read_topic(self, stage, topic, max_records=10**6):
        """Deliver one fetch from `topic` to `stage`, and call its `process_pending`."""
        self.poll_control_topic()
        input_partition = stage.input_partitions[topic]
        log, start = self.publisher.records[topic, input_partition.partition], input_partition.fetched_offset
        records = [] if input_partition.is_buffer_full else log[start : start + max_records]
        input_partition.update_end_offset(len(log), self.now)
        if records:
            next_offset = input_partition.received_offset = input_partition.fetched_offset = records[-1].offset + 1
            stage.process_fetch(input_partition, Fetch(records, next_offset, self.now), self.now)
        stage.process_pending(self.now)

    def poll_control_topic(self):
        log = self.publisher.records[self.topics.control, 0]
        for record in log[self.control_offset :]:
            self.status_store.apply_control_record(record.key, record.value)
        self.control_offset = len(log)

    def run_rounds(self, seconds=3, max_records=10**6, rounds=30):
        for _ in range(rounds):
            self.now += seconds / rounds
            for stage in self.stages.values():
                for topic in stage.input_partitions:
                    self.read_topic(stage, topic, max_records)

    def process_with_restarts(self, events, rng, batch_size):
        """After each batch of `events`, checkpoint one random stage and restart one."""
        for start in range(0, len(events), batch_size):
            self.produce_events(events[start : start + batch_size])
            self.run_rounds(0.4, rounds=4)
            self.save_checkpoint(rng.choice(list(self.stages)))
            self.restart_stage(rng.choice(list(self.stages)))

    def read_output_records(self, name=None, status=None):
        """Return the alerts and commands published so far, optionally filtered by name and status."""
        log = self.publisher.records[self.topics.alerts, 0] + self.publisher.records[self.topics.control, 0]
        return [
            record
            for record in (json.loads(kafka_record.value) for kafka_record in log if kafka_record.value)
            if name in (None, record.get("name"), record.get("command")) and status in (None, record.get("status"))
        ]

    def read_daily_spend(self):
        latest_values = {record.key: record.value for record in self.publisher.records[self.topics.status, 0]}
        values = [value for key, value in latest_values.items() if key.startswith("day/") and value]
        return {record.day: record.spent_usd for record in map(DaySpend.model_validate_json, values)}

    def get_tasks(self):
        stages = [stage for (stage_type, _), stage in self.stages.items() if stage_type is TaskStage]
        return {task_id: task for stage in stages for task_id, task in stage.tables["tasks"].rows.items()}
