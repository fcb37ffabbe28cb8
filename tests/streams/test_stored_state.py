"""The task and fleet stages continue from a checkpoint of each released format.

`python -m tests.streams.test_stored_state` records the current format: run it for a release. Never record a released
one again.
"""

import base64
import json
from pathlib import Path

import pytest

from haltwire.streams.runtime.serialization import CHECKPOINT_VERSION
from tests.support.events import T0, make_end, make_start, make_step, make_steps
from tests.support.stages import InMemoryStages

FIXTURE_DIRECTORY = Path(__file__).with_name("stored")
CONFIG = {
    "budgets": [{"name": "task", "per": "task", "limit_usd": 5}, {"name": "day", "per": "day", "limit_usd": 10}],
    "conduct": [{"name": "reads", "of": ["read"], "at_most": 2}],
}
LOOP_STEPS = make_steps([{"target": "#price", "result": "missing"}] * 8, "stuck", action="click", task_type="price")
EVENTS_BEFORE_CHECKPOINT = [
    *LOOP_STEPS,
    make_step("costly", 1, id="first", cost_usd=4),
    *make_steps(["read", "read"], "reader"),
    make_start("ended", 0, labels={"team": "x"}),
    make_end("ended", 2, cost_usd=7),
    make_end("empty-1", 3, items=0, task_type="stock"),
    make_end("empty-2", 4, items=0, task_type="stock"),
]
EVENTS_AFTER_CHECKPOINT = [
    make_end("stuck", 20, "failed"),
    make_step("costly", 1, id="first", cost_usd=4),
    make_step("costly", 21, cost_usd=2),
    make_step("reader", 22, "read"),
    {"type": "verdict", "task_id": "ended", "time": T0 + 23, "ok": False},
    make_end("empty-3", 24, items=0, task_type="stock"),
]


@pytest.mark.parametrize("version", range(1, CHECKPOINT_VERSION + 1))
def test_stages_restored_from_a_checkpoint_of_any_format_continue_detection(version):
    path = FIXTURE_DIRECTORY / f"format-{version}.json"
    fixture = build_fixture() if version == CHECKPOINT_VERSION and not path.exists() else json.loads(path.read_text())
    stages = InMemoryStages(CONFIG, T0 + 10, partition_count=1)
    for topic, values in fixture["topics"].items():
        stages.publisher.records[topic, 0].clear()
        for value in values:
            stages.publisher.send_bytes(topic, None, base64.b64decode(value), 0)
    for stage_type, partition in list(stages.stages):
        stages.stored[stage_type] = {
            key: base64.b64decode(chunk) for key, chunk in fixture["pages"][stage_type.kind].items()
        }
        stages.restart_stage((stage_type, partition))
    stages.produce_events(EVENTS_AFTER_CHECKPOINT)
    stages.run_rounds(15)
    assert stages.read_daily_spend() == {"2026-03-02": 13}
    stages.run_rounds(86400)
    outputs = [
        (record.get("name") or record["command"], record.get("status")) for record in stages.read_output_records()
    ]
    assert set(outputs) >= {
        ("loop", "resolved"),
        ("halt", None),
        ("reads", "firing"),
        ("false_success", "firing"),
        ("empty_streak", "firing"),
        ("resume", None),
    }
    assert ("loop", "firing") not in outputs
    # The fixture has no control topic, so the stored drain is written again, under its id.
    (drain,) = stages.read_output_records("drain")
    assert drain["id"] in {resume["lifts"] for resume in stages.read_output_records("resume")}
    assert drain["time"] < "2026-03-02T09:00:11"


def build_fixture():
    stages = InMemoryStages(CONFIG, T0 + 9, partition_count=1)
    stages.produce_events(EVENTS_BEFORE_CHECKPOINT)
    stages.run_rounds(1)
    for stage_key in stages.stages:
        stages.save_checkpoint(stage_key)

    def encode_base64(data):
        return base64.b64encode(data).decode()

    inputs = (*stages.topics.inputs["task"], stages.topics.fleet)
    return {
        "topics": {
            topic: [encode_base64(record.value) for record in stages.publisher.records[topic, 0]] for topic in inputs
        },
        "pages": {
            stage_type.kind: {key: encode_base64(chunk) for key, chunk in chunks.items()}
            for stage_type, chunks in stages.stored.items()
        },
    }


if __name__ == "__main__":
    (FIXTURE_DIRECTORY / f"format-{CHECKPOINT_VERSION}.json").write_text(json.dumps(build_fixture(), indent=1) + "\n")
