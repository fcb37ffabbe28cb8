"""The fleet's spend in each scope and open period, derived from the partitions' running totals."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from zoneinfo import ZoneInfo

from haltwire.detection.fleet_messages import SpendTotals
from haltwire.detection.spend.aggregator import RETENTION_DAYS
from haltwire.detection.spend.ledger import NO_TOTALS, SCOPE_SUFFIX, StoredTotals, upgrade_totals
from haltwire.detection.spend.limits import Amount
from haltwire.detection.spend.scope_routes import (
    Grouping,
    PeriodTotals,
    Route,
    RouteGroup,
    ScopeTotal,
    SpendRouter,
    build_rate_key,
)
from haltwire.state.cache import BoundedCache, BoundedDict
from haltwire.state.calendar import Period, get_hour, get_period
from haltwire.state.table import Table

RATE_WINDOW_S = 900
"""Every spend rate is the spend in this window, which advances by whole minutes, divided by its length."""
SETTLING_TIME_S = 30
"""After a restore or a rebalance, totals may be too low for this long, while input is processed again."""
_CORRECTION_DELAY_S = 5
"""A refund ends a breach only after this long: a turn that joins its conversation is charged again elsewhere."""
_SCANNED_ROWS_PER_CALL = 10_000
_MAX_CACHED_ROUTES = 200_000


class ScopeTotals:
    """`table` and `recent_spend` are the source of truth, so a new budget includes the spend to date.

    `by_names` are the labels that may have many values. They affect only speed.
    """

    def __init__(self, min_thresholds: Mapping[Grouping, Amount], by_names: Collection[str], zone: ZoneInfo) -> None:
        self.table: Table[StoredTotals] = Table(StoredTotals.__value__)
        """By task partition and spend key."""
        self.recent_spend: Table[dict[str, int]] = Table(dict[str, int])
        """By minute since the epoch, nano-dollars by spend key."""
        self.spend_by_day: defaultdict[str, int] = defaultdict(int)
        self.periods: dict[tuple[Grouping, str], PeriodTotals] = {}
        """The periods that have not ended, by grouping and period name."""
        self.next_deadline = math.inf
        """The next start or end of one of `periods`, or `settled_at`."""
        self.settled_at = 0.0
        """Before this time, a total may be lower than the scope's spend."""
        self.changed_days: set[str] = set()
        self.changed_totals: dict[ScopeTotal, float] = {}
        """The event time of the last change, for scopes that have a state. The caller clears it."""
        self.correction_deadlines: dict[ScopeTotal, float] = {}
        """When to evaluate each scope that has a state and whose spend has fallen, earliest first."""
        self._min_thresholds = min_thresholds
        self._by_names, self._zone = by_names, zone
        self._label_sets = {names for names, _ in min_thresholds}
        self._router = self._create_router(list(min_thresholds))
        self._routes = BoundedDict[str, Route](_MAX_CACHED_ROUTES)
        self._recent_by_scope: defaultdict[int, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        self.scanned_groupings: list[Grouping] = []
        """The groupings whose totals do not include all stored rows yet."""
        self._scan: Iterator[bool] = iter(())
        self._now = 0.0
        self._due_totals: dict[ScopeTotal, None] = {}
        self._deferred_totals: dict[str, dict[ScopeTotal, None]] = {}
        """By source, the scopes to evaluate once the rest of a split message has been applied."""

    @property
    def is_scanning(self) -> bool:
        return bool(self.scanned_groupings)

    def rebuild_state(self, now: float, previous: ScopeTotals | None = None) -> None:
        """Begin to compute the derived totals. Those that `previous` had before a reload are reused."""
        self._now = now
        new_groupings, recent_rows = list(self._min_thresholds), self.recent_spend.rows
        if previous:
            self.spend_by_day, self.changed_days = previous.spend_by_day, previous.changed_days
            self.settled_at = previous.settled_at
        else:
            self._sum_days()
        if previous and previous._zone == self._zone and not previous.is_scanning:
            self.periods = {key: parent for key, parent in previous.periods.items() if key[0] in new_groupings}
            new_groupings = [grouping for grouping in new_groupings if grouping not in previous._min_thresholds]
            if self._label_sets <= previous._label_sets:
                self._recent_by_scope, recent_rows = previous._recent_by_scope, {}
        for parent in self.periods.values():
            parent.min_threshold = self._min_thresholds[parent.grouping]
        if new_groupings:
            # The scan reads copies: later changes arrive as differences, which can be added in any order.
            recent_copies = {int(minute): amounts.copy() for minute, amounts in recent_rows.items()}
            self.scanned_groupings = new_groupings
            self._scan = self._scan_rows(new_groupings, self.table.rows.copy(), recent_copies)
        while self.continue_scan(now) and not previous:  # a restore has no input waiting yet
            pass

    def continue_scan(self, now: float) -> bool:
        """Add a bounded number of stored rows to the totals of new budgets, and return whether more remain."""
        if self.is_scanning:
            self.mark_unsettled(now)
            if sum(islice(self._scan, _SCANNED_ROWS_PER_CALL)) < _SCANNED_ROWS_PER_CALL:
                self.scanned_groupings = []
        return self.is_scanning

    def mark_unsettled(self, now: float) -> None:
        if self.table.rows:
            self.settled_at = now + SETTLING_TIME_S
            self.next_deadline = min(self.next_deadline, self.settled_at)

    def apply_totals(self, source: str, message: SpendTotals, now: float) -> dict[ScopeTotal, None]:
        """Store the running totals of the partition `source`, and return the scopes that must be evaluated."""
        rows, touch_row, routes, prefix = self.table.rows, self.table.touch, self._routes, f"{source}\n"
        time, self._now, self._due_totals = message.time or now, now, self._deferred_totals.pop(source, {})
        recent_by_key, recent_by_scope = self._get_recent_spend(min(message.time, now))
        min_recent_hour = now - 3600 - RATE_WINDOW_S
        changed_groups: dict[RouteGroup, None] = {}
        for spend_key, totals in message.totals.items():
            previous = rows.get(key := prefix + spend_key, NO_TOTALS)
            if isinstance(totals, int) or isinstance(previous, int):
                totals, previous = upgrade_totals(totals), upgrade_totals(previous)
            if totals == previous:
                continue
            rows[key] = totals
            touch_row(key)
            nano_usd, tokens, hour, hour_nano_usd, hour_tokens = totals
            nano_usd -= previous[0]
            tokens -= previous[1]
            if (route := routes.get(spend_key)) is None or route.group.hour != hour:
                route = routes.put(spend_key, self._router.build_route(spend_key, hour))
            group = route.group
            group.nano_usd += nano_usd
            group.tokens += tokens
            changed_groups[group] = None
            self._add_spend(route.totals, group.spender, nano_usd, tokens, time)
            if hour > min_recent_hour:
                recent_by_key[spend_key] = recent_by_key.get(spend_key, 0) + nano_usd
                for rate_key in route.rate_keys:
                    recent_by_scope[rate_key] += nano_usd

            if hour == previous[2]:
                hour_nano_usd -= previous[3]
                hour_tokens -= previous[4]
            elif hour < previous[2]:  # the partition's owner has changed
                self._correct_hour(self._router.build_route(spend_key, previous[2]), -previous[3], -previous[4], time)
            if hour_nano_usd != nano_usd or hour_tokens != tokens:  # some of the change belongs to earlier hours
                self._correct_hour(route, hour_nano_usd - nano_usd, hour_tokens - tokens, time)

        for group in changed_groups:
            self._add_spend(group.totals, group.spender, group.nano_usd, group.tokens, time)
            if group.day:
                self.spend_by_day[group.day] += group.nano_usd
                self.changed_days.add(group.day)
            for rate_key in group.rate_keys if group.hour > min_recent_hour else ():
                recent_by_scope[rate_key] += group.nano_usd
            group.nano_usd = group.tokens = 0
        if not message.time:
            self.mark_unsettled(now)
        if message.has_more:
            self._deferred_totals[source], self._due_totals = self._due_totals, {}
        return self._due_totals

    def reset_source(self, source: str, now: float) -> None:
        """Discard the totals of `source`. Its new owner resends all it has, which may omit keys of the previous one."""
        prefix = f"{source}\n"
        keys = [key for key in self.table.rows if key.startswith(prefix)]
        zeros: dict[str, StoredTotals] = {key.removeprefix(prefix): NO_TOTALS for key in keys}
        self.apply_totals(source, SpendTotals("", 0, zeros), now)
        for key in keys:
            self.table.pop(key)

    def advance_time(self, now: float) -> None:
        """Delete the periods that have ended."""
        self._now = now
        self.periods = {key: parent for key, parent in self.periods.items() if parent.period.end > now}
        boundaries = [self.settled_at, *(time for parent in self.periods.values() for time in parent.period[1:])]
        self.next_deadline = min((time for time in boundaries if time > now), default=math.inf)
        self._routes.clear()
        self._router.groups.clear()

    def expire_old_days(self) -> list[str]:
        """Delete all but the last `RETENTION_DAYS` days, and return the deleted ones."""
        if expired_days := sorted(self.spend_by_day)[:-RETENTION_DAYS]:
            for key in [key for key in self.table.rows if key.partition("\n")[2][:10] <= expired_days[-1]]:
                self.table.pop(key)
            for day in expired_days:
                del self.spend_by_day[day]
                self.changed_days.discard(day)
        return expired_days

    def get_period_totals(self, grouping: Grouping, period: Period) -> PeriodTotals:
        if (parent := self.periods.get((grouping, period.name))) is None:
            parent = self.periods[grouping, period.name] = PeriodTotals(
                grouping, period, self._min_thresholds[grouping]
            )
            self.next_deadline = min(self.next_deadline, period.start if period.start > self._now else period.end)
        return parent

    def iterate_totals(self) -> Iterator[ScopeTotal]:
        return (total for parent in self.periods.values() for total in parent.by_values.values())

    def compute_rate(self, total: ScopeTotal, now: float) -> float:
        """Return the scope's spend rate in nano-dollars per second."""
        key, first_minute = build_rate_key(total.grouping[0], total.values), _get_first_minute(now)
        amounts = [by_scope.get(key, 0) for minute, by_scope in self._recent_by_scope.items() if minute >= first_minute]
        return max(0, sum(amounts)) / RATE_WINDOW_S

    def _get_recent_spend(self, time: float) -> tuple[dict[str, int], defaultdict[str, int]]:
        """Return the spend of the minute of `time` by spend key and by scope. They are not retained if it is old."""
        minute, first_minute = int(time // 60), _get_first_minute(self._now)
        if minute < first_minute:
            return {}, defaultdict(int)
        row_key = str(minute)
        if row_key not in self.recent_spend.rows:
            for old_key in [key for key in self.recent_spend.rows if int(key) < first_minute]:
                self.recent_spend.pop(old_key)
                self._recent_by_scope.pop(int(old_key), None)
            self.recent_spend.put(row_key, {})
        self.recent_spend.touch(row_key)
        return self.recent_spend.rows[row_key], self._recent_by_scope[minute]

    def _add_spend(self, totals: Iterable[ScopeTotal], spender: str, nano_usd: int, tokens: int, time: float) -> None:
        for total in totals:
            total.nano_usd += nano_usd
            total.tokens += tokens
            if spender is not total.first_spender:
                if (spenders := total.other_spenders) and spender in spenders:
                    spenders[spender] += nano_usd
                else:
                    total.add_spender(spender, nano_usd)
            if total.nano_usd > total.next_nano_usd or total.tokens > total.next_tokens:
                self._due_totals[total] = None
            if total.state_count:
                self.changed_totals[total] = time
                if nano_usd < 0 or tokens < 0:
                    self.correction_deadlines.pop(total, None)
                    self.correction_deadlines[total] = self._now + _CORRECTION_DELAY_S

    def _correct_hour(self, route: Route, nano_usd: int, tokens: int, time: float) -> None:
        hour_totals = [total for total in route.totals + route.group.totals if total.grouping[1] == "hour"]
        self._add_spend(hour_totals, route.group.spender, nano_usd, tokens, time)

    def _create_router(self, groupings: list[Grouping]) -> SpendRouter:
        label_sets = list(dict.fromkeys(names for names, _ in groupings))
        return SpendRouter(label_sets, self._by_names, partial(self._list_open_periods, groupings))

    def _list_open_periods(self, groupings: Iterable[Grouping], section: str, hour: int) -> list[PeriodTotals]:
        parents = []
        for grouping in groupings:
            per = grouping[1]
            period = get_hour(hour, self._zone) if per == "hour" else get_period(section[:10], per, self._zone)
            if period.end > self._now:
                parents.append(self.get_period_totals(grouping, period))
        return parents

    def _sum_days(self) -> None:
        by_section = Counter[str]()
        for key, totals in self.table.rows.items():
            by_section[key.split("\n", 2)[1]] += upgrade_totals(totals)[0]
        for section, nano_usd in by_section.items():
            if not section.endswith(SCOPE_SUFFIX):
                self.spend_by_day[section[:10]] += nano_usd
        self.changed_days.update(self.spend_by_day)

    def _scan_rows(
        self, groupings: list[Grouping], rows: Mapping[str, StoredTotals], recent_rows: Mapping[int, dict[str, int]]
    ) -> Iterator[bool]:
        """Add `rows` to the totals of `groupings`, and `recent_rows` to the rates. Yields True after each row."""
        router = self._create_router(groupings)
        has_open_period = BoundedCache[tuple[str, int], bool](
            lambda key: bool(self._list_open_periods(groupings, *key))
        )
        for key, stored_totals in rows.items():
            nano_usd, tokens, hour, hour_nano_usd, hour_tokens = upgrade_totals(stored_totals)
            spend_key = key.partition("\n")[2]
            if has_open_period[spend_key.partition("\n")[0], hour]:
                route = router.build_route(spend_key, hour)
                self._add_spend(route.totals + route.group.totals, route.group.spender, nano_usd, tokens, self._now)
                if hour_nano_usd != nano_usd or hour_tokens != tokens:
                    self._correct_hour(route, hour_nano_usd - nano_usd, hour_tokens - tokens, self._now)
            yield True
        rate_router = SpendRouter(self._label_sets, self._by_names, lambda section, hour: [])
        for minute, amounts in recent_rows.items():
            for spend_key, nano_usd in amounts.items() if minute >= _get_first_minute(self._now) else ():
                route = rate_router.build_route(spend_key, 0)
                for rate_key in route.rate_keys + route.group.rate_keys:
                    self._recent_by_scope[minute][rate_key] += nano_usd
                yield True


def _get_first_minute(now: float) -> int:
    return int((now - RATE_WINDOW_S) // 60) + 1
