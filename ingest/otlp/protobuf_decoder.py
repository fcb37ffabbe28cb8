"""Decodes an OTLP export in protobuf.

A fully decoded body of tiny spans uses 60 times its encoded size in memory. The body is therefore split and its records
are counted first, and then decoded in batches. Traces and logs have the same field numbers down to the record.
"""

import base64
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from haltwire.ingest.attributes import Attributes
from haltwire.ingest.json_records import MAX_RECORDS, TooManyRecordsError
from haltwire.ingest.otlp.protobuf_messages import parse_log_record, parse_span
from haltwire.ingest.otlp.records import LABEL_PREFIX, RawLog, RawRecord, RawSpan, Signal, SpanEvent
from haltwire.schemas.errors import InvalidEventError

_FIELD_1_TAG, _FIELD_2_TAG = 1 << 3 | 2, 2 << 3 | 2  # field number and wire type of an embedded message
_FIELDS_PER_SPAN = 15  # an upper bound on the enclosing fields of a span with its own resource and scope
_LARGE_SPAN_BYTES = 1024 * 1024
_BATCH_BYTES = 256 * 1024  # alternating between the decoder and its caller for each record is 7% slower
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}

type _Range = tuple[int, int]
"""The start and end offset of a message in the body. Only a record is copied, when it is decoded."""


class _Group(NamedTuple):
    """An encoded resource or scope, and the groups or the ranges of the records in it."""

    header: bytes
    items: list[Any]


def decode_protobuf_export(body: bytes, keys: frozenset[str], signal: Signal = "traces") -> Iterator[RawRecord]:
    """Yield each span or log record, or its error. Raises `InvalidEventError` if `body` is not an export request.

    Only labels and the attributes in `keys` are decoded: prompts are most of a span's size, and are slow to copy.
    """
    decode_record = _decode_raw_span if signal == "traces" else _decode_raw_log
    batch: list[RawRecord] = []
    batch_start = 0
    try:
        for encoded_resource, scopes in _split_export(body):
            resource = _decode_attributes(Resource.FromString(encoded_resource).attributes)
            for encoded_scope, records in scopes:
                scope = InstrumentationScope.FromString(encoded_scope).name
                for start, end in records:
                    batch.append(decode_record(body[start:end], resource, scope, keys))
                    if end - batch_start > _BATCH_BYTES:
                        yield from batch
                        batch, batch_start = [], end
        yield from batch
    except DecodeError, IndexError, KeyError:
        raise InvalidEventError(f"not an OTLP export of {signal} in protobuf") from None


def _split_export(body: bytes) -> list[_Group]:
    """Return a group of scopes for each resource."""
    field_quota = iter(range(MAX_RECORDS * _FIELDS_PER_SPAN))
    resources, remaining_count = [], MAX_RECORDS
    for resource in _split_group(body, (0, len(body)), field_quota, MAX_RECORDS, _FIELD_1_TAG).items:
        header, encoded_scopes = _split_group(body, resource, field_quota, MAX_RECORDS)
        scopes = []
        for encoded_scope in encoded_scopes:
            scopes.append(scope := _split_group(body, encoded_scope, field_quota, remaining_count))
            remaining_count -= len(scope.items)
            for start, end in scope.items:
                if end - start > _LARGE_SPAN_BYTES:  # count its attributes and events
                    _split_group(body, (start, end), field_quota, MAX_RECORDS, item_tag=0)
        resources.append(_Group(header, scopes))
    return resources


def _split_group(
    body: bytes, parent: _Range, field_quota: Iterator[int], max_items: int, item_tag: int = _FIELD_2_TAG
) -> _Group:
    """Return the first field of `parent`, and those with `item_tag`. Each field consumes one item of `field_quota`."""
    headers, items, (end, parent_end) = [], [], parent
    while end < parent_end:
        tag, start = _read_varint(body, end)
        if tag & 7 == _DELIMITED:
            length, start = _read_varint(body, start)
            end = start + length
        else:
            end = _read_varint(body, start)[1] if tag & 7 == _VARINT else start + _FIXED_SIZES[tag & 7]
        if end > parent_end or tag < 8:
            raise DecodeError
        if tag == item_tag:
            items.append((start, end))
        elif tag == _FIELD_1_TAG:
            headers.append(body[start:end])
        if next(field_quota, None) is None or len(items) > max_items:
            raise TooManyRecordsError("spans")
    return _Group(b"".join(headers), items)


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value of the varint at `offset`, and its end offset."""
    if (byte := data[offset]) <= 0x7F:
        return byte, offset + 1
    value = shift = 0
    while (byte := data[offset]) > 0x7F and shift < 63:
        value, shift, offset = value | (byte & 0x7F) << shift, shift + 7, offset + 1
    return value | byte << shift, offset + 1


def _decode_raw_span(encoded_span: bytes, resource: Attributes, scope: str, keys: frozenset[str]) -> RawRecord:
    try:
        span = parse_span(encoded_span)
    except DecodeError:
        return InvalidEventError("not a span in protobuf")
    status = span.status
    return RawSpan(
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        span.name,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.flags,
        status.code,
        status.message,
        _select_attributes(span.attributes, keys),
        resource,
        scope,
        partial(_decode_events, span, keys),
    )


def _decode_events(span: Span, keys: frozenset[str]) -> Iterator[SpanEvent]:
    for event in span.events:
        attributes = _decode_attributes(pair for pair in event.attributes if pair.key in keys)
        yield SpanEvent(event.name, event.time_unix_nano, attributes)


def _decode_raw_log(encoded_log: bytes, resource: Attributes, scope: str, keys: frozenset[str]) -> RawRecord:
    try:
        log = parse_log_record(encoded_log)
    except DecodeError:
        return InvalidEventError("not a log record in protobuf")
    time_ns, attributes = log.time_unix_nano or log.observed_time_unix_nano, _select_attributes(log.attributes, keys)
    return RawLog(log.trace_id.hex(), log.span_id.hex(), log.event_name, time_ns, attributes, resource, scope)


def _select_attributes(values: Mapping[str, AnyValue], keys: frozenset[str]) -> Attributes:
    all_keys = list(values)
    selected_keys = keys.intersection(all_keys)
    if LABEL_PREFIX in "".join(all_keys):
        selected_keys |= {key for key in all_keys if key.startswith(LABEL_PREFIX)}
    return {
        key: decoded
        for key in selected_keys
        if (decoded := (value := values[key]).string_value or value.int_value)
        or (decoded := _decode_value(value)) not in (None, "")
    }


def _decode_attributes(pairs: Iterable[KeyValue]) -> Attributes:
    return {pair.key: value for pair in pairs if (value := _decode_value(pair.value)) not in (None, "")}


def _decode_value(value: AnyValue) -> Any:
    match field_name := value.WhichOneof("value"):
        case "string_value" | "int_value" | "double_value" | "bool_value":
            return getattr(value, field_name)
        case "array_value":
            return [_decode_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _decode_attributes(value.kvlist_value.values)
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
    return None
