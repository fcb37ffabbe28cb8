"""Bytewax, Pathway and Quix Streams running the task core of haltwire 0.1.0, each on its newest supported Python.

The haltwire names here are those of that release, which `benchmarks/run` installs beside each engine.
"""

import time
from datetime import UTC, timedelta
from pathlib import Path

from engine_job import CHECKPOINT_INTERVAL_S, EngineJob, run_job

from haltwire.detection.detector import Context
from haltwire.detection.task import Task
from haltwire.detection.task_core import TaskCore
from haltwire.schemas.config import Config
from haltwire.schemas.events import event_time, parse_event
from haltwire.schemas.yaml_file import load_yaml
from haltwire.streams.encoding import decoder, encode


class ReleaseJob(EngineJob):
    def __init__(self, config: Config, engine: str, event_count: int) -> None:
        super().__init__(config, engine, event_count)
        self.context = Context(config)
        self.processor = TaskCore(self.context)

    def process_record(self, value: bytes, now: float) -> list[bytes]:
        event, output = parse_event(value), self.context.findings
        self.processor.observe(event, event_time(event, UTC, now, now), now)
        if self.count_event():
            self.processor.deadlines.advance(now)
            output.notes += filter(None, [self.processor.spend.ledger.report()])
        if not (output.records or output.notes):
            return []
        records = [encode(record) for record in (*output.records, *output.notes)]
        output.records.clear()
        output.notes.clear()
        return records

    def encode_task(self, task_id: str) -> bytes:
        return encode(self.processor.tasks.rows[task_id])

    def restore_task(self, task_id: str, stored: bytes | None) -> None:
        if stored:
            self.processor.tasks.rows[task_id] = decoder(Task).decode(stored)


def run_bytewax(job: ReleaseJob, state_directory: Path) -> None:
    import bytewax.operators as op
    from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
    from bytewax.dataflow import Dataflow
    from bytewax.recovery import RecoveryConfig, init_db_dir
    from bytewax.testing import run_main

    class Logic(op.StatefulBatchLogic):
        task_id = ""

        def __init__(self, state):
            if state:
                self.task_id = state[0]
                job.restore_task(*state)

        def on_batch(self, messages):
            self.task_id, now = messages[0].key.decode(), time.time()
            records = [record for message in messages for record in job.process_record(message.value, now)]
            return [KafkaSinkMessage(None, record) for record in records], self.RETAIN

        def snapshot(self):
            return self.task_id, job.encode_task(self.task_id)

    brokers, flow = [job.kafka.brokers], Dataflow("tasks")
    source = KafkaSource(
        brokers,
        [job.topics.steps, job.topics.tasks],
        tail=False,
        add_config={"fetch.queue.backoff.ms": "10", "log_level": "0"},
    )
    keyed = op.key_on("key", op.input("events", flow, source), lambda message: message.key.decode())
    op.output(
        "alerts", op.key_rm("unkey", op.stateful_batch("core", keyed, Logic)), KafkaSink(brokers, job.topics.alerts)
    )
    init_db_dir(state_directory, 1)
    run_main(
        flow, epoch_interval=timedelta(seconds=CHECKPOINT_INTERVAL_S), recovery_config=RecoveryConfig(state_directory)
    )


def run_pathway(job: ReleaseJob, state_directory: Path) -> None:
    """Snapshots of operator state need a licence key, so Pathway logs its input, and replays that after a restart.

    Tasks are therefore never encoded, which favours Pathway. Without a key it sends no telemetry.
    """
    import pathway as pw

    pw.set_license_key(None)
    options = {"bootstrap.servers": job.kafka.brokers, "log_level": "0"}
    steps, tasks = (
        pw.io.kafka.read(
            options | {"group.id": job.group, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": "10"},
            topic,
            name=topic,
            mode="static",
            autogenerate_key=True,
            with_metadata=True,
            max_backlog_size=10_000,  # or it would read the whole backlog before the measurement starts
        )
        for topic in (job.topics.steps, job.topics.tasks)
    )

    @pw.reducers.stateful_many
    def process_rows(_, rows):
        now, ordered_rows = time.time(), sorted(row for row, _ in rows)  # a batch is not in offset order
        return tuple(record for _, value in ordered_rows for record in job.process_record(value, now))

    pw.universes.promise_are_pairwise_disjoint(steps, tasks)
    events = steps.concat(tasks)
    records = pw.declare_type(list[bytes], process_rows(events["_metadata"]["offset"].as_int(), events.data))
    output = events.groupby(events.key).reduce(records=records).flatten(pw.this.records)
    pw.io.kafka.write(output, options, job.topics.alerts, format="raw")
    backend = pw.persistence.Backend.filesystem(state_directory / "pathway")
    pw.run(
        monitoring_level=pw.MonitoringLevel.NONE,
        default_logging=False,
        persistence_config=pw.persistence.Config(backend, snapshot_interval_ms=CHECKPOINT_INTERVAL_S * 1000),
    )


def run_quix(job: ReleaseJob, state_directory: Path) -> None:
    from quixstreams import Application

    app = Application(
        job.kafka.brokers,
        consumer_group=job.group,
        auto_offset_reset="earliest",
        commit_interval=CHECKPOINT_INTERVAL_S,
        state_dir=state_directory,
        loglevel="ERROR",
        consumer_extra_config={"fetch.queue.backoff.ms": 10, "log_level": 0},
    )

    def process_value(value, key, timestamp, headers, state):
        if key not in job.processor.tasks.rows:
            job.restore_task(key, state.get_bytes("task"))
        records = job.process_record(value, timestamp / 1000)
        state.set_bytes("task", job.encode_task(key))
        if not job.remaining_count:
            app.stop()
        return records

    steps, tasks = (
        app.dataframe(app.topic(name, key_deserializer="str", value_deserializer="bytes"))
        for name in (job.topics.steps, job.topics.tasks)
    )
    alerts = app.topic(job.topics.alerts, key_serializer="str", value_serializer="bytes")
    steps.concat(tasks).apply(process_value, stateful=True, metadata=True, expand=True).to_topic(alerts)
    app.run()


if __name__ == "__main__":
    engines = {"bytewax": run_bytewax, "pathway": run_pathway, "quix": run_quix}
    run_job(ReleaseJob, lambda path: load_yaml(path, Config), engines)
