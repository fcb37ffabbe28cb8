"""A Kafka cluster with separate topics for each test, and worker processes that connect to it.

It uses the embedded broker unless HALTWIRE_TEST_BROKERS is set.
"""

import json
import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

import httpx
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from haltwire.common.kafka import build_client_options
from haltwire.schemas.config import Config
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.embedded import run_embedded_broker
from haltwire.streams.kafka.status_store import KafkaStatusStore
from haltwire.streams.kafka.topics import prepare_topics
from tests.support.programs import HALTWIRE, wait_until

REAL_BROKERS = os.environ.get("HALTWIRE_TEST_BROKERS")


@contextmanager
def create_test_cluster(directory):
    with ExitStack() as cleanup:
        yield KafkaCluster(REAL_BROKERS or cleanup.enter_context(run_embedded_broker()), directory, cleanup)


class KafkaCluster:
    def __init__(self, brokers, directory, cleanup):
        name = f"test-{uuid.uuid4().hex[:8]}"
        topics = {key: f"{name}-agent.{key}" for key in ("steps", "tasks", "alerts", "control", "dead_letters")}
        self.section = {"brokers": brokers, "group": name, "topics": topics, "session_timeout": "6s"}
        """The `kafka:` section of a configuration file."""
        self.settings = Kafka.model_validate(self.section)
        self.topics = prepare_topics(Config(kafka=self.settings))
        self._directory, self._cleanup = directory, cleanup
        self._producers = {}

    def produce_events(self, events, key=lambda event: event.get("root_id") or event["task_id"], **options):
        """Produce a dict as JSON to the topic of its event type, and bytes unchanged to the steps topic."""
        producer = self._producers.get(str(options))
        if producer is None:
            settings = {"enable.idempotence": True, "compression.type": "lz4", "log_level": 0, **options}
            producer = self._producers[str(options)] = Producer(build_client_options(self.settings) | settings)
        for event in events:
            if isinstance(event, bytes):
                producer.produce(self.topics.steps, event, partition=0)
                continue
            record_key, timestamp_ms = key(event), int(event.get("kafka_time", 0) * 1000)
            topic = self.topics.steps if event.get("action") else self.topics.tasks
            producer.produce(topic, json.dumps(event), record_key and str(record_key), timestamp=timestamp_ms)
        assert producer.flush(60) == 0

    def reset_producers(self):
        """Call when a topic has been recreated or resized, so that `produce_events` uses its new metadata."""
        self._producers.clear()

    def read_raw(self, topic):
        """Return the key and value of each record currently in `topic`."""
        options = {"group.id": "tests", "enable.auto.commit": False, "enable.partition.eof": True, "log_level": 0}
        consumer = Consumer(build_client_options(self.settings) | options | {"fetch.wait.max.ms": 10})
        pending_partitions = set(consumer.list_topics(topic, 30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in pending_partitions])
        records = []
        while pending_partitions:
            for message in consumer.consume(10_000, 0.02):
                if message.error():
                    pending_partitions.discard(message.partition())
                else:
                    records.append((message.key(), message.value()))
        consumer.close()
        return records

    def read_records(self, topic, **match):
        """Return the JSON records that contain `match`. `topic` is a name or a `TopicCatalog` attribute ("alerts")."""
        records = [json.loads(value) for _, value in self.read_raw(getattr(self.topics, topic, topic)) if value]
        return [record for record in records if match.items() <= record.items()]

    def open_status_store(self):
        """Call `poll_records` on it to bring it up to date."""
        store = KafkaStatusStore(self.settings)
        self._cleanup.callback(store.close)
        store.load_topics()
        return store

    def write_config_file(self, config=None):
        path = self._directory / f"haltwire-{uuid.uuid4().hex[:6]}.yaml"
        path.write_text(json.dumps({"kafka": self.section, **(config or {})}))
        return path

    def start_worker(self, config=None, env=None, wait=True, command=(HALTWIRE,)):
        worker = WorkerProcess(command, self.write_config_file(config), env)
        self._cleanup.callback(worker.kill)
        return worker.wait_until_ready() if wait else worker


class WorkerProcess:
    def __init__(self, command, config_path, env):
        self.config_path, self.log_path = config_path, config_path.with_suffix(".log")
        arguments = [*command, "run", "--config", str(config_path), "--listen", "127.0.0.1:0"]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(arguments, stdout=log, stderr=log, env={**os.environ, **(env or {})})

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def url(self):
        def find_urls():
            assert self.process.poll() is None, self.log
            return [line.split()[1] for line in self.log.splitlines() if line.startswith("Console: ")]

        return wait_until(find_urls, description="the worker's URL")[0]

    def get_status_code(self, path):
        with suppress(httpx.TransportError):
            return httpx.get(self.url + path, trust_env=False).status_code

    def get_metric(self, name):
        lines = httpx.get(self.url + "/metrics", trust_env=False, timeout=30).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def wait_until_ready(self):
        wait_until(lambda: self.get_status_code("/readyz") == 200, 90, description="the worker to be ready")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        print(self.log, end="")  # pytest shows it if the test failed
