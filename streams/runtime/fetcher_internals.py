"""Changes to aiokafka's fetcher, through private APIs. `test_faust_internals.py` fails if one of these changes."""

from collections.abc import Callable
from typing import Any

from aiokafka.consumer.fetcher import FetchResult, PartitionRecords

from haltwire.streams.runtime.large_batches import BoundedBatches, patch_decompression

MAX_FETCH_BYTES = 2 * 2**20
"""The decoded size at which a fetch from one partition is cut. The rest stays compressed until the next one."""


class DecodedRecords(list[Any]):
    size_bytes = 0


def patch_fetcher() -> None:
    # Use the C parser's records directly: copying one into a dataclass costs as much as parsing its event.
    PartitionRecords._consumer_record = staticmethod(lambda tp, record: record)
    FetchResult.getall = _decode_records
    patch_decompression()


def _decode_records(result: FetchResult, max_records: int | None = None) -> DecodedRecords:
    """Replaces `getall`, which bounds only the record count: 1 MB on the wire may be hundreds once decompressed."""
    records, size_bytes = DecodedRecords(), 0
    if not (result.check_assignment(result._topic_partition) and result.has_more()):
        return records
    append_record, partition_records = records.append, result._partition_records
    if type(partition_records._records) is not BoundedBatches:  # its iterator has not started
        partition_records._records = BoundedBatches(partition_records._records)
    for record in partition_records._records_iterator:
        append_record(record)
        size_bytes += len(record.value or b"") + len(record.key or b"")
        if record.headers:
            size_bytes += sum(len(name) + len(value or b"") + 1 for name, value in record.headers)
        if size_bytes >= MAX_FETCH_BYTES:
            break
    result._update_position()
    if size_bytes < MAX_FETCH_BYTES:
        result._partition_records = None
    records.size_bytes = size_bytes
    return records


def observe_offset_resets(state: Any, on_reset: Callable[[int, int], None]) -> None:
    """Call `on_reset(old_offset, new_offset)` when the offset of the `TopicPartitionState` is out of range.

    aiokafka then moves to the earliest offset, and tells no caller.
    """
    state_type, old_offset = type(state), 0

    def await_reset(strategy: int) -> None:
        nonlocal old_offset
        old_offset = state.position
        state_type.await_reset(state, strategy)

    def reset_to(new_offset: int) -> None:
        if new_offset != old_offset:
            on_reset(old_offset, new_offset)
        state_type.reset_to(state, new_offset)

    state.await_reset, state.reset_to = await_reset, reset_to
