"""The stored state of one span. It is serialized as an array: add fields only at the end, with defaults."""

from operator import add, sub
from typing import Literal

import msgspec

from haltwire.schemas.spans import Accounting, SpanRole
from haltwire.schemas.structs import specialize_stores
from haltwire.schemas.usage import UsageDetail

TIME_TOLERANCE_S = 1e-5

type Usage = tuple[int, ...]
"""Input, output, cache read and cache write tokens, then the number of spans that reported them."""
NO_USAGE: Usage = (0, 0, 0, 0, 0)
_NO_SUBTREE_USAGE = (0, 0, *NO_USAGE)  # model call count, count of those with usage, billable usage


@specialize_stores
class SpanNode(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    id: str
    role: SpanRole | Literal["gap"]
    start_time: float
    end_time: float
    arrival_time: float
    parent_id: str | None = None
    descendant_usage: tuple[int, ...] = _NO_SUBTREE_USAGE
    is_local_root: bool = False
    """True for an agent span, and for a span whose parent is in another process."""
    tool_hash: int = 0
    """The hash of the tool name. For a gap, that of its latest tool child."""
    usage: Usage = NO_USAGE
    model: str | None = None
    cost_usd: float | None = None
    response_hash: int = 0
    charged_usage: Usage = NO_USAGE
    """The usage that has been emitted in events."""
    charged_model: str | None = None
    """The model of the emitted usage. A refund must use the same model."""
    provider: str | None = None
    service_tier: str | None = None
    usage_details: dict[UsageDetail, float] | None = None
    source: str | None = None
    has_failed: bool = False
    needs_usage: bool = False
    """True for a successful model call that lacks its input or its output token count."""
    trace_hash: int = 0
    """Distinguishes the traces of a task that has several."""
    is_log: bool = False
    pair_key: int = 0
    """Set until another record of the same call arrives. See `report_pairs.py`."""
    is_duplicate: bool = False
    """Whether another record, which is not a descendant, has been counted in its place."""
    accounting: Accounting | None = None
    earlier_usage: Usage = NO_USAGE
    """The part of a running total that belongs to earlier calls."""
    is_sum: bool = False
    """True for a model span that covers several calls."""
    held_step: tuple[str, str | None] | None = None
    """The action and call id of a step that waits for another report of the same call."""
    call_hash: int = 0
    """The hash of the tool name and arguments, on a tool call that became a step."""
    is_concurrent: bool = False
    """See `concurrent_calls.py`."""
    has_unknown_output: bool = False
    """True if the span has no output token count, so that the 0 in `usage` is not an empty response."""
    has_unmetered_call: bool = False
    """Whether one of the span's own model calls has `needs_usage`."""
    has_unique_response_id: bool = False
    action: str | None = None
    """Set for a tool call or an embedding."""
    step_hashes: bytes = b""
    """The hashes of a tool call's arguments and result. See `turns.build_first_spans`."""
    error: str | None = None
    """The masked start of a call's error message, which shows a conversation whether a retry is due to an outage."""

    @property
    def billable_usage(self) -> Usage:
        """The part of `usage` that is billable, given the descendants that have arrived."""
        if self.usage == NO_USAGE or self.is_duplicate:
            return NO_USAGE
        if self.descendant_usage[1] and (not self.has_unmetered_call or self.role == "model" or self.accounting):
            return NO_USAGE
        part = self.earlier_usage if self.role == "model" else self.descendant_usage[2:]
        return self.usage if part == NO_USAGE else subtract_usage(self.usage, part)

    @property
    def subtree_usage(self) -> tuple[int, ...]:
        """This node's contribution to its parent's `descendant_usage`."""
        counts, usage = self.descendant_usage[:2], self.descendant_usage[2:]
        if self.role == "model":
            counts = (counts[0] or 1, counts[1] or self.usage[-1])
        elif self.role in ("tool", "agent"):
            counts = (0, 0)
        return counts + _add_counts(usage, self.billable_usage)

    def add_descendant_usage(self, delta: tuple[int, ...], has_unmetered_call: bool) -> tuple[int, ...]:
        """Return the resulting change of `subtree_usage`."""
        if self.usage == NO_USAGE and self.role in ("gap", "chain", "other"):
            self.descendant_usage = _add_counts(self.descendant_usage, delta)
            self.has_unmetered_call |= has_unmetered_call
            return delta
        previous_usage = self.subtree_usage
        self.has_unmetered_call |= has_unmetered_call
        self.descendant_usage = _add_counts(self.descendant_usage, delta)
        return tuple(map(sub, self.subtree_usage, previous_usage, strict=True))

    def overlaps_span(self, other: SpanNode) -> bool:
        return max(self.start_time, other.start_time) < min(self.end_time, other.end_time) - TIME_TOLERANCE_S

    def contains_span(self, other: SpanNode) -> bool:
        """Return whether `other` lies within this span's time."""
        return (
            self.start_time - TIME_TOLERANCE_S <= other.start_time
            and other.end_time <= self.end_time + TIME_TOLERANCE_S
        )


class Charge(msgspec.Struct, gc=False):
    node: SpanNode
    usage: Usage
    sign: int


def _add_counts(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    if left in (NO_USAGE, _NO_SUBTREE_USAGE):
        return right
    return left if right == NO_USAGE else tuple(map(add, left, right, strict=True))


def subtract_usage(total: Usage, part: Usage) -> Usage:
    if part == NO_USAGE:
        return total
    differences = map(sub, total, part, strict=True)
    input_tokens, output_tokens, cache_read, cache_write, _ = (max(0, difference) for difference in differences)
    if not (input_tokens or output_tokens):
        return NO_USAGE
    cache_read = min(cache_read, input_tokens)
    return input_tokens, output_tokens, cache_read, min(cache_write, input_tokens - cache_read), 1
