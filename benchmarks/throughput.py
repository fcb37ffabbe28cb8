"""Events per CPU second of a worker and of other engines, on one backlog: `python -m benchmarks.throughput`.

CPU time is the whole process's, from the first tenth of the backlog until it has checkpointed and exited.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from confluent_kafka import Producer

from benchmarks.workloads import CONFIG, generate_realistic_events, repeat_recorded_events
from haltwire.common.kafka import build_client_options
from tests.support.kafka import REAL_BROKERS, KafkaCluster, create_test_cluster

ENGINES = {
    "haltwire": [],
    "bare": [sys.executable, "-m", "benchmarks.baselines"],
    "faust": [sys.executable, "-m", "benchmarks.baselines"],
    # Run as a script, so that the checkout's haltwire package does not shadow the release's.
    "bytewax": [".venv-bytewax/bin/python", "benchmarks/peers.py"],
    "pathway": [".venv-pathway/bin/python", "benchmarks/peers.py"],
    "quix": [".venv-quix/bin/python", "benchmarks/peers.py"],
}


def produce_events(kafka: KafkaCluster, lines: list[bytes], partitioner: str = "consistent_random") -> None:
    # Compressed, since the embedded broker keeps 5 MB of a partition.
    options = {"compression.type": "zstd", "linger.ms": 100, "batch.size": 500_000, "partitioner": partitioner}
    producer = Producer(build_client_options(kafka.settings) | options | {"queue.buffering.max.messages": 0})
    for line in lines:
        event = json.loads(line)
        producer.produce(kafka.topics.steps if "action" in event else kafka.topics.tasks, line, event["task_id"])
    producer.flush()


def wait_for_resource_usage(process: subprocess.Popen[bytes]) -> tuple[float, int]:
    """Wait for `process` to exit, and return its CPU seconds and peak resident bytes."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        raise SystemExit(f"{process.args} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def measure_worker(kafka: KafkaCluster, event_count: int, config: dict[str, object] = CONFIG) -> float:
    worker = kafka.start_worker(config)
    with httpx.Client(base_url=worker.url, trust_env=False, timeout=60) as http:

        def read_counters() -> tuple[float, float]:
            values = dict(line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines() if line[:1] != "#")
            return float(values["process_cpu_seconds_total"]), float(values["haltwire_events_total"])

        while (warm_counters := read_counters())[1] < event_count / 10:
            time.sleep(0.05)
        while read_counters()[1] < event_count:
            time.sleep(0.25)
    worker.process.terminate()
    cpu, _ = wait_for_resource_usage(worker.process)
    worker.log_path.write_text("")
    return (event_count - warm_counters[1]) / (cpu - warm_counters[0])


def measure_engine(engine: str, kafka: KafkaCluster, event_count: int, directory: Path) -> float:
    command = [*ENGINES[engine], engine, kafka.write_config_file(CONFIG), str(event_count), directory]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    warm_cpu, remaining_count = map(float, process.stdout.readline().split())
    return remaining_count / (wait_for_resource_usage(process)[0] - warm_cpu)


def measure_throughput(engine: str, lines: list[bytes], partitioner: str = "consistent_random") -> float:
    with tempfile.TemporaryDirectory() as directory, create_test_cluster(Path(directory)) as kafka:
        produce_events(kafka, lines, partitioner)
        return (
            measure_worker(kafka, len(lines))
            if engine == "haltwire"
            else measure_engine(engine, kafka, len(lines), Path(directory))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000 if REAL_BROKERS else 300_000)
    parser.add_argument("--rounds", type=int, default=3)
    # Quix Streams must create topics, which the embedded broker cannot. Plain Faust needs fewer events.
    default_engines = ["haltwire", "bare", "bytewax", "pathway", *(["quix"] if REAL_BROKERS else [])]
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=default_engines)
    parser.add_argument("--open-tasks", type=int, default=1000)
    parser.add_argument("--result-bytes", type=int, default=60)
    parser.add_argument("--recorded", type=Path, help="a gzipped event file to repeat instead")
    parser.add_argument("--partitioner", default="consistent_random")
    args = parser.parse_args()
    source = (
        repeat_recorded_events(args.recorded, args.events)
        if args.recorded
        else generate_realistic_events(args.events, args.open_tasks, args.result_bytes)
    )
    lines = list(source)
    broker = "Apache Kafka" if REAL_BROKERS else "the embedded broker"
    print(f"{len(lines):,} events of {sum(map(len, lines)) // len(lines)} bytes on {broker}")
    rounds = [
        {engine: measure_throughput(engine, lines, args.partitioner) for engine in args.engines}
        for _ in range(args.rounds)
    ]
    rates = {engine: statistics.median(round_rates[engine] for round_rates in rounds) for engine in args.engines}
    for engine, rate in rates.items():
        ratio = (
            f"haltwire is {rates['haltwire'] / rate:5.2f}× this" if engine != "haltwire" and "haltwire" in rates else ""
        )
        formatted_rates = ", ".join(f"{round_rates[engine]:,.0f}" for round_rates in rounds)
        print(f"{engine:<10}{rate:>10,.0f} events per CPU second ({formatted_rates})   {ratio}")


if __name__ == "__main__":
    main()
