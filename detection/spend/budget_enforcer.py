"""Reconciles one scope of a period budget: computes its desired alerts and command, and emits the differences."""

from operator import eq

from haltwire.common.money import format_usd
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY, LimitOverrideRequested
from haltwire.detection.spend.budget_alerts import BudgetAlerts, get_exceeded_limit
from haltwire.detection.spend.budget_state import BudgetScope, BudgetState
from haltwire.detection.spend.command_reconciler import (
    CommandReconciler,
    build_allowance_fields,
    compute_resumed_limit,
)
from haltwire.detection.spend.limit_overrides import LimitOverrides
from haltwire.detection.spend.limits import (
    UNLIMITED,
    Amount,
    BudgetRule,
    Limits,
    compute_maximum,
    encode_limit,
    format_threshold,
)
from haltwire.schemas.records import Command, derive_id, to_datetime

type _Passed = tuple[float | None, float | None]
"""In nano-dollars and in tokens, the threshold that a scope has passed, or None."""


class BudgetEnforcer:
    def __init__(self, context: DetectionContext, alerts: BudgetAlerts) -> None:
        self.overrides = LimitOverrides()
        self.commands = CommandReconciler(context)
        self._output, self._settings = context.output, context.config.detectors
        self._alerts = alerts

    def get_limits(
        self, rule: BudgetRule, labels: dict[str, str], period_end: float
    ) -> tuple[Limits, LimitOverrideRequested | None]:
        """Return the limits that now hold, and the operator's request if it has raised them."""
        configured = rule.get_limits(labels)
        if raised := self.overrides.find_limit(rule.name, labels, period_end):
            limits = rule.get_limits(labels, raised.limit)
            if limits.limit != configured.limit:
                return limits, raised.request
        return configured, None

    def reconcile_scope(self, scope: BudgetScope, time: float, now: float, is_settled: bool) -> None:
        """Idempotent. `time` is the event time of the spend that caused the call, or else `now`.

        Unless `is_settled`, the total may be too low, so it ends no breach or warning.
        """
        state = scope.state
        scope.limits, scope.override = self.get_limits(scope.rule, state.scope, state.ends_at)
        is_withdrawn = self._apply_resume(scope, now)
        warning, limit = scope.limits[:2]
        is_exact = is_settled and not self._alerts.is_input_lost(scope)

        previous_limits, was_exceeded = (state.exceeded_limit, state.exceeded_tokens), state.is_exceeded
        exceeded_limits = _find_passed_thresholds(previous_limits, limit, scope.total.spend, is_exact)
        state.exceeded_limit, state.exceeded_tokens = exceeded_limits
        if was_exceeded and not state.is_exceeded:
            self._end_breach(state, time, *self._explain_resolution(scope, previous_limits, limit))

        previous_warning, was_warned = (state.passed_warn_threshold, state.passed_warn_tokens), state.is_warned
        passed_warning = _find_passed_thresholds(previous_warning, warning, scope.total.spend, is_exact)
        state.passed_warn_threshold, state.passed_warn_tokens = passed_warning
        if was_warned and state.warning_terms is None and previous_warning == passed_warning:
            state.warning_terms = _describe_terms(scope)  # format 1 did not store them
        if state.is_warned:
            self._reconcile_warning(scope, was_warned, time, now)
        elif was_warned:
            reason, _ = self._explain_resolution(scope, previous_warning, warning)
            self._output.resolve_alert(state.warning_alert, time, reason)
            state.warning_alert = state.warning_terms = None
            state.revision += 1

        if state.is_exceeded:
            self._reconcile_breach(scope, is_withdrawn or previous_limits != exceeded_limits, time, now)

    def clear_state(self, state: BudgetState, time: float, reason: str) -> None:
        """Resolve the scope's alerts and resume its command."""
        if state.is_warned or state.is_exceeded:
            state.revision += 1
        self._output.resolve_alert(state.warning_alert, time, reason)
        self._end_breach(state, time, reason)
        state.warning_alert = state.passed_warn_threshold = state.passed_warn_tokens = state.warning_terms = None

    def _apply_resume(self, scope: BudgetScope, now: float) -> bool:
        """Raise the limit if an operator has resumed the command. Returns whether the command has been resumed."""
        state = scope.state
        if not (state.command and (resume := self.commands.find_resume(state.command.id))):
            return False
        state.command = None
        if resume.budget is None:
            # A total that is being rebuilt can be below the limit that it has exceeded.
            spend = compute_maximum(scope.total.spend, Amount(state.exceeded_limit or 0, state.exceeded_tokens or 0))
            limit = compute_resumed_limit(resume, spend, scope.limits)
            nano_usd, tokens = encode_limit(limit)
            request = LimitOverrideRequested(
                SPEND_PARTITION_KEY,
                now,
                state.budget,
                state.scope,
                nano_usd or None,
                resume.author,
                resume.reason,
                limit_tokens=tokens or None,
                no_limit=limit == UNLIMITED,
            )
            self.overrides.put_request(request, state.ends_at)
            scope.limits, scope.override = self.get_limits(scope.rule, state.scope, state.ends_at)
        return True

    def _reconcile_warning(self, scope: BudgetScope, was_warned: bool, time: float, now: float) -> None:
        state, terms = scope.state, _describe_terms(scope)
        if not was_warned or (terms != state.warning_terms and (state.warning_alert or not state.is_exceeded)):
            state.revision += was_warned
            state.warning_alert, state.warning_terms = self._alerts.fire_warning(scope, time, now), terms
        elif state.is_exceeded and not state.exceeded_alert and state.warning_alert and state.has_projection:
            # It would promise a limit that has been passed.
            self._output.resolve_alert(state.warning_alert, time, self._alerts.describe_breach(scope))
            state.warning_alert = None

    def _reconcile_breach(self, scope: BudgetScope, has_changed: bool, time: float, now: float) -> None:
        state, previous = scope.state, scope.state.command
        expected = (scope.rule.budget.action, to_datetime(state.ends_at)) if scope.rule.is_enforced else None
        if has_changed or expected != (previous and (previous.command, previous.expires_at)):
            state.revision += 1
            # The new command is written first, so that the scope is never without one.
            state.command = self._issue_command(scope, time, now) if expected else None
            if previous:
                reason = "has changed" if expected else "is no longer enforced"
                self.commands.withdraw_command(previous, state.budget, now, f"Budget {state.budget} {reason}")
            state.exceeded_alert = self._alerts.fire_breach(scope, time, now)
            return
        if previous:
            self.commands.rewrite_if_missing(previous, now)
        if not state.exceeded_alert and self._settings.budget_exceeded.enabled:
            state.exceeded_alert = self._alerts.fire_breach(scope, time, now)

    def _issue_command(self, scope: BudgetScope, time: float, now: float) -> Command:
        state = scope.state
        while True:
            command = Command(
                command=scope.rule.budget.action,
                id=derive_id(state.budget, state.scope, (state.period, get_exceeded_limit(scope), state.revision)),
                scope=state.scope,
                time=to_datetime(max(time, now)),
                reason=self._alerts.describe_breach(scope),
                expires_at=to_datetime(state.ends_at),
                budget=state.budget,
                **build_allowance_fields(scope.limits),
            )
            if self.commands.is_id_available(command):
                return self.commands.issue_command(command, now)
            state.revision += 1

    def _explain_resolution(self, scope: BudgetScope, passed: _Passed, threshold: Amount) -> tuple[str, str]:
        """Return why the scope is within `threshold` after it had passed `passed`, and the operator who caused that."""
        if any(map(eq, passed, threshold, strict=True)):
            return self._alerts.describe_correction(scope, threshold), ""
        return _describe_new_limit(scope), scope.override.author if scope.override else ""

    def _end_breach(self, state: BudgetState, time: float, reason: str, author: str = "") -> None:
        self._output.resolve_alert(state.exceeded_alert, time, reason)
        if state.command:
            self.commands.withdraw_command(state.command, state.budget, time, reason, author)
        state.exceeded_alert = state.command = state.exceeded_limit = state.exceeded_tokens = None


def describe_period_end(scope: BudgetScope) -> str:
    state, spend = scope.state, scope.total.nano_usd
    overshoot = spend - scope.limits.limit.nano_usd
    overshoot_text = f", {format_usd(overshoot)} over the limit" if overshoot > 0 else ""
    return f"The {state.per} is over for budget {state.budget}: {format_usd(spend)} was spent{overshoot_text}"


def _find_passed_thresholds(previous: _Passed, threshold: Amount, spend: Amount, is_exact: bool) -> _Passed:
    """Unless `spend` is exact, only a higher threshold ends a `previous` result."""
    nano_usd, tokens = (
        amount if spent > amount or (not is_exact and passed is not None and amount <= passed) else None
        for passed, amount, spent in zip(previous, threshold, spend, strict=True)
    )
    return nano_usd, tokens


def _describe_terms(scope: BudgetScope) -> str:
    return f"{format_threshold(scope.limits.warning)}, {format_threshold(scope.limits.limit)}"


def _describe_new_limit(scope: BudgetScope) -> str:
    limit, name = scope.limits.limit, scope.rule.name
    text = (
        f"Budget {name} has no limit now"
        if limit == UNLIMITED
        else f"The limit of budget {name} was raised to {format_threshold(limit)}"
    )
    return f"{text} by {scope.override.author}: {scope.override.reason}" if scope.override else text
