"""Selects and orders the status records of budget scopes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from heapq import nlargest

from haltwire.common.formatting import format_count, format_scope
from haltwire.detection.spend.aggregator import list_tracked_labels
from haltwire.detection.spend.scope_totals import RATE_WINDOW_S
from haltwire.schemas.api.responses import BudgetList
from haltwire.schemas.config import Config
from haltwire.schemas.matchers import matches_all
from haltwire.schemas.settings.budgets import Budget
from haltwire.schemas.status_records import BudgetScopeCount, BudgetStatus, HaltedTasks, UnlimitedTask
from haltwire.status.listing import parse_filter, validate_limit
from haltwire.status.store import StatusStore

_MAX_SCOPES_PER_BUDGET = 4
_MAX_CRITICAL_SCOPES = 20
"""The limit on one budget's exceeded scopes in an overview, and on its scopes that have no limit."""


class BudgetQueries:
    def __init__(self, store: StatusStore, now: float) -> None:
        self._store, self._now = store, now
        self.scopes = store.get_all(BudgetStatus).values()

    def count_scopes(self) -> int:
        """Include the scopes that are too small to have a status record."""
        counts = Counter((budget.budget, budget.period) for budget in self.scopes)
        for record in self._store.get_all(BudgetScopeCount).values():
            if (key := (record.budget, record.period)) in counts:
                counts[key] = max(counts[key], record.count)
        return counts.total()

    def list_unlimited_tasks(self) -> list[UnlimitedTask]:
        tasks = (task for record in self._store.get_all(HaltedTasks).values() for task in record.unlimited_tasks)
        return nlargest(_MAX_CRITICAL_SCOPES, tasks, key=lambda task: task.spent_usd)

    def find_matching(self, labels: Mapping[str, str]) -> list[BudgetStatus]:
        """Return the scopes that a task with `labels` is charged to."""
        return [
            budget
            for budget in self.scopes
            if all(labels.get(name, "") == value for name, value in budget.scope.items())
        ]

    def list_budgets(self, match: str, limit: int) -> BudgetList:
        validate_limit(limit)
        matchers = parse_filter(match)
        budgets = [budget for budget in self.scopes if matches_all(matchers, budget.scope | {"budget": budget.budget})]
        return BudgetList(
            budgets=self._sort_scopes(nlargest(limit, budgets, key=_get_sort_key)),
            count=len(budgets),
            exceeded_count=sum(budget.is_exceeded for budget in budgets),
            unlisted_count=self.count_scopes() - len(self.scopes),
        )

    def select_top_scopes(self, budgets: Iterable[BudgetStatus]) -> list[BudgetStatus]:
        """Return each budget's exceeded scopes, those with the highest utilization, and those that have no limit."""
        scopes_by_name = defaultdict(list)
        for budget in budgets:
            scopes_by_name[budget.budget].append(budget)
        top_scopes = []
        for _, scopes in sorted(scopes_by_name.items()):
            ordinary = [scope for scope in scopes if not (scope.unlabelled or scope.no_limit)]
            exceeded_count = min(sum(scope.is_exceeded for scope in ordinary), _MAX_CRITICAL_SCOPES)
            top_scopes += nlargest(max(_MAX_SCOPES_PER_BUDGET, exceeded_count), ordinary, key=_get_sort_key)
            unlimited = (scope for scope in scopes if scope.unlabelled or scope.no_limit)
            top_scopes += nlargest(_MAX_CRITICAL_SCOPES, unlimited, key=lambda scope: scope.spent_usd)
        return self._sort_scopes(top_scopes)

    def _sort_scopes(self, budgets: list[BudgetStatus]) -> list[BudgetStatus]:
        # With no worker running, a record keeps its last rate.
        return [
            budget
            if budget.history and self._now - budget.history[-1][0] < RATE_WINDOW_S
            else budget.model_copy(update={"rate_usd_per_hour": 0.0})
            for budget in sorted(budgets, key=_get_sort_key, reverse=True)
        ]


def list_spend_labels(config: Config) -> tuple[str, ...]:
    """Return the labels by which a spend query is answered from stored totals."""
    return list_tracked_labels(config)


def format_budget_settings(budget: Budget) -> str:
    """Describe a configured budget, such as `warn at $4, limit $5 per day and customer`."""
    amounts = [
        text.format(amount)
        for text, amount in (
            ("warn at ${}", budget.warn_usd),
            ("limit ${}", budget.limit_usd),
            ("warn at {:,} tokens", budget.warn_tokens),
            ("limit {:,} tokens", budget.limit_tokens),
        )
        if amount is not None
    ]
    text = f"{', '.join(amounts)} per {' and '.join([budget.per, *budget.by])}"
    text += f" for {format_scope(budget.match)}" if budget.match else ""
    text += f", {format_count(len(budget.overrides), 'override')}" if budget.overrides else ""
    if budget.enforce and not budget.is_enforced:
        return f"{text}, alerts only (a command cannot select tasks by model or provider)"
    return text if budget.enforce else f"{text}, alerts only"


def _get_sort_key(budget: BudgetStatus) -> tuple[bool, float, list[str]]:
    return budget.is_exceeded, budget.utilization, list(budget.scope.values())
