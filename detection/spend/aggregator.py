"""Assigns each charge to a key of the partition's ledger: its day, and the labels by which spend is tracked."""

from collections import defaultdict
from collections.abc import Collection

from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY, SpendTotals
from haltwire.detection.spend.label_gaps import LabelGaps
from haltwire.detection.spend.ledger import (
    LATE_SUFFIX,
    MAX_SPEND_KEYS,
    OTHER,
    Ledger,
    StoredTotals,
    build_spend_key,
    parse_spend_key,
)
from haltwire.detection.task import Charge, Task
from haltwire.schemas.config import Config
from haltwire.schemas.settings.budgets import STEP_LABELS
from haltwire.state.cache import BoundedCache
from haltwire.state.calendar import get_hour, get_local_day

RETENTION_DAYS = 40
"""How long a day's totals stay in memory. It exceeds the longest budget period."""
_MAX_CHARGES_PER_TASK = 64


def list_tracked_labels(config: Config) -> tuple[str, ...]:
    """Return the labels by which daily totals are stored."""
    budgets = [budget for budget in config.budgets if budget.per != "task"]
    budget_labels = (name for budget in budgets for name in budget.label_names)
    return tuple(sorted({"task_type", "agent", "model", "provider", *budget_labels, *config.spend.labels}))


class SpendAggregator:
    def __init__(self, config: Config, label_gaps: LabelGaps) -> None:
        self.ledger = Ledger(budget for budget in config.budgets if budget.per != "task")
        self.unflushed_nano_usd = 0
        """The spend added or reassigned since the last `flush_totals`."""
        self._zone, self._label_gaps = config.zone, label_gaps
        self.key_labels = list_tracked_labels(config)
        self._key_cache = BoundedCache(self._compute_key, MAX_SPEND_KEYS)
        self._last_closed_day = ""
        self._pending_by_hour: defaultdict[int, defaultdict[str, list[int]]] = defaultdict(_create_amounts)
        """Nano-dollars and tokens by spend key."""
        self._updated_at = 0.0
        # `_section` and `_hour` are those of the times from `_start` until `_end`.
        self._section, self._hour, self._start, self._end = "", 0, 0.0, 0.0

    def add_spend(self, task: Task, nano_usd: int, tokens: int, time: float, model: str) -> None:
        """`model` is empty for a cost that no model incurred. The provider is the task's last."""
        if not self._start <= time < self._end:
            self._select_hour(time, task.last_arrival_time)
        if task.spend_day != self._section or task.spend_hour != self._hour or task.spend_model != model:
            self._assign_key(task, model)
        task.spend_on_key += nano_usd
        task.tokens_on_key += tokens
        amounts = self._pending_by_hour[self._hour][task.spend_key]
        amounts[0] += nano_usd
        amounts[1] += tokens
        self.unflushed_nano_usd += nano_usd
        if time > self._updated_at:
            self._updated_at = time

    def reassign_spend(self, task: Task, time: float, replaced_names: Collection[str] = ()) -> None:
        """Move the task's earlier spend to keys with the labels that they lack, and new values of `replaced_names`.

        `site` is excluded: it varies within a task.
        """
        self._release_key(task)
        task_labels = {name: value for name in self.key_labels if (value := task.labels.get(name, OTHER)) != OTHER}
        task_labels.pop("site", None)
        # Only a step shows that it had no site, model or provider.
        empty_labels = {name: "" for name in self.key_labels if name != "site" and name not in STEP_LABELS}
        for charge in task.previous_charges:
            section, labels = parse_spend_key(charge.key)
            changes = {n: value for n, value in task_labels.items() if n in replaced_names or not labels.get(n)}
            new_key = build_spend_key(section, labels := empty_labels | labels | changes)
            if new_key != charge.key and (section.endswith(LATE_SUFFIX) or section > self._last_closed_day):
                for key, sign in ((charge.key, -1), (new_key, 1)):
                    amounts = self._pending_by_hour[charge.hour][key]
                    amounts[0] += sign * charge.nano_usd
                    amounts[1] += sign * charge.tokens
                charge.key = new_key
                self._updated_at = max(time, self._updated_at)
                self.unflushed_nano_usd += abs(charge.nano_usd)
                if self._label_gaps.has_gap(labels):
                    self._label_gaps.watch_task(task)

    def detach_spend(self, task: Task) -> None:
        """Make the task's earlier spend final: it is in another partition's ledger, and cannot be reassigned here."""
        self._release_key(task)
        task.spend_key, task.previous_charges = "", ()

    def flush_totals(self) -> SpendTotals | None:
        """Write pending spend to the ledger, and return the totals that changed. Call before each checkpoint."""
        if not self._pending_by_hour:
            return None
        changed: dict[str, StoredTotals] = {}
        for hour, amounts in self._pending_by_hour.items():
            self.ledger.add_amounts(hour, amounts, changed)
        self._pending_by_hour.clear()
        updated_at, self._updated_at, self.unflushed_nano_usd = self._updated_at, 0, 0
        return SpendTotals(SPEND_PARTITION_KEY, updated_at, changed)

    def build_snapshot(self) -> SpendTotals:
        """Return all totals, for a new owner to send. The time of 0 excludes them from spend rates."""
        return SpendTotals(SPEND_PARTITION_KEY, 0, self.ledger.table.rows)

    def set_key_labels(self, names: Collection[str]) -> None:
        self.key_labels = tuple(sorted(names))
        self._key_cache.clear()

    def close_days(self, last_day: str) -> None:
        """Add further spend of `last_day` and earlier days to their late sections. Call after `flush_totals`."""
        self._last_closed_day, self._end = max(last_day, self._last_closed_day), 0

    def _select_hour(self, time: float, arrival_time: float) -> None:
        day, hour = get_local_day(time, self._zone), get_hour(time, self._zone)
        self._section = day if day > self._last_closed_day else day + LATE_SUFFIX
        if hour.start <= arrival_time:
            self._hour, self._start, self._end = int(hour.start), hour.start, hour.end
        else:  # a row holds one hour's total, which a clock that is ahead must not replace early
            self._hour, self._end = int(get_hour(arrival_time, self._zone).start), 0

    def _assign_key(self, task: Task, model: str) -> None:
        provider = task.provider if model else None
        key, has_gap = self._key_cache[(self._section, model, provider, *map(task.labels.get, self.key_labels))]
        if has_gap:
            self._label_gaps.watch_task(task)
        if key != task.spend_key or task.spend_hour != self._hour:
            self._release_key(task)
        task.spend_day, task.spend_hour, task.spend_model, task.spend_key = self._section, self._hour, model, key

    def _release_key(self, task: Task) -> None:
        """Move the spend on the task's current key to `previous_charges`."""
        if task.spend_on_key or task.tokens_on_key:
            current = Charge(task.spend_key, task.spend_on_key, task.tokens_on_key, task.spend_hour)
            merged: dict[tuple[str, int], Charge] = {}
            for charge in (*task.previous_charges, current):
                if charge.hour < current.hour:
                    charge.hour = 0
                if (previous := merged.setdefault((charge.key, charge.hour), charge)) is not charge:
                    previous.nano_usd += charge.nano_usd
                    previous.tokens += charge.tokens
            task.previous_charges = tuple(merged.values())[-_MAX_CHARGES_PER_TASK:]
        task.spend_day, task.spend_on_key, task.tokens_on_key = "", 0, 0

    def _compute_key(self, cache_key: tuple[str | None, ...]) -> tuple[str, bool]:
        """Also return whether the key lacks a label by which a budget is split."""
        section, model, provider, *values = cache_key
        pairs = (*zip(self.key_labels, values, strict=True), ("model", model), ("provider", provider))
        labels = dict.fromkeys(self.key_labels, "") | {name: value for name, value in pairs if value and value != OTHER}
        return build_spend_key(section or "", labels), self._label_gaps.has_gap(labels)


def _create_amounts() -> defaultdict[str, list[int]]:
    return defaultdict([0, 0].copy)
