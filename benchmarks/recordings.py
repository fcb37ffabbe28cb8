"""CPU time from an OTLP request to counted spend, against bare decoding: `python -m benchmarks.recordings FILE...`.

Each file is a recording of an SDK: gzipped OTLP JSON with one request to a line. The baseline parses the same requests
with the protobuf library, and reads each attribute of each span and log record.
"""

import argparse
import base64
import gc
import gzip
import io
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import httpx
from google.protobuf.json_format import MessageToDict, ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from haltwire.cli.jit import restart_with_jit
from haltwire.ingest.encoder import RecordEncoder
from haltwire.schemas.config import Config
from haltwire.server.routes.otlp import encode_export_body
from tests.support.kafka import create_test_cluster
from tests.support.stages import InMemoryStages

MESSAGE_TYPES = {"traces": ExportTraceServiceRequest, "logs": ExportLogsServiceRequest}
LIST_NAMES = {
    "traces": ("resource_spans", "scope_spans", "spans"),
    "logs": ("resource_logs", "scope_logs", "log_records"),
}
ID_KEYS = {"traceId", "spanId", "parentSpanId"}
TIME_FIELDS = ("start_time_unix_nano", "end_time_unix_nano", "time_unix_nano", "observed_time_unix_nano")
COPY_INTERVAL_NS = 60 * 10**9
LARGE_REQUEST_BYTES = 4 * 1024 * 1024
SENDER_COUNT = 32


class Request(NamedTuple):
    signal: str
    body: bytes
    is_json: bool = False


def parse_export(line):
    """Return the signal and the protobuf message of an export in OTLP JSON, whose ids may be hex or Base64."""

    def convert_ids(fields):
        for key in fields.keys() & ID_KEYS:
            raw_id = base64.b64decode(fields[key]) if fields[key].endswith("=") else bytes.fromhex(fields[key])
            fields[key] = base64.urlsafe_b64encode(raw_id).decode()
        return fields

    fields = json.loads(line, object_hook=convert_ids)
    signal = "logs" if "resourceLogs" in fields else "traces"
    return signal, ParseDict(fields, MESSAGE_TYPES[signal](), ignore_unknown_fields=True)


def iterate_records(signal, message):
    if signal == "logs":
        return (log for group in message.resource_logs for scope in group.scope_logs for log in scope.log_records)
    return (span for group in message.resource_spans for scope in group.scope_spans for span in scope.spans)


def copy_recordings(paths, copy_count):
    """Each copy has its own task ids and times. Otherwise its model calls would be second reports of another's."""
    exports = [parse_export(line) for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    requests = []
    for index in range(copy_count):
        for signal, original in exports:
            message = MESSAGE_TYPES[signal].FromString(original.SerializeToString())
            for record in iterate_records(signal, message):
                record.trace_id = record.trace_id and (index + 1).to_bytes(2) + record.trace_id[2:]
                for name in TIME_FIELDS:
                    if time_ns := getattr(record, name, 0):
                        setattr(record, name, time_ns - (copy_count - index) * COPY_INTERVAL_NS)
                for pair in record.attributes:
                    if pair.key in ("session.id", "conversation.id"):
                        pair.value.string_value += str(index)
            requests.append(Request(signal, message.SerializeToString()))
    return requests


def split_request(request):
    """Yield a request for each record, with its resource and scope."""
    message_type, (groups, scopes, records) = MESSAGE_TYPES[request.signal], LIST_NAMES[request.signal]
    for group in getattr(message_type.FromString(request.body), groups):
        for scope in getattr(group, scopes):
            for record in getattr(scope, records):
                fields = {"resource": group.resource, scopes: [{"scope": scope.scope, records: [record]}]}
                yield Request(request.signal, message_type(**{groups: [fields]}).SerializeToString())


def merge_requests(requests):
    """Concatenated protobuf messages are one message with the resources of all."""
    for signal in MESSAGE_TYPES:
        body = b""
        for request in requests:
            if request.signal == signal and len(body := body + request.body) > LARGE_REQUEST_BYTES:
                yield Request(signal, body)
                body = b""
        yield Request(signal, body)


def convert_to_json(request):
    def convert_ids(fields):
        return fields | {key: base64.b64decode(fields[key]).hex() for key in fields.keys() & ID_KEYS}

    fields = MessageToDict(MESSAGE_TYPES[request.signal].FromString(request.body), use_integers_for_enums=True)
    fields = json.loads(json.dumps(fields), object_hook=convert_ids)
    return Request(request.signal, json.dumps(fields, separators=(",", ":")).encode(), is_json=True)


def decode_bare(requests):
    """Return the number of records."""
    record_count = 0
    for signal, body, _ in requests:
        for record in iterate_records(signal, MESSAGE_TYPES[signal].FromString(body)):
            {
                pair.key: getattr(value := pair.value, value.WhichOneof("value") or "string_value")
                for pair in record.attributes
            }
            record_count += 1
    return record_count


def encode_requests(requests):
    encoder = RecordEncoder(Config())
    return [
        record for signal, body, is_json in requests for record in encode_export_body(body, encoder, is_json, signal)[0]
    ]


def run_stages(stages):
    stages.run_rounds(15)
    for stage_key in stages.stages:
        stages.save_checkpoint(stage_key)


def measure_cpu(function, argument):
    start_time = time.process_time()
    result = function(argument)
    return time.process_time() - start_time, result


def measure_in_memory(baseline_requests, requests):
    """Return the CPU seconds of the baseline, of encoding and of the stages, and the number of task events."""
    rounds = []
    for _ in range(3):
        bare_s, _ = measure_cpu(decode_bare, baseline_requests)
        encode_s, records = measure_cpu(encode_requests, requests)
        stages = InMemoryStages({}, time.time(), partition_count=1)
        for topic, value, key in records:
            stages.publisher.send_bytes(topic, key, value)
        rounds.append((bare_s, encode_s, measure_cpu(run_stages, stages)[0]))
        assert stages.read_daily_spend()
    event_count = sum(stage.get_event_stats()[0] for stage in stages.stages.values())
    return *map(min, zip(*rounds, strict=True)), event_count


def measure_worker(requests, event_count):
    """Return a worker process's CPU seconds from the first POST until it has processed about `event_count` events.

    The senders and the broker are other processes. The time includes loading the price list, and the final wait.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        redirect_stdout(io.StringIO()),  # the worker's log
        create_test_cluster(Path(directory)) as kafka,
    ):
        worker = kafka.start_worker()
        with httpx.Client(base_url=worker.url, trust_env=False, timeout=60) as http:

            def post_request(request):
                headers = {"Content-Type": "application/json" if request.is_json else "application/x-protobuf"}
                http.post(f"/v1/{request.signal}", content=request.body, headers=headers).raise_for_status()

            start_cpu_s = worker.get_metric("process_cpu_seconds_total")
            with ThreadPoolExecutor(SENDER_COUNT) as executor:
                list(executor.map(post_request, requests))
        # The last traces end after `otlp.grace`. The exact count depends on the order in which spans arrive.
        time.sleep(Config().otlp.grace + 3)
        previous_count = None
        while previous_count != (previous_count := worker.get_metric("haltwire_events_total")):
            time.sleep(1)
        assert previous_count > 0.9 * event_count, f"processed {previous_count} of about {event_count} events"
        return worker.get_metric("process_cpu_seconds_total") - start_cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--copies", type=int, default=120)
    parser.add_argument("--no-worker", action="store_true", help="skip the measurement through HTTP and Kafka")
    args = parser.parse_args()
    restart_with_jit()  # both as the worker does
    gc.set_threshold(10_000, 1, 3000)
    recorded = copy_recordings(args.files, args.copies)
    merged = list(merge_requests(recorded))
    single = [
        part for request in copy_recordings(args.files, max(1, args.copies // 10)) for part in split_request(request)
    ]
    cases = {
        "As recorded": (recorded, recorded),
        "As recorded, in JSON": (recorded, list(map(convert_to_json, recorded))),
        "4 MiB requests": (merged, merged),
        "One record to a request": (single, single),
    }
    print(f"{'CPU µs for each record':26}{'records':>8}{'bare':>7}{'encode':>8}{'stages':>8}{'ratio':>8}", end="")
    print("" if args.no_worker else f"{'worker':>9}{'ratio':>8}")
    for name, (baseline_requests, requests) in cases.items():
        record_count = decode_bare(baseline_requests)
        *seconds, event_count = measure_in_memory(baseline_requests, requests)
        bare_us, encode_us, stages_us = (value / record_count * 1e6 for value in seconds)
        row = f"{name:26}{record_count:8,}{bare_us:7.1f}{encode_us:8.1f}{stages_us:8.1f}"
        row += f"{(encode_us + stages_us) / bare_us:7.1f}×"
        if not args.no_worker:
            worker_us = measure_worker(requests, event_count) / record_count * 1e6
            row += f"{worker_us:9.1f}{worker_us / bare_us:7.1f}×"
        print(row, flush=True)


if __name__ == "__main__":
    main()
