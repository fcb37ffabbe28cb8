"""The total of one scope, and the routes that lead from a spend key to the totals that count it.

Budgets with the same label names and period share one `ScopeTotal` for each scope, so the cost of a change depends on
the number of such combinations and not on the number of budgets.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from sys import intern

from msgspec import Struct

from haltwire.detection.spend.ledger import NOT_STORED, OTHER, SCOPE_SUFFIX, is_scope, parse_spend_key
from haltwire.detection.spend.limits import Amount
from haltwire.schemas.structs import specialize_stores
from haltwire.state.cache import BoundedDict
from haltwire.state.calendar import Period

_MAX_SPENDERS = 200
_OTHER_SPENDER = f"{OTHER}\n"

type Names = tuple[str, ...]
type Grouping = tuple[Names, str]
"""The sorted label names and the `per` of a budget."""


@specialize_stores
class ScopeTotal(Struct, eq=False, gc=False):
    grouping: Grouping
    period: Period
    values: Names
    next_nano_usd: float
    next_tokens: float
    """The scope must be evaluated when its spend passes one of these two."""
    first_spender: str | None = None
    """A task type and an agent, separated by a newline. Most scopes have only one, and so need no dict."""
    other_spenders: dict[str, int] | None = None
    nano_usd: int = 0
    tokens: int = 0
    state_count: int = 0
    """The number of budgets that have a `BudgetState` for the scope."""

    @property
    def spend(self) -> Amount:
        return Amount(self.nano_usd, self.tokens)

    @property
    def labels(self) -> dict[str, str]:
        return dict(zip(self.grouping[0], self.values, strict=True))

    @property
    def spenders(self) -> dict[str, int]:
        """Nano-dollars by spender."""
        others = self.other_spenders or {}
        return {self.first_spender or "\n": self.nano_usd - sum(others.values()), **others}

    def add_spender(self, spender: str, nano_usd: int) -> None:
        if self.first_spender in (None, spender):
            self.first_spender = spender
            return
        spenders = self.other_spenders = self.other_spenders or {}
        if len(spenders) >= _MAX_SPENDERS:
            # Merge the smallest spender into `OTHER`, so that a large one that appears late is still listed.
            smallest = min(spenders.keys() - {_OTHER_SPENDER}, key=lambda name: (spenders[name], name))
            spenders[_OTHER_SPENDER] = spenders.get(_OTHER_SPENDER, 0) + spenders.pop(smallest)
        spenders[spender] = spenders.get(spender, 0) + nano_usd


@dataclass(slots=True, eq=False)
class PeriodTotals:
    grouping: Grouping
    period: Period
    min_threshold: Amount
    by_values: dict[Names, ScopeTotal] = field(default_factory=dict)

    def get_total(self, values: Names, spender: str | None = None) -> ScopeTotal:
        """Return the total of a scope, which is created if it has no spend."""
        if (total := self.by_values.get(values)) is None:
            nano_usd, tokens = self.get_first_threshold(values)
            total = self.by_values[values] = ScopeTotal(self.grouping, self.period, values, nano_usd, tokens, spender)
        return total

    def get_first_threshold(self, values: Names) -> tuple[float, float]:
        """Spend that belongs to no scope is reported whatever its amount."""
        return self.min_threshold if is_scope(values) else (0, 0)


@specialize_stores
class RouteGroup(Struct, eq=False, gc=False):
    """The totals that keys share if they differ only in labels with many values, such as the total of the fleet."""

    day: str
    """Empty for the rows of a scope section, which repeat spend that other rows have."""
    hour: int
    spender: str
    periods: list[PeriodTotals]
    rate_keys: list[str]
    totals: list[ScopeTotal]
    nano_usd: int = 0
    tokens: int = 0
    """These two are the changes that have not been added to `totals` yet."""


class Route(Struct, gc=False):
    """The totals to which one spend key adds while `group.hour` is its latest, besides those of `group`."""

    group: RouteGroup
    rate_keys: list[str]
    totals: list[ScopeTotal]


class SpendRouter:
    """`by_names` are the labels that may have many values. `list_periods` takes a row's section and hour."""

    def __init__(
        self,
        label_sets: Collection[Names],
        by_names: Collection[str],
        list_periods: Callable[[str, int], list[PeriodTotals]],
    ) -> None:
        self._own_label_sets = [names for names in label_sets if any(name in by_names for name in names)]
        self._shared_label_sets = [names for names in label_sets if names not in self._own_label_sets]
        self._group_names = tuple({"task_type", "agent"}.union(*self._shared_label_sets))
        self._list_periods = list_periods
        self.groups = BoundedDict[tuple[object, ...], RouteGroup]()

    def build_route(self, spend_key: str, hour: int) -> Route:
        section, labels = parse_spend_key(spend_key)
        group_key = (section, hour, *map(labels.get, self._group_names))
        group = self.groups.get(group_key) or self.groups.put(group_key, self._build_group(section, hour, labels))
        scopes = _select_scopes(self._own_label_sets, labels) if group.day else {tuple(labels): tuple(labels.values())}
        return Route(group, _list_rate_keys(scopes), _list_totals(group.periods, scopes, group.spender))

    def _build_group(self, section: str, hour: int, labels: dict[str, str]) -> RouteGroup:
        day = "" if section.endswith(SCOPE_SUFFIX) else section[:10]
        spender = intern(f"{labels.get('task_type', '')}\n{labels.get('agent', '')}")
        periods, scopes = (
            self._list_periods(section, hour),
            _select_scopes(self._shared_label_sets if day else [], labels),
        )
        return RouteGroup(day, hour, spender, periods, _list_rate_keys(scopes), _list_totals(periods, scopes, spender))


def build_rate_key(names: Names, values: Names) -> str:
    return "\n".join(names + values)


def _select_scopes(label_sets: list[Names], labels: Mapping[str, str]) -> dict[Names, Names]:
    """Return the row's values for each set of label names under which it counts."""
    scopes = {}
    for names in label_sets:
        if OTHER not in (values := tuple([labels.get(name, NOT_STORED) for name in names])):
            scopes[names] = values
    return scopes


def _list_totals(periods: Sequence[PeriodTotals], scopes: Mapping[Names, Names], spender: str) -> list[ScopeTotal]:
    return [
        parent.get_total(values, spender)
        for parent in periods
        if (values := scopes.get(parent.grouping[0])) is not None
    ]


def _list_rate_keys(scopes: Mapping[Names, Names]) -> list[str]:
    return [build_rate_key(names, values) for names, values in scopes.items()]
