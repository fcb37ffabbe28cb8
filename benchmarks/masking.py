"""The CPU time of masking text that has no secret."""

import json
import time
from functools import partial
from timeit import repeat

from haltwire.common.masking import Masker
from haltwire.ingest.event_masking import mask_event
from haltwire.schemas.event_parser import parse_event

_STEP = {
    "type": "step",
    "task_id": "3f2b8c1e-9d4a-4b7e-8c21-5a6f0e9d1b34",
    "time": "2026-06-01T09:00:01+00:00",
    "action": "click",
    "url": "https://shop.example/p/1042",
    "result": "Blue kettle, $24.99, 12 in stock",
}
TEXTS = {
    "action": "click",
    "selector": "#product-list > li:nth-child(3)",
    "command": "git log --oneline -n 20 && ls -la src/",
    "step as JSON": json.dumps(_STEP),
    "2 kB of prose": "The blue kettle costs $24.99 and 12 are in stock at the store on Main Street. " * 26,
    "2 kB of code": "def find_matching_entries(key, limit=10):\n    return sorted(index[key])[:limit]\n" * 25,
}


def main() -> None:
    masker, raw = Masker(), json.dumps(_STEP).encode()
    cases = {name: (partial(masker.mask_text, text), text) for name, text in TEXTS.items()}
    cases["published step"] = (partial(mask_event, parse_event(raw), raw, masker), raw)
    for name, (mask, expected) in cases.items():
        assert mask() == expected
        seconds = min(repeat(mask, timer=time.process_time, number=200, repeat=15))
        print(f"{name:<16}{seconds / 200 * 1e6:8.2f} µs")


if __name__ == "__main__":
    main()
