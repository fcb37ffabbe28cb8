"""The current task core in a bare confluent-kafka loop, and in plain per-event Faust."""

import os
import time
from datetime import UTC
from pathlib import Path

from benchmarks.engine_job import BATCH_SIZE, CHECKPOINT_INTERVAL_S, EngineJob, run_job
from haltwire.cli.jit import restart_with_jit
from haltwire.config.loader import load_yaml
from haltwire.detection.detector import DetectionContext
from haltwire.detection.task import Task
from haltwire.detection.task_processor import TaskProcessor
from haltwire.schemas.config import Config
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import get_event_time
from haltwire.streams.runtime.checkpoints import CheckpointLog
from haltwire.streams.runtime.serialization import encode_json, get_json_decoder


class CurrentJob(EngineJob):
    def __init__(self, config: Config, engine: str, event_count: int) -> None:
        super().__init__(config, engine, event_count)
        self.context = DetectionContext(config)
        self.processor = TaskProcessor(self.context)

    def process_record(self, value: bytes, now: float) -> list[bytes]:
        event, output = parse_event(value), self.context.output
        self.processor.process_event(event, get_event_time(event, UTC, now, now), now)
        if self.count_event():
            self.processor.timers.advance_watermark(now)
            output.messages += filter(None, [self.processor.spend.aggregator.flush_totals()])
        if not (output.records or output.messages):
            return []
        records = [encode_json(record) for record in (*output.records, *output.messages)]
        output.records.clear()
        output.messages.clear()
        return records

    def encode_task(self, task_id: str) -> bytes:
        return encode_json(self.processor.tasks.rows[task_id])

    def restore_task(self, task_id: str, stored: bytes | None) -> None:
        if stored:
            self.processor.tasks.rows[task_id] = get_json_decoder(Task).decode(stored)


def run_bare_loop(job: CurrentJob, state_directory: Path) -> None:
    from confluent_kafka import Consumer, Producer

    options = {"bootstrap.servers": job.kafka.brokers, "log_level": 0}
    consumer_options = {"group.id": job.group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    consumer, producer = Consumer(options | consumer_options | {"fetch.queue.backoff.ms": 10}), Producer(options)
    consumer.subscribe([job.topics.steps, job.topics.tasks])
    checkpoint_log, checkpoint_time = CheckpointLog(0, {}, 1), time.time()
    while job.remaining_count:
        now = time.time()
        for message in consumer.consume(BATCH_SIZE, 0.1):
            for record in job.process_record(message.value(), now):
                producer.produce(job.topics.alerts, record)
        producer.poll(0)
        if now > checkpoint_time + CHECKPOINT_INTERVAL_S or not job.remaining_count:
            checkpoint = checkpoint_log.begin_checkpoint(job.processor.tables)
            checkpoint.finish_snapshot(job.processor.tables, {})
            for key, chunk in (chunks := checkpoint.build_chunks()).items():
                producer.produce(f"{job.kafka.group}.task-state", chunk, key)
            producer.flush()
            checkpoint_log.commit_checkpoint(checkpoint, list(chunks))
            checkpoint_time = now


def run_faust(job: CurrentJob, state_directory: Path) -> None:
    """As its tutorial uses it: one message at a time, and a table with a row for each task."""
    import asyncio

    import faust

    async def main() -> None:
        settings = {"topic_allow_declare": False, "topic_disable_leader": True, "web_enabled": False}
        app = faust.App(job.group, broker=f"kafka://{job.kafka.brokers}", datadir=str(state_directory), **settings)
        raw = {"key_type": str, "value_type": bytes, "key_serializer": "raw", "value_serializer": "raw"}
        changelog = app.topic(f"{job.kafka.group}.task-state", acks=False, **raw)
        table = app.Table("tasks", changelog_topic=changelog, key_type=str, value_type=bytes)
        alerts, done = app.topic(job.topics.alerts, **raw), asyncio.Event()

        @app.agent(app.topic(job.topics.steps, job.topics.tasks, **raw))
        async def process_events(events):
            async for task_id, value in events.items():
                if task_id not in job.processor.tasks.rows:
                    job.restore_task(task_id, table.get(task_id))
                for record in job.process_record(value, time.time()):
                    await alerts.send(value=record)
                table[task_id] = job.encode_task(task_id)
                if not job.remaining_count:
                    done.set()

        await app.start()
        await done.wait()
        await app.producer.flush()
        os._exit(0)

    asyncio.run(main())


if __name__ == "__main__":
    restart_with_jit()  # as the worker does
    run_job(CurrentJob, lambda path: load_yaml(path, Config), {"bare": run_bare_loop, "faust": run_faust})
