"""Converts each span or log record to an event, independently of its trace. `traces/assembler.py` combines them."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import cast, get_args

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh32_hexdigest

from haltwire.ingest.adapters import REGISTRY
from haltwire.ingest.adapters.base import SpanFields
from haltwire.ingest.adapters.registry import ReadPlan
from haltwire.ingest.attributes import MAX_NAME_LENGTH, Attributes, get_first, is_true, parse_count, to_name
from haltwire.ingest.otlp.conversations import ConversationFinder
from haltwire.ingest.otlp.logs import LOG_KEYS, convert_log
from haltwire.ingest.otlp.outcomes import EXCEPTION_KEYS, read_error
from haltwire.ingest.otlp.records import LABEL_PREFIX, STATUS_ERROR, STATUS_OK, RawLog, RawRecord, RawSpan
from haltwire.ingest.otlp.tool_calls import MAX_CONTENT_LENGTH, read_tool_call
from haltwire.ingest.otlp.usage import add_tool_input_tokens, has_usage, read_provider, read_usage
from haltwire.ingest.traces.task_events import move_to_group
from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.event_coercion import OUTCOME_ALIASES
from haltwire.schemas.events import MAX_LABELS, Event, TaskOutcome
from haltwire.schemas.settings.otlp import Otlp
from haltwire.schemas.spans import Span, SpanRole
from haltwire.state.cache import BoundedDict

_REMOTE_PARENT_FLAGS = 0x300
_INVALID_TRACE_ID, _INVALID_SPAN_ID = "0" * 32, "0" * 16
_OUTCOMES = frozenset(get_args(TaskOutcome))
_PROCESS_KEYS = ("service.name", "service.instance.id", "host.name", "process.pid")
_MAX_PLANS = 1000
_TRAILING_NUMBER = re.compile(r"[ _-]\d{1,9}$")


class _Identity(Struct):
    """The attributes of a resource or a span that describe its task."""

    task_id: str | None
    root_id: str | None
    task_type: str | None
    type_rank: int | None
    labels: dict[str, str]


class _Plan(Struct):
    read: ReadPlan
    has_identity: bool
    has_annotations: bool


class SpanConverter:
    """Not thread-safe. Reuse one, since it caches how to read each combination of scope and attribute keys."""

    def __init__(self, settings: Otlp) -> None:
        self._settings = settings
        self._annotation_keys = frozenset((*settings.goal, *settings.items, *settings.outcome))
        self._identity_keys = frozenset(
            chain(settings.task_id, settings.root_id, settings.task_type, *settings.labels.values())
        )
        self.attribute_keys = REGISTRY.all_keys.union(
            LOG_KEYS, EXCEPTION_KEYS, self._annotation_keys, self._identity_keys, settings.empty_ok, settings.url
        )
        """Every attribute key that the converter reads, except those that start with `LABEL_PREFIX`."""
        self._plans = BoundedDict[tuple[str, ...], _Plan](_MAX_PLANS)
        self._conversations = ConversationFinder()
        self._set_resource({})

    def convert_spans(self, records: Iterable[RawRecord]) -> tuple[list[Event], list[InvalidEventError]]:
        """Return the events sorted by end time, and an error for each invalid record."""
        events: list[Event] = []
        errors, self._conversations = [], ConversationFinder()
        for record in records:
            if isinstance(record, InvalidEventError):
                errors.append(record)
                continue
            try:
                events += self.convert_record(record)
            except InvalidEventError as error:
                errors.append(error.with_traceback(None))
        events.sort(key=lambda event: event.time or 0)
        self._conversations.annotate_events(events)
        return events, errors

    def convert_record(self, record: RawSpan | RawLog) -> list[Event]:
        """Return no event for a log record that reports no call. Raises `InvalidEventError`."""
        plan = self._get_plan(record)
        if isinstance(record, RawLog):
            return self._convert_log(record, plan, is_span_event=False)
        _validate_span(record)
        if extract_logs := plan.read.sender.extract_logs:
            logs = extract_logs(record)
            events = [
                event for log in logs for event in self._convert_log(log, self._get_plan(log), is_span_event=True)
            ]
            if record.name in plan.read.sender.retained_spans:
                events.append(self._convert_span(record, _read_fields(record, plan.read), plan))
            return events
        return [self._convert_span(record, _read_fields(record, plan.read), plan)]

    def get_source(self, record: RawSpan | RawLog) -> str:
        return self._get_plan(record).read.source

    def _convert_log(self, log: RawLog, plan: _Plan, *, is_span_event: bool) -> list[Event]:
        if not (raw_span := convert_log(log, plan.read.sender.log_events)):
            return []
        _validate_span(raw_span)
        if plan.read.sender.has_two_signals:  # it is paired with its span, and must not also be nested in it
            raw_span.parent_id, raw_span.is_log = "", not is_span_event
        fields = _read_fields(raw_span, plan.read)
        if fields.role == "other" and not plan.has_annotations:  # such as each chunk of a streamed response
            return []
        event = self._convert_span(raw_span, fields, plan)
        # A record without usage, such as one for a request, describes a call that another record reports.
        role = event.span and event.span.role
        is_model_call = role == "model" and (event.input_tokens is not None or event.error)
        return [event] if role == "tool" or is_model_call else []

    def _get_plan(self, record: RawSpan | RawLog) -> _Plan:
        keys = record.attributes
        cache_key = (record.scope, *keys)
        return self._plans.get(cache_key) or self._plans.put(
            cache_key,
            _Plan(
                REGISTRY.get_plan(record.scope[:MAX_NAME_LENGTH], REGISTRY.all_keys.intersection(keys)),
                any(key in self._identity_keys or key.startswith(LABEL_PREFIX) for key in keys),
                not self._annotation_keys.isdisjoint(keys),
            ),
        )

    def _convert_span(self, raw_span: RawSpan, fields: SpanFields, plan: _Plan) -> Event:
        parent_id, name, attributes = raw_span.parent_id, raw_span.name, raw_span.attributes
        start_ns, end_ns, status_code = raw_span.start_ns, raw_span.end_ns, raw_span.status_code
        if raw_span.resource is not self._resource:
            self._set_resource(raw_span.resource)
        span, event = Span(role=fields.role or "other"), Event(type="start", task_id=raw_span.trace_id)
        span.is_log, span.accounting = raw_span.is_log or None, fields.accounting
        event.id, event.span, event.time = raw_span.span_id, span, (end_ns or start_ns) / 1e9 or None
        if parent_id and parent_id != _INVALID_SPAN_ID:
            span.parent_id = parent_id
            span.remote_parent = raw_span.flags & _REMOTE_PARENT_FLAGS == _REMOTE_PARENT_FLAGS or span.is_log
        elif status_code == STATUS_OK and not plan.read.sender.ignores_ok_status:
            span.status = "ok"
        if 0 < start_ns <= end_ns:
            event.duration_s = min((end_ns - start_ns) / 1e9, 1e9)
        if status_code == STATUS_ERROR or fields.error_type is not None or fields.error_message is not None:
            read_error(event, span, fields, raw_span)
        elif fields.hides_errors and span.status is None:
            span.status = "inherited"
        if plan.has_annotations:
            self._read_annotations(event, span, attributes, name)
        if span.role == "tool":
            event.type, span.source, span.call_id = "step", plan.read.source, to_name(fields.call_id)
            event.url = to_name(get_first(attributes, self._settings.url), MAX_CONTENT_LENGTH // 8)
            read_tool_call(event, span, fields, raw_span)
        elif span.role != "other":
            event.model = to_name(fields.model)
            if span.role == "model":
                event.type, event.action = "step", to_name(fields.operation) or "chat"
                span.source, span.process = plan.read.source, self._process
                span.response_id = to_name(fields.response_id)
            elif span.role == "chain" and not event.goal:
                event.action = _TRAILING_NUMBER.sub("", name[:MAX_NAME_LENGTH]) or "step"
        elif fields.call_id and event.duration_s:  # part of a tool call, which must precede the tool's span
            event.time, event.duration_s = start_ns / 1e9, None
        if span.role == "model" or has_usage(fields):
            read_provider(event, fields)
            read_usage(event, fields)
            if fields.tool_input_tokens:
                add_tool_input_tokens(event, span, fields)
        event.agent = to_name(fields.agent)
        span.has_two_signals = plan.read.sender.has_two_signals or None
        self._assign_task(event, span, fields, attributes, plan)
        if fields.conversation_id is not None and span.group is None and self._settings.turn_gap:
            self._conversations.add_span(raw_span, fields)
        return event

    def _read_annotations(self, event: Event, span: Span, attributes: Attributes, span_name: str) -> None:
        """Read the attributes that the application sets itself: `goal`, `items`, `empty_ok` and `outcome`."""
        settings = self._settings
        event.goal = is_true(get_first(attributes, settings.goal)) or None
        event.items = parse_count(get_first(attributes, settings.items))
        event.empty_ok = is_true(get_first(attributes, settings.empty_ok)) or None
        outcome = (to_name(get_first(attributes, settings.outcome)) or "").strip().lower()
        if (outcome := OUTCOME_ALIASES.get(outcome, outcome)) in _OUTCOMES:
            event.outcome, span.stated_outcome = cast(TaskOutcome, outcome), True
        if span.role in ("other", "chain") and span.parent_id and (event.goal or event.items is not None):
            span.role = "tool"
        elif event.goal:
            event.action = to_name(span_name) or "goal"

    def _assign_task(self, event: Event, span: Span, fields: SpanFields, attributes: Attributes, plan: _Plan) -> None:
        identity = self._resource_identity
        if span.role == "other":  # its resource, such as a gateway's or a database's, does not describe the agent
            identity = self._resource_ids
        if plan.has_identity:
            identity = self._read_identity(attributes, {} if span.role == "other" else self._resource, identity)
        task_id, event.root_id, event.labels = identity.task_id, identity.root_id, identity.labels or None
        event.task_type, span.type_rank = identity.task_type, identity.type_rank
        groups_by_conversation = plan.read.sender.groups_by_conversation
        if fields.conversation_id is None and (groups_by_conversation or (event.type == "step" and not span.parent_id)):
            fields.conversation_id = self._resource.get("session.id")  # no trace covers the run of such a call
        if task_id:
            move_to_group(event, span, task_id, "task")
        elif groups_by_conversation and (conversation_id := to_name(fields.conversation_id)):
            move_to_group(event, span, conversation_id, "conversation")
        span.is_turn = fields.is_turn or None

    def _set_resource(self, resource: Attributes) -> None:
        self._resource = resource
        self._resource_identity = self._read_identity(resource, {}, _Identity(None, None, None, None, {}))
        self._resource_ids = replace(self._resource_identity, task_type=None, type_rank=None, labels={})
        self._process = xxh32_hexdigest(repr([resource.get(key) for key in _PROCESS_KEYS]).encode())

    def _read_identity(self, attributes: Attributes, resource: Attributes, defaults: _Identity) -> _Identity:
        settings = self._settings
        task_types = (
            (task_type, rank)
            for rank, key in enumerate(settings.task_type)
            if (task_type := to_name(attributes.get(key) or resource.get(key)))
            and not task_type.startswith("unknown_service")
        )
        values = {
            key.removeprefix(LABEL_PREFIX): attributes[key]
            for key in sorted(attributes)
            if key.startswith(LABEL_PREFIX)
        }
        for label, keys in settings.labels.items():
            values.setdefault(label, get_first(attributes, keys))
        labels = {label[:MAX_NAME_LENGTH]: text for label, value in values.items() if (text := to_name(value))}
        task_type, type_rank = next(task_types, (None, None))
        return _Identity(
            to_name(get_first(attributes, settings.task_id)) or defaults.task_id,
            to_name(get_first(attributes, settings.root_id)) or defaults.root_id,
            task_type,
            type_rank,
            dict(list((defaults.labels | labels).items())[:MAX_LABELS]),
        )


def _validate_span(span: RawSpan) -> None:
    if len(span.trace_id) != 32 or span.trace_id == _INVALID_TRACE_ID:
        raise InvalidEventError("traceId: expected 32 hex digits, not all zero")
    if len(span.span_id) != 16 or span.span_id == _INVALID_SPAN_ID or len(span.parent_id) not in (0, 16):
        raise InvalidEventError("spanId, parentSpanId: expected 16 hex digits, and a spanId that is not all zero")
    if not (0 <= span.start_ns < 2**64 and 0 <= span.end_ns < 2**64):
        raise InvalidEventError("startTimeUnixNano, endTimeUnixNano: expected nanoseconds since 1970")


def _read_fields(raw_span: RawSpan, plan: ReadPlan) -> SpanFields:
    attributes, fields = raw_span.attributes, SpanFields()
    for field, key in plan.field_keys.items():
        setattr(fields, field, attributes[key])
    for key, roles in plan.role_tables:
        if role := roles.get(str(attributes[key]).lower()):
            fields.role = role
            break
    if adjust_fields := plan.sender.adjust_fields:
        adjust_fields(fields, raw_span)
    if fields.role is None:
        fields.role = _infer_role(fields, raw_span)
    return fields


def _infer_role(fields: SpanFields, raw_span: RawSpan) -> SpanRole:
    """Return the role of a span to which no adapter assigns one."""
    if "gen_ai.tool.name" in raw_span.attributes:
        return "tool"
    if not has_usage(fields):
        return "other"
    return "model" if fields.model and (raw_span.parent_id or raw_span.is_log) else "chain"
