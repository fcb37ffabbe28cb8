"""Fault injection: worker processes are killed, suspended and replaced under load, and the output must match replay.

HALTWIRE_TEST_FAULTS sets the number of faults, and HALTWIRE_TEST_SEED the random seed. If HALTWIRE_TEST_RESTART_BROKER
is set to a shell command, the faults include broker restarts.
"""

import os
import random
import signal
import subprocess
import sys

from tests.support.fleets import (
    build_fleet_config,
    compute_expected,
    find_unresolved_alerts,
    generate_fleet_events,
    normalize_records,
)
from tests.support.outcome import read_daily_spend, read_output_records, read_progress, wait_for_events
from tests.support.programs import wait_until

FAULT_COUNT = int(os.environ.get("HALTWIRE_TEST_FAULTS", "4"))
SEED = int(os.environ.get("HALTWIRE_TEST_SEED", "1"))
RESTART_BROKER = os.environ.get("HALTWIRE_TEST_RESTART_BROKER")

# A worker that restores its state but not its offsets, as can happen if the two are committed separately.
WORKER_WITHOUT_OFFSETS = """
import sys
from haltwire.cli.main import main
from haltwire.streams.runtime.checkpoints import CheckpointLog
restore = CheckpointLog.restore_tables
CheckpointLog.restore_tables = lambda *arguments: restore(*arguments) and {}
sys.exit(main())
"""


class FaultInjector:
    def __init__(self, kafka, fault_count, **options):
        self.kafka, self.rng, self.store = kafka, random.Random(SEED), kafka.open_status_store()
        self.config = build_fleet_config(day_limit_usd=4 * fault_count)
        self.events = generate_fleet_events(SEED, task_count=250 * fault_count)
        self.sent_count, self.batch_size = 0, len(self.events) // (3 * fault_count + 1)
        self.start_worker = lambda: kafka.start_worker(self.config, wait=False, **options)
        self.workers = [self.start_worker(), self.start_worker()]

    def produce_events(self, count):
        events, self.sent_count = self.events[self.sent_count : self.sent_count + count], self.sent_count + count
        # Half of the task trees use a different partitioner, so their events must be repartitioned.
        for partitioner, parity in (("consistent_random", 0), ("murmur2_random", 1)):
            tree_events = [event for event in events if int(event["task_id"].split("-")[2]) % 2 == parity]
            self.kafka.produce_events(tree_events, partitioner=partitioner)

    def read_owner_pids(self):
        return {int(progress.worker.rpartition(":")[2]) for progress in read_progress(self.store)}

    def inject_fault(self, fault):
        # Produce around the fault, so that some processed events are not yet checkpointed.
        self.produce_events(self.batch_size)
        wait_until(
            lambda: self.read_owner_pids() == {worker.process.pid for worker in self.workers}, 90, "a stable group"
        )
        target = self.workers.pop(self.rng.randrange(len(self.workers)))
        previous_count = target.get_metric("haltwire_events_total")
        self.produce_events(self.batch_size)
        if self.rng.random() < 0.7:
            wait_until(
                lambda: target.get_metric("haltwire_events_total") > previous_count,
                description="the target to process events",
            )
        print("fault:", fault.__name__)
        fault(target)
        self.produce_events(self.batch_size)

    def kill_worker(self, target):
        target.process.kill()
        self.workers.append(self.start_worker())

    def replace_worker(self, target):
        target.process.terminate()
        assert target.process.wait(60) == 0
        self.workers.append(self.start_worker())

    def suspend_worker(self, target):
        target.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: target.process.pid not in self.read_owner_pids(), 90, "its partitions to be reassigned")
        target.process.send_signal(signal.SIGCONT)
        self.workers.append(target)

    def restart_broker(self, target):
        subprocess.run(RESTART_BROKER, shell=True, check=True)
        self.workers.append(target)

    def produce_remaining_and_wait(self):
        self.produce_events(len(self.events))
        wait_for_events(self.store, len(self.events))


def test_workers_under_fault_injection_match_replay(kafka):
    injector = FaultInjector(kafka, FAULT_COUNT)
    fault_types = [
        injector.kill_worker,
        injector.suspend_worker,
        injector.replace_worker,
        injector.restart_broker if RESTART_BROKER else injector.kill_worker,
    ]
    for fault in injector.rng.sample((fault_types * FAULT_COUNT)[:FAULT_COUNT], FAULT_COUNT):
        injector.inject_fault(fault)
    injector.produce_remaining_and_wait()

    records, spend_usd = compute_expected(injector.events, injector.config)
    assert {"halt", "drain", "loop", "stall", "false_success"} <= {name for name, *_ in normalize_records(records)}
    wait_until(lambda: read_daily_spend(injector.store) == spend_usd, description=f"spend to be {spend_usd}")
    assert sum(progress.events for progress in read_progress(injector.store)) == len(injector.events)
    assert normalize_records(read_output_records(kafka)) == normalize_records(records)
    assert not find_unresolved_alerts(read_output_records(kafka))
    assert all(worker.get_status_code("/healthz") == 200 for worker in injector.workers)


def test_worker_that_ignores_checkpointed_offsets_double_counts_spend_after_a_crash(kafka):
    config, events, store = build_fleet_config(), generate_fleet_events(SEED, task_count=50), kafka.open_status_store()
    command = (sys.executable, "-c", WORKER_WITHOUT_OFFSETS)
    kafka.produce_events(events)
    worker = kafka.start_worker(config, command=command)
    wait_for_events(store, len(events))
    (expected_usd,) = compute_expected(events, config)[1].values()
    assert list(read_daily_spend(store).values()) == [expected_usd]

    worker.kill()
    kafka.start_worker(config, command=command)
    wait_until(
        lambda: sum(read_daily_spend(store).values()) > expected_usd * 1.1, description="the spend to be overcounted"
    )
