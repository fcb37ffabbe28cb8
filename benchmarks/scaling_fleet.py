"""The input of `benchmarks.scaling`: a worker, files and request bodies, all in proportion to one size."""

import random
import time
from collections.abc import Iterable
from functools import cached_property
from itertools import batched, count
from pathlib import Path

from benchmarks.workloads import generate_realistic_events
from haltwire.schemas.status_records import PartitionProgress
from tests.support import spans
from tests.support.console import OperatorApi, build_loop_events
from tests.support.fleets import get_midday_zone
from tests.support.kafka import KafkaCluster
from tests.support.programs import wait_until

TOKENS = {"HALTWIRE_OPERATOR_TOKEN": "operator-token", "HALTWIRE_AGENT_TOKEN": "agent-token"}
CONFIG = {
    "timezone": get_midday_zone(),
    "budgets": [
        {"name": "task", "per": "task", "limit_usd": 100},
        {"name": "fleet", "per": "day", "limit_usd": 10**6},
        {"name": "customer", "per": "day", "by": ["customer"], "limit_usd": 1000},
    ],
    "detectors": {"loop": {"halt": True}, "stall": False, "halt_ignored": False},
}
_MIN_SPARE_COUNT = 30
"""Some rows use up an alert, a halt or a silence on each run."""


class Fleet:
    """Has `size` running tasks, and a tenth as many customers and looping tasks. Each loop has an alert and a halt.

    The rows of the benchmark read its attributes as `{placeholders}`.
    """

    def __init__(self, kafka: KafkaCluster, directory: Path, size: int) -> None:
        self.kafka, self.directory, self.size = kafka, directory, size
        self.seed_count = max(1, size // 5000)
        self._numbers, self._rng = count(1), random.Random(0)
        self.start_worker()
        self.send_steps(range(size))
        loop_count = max(size // 10, _MIN_SPARE_COUNT)
        self._halted_ids = [f"loop-{index}" for index in range(loop_count)]
        self._send_events(
            event
            for index, task_id in enumerate(self._halted_ids)
            for event in build_loop_events(
                task_id, task_type=f"type-{index % 50}", url=f"https://{index % 500}.example"
            )
        )
        wait_until(lambda: self.api.get("alerts", match="alertname=loop")["count"] == loop_count)
        self._fingerprints = [
            alert["fingerprint"] for alert in self.api.get("alerts", match="alertname=loop")["alerts"]
        ]
        self.alert = self._fingerprints.pop()

    def start_worker(self) -> None:
        self.worker = self.kafka.start_worker(CONFIG, TOKENS)
        self.config, self.url = self.worker.config_path, self.worker.url
        self.api = OperatorApi(self.url, TOKENS["HALTWIRE_OPERATOR_TOKEN"])

    def stop_worker(self) -> None:
        self.worker.process.terminate()
        self.worker.process.wait()
        self.worker.log_path.write_text("")

    def send_steps(self, task_numbers: Iterable[int]) -> None:
        self._send_events(
            {
                "task_id": f"task-{number}",
                "action": "open",
                "result": f"page {self._rng.randrange(10**6)}",
                "cost_usd": round(self._rng.random() / 100, 6),
                "labels": {"team": f"team-{number % 10}", "customer": f"c{number // 10}", "plan": f"p{number % 3}"},
            }
            for number in task_numbers
        )

    def _send_events(self, events: Iterable[dict[str, object]]) -> None:
        """Return once the worker has processed `events`."""
        for batch in batched(events, 10_000, strict=False):
            expected_count = self.api.get("status")["events"] + len(batch)
            self.kafka.produce_events(batch)
            wait_until(lambda minimum=expected_count: self.api.get("status")["events"] >= minimum)

    @property
    def number(self) -> int:
        return next(self._numbers)

    @property
    def spare_alert(self) -> str:
        return self._fingerprints.pop()

    @property
    def spare_halt(self) -> str:
        return self._halted_ids.pop()

    @property
    def spare_silence(self) -> str:
        return self.api.post("silence", matchers=[f"site=s{self.number}"], reason="test").json()["silence"]["id"]

    @cached_property
    def query_key(self) -> str:
        store = self.kafka.open_status_store()
        return max(record.query_key for record in store.get_all(PartitionProgress).values())

    @cached_property
    def events(self) -> Path:
        (path := self.directory / "events.jsonl").write_bytes(b"\n".join(generate_realistic_events(self.size)))
        return path

    @cached_property
    def large_config(self) -> Path:
        names = [f"team-{index}" for index in range(self.size // 100)]
        routes = [{"matchers": [f"team={name}"], "receiver": name} for name in names]
        receivers = [{"name": name, "webhook": {"url": f"http://127.0.0.1/{name}"}} for name in names]
        return self.kafka.write_config_file({"route": {"receiver": names[0], "routes": routes}, "receivers": receivers})

    def build_event_body(self) -> bytes:
        prefix = f'"task-{self.number}-'.encode()
        return b"\n".join(generate_realistic_events(self.size // 10)).replace(b'"task-', prefix)

    def build_trace_body(self) -> bytes:
        prefix, now = self.number, time.time()
        return spans.encode_protobuf_export(
            [
                spans.make_chat_span(f"c{index}", "run", -2, -1, trace=f"{prefix:016x}{index // 20:016x}", origin=now)
                for index in range(self.size // 10)
            ]
        )

    def build_log_body(self) -> bytes:
        prefix, now, usage = self.number, time.time(), {"model": "gpt-4o", "input_tokens": 900, "output_tokens": 40}
        records = [
            spans.make_log(
                "claude_code.api_request", -index / 1000, usage | {"session.id": f"{prefix}-{index // 20}"}, now
            )
            for index in range(self.size // 10)
        ]
        return spans.convert_export_to_protobuf(spans.make_scoped_export("com.anthropic.claude_code.events", records))
