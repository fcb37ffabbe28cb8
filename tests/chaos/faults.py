"""The faults. Each returns the topics for which `input_lost` must fire, or None if nothing may be lost."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager

from tests.chaos.deployment import STALL_TIMEOUT_S
from tests.support.programs import wait_until
from tests.support.topic_admin import TopicAdmin

RESTART_BROKER = os.environ.get("HALTWIRE_TEST_RESTART_BROKER")
_OUTAGE_S = STALL_TIMEOUT_S + 3
"""The duration of a fault, not a wait for its effect: longer than a stall timeout and than the session timeout."""


@contextmanager
def suspend_processes(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


class Faults:
    """`broker_process` is the embedded broker's, or None for a real broker."""

    def __init__(self, deployment, rng, broker_process):
        self._deployment, self._rng, self._broker_process = deployment, rng, broker_process
        self._kafka, self._topics = deployment.kafka, deployment.kafka.topics
        self._admin = None if broker_process else TopicAdmin(self._kafka)

    def list_available(self):
        faults = [
            self.kill_worker,
            self.replace_worker,
            self.suspend_worker,
            self.suspend_all_workers,
            self.change_configuration,
            self.produce_oversized_records,
        ]
        if self._broker_process or RESTART_BROKER:
            faults.append(self.interrupt_broker)
        if self._admin:
            faults += [
                self.lose_state_topic,
                self.recreate_topic,
                self.refill_topic_while_workers_are_suspended,
                self.delete_unread_records,
                self.add_partitions,
                self.hold_transaction_open,
            ]
        return faults

    def inject_fault(self, fault):
        self._restart_counts = list(map(_count_restarts, self._deployment.workers))
        return fault() or []

    def kill_worker(self):
        self._deployment.workers.pop().process.kill()
        self._deployment.start_worker()

    def replace_worker(self):
        process = self._deployment.workers.pop().process
        process.terminate()
        assert process.wait(60) == 0
        self._deployment.start_worker()

    def suspend_worker(self):
        with suspend_processes([self._rng.choice(self._deployment.workers).process]):
            self._deployment.produce_batch()
            time.sleep(_OUTAGE_S)

    def suspend_all_workers(self):
        with self._suspend_workers():
            self._deployment.produce_batch()
            time.sleep(_OUTAGE_S)

    def interrupt_broker(self):
        if self._broker_process:
            with suspend_processes([self._broker_process]):
                time.sleep(_OUTAGE_S)
        else:
            subprocess.run(RESTART_BROKER, shell=True, check=True)

    def change_configuration(self):
        deployment, choose = self._deployment, self._rng.choice
        edits = {"limit_usd": choose([1, 1.5]), "action": choose(["drain", "halt"]), "enforce": choose([1, 1, 0]) > 0}
        deployment.budget = choose([None, *[{"name": "team", "per": "day", "by": ["team"], **edits}] * 4])
        for worker in deployment.workers:
            worker.config_path.write_text(json.dumps({"kafka": self._kafka.section, **deployment.build_config()}))

    def produce_oversized_records(self):
        task_ids = [f"large-{self._rng.getrandbits(32)}" for _ in range(8)]
        # Masking writes each 1e15 in full. Most of these tasks belong to another partition, and so are masked.
        template = (
            '{"task_id":"%s","action":"a","cost_usd":0.01,"args":{"password":"x","n":[' + "1e15," * 90_000 + "0]}}"
        )
        self._kafka.produce_events([(template % task_id).encode() for task_id in task_ids])
        self._kafka.produce_events([{"task_id": task_id, "outcome": "success"} for task_id in task_ids])
        self._deployment.add_expected_spend(len(task_ids))
        self._kafka.produce_events([{"type": "ack", "task_id": "large", "command_id": "x" * 510_000}, b"x" * 900_000])

    def lose_state_topic(self):
        self._admin.delete_topic(topic := self._rng.choice(list(self._topics.state.values())))
        return [topic]

    def recreate_topic(self):
        topics = self._topics
        inputs = [topics.steps, topics.tasks, topics.forwarded, topics.fleet, topics.delivery]
        self._admin.recreate_topic(topic := self._rng.choice([*inputs, topics.control, topics.status]))
        self._wait_for_restart()
        self._deployment.reopen_status_store()
        return None if topic == topics.status else [topic]

    def refill_topic_while_workers_are_suspended(self):
        with self._suspend_workers():
            self._admin.recreate_topic(topic := self._rng.choice([self._topics.steps, self._topics.tasks]))
            for _ in range(3):
                self._deployment.produce_batch()
        self._wait_for_restart()
        return [topic]

    def delete_unread_records(self):
        with self._suspend_workers():
            for _ in range(2):  # the first may answer a fetch that is in flight
                self._deployment.produce_batch()
            self._admin.delete_records(topic := self._rng.choice([self._topics.steps, self._topics.tasks]))
        return [topic]

    def add_partitions(self):
        topics = self._topics
        names = [topics.steps, topics.tasks, topics.forwarded, topics.state["task"]][: self._rng.choice([1, 2, 4])]
        self._admin.add_partitions(names, self._admin.count_partitions(topics.steps) + 1)
        self._wait_for_restart()

    def hold_transaction_open(self):
        producer = self._admin.open_transaction(self._topics.steps)
        self._deployment.produce_batch()
        time.sleep(_OUTAGE_S)
        assert sum(stage["lag"] for stage in self._deployment.get_status()["stages"]) > 100
        self._rng.choice([producer.commit_transaction, producer.abort_transaction])(60)

    def _suspend_workers(self):
        return suspend_processes([worker.process for worker in self._deployment.workers])

    def _wait_for_restart(self):
        for worker, count in zip(self._deployment.workers, self._restart_counts, strict=True):
            wait_until(lambda worker=worker, count=count: _count_restarts(worker) > count, 90, "the stages to restart")


def _count_restarts(worker):
    return worker.log.count("restarting the stages")
