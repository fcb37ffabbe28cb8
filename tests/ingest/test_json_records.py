import io
import json
import tracemalloc

import pytest

from haltwire.ingest.encoder import RecordEncoder
from haltwire.ingest.files import EventFileReader
from haltwire.ingest.json_records import split_body
from haltwire.schemas.config import Config
from haltwire.server.routes.events import encode_event_body
from tests.support.events import make_step


def read_file_kinds(body):
    items = EventFileReader("events.json", Config()).read_events(io.BufferedReader(io.BytesIO(body)))
    return [type(item).__name__ for item in items]


def read_request_result(body):
    _, accepted_count, rejections = encode_event_body(body, RecordEncoder(Config()))
    return accepted_count, [rejection["index"] for rejection in rejections]


@pytest.mark.parametrize("item", [b"[],", b"{},"])
@pytest.mark.parametrize(
    ("read", "expected"), [(read_file_kinds, ["Event", "DeadLetter", "Event"]), (read_request_result, (2, [1]))]
)
def test_oversized_array_element_is_rejected_without_being_decoded(item, read, expected):
    step = json.dumps(make_step()).encode()
    body = b'[%b,{"task_id": "t", "action": "a", "args": [%b0]},%b]' % (step, item * 4_000_000, step)
    tracemalloc.start()
    try:
        assert read(body) == expected
        assert tracemalloc.get_traced_memory()[1] < 6 * len(body)
    finally:
        tracemalloc.stop()


def test_split_body_returns_each_element_of_an_array_longer_than_the_scan_window():
    records = [b'{"a": NaN, "b": "%b"}' % ("é}".encode() * length) for length in range(0, 170_000, 9973)]
    records.insert(5, b'{"a": "%b"}' % (b"}" * 2_000_000))
    assert list(split_body(b"[%b]" % b",".join(records))) == records
