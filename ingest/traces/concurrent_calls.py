"""Finds the tool calls that run concurrently with an identical call, and so are no reaction to its result."""

from collections.abc import Mapping
from itertools import islice

from haltwire.ingest.traces.span_node import SpanNode

_MAX_CANDIDATES = 100
_MAX_BRANCH_DEPTH = 5
_CLOCK_RESOLUTION_S = 0.002  # JavaScript rounds a start time down to the millisecond


class ConcurrentCalls:
    def __init__(self, nodes: Mapping[str, SpanNode]) -> None:
        self._nodes = nodes
        self._calls_by_hash: dict[int, dict[str, SpanNode]] = {}
        self._max_end_time = 0.0

    def add_node(self, node: SpanNode) -> None:
        self._calls_by_hash.setdefault(node.call_hash, {})[node.id] = node
        self._max_end_time = max(self._max_end_time, node.end_time)

    def remove_node(self, node: SpanNode) -> None:
        del self._calls_by_hash[node.call_hash][node.id]
        if not self._calls_by_hash[node.call_hash]:
            del self._calls_by_hash[node.call_hash]

    def is_first_of_later_turn(self, node: SpanNode) -> bool:
        """Whether there are identical calls, and all are in other traces."""
        calls = self._calls_by_hash.get(node.call_hash, {}).values()
        return bool(calls) and all(
            call.trace_hash != node.trace_hash for call in islice(reversed(calls), _MAX_CANDIDATES)
        )

    def classify_call(self, node: SpanNode) -> bool:
        """Set `node.is_concurrent`, and return whether its step is exempt from loop detection.

        A call arrives before its wrapper spans, such as a graph node, which lead to its sub-agent. If they show that
        the previous identical call was counted wrongly, this call is exempt instead.
        """
        if not (identical_calls := self._calls_by_hash.get(node.call_hash)):
            return False
        previous = next(reversed(identical_calls.values()))
        is_sibling = previous.parent_id == node.parent_id
        if is_sibling and node.start_time >= self._max_end_time:
            return False
        calls = list(islice(reversed(identical_calls.values()), _MAX_CANDIDATES))
        # Concurrent calls are not compared, or parallel sub-agents that all loop would exempt each other.
        node.is_concurrent = any(node.overlaps_span(call) for call in calls if not call.is_concurrent)
        node.is_concurrent = node.is_concurrent or self._is_first_of_parallel_branch(node, calls)
        return node.is_concurrent or (
            not (is_sibling or previous.is_concurrent) and self._is_first_of_parallel_branch(previous, calls[1:])
        )

    def _is_first_of_parallel_branch(self, node: SpanNode, calls: list[SpanNode]) -> bool:
        """Whether an ancestor of `node` has none of `calls`, and overlaps the ancestor of one at the same distance.

        An ancestor that has not arrived has the start time of its first child, which is usually a model call.
        """
        nodes, ancestor, branches = self._nodes, node, [(call, call) for call in calls]
        shared_ids: set[str] = set()
        for _ in range(_MAX_BRANCH_DEPTH):
            if not (parent := nodes.get(ancestor.parent_id or "")):
                return False
            ancestor = parent
            branches = [(call, other) for call, child in branches if (other := nodes.get(child.parent_id or ""))]
            shared_ids.update(other.id for _, other in branches)
            if ancestor.id in shared_ids:
                return False
            if any(
                max(ancestor.start_time, other.start_time) < min(node.end_time, call.end_time) - _CLOCK_RESOLUTION_S
                for call, other in branches
            ):
                return True
        return False
