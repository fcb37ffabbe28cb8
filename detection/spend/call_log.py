"""Matches the model calls that a task reports itself with those that its spans report, by their token counts.

Each side's unmatched calls are a multiset, so the task is charged for the larger count in any arrival order.
"""

from struct import Struct

from haltwire.detection.task import SpanCalls, Task

_ENTRY_SIZE = 8
_pack_entry = Struct(">Q").pack
_MAX_LOG_BYTES = 128 * _ENTRY_SIZE


def record_own_call(task: Task, input_tokens: int, output_tokens: int) -> bool:
    """Return whether to charge a call that the task reported in an event."""
    entry, spans = _encode_entry(input_tokens, output_tokens), task.span_calls
    if spans and _has_entry(spans.unmatched, entry):
        spans.unmatched, spans.matched = _remove_entry(spans.unmatched, entry), spans.matched[-_MAX_LOG_BYTES:] + entry
        return False
    task.own_calls = task.own_calls[-_MAX_LOG_BYTES:] + entry
    return True


def record_span_call(task: Task, input_tokens: int, output_tokens: int) -> bool:
    """Return whether to apply a span's charge, or its refund if the counts are negative."""
    entry = _encode_entry(abs(input_tokens), abs(output_tokens))
    spans = task.span_calls = task.span_calls or SpanCalls()
    if input_tokens < 0 or output_tokens < 0:
        if _has_entry(spans.unmatched, entry) or not _has_entry(spans.matched, entry):
            spans.unmatched = _remove_entry(spans.unmatched, entry)
            return True
        spans.matched, task.own_calls = _remove_entry(spans.matched, entry), task.own_calls + entry
        return False
    if _has_entry(task.own_calls, entry):
        task.own_calls, spans.matched = _remove_entry(task.own_calls, entry), spans.matched[-_MAX_LOG_BYTES:] + entry
        return False
    spans.unmatched = spans.unmatched[-_MAX_LOG_BYTES:] + entry
    return True


def _find_entry(log: bytes, entry: bytes) -> int:
    """Return the offset of `entry`, or -1. The same bytes can also occur across two entries."""
    offset = log.find(entry)
    while offset > 0 and offset % _ENTRY_SIZE:
        offset = log.find(entry, offset + 1)
    return offset


def _has_entry(log: bytes, entry: bytes) -> bool:
    return _find_entry(log, entry) >= 0


def _remove_entry(log: bytes, entry: bytes) -> bytes:
    offset = _find_entry(log, entry)
    return log if offset < 0 else log[:offset] + log[offset + _ENTRY_SIZE :]


def _encode_entry(input_tokens: int, output_tokens: int) -> bytes:
    return _pack_entry((input_tokens << 20) + output_tokens)
