"""Budgets with `per: task`, which apply to the spend of a whole task tree."""

import math

from haltwire.common.money import NANO_PER_USD, format_usd
from haltwire.detection.detector import DetectionContext
from haltwire.detection.spend.command_reconciler import (
    CommandReconciler,
    build_allowance_fields,
    compute_resumed_limit,
)
from haltwire.detection.spend.limits import (
    Amount,
    BudgetRule,
    Limits,
    compute_minimum,
    decode_limit,
    encode_limit,
    find_next_threshold,
    format_comparison,
    format_threshold,
)
from haltwire.detection.task import Task, TaskBudgetState
from haltwire.schemas.detectors import AlertSettings
from haltwire.schemas.records import Command, derive_id
from haltwire.state.cache import BoundedDict


class TaskBudgets:
    def __init__(self, context: DetectionContext, reconciler: CommandReconciler) -> None:
        self._config, self._commands = context.config, context.commands
        self._alerter, self._commander, self._reconciler = context.task_alerter, context.task_commander, reconciler
        self._rules = {budget.name: BudgetRule(budget) for budget in context.config.budgets if budget.per == "task"}
        self.min_threshold = compute_minimum(*(rule.min_threshold for rule in self._rules.values()))
        """`evaluate_tree` has no effect on a task tree that has spent no more than this."""
        self._next_thresholds = BoundedDict[str, tuple[Task, dict[str, str], Amount]]()
        """By root id: the run, its labels, and the spend up to which `evaluate_tree` has no further effect on it."""

    def evaluate_tree(self, root: Task, task: Task, time: float) -> None:
        """Check the tree of `root` against each budget, after `task` has added to its spend."""
        run, labels, (nano_usd, tokens) = self._next_thresholds.get(root.id) or (root, root.labels, self.min_threshold)
        if (
            root.tree_spend_nano_usd <= nano_usd
            and root.tree_tokens <= tokens
            and run is root
            and labels is root.labels
        ):
            return
        spend, thresholds = Amount(root.tree_spend_nano_usd, root.tree_tokens), list[Amount]()
        must_repeat = not _has_reported(root)
        for rule in (rule for rule in self._rules.values() if rule.matches_labels(root.labels)):
            limits = self._get_limits(rule, root)
            thresholds += limits[:2]
            if spend.exceeds_threshold(limits.warning):
                settings = self._config.get_detector_settings(root.task_type).cost_spike
                must_repeat |= settings.halt  # a halt follows a nudge only if the task continues
                self._fire_warning(root, rule, settings, limits.warning, time)
            if spend.exceeds_threshold(limits.limit):
                must_repeat = True  # the tree may outlive its halt
                self._enforce_limit(root, task, rule, limits, time)
        threshold = self.min_threshold if must_repeat else find_next_threshold(spend, *thresholds)
        self._next_thresholds.put(root.id, (root, root.labels, threshold))

    def reconcile_tree(self, root: Task, now: float) -> None:
        """Apply a change of the budgets, of the root's labels or of the control topic."""
        spend = Amount(root.tree_spend_nano_usd, root.tree_tokens)
        self._next_thresholds.pop(root.id, None)
        self._adopt_format_1_breaches(root)
        for name, state in (root.budget_states or {}).items():
            rule = self._rules.get(name)
            limits = self._get_limits(rule, root) if rule and rule.matches_labels(root.labels) else None
            halt = find_halt(root, state.command_id)
            if halt and (resume := self._reconciler.find_resume(halt.id)):
                discard_halt(root, halt)
                if resume.budget is None and limits:
                    state.raised_limit = encode_limit(compute_resumed_limit(resume, spend, limits))
                    state.raised_by = resume.author
                self._end_breach(root, name, now, "")
            elif state.terms and (not (rule and limits) or not spend.exceeds_threshold(limits.limit)):
                self._end_breach(root, name, now, f"The task is no longer over the limit of budget {name}")
            elif rule and limits and state.terms not in ("", _describe_terms(rule, limits)):
                is_final = root.ended_at and rule.is_enforced  # an ended tree would not be halted again
                if not is_final:
                    self._end_breach(root, name, now, f"Budget {name} has changed")
        if not root.ended_at:
            self.evaluate_tree(root, root, root.last_activity_time or now)

    def _get_limits(self, rule: BudgetRule, root: Task) -> Limits:
        if root.budget_states and (state := root.budget_states.get(rule.name)) and state.raised_limit:
            return rule.get_limits(root.labels, decode_limit(state.raised_limit))
        if not _has_reported(root):  # its start may yet select any override
            return rule.max_limits
        return rule.get_limits(root.labels)

    def _fire_warning(
        self, root: Task, rule: BudgetRule, settings: AlertSettings, threshold: Amount, time: float
    ) -> None:
        if not settings.halt and f"cost_spike/{rule.name}" in root.alerts:
            return
        spend = Amount(root.tree_spend_nano_usd, root.tree_tokens)
        spend_text, threshold_text = format_comparison(spend, threshold)
        self._alerter.fire_alert(
            root,
            "cost_spike",
            settings,
            time,
            f"has spent {spend_text}, past the warning at {threshold_text}",
            _build_evidence("warn", spend, threshold),
            labels={"budget": rule.name},
            resolves=False,
        )

    def _enforce_limit(self, root: Task, task: Task, rule: BudgetRule, limits: Limits, time: float) -> None:
        states = root.budget_states = root.budget_states or {}
        state = states.setdefault(rule.name, TaskBudgetState())
        if state.terms:
            halt = find_halt(root, state.command_id)
            if not (halt and halt.expires_at and halt.expires_at.timestamp() <= time):
                return
            discard_halt(root, halt)  # the tree has outlived its halt
            state.revision += 1
        state.terms = _describe_terms(rule, limits)
        spend = Amount(root.tree_spend_nano_usd, root.tree_tokens)
        description = "has spent {}, over its limit of {}".format(*format_comparison(spend, limits.limit))
        estimate_text = describe_estimate(root)
        settings = self._config.get_detector_settings(root.task_type).budget_exceeded
        evidence = _build_evidence("limit", spend, limits.limit) | {"tasks": list(dict.fromkeys((root.id, task.id)))}
        if spend.nano_usd > limits.limit.nano_usd:
            evidence["overshoot_usd"] = (spend.nano_usd - limits.limit.nano_usd) / NANO_PER_USD
        self._alerter.fire_alert(
            root,
            "budget_exceeded",
            settings.model_copy(update={"severity": settings.task_severity}),
            time,
            description + ("; halting it" if rule.is_enforced and not root.ended_at else "") + estimate_text,
            evidence,
            labels={"budget": rule.name},
            occurrence=state.revision,
        )
        if rule.is_enforced:
            limit = limits.limit.nano_usd if limits.limit.nano_usd < math.inf else limits.limit.tokens
            cause = (rule.name, limit, state.revision) if state.revision else (rule.name, limit)
            reason, fields = f"Task {root.id} {description}{estimate_text}", build_allowance_fields(limits)
            halt = self._commander.halt_task(root, time, reason, cause, budget=rule.name, **fields)
            state.command_id = halt.id if halt else ""

    def _end_breach(self, root: Task, name: str, now: float, reason: str) -> None:
        state = (root.budget_states or {})[name]
        if halt := find_halt(root, state.command_id):
            discard_halt(root, halt)
            self._reconciler.withdraw_command(halt, name, now, reason)
        self._alerter.resolve_alert(root, f"budget_exceeded/{name}", now)
        state.terms, state.command_id, state.revision = "", "", state.revision + 1

    def _adopt_format_1_breaches(self, root: Task) -> None:
        """Format 1 recorded a breach only as an alert. Its halt is on the control topic, under a derived id."""
        for key in root.alerts if root.budget_states is None else ():
            alert_name, _, name = key.partition("/")
            if alert_name == "budget_exceeded":
                state, rule = TaskBudgetState(terms="unknown"), self._rules.get(name)
                root.budget_states = {**(root.budget_states or {}), name: state}
                if rule:
                    limits = rule.get_limits(root.labels)
                    halt = self._commands.by_id.get(derive_id({"root_id": root.id}, (name, limits.limit.nano_usd)))
                    if halt:
                        root.halts, state.command_id = {**(root.halts or {}), halt.id: halt}, halt.id
                    if halt or not rule.is_enforced:
                        state.terms = _describe_terms(rule, limits)


def find_halt(task: Task, command_id: str) -> Command | None:
    return next((halt for halt in (task.halts or {}).values() if halt.id == command_id), None)


def discard_halt(task: Task, halt: Command) -> None:
    task.halts = {cause: other for cause, other in (task.halts or {}).items() if other.id != halt.id} or None


def describe_estimate(root: Task) -> str:
    if root.tree_fallback_nano_usd <= 0:
        return ""
    amount_text = format_usd(root.tree_fallback_nano_usd)
    return f"; {amount_text} of that is an estimate at fallback_price, for a model with no price"


def _has_reported(root: Task) -> bool:
    """False for a root that is known only from its sub-tasks' events."""
    return bool(root.labels or root.active_at or root.ended_at)


def _describe_terms(rule: BudgetRule, limits: Limits) -> str:
    return f"{format_threshold(limits.limit)}, {'enforced' if rule.is_enforced else 'not enforced'}"


def _build_evidence(prefix: str, spend: Amount, threshold: Amount) -> dict[str, object]:
    evidence: dict[str, object] = {}
    if threshold.nano_usd < math.inf:
        evidence[f"{prefix}_usd"] = threshold.nano_usd / NANO_PER_USD
    if threshold.tokens < math.inf:
        evidence |= {f"{prefix}_tokens": threshold.tokens, "spent_tokens": spend.tokens}
    return evidence
