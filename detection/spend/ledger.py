"""One partition's running totals of spend, with a bounded number of rows.

A row's key is a section, then the names and values of its labels, all separated by newlines. A label that the spend
lacked has an empty value, and one that was not being stored is absent. The sections are:

    2026-03-02        the spend of that local day
    2026-03-02/late   spend that arrived after the day's rows were deleted from memory
    2026-03-02/scope  a second copy of spend whose labels were replaced by `OTHER`, under one budget's labels alone
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain

from haltwire.common.secret_patterns import MASK
from haltwire.schemas.settings.budgets import Budget
from haltwire.state.cache import BoundedCache
from haltwire.state.table import Table

OTHER = "(other)"
NOT_STORED = "(not stored)"
_UNKNOWN_VALUES = frozenset(("", NOT_STORED, OTHER))
LATE_SUFFIX = "/late"
SCOPE_SUFFIX = "/scope"
MAX_SPEND_KEYS = 50_000
"""The rows per day above which new rows have `OTHER` for each label that has many values."""
MAX_OVERFLOW_KEYS = 10_000
"""The further rows per day above which new rows have `OTHER` for every label."""
MAX_LABEL_VALUES = 1000
"""The number of values in a day above which a label has many."""
MAX_BUDGET_SCOPES = 50_000
"""The rows of one budget in a day's scope section."""

type Totals = tuple[int, int, int, int, int]
"""Nano-dollars and tokens; then the start of the latest hour with spend, and that hour's nano-dollars and tokens."""
type StoredTotals = Totals | int
"""Format 1 has nano-dollars alone."""

NO_TOTALS: Totals = (0, 0, 0, 0, 0)


def build_spend_key(section: str, labels: Mapping[str, str]) -> str:
    # A newline is a safe separator: control characters have been stripped from labels.
    return "\n".join((section, *chain.from_iterable(sorted(labels.items()))))


def parse_spend_key(key: str) -> tuple[str, dict[str, str]]:
    section, *parts = key.split("\n")
    return section, dict(zip(parts[::2], parts[1::2], strict=True))


def is_masked(value: str) -> bool:
    """Whether a label value was masked or truncated, so that different values may have become this one."""
    return MASK in value or "…" in value


def is_scope(values: tuple[str, ...]) -> bool:
    """Whether spend with these label values has a known owner. Only then can a budget limit it."""
    return _UNKNOWN_VALUES.isdisjoint(values) and not is_masked("\n".join(values))


def upgrade_totals(totals: StoredTotals) -> Totals:
    return (totals, 0, 0, 0, 0) if isinstance(totals, int) else totals


class Ledger:
    def __init__(self, budgets: Iterable[Budget]) -> None:
        self.table: Table[StoredTotals] = Table(StoredTotals.__value__)
        self.keys_by_section: dict[str, list[str]] = {}
        self.changed_sections: set[str] = set()
        """The sections that have changed since they were written to the spend topic."""
        self._rows = self.table.rows
        self._budgets_by_names: defaultdict[tuple[str, ...], list[Budget]] = defaultdict(list)
        for budget in budgets:
            self._budgets_by_names[budget.label_names].append(budget)
        self._overflow_rows = BoundedCache(self._select_overflow_rows, MAX_SPEND_KEYS)
        self._replaced_labels: dict[str, set[str]] = {}
        """By full section, the labels that have many values."""
        self._scope_counts: dict[str, Counter[tuple[str, ...]]] = {}
        """By scope section, its number of rows for each combination of budgets."""
        self._late_row_count = 0

    def adopt_index(self, previous: Ledger) -> None:
        """On a reload, reuse the index of the ledger whose rows this one receives."""
        self.keys_by_section, self.changed_sections = previous.keys_by_section, previous.changed_sections

    def rebuild_state(self) -> None:
        if not self.keys_by_section:
            for key in self._rows:
                self.keys_by_section.setdefault(key.partition("\n")[0], []).append(key)
            self.changed_sections.update(self.keys_by_section)
        self._reset_caches()

    def add_amounts(self, hour: int, amounts: Mapping[str, list[int]], changed: dict[str, StoredTotals]) -> None:
        """Add the nano-dollars and tokens spent in `hour` to the rows of their keys, and copy those to `changed`."""
        rows = self._rows
        for key, (nano_usd, tokens) in amounts.items():
            for row_key in (key,) if key in rows else self._create_rows(key):
                if isinstance(previous := rows[row_key], int):
                    previous = upgrade_totals(previous)
                total_nano_usd, total_tokens, last_hour, hour_nano_usd, hour_tokens = previous
                if hour == last_hour:
                    hour_nano_usd, hour_tokens = hour_nano_usd + nano_usd, hour_tokens + tokens
                elif hour > last_hour:  # an earlier hour has ended, so no budget needs its total
                    last_hour, hour_nano_usd, hour_tokens = hour, nano_usd, tokens
                totals = (total_nano_usd + nano_usd, total_tokens + tokens, last_hour, hour_nano_usd, hour_tokens)
                rows[row_key] = changed[row_key] = totals
            self.changed_sections.add(key.partition("\n")[0])
        self.table.changed.update(changed)

    def delete_section(self, section: str) -> None:
        for key in self.keys_by_section.pop(section, ()):
            self.table.pop(key)
        self.changed_sections.discard(section)
        self._reset_caches()

    def _reset_caches(self) -> None:
        for cache in (self._overflow_rows, self._replaced_labels, self._scope_counts):
            cache.clear()
        late_keys = (keys for section, keys in self.keys_by_section.items() if section.endswith(LATE_SUFFIX))
        self._late_row_count = sum(map(len, late_keys))

    def _create_rows(self, key: str) -> tuple[str, ...]:
        if self._count_rows(key.partition("\n")[0]) < MAX_SPEND_KEYS:
            return (self._ensure_row(key),)
        return self._overflow_rows[key]

    def _count_rows(self, section: str) -> int:
        """All late sections share one limit, since they stay in memory for as long as the history is retained."""
        return self._late_row_count if section.endswith(LATE_SUFFIX) else len(self.keys_by_section.get(section, ()))

    def _ensure_row(self, key: str) -> str:
        if key not in self._rows:
            section = key.partition("\n")[0]
            self._rows[key] = NO_TOTALS
            self.keys_by_section.setdefault(section, []).append(key)
            self._late_row_count += section.endswith(LATE_SUFFIX)
        return key

    def _select_overflow_rows(self, key: str) -> tuple[str, ...]:
        section, labels = parse_spend_key(key)
        if section not in self._replaced_labels:
            self._replaced_labels[section] = self._find_labels_with_many_values(section)
        present_names = {name for name, value in labels.items() if value}
        replaced_names = self._replaced_labels[section] & present_names
        row_key = build_spend_key(section, labels | dict.fromkeys(replaced_names, OTHER))
        is_full = self._count_rows(section) >= MAX_SPEND_KEYS + MAX_OVERFLOW_KEYS
        if row_key not in self._rows and is_full:
            replaced_names = present_names
            row_key = build_spend_key(section, labels | dict.fromkeys(replaced_names, OTHER))
        row_keys = [row_key]
        for names in () if section.endswith(LATE_SUFFIX) else self._budgets_by_names:
            if replaced_names.intersection(names):
                row_keys += self._select_scope_row(section + SCOPE_SUFFIX, {n: labels.get(n, "") for n in names})
        return tuple(map(self._ensure_row, row_keys))

    def _find_labels_with_many_values(self, section: str) -> set[str]:
        values_by_name = defaultdict(set)
        for key in self.keys_by_section.get(section, ()):
            for name, value in parse_spend_key(key)[1].items():
                values_by_name[name].add(value)
        return {name for name, values in values_by_name.items() if len(values) > MAX_LABEL_VALUES}

    def _select_scope_row(self, section: str, scope: dict[str, str]) -> list[str]:
        """Return the row for `scope`, if a budget matches it. One budget's rows do not count against another's."""
        if not (budgets := self._find_budgets(scope)):
            return []
        if section not in self._scope_counts:
            scopes = (parse_spend_key(key)[1] for key in self.keys_by_section.get(section, ()))
            self._scope_counts[section] = Counter(_list_names(self._find_budgets(scope)) for scope in scopes)
        key, counts, budget_names = build_spend_key(section, scope), self._scope_counts[section], _list_names(budgets)
        if key in self._rows:
            return [key]
        if counts[budget_names] < MAX_BUDGET_SCOPES:
            counts[budget_names] += 1
            return [key]
        matched_labels = {name: value for budget in budgets for name, value in budget.match.items()}
        return [build_spend_key(section, dict.fromkeys(scope, OTHER) | matched_labels)]

    def _find_budgets(self, scope: dict[str, str]) -> list[Budget]:
        budgets = self._budgets_by_names.get(tuple(scope), ())
        return [budget for budget in budgets if budget.match.items() <= scope.items()]


def _list_names(budgets: Iterable[Budget]) -> tuple[str, ...]:
    return tuple(budget.name for budget in budgets)
