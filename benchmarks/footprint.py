"""A worker's memory for each open task, its caps, and its CPU when idle: `python -m benchmarks.footprint`."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.throughput import produce_events
from benchmarks.workloads import CONFIG, generate_realistic_events
from tests.support.kafka import REAL_BROKERS, KafkaCluster, WorkerProcess, create_test_cluster
from tests.support.outcome import wait_for_events

EVENT_COUNT = 1_000_000 if REAL_BROKERS else 200_000
_CHUNK_SIZE = 20_000


@contextmanager
def run_worker(config: dict) -> Iterator[tuple[KafkaCluster, WorkerProcess]]:
    with tempfile.TemporaryDirectory() as directory, create_test_cluster(Path(directory)) as kafka:
        worker = kafka.start_worker(config)
        yield kafka, worker
        worker.log_path.write_text("")


def measure_memory_growth(lines: Iterable[bytes], config: dict = CONFIG) -> float:
    """Return the growth in a worker's resident bytes. `lines` are sent in chunks, to avoid a backlog."""
    lines = list(lines)
    with run_worker(config) as (kafka, worker):
        initial_value = worker.get_metric("process_resident_memory_bytes")
        for offset in range(0, len(lines), _CHUNK_SIZE):
            produce_events(kafka, lines[offset : offset + _CHUNK_SIZE])
            while worker.get_metric("haltwire_events_total") < offset:
                time.sleep(0.05)
        wait_for_events(kafka.open_status_store(), len(lines), timeout=300)
        return worker.get_metric("process_resident_memory_bytes") - initial_value


def measure_cpu_share(events_per_second: int, seconds: int = 30) -> float:
    """Return the fraction of a core that a worker uses, once it has started."""
    with run_worker(CONFIG) as (kafka, worker):
        time.sleep(5)
        initial_value, started_at = worker.get_metric("process_cpu_seconds_total"), time.monotonic()
        for line in generate_realistic_events(events_per_second * seconds, open_tasks=10):
            kafka.produce_events([json.loads(line)])
            time.sleep(1 / events_per_second)
        time.sleep(max(0, started_at + seconds - time.monotonic()))
        return (worker.get_metric("process_cpu_seconds_total") - initial_value) / (time.monotonic() - started_at)


def print_memory_growth() -> None:
    task_count = EVENT_COUNT // 10
    growth_bytes = measure_memory_growth(generate_realistic_events(EVENT_COUNT * 7 // 10, open_tasks=task_count))
    print(f"{task_count:,} open tasks: {growth_bytes / task_count / 1000:.1f} KB each")
    step = {"task_id": "long", "action": "click", "cost_usd": 1e-6}
    steps = (step | {"id": index, "target": f"#{index}", "result": f"row {index}"} for index in range(EVENT_COUNT))
    growth_bytes = measure_memory_growth(json.dumps(step).encode() for step in steps)
    print(f"one task of {EVENT_COUNT:,} steps: {growth_bytes / 1e6:.0f} MB")
    by_user = {"budgets": [{"name": "user", "per": "day", "by": ["user"], "limit_usd": 5}]}
    ends = (
        {"task_id": f"t{index}", "outcome": "success", "cost_usd": 0.01, "labels": {"user": f"u{index}"}}
        for index in range(EVENT_COUNT)
    )
    growth_bytes = measure_memory_growth((json.dumps(end).encode() for end in ends), by_user)
    print(f"{EVENT_COUNT:,} ended tasks, each with a label value and a budget of its own: {growth_bytes / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cpu", "memory"])
    args = parser.parse_args()
    if args.only != "memory":
        print(f"idle: {measure_cpu_share(0):.2%} of a core")
        print(f"10 events a second: {measure_cpu_share(10):.2%} of a core")
    if args.only != "cpu":
        print_memory_growth()


if __name__ == "__main__":
    main()
