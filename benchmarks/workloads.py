"""Seeded streams of events, as JSON lines. The last event has the current time."""

import gzip
import json
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count, islice
from pathlib import Path

CONFIG = {
    "budgets": [
        {"name": "task", "per": "task", "warn_usd": 0.25, "limit_usd": 2},
        {"name": "fleet", "per": "day", "limit_usd": 1_000_000},
    ]
}
EVENT_INTERVAL_S = 0.0005
_WORDS = ["price", "stock", "item", "order", "total", "page", "results", "cart", "delivery", "rating", "the", "of"]
_TASK_TYPES = ["price", "stock", "checkout", "reviews", "search"]


def generate_realistic_events(event_count: int, open_tasks: int = 1000, result_bytes: int = 60) -> Iterator[bytes]:
    """Browser agents that report ids, tokens, arguments and results. One task in 100 loops, and 3 in 100 fail."""
    rng, task_numbers, start_time = random.Random(0), count(), time.time() - event_count * EVENT_INTERVAL_S
    text = " ".join(rng.choices(_WORDS, k=20_000))
    tasks = [_generate_task_events(rng, next(task_numbers), text, result_bytes) for _ in range(open_tasks)]
    for index in range(event_count):
        slot = rng.randrange(open_tasks)
        event = next(tasks[slot])
        if event["type"] == "end":
            tasks[slot] = _generate_task_events(rng, next(task_numbers), text, result_bytes)
        timestamp = datetime.fromtimestamp(start_time + index * EVENT_INTERVAL_S, UTC).isoformat(
            timespec="milliseconds"
        )
        yield json.dumps(event | {"id": f"{index:08x}", "time": timestamp}).encode()


def repeat_recorded_events(path: Path, event_count: int) -> Iterator[bytes]:
    """Repeat the events of the gzipped file at `path` under new task ids, with token counts on every step."""
    with gzip.open(path) as file:
        rng, recorded = random.Random(0), [json.loads(line) for line in file]
    recorded = [_generate_usage(rng) | event if "action" in event else event for event in recorded]
    start_time = time.time() - event_count * EVENT_INTERVAL_S
    renamed = (event | {"task_id": f"{event['task_id']}-{repetition}"} for repetition in count() for event in recorded)
    for index, event in enumerate(islice(renamed, event_count)):
        yield json.dumps(event | {"time": round(start_time + index * EVENT_INTERVAL_S, 4)}).encode()


def _generate_task_events(rng: random.Random, number: int, text: str, result_bytes: int) -> Iterator[dict[str, object]]:
    identity, task_type, site = (
        {"task_id": f"task-{number:08d}"},
        rng.choice(_TASK_TYPES),
        f"shop{rng.randrange(20)}.example",
    )
    labels = {"team": rng.choice(["retail", "travel"]), "version": "1.4.2"}
    yield identity | {"type": "start", "task_type": task_type, "agent": f"{task_type}-bot", "labels": labels}
    loop_start_index = 4 if rng.random() < 0.01 else 99
    for index in range(rng.randint(6, 18)):
        if index <= loop_start_index:
            offset = rng.randrange(len(text) - result_bytes)
            step = {
                "action": rng.choice(["click", "type", "scroll", "extract"]),
                "target": f"#row-{rng.randrange(500)}",
                "args": {"index": rng.randrange(40), "text": rng.choice(_WORDS)},
                "url": f"https://{site}/p/{rng.randrange(100_000)}",
                "result": text[offset : offset + result_bytes],
            }
        yield identity | {"type": "step"} | step | _generate_usage(rng) | {"duration_s": round(rng.uniform(0.3, 3), 2)}
    failed = loop_start_index < 99 or rng.random() < 0.02
    yield identity | {"type": "end", "outcome": "failed" if failed else "success", "items": rng.randint(1, 30)}


def _generate_usage(rng: random.Random) -> dict[str, object]:
    return {"model": "gpt-4o", "input_tokens": rng.randint(500, 4000), "output_tokens": rng.randint(20, 200)}
