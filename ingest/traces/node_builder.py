"""Copies a span's fields into its stored node and trace, with secrets masked."""

import re
from functools import partial

from xxhash import xxh32_intdigest, xxh64_intdigest

from haltwire.common.masking import Masker
from haltwire.ingest.traces.span_node import NO_USAGE, SpanNode
from haltwire.ingest.traces.trace import LABEL_PREFIX, Trace
from haltwire.schemas.config import Config
from haltwire.schemas.events import MAX_LABELS, Event
from haltwire.schemas.spans import Span
from haltwire.state.cache import BoundedCache

_MIN_UNIQUE_ID_LENGTH = 24
_MAX_ERROR_LENGTH = 200
_has_no_output = re.compile("embed|rerank|moderat", re.IGNORECASE).search


class NodeBuilder:
    def __init__(self, config: Config) -> None:
        masker = self._masker = Masker(config.mask)
        self.masked_names = BoundedCache(partial(masker.mask_text, limit=256))
        self._masked_attributes = BoundedCache[tuple[str, str], str](
            lambda pair: masker.mask_value(dict([pair]), 256).popitem()[1]
        )

    def populate_node(self, trace: Trace, event: Event, span: Span, node: SpanNode) -> SpanNode:
        masked_names, role = self.masked_names, span.role
        node.parent_id = shorten_span_id(span.parent_id) if span.parent_id else None
        node.is_local_root = role == "agent" or bool(span.remote_parent)
        node.has_failed, node.accounting = bool(event.error), span.accounting
        if event.error and event.type == "step" and not span.group:
            message = event.error if isinstance(event.error, str) else event.result
            node.error = message and self._masker.mask_text(message, _MAX_ERROR_LENGTH)
        if role == "tool":
            node.tool_hash = xxh32_intdigest((event.action or "").encode())
        if role == "tool" or event.action == "embeddings":
            node.action = masked_names[event.action or role]
        if event.model:
            node.model = trace.model = masked_names[event.model]
        if span.source:
            node.source = masked_names[span.source]
        if event.input_tokens or event.output_tokens or event.cost_usd or event.usage_details:
            input_tokens, output_tokens = event.input_tokens or 0, event.output_tokens or 0
            node.usage = (input_tokens, output_tokens, event.cache_read_tokens or 0, event.cache_write_tokens or 0, 1)
            node.cost_usd, node.usage_details = event.cost_usd, event.usage_details
            node.has_unknown_output = event.output_tokens is None
            if role == "model" and not (input_tokens and output_tokens) and event.cost_usd is None:
                lacks_output = node.has_unknown_output and not _has_no_output(f"{event.action} {event.model}")
                node.needs_usage = not event.error and (lacks_output if input_tokens else output_tokens > 0)
            node.provider = event.provider and masked_names[event.provider]
            node.service_tier = event.service_tier and masked_names[event.service_tier]
            if span.response_id:  # some servers reuse ids, so the token counts must match too
                node.response_hash = xxh64_intdigest(f"{span.response_id}{node.usage[:2]}".encode()) >> 1
                node.has_unique_response_id = len(span.response_id) >= _MIN_UNIQUE_ID_LENGTH
        elif role == "model":
            # Few instrumentors report the tokens of embeddings, and no setting changes that.
            node.needs_usage = not event.error and event.cost_usd is None and event.action != "embeddings"
        if span.group:
            node.trace_hash, node.is_log = xxh32_intdigest((span.trace_id or "").encode()), bool(span.is_log)
            if span.has_two_signals and event.type == "step":
                call = span.call_id or event.action if role == "tool" else span.prompt_tokens or node.usage[0]
                node.pair_key = xxh64_intdigest(f"{role}{call}".encode()) >> 1
        # A model call that is a whole trace may be the provider SDK's report of a call that a framework also reports.
        is_lone_call = (
            role == "model"
            and node.usage != NO_USAGE
            and not (span.parent_id or span.group or event.goal or event.items is not None)
        )
        if is_lone_call:
            node.accounting = "partial"
        if is_lone_call or (role == "tool" and span.accounting == "partial"):
            node.held_step = (masked_names[event.action or role], span.call_id)
        return node

    def merge_attributes(self, trace: Trace, event: Event, span: Span, start_time: float) -> bool:
        """Return whether a value in `trace.attributes` changed. Outer spans have precedence, in any arrival order."""
        has_changed = False
        if event.labels:
            for name, value in event.labels.items():
                has_changed |= self._merge_attribute(trace, LABEL_PREFIX + name, value, (0, start_time))
        if event.task_type:
            has_changed |= self._merge_attribute(trace, "task_type", event.task_type, (span.type_rank or 0, start_time))
        if event.agent:
            has_changed |= self._merge_attribute(trace, "agent", event.agent, (0, start_time))
        return has_changed

    def _merge_attribute(self, trace: Trace, name: str, value: str, precedence: tuple[int, float]) -> bool:
        current = trace.attributes.get(name)
        if precedence >= current[:2] if current else len(trace.attributes) >= MAX_LABELS:
            return False
        masked_value = self._masked_attributes[name, value]
        trace.attributes[name[:256]] = (*precedence, masked_value)
        return not current or current[2] != masked_value


def shorten_span_id(span_id: str) -> str:
    """Hash an id that is unsafe in a row key. An event with a `span` may come from any producer, with any id."""
    return span_id if len(span_id) <= 16 and " " not in span_id else f"{xxh64_intdigest(span_id.encode()):x}"
