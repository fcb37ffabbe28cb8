"""Draws HALTWIRE_TEST_FAULTS faults from the seed HALTWIRE_TEST_SEED, and checks three invariants after each.

Faults that change topics need a real broker (HALTWIRE_TEST_BROKERS), whose outage is the shell command in
HALTWIRE_TEST_RESTART_BROKER.
"""

import os
import random
import time
from contextlib import ExitStack

from tests.chaos.deployment import Deployment
from tests.chaos.faults import Faults
from tests.chaos.healthy_agents import HealthyAgents
from tests.chaos.resources import check_usage_is_flat, read_resource_usage
from tests.support.broker_process import start_broker_process
from tests.support.kafka import REAL_BROKERS, KafkaCluster

FAULT_COUNT = int(os.environ["HALTWIRE_TEST_FAULTS"])
SEED = int(os.environ.get("HALTWIRE_TEST_SEED", "1"))


def test_invariants_hold_after_every_fault_and_memory_is_flat(tmp_path):
    with ExitStack() as cleanup:
        broker_process, brokers = (None, REAL_BROKERS) if REAL_BROKERS else start_broker_process(cleanup)
        deployment, rng = Deployment(KafkaCluster(brokers, tmp_path, cleanup)), random.Random(SEED)
        cleanup.enter_context(HealthyAgents(deployment.kafka, deployment.list_worker_urls))
        faults, samples = Faults(deployment, rng, broker_process), []
        schedule = rng.sample((faults.list_available() * FAULT_COUNT)[:FAULT_COUNT], FAULT_COUNT)
        for number, fault in enumerate(schedule, 1):
            print(f"fault {number}: {fault.__name__}", end=" ", flush=True)
            started_at = time.monotonic()
            running_tasks = deployment.start_tasks()  # some of their events are not yet checkpointed
            lost_topics = faults.inject_fault(fault)
            deployment.end_tasks(running_tasks)
            is_exact = deployment.check_spend(lost_topics)
            deployment.check_commands()
            deployment.check_healthy_tasks()
            samples.append(read_resource_usage(deployment.workers[0].process.pid, deployment.count_partitions()))
            spend = "exact" if is_exact else "incomplete"
            print(*lost_topics, f"spend {spend}, {samples[-1]}, {time.monotonic() - started_at:.0f} s")
        deployment.check_silent_tasks()
        check_usage_is_flat(samples)
