"""`drop_content`: nothing that haltwire writes has content, and detection continues on hashes."""

import json

import msgspec
import pytest
from pydantic import BaseModel, ValidationError

from haltwire.common.content_hashes import drop_event_content
from haltwire.common.digests import hash_result
from haltwire.common.masking import Masker
from haltwire.ingest.dead_letters import build_dead_letter
from haltwire.ingest.encoder import RecordEncoder
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.server.routes.events import encode_event_body
from haltwire.server.routes.otlp import encode_export_body
from tests.support.events import make_step, make_steps, run_replay
from tests.support.spans import encode_json_export, make_tool_span

CONFIG = {"drop_content": True}
CONTENT = {
    "target": "PRIVATE-target",
    "args": {"query": "PRIVATE-args"},
    "url": "https://shop.example/PRIVATE-url",
    "result": "PRIVATE-result",
    "error": "PRIVATE-error",
}


def make_fleet():
    """One task loops. The others repeat an action, but with new arguments or a new result each time."""
    return [
        *make_steps([CONTENT] * 8, "looping"),
        *make_steps([{"args": {"row": f"PRIVATE-{index}"}, "result": "ok"} for index in range(20)], "writing"),
        *make_steps([{"args": "PRIVATE", "result": f"PRIVATE page {index}"} for index in range(20)], "paging"),
    ]


def list_loop_labels(result):
    return [(alert.labels["task_id"], alert.labels.get("site")) for alert in result.get_firing("loop")]


def test_replay_finds_the_loop_and_keeps_no_content_in_records_or_tables():
    result = run_replay(make_fleet(), CONFIG | {"detectors": {"loop": {"halt": True}}})
    assert list_loop_labels(result) == [("looping", "shop.example")]
    assert [record for record in result.records if "PRIVATE" in record.model_dump_json()] == []
    for table in (*result.engine.tasks.tables.values(), *result.engine.fleet.tables.values()):
        assert b"PRIVATE" not in msgspec.msgpack.encode(table.rows, enc_hook=BaseModel.model_dump)


def test_http_events_are_published_without_content_and_still_show_the_loop():
    events = [event | {"unknown_field": "PRIVATE"} for event in make_fleet()] + [make_step(cost_usd=-1, **CONTENT)]
    records, _, [_] = encode_event_body(json.dumps(events).encode(), RecordEncoder(Config(**CONFIG)))
    assert not any(b"PRIVATE" in record.value for record in records)
    result = run_replay([json.loads(record.value) for record in records[:-1]], CONFIG)
    assert list_loop_labels(result) == [("looping", "shop.example")]


def test_spans_are_published_without_content_and_still_show_the_loop():
    spans = [make_tool_span(f"s{index}", "run", index, index + 1, '{"query": "PRIVATE"}') for index in range(8)]
    records, _, _ = encode_export_body(encode_json_export(spans), RecordEncoder(Config(**CONFIG)), as_json=True)
    assert not any(b"PRIVATE" in record.value for record in records)
    assert len(run_replay([json.loads(record.value) for record in records], CONFIG).get_firing("loop")) == 1


def test_identical_results_is_found_from_hashes():
    pages = [f"PRIVATE page {index}" for index in range(40)] + [
        f"PRIVATE sign-in?next=/{index}" for index in range(40, 60)
    ]
    events = [
        make_step(f"t{index}", index, url=f"https://shop.example/{index}", result=page, items=1)
        for index, page in enumerate(pages)
    ]
    [alert] = run_replay(events, CONFIG).get_firing("identical_results")
    assert "PRIVATE" not in alert.model_dump_json()
    assert alert.evidence["tasks"][0] == "t40"


def test_distinct_results_stay_distinct_when_dropped_at_ingest_and_again_before_detection():
    events = [Event(task_id="t", action="read", result=f"page {index} " * 20) for index in range(100)]
    assert len({hash_result(drop_event_content(drop_event_content(event)).result) for event in events}) == 100


def test_dead_letter_has_no_excerpt():
    assert build_dead_letter(b"PRIVATE", "not JSON", "f:1", Masker(drop_content=True)).excerpt == ""


@pytest.mark.parametrize(
    "section",
    [
        {"rules": [{"name": "r", "matchers": ["args.amount>500"]}]},
        {"rules": [{"name": "r", "by": ["error"], "over": "5m", "above": 1}]},
        {"detectors": {"loop": {"polling": [{"matchers": ['url=~".*status"'], "allow": "5m"}]}}},
    ],
)
def test_config_rejects_a_matcher_that_needs_dropped_content(section):
    with pytest.raises(ValidationError, match="which drop_content removes"):
        Config(**CONFIG, **section)


def test_config_accepts_block_rules_and_the_presence_of_an_error():
    rules = [{"name": "a", "matchers": ["args.amount>500"], "block": True}, {"name": "b", "matchers": ['error!=""']}]
    assert [alert.name for alert in run_replay([make_step(**CONTENT)], CONFIG | {"rules": rules}).get_firing()] == ["b"]
