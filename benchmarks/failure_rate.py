"""The false alarm rate of `failure_rate` on seeded steady fleets, and its detection delay after a change."""

import random
import time
from collections.abc import Iterable, Iterator
from itertools import chain, repeat

from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.failure_rate import FailureRate
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.schemas.config import Config
from haltwire.schemas.records import Alert

STEADY_TASKS = 1_000_000
TRIALS = 400
LABELS = {"task_type": "price", "version": "1", "site": "shop.example"}


def generate_alert_indexes(rates: Iterable[float], seed: int, tasks_per_type: int = 10**9) -> Iterator[int]:
    """Yield the 1-based index of each task at which the detector fires. `rates` has each task's failure probability."""
    context, draw = DetectionContext(Config()), random.Random(seed).random
    detector, records = FailureRate("failure_rate", context), context.output.records
    for number, rate in enumerate(rates, 1):
        outcome, task_type = "failed" if draw() < rate else "success", str(number // tasks_per_type)
        detector.on_task_ended(
            TaskEnded(task_type, number, str(number), "", LABELS, False, outcome, 5, "model"), number
        )
        if records and isinstance(record := records.pop(), Alert) and record.status == "firing":
            yield number


def measure_detection_delays(baseline_rate: float, changed_rate: float, baseline_count: int) -> list[int]:
    results = (
        generate_alert_indexes(chain(repeat(baseline_rate, baseline_count), repeat(changed_rate, 2000)), seed)
        for seed in range(TRIALS)
    )
    return sorted(
        next((number - baseline_count for number in numbers if number > baseline_count), 2000) for numbers in results
    )


def main() -> None:
    print(f"{'Steady rate':<28}False alerts in {STEADY_TASKS:,} tasks")
    start_time = time.process_time()
    fleets = [(0.01, 10**9), (0.05, 10**9), (0.2, 10**9), (0.5, 10**9), (0.05, 200)]
    for seed, (rate, tasks_per_type) in enumerate(fleets):
        name = f"{rate:.0%}" + (f", {tasks_per_type} tasks a type" if tasks_per_type < STEADY_TASKS else "")
        print(f"{name:<28}{sum(1 for _ in generate_alert_indexes(repeat(rate, STEADY_TASKS), seed, tasks_per_type))}")
    seconds_per_task = (time.process_time() - start_time) / STEADY_TASKS / len(fleets)
    print(
        f"{seconds_per_task * 1e6:.1f} µs a task, including its generation\n\n"
        f"{'Change':<28}Tasks until found: median, 90%; within 60"
    )
    changes = [
        (0.05, 0.3, 1000),
        (0.05, 0.3, 200),
        (0.05, 0.3, 100),
        (0.01, 0.3, 1000),
        (0.2, 0.6, 1000),
        (0.05, 0.15, 1000),
    ]
    for baseline_rate, changed_rate, baseline_count in changes:
        results, name = (
            measure_detection_delays(baseline_rate, changed_rate, baseline_count),
            f"{baseline_rate:.0%} to {changed_rate:.0%} after {baseline_count:,}",
        )
        early_fraction = sum(delay <= 60 for delay in results) / TRIALS
        print(f"{name:<28}{results[TRIALS // 2]}, {results[TRIALS * 9 // 10]}; {early_fraction:.0%}")


if __name__ == "__main__":
    main()
