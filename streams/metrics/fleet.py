"""Fleet-wide gauges, computed from the status store at each scrape. Every worker reports the same values.

Agents control the values of a budget's `by` labels and of a command's scope. Their cardinality is unbounded, so neither
is used as a metric label.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from haltwire.schemas.records import ScopeType, to_datetime
from haltwire.schemas.settings.budgets import Budget
from haltwire.schemas.status_records import BudgetStatus, DaySpend, PartitionProgress, ReceiverHealth
from haltwire.status.health import FAILOVER_TIMEOUT_S, select_live_partitions

if TYPE_CHECKING:
    from haltwire.streams.worker import Worker


class FleetMetrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._store = worker, worker.status_store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = time.time()
        yield _build_gauge("ready", "Whether this worker is serving its partitions.", [], {(): self._worker.is_ready})
        yield self._collect_unserved_partitions(now)
        yield self._collect_receivers()
        yield self._collect_commands(now)
        yield self._collect_daily_spend(now)
        yield from self._collect_budgets(now)

    def _collect_unserved_partitions(self, now: float) -> GaugeMetricFamily:
        topics = self._worker.topics
        live_partitions = select_live_partitions(
            self._store.get_all(PartitionProgress).values(), now, FAILOVER_TIMEOUT_S
        )
        served = {(progress.stage, progress.partition) for progress in live_partitions}
        partition_counts = {stage: topics.partition_counts[topic] for stage, topic in topics.state.items()}
        unserved_counts = {
            (stage,): sum((stage, partition) not in served for partition in range(partition_count))
            for stage, partition_count in (partition_counts | {"delivery": 1}).items()
        }
        description = "Partitions without a recent progress record from any worker."
        return _build_gauge("unserved_partitions", description, ["stage"], unserved_counts)

    def _collect_receivers(self) -> GaugeMetricFamily:
        receivers = self._store.get_all(ReceiverHealth).values()
        values = {(health.receiver, health.kind): health.state == "ok" for health in receivers}
        return _build_gauge("receiver_up", "Whether a receiver accepts messages.", ["receiver", "integration"], values)

    def _collect_commands(self, now: float) -> GaugeMetricFamily:
        counts = self._store.active_commands.count_by_type(now)
        values = {key: counts.get(key, 0) for key in product(("halt", "drain"), get_args(ScopeType))}
        return _build_gauge("standing_commands", "Active halts and drains.", ["command", "scope"], values)

    def _collect_daily_spend(self, now: float) -> GaugeMetricFamily:
        day = to_datetime(now).astimezone(self._worker.config.zone).date().isoformat()
        day_spend = self._store.get_all(DaySpend).get(day)
        values = {(): day_spend.spent_usd if day_spend else 0}
        return _build_gauge("spent_today_usd", "The fleet's spend in the current local day.", [], values)

    def _collect_budgets(self, now: float) -> Iterator[GaugeMetricFamily]:
        statuses = [
            status
            for status in self._store.get_all(BudgetStatus).values()
            if status.ends_at > to_datetime(now) and not status.unlabelled
        ]
        spends, limits, exceeded_counts = {}, {}, {}
        for budget in (budget for budget in self._worker.config.budgets if budget.per != "task"):
            key, scopes = (budget.name, budget.per), [status for status in statuses if status.budget == budget.name]
            spends[key], limit_usd = _get_spend_and_limit(budget, scopes)
            exceeded_counts[key] = sum(status.is_exceeded for status in scopes)
            if limit_usd is not None:
                limits[key] = limit_usd
        labels = ["budget", "per"]
        description = "Spend in the current period, for the scope with the highest utilization."
        yield _build_gauge("budget_spent_usd", description, labels, spends)
        yield _build_gauge("budget_limit_usd", "The limit of the scope with the highest utilization.", labels, limits)
        yield _build_gauge("budget_exceeded_scopes", "Scopes whose spend exceeds their limit.", labels, exceeded_counts)


def _get_spend_and_limit(budget: Budget, scopes: Iterable[BudgetStatus]) -> tuple[float, float | None]:
    """Use the scope with the highest utilization. A budget without spend has no status record, and so no `scopes`."""
    if status := max(scopes, key=lambda status: status.utilization, default=None):
        return status.spent_usd, status.limit_usd
    return 0, None if budget.limit_usd is None else float(budget.limit_usd)


def _build_gauge(name: str, description: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"haltwire_{name}", description, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
