"""Each ingest path, at two sizes ten times apart, and OTLP against bare protobuf decoding."""

import asyncio
import gzip
import json
import random
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import aiohttp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from haltwire.cli.event_sources import read_event_files
from haltwire.ingest.encoder import RecordEncoder
from haltwire.ingest.otlp.protobuf_decoder import decode_protobuf_export
from haltwire.ingest.otlp.spans import SpanConverter
from haltwire.ingest.traces.assembler import TraceAssembler
from haltwire.schemas.config import Config
from haltwire.server.app import serve_http
from haltwire.server.routes.otlp import encode_export_body
from haltwire.streams.kafka.embedded import run_embedded_broker
from haltwire.streams.worker import Worker
from tests.support.events import make_step
from tests.support.spans import (
    encode_json_export,
    encode_protobuf_export,
    make_agent_span,
    make_chat_span,
    make_export,
    make_tool_span,
)

SIZES = (2000, 20_000)
BATCH_SIZE = 500
CONFIG = Config()
ENCODER = RecordEncoder(CONFIG)


def make_events(count):
    page = {"url": "https://shop.example/list", "model": "house", "input_tokens": 1200, "output_tokens": 40}
    return [
        make_step(
            f"task-{index // 20}",
            index,
            "click",
            target=f"#row-{index}",
            args={"row": index},
            result=f"Opened row {index}",
            **page,
        )
        for index in range(count)
    ]


def make_spans(count, per_trace=21):
    """Model and tool calls in turn under an agent, with the attributes that pydantic-ai gives them."""
    spans = []
    for index in range(count):
        trace, position = f"{index // per_trace + 1:032x}", index % per_trace
        shared = {"gen_ai.agent.name": "shopper", "gen_ai.conversation.id": trace, "gen_ai.agent.call.id": trace}
        if position == per_trace - 1:
            spans.append(make_agent_span("run", None, index - position, index, attributes=shared, trace=trace))
        elif position % 2:
            call = shared | {"gen_ai.tool.call.id": f"call_{index}", "logfire.msg": "running tool: search"}
            args, result = json.dumps({"query": "shoes", "page": index}), f"Page {index} of the results. " * 5
            spans.append(
                make_tool_span(f"t{index}", "run", index, index + 0.9, args, result, attributes=call, trace=trace)
            )
        else:
            messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Find shoes. " * 20}]}])
            call = shared | {"gen_ai.provider.name": "openai", "gen_ai.response.model": "house"}
            call |= {
                "gen_ai.response.id": f"r{index}",
                "gen_ai.input.messages": messages,
                "gen_ai.output.messages": messages,
            }
            spans.append(make_chat_span(f"c{index}", "run", index, index + 0.9, (1200 + index, 40), call, trace=trace))
    return spans


def split_batches(items):
    return [items[offset : offset + BATCH_SIZE] for offset in range(0, len(items), BATCH_SIZE)]


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def make_run_log(count):
    line = '[STEP] step={0} action={{"action_type":"inspect","row":{0}}} reward=0.00 done=false error=null\n'
    return "".join(
        line.format(index) if index % 20 else "[START] task=t env=e model=m\n" for index in range(count)
    ).encode()


def measure_minimum_cpu(operation):
    """Seconds of the process's CPU time, which includes the embedded broker's where there is one."""
    times = []
    for _ in range(3):
        start_time = time.process_time()
        operation()
        times.append(time.process_time() - start_time)
    return min(times)


def measure_file_read(content):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input")
        path.write_bytes(content)
        return measure_minimum_cpu(lambda: deque(read_event_files([path], CONFIG), 0))


def measure_posts(path, content_type, bodies):
    async def post_bodies(brokers):
        config = Config.model_validate({"kafka": {"brokers": brokers}})
        async with (
            serve_http(Worker(config), "127.0.0.1:0") as url,
            aiohttp.ClientSession(url, raise_for_status=True) as http,
        ):
            times = []
            for _ in range(3):
                start_time = time.process_time()
                for body in bodies:
                    (await http.post(path, data=body, headers={"Content-Type": content_type})).release()
                times.append(time.process_time() - start_time)
        return min(times)

    with run_embedded_broker() as brokers:
        return asyncio.run(post_bodies(brokers))


def decode_bare(bodies):
    for body in bodies:
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            for scope in group.scope_spans:
                for span in scope.spans:
                    {pair.key: getattr(value := pair.value, value.WhichOneof("value")) for pair in span.attributes}


def convert_span_bodies(bodies):
    reader = SpanConverter(CONFIG.otlp)
    return [
        event
        for body in bodies
        for event in reader.convert_spans(decode_protobuf_export(body, reader.attribute_keys))[0]
    ]


def assemble_traces(make_events):
    traces = TraceAssembler(CONFIG)
    for event in make_events:
        traces.add_span(event, event.time, event.time)
        if traces.next_deadline <= event.time:
            traces.advance_time(event.time)


def measure_paths(count):
    native, traced = make_events(count), make_spans(count)
    protobuf_bodies = [encode_protobuf_export(batch) for batch in split_batches(traced)]
    shuffled = convert_span_bodies([encode_protobuf_export(make_spans(count // 4, count // 4))])
    random.Random(1).shuffle(shuffled)
    return {
        "JSON Lines file": measure_file_read(encode_json_lines(native)),
        "gzip file": measure_file_read(gzip.compress(encode_json_lines(native))),
        "JSON array file": measure_file_read(json.dumps(native, indent=1).encode()),
        "OTLP JSON file, one document": measure_file_read(encode_json_export(traced)),
        "OTLP JSON file, a request to a line": measure_file_read(
            encode_json_lines(map(make_export, split_batches(traced)))
        ),
        "Run log file": measure_file_read(make_run_log(count)),
        "POST /v1/events to Kafka": measure_posts(
            "/v1/events", "application/json", list(map(encode_json_lines, split_batches(native)))
        ),
        "POST /v1/traces to Kafka, JSON": measure_posts(
            "/v1/traces", "application/json", list(map(encode_json_export, split_batches(traced)))
        ),
        "POST /v1/traces to Kafka, protobuf": measure_posts("/v1/traces", "application/x-protobuf", protobuf_bodies),
        "Protobuf to events": measure_minimum_cpu(lambda: convert_span_bodies(protobuf_bodies)),
        "Protobuf to masked records": measure_minimum_cpu(
            lambda: [encode_export_body(body, ENCODER, False) for body in protobuf_bodies]
        ),
        "Spans to steps": measure_minimum_cpu(partial(assemble_traces, convert_span_bodies(protobuf_bodies))),
        "Spans to steps, one shuffled trace": measure_minimum_cpu(partial(assemble_traces, shuffled)) * 4,
        "Bare protobuf and attributes": measure_minimum_cpu(partial(decode_bare, protobuf_bodies)),
    }


def main():
    small, large = map(measure_paths, SIZES)
    print(f"{'CPU µs for each record':38}{SIZES[0]:>9,}{SIZES[1]:>9,}{'growth':>9}")
    for name in small:
        per_record_us = (small[name] / SIZES[0] * 1e6, large[name] / SIZES[1] * 1e6)
        print(f"{name:38}{per_record_us[0]:9.1f}{per_record_us[1]:9.1f}{large[name] / small[name]:8.1f}×")
    bare = large["Bare protobuf and attributes"]
    for name in ("Protobuf to events", "Protobuf to masked records", "POST /v1/traces to Kafka, protobuf"):
        print(f"{name}: {large[name] / bare:.1f}× bare decoding")


if __name__ == "__main__":
    main()
