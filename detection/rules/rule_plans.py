"""Selects the rules that a step can match once for each task type and call, so that the others cost it nothing."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from haltwire.detection.rules.window_measures import Sample, WindowMeasure
from haltwire.schemas.events import Event
from haltwire.schemas.settings.rules import Rule
from haltwire.schemas.step_matchers import (
    CALL_FIELDS,
    Guard,
    StepMatcher,
    create_value_getter,
    get_step_field,
    matches_step,
)

LOW_CARDINALITY_FIELDS = (None, *CALL_FIELDS)
"""None stands for a label."""
_PLAN_KEY_NAMES = ("task_type", *CALL_FIELDS)
_NO_GUARD = Guard("task_id", None, (), bool)

type PlanKey = tuple[str | None, str | None, str | None, str | None]
"""The values of `_PLAN_KEY_NAMES`."""


class CompiledRule:
    """`plan_matchers` are evaluated once for each plan, and `other_matchers` for each step or each set of labels."""

    def __init__(self, rule: Rule, matchers: list[StepMatcher], measure: WindowMeasure | None) -> None:
        self.rule, self.measure = rule, measure
        self.plan_matchers = [matcher for matcher in matchers if matcher.name in _PLAN_KEY_NAMES]
        self.other_matchers = [matcher for matcher in matchers if matcher.name not in _PLAN_KEY_NAMES]
        self.guard = next(filter(None, (matcher.guard for matcher in self.other_matchers)), _NO_GUARD)
        self.group_getters = [(name, create_value_getter(name)) for name in rule.by]
        names = {*(matcher.name for matcher in matchers), *rule.by}.difference(_PLAN_KEY_NAMES)
        self.label_names = tuple(sorted(name.removeprefix("labels.") for name in names if not get_step_field(name)))
        self.reads_cost = "cost_usd" in names
        self.is_batched = measure is not None and not any(map(get_step_field, names))
        """Whether the plan and the labels alone decide if a step matches, and to which group it belongs."""


class RulePlan:
    """The rules that the steps with one `PlanKey` can match."""

    __slots__ = ("batched_rules", "call", "guarded_rules", "key", "reads_cost", "samples")

    def __init__(self, rules: Iterable[CompiledRule], key: PlanKey) -> None:
        task_type, action, model, provider = self.key = key
        self.call, labels = (
            Event(task_id="", action=action, model=model, provider=provider),
            {"task_type": task_type or ""},
        )
        rules = [compiled for compiled in rules if matches_step(compiled.plan_matchers, labels, self.call)]
        self.reads_cost = any(compiled.reads_cost for compiled in rules)
        self.guarded_rules = tuple(
            (sys.intern(compiled.guard.field), *compiled.guard[1:], compiled)
            for compiled in rules
            if not compiled.is_batched
        )
        """The fields of each `Guard`, followed by its rule. These rules are evaluated for each step."""
        self.batched_rules: defaultdict[tuple[str, ...], list[CompiledRule]] = defaultdict(list)
        """By `label_names`, so that rules which read the same labels share one grouping of `samples`."""
        for compiled in rules:
            if compiled.is_batched:
                self.batched_rules[compiled.label_names].append(compiled)
        self.samples: list[Sample] = []
        """The steps since the last flush, for `batched_rules`."""

    def group_samples(self, label_names: tuple[str, ...]) -> dict[object, list[Sample]]:
        """Return `samples` by their values of `label_names`."""
        if not label_names:
            return {None: self.samples}
        groups: defaultdict[object, list[Sample]] = defaultdict(list)
        if len(label_names) == 1:
            (name,) = label_names
            for sample in self.samples:
                groups[sample.labels.get(name)].append(sample)
        else:
            for sample in self.samples:
                groups[tuple(map(sample.labels.get, label_names))].append(sample)
        return groups
