"""Adapts the events that spans become to a task that may also send events of its own, and reports what spans lack."""

from haltwire.common.digests import hash_step
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.polling import has_polled
from haltwire.detection.fleet_messages import ModelCallReported, get_call_partition_key
from haltwire.detection.task import Task
from haltwire.detection.telemetry_gaps import TelemetryGapReporter
from haltwire.ingest.adapters import REGISTRY
from haltwire.ingest.traces.assembler import ModelCall
from haltwire.ingest.traces.trace import Trace
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.schemas.spans import PROMPT_ACTION

_MAX_FLUSH_DELAY_S = 60
"""A span that ends this soon after its task's end belongs to that run."""
_MAX_CALLS_WITHOUT_ARGUMENTS = 3
"""Fewer calls with a result but no arguments may be calls of a tool that takes none."""


def join_task(task: Task, trace: Trace, event: Event, time: float) -> None:
    """Adapt a start or label event to an existing `task`. If the task is running, its own events take precedence."""
    if event.type == "start":
        trace.is_joined = time <= task.ended_at + _MAX_FLUSH_DELAY_S if task.ended_at else bool(task.active_at)
    if trace.is_joined:
        event.type = "usage"
        event.task_type = None if "task_type" in task.labels else event.task_type
        event.agent = None if "agent" in task.labels else event.agent
        event.labels = {name: value for name, value in (event.labels or {}).items() if name not in task.labels}


def match_own_step(task: Task, step: Event) -> bool:
    """Count a step from a span, and return whether it is one that `task` has already reported itself.

    The two reports have no common id, unless one is a hook's. A second report of a tool call would be a repeat.
    """
    if not step.span or step.span.call_id:
        return False
    task.span_step_count += 1
    if task.span_step_count > task.step_count:
        return False
    if step.span.role == "model":
        return bool(task.own_calls or (task.span_calls and task.span_calls.matched))
    return hash_step(step)[0] in task.step_hashes


def is_movable(task: Task | None, trace: Trace, config: Config) -> bool:
    """Whether `task`, which has the id of `trace`, has nothing that a move to a conversation would lose."""
    if task is None:
        return True
    if task.active_at and not trace.is_task:  # its program reports, and reads commands, under the trace id
        return False
    if has_polled(task) and isinstance(config.get_detector_settings(task.task_type).loop.polling, list):
        return False  # a moved step has no arguments for the matchers, and would count as a repeat
    return not (task.alerts or task.halts or any(key.startswith("conduct") for key in task.memory))


def build_call_message(call: ModelCall) -> ModelCallReported:
    node = call.node
    return ModelCallReported(
        get_call_partition_key(node.usage[0]),
        node.end_time,
        call.task_id,
        call.root_id,
        node.id,
        (node.usage[0], node.usage[1]),
        node.source or "",
        node.end_time - node.start_time,
        call.process,
        node.response_hash,
        is_root=node.parent_id is None and not node.trace_hash,
    )


class SpanGapReporter:
    def __init__(self, context: DetectionContext) -> None:
        self._config = context.config
        self._reporter = TelemetryGapReporter(context)

    def check_tool_call(self, task: Task, trace: Trace, event: Event, time: float) -> None:
        if not (span := event.span) or event.action == PROMPT_ACTION:  # a prompt's arguments are synthetic
            return
        if not span.missing_content:
            trace.calls_without_arguments = None
        elif trace.calls_without_arguments is not None:
            trace.calls_without_arguments += 1
        is_missing = (
            span.missing_content == "all" or (trace.calls_without_arguments or 0) >= _MAX_CALLS_WITHOUT_ARGUMENTS
        )
        if is_missing and self._config.get_detector_settings(task.task_type).loop.enabled:
            remedy = REGISTRY.find_sender(span.source or "").arguments_remedy
            effect = "Loops and rules on arguments cannot be detected"
            self._report_gap(task, time, "arguments", span.source, f"tool calls without arguments. {effect}: {remedy}")

    def report_unmetered_call(self, task: Task, time: float, source: str) -> None:
        remedy = REGISTRY.find_sender(source).tokens_remedy
        effect = "The spend on those tokens is not counted, and no budget limits it"
        description = f"model calls without token counts for their input or output. {effect}: {remedy}"
        self._report_gap(task, time, "tokens", source, description)

    def _report_gap(self, task: Task, time: float, gap: str, source: str | None, description: str) -> None:
        self._reporter.report_gap(
            task,
            time,
            f"{gap}:{source}",
            {"task_type": task.task_type},
            f"{source} reports {description}",
            affects_budget=gap == "tokens" and bool(self._config.budgets),
        )
