"""Many budgets over many customers: the CPU time for each event, the pause of a reload, and a 30-day spend query."""

import argparse
import asyncio
import gc
import json
import random
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path
from statistics import median

from benchmarks.rules import measure_stage_times
from benchmarks.workloads import generate_realistic_events
from haltwire.detection.detector import DetectionContext
from haltwire.detection.spend.history import SpendHistory
from haltwire.detection.spend.ledger import build_spend_key
from haltwire.detection.task_processor import TaskProcessor
from haltwire.operations.spend_queries import query_spend
from haltwire.schemas.api.spend import SpendQuery
from haltwire.schemas.config import Config
from haltwire.streams.kafka.publisher import Publisher
from tests.support.kafka import REAL_BROKERS, create_test_cluster
from tests.support.stages import InMemoryStages

CUSTOMER_COUNT = 50_000
PARTITION_COUNT = 4
RELOAD_ROUNDS = 30
"""Enough for the fleet stage to add all stored spend to the new budgets."""
TEAMS = [f"team-{index}" for index in range(12)]
PERIODS = ("hour", "day", "week", "month")
ONE_BUDGET = [{"per": "day", "by": ["customer"], "limit_usd": 5}]
BUDGET_SETS = {
    "20 by customer, per day": [{"per": "day", "by": ["customer"], "limit_usd": 5 + index} for index in range(20)],
    "20 by customer, in all four periods": [
        {"per": PERIODS[index % 4], "by": ["customer"], "limit_usd": 5 + index} for index in range(20)
    ],
    "20 by customer, team, model and task": [
        *ONE_BUDGET,
        {
            "per": "month",
            "by": ["customer"],
            "limit_usd": 100,
            "overrides": [{"match": {"customer": "c1"}, "limit_usd": 900}],
        },
        *({"per": "day", "match": {"team": team}, "limit_usd": 10**5} for team in TEAMS),
        *({"per": per, "limit_usd": 10**6} for per in PERIODS),
        {"per": "day", "by": ["model"], "limit_tokens": 10**12},
        {"per": "task", "limit_usd": 2},
    ],
}


def build_config(budgets: list[dict[str, object]]) -> dict[str, object]:
    return {"budgets": [{"name": f"budget-{index}", **budget} for index, budget in enumerate(budgets)]}


def get_labels(customer_index: int) -> dict[str, str]:
    return {"customer": f"c{customer_index}", "team": TEAMS[customer_index % len(TEAMS)]}


def generate_customer_events(event_count: int) -> Iterator[bytes]:
    """The realistic workload, in which each task belongs to the next customer."""
    task_count = 0
    for line in generate_realistic_events(event_count):
        if b'"start"' in line:
            task_count += 1
            line = json.dumps(json.loads(line) | {"labels": get_labels(task_count % CUSTOMER_COUNT)}).encode()
        yield line


def measure_reload(budgets: list[dict[str, object]]) -> tuple[float, float]:
    """Return the longest pause, in CPU seconds, after a limit is edited and after the budgets replace `ONE_BUDGET`."""
    stages = InMemoryStages(build_config(ONE_BUDGET) | {"spend": {"labels": ["team"]}}, time.time(), PARTITION_COUNT)
    for indexes in batched(range(CUSTOMER_COUNT), 5000, strict=False):
        stages.produce_events(
            {"task_id": f"t{index}", "outcome": "success", "cost_usd": 0.01, "labels": get_labels(index)}
            for index in indexes
        )
        stages.run_rounds(1, rounds=3)
    pauses_s = []
    for limit_usd in (5, 6):
        start_time = time.process_time()
        stages.reload_config(build_config([budgets[0] | {"limit_usd": limit_usd}, *budgets[1:]]))
        durations_s = []
        for _ in range(RELOAD_ROUNDS):
            stages.run_rounds(0.1, rounds=1)
            durations_s.append(time.process_time() - start_time)
            start_time = time.process_time()
        pauses_s.append(max(durations_s))
    return pauses_s[1], pauses_s[0]


def measure_query(customers_per_day: int) -> None:
    """Write 30 days of totals as the workers do, and time `haltwire spend --by customer` against the broker."""
    with tempfile.TemporaryDirectory() as directory, create_test_cluster(Path(directory)) as kafka:
        config = Config.model_validate(build_config(ONE_BUDGET) | {"kafka": kafka.section})
        publisher, rng, now, total_nano_usd = Publisher(config.kafka), random.Random(0), time.time(), 0
        for day_offset in range(30):
            day = (datetime.now(UTC) - timedelta(days=day_offset)).date().isoformat()
            customers = rng.sample(range(CUSTOMER_COUNT), customers_per_day)
            for partition in range(PARTITION_COUNT):
                aggregator = TaskProcessor(DetectionContext(config)).spend.aggregator
                amounts = {
                    build_spend_key(day, {"customer": f"c{index}", "task_type": "price", "model": "gpt-4o"}): [
                        (tokens := rng.randrange(100_000)) * 2500,
                        tokens,
                    ]
                    for index in customers[partition::PARTITION_COUNT]
                }
                aggregator.ledger.add_amounts(0, amounts, {})
                total_nano_usd += sum(nano_usd for nano_usd, _ in amounts.values())
                for key, value in SpendHistory(config, aggregator, partition).build_records(now, {}):
                    publisher.send_bytes(kafka.topics.spend, key, value)
        asyncio.run(publisher.flush())
        durations_s = []
        for _ in range(3):
            start_times = time.perf_counter(), time.process_time()
            report = query_spend(config, SpendQuery(by=["customer"], limit=50), now)
            durations_s.append((time.perf_counter() - start_times[0], time.process_time() - start_times[1]))
        assert report.total_usd == total_nano_usd / 1e9, "the broker has discarded records"
        elapsed_s, cpu_s = map(median, zip(*durations_s, strict=True))
        print(
            f"30-day query, {report.group_count:,} customers, {customers_per_day:,} of them on each day: "
            f"{elapsed_s:.2f} s ({cpu_s:.2f} s of CPU)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=720_000, help="from 700,000, every customer has a task")
    parser.add_argument("--only", choices=["events", "reload", "query"])
    args = parser.parse_args()
    gc.set_threshold(10_000, 1, 3000)  # as the worker does
    if args.only in (None, "events"):
        configs = [build_config(budgets) for budgets in (ONE_BUDGET, *BUDGET_SETS.values())]
        baseline_s, *times_s = measure_stage_times(list(generate_customer_events(args.events)), configs)
        print(f"{'1 by customer':<40}{baseline_s * 1e6:6.2f} µs for each event")
        for name, time_s in zip(BUDGET_SETS, times_s, strict=True):
            print(f"{name:<40}{time_s * 1e6:6.2f} µs for each event{time_s / baseline_s:6.2f}×")
    for name, budgets in BUDGET_SETS.items() if args.only in (None, "reload") else ():
        print(
            "{:<40}reload: {:.2f} s to edit a limit, {:.2f} s to add the other 19".format(
                name, *measure_reload(budgets)
            )
        )
    if args.only in (None, "query"):
        # The embedded broker retains 5 MB of each of its four partitions.
        measure_query(CUSTOMER_COUNT if REAL_BROKERS else CUSTOMER_COUNT // 2)


if __name__ == "__main__":
    main()
