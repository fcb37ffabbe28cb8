"""Evaluates the windowed rules over the totals of all task partitions.

New totals can fire an `above` rule at once. A `below` rule fires, and any rule resolves, only on a timer that the
watermark drives: until then, a partition that lags may still fill the window.
"""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct, field

from haltwire.common.formatting import format_duration, format_scope
from haltwire.detection.detector import DetectionContext
from haltwire.detection.flapping import FlapDamper
from haltwire.detection.fleet_messages import GroupLimitReached, WindowBucket, WindowTotals
from haltwire.detection.rules.window_measures import MAX_GROUPS, WindowMeasure, create_measures, get_measure_key
from haltwire.schemas.records import Alert
from haltwire.state.table import Table
from haltwire.state.timers import TimerQueue

IDLE_RETENTION_S = 8 * 86400
"""How long a group with no steps keeps an alert for a count that is too low."""
_MAX_SETTLE_S = 60
"""A group must be healthy for a fifth of its window, up to this long, before its alert resolves."""
_OVERFLOW_HOLD_S = 1800
_OVERFLOW_KEY_PREFIX = "\n"
_ROUNDING_MARGIN_S = 0.001
_MAX_EVIDENCE_TASKS = 10


class Window(Struct, array_like=True):
    started_at: float
    latest_time: float
    """The event time of the newest sample."""
    clock_offset_s: float = 0
    """The arrival time of that sample minus its event time. It converts the watermark to the group's event time."""
    buckets: dict[int, dict[str, WindowBucket]] = {}
    """By bucket index, and then by source partition. `counts` and `totals` are their sums by bucket index."""
    counts: dict[int, int] = {}
    totals: dict[int, int] = {}
    is_breached: bool = False
    alert: Alert | None = None
    damper: FlapDamper = field(default_factory=FlapDamper)

    def sum_buckets(self, measure: WindowMeasure, end_time: float) -> tuple[int, int]:
        """Return the count and the total of the window that ends at `end_time`."""
        indexes = self.counts.keys() & measure.list_indexes(end_time)
        return sum(map(self.counts.__getitem__, indexes)), sum(map(self.totals.__getitem__, indexes))

    def list_buckets(self, measure: WindowMeasure, end_time: float) -> list[WindowBucket]:
        return [bucket for index in measure.list_indexes(end_time) for bucket in self.buckets.get(index, {}).values()]


class WindowRuleEvaluator:
    def __init__(self, context: DetectionContext) -> None:
        self.table: Table[Window] = Table(Window)
        """A row for each group, and one for each rule that has too many groups."""
        self.timers = TimerQueue()
        self.measures = create_measures(context.config.rules)
        self._output, self._overflow_settings = context.output, context.config.detectors.rule_overflow
        self._group_counts: Counter[str] = Counter()
        # These fire even if no step ever matches.
        self._unconditional_keys = [
            key
            for key, measure in self.measures.items()
            if measure.rule.below and measure.is_additive and not measure.rule.by
        ]

    def rebuild_state(self, now: float) -> None:
        for key, window in list(self.table.rows.items()):
            if get_measure_key(key.removeprefix(_OVERFLOW_KEY_PREFIX)) in self.measures:
                self.timers.schedule_timer(key, 0)
            else:
                self.table.pop(key)
                self._output.resolve_alert(window.alert, now, "The rule was changed or removed")
        self._group_counts = Counter(map(get_measure_key, self.table.rows))

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return (window.alert for window in self.table.rows.values())

    def on_totals(self, source: str, message: WindowTotals) -> None:
        key, time = message.key, message.time
        if (measure := self.measures.get(get_measure_key(key))) is None:  # from a worker with another configuration
            return
        if (window := self.table.rows.get(key)) is None:
            if self._group_counts[measure.key] >= MAX_GROUPS:
                self.on_group_limit(GroupLimitReached(message.partition_key, time, measure.key, message.historic))
                return
            window = self._create_group(key, time)
        if not _merge_bucket(measure, window, source, message):
            return
        self.table.touch(key)
        if not measure.rule.below:
            # Late totals count in the window that ended at their own time, and in the current window.
            for end_time in dict.fromkeys((time, window.latest_time)):
                count, total = window.sum_buckets(measure, end_time)
                if measure.is_breached(count, total) and end_time >= window.damper.unhealthy_at:
                    self._record_breach(key, window, measure, end_time, message.historic)
        # Without an alert, the outcome of a timer cannot change before the next bucket.
        self.timers.schedule_timer(
            key, message.arrival_time + (0 if window.alert else measure.bucket_s - time % measure.bucket_s)
        )

    def on_group_limit(self, message: GroupLimitReached) -> None:
        if (measure := self.measures.get(message.measure_key)) is None:
            return
        key, name = _OVERFLOW_KEY_PREFIX + measure.key, measure.rule.name
        window = self.table.put(key, self.table.rows.get(key) or Window(message.time, message.time))
        window.latest_time = max(window.latest_time, message.time)
        if not window.alert or (window.alert.historic and not message.historic):
            summary = (
                f"The rule {name} has more than {MAX_GROUPS:,} groups, and the steps of further groups are not counted."
                f" Narrow its matchers, or group by something other than {', '.join(measure.rule.by)}"
            )
            window.alert = self._output.fire_alert(
                "rule_overflow",
                self._overflow_settings,
                message.time,
                {"rule": name},
                summary,
                {"max_groups": MAX_GROUPS},
                historic=message.historic,
            )
        self.timers.schedule_timer(key, window.latest_time + _OVERFLOW_HOLD_S)

    def advance_watermark(self, watermark: float, is_historic: bool = False) -> None:
        """Fire the due timers. Every partition must have sent the totals of the input before `watermark`."""
        for key in self._unconditional_keys:
            if key not in self.table.rows:
                self._create_group(key, watermark)
                self.timers.schedule_timer(key, watermark)
        while timer := self.timers.pop_due(watermark):
            key, window = timer[1], self.table.rows[timer[1]]
            time = (timer[0] or watermark) - window.clock_offset_s + _ROUNDING_MARGIN_S
            if key.startswith(_OVERFLOW_KEY_PREFIX):
                next_time = window.latest_time + _OVERFLOW_HOLD_S
            else:
                next_time = self._evaluate_group(key, window, time, is_historic)
            if next_time > time:
                self.timers.schedule_timer(key, next_time + window.clock_offset_s)
            else:
                self.table.pop(key)
                self._group_counts[get_measure_key(key)] -= 1
                self._output.resolve_alert(window.alert, time)

    def _create_group(self, key: str, time: float) -> Window:
        self._group_counts[get_measure_key(key)] += 1
        return self.table.put(key, Window(time, time))

    def _evaluate_group(self, key: str, window: Window, time: float, is_historic: bool) -> float:
        """Evaluate the window that ends at `time`. Return when to do so again, or a past time to delete the group."""
        measure, damper = self.measures[get_measure_key(key)], window.damper
        index = measure.get_bucket_index(time)
        # One partition's totals can be far ahead of the watermark, and the older buckets are then gone.
        if (earliest_time := max(damper.unhealthy_at, window.latest_time - measure.window_s)) > time:
            return earliest_time
        # A sum is too low only after a whole window has been observed.
        if measure.rule.below and measure.is_additive and time < window.started_at + measure.window_s:
            return window.started_at + measure.window_s
        self.table.touch(key)
        deadlines: list[float] = [
            boundary_index * measure.bucket_s
            for bucket_index in window.counts
            for boundary_index in (bucket_index, bucket_index + measure.bucket_count)
            if boundary_index > index
        ]
        if measure.is_breached(*window.sum_buckets(measure, time)):
            self._record_breach(key, window, measure, time, is_historic)
        elif window.alert:
            if window.is_breached:
                window.is_breached = False
                damper.record_unhealthy(time)
            resolves_at = damper.unhealthy_at + max(damper.hold_s, min(measure.window_s / 5, _MAX_SETTLE_S))
            if time >= resolves_at:
                self._output.resolve_alert(window.alert, time, f"{_format_subject(measure, key)} is within its limit")
                window.alert = None
            else:
                deadlines.append(resolves_at)
        if deadlines:
            return min(deadlines)
        if window.alert:
            return time + IDLE_RETENTION_S if key in self._unconditional_keys else window.latest_time + IDLE_RETENTION_S
        return damper.expires_at if damper.unhealthy_at else time

    def _record_breach(self, key: str, window: Window, measure: WindowMeasure, time: float, is_historic: bool) -> None:
        window.is_breached = True
        if not window.alert:
            window.damper.record_firing(time)
        elif is_historic or not window.alert.historic:  # a historic alert fires again when live input confirms it
            window.damper.record_unhealthy(time)
            return
        rule, (count, total) = measure.rule, window.sum_buckets(measure, time)
        buckets = window.list_buckets(measure, time)
        value = measure.compute_value(count, total, buckets)
        task_ids = dict.fromkeys(task_id for bucket in reversed(buckets) for task_id in bucket.task_ids)
        summary = (
            f"{_format_subject(measure, key)}: {measure.value_prefix}{measure.format_value(value)} in the last"
            f" {format_duration(measure.window_s)}; the {'minimum' if rule.below else 'limit'} is"
            f" {measure.format_value(rule.threshold)}"
        )
        evidence = {
            "measure": rule.measure,
            "value": value,
            "below" if rule.below else "above": rule.threshold,
            "step_count": count,
            "tasks": list(task_ids)[:_MAX_EVIDENCE_TASKS],
        }
        window.alert = self._output.fire_alert(
            rule.name,
            rule,
            time,
            _get_labels(measure, key),
            summary,
            evidence,
            fingerprint_key=key,
            historic=is_historic,
        )


def _merge_bucket(measure: WindowMeasure, window: Window, source: str, message: WindowTotals) -> bool:
    """Replace the bucket of `source`, and return whether it is new: a restored partition sends old totals again."""
    index, bucket = measure.get_bucket_index(message.time), message.bucket
    if message.time >= window.latest_time or not window.counts:
        window.latest_time, window.clock_offset_s = message.time, message.arrival_time - message.time
    if index not in window.buckets:
        oldest_index = measure.get_oldest_index(measure.get_bucket_index(window.latest_time))
        if index < oldest_index:
            return False
        for expired_index in [other for other in window.buckets if other < oldest_index]:
            del window.buckets[expired_index], window.counts[expired_index], window.totals[expired_index]
        window.buckets[index], window.counts[index], window.totals[index] = {}, 0, 0
    previous = window.buckets[index].get(source)
    if previous and bucket.count <= previous.count:
        return False
    window.buckets[index][source] = bucket
    window.counts[index] += bucket.count - (previous.count if previous else 0)
    window.totals[index] += bucket.total - (previous.total if previous else 0)
    return True


def _get_labels(measure: WindowMeasure, key: str) -> dict[str, str]:
    group = zip(measure.rule.by, key.split("\n")[1:], strict=True)
    return {name.removeprefix("labels."): value for name, value in group if value}


def _format_subject(measure: WindowMeasure, key: str) -> str:
    labels = _get_labels(measure, key)
    return f"Rule {measure.rule.name}" + (f" for {format_scope(labels)}" if labels else "")
