"""The CPU time for each event with 20 rules against none: of a worker, and of its task and fleet stages alone."""

import argparse
import gc
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from statistics import median

from benchmarks.throughput import measure_worker, produce_events
from benchmarks.workloads import CONFIG, EVENT_INTERVAL_S, generate_realistic_events
from haltwire.cli.jit import restart_with_jit
from tests.support.kafka import create_test_cluster
from tests.support.stages import InMemoryStages

STEP_RULES = [
    ['action="bash"', 'args.command=~".*rm -rf.*"'],
    ['action="bash"', 'args.command=~".*git push.*--force.*"'],
    ['action="sql"', 'args.query=~"(?i).*drop table.*"'],
    ['action="refund"', "args.amount>500"],
    ['action=~"delete_.*"', 'team="retail"'],
    ['action="type"', 'args.text=~".*password.*"'],
    ['action="click"', 'target=~"#(buy|pay).*"', 'task_type!="checkout"'],
    ['action="scroll"', "args.index>100"],
    ['action="extract"', 'result=~".*captcha.*"'],
    ['task_type="checkout"', 'url=~".*/admin/.*"'],
    ['model=~"o1.*"', 'team="travel"'],
    ["duration_s>120"],
]
WINDOW_RULES = [
    {"by": ["action"], "over": "5m", "measure": "error_rate", "above": 0.2, "min_steps": 10},
    {"by": ["site"], "over": "10m", "measure": "error_rate", "above": 0.5, "matchers": ['action="extract"']},
    {"over": "5m", "measure": "cost_usd", "above": 100_000},
    {"by": ["team"], "over": "1h", "measure": "tokens", "above": 10**12},
    {"by": ["model"], "over": "10m", "measure": "p95_duration_s", "above": 20, "matchers": ['model!=""']},
    {"by": ["agent"], "over": "10m", "measure": "p50_duration_s", "above": 10, "matchers": ['action="click"']},
    {"over": "1h", "above": 20, "matchers": ['action="refund"']},
    {"over": "15m", "below": 1, "matchers": ['task_type="checkout"']},
]
RULES = [
    {"name": f"rule_{index}", **rule}
    for index, rule in enumerate([*({"matchers": matchers} for matchers in STEP_RULES), *WINDOW_RULES])
]
BATCH_SIZE = 1000
_BATCH_DURATION_S = 0.06  # longer than the reorder buffer holds a step


def measure_worker_times(lines: list[bytes], configs: Sequence[dict[str, object]]) -> list[float]:
    """Return a worker's CPU seconds for each event with each of `configs`."""
    times_s = []
    for config in configs:
        with tempfile.TemporaryDirectory() as directory, create_test_cluster(Path(directory)) as kafka:
            produce_events(kafka, lines)
            times_s.append(1 / measure_worker(kafka, len(lines), config))
    return times_s


def measure_stage_times(lines: list[bytes], configs: Sequence[dict[str, object]]) -> list[float]:
    """Return the CPU seconds for each event with each of `configs`.

    They take turns batch by batch, in rotating order, so that other load and warm caches affect them alike.
    """
    start_time = time.time() - len(lines) * EVENT_INTERVAL_S
    pipelines = [InMemoryStages(config, start_time, partition_count=1) for config in configs]
    cpu_times_s, indexes = [0.0] * len(configs), deque(range(len(configs)))
    for batch in batched(lines, BATCH_SIZE, strict=False):
        indexes.rotate()
        for index in indexes:
            stages = pipelines[index]
            stages.now += BATCH_SIZE * EVENT_INTERVAL_S - _BATCH_DURATION_S
            for line in batch:
                stages.publisher.send_bytes(
                    stages.topics.steps if b'"step"' in line else stages.topics.tasks, None, line, 0
                )
            started_at = time.process_time()
            stages.run_rounds(seconds=_BATCH_DURATION_S, rounds=2)
            cpu_times_s[index] += time.process_time() - started_at
    return [cpu_time_s / len(lines) for cpu_time_s in cpu_times_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=400_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    restart_with_jit()  # this and the threshold are as in a worker
    gc.set_threshold(10_000, 1, 3000)
    configs = [CONFIG, CONFIG | {"rules": RULES}]
    print(f"{'µs for each event':<20}{'No rules':>10}{f'{len(RULES)} rules':>10}")
    for name, measure_times in (("Worker", measure_worker_times), ("Stages alone", measure_stage_times)):
        rounds = [measure_times(list(generate_realistic_events(args.events)), configs) for _ in range(args.rounds)]
        without_s, with_s = (median(times) for times in zip(*rounds, strict=True))
        print(f"{name:<20}{without_s * 1e6:>10.2f}{with_s * 1e6:>10.2f}{with_s / without_s:>8.2f}×")


if __name__ == "__main__":
    main()
