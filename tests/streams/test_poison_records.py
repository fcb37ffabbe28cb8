"""No record and no exception stops a stage, and large text neither exceeds a broker's limit nor stays in memory."""

import gc
import json
import tracemalloc

import pytest

from haltwire.common.kafka import compute_partition
from haltwire.detection.detectors.empty_streak import EmptyStreak
from haltwire.detection.detectors.stall import StallDetector
from haltwire.detection.detectors.timeout import Timeout
from haltwire.schemas.errors import BrokerError, HaltwireError
from haltwire.streams.kafka.publisher import Publisher
from haltwire.streams.runtime.envelopes import Envelope, encode_msgpack, parse_envelope
from haltwire.streams.runtime.serialization import ENVELOPE_VERSION
from haltwire.streams.stages.task import TaskStage
from tests.support.alerts import build_alert
from tests.support.events import T0, make_end, make_step
from tests.support.recovering_stages import RecoveringStages

BROKER_LIMIT_BYTES = 1_000_000
CONFIG = {
    "budgets": [{"name": "team", "per": "day", "by": ["team"], "limit_usd": 0.5}],
    "conduct": [{"name": "short", "at_most": 1}],
    "rules": [{"name": "errors", "by": ["action"], "over": "5m", "measure": "error_rate", "above": 0.2}],
    "detectors": {"stall": {"after": "10s"}, "loop": {"polling": {"wait*": "1m"}}},
}
TEXT_FIELDS = [
    *("id", "task_type", "agent", "action", "target", "args", "url", "result", "digest", "error"),
    *("model", "provider", "service_tier", "response_id", "source", "command_id", "reason"),
]
EVENT_TEMPLATES = [
    {"action": "wait", "model": "gpt-4o", "input_tokens": 5, "items": 0},
    {"type": "wait"},
    {"type": "ack", "command_id": "c"},
    {"outcome": "success", "items": 0},
    {"type": "verdict", "ok": False},
]


def produce_raw(stages, value, task_id, *, is_partition_wrong=False):
    stages.publisher.send_bytes(
        stages.topics.steps, None, value, (compute_partition(task_id, 2) + is_partition_wrong) % 2
    )


def generate_large_events(text):
    fields = [{name: text} for name in TEXT_FIELDS]
    fields += [{"labels": {"team": text}}, {"labels": {text: "x"}}, {"args": {text: 1}}, {"usage": {text: 1}}]
    for index, field in enumerate(fields):
        for template in EVENT_TEMPLATES:
            yield {"task_id": f"t{index}", "cost_usd": 1, **template, **field}


def list_output_sizes(stages):
    logs = [log for (topic, _), log in stages.publisher.records.items() if topic != stages.topics.steps]
    return [len(record.key or "") + len(record.value or b"") for log in logs for record in log]


def test_step_that_masking_enlarges_is_forwarded_within_the_size_limit_and_charged():
    stages = RecoveringStages({}, T0)
    value = '{"task_id":"t","action":"a","cost_usd":2,"args":{"password":"x","n":[' + "1e15," * 90_000 + "0]}}"
    produce_raw(stages, value.encode(), "t", is_partition_wrong=True)
    stages.run_live(4)
    assert max(list_output_sizes(stages)) < BROKER_LIMIT_BYTES
    assert (stages.read_today().spent_usd, stages.list_lost_topics()) == (2, [])


def test_ack_with_an_oversized_command_id_is_a_dead_letter():
    stages = RecoveringStages({}, T0)
    stages.produce_events([{"type": "ack", "task_id": "t", "command_id": "x" * 510_000}])
    stages.run_live(3)
    (dead_letter,) = stages.publisher.records[stages.topics.dead_letters, 0]
    assert json.loads(dead_letter.value)["reason"].startswith("command_id: String should have at most 512")


def test_large_text_in_any_field_is_neither_copied_to_other_stages_nor_retained():
    text_bytes, stages = 60_000, RecoveringStages(CONFIG, T0)

    def process_large_events(prefix):
        for event in generate_large_events(prefix + "x " * (text_bytes // 2)):
            produce_raw(
                stages, json.dumps(event | {"task_id": prefix + event["task_id"]}).encode(), prefix + event["task_id"]
            )
        stages.run_live(3)
        assert max(list_output_sizes(stages)) < 2 * text_bytes  # an envelope holds many small messages
        for log in stages.publisher.records.values():
            for record in log:
                record.value = b""
        gc.collect()

    process_large_events("a")
    tracemalloc.start()
    process_large_events("b")
    retained_sizes = [trace.size for trace in tracemalloc.take_snapshot().traces if trace.size >= text_bytes]
    tracemalloc.stop()
    assert retained_sizes == []


@pytest.mark.parametrize("item", [b'[["NoSuchTag","k",0]]', b"\xff", b'[["Spend","spend",0,{"no day":1}]]'])
@pytest.mark.parametrize("topic_name", ["fleet", "forwarded"])
def test_unreadable_message_between_stages_is_skipped_and_reported(topic_name, item):
    stages = RecoveringStages({"budgets": CONFIG["budgets"]}, T0, partition_count=1)
    topic = getattr(stages.topics, topic_name)
    stages.publisher.send_bytes(topic, None, encode_msgpack(Envelope("operator", [item], watermark=2 * T0)), 0)
    stages.publisher.send_bytes(topic, None, b"not an envelope", 0)
    stages.produce_events([make_step(cost_usd=2)])
    stages.run_live(3)
    assert (stages.read_daily_spend()["2026-03-02"], stages.list_lost_topics()) == (2, [topic])


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Timeout, "on_end"), (StallDetector, "fire_alert"), (EmptyStreak, "on_extraction")],
)
def test_exception_in_a_detector_is_reported_and_other_input_is_processed(monkeypatch, owner, method):
    def raise_error(*_, **__):
        raise KeyError("text from an agent")

    monkeypatch.setattr(owner, method, raise_error)
    stages = RecoveringStages(CONFIG, T0, partition_count=1)
    stages.produce_events([make_step("silent", labels={"team": "x"}, cost_usd=0.25), make_end("ended", items=0)])
    stages.run_live(15)
    stages.produce_events([make_step("later", 15, cost_usd=2)])
    stages.run_live(3)
    assert stages.read_today().spent_usd == 2.25
    (alert,) = stages.read_output_records("input_lost")
    assert "KeyError at test_poison_records.py" in alert["summary"]
    assert "from an agent" not in alert["summary"]


def test_publisher_drops_and_lists_an_oversized_record_unless_it_is_a_checkpoint_chunk(kafka):
    state_topic = kafka.topics.state["task"]
    publisher = Publisher(kafka.settings, [state_topic])
    publisher.send_bytes(kafka.topics.fleet, None, b"x" * BROKER_LIMIT_BYTES)
    publisher.raise_on_error()
    assert publisher.drain_oversized_topics() == {kafka.topics.fleet}
    publisher.send_bytes(state_topic, "key", b"x" * BROKER_LIMIT_BYTES)
    with pytest.raises(BrokerError, match="too large"):
        publisher.raise_on_error()


def test_oversized_alert_is_published_without_its_evidence():
    stages = RecoveringStages({}, T0, partition_count=1)
    stages.stages[TaskStage, 0].output.records.append(build_alert(evidence={"text": "x" * BROKER_LIMIT_BYTES}))
    stages.run_live(1)
    assert [alert["evidence"] for alert in stages.read_output_records()] == [{}]
    assert max(list_output_sizes(stages)) < 10_000


def test_envelope_of_a_later_format_stops_the_worker_rather_than_being_misread():
    with pytest.raises(HaltwireError, match="upgrade this worker"):
        parse_envelope(encode_msgpack(Envelope("task-0", [], version=ENVELOPE_VERSION + 1)))
