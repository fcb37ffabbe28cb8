"""Matches each step against the `rules:` section. It fires the rules for one task, and feeds the windowed rules."""

import math
import re

from msgspec.structs import replace

from haltwire.common.formatting import truncate_text
from haltwire.common.money import NANO_PER_USD
from haltwire.detection.detector import DetectionContext
from haltwire.detection.evidence import format_step, serialize_steps
from haltwire.detection.rules.rule_plans import LOW_CARDINALITY_FIELDS, CompiledRule, PlanKey, RulePlan
from haltwire.detection.rules.window_aggregator import WindowAggregator
from haltwire.detection.rules.window_measures import Sample, get_sample_time
from haltwire.detection.spend.task_cost import TaskCostTracker
from haltwire.detection.task import Task
from haltwire.schemas.events import BLOCKED_ERROR_PREFIX, Event
from haltwire.schemas.settings.rules import Rule
from haltwire.schemas.step_matchers import (
    Labels,
    StepMatcher,
    create_value_getter,
    format_value,
    get_step_field,
    matches_step,
    parse_step_matchers,
)
from haltwire.state.cache import BoundedDict

_FLUSH_INTERVAL_S = 0.2
"""Each flush sends a message for each group that has changed, which costs as much as a hundred samples."""
_MAX_PENDING_SAMPLES = 5000
_USAGE_MEASURES = ("cost_usd", "tokens")
_UNDECODED = object()


class StepRuleEvaluator:
    """A rule for one task fires at its step. A step is added to the windows by a later `flush_samples`."""

    def __init__(self, context: DetectionContext, aggregator: WindowAggregator, spend: TaskCostTracker) -> None:
        self._alerter, self._evidence, self._clock = context.task_alerter, context.evidence, context.clock
        self._aggregator, self._spend = aggregator, spend
        measures = {measure.rule.name: measure for measure in aggregator.measures.values()}
        rules = [rule for rule in context.config.rules if rule.enabled]
        self._rules = [
            CompiledRule(rule, parse_step_matchers(rule.matchers), measures.get(rule.name)) for rule in rules
        ]
        # A blocked step is also recognized by its error, since masking may have changed the arguments that matched.
        self._rules += [CompiledRule(rule, [_create_blocked_matcher(rule)], None) for rule in rules if rule.block]
        self._usage_rules = [compiled for compiled in self._rules if compiled.rule.measure in _USAGE_MEASURES]
        self._plans = BoundedDict[PlanKey, RulePlan]()
        self._get_plan = self._plans.get
        self._pending_plans: list[RulePlan] = []
        self._unbatched_count = 0
        self._flushed_at = -math.inf
        self._row_keys = BoundedDict[tuple[PlanKey, tuple[str, ...], object], list[str]]()
        """The windows that a step belongs to, by its plan, and the names and values of some of its labels."""

    @property
    def is_flush_due(self) -> bool:
        """Always true in a replay, which has no processing time."""
        return not self._flushed_at <= self._clock.processing_time < self._flushed_at + _FLUSH_INTERVAL_S

    def charge_and_match_step(self, task: Task, root: Task, event: Event, time: float) -> None:
        """The hot path."""
        cost_nano_usd, token_count = self._spend.charge_step(task, root, event, time)
        labels, arrival_time = task.labels, task.last_arrival_time
        plan_key = task.task_type or labels.get("task_type"), event.action, event.model, event.provider
        plan = self._get_plan(plan_key) or self._plans.put(plan_key, RulePlan(self._rules, plan_key))
        if time > arrival_time:  # a fast clock must not advance the windows of other agents
            time = arrival_time
        sample = Sample(time, arrival_time, task, labels, event.error, event.duration_s, cost_nano_usd, token_count)
        if plan.reads_cost and cost_nano_usd and event.cost_usd is None:
            event = replace(event, cost_usd=cost_nano_usd / NANO_PER_USD)
        for field, argument_name, value_types, may_match, compiled in plan.guarded_rules:
            if (value := getattr(event, field)) is None:
                continue
            if argument_name and (value := value.get(argument_name) if type(value) is dict else _UNDECODED) is None:
                continue
            if type(value) in value_types and not may_match(value):
                continue
            if matches_step(compiled.other_matchers, labels, event):
                self._apply_match(compiled, event, sample)
        if plan.batched_rules:
            samples = plan.samples
            samples.append(sample)
            if not 1 < len(samples) < _MAX_PENDING_SAMPLES:
                self._schedule_plan(plan)

    def charge_usage(self, task: Task, root: Task, event: Event, time: float) -> None:
        """Charge a `usage` or `end` event, and add what no step has reported to the cost and token windows."""
        charge_event = self._spend.charge_end if event.type == "end" else self._spend.charge_step
        cost_nano_usd, token_count = charge_event(task, root, event, time)
        if not (self._usage_rules and (cost_nano_usd or token_count)):
            return
        labels, arrival_time = task.labels, task.last_arrival_time
        sample = Sample(min(time, arrival_time), arrival_time, task, labels, None, None, cost_nano_usd, token_count)
        event = replace(event, model=event.model or task.model, provider=event.provider or task.provider)
        for compiled in self._usage_rules:
            if matches_step((*compiled.plan_matchers, *compiled.other_matchers), labels, event):
                self._apply_match(compiled, event, sample)

    def flush_samples(self) -> None:
        """Add the pending samples to their windows, and emit the totals. Call before each checkpoint."""
        for plan in self._pending_plans:
            plan.samples.sort(key=get_sample_time)
            for label_names in plan.batched_rules:
                for label_values, samples in plan.group_samples(label_names).items():
                    for row_key in self._get_row_keys(plan, label_names, label_values, samples[0].labels):
                        self._aggregator.pending_samples[row_key].append(samples)
            plan.samples = []
        self._pending_plans.clear()
        self._unbatched_count, self._flushed_at = 0, self._clock.processing_time
        self._aggregator.flush_totals()

    def _schedule_plan(self, plan: RulePlan) -> None:
        """Call when `plan` has its first sample, or too many."""
        if len(plan.samples) == 1:
            self._pending_plans.append(plan)
        if max(len(plan.samples), len(self._pending_plans)) >= _MAX_PENDING_SAMPLES:
            self.flush_samples()

    def _get_row_keys(
        self, plan: RulePlan, label_names: tuple[str, ...], label_values: object, labels: Labels
    ) -> list[str]:
        if (row_keys := self._row_keys.get((plan.key, label_names, label_values))) is None:
            row_keys = [
                self._build_row_key(compiled, labels, plan.call)
                for compiled in plan.batched_rules[label_names]
                if matches_step(compiled.other_matchers, labels, plan.call)
            ]
            self._row_keys.put((plan.key, label_names, label_values), row_keys)
        return row_keys

    def _apply_match(self, compiled: CompiledRule, event: Event, sample: Sample) -> None:
        if compiled.measure:
            self._aggregator.pending_samples[self._build_row_key(compiled, sample.labels, event)].append([sample])
            self._unbatched_count += 1
            if self._unbatched_count >= _MAX_PENDING_SAMPLES:
                self.flush_samples()
        else:
            self._fire_alert(compiled.rule, sample.task, event, sample.time)

    def _build_row_key(self, compiled: CompiledRule, labels: Labels, event: Event) -> str:
        assert compiled.measure
        group = (self._mask_value(name, get_value(labels, event), event) for name, get_value in compiled.group_getters)
        return "\n".join((compiled.measure.key, *group))

    def _mask_value(self, name: str, value: object, event: Event) -> str:
        if value is not None and get_step_field(name) not in (*LOW_CARDINALITY_FIELDS, "task_id"):
            # The other fields determine whether this one is secret, as with the text typed into a password field.
            fields = {field: getattr(event, field) for field in ("action", "target", "args", "url", "result", "error")}
            value = create_value_getter(name)({}, replace(event, **self._evidence.masker.mask_step(fields)))
        return self._evidence.mask_name(format_value(value))

    def _fire_alert(self, rule: Rule, task: Task, event: Event, time: float) -> None:
        has_fired = rule.name in task.alerts
        if has_fired and not rule.halt:
            return
        verb = "was blocked by" if str(event.error).startswith(BLOCKED_ERROR_PREFIX) and rule.block else "matched"
        description = f"{verb} the rule {truncate_text(rule.name, 60)}: {format_step(task.last_step)}"
        if has_fired:
            self._alerter.escalate_alert(task, rule.name, rule, time, description, min_repeats=1)
            return
        steps = serialize_steps(task.get_recent_steps())
        steps[-1] = self._evidence.mask_step(task.step_count, time, event)
        evidence = {"matchers": self._evidence.masker.mask_value(rule.matchers), "steps": steps}
        self._alerter.fire_alert(task, rule.name, rule, time, description, evidence, resolves=False)


def _create_blocked_matcher(rule: Rule) -> StepMatcher:
    return StepMatcher("error", "=~", re.escape(f"{BLOCKED_ERROR_PREFIX}{rule.name}. ") + ".*")
