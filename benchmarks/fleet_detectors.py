"""The false alerts of the default fleet detectors on seeded steady fleets, and how soon each finds its fault."""

import argparse
import math
import random
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import count, takewhile
from statistics import median
from typing import Any

from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert
from haltwire.streams.replay import Replay

MONDAY = datetime.fromisoformat("2020-01-06T00:00:00Z").timestamp()
CONFIG = Config.model_validate({"fleet_silence": {"after": "15m"}, "detectors": {"loop": "off", "step_anomaly": "off"}})
TASK_INTERVAL_S = 6
FAULT_TASKS = 200

type Steps = Callable[[random.Random, int], list[dict[str, Any]]]
"""Returns the fields of each step of the task with a given number."""
type Schedule = Callable[[random.Random], Iterator[float]]


def call_tool(error_rate: float, call_count: int = 1, *, retries: bool = False, tasks_per_tool: int = 10**9) -> Steps:
    def generate_steps(rng: random.Random, number: int) -> list[dict[str, Any]]:
        steps, action = [], f"tool{number // tasks_per_tool}"
        for _ in range(call_count):
            while (is_error := rng.random() < error_rate) and retries:
                steps.append({"action": action, "error": "503"})
            steps.append({"action": action, "error": is_error})
        return steps

    return generate_steps


def extract_page(
    draw_items: Callable[[random.Random], float], repeated_rate: float = 0, tasks_per_site: int = 10**9
) -> Steps:
    """`repeated_rate` is the fraction of pages that give one and the same result."""
    return lambda rng, number: [
        {
            "action": "extract",
            "url": f"https://site{number // tasks_per_site}.example/{number}",
            "items": max(1, round(draw_items(rng))),
            "digest": "same" if rng.random() < repeated_rate else str(number),
        }
    ]


def generate_events(steps: Steps, seed: int, task_count: int, fault: Steps | None = None) -> Iterator[Event]:
    rng = random.Random(seed)
    for number in range(task_count + (FAULT_TASKS if fault else 0)):
        identity: dict[str, Any] = {"task_id": str(number), "time": MONDAY + number * TASK_INTERVAL_S}
        for fields in (fault if fault and number >= task_count else steps)(rng, number):
            yield Event(type="step", **identity, **fields)
        yield Event(type="end", outcome="success", **identity)


def schedule_office_hours(interval_s: float, *, is_random: bool) -> Schedule:
    """Weekdays from 9:00 to 17:00. With `is_random`, arrivals are Poisson and each day shifts by up to 30 minutes."""

    def generate_times(rng: random.Random) -> Iterator[float]:
        for day in (day for day in count() if day % 7 < 5):
            time = MONDAY + day * 86400 + 9 * 3600 + (rng.uniform(0, 1800) if is_random else 0)
            while time < MONDAY + day * 86400 + 17 * 3600:
                yield time + rng.uniform(0, 20)
                time += rng.expovariate(1 / interval_s) if is_random else interval_s

    return generate_times


def schedule_all_day(interval_s: float, *, is_random: bool) -> Schedule:
    def generate_times(rng: random.Random) -> Iterator[float]:
        time = MONDAY
        while True:
            yield (time := time + (rng.expovariate(1 / interval_s) if is_random else interval_s))

    return generate_times


def generate_scheduled_events(times: list[float], extra_s: float = 0) -> list[Event]:
    """Return a task of the type `job` at each of `times`, among untyped tasks that keep the fleet from being silent."""
    other_times = range(int(MONDAY), int(times[-1] + extra_s), 600)
    tasks = sorted([*((time, "job") for time in times), *((time, "") for time in other_times)])
    return [
        Event(type="end", task_id=str(number), time=time, task_type=task_type, outcome="success")
        for number, (time, task_type) in enumerate(tasks)
    ]


def list_alert_times(events: Iterable[Event], name: str) -> list[float]:
    records: list[Any] = []
    Replay(CONFIG, records.append).run(events)
    alerts = (record for record in records if isinstance(record, Alert) and record.status == "firing")
    return [alert.time.timestamp() for alert in alerts if alert.name == name]


def draw_lognormal(rng: random.Random) -> float:
    return rng.lognormvariate(math.log(100), 1)


def draw_bimodal(rng: random.Random) -> float:
    return rng.randint(1, 20) if rng.random() < 0.2 else 100


def draw_normal(rng: random.Random) -> float:
    return rng.gauss(280, 30)


def extract_by_day_and_night(rng: random.Random, number: int) -> list[dict[str, Any]]:
    is_day = number * TASK_INTERVAL_S % 86400 < 43200
    return extract_page(lambda _: rng.gauss(100, 20) if is_day else rng.gauss(15, 5))(rng, number)


def draw_mostly_small(rng: random.Random) -> float:
    return 280 if rng.random() < 1 / 6 else 10


STEADY_FLEETS = [
    ("dependency_failing", "a third of calls fail", call_tool(1 / 3, 3)),
    ("dependency_failing", "the same, with retries", call_tool(1 / 3, 2, retries=True)),
    ("dependency_failing", "the same, a new tool every 200 tasks", call_tool(1 / 3, 2, tasks_per_tool=200)),
    ("dependency_failing", "5% of calls fail", call_tool(0.05, 3)),
    ("extraction_drop", "log-normal counts, sigma 1", extract_page(draw_lognormal)),
    ("extraction_drop", "one page in five is short", extract_page(draw_bimodal)),
    ("extraction_drop", "log-normal, a new site every 200 tasks", extract_page(draw_lognormal, 0, 200)),
    ("extraction_drop", "one in five, a new site every 200 tasks", extract_page(draw_bimodal, 0, 200)),
    ("extraction_drop", "100 items by day, and 15 at night", extract_by_day_and_night),
    ("identical_results", "one page in ten is 'not found'", extract_page(draw_normal, 0.1)),
    ("identical_results", "one in three, a new site every 200 tasks", extract_page(draw_normal, 1 / 3, 200)),
]
FAULTS = [
    ("dependency_failing", "1% to 100%", 500, call_tool(0.01), call_tool(1)),
    ("dependency_failing", "1% to 30%", 500, call_tool(0.01), call_tool(0.3)),
    ("dependency_failing", "33% to 100%", 500, call_tool(1 / 3), call_tool(1)),
    ("dependency_failing", "100% from the start", 0, call_tool(1), call_tool(1)),
    ("extraction_drop", "280 to 10", 20, extract_page(draw_normal), extract_page(lambda _: 10)),
    ("extraction_drop", "log-normal 100 to 10", 200, extract_page(draw_lognormal), extract_page(lambda _: 10)),
    (
        "extraction_drop",
        "280 to 10 on five pages in six",
        200,
        extract_page(draw_normal),
        extract_page(draw_mostly_small),
    ),
    ("identical_results", "sign-in page", 12, extract_page(draw_normal), extract_page(draw_normal, 1)),
    ("identical_results", "sign-in page", 200, extract_page(draw_normal), extract_page(draw_normal, 1)),
    (
        "identical_results",
        "sign-in page, five in six",
        200,
        extract_page(draw_normal),
        extract_page(draw_normal, 5 / 6),
    ),
]
SCHEDULES = [
    ("every 5 minutes", schedule_all_day(300, is_random=False)),
    ("every 5 minutes in office hours", schedule_office_hours(300, is_random=False)),
    ("at random, 1 a minute in office hours", schedule_office_hours(60, is_random=True)),
    ("at random, 1 in 5 minutes", schedule_all_day(300, is_random=True)),
]


def report_false_alerts(name: str, task_count: int) -> None:
    for seed, (fleet_name, description, steps) in enumerate(STEADY_FLEETS):
        if fleet_name == name:
            alert_count = len(list_alert_times(generate_events(steps, seed, task_count), name))
            print(f"  {description:<44}{alert_count} false in {task_count:,} tasks")


def report_detection_delays(name: str) -> None:
    for fault_name, description, baseline_count, steps, fault in FAULTS:
        if fault_name == name:
            results = (
                list_alert_times(generate_events(steps, seed, baseline_count, fault), name) for seed in range(50)
            )
            delays = [
                (times[0] - MONDAY) / TASK_INTERVAL_S - baseline_count + 1 if times else math.inf for times in results
            ]
            fault_text = f"{description}, after {baseline_count}"
            print(f"  {fault_text:<44}found in {median(delays):g} tasks, at worst {max(delays):g}")


def report_schedules() -> None:
    """Run each schedule for a year, and stop it at 11:00 on a Tuesday."""
    stop_time = MONDAY + 365 * 86400 + 11 * 3600
    for seed, (description, schedule) in enumerate(SCHEDULES):
        times = list(takewhile(lambda time: time < stop_time, schedule(random.Random(seed))))
        alert_times = list_alert_times(generate_scheduled_events(times, 86400), "fleet_silent")
        delays_s = [time - times[-1] for time in alert_times if time > times[-1]]
        print(
            f"  {description:<44}{len(alert_times) - len(delays_s)} false in {len(times):,} tasks;"
            f" found in {min(delays_s, default=math.inf) / 60:.0f} minutes"
        )


def main() -> None:
    names = ["dependency_failing", "extraction_drop", "identical_results", "fleet_silent"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=200_000)
    parser.add_argument("--alerts", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    for name in args.alerts:
        print(name)
        if name == "fleet_silent":
            report_schedules()
        else:
            report_detection_delays(name)
            report_false_alerts(name, args.tasks)


if __name__ == "__main__":
    main()
