"""Scores `loop` and `step_anomaly` on recorded runs, in several orders: `python -m benchmarks.loop_accuracy DIR...`.

Each directory has `runs.jsonl.gz` (events) and `labels.jsonl` (`task_id`, `source`, `success` and `step_limit`).
A task starts every 3 s and steps every 2 s. Order 0 is that of the labels, and the others are seeded shuffles.
"""

import argparse
import gzip
import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from msgspec.structs import replace

from haltwire.schemas.config import Config
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert, Command
from haltwire.streams.replay import OutputRecord, Replay

START_TIME = 1_780_000_000
MIN_SOURCE_SUCCESSES = 100
MIN_SOURCE_LIMIT_RUNS = 8
HALT_CONFIG = {"detectors": {"loop": {"halt": True}, "step_anomaly": {"halt": True}}}


@dataclass(eq=False)
class LabelledRun:
    source: str
    is_success: bool
    has_hit_limit: bool
    events: list[Event] = field(default_factory=list)


def load_runs(directory: Path, keeps_timeouts: bool) -> list[LabelledRun]:
    labels = map(json.loads, (directory / "labels.jsonl").read_text().splitlines())
    runs = {row["task_id"]: LabelledRun(row["source"], row["success"], row["step_limit"]) for row in labels}
    with gzip.open(directory / "runs.jsonl.gz") as file:
        for event in map(parse_event, file):
            if event.outcome == "timeout" and not keeps_timeouts:
                event.outcome = "failed"
            runs[event.task_id].events.append(event)
    return list(runs.values())


def replay_runs(runs: list[LabelledRun], obeys_halts: bool) -> dict[LabelledRun, float]:
    """Return the fraction of steps that remained at each run's first alert or, with `obeys_halts`, at its halt."""
    first_times: dict[str, float] = {}

    def record_output(record: OutputRecord) -> None:
        if isinstance(record, Command):
            first_times.setdefault(record.scope["root_id"], record.time.timestamp())
        elif isinstance(record, Alert) and record.name in ("loop", "step_anomaly") and not obeys_halts:
            first_times.setdefault(record.labels["task_id"], record.time.timestamp())

    events_by_run = [
        [replace(event, time=START_TIME + 3.0 * index + 2 * number) for number, event in enumerate(run.events)]
        for index, run in enumerate(runs)
    ]

    def generate_events() -> Iterator[Event]:
        stopped_ids = set()
        for event in sorted((event for events in events_by_run for event in events), key=lambda event: event.time):
            if not (obeys_halts and event.task_id in first_times):
                yield event
            elif event.task_id not in stopped_ids:
                stopped_ids.add(event.task_id)
                yield Event(type="end", task_id=event.task_id, time=event.time, outcome="halted")

    Replay(Config.model_validate(HALT_CONFIG if obeys_halts else {}), record_output).run(generate_events())
    remaining_fractions = {}
    for run, events in zip(runs, events_by_run, strict=True):
        step_times = [event.time for event in events if event.type == "step"]
        if (time := first_times.get(events[0].task_id)) and step_times and time <= step_times[-1]:
            remaining_fractions[run] = mean(step_time > time for step_time in step_times)
    return remaining_fractions


def compute_scores(runs: list[LabelledRun], remaining_fractions: dict[LabelledRun, float]) -> list[float]:
    """Return the four percentages that `main` names."""
    successes, limit_runs = defaultdict(list), defaultdict(list)
    for run in runs:
        if run.is_success:
            successes[run.source].append(run in remaining_fractions)
        if run.has_hit_limit:
            limit_runs[run.source].append(remaining_fractions.get(run, -1))
    scored_sources = [fractions for fractions in limit_runs.values() if len(fractions) >= MIN_SOURCE_LIMIT_RUNS]
    rates = [
        mean(flag for flags in successes.values() for flag in flags),
        max((mean(flags) for flags in successes.values() if len(flags) >= MIN_SOURCE_SUCCESSES), default=0),
        *(mean(mean(value >= minimum for value in values) for values in scored_sources) for minimum in (0, 0.25)),
    ]
    return [100 * rate for rate in rates]


def format_scores(scores: Iterable[float]) -> str:
    return " / ".join(f"{score:.1f}" for score in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--orders", type=int, default=11)
    parser.add_argument("--no-timeouts", action="store_true", help="replace the outcome timeout with failed")
    args = parser.parse_args()
    data_sets = [load_runs(directory, not args.no_timeouts) for directory in args.directories]
    print("Percent of: successes / successes in the worst source / step-limit runs / those with a quarter left")
    shuffled_scores = defaultdict(list)
    for order in range(args.orders):
        ordered_sets = [random.Random(order).sample(runs, len(runs)) if order else runs for runs in data_sets]
        for title, obeys_halts in (("flagged", False), ("halted", True)):
            fractions = {run: value for runs in ordered_sets for run, value in replay_runs(runs, obeys_halts).items()}
            scores = compute_scores([run for runs in data_sets for run in runs], fractions)
            print(f"order {order} {title:<8}", format_scores(scores))
            if order:
                shuffled_scores[title].append(scores)
    for title, rows in shuffled_scores.items():
        print(f"mean of shuffles {title:<8}", format_scores(map(mean, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
