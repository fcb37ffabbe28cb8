"""Finds a model call that two tasks report, and retracts one of the reports.

A provider's SDK may trace a call separately from its framework, a gateway traces it again, and a client's task has its
own id. Such tasks are on different partitions, so only the fleet stage sees both.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from operator import attrgetter

from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import ModelCallReported
from haltwire.schemas.events import Event
from haltwire.schemas.spans import Span
from haltwire.state.table import Table

MAX_CALLS = 50_000
_RETENTION_S = 900
_MAX_CANDIDATES = 64  # on each side of a call's time
_NESTING_TOLERANCE_S = 0.005
_CLOCK_SKEW_S = 2
_MAX_STEP_DELAY_S = 30
"""How long after a call a client may report its step."""
_get_time = attrgetter("time")


class DuplicateCalls:
    def __init__(self, context: DetectionContext) -> None:
        self.table: Table[ModelCallReported] = Table(ModelCallReported)
        self._output = context.output
        self.rebuild_state()

    def rebuild_state(self) -> None:
        self._index: defaultdict[tuple[int, int], dict[str, list[ModelCallReported]]] = defaultdict(dict)
        """The calls that have not been retracted, by token counts and source, in time order."""
        for call in sorted(self.table.rows.values(), key=_get_time):
            if not call.is_retracted:
                self._index[call.tokens].setdefault(call.source, []).append(call)

    def on_call(self, call: ModelCallReported) -> None:
        if known_call := self.table.rows.get(call.key):
            if known_call.is_retracted:  # its partition was restored, and may have read the retraction before the span
                self._emit_retraction(known_call)
            return
        self.table.put(call.key, call)
        calls_by_source = self._index[call.tokens]
        for source, others in calls_by_source.items():
            if source != call.source and not call.is_retracted and (other := _find_same_call(call, others)):
                self._retract_call(*_rank_reports(call, other))
        insort(calls_by_source.setdefault(call.source, []), call, key=_get_time)
        if len(self.table.rows) > MAX_CALLS:
            self._delete_calls(sorted(self.table.rows.values(), key=_get_time)[: MAX_CALLS // 4])

    def expire_rows(self) -> None:
        """Retention is by event time, so that a backlog is matched as it would have been live."""
        oldest_time = max((call.time for call in self.table.rows.values()), default=0) - _RETENTION_S
        self._delete_calls([call for call in self.table.rows.values() if call.time < oldest_time])

    def _delete_calls(self, calls: list[ModelCallReported]) -> None:
        for call in calls:
            self.table.pop(call.key)
        self.rebuild_state()

    def _retract_call(self, kept: ModelCallReported, duplicate: ModelCallReported) -> None:
        kept.retracted_sources, duplicate.is_retracted = (*kept.retracted_sources, duplicate.source), True
        self.table.touch(kept.key)
        self.table.touch(duplicate.key)
        self._emit_retraction(duplicate)

    def _emit_retraction(self, duplicate: ModelCallReported) -> None:
        self._output.events.append(
            Event(
                type="usage",
                task_id=duplicate.task_id,
                root_id=duplicate.root_id,
                id=duplicate.call_id,
                time=duplicate.time,
                span=Span(role="model", is_retraction=True),
            )
        )


def _find_same_call(call: ModelCallReported, others: list[ModelCallReported]) -> ModelCallReported | None:
    """Return the report of the same call that is nearest in time. `others` have its token counts and another source."""
    time, process, response_hash = call.time, call.process, call.response_hash
    index = bisect_left(others, time, key=_get_time)
    low, high = max(0, index - _MAX_CANDIDATES), min(len(others), index + _MAX_CANDIDATES)
    start = bisect_left(others, time - _MAX_STEP_DELAY_S, low, index, key=_get_time)
    end = bisect_right(others, time + _MAX_STEP_DELAY_S, index, high, key=_get_time)
    candidates = [
        other
        for other in others[start:end]
        if (other.process == process or not (process and other.process) or other.response_hash == response_hash != 0)
        and other.task_id != call.task_id
        and not other.is_retracted
    ]
    if not candidates:
        return None
    candidates.sort(key=lambda other: abs(other.time - time))
    return next((other for other in candidates if _are_same_call(*_rank_reports(call, other))), None)


def _rank_reports(call: ModelCallReported, other: ModelCallReported) -> list[ModelCallReported]:
    """Sort the report to keep first: that of the task that made the call, whose budget must see it."""
    return sorted((call, other), key=lambda call: (call.process is not None, call.is_root, -call.duration_s, call.key))


def _are_same_call(kept: ModelCallReported, duplicate: ModelCallReported) -> bool:
    if duplicate.source in kept.retracted_sources:
        return False
    delay_s = kept.time - duplicate.time
    if kept.process is None:  # a client's step
        return delay_s >= -_CLOCK_SKEW_S
    if kept.response_hash and kept.response_hash == duplicate.response_hash:
        return -_CLOCK_SKEW_S <= delay_s <= kept.duration_s + _CLOCK_SKEW_S
    slack_s = kept.duration_s - duplicate.duration_s
    is_nested = min(0, slack_s) - _NESTING_TOLERANCE_S <= delay_s <= max(0, slack_s) + _NESTING_TOLERANCE_S
    return is_nested and duplicate.is_root and kept.process == duplicate.process
