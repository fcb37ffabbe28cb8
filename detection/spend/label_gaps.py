"""Raises `telemetry_gap` for spend whose label a budget cannot use, once its task is not expected to give it."""

from collections.abc import Iterator, Mapping

from haltwire.common.formatting import truncate_text
from haltwire.detection.detector import DetectionContext
from haltwire.detection.spend.ledger import is_masked, parse_spend_key
from haltwire.detection.spend.limits import Amount, BudgetRule
from haltwire.detection.task import Charge, Task
from haltwire.detection.telemetry_gaps import TelemetryGapReporter
from haltwire.schemas.settings.budgets import STEP_LABELS
from haltwire.state.table import Table

_LABEL_TIMEOUT_S = 300
"""How long a running task tree may spend without a label."""
_SHORT_LABEL_TIMEOUT_S = 10
"""The same, once the tree has spent more than the budget's lowest threshold."""
_CHECK_INTERVAL_S = 1
_MAX_WATCHED_TASKS = 1000
"""A gap is reported once a day, so a sample of the tasks is enough."""


class LabelGaps:
    def __init__(self, context: DetectionContext, tasks: Mapping[str, Task]) -> None:
        self._tasks, self._reporter = tasks, TelemetryGapReporter(context)
        budgets = [budget for budget in context.config.budgets if budget.per != "task" and budget.label_names]
        self._rules = list(map(BudgetRule, budgets))
        self._by_names = {name for budget in budgets for name in budget.by}
        self._label_names = {name for budget in budgets for name in budget.label_names}
        self.table: Table[float] = Table(float)
        """By task id, the arrival time at which the task first spent without a label."""
        self._next_check_at = 0.0

    def has_gap(self, labels: Mapping[str, str]) -> bool:
        """Whether a budget may apply to a spend key with `labels`, but one of them is missing or masked."""
        has_masked_value = is_masked("\n".join([labels.get(name, "") for name in self._label_names]))
        return (has_masked_value or not all(map(labels.get, self._by_names))) and any(self._find_gaps(labels))

    def watch_task(self, task: Task) -> None:
        if task.id not in self.table.rows and len(self.table.rows) < _MAX_WATCHED_TASKS:
            self.table.put(task.id, task.last_arrival_time)

    def report_gaps(self, watermark: float) -> None:
        """Call often: it limits its rate."""
        if not self.table.rows or watermark < self._next_check_at:
            return
        self._next_check_at = watermark + _CHECK_INTERVAL_S
        for task_id, since in list(self.table.rows.items()):
            if (task := self._tasks.get(task_id)) is None:
                self.table.pop(task_id)
                continue
            root, age_s = self._tasks.get(task.root_id, task), watermark - since
            if (root.ended_at and task.ended_at) or age_s > _LABEL_TIMEOUT_S:
                self.table.pop(task_id)
                self._report_task(task, self._rules)
            elif age_s > _SHORT_LABEL_TIMEOUT_S:
                spend = Amount(root.tree_spend_nano_usd, root.tree_tokens)
                if rules := [rule for rule in self._rules if spend.exceeds_threshold(rule.min_threshold)]:
                    self._report_task(task, rules)

    def _report_task(self, task: Task, rules: list[BudgetRule]) -> None:
        current = Charge(task.spend_key, task.spend_on_key, task.tokens_on_key)
        for charge in (charge for charge in (*task.previous_charges, current) if charge.nano_usd or charge.tokens):
            labels = parse_spend_key(charge.key)[1]
            for rule, names in self._find_gaps(labels):
                if rule in rules and not all(_is_expected_gap(task, charge, name) for name in names):
                    time = min(task.ended_at or task.active_at or task.last_arrival_time, task.last_arrival_time)
                    gap, summary = f"label:{','.join(names)}", _describe_gap(labels, rule, names)
                    self._reporter.report_gap(task, time, gap, {"budget": rule.name}, summary, affects_budget=True)

    def _find_gaps(self, labels: Mapping[str, str]) -> Iterator[tuple[BudgetRule, list[str]]]:
        for rule in self._rules:
            budget = rule.budget
            masked_names = [name for name in budget.label_names if is_masked(labels.get(name, ""))]
            names = masked_names or [name for name in budget.by if labels.get(name) == ""]
            if names and all(labels.get(name) == value or name in masked_names for name, value in budget.match.items()):
                yield rule, names


def _is_expected_gap(task: Task, charge: Charge, name: str) -> bool:
    """A tool's cost has no model or provider, and a task has no site before its first URL."""
    return not charge.tokens if name in STEP_LABELS else name == "site" and name in task.labels


def _describe_gap(labels: Mapping[str, str], rule: BudgetRule, names: list[str]) -> str:
    spender = "/".join(filter(None, map(labels.get, ("task_type", "agent"))))
    source_text, names_text = f" from {truncate_text(spender, 50)}" if spender else "", " and ".join(names)
    if labels[names[0]]:
        return (
            f"Spend{source_text} has a {names_text} label that is masked as a secret or is too long, so budget "
            f"{rule.name} does not limit it; use a short id, under a name that does not suggest a secret"
        )
    remedy = "report it with each model call" if names[0] in STEP_LABELS else "give it to each root task at its start"
    return (
        f"Spend{source_text} has no {names_text} label, so budget {rule.name} does not limit it and shows it as "
        f"unlabelled; {remedy}"
    )
