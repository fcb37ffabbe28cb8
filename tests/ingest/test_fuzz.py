"""Seeded mutation fuzzing of the parsers. HALTWIRE_TEST_FUZZ sets the number of cases.

Each parser must return events or dead letters, or raise its own error type. Its events must survive serialization and a
replay.
"""

import gzip
import io
import json
import os
import random
from contextlib import suppress
from copy import deepcopy

import pytest

from haltwire.config.loader import load_yaml
from haltwire.ingest.adapters import REGISTRY
from haltwire.ingest.encoder import RecordEncoder
from haltwire.ingest.files import EventFileReader
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError, HaltwireError, InvalidEventError
from haltwire.schemas.event_parser import parse_event
from haltwire.server.routes.events import encode_event_body
from haltwire.server.routes.otlp import encode_export_body
from haltwire.streams.replay import Replay
from tests.config.test_loader import TEXT
from tests.ingest.test_files import EVENTS, LINES, RUN_LOG
from tests.support.sdk_records import MODEL_CALLS, TOOL_CALLS
from tests.support.spans import (
    convert_export_to_protobuf,
    encode_attributes,
    encode_json_export,
    encode_protobuf_export,
    make_export,
    make_nested_run,
    make_span,
    make_tool_span,
)

CASE_COUNT = int(os.environ.get("HALTWIRE_TEST_FUZZ", 300))
CONFIG = Config()
ANNOTATIONS = {"haltwire.goal": True, "haltwire.items": 3, "haltwire.outcome": "empty", "haltwire.label.team": "a"}
SPANS = [
    *make_nested_run(),
    make_tool_span("t", "helper", 8, 9, {"q": [1]}, "r", failure="x"),
    make_span("mark", "helper", 8, 9, ANNOTATIONS),
]
ENCODER = RecordEncoder(CONFIG)
SPAN_EVENTS = [json.loads(record.value) for record in encode_export_body(encode_json_export(SPANS), ENCODER, True)[0]]
BYTE_FRAGMENTS = [
    b"\0",
    b"\xff",
    b"\n",
    b"\r",
    b'"',
    b"\\",
    b"\\ud83d",
    b"[" * 3000,
    b'{"a":' * 300,
    b"9" * 5000,
    b"&a *a ",
    b"${",
]
EDGE_VALUES = [
    *(
        None,
        True,
        -1,
        0,
        1e308,
        10**30,
        float("nan"),
        "",
        " ",
        "NaN",
        "1e999",
        "\ud83d",
        "x" * 5000,
        [],
        {},
        [[]],
        {"a": {}},
    ),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59", "model", "usage", "step", SPANS[1]["spanId"]),
    *({"stringValue": "{"}, {"intValue": "9" * 30}, {"doubleValue": "NaN"}, {"arrayValue": {"values": [None]}}),
]


def mutate_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        offset, source_offset = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        fragment = rng.choice(
            [b"", rng.randbytes(1), rng.choice(BYTE_FRAGMENTS), content[source_offset : source_offset + 40]]
        )
        content[offset : offset + rng.choice([0, 1, len(fragment), 40])] = fragment
    return bytes(content)


def mutate_values(rng, value, rate):
    if rng.random() < rate:
        return rng.choice(EDGE_VALUES)
    if isinstance(value, dict):
        return {key: mutate_values(rng, item, rate) for key, item in value.items()}
    return [mutate_values(rng, item, rate) for item in value] if isinstance(value, list) else value


def generate_cases(content=None, value=None):
    rng = random.Random(7)
    for _ in range(CASE_COUNT):
        if value is not None and (content is None or rng.random() < 0.5):
            yield json.dumps(
                mutate_values(rng, value, rng.choice([0.003, 0.05])), indent=rng.choice([None, 1])
            ).encode()
        else:
            yield mutate_bytes(rng, content)


def replay_items(items):
    return Replay(CONFIG, lambda record: record.model_dump_json()).run(items).events


FILES = {
    "lines": (LINES, None),
    "array": (json.dumps(EVENTS, indent=1).encode(), EVENTS),
    "gzip": (gzip.compress(LINES, 0, mtime=0), None),
    "otlp": (encode_json_export(SPANS), make_export(SPANS)),
    "exported spans": (None, SPAN_EVENTS),
    "run log": (RUN_LOG, None),
}


@pytest.mark.parametrize("input_format", FILES)
def test_file_reader_handles_mutated_files(input_format):
    event_count = 0
    for content in generate_cases(*FILES[input_format]):
        with suppress(HaltwireError):
            event_count += replay_items(
                EventFileReader("f", CONFIG).read_events(io.BufferedReader(io.BytesIO(content)))
            )
    assert event_count > CASE_COUNT / 2  # enough inputs remain valid to exercise the engine


BODIES = {
    "events": (encode_event_body, LINES, EVENTS),
    "protobuf": (lambda body, encoder: encode_export_body(body, encoder, False), encode_protobuf_export(SPANS), None),
    "json": (
        lambda body, encoder: encode_export_body(body, encoder, True),
        encode_json_export(SPANS),
        make_export(SPANS),
    ),
}
SDK_EXPORTS = [*MODEL_CALLS.values(), *TOOL_CALLS.values()]
LOGS = {"resourceLogs": [group for export in SDK_EXPORTS for group in export.get("resourceLogs", ())]}
BODIES |= {
    "protobuf logs": (
        lambda body, encoder: encode_export_body(body, encoder, False, "logs"),
        convert_export_to_protobuf(LOGS),
        None,
    ),
    "json logs": (
        lambda body, encoder: encode_export_body(body, encoder, True, "logs"),
        json.dumps(LOGS).encode(),
        LOGS,
    ),
}


@pytest.mark.parametrize("input_format", BODIES)
def test_request_parser_handles_mutated_bodies(input_format):
    read, *samples = BODIES[input_format]
    event_count = 0
    for body in generate_cases(*samples):
        records = []
        with suppress(InvalidEventError):
            records = read(body, ENCODER)[0]
        event_count += replay_items(
            [parse_event(record.value) for record in records if record.topic != CONFIG.kafka.topics.dead_letters]
        )
    assert event_count > CASE_COUNT / 10


def mutate_attribute_value(value, rng):
    """Return a value of any type, or `value` with one part of its JSON replaced."""
    with suppress(TypeError, ValueError):
        if isinstance(document := json.loads(value), dict | list) and rng.random() < 0.7:
            return json.dumps(replace_random_value(document, rng))
    return rng.choice([True, -1, 10**18, 1e308, "x", "{", "[]", "null", '{"input": {}}', [], [1], {}, {"a": [{}]}])


def replace_random_value(document, rng):
    if not (isinstance(document, dict | list) and document) or rng.random() < 0.2:
        return rng.choice(EDGE_VALUES)
    key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
    document[key] = replace_random_value(document[key], rng)
    return document


def test_adapters_handle_attributes_of_any_type():
    rng, keys, event_count = random.Random(1), sorted(REGISTRY.all_keys), 0
    for _ in range(CASE_COUNT):
        exports = deepcopy(rng.choices(SDK_EXPORTS, k=4))
        for export in exports:
            ((group,),) = export.values()
            (scope,) = group.get("scopeSpans") or group["scopeLogs"]
            (record,) = scope.get("spans") or scope["logRecords"]
            pairs = rng.choice([record, *record.get("events", ())])["attributes"]
            values = {pair["key"]: pair["value"].get("stringValue") for pair in rng.choices(pairs, k=rng.randrange(3))}
            values |= dict.fromkeys(rng.choices(keys, k=rng.randrange(30)))
            pairs += encode_attributes({key: mutate_attribute_value(value, rng) for key, value in values.items()})
        records = [
            record for export in exports for record in encode_export_body(json.dumps(export).encode(), ENCODER, True)[0]
        ]
        event_count += replay_items(
            [parse_event(record.value) for record in records if record.topic != CONFIG.kafka.topics.dead_letters]
        )
    assert event_count > CASE_COUNT


def test_conversation_finder_handles_mutated_prompts_and_ids():
    rng, event_count = random.Random(1), 0
    messages = [
        {"role": "user", "parts": [{"type": "text", "content": "hi"}]},
        {"type": "human", "data": {"text": "hi"}},
    ]
    for _ in range(CASE_COUNT // 3):
        spans = deepcopy(SPANS)
        for span in rng.sample(spans, 3):
            prompt = mutate_attribute_value(json.dumps(mutate_values(rng, messages, 0.1)), rng)
            conversation_id = rng.choice(["c1", mutate_attribute_value(None, rng)])
            span["attributes"] += encode_attributes({"gen_ai.input.messages": prompt, "session.id": conversation_id})
        records = [
            record for span in spans for record in encode_export_body(encode_json_export([span]), ENCODER, True)[0]
        ]
        event_count += replay_items(
            [parse_event(record.value) for record in records if record.topic != CONFIG.kafka.topics.dead_letters]
        )
    assert event_count > CASE_COUNT


@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_load_yaml_handles_mutated_files(tmp_path):
    loaded_count = 0
    for content in generate_cases(
        TEXT.encode() + b"detectors: {stall: {after: 5m}}\nserver: {listen: '${file:x:-:1}'}\nmask: ['a+']\n"
    ):
        (tmp_path / "c.yaml").write_bytes(content)
        with suppress(ConfigError):
            loaded_count += bool(load_yaml(tmp_path / "c.yaml", Config))
    assert loaded_count
