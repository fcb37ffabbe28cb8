"""Counts each token of a trace once, although nested spans repeat usage and spans arrive in any order.

Each node aggregates the usage of its subtree, so adding a span takes one traversal to the root.
- A model call is billable unless a nested model call reports usage. An intermediate tool or agent span makes them
  separate calls.
- The usage of any other span is an aggregate. It is ignored if all of the span's own model calls report usage, since
  some frameworks accumulate it across runs. Otherwise the part that its descendants have not reported is billable.

A placeholder node with the role `gap` replaces a parent that has not arrived, so the nesting of two spans may be
unknown. Then one is charged and the other is deferred: the total may be temporarily too low, but never too high.
"""

from itertools import islice

from haltwire.ingest.traces.concurrent_calls import ConcurrentCalls
from haltwire.ingest.traces.report_pairs import ReportPairs
from haltwire.ingest.traces.span_node import NO_USAGE, TIME_TOLERANCE_S, Charge, SpanNode, Usage, subtract_usage
from haltwire.ingest.traces.usage_totals import resolve_totals

MAX_DEPTH = 200
_MAX_OVERLAP_CANDIDATES = 500  # only this many of the latest spans with usage are tested for nesting
_MAX_FAILED_NODES = 100
_MAX_UNMETERED_CANDIDATES = 20


class SpanTree:
    """The nodes of one trace. The caller stores `dirty_nodes` and then clears it."""

    def __init__(self) -> None:
        self.nodes: dict[str, SpanNode] = {}
        self.dirty_nodes: dict[str, SpanNode] = {}
        self.deferred_nodes: dict[str, SpanNode] = {}
        self.held_nodes: dict[str, SpanNode] = {}
        self.failed_nodes: tuple[SpanNode, ...] = ()
        self.unmetered_nodes: list[SpanNode] = []
        """The model calls without usage since `find_unmetered_call` last ran."""
        self.concurrent_calls = ConcurrentCalls(self.nodes)
        self._partial_totals: list[SpanNode] = []
        """Aggregates that count only if no record reports a single call."""
        self._pairs = ReportPairs()
        self._sources: set[str | None] = set()
        self._root_ids: set[str] = set()
        self._spans_with_usage: dict[str, SpanNode] = {}
        self._max_usage_end_time = 0.0
        self._response_hashes: set[int] = set()

    def index_node(self, node: SpanNode) -> None:
        self.nodes[node.id] = node
        if node.parent_id is None:
            self._root_ids.add(node.id)
        if node.response_hash:
            self._response_hashes.add(node.response_hash)
        if node.usage != NO_USAGE:
            self._spans_with_usage[node.id] = node
            self._sources.add(node.source)
            if node.role == "agent" and node.accounting == "partial" and not node.is_duplicate:
                self._partial_totals.append(node)
            self._max_usage_end_time = max(self._max_usage_end_time, node.end_time)
            if node.charged_usage != node.billable_usage:
                self.deferred_nodes[node.id] = node
        if node.needs_usage:
            self.unmetered_nodes.append(node)
        if node.has_failed:
            self.failed_nodes = (*self.failed_nodes, node)[-_MAX_FAILED_NODES:]
        if node.pair_key:
            self._pairs.add_node(node)
        if node.call_hash:
            self.concurrent_calls.add_node(node)
        if node.held_step:
            self.held_nodes[node.id] = node

    def remove_node(self, node: SpanNode) -> None:
        del self.nodes[node.id]
        self._spans_with_usage.pop(node.id, None)
        self._root_ids.discard(node.id)
        self._response_hashes.discard(node.response_hash)
        if node.pair_key:
            self._pairs.remove_node(node)
        if node.call_hash:
            self.concurrent_calls.remove_node(node)
        if node.accounting == "partial" and node in self._partial_totals:
            self._partial_totals.remove(node)

    def has_span(self, span_id: str) -> bool:
        return span_id in self.nodes and self.nodes[span_id].role != "gap"

    def add_node(self, node: SpanNode) -> tuple[bool, list[Charge]]:
        """Return whether `node` is a call that no other span has reported, and the resulting charges, refunds first."""
        if gap := self.nodes.pop(node.id, None):
            self._root_ids.discard(node.id)
            node.descendant_usage, node.has_unmetered_call = gap.descendant_usage, gap.has_unmetered_call
        if node.response_hash in self._response_hashes and self._has_response(node):
            node.role, node.usage, node.response_hash, node.pair_key = "other", NO_USAGE, 0, 0
        self._attach_node(node, has_children=gap is not None)
        charges: list[Charge] = []
        for ancestor in self.dirty_nodes.values():  # `_set_charge` adds no key for a node that is already dirty
            if ancestor.usage == NO_USAGE:
                continue
            if ancestor.charged_usage != ancestor.billable_usage:
                charges += self._set_charge(ancestor, NO_USAGE)
            else:
                self.deferred_nodes.pop(ancestor.id, None)
        is_new = node.role in ("model", "tool") and self._is_new_call(node, gap)
        is_pairable = bool(node.pair_key)
        if is_pairable and (other := self._pairs.pop_match(node)):
            is_new &= other.held_step is not None
            self.held_nodes.pop(other.id, None)
            node.held_step = other.held_step = None
            self.dirty_nodes[other.id] = other
            charges += self.mark_duplicate(other if node.is_log else node)
        if is_pairable and node.role == "model" and node.usage != NO_USAGE:  # its turn's total may have been charged
            while self._partial_totals:
                charges += self.mark_duplicate(self._partial_totals.pop())
        # An aggregate is always deferred, since its model calls identify their models more precisely.
        if node.role == "model" and node.billable_usage != NO_USAGE:
            overlapping = []
            if not is_pairable and node.start_time < self._max_usage_end_time + TIME_TOLERANCE_S:
                if other := self._find_second_report(node):
                    is_new = False
                    charges += self.mark_duplicate(other if other.contains_span(node) else node)
                overlapping = self._find_overlapping_spans(node)
                is_new &= not any(_are_duplicates(node, other) for other in overlapping)
            if not (overlapping or node.accounting):
                charges += self._set_charge(node, node.billable_usage)
        self.index_node(node)
        self.dirty_nodes[node.id] = node
        return is_new, charges

    def release_deferred(self, max_arrival_time: float) -> list[Charge]:
        """Charge the deferred spans that arrived by `max_arrival_time`.

        If a gap remains, nesting is inferred from the spans' times and token counts.
        """
        charges: list[Charge] = []
        due_nodes = [node for node in self.deferred_nodes.values() if node.arrival_time <= max_arrival_time]
        if any(node.accounting in ("running", "total") for node in due_nodes):
            for node in resolve_totals(self.nodes.values()):
                self.dirty_nodes[node.id] = node
                if node.charged_usage != NO_USAGE:
                    due_nodes.append(node)
        aggregates = {node.id: node for node in due_nodes if node.role != "model"}
        for node in due_nodes:
            overlapping = self._find_overlapping_spans(node)
            aggregates |= {other.id: other for other in overlapping if other.role != "model"}
            if node.role == "model" and not any(_are_duplicates(node, other) for other in overlapping):
                charges += self._set_charge(node, node.billable_usage)
        for aggregate in sorted(aggregates.values(), key=_get_nesting_key):
            if aggregate.accounting == "partial" and any(
                node.role == "model" for node in self._spans_with_usage.values()
            ):
                charges += self.mark_duplicate(aggregate)
                continue
            overlapping = self._find_overlapping_spans(aggregate)
            nested_usages = [other.charged_usage for other in overlapping if _is_part_of(other, aggregate)]
            nested_total = tuple(map(sum, zip(NO_USAGE, *nested_usages, strict=True)))
            charges += self._set_charge(aggregate, subtract_usage(aggregate.billable_usage, nested_total))
        return sorted(charges, key=lambda charge: charge.sign)

    def find_unmetered_call(self, skip_count: int) -> SpanNode | None:
        """Return a model call whose usage no span reports.

        The latest `skip_count` calls are left for the next check, since an enclosing span may still report them.
        """
        end = len(self.unmetered_nodes) - skip_count
        candidates, self.unmetered_nodes = (
            self.unmetered_nodes[:end][-_MAX_UNMETERED_CANDIDATES:],
            self.unmetered_nodes[end:],
        )
        metered = [
            node
            for node in islice(reversed(self._spans_with_usage.values()), _MAX_OVERLAP_CANDIDATES)
            # An ignored aggregate covers no call.
            if not node.needs_usage and (node.role == "model" or node.billable_usage != NO_USAGE)
        ]
        sources = {node.source for node in metered}
        return next(
            (
                node
                for node in candidates
                if not (node.has_unknown_output and node.source in sources)  # some providers omit a count of 0
                and not any(node.contains_span(other) or other.contains_span(node) for other in metered)
            ),
            None,
        )

    def mark_duplicate(self, node: SpanNode) -> list[Charge]:
        """Stop counting `node`, and return its refund if it has been charged."""
        node.is_duplicate, node.held_step, self.dirty_nodes[node.id] = True, None, node
        self.held_nodes.pop(node.id, None)
        return self._set_charge(node, NO_USAGE)

    def is_complete(self, since: float) -> bool:
        """Return whether all work that ended since that time has a local root, even if the trace root is missing."""
        work_nodes = (
            node for node in self.nodes.values() if node.role in ("model", "tool", "chain") and node.end_time >= since
        )
        return all(
            node.is_local_root or any(ancestor.is_local_root for ancestor in self._list_ancestors(node))
            for node in work_nodes
        )

    def ends_with_failed_call(self, span_id: str) -> bool:
        """Whether the last model call that is a child or a grandchild of the span has failed."""
        calls = (
            node
            for node in (self.nodes.values() if self.failed_nodes else ())
            if node.role == "model" and any(ancestor.id == span_id for ancestor in self._list_ancestors(node)[:2])
        )
        last_call = max(calls, key=lambda node: node.start_time, default=None)
        return last_call is not None and last_call.has_failed

    def _list_ancestors(self, node: SpanNode) -> list[SpanNode]:
        """Return the nearest first."""
        ancestors: list[SpanNode] = []
        while (parent := self.nodes.get(node.parent_id or "")) and len(ancestors) < MAX_DEPTH:
            ancestors.append(node := parent)
        return ancestors

    def _find_root(self, node: SpanNode) -> SpanNode:
        return ancestors[-1] if (ancestors := self._list_ancestors(node)) else node

    def _attach_node(self, node: SpanNode, has_children: bool) -> None:
        if node.parent_id is None:
            return
        if node.parent_id not in self.nodes and node.parent_id != node.id:
            gap = SpanNode(node.parent_id, "gap", node.start_time, node.end_time, node.arrival_time)
            gap.trace_hash, self.nodes[gap.id], self.dirty_nodes[gap.id] = node.trace_hash, gap, gap
            self._root_ids.add(gap.id)
        if node.parent_id == node.id or (has_children and self._find_root(node).parent_id == node.id):  # a cycle
            node.parent_id = None
            return
        if node.usage == NO_USAGE and node.role != "model" and not (has_children and any(node.descendant_usage)):
            return
        delta = node.subtree_usage
        is_unmetered = node.needs_usage or (node.has_unmetered_call and node.role in ("chain", "other"))
        for ancestor in self._list_ancestors(node):
            if not any(delta):
                return
            delta = ancestor.add_descendant_usage(delta, is_unmetered)
            is_unmetered = is_unmetered and ancestor.role in ("gap", "chain", "other")
            self.dirty_nodes[ancestor.id] = ancestor

    def _is_new_call(self, node: SpanNode, gap: SpanNode | None) -> bool:
        if node.role == "tool":
            parent = self.nodes.get(node.parent_id or "")
            if parent and parent.role == "gap":
                parent.tool_hash, self.dirty_nodes[parent.id] = node.tool_hash, parent
            # Two instrumentors on one call produce a parent and a child span with the same tool name.
            has_same_tool_parent = parent and parent.role == "tool" and parent.tool_hash == node.tool_hash
            return not (has_same_tool_parent or (gap and gap.tool_hash == node.tool_hash))
        if node.descendant_usage[0]:
            return False
        for ancestor in self._list_ancestors(node):
            if ancestor.role in ("model", "tool", "agent"):
                return not (ancestor.role == "model" and ancestor.descendant_usage[0] == 1)
        return True

    def _has_response(self, node: SpanNode) -> bool:
        """Whether an earlier span with the same `response_hash` is the same call. Stubs and local servers reuse ids."""
        return node.has_unique_response_id or any(
            other.response_hash == node.response_hash
            and (other.overlaps_span(node) or other.contains_span(node) or node.contains_span(other))
            for other in islice(reversed(self._spans_with_usage.values()), _MAX_OVERLAP_CANDIDATES)
        )

    def _find_second_report(self, node: SpanNode) -> SpanNode | None:
        """Return another instrumentor's span for the same model call. Callback-based ones are siblings, not parents."""
        if self._sources <= {node.source}:
            return None
        reports = [
            other
            for other in islice(reversed(self._spans_with_usage.values()), _MAX_OVERLAP_CANDIDATES)
            if other.usage[:2] == node.usage[:2]
            and other.source != node.source
            and other.role == "model"
            and other.billable_usage != NO_USAGE
            and (other.contains_span(node) or node.contains_span(other))
        ]
        return min(reports, key=lambda other: abs(other.end_time - node.end_time), default=None)

    def _find_overlapping_spans(self, node: SpanNode) -> list[SpanNode]:
        """Return the charged spans that may become ancestors or descendants of `node` when a gap is filled."""
        root = self._find_root(node)
        if self._root_ids <= {root.id}:
            return []
        overlapping = []
        for other in islice(reversed(self._spans_with_usage.values()), _MAX_OVERLAP_CANDIDATES):
            is_inside, is_outside = _may_contain(other, node), _may_contain(node, other)
            if (
                not (is_inside or is_outside)
                or other.charged_usage == NO_USAGE
                or (other_root := self._find_root(other)) is root
            ):
                continue
            if (is_inside and root.role == "gap") or (is_outside and other_root.role == "gap"):
                overlapping.append(other)
        return overlapping

    def _set_charge(self, node: SpanNode, usage: Usage) -> list[Charge]:
        """Refund the node's `charged_usage` and charge `usage`, so that each is priced whole, not as a difference."""
        previous_usage, node.charged_usage = node.charged_usage, usage
        if usage == node.billable_usage:
            self.deferred_nodes.pop(node.id, None)
        else:
            self.deferred_nodes[node.id] = node
        if usage == previous_usage:
            return []
        self.dirty_nodes[node.id] = node
        refunds = [] if previous_usage == NO_USAGE else [Charge(node, previous_usage, -1)]
        return refunds if usage == NO_USAGE else [*refunds, Charge(node, usage, 1)]


def _may_contain(outer: SpanNode, inner: SpanNode) -> bool:
    return outer.trace_hash == inner.trace_hash and (outer.contains_span(inner) or outer.parent_id is None)


def _are_duplicates(call: SpanNode, other: SpanNode) -> bool:
    """Model calls can be concurrent, so only identical token counts indicate a duplicate."""
    return other.role == "model" and call.usage[:2] == other.usage[:2]


def _is_part_of(part: SpanNode, total: SpanNode) -> bool:
    return _may_contain(total, part) and (part.role == "model" or _get_nesting_key(part) < _get_nesting_key(total))


def _get_nesting_key(node: SpanNode) -> tuple[bool, float, Usage, str]:
    return node.parent_id is None, round(node.end_time - node.start_time, 4), node.usage, node.id
