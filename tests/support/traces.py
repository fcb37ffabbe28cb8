"""Converts, assembles and replays spans in a given order."""

import math

from haltwire.ingest.otlp.json_decoder import decode_json_export
from haltwire.ingest.otlp.spans import SpanConverter
from haltwire.ingest.traces.assembler import TraceAssembler
from haltwire.schemas.config import Config
from haltwire.schemas.events import dump_event
from tests.support.events import T0, run_replay
from tests.support.spans import (
    encode_json_export,
)

PRICES = {"prices": {"house": {"input": 1, "output": 10}}}


def convert_spans(spans, config=None, resource=None):
    """Convert each span separately, to preserve the order of `spans`."""
    converter = SpanConverter(Config.model_validate(config or {}).otlp)
    return [
        converter.convert_spans(decode_json_export(encode_json_export([span], resource), converter.attribute_keys))[0][
            0
        ]
        for span in spans
    ]


def replay_spans(spans, config=None, until=None):
    return run_replay(
        [dump_event(event).decode() for event in convert_spans(spans, config)], PRICES | (config or {}), until
    )


def assemble_events(spans, config=None, resource=None):
    assembler = TraceAssembler(Config.model_validate(config or {}))
    added = [
        emitted
        for event in convert_spans(spans, config, resource)
        for emitted in assembler.add_span(event, event.time, T0)
    ]
    return added + assembler.advance_time(math.inf)


def filter_by_type(event_type, events):
    return [event for event in events if event.type == event_type]


def accumulate_input_tokens(events):
    totals = [0]
    for event in events:
        totals.append(totals[-1] + (event.input_tokens or 0))
    return totals
