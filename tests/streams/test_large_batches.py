"""One compressed batch is decoded in bounded memory, whatever its decompressed size."""

import tracemalloc
from types import SimpleNamespace

import pytest
from aiokafka.consumer.fetcher import READ_COMMITTED, FetchResult, PartitionRecords
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from haltwire.streams.runtime.fetcher_internals import patch_fetcher
from haltwire.streams.runtime.large_batches import MAX_BATCH_BYTES


def build_batch(codec, values):
    builder = DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 2**30)
    for offset, value in enumerate(values):
        builder.append(offset, 1000 + offset, b"key" if offset % 2 else None, value, [("name", b"header")])
    return bytes(builder.build())


def summarize_records(batch, fetch_offset):
    records = PartitionRecords(None, MemoryRecords(batch), [], fetch_offset, None, None, True, READ_COMMITTED)
    result = SimpleNamespace(_topic_partition=None, _partition_records=records, _update_position=lambda: None)
    result.check_assignment = result.has_more = lambda *_: result._partition_records is not None
    while fetch := FetchResult.getall(result):
        yield from [(item.offset, item.timestamp, item.key, item.value and len(item.value)) for item in fetch]


@pytest.mark.parametrize("codec", [DefaultRecordBatch.CODEC_GZIP, DefaultRecordBatch.CODEC_ZSTD], ids=["gzip", "zstd"])
def test_large_batch_gives_its_records_in_bounded_memory_and_cuts_an_oversized_one(codec):
    sizes = [5, None, *[400_000] * 100, 2 * MAX_BATCH_BYTES, 7]
    batch = build_batch(codec, (size and b"x" * size for size in sizes))
    patch_fetcher()
    tracemalloc.start()
    try:
        records = list(summarize_records(batch, fetch_offset=1))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (
        records
        == [
            (offset, 1000 + offset, b"key" if offset % 2 else None, size and min(size, MAX_BATCH_BYTES))
            for offset, size in enumerate(sizes)
        ][1:]
    )
    assert peak_bytes < 4 * MAX_BATCH_BYTES  # the batch decompresses to nearly seven times that limit
