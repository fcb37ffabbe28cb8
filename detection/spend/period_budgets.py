"""Hour, day, week and month budgets: decides which scopes to evaluate, and when.

A scope is evaluated when its spend passes a threshold, when an operator changes its limit or resumes its command, and
at each restore and reload. `BudgetEnforcer` then reconciles it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from heapq import nlargest
from itertools import islice, takewhile
from operator import attrgetter

from msgspec import structs

from haltwire.common.commands import REISSUE_SUFFIX
from haltwire.common.money import to_usd
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import LimitOverrideRequested, SpendTotals, TelemetryGapFound
from haltwire.detection.spend.budget_alerts import BudgetAlerts, build_unstored_gap
from haltwire.detection.spend.budget_enforcer import BudgetEnforcer, describe_period_end
from haltwire.detection.spend.budget_state import BudgetScope, BudgetState
from haltwire.detection.spend.inexact_days import InexactDays
from haltwire.detection.spend.ledger import is_scope
from haltwire.detection.spend.limits import Amount, BudgetRule, compute_minimum, find_next_threshold
from haltwire.detection.spend.scope_routes import Grouping, PeriodTotals, ScopeTotal
from haltwire.detection.spend.scope_totals import RATE_WINDOW_S, ScopeTotals
from haltwire.schemas.records import Alert, Command, derive_id
from haltwire.schemas.settings.budgets import STEP_LABELS
from haltwire.schemas.status_records import BudgetScopeCount, BudgetStatus, DaySpend
from haltwire.state.calendar import find_period
from haltwire.state.table import Table

MAX_LISTED_SCOPES = 20
"""Each budget publishes the status of this many of its largest scopes, and of those that have passed a threshold."""
_MIN_RANKING_INTERVAL_S = 10
_RANKED_SCOPES_PER_S = 2000
_SAMPLED_SCOPES_PER_S, _SAMPLE_BURST_S = 10, 20
"""These bound the CPU time for scopes that pass no threshold. One that does is published at once."""
_MAX_STATUSES_PER_CALL = 500
_MAX_HEADROOM_SCOPES = 100


class PeriodBudgets:
    """`on_gap` raises `telemetry_gap`."""

    def __init__(
        self, context: DetectionContext, inexact_days: InexactDays, on_gap: Callable[[TelemetryGapFound], None]
    ) -> None:
        self._output, self._commands, self._zone = context.output, context.commands, context.config.zone
        self._rules = {budget.name: BudgetRule(budget) for budget in context.config.budgets if budget.per != "task"}
        self._rules_by_grouping: defaultdict[Grouping, list[BudgetRule]] = defaultdict(list)
        for rule in self._rules.values():
            self._rules_by_grouping[_get_grouping(rule)].append(rule)
        min_thresholds = {
            grouping: compute_minimum(*(rule.min_threshold for rule in rules))
            for grouping, rules in self._rules_by_grouping.items()
        }
        self._min_threshold = compute_minimum(*min_thresholds.values())
        by_names = {name for rule in self._rules.values() for name in rule.budget.by}.difference(STEP_LABELS)
        self.totals = ScopeTotals(min_thresholds, by_names, self._zone)
        self.states: Table[BudgetState] = Table(BudgetState)
        self._alerts = BudgetAlerts(context, self.totals, inexact_days)
        self._enforcer = BudgetEnforcer(context, self._alerts)
        self.overrides = self._enforcer.overrides.table
        self._inexact_days = inexact_days
        self._published_inexact_days: set[tuple[str, bool]] = set()
        self._on_gap = on_gap
        self._scopes: dict[str, dict[ScopeTotal, BudgetScope]] = {name: {} for name in self._rules}
        """By budget name. A state is absent if its budget has changed or is gone."""
        self._unpublished: dict[BudgetScope, None] = {}
        self._next_ranking_at: dict[PeriodTotals, float] = {}
        self._scope_counts: dict[str, int] = {}
        self._published_minute = self._next_sample_at = 0.0

    @property
    def next_correction_deadline(self) -> float:
        return next(iter(self.totals.correction_deadlines.values()), math.inf)

    def rebuild_state(self, now: float, previous: PeriodBudgets | None = None) -> None:
        """`previous` is the instance that a reload has replaced."""
        self.totals.rebuild_state(now, previous.totals if previous else None)
        for parent in self.totals.periods.values():
            for values, total in parent.by_values.items():
                total.state_count = 0
                total.next_nano_usd, total.next_tokens = parent.get_first_threshold(values)
        self._enforcer.overrides.expire_overrides(now)
        for key, state in list(self.states.rows.items()):
            self._restore_scope(key, state, now)
        self.advance_time(now)

    def on_spend(self, source: str, message: SpendTotals, now: float) -> None:
        for total in self.totals.apply_totals(source, message, now):
            self._evaluate_total(total, message.time or now, now)

    def evaluate_corrections(self, now: float) -> None:
        """Evaluate the scopes whose spend has fallen, which may end a breach."""
        deadlines = self.totals.correction_deadlines
        for total in list(takewhile(lambda total: deadlines[total] <= now, deadlines)):
            del deadlines[total]
            self._evaluate_total(total, now, now)

    def on_limit_override(self, request: LimitOverrideRequested, now: float) -> None:
        if not (rule := self._rules.get(request.budget)):
            return
        period = find_period(request.time, rule.budget.per, self._zone)
        if period.end <= now:
            return
        request = structs.replace(request, scope=rule.budget.match | request.scope)  # as in the scope's command
        self._enforcer.overrides.put_request(request, period.end)
        parent, labels = self.totals.get_period_totals(_get_grouping(rule), period), request.scope
        if labels.keys() == set(rule.budget.label_names) and rule.matches_labels(labels):  # list it even with no spend
            self._get_scope(rule, parent.get_total(tuple(labels[name] for name in rule.budget.label_names)), now)
        for total in parent.by_values.values():
            is_affected = total.state_count or total.spend.exceeds_threshold(rule.min_threshold)
            if is_affected and labels.items() <= total.labels.items():
                self._evaluate_total(total, now, now)

    def continue_scan(self, now: float) -> bool:
        """Add some stored spend to the budgets that a reload has added, and return whether more remains."""
        if self.totals.is_scanning and not self.totals.continue_scan(now):
            self.advance_time(now)
        return self.totals.is_scanning

    def advance_time(self, now: float) -> None:
        """End the periods that are over, and evaluate those that have begun."""
        for scope in [scope for scope in self._iterate_scopes() if scope.state.ends_at <= now]:
            self._enforcer.clear_state(scope.state, scope.state.ends_at, describe_period_end(scope))
            self._delete_scope(scope)
        for key in [key for key, state in self.states.rows.items() if state.ends_at <= now]:
            self.states.pop(key)
        self._enforcer.overrides.expire_overrides(now)
        self.totals.advance_time(now)
        self._next_ranking_at.clear()
        for total in self.totals.iterate_totals():
            if total.state_count or total.nano_usd > total.next_nano_usd or total.tokens > total.next_tokens:
                self._evaluate_total(total, now, now)

    def reconcile_commands(self, now: float, is_lagging: bool) -> None:
        """Apply resumes, rewrite lost commands, and resume those that no scope has. Call often: it limits its rate."""
        commands = self._enforcer.commands
        if is_lagging:
            self.totals.mark_unsettled(now)
        if not self.totals.table.rows or not commands.is_due(now):  # only one fleet partition receives spend
            return
        for scope in [scope for scope in self._iterate_scopes() if scope.state.command]:
            if (command := scope.state.command) and commands.find_resume(command.id):
                self._evaluate_total(scope.total, now, now)
            elif command:
                commands.rewrite_if_missing(command, now)
        commands.withdraw_orphans(self._list_orphans(now), now, is_lagging)

    def publish_status(self, now: float) -> None:
        """Emit a status record for each day and listed scope that has changed."""
        totals = self.totals
        for day in totals.expire_old_days():
            self._output.delete_status(DaySpend, day)
        previous, self._published_inexact_days = self._published_inexact_days, self._inexact_days.create_snapshot()
        changed_days = {day for day, _ in previous ^ self._published_inexact_days}
        for day in totals.changed_days | changed_days:
            is_estimated, is_lost = self._inexact_days.get_flags(day, day)
            if is_estimated or is_lost or day in totals.spend_by_day:
                spent_usd, is_incomplete = to_usd(totals.spend_by_day[day]), is_estimated or is_lost
                self._output.put_status(
                    DaySpend(day=day, spent_usd=spent_usd, incomplete=is_incomplete, input_lost=is_lost)
                )
            else:
                self._output.delete_status(DaySpend, day)
        totals.changed_days.clear()

        if totals.is_scanning:
            return
        for parent in totals.periods.values():
            if max(parent.period.start, self._next_ranking_at.get(parent, 0)) <= now:
                if (scope_count := len(parent.by_values)) > MAX_LISTED_SCOPES:
                    self._next_ranking_at[parent] = now + _MIN_RANKING_INTERVAL_S + scope_count / _RANKED_SCOPES_PER_S
                self._list_largest_scopes(parent, now)
        if now >= self._next_sample_at:
            cost_s = self._record_samples() / _SAMPLED_SCOPES_PER_S  # a token bucket
            next_sample_at = max(self._next_sample_at, now - _SAMPLE_BURST_S) + cost_s
            self._next_sample_at = min(next_sample_at, now + _MIN_RANKING_INTERVAL_S)
        if changed_days or now // 60 != self._published_minute:  # rates change as their window advances
            self._published_minute, min_time = now // 60, 0 if changed_days else now - RATE_WINDOW_S - 120
            scopes = (scope for scope in self._iterate_scopes() if scope.state.chart_samples[-1][0] > min_time)
            self._unpublished |= dict.fromkeys(scopes)
        for scope in list(islice(self._unpublished, _MAX_STATUSES_PER_CALL)):
            del self._unpublished[scope]
            if scope.state.starts_at > now:
                continue
            if scope.has_limits or any(scope.total.spend):
                self._output.put_status(self._alerts.build_status(scope, now))
            else:  # the spend has been labelled since
                self._output.delete_status(BudgetStatus, derive_id(scope.state.budget, scope.state.scope))

    def delete_stale_statuses(self, statuses: Mapping[str, BudgetStatus]) -> None:
        """Delete the records that an earlier owner published after its last checkpoint, and that no scope has now."""
        if self.totals.table.rows:
            scopes = {(scope.rule.name, *sorted(scope.state.scope.items())) for scope in self._iterate_scopes()}
            for key, status in statuses.items():
                if (status.budget, *sorted(status.scope.items())) not in scopes:
                    self._output.delete_status(BudgetStatus, key)

    def compute_headroom(self) -> float:
        """Return a lower bound on the nano-dollars that can be spent before any threshold is crossed.

        It is negative if a threshold can be crossed at no cost.
        """
        if self._min_threshold.tokens < math.inf:
            return -1
        if sum(len(parent.by_values) for parent in self.totals.periods.values()) > _MAX_HEADROOM_SCOPES:
            return 0
        margins = (total.next_nano_usd - total.nano_usd for total in self.totals.iterate_totals())
        return min([self._min_threshold.nano_usd, *margins])

    def get_firing_alerts(self) -> Iterator[Alert | None]:
        return (alert for state in self.states.rows.values() for alert in (state.warning_alert, state.exceeded_alert))

    def _iterate_scopes(self) -> Iterator[BudgetScope]:
        return (scope for scopes in self._scopes.values() for scope in scopes.values())

    def _restore_scope(self, key: str, state: BudgetState, now: float) -> None:
        rule = self._rules.get(state.budget)
        if (
            rule
            and _get_grouping(rule) == (tuple(sorted(state.scope)), state.per)
            and rule.may_match_labels(state.scope)
        ):
            period = find_period(min(max(now, state.starts_at), state.ends_at - 1), state.per, self._zone)
            if period.name == state.period and (period.end > now or state.ends_at <= now):
                values = tuple(state.scope[name] for name in rule.budget.label_names)
                is_open = period.end > now
                total = self.totals.get_period_totals(_get_grouping(rule), period).get_total(values)
                if not is_open:  # it ended while no worker ran, so its total was not rebuilt
                    total.nano_usd = state.spend_nano_usd
                state.starts_at, state.ends_at = period.start, period.end  # they move if the time zone changes
                self._get_scope(rule, total, now)
                return
        # The row stays until its period ends: if the budget is put back, its `revision` gives it new ids.
        self._enforcer.clear_state(state, now, f"The budget {state.budget} has changed or is gone")
        self._output.delete_status(BudgetStatus, derive_id(state.budget, state.scope))
        self.states.touch(key)
        if not state.revision:
            self.states.pop(key)

    def _get_scope(self, rule: BudgetRule, total: ScopeTotal, time: float) -> BudgetScope:
        if scope := self._scopes[rule.name].get(total):
            return scope
        budget, period, labels = rule.budget, total.period, total.labels
        labels = {name: labels[name] for name in (*budget.match, *budget.by)}
        key = "\n".join((budget.name, period.name, *total.values))
        state = self.states.rows.get(key)
        if state is None or state.scope != labels:  # the key omits the names, which a reload may have changed
            state = BudgetState(budget.name, budget.per, labels, *period, revision=state.revision if state else 0)
        if not state.chart_samples:
            state.record_sample(time, total.nano_usd)
        self.states.put(key, state)
        limits, override = self._enforcer.get_limits(rule, labels, period.end)
        scope = self._scopes[rule.name][total] = BudgetScope(key, rule, total, state, limits, override)
        total.state_count += 1
        self._unpublished[scope] = None
        return scope

    def _delete_scope(self, scope: BudgetScope) -> None:
        del self._scopes[scope.rule.name][scope.total]
        scope.total.state_count -= 1
        self.states.pop(scope.key)
        self._unpublished.pop(scope, None)
        self._output.delete_status(BudgetStatus, derive_id(scope.state.budget, scope.state.scope))

    def _evaluate_total(self, total: ScopeTotal, time: float, now: float) -> None:
        """Reconcile each budget that counts `total`, and set the spend at which that must next be done."""
        period, labels, spend = total.period, total.labels, total.spend
        if not period.start <= now < period.end:  # an agent whose clock is ahead reports spend in a future period
            return
        if total.grouping in self.totals.scanned_groupings:  # an alert would quote a partial total
            return
        rules, is_settled = self._rules_by_grouping[total.grouping], now >= self.totals.settled_at
        if not is_scope(total.values):
            for rule in rules:
                if rule.may_match_labels(labels) and (any(spend) or total in self._scopes[rule.name]):
                    self._report_unscoped_spend(self._get_scope(rule, total, time), time, is_settled)
            total.next_nano_usd = total.next_tokens = math.inf if any(spend) else 0
            return
        thresholds: list[Amount] = []
        for rule in (rule for rule in rules if rule.matches_labels(labels)):
            limits, _ = self._enforcer.get_limits(rule, labels, period.end)
            if total in self._scopes[rule.name] or any(map(spend.exceeds_threshold, limits[:2])):
                scope = self._get_scope(rule, total, time)
                self._enforcer.reconcile_scope(scope, time, now, is_settled)
                self.states.touch(scope.key)
                self._unpublished[scope] = None
                limits = scope.limits
            thresholds += limits[:2]
        total.next_nano_usd, total.next_tokens = find_next_threshold(spend, *thresholds)

    def _report_unscoped_spend(self, scope: BudgetScope, time: float, is_settled: bool) -> None:
        """Unlabelled spend is reported by `LabelGaps`, which knows whether its tasks may still give the label."""
        state = scope.state
        self.states.touch(scope.key)
        if scope.is_overflow:
            state.warning_alert = state.warning_alert or self._alerts.fire_scope_limit(scope, time)
        elif state.is_warned or state.is_exceeded:  # format 1 limited unlabelled spend as a scope
            self._enforcer.clear_state(state, time, f"Budget {state.budget} does not limit unlabelled spend")
        elif scope.is_unstored and is_settled and any(scope.total.spend):
            self._on_gap(build_unstored_gap(scope))

    def _list_orphans(self, now: float) -> list[Command]:
        """Also return the halts that have outlived their parent command, since their tasks may have been evicted."""
        commands = self._commands
        owned_ids = {state.command.id for state in self.states.rows.values() if state.command}

        def is_orphan(command: Command) -> bool:
            if command.parent:
                return not ((parent := commands.by_id.get(command.parent)) and commands.is_active(parent, now))
            return command.id.rstrip(REISSUE_SUFFIX) not in owned_ids and command.scope_type != "task"

        candidates = (command for command in commands.by_id.values() if command.budget or command.parent)
        return [command for command in candidates if commands.is_active(command, now) and is_orphan(command)]

    def _list_largest_scopes(self, parent: PeriodTotals, now: float) -> None:
        """Give a state to each budget's largest scopes, and delete the states that are no longer needed."""
        rankings: dict[object, tuple[list[ScopeTotal], int]] = {}
        for rule in self._rules_by_grouping[parent.grouping]:
            unit = "nano_usd" if rule.min_threshold.nano_usd < math.inf else "tokens"
            ranking_key = (unit, *rule.budget.match.items())
            if ranking_key not in rankings:
                candidates = list(parent.by_values.values())
                for name, value in rule.budget.match.items():
                    index = parent.grouping[0].index(name)
                    candidates = [total for total in candidates if total.values[index] == value]
                rankings[ranking_key] = nlargest(MAX_LISTED_SCOPES, candidates, key=attrgetter(unit)), len(candidates)
            largest, scope_count = rankings[ranking_key]
            scopes = self._scopes[rule.name]
            for total in largest:
                if total not in scopes and any(total.spend):
                    self._get_scope(rule, total, now)
            if len(scopes) > MAX_LISTED_SCOPES:
                for scope in [scopes[total] for total in scopes.keys() - largest if _is_disposable(scopes[total])]:
                    self._delete_scope(scope)
            if scope_count > MAX_LISTED_SCOPES and self._scope_counts.get(rule.name) != scope_count:
                self._scope_counts[rule.name] = scope_count
                self._output.put_status(
                    BudgetScopeCount(budget=rule.name, period=parent.period.name, count=scope_count)
                )

    def _record_samples(self) -> int:
        """Add a chart sample to each scope whose spend has changed, and return their number."""
        sample_count = 0
        for total, time in self.totals.changed_totals.items():
            for rule in self._rules_by_grouping[total.grouping]:
                if scope := self._scopes[rule.name].get(total):
                    scope.state.record_sample(time, total.nano_usd)
                    self.states.touch(scope.key)
                    self._unpublished[scope] = None
                    sample_count += 1
        self.totals.changed_totals.clear()
        return sample_count


def _get_grouping(rule: BudgetRule) -> Grouping:
    return rule.budget.label_names, rule.budget.per


def _is_disposable(scope: BudgetScope) -> bool:
    state = scope.state
    return scope.has_limits and not (state.is_warned or state.is_exceeded or state.revision or scope.override)
