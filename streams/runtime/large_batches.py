"""Reads a gzip or zstd batch record by record if it is large, since 1 MB may decompress to gigabytes.

aiokafka decompresses a batch whole. That is kept for lz4 and snappy, which expand at most 255 and 22 times.
"""

import io
from collections.abc import Buffer, Callable, Iterator
from compression import gzip, zstd
from functools import partial
from typing import IO, Any, cast

from aiokafka.record._crecords import default_records
from aiokafka.record._crecords.default_records import DefaultRecord, DefaultRecordBatch

MAX_BATCH_BYTES = 8 * 2**20
"""A batch that decompresses to more is streamed. A record in it is cut to this size, and so rejected as an event."""
_STREAMED_CODECS = (DefaultRecordBatch.CODEC_GZIP, DefaultRecordBatch.CODEC_ZSTD)
_LOG_APPEND_TIME = 1


class _LargeBatchError(Exception):
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream


class BoundedBatches:
    """Wraps the `MemoryRecords` of a fetch."""

    def __init__(self, batches: Any) -> None:
        self.has_next, self._get_next_batch = batches.has_next, batches.next_batch

    def next_batch(self) -> Any:
        batch = self._get_next_batch()
        return _BoundedBatch(batch) if getattr(batch, "compression_type", None) in _STREAMED_CODECS else batch


class _BoundedBatch:
    def __init__(self, batch: DefaultRecordBatch) -> None:
        self._batch = batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __iter__(self) -> Iterator[DefaultRecord]:
        try:
            return cast("Iterator[DefaultRecord]", iter(self._batch))
        except _LargeBatchError as error:
            return _stream_records(self._batch, error.stream)


def patch_decompression() -> None:
    default_records.gzip_decode = partial(_decompress_batch, gzip.open)
    default_records.zstd_decode = partial(_decompress_batch, zstd.open)


def _decompress_batch(open_stream: Callable[[IO[bytes]], Any], payload: Buffer) -> bytes:
    stream, chunks, size_bytes = open_stream(io.BytesIO(payload)), [], 0
    while chunk := stream.read1(2**16):
        chunks.append(chunk)
        if (size_bytes := size_bytes + len(chunk)) > MAX_BATCH_BYTES:
            stream.seek(0)
            raise _LargeBatchError(stream)
    return b"".join(chunks)


def _stream_records(batch: DefaultRecordBatch, stream: IO[bytes]) -> Iterator[DefaultRecord]:
    """Parse Kafka's record format, version 2. Headers are skipped."""
    while record_size := _read_varint(stream):
        record_end = stream.tell() + record_size
        stream.read(1)  # attributes
        timestamp = batch.first_timestamp + _read_varint(stream)
        timestamp = batch.max_timestamp if batch.timestamp_type == _LOG_APPEND_TIME else timestamp
        offset = batch.base_offset + _read_varint(stream)
        key, value = _read_field(stream), _read_field(stream)
        stream.seek(record_end)
        yield DefaultRecord(offset, timestamp, batch.timestamp_type, key, value, [])


def _read_field(stream: IO[bytes]) -> bytes | None:
    if (size_bytes := _read_varint(stream)) < 0:
        return None
    content = stream.read(min(size_bytes, MAX_BATCH_BYTES))
    stream.seek(size_bytes - len(content), io.SEEK_CUR)
    return content


def _read_varint(stream: IO[bytes]) -> int:
    """Read a ZigZag-encoded integer. Returns 0 at the end of `stream`."""
    value = shift = 0
    while byte := stream.read(1):
        value, shift = value | (byte[0] & 0x7F) << shift, shift + 7
        if byte[0] < 0x80:
            break
    return (value >> 1) ^ -(value & 1)
