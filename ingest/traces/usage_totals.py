"""Resolves model spans whose usage may not be that of one call. The tool spans around them are the evidence."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from operator import attrgetter

from haltwire.ingest.traces.span_node import NO_USAGE, SpanNode

_CLOCK_RESOLUTION_S = 1e-3


def resolve_totals(nodes: Collection[SpanNode]) -> Iterator[SpanNode]:
    """Update `earlier_usage` and `is_sum`, and yield each node that changed."""
    tool_starts = sorted(node.start_time for node in nodes if node.role == "tool")
    running_tool_starts = sorted(node.start_time for node in nodes if node.role == "tool" and node.accounting)
    calls = (node for node in nodes if node.role == "model" and node.accounting and node.usage != NO_USAGE)
    previous_siblings: dict[str | None, SpanNode] = {}
    for call in sorted(calls, key=attrgetter("start_time")):
        if call.accounting == "running":
            previous, previous_siblings[call.parent_id] = previous_siblings.get(call.parent_id), call
            earlier_usage = (
                previous.usage if previous and _is_continuation(previous, call, running_tool_starts) else NO_USAGE
            )
            if earlier_usage != call.earlier_usage:
                call.earlier_usage = earlier_usage
                yield call
        # A refund must use the price of its charge, so `is_sum` is final once the span is charged.
        elif call.accounting == "total" and call.charged_usage == NO_USAGE:
            call.is_sum = _has_time_between(tool_starts, call.start_time, call.end_time)
            yield call


def _is_continuation(previous: SpanNode, call: SpanNode, tool_starts: list[float]) -> bool:
    has_grown = call.usage[0] > previous.usage[0] and call.usage[1] >= previous.usage[1]
    return has_grown and _has_time_between(tool_starts, previous.end_time, call.start_time)


def _has_time_between(sorted_times: list[float], start: float, end: float) -> bool:
    index = bisect_left(sorted_times, start - _CLOCK_RESOLUTION_S)
    return index < len(sorted_times) and sorted_times[index] <= end + _CLOCK_RESOLUTION_S
