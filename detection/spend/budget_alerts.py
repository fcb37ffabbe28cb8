"""The text and evidence of a period budget's alerts, and its status records."""

import math
from heapq import nlargest
from typing import Any

from haltwire.common.formatting import format_duration, format_scope, truncate_text
from haltwire.common.money import NANO_PER_USD, format_amount, format_usd, to_usd
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY, TelemetryGapFound
from haltwire.detection.spend.budget_state import BudgetScope
from haltwire.detection.spend.inexact_days import InexactDays
from haltwire.detection.spend.ledger import NOT_STORED
from haltwire.detection.spend.limits import UNLIMITED, Amount, format_comparison
from haltwire.detection.spend.scope_totals import ScopeTotals
from haltwire.schemas.records import Alert, to_datetime
from haltwire.schemas.status_records import BudgetStatus, Spender
from haltwire.state.calendar import get_local_day

_EVIDENCE_FIELDS = {
    "period",
    "spent_usd",
    "limit_usd",
    "overshoot_usd",
    "rate_usd_per_hour",
    "incomplete",
    "top_spenders",
}
_ESTIMATE_TEXT = "; the total may include estimates at fallback_price, for models with no price"
_TOKEN_EVIDENCE_FIELDS = {"spent_tokens", "limit_tokens"}


class BudgetAlerts:
    def __init__(self, context: DetectionContext, totals: ScopeTotals, inexact_days: InexactDays) -> None:
        self._output, self._settings, self._zone = context.output, context.config.detectors, context.config.zone
        self._totals = totals
        self._inexact_days = inexact_days

    def fire_warning(self, scope: BudgetScope, time: float, now: float) -> Alert | None:
        state, limits = scope.state, scope.limits
        spend_text, threshold_text = self._format_spend(scope, limits.warning)
        summary, evidence = f"{spend_text}, past the warning at {threshold_text}", self._build_evidence(scope, now)
        rate, limit = self._totals.compute_rate(scope.total, now), limits.limit.nano_usd
        state.has_projection = not state.is_exceeded and limit < math.inf and rate > 0
        if state.has_projection:
            time_to_limit_s = (limit - scope.total.nano_usd) / rate
            summary += f"; at {format_usd(rate * 3600)} an hour the {format_usd(limit)} "
            if now + time_to_limit_s < state.ends_at:
                reached_at = to_datetime(now + time_to_limit_s).astimezone(self._zone)
                evidence["limit_reached_at"] = reached_at.isoformat(timespec="seconds")
                summary += f"limit is reached in {format_duration(time_to_limit_s)}, at {reached_at:%H:%M %Z}"
            else:
                summary += f"limit lasts the {state.per}"
        threshold = limits.warning.nano_usd if state.passed_warn_threshold is not None else limits.warning.tokens
        return self._fire_alert("budget_warning", scope, time, summary, evidence, threshold)

    def fire_breach(self, scope: BudgetScope, time: float, now: float) -> Alert | None:
        command, top_spenders = scope.state.command, _list_top_spenders(scope)[:3]
        summary = self.describe_breach(
            scope, f"; {command.command}ing {format_scope(command.scope)}" if command else ""
        )
        if any(spender.task_type or spender.agent for spender in top_spenders):
            summary += ". Top spenders: " + ", ".join(
                f"{truncate_text(spender.name, 50)} {format_amount(spender.spent_usd)}" for spender in top_spenders
            )
        evidence = self._build_evidence(scope, now)
        return self._fire_alert("budget_exceeded", scope, time, summary, evidence, get_exceeded_limit(scope))

    def fire_scope_limit(self, scope: BudgetScope, time: float) -> Alert | None:
        budget = scope.rule.budget
        summary = (
            f"Budget {budget.name} has more values of {' and '.join(budget.by)} in a day than can be tracked, so "
            f"further ones have no limit; split it by a label with fewer values, or add partitions"
        )
        return self._fire_alert("budget_scope_limit", scope, time, summary, {"period": scope.state.period}, 0)

    def describe_breach(self, scope: BudgetScope, action_text: str = "") -> str:
        spend_text, limit_text = self._format_spend(scope, scope.limits.limit)
        author_text = f" (raised by {scope.override.author})" if scope.override else ""
        estimate_text = _ESTIMATE_TEXT if self._get_inexact_flags(scope)[0] else ""
        return f"{spend_text}, over its limit of {limit_text}{author_text}{action_text}{estimate_text}"

    def describe_correction(self, scope: BudgetScope, threshold: Amount) -> str:
        spend_text, threshold_text = self._format_spend(scope, threshold)
        return f"{spend_text} after a correction, which is within {threshold_text}"

    def is_input_lost(self, scope: BudgetScope) -> bool:
        return self._get_inexact_flags(scope)[1]

    def build_status(self, scope: BudgetScope, now: float) -> BudgetStatus:
        state, total = scope.state, scope.total
        warning, limit = scope.limits[:2] if scope.has_limits else (UNLIMITED, UNLIMITED)
        configured_limit = scope.rule.get_limits(state.scope).limit if scope.has_limits else UNLIMITED
        is_estimated, is_input_lost = self._get_inexact_flags(scope)
        return BudgetStatus(
            budget=state.budget,
            per=state.per,
            scope=state.scope,
            period=state.period,
            starts_at=to_datetime(state.starts_at),
            ends_at=to_datetime(state.ends_at),
            spent_usd=to_usd(total.nano_usd),
            warn_usd=_get_usd(warning),
            limit_usd=_get_usd(limit),
            raised_by=scope.override.author if scope.override else None,
            raised_scope=scope.override.scope if scope.override else {},
            overshoot_usd=max(0, total.nano_usd - limit.nano_usd) / NANO_PER_USD,
            rate_usd_per_hour=round(self._totals.compute_rate(total, now) * 3600 / NANO_PER_USD, 6),
            incomplete=is_estimated or is_input_lost,
            input_lost=is_input_lost,
            top_spenders=_list_top_spenders(scope),
            history=[(time, to_usd(amount)) for time, amount in state.chart_samples],
            spent_tokens=total.tokens,
            warn_tokens=_get_tokens(warning),
            limit_tokens=_get_tokens(limit),
            configured_limit_usd=_get_usd(configured_limit),
            configured_limit_tokens=_get_tokens(configured_limit),
            no_limit=bool(scope.override and scope.override.no_limit),
            unlabelled=scope.is_unlabelled,
        )

    def _fire_alert(
        self, name: str, scope: BudgetScope, time: float, summary: str, evidence: dict[str, Any], threshold: float
    ) -> Alert | None:
        state = scope.state
        labels, occurrence_key = {**state.scope, "budget": state.budget}, (state.period, threshold, state.revision)
        settings = getattr(self._settings, name)
        return self._output.fire_alert(name, settings, time, labels, summary, evidence, occurrence_key=occurrence_key)

    def _build_evidence(self, scope: BudgetScope, now: float) -> dict[str, Any]:
        has_token_threshold = min(scope.limits.warning.tokens, scope.limits.limit.tokens) < math.inf
        fields = _EVIDENCE_FIELDS | _TOKEN_EVIDENCE_FIELDS if has_token_threshold else _EVIDENCE_FIELDS
        return self.build_status(scope, now).model_dump(include=fields)

    def _get_inexact_flags(self, scope: BudgetScope) -> tuple[bool, bool]:
        if not any(self._inexact_days):
            return False, False
        times = (scope.state.starts_at, scope.state.ends_at - 1)
        return self._inexact_days.get_flags(*(get_local_day(time, self._zone) for time in times))

    def _format_spend(self, scope: BudgetScope, threshold: Amount) -> tuple[str, str]:
        """Return a sentence that states the spend, and `threshold` in the same unit."""
        state = scope.state
        spend_text, threshold_text = format_comparison(scope.total.spend, threshold)
        scope_text = f" for {format_scope(state.scope)}" if state.scope else ""
        approximation_text = "about " if any(self._get_inexact_flags(scope)) else ""
        period_text = "today" if state.per == "day" else f"this {state.per}"
        return (
            f"Budget {state.budget}{scope_text} has spent {approximation_text}{spend_text} {period_text}",
            threshold_text,
        )


def get_exceeded_limit(scope: BudgetScope) -> float:
    """Return the limit that identifies a breach: the one in nano-dollars if it is exceeded, or else in tokens."""
    return scope.limits.limit.nano_usd if scope.state.exceeded_limit is not None else scope.limits.limit.tokens


def build_unstored_gap(scope: BudgetScope) -> TelemetryGapFound:
    """Its time is that at which the scope was found, so that it is reported once in the period."""
    state = scope.state
    names = [name for name, value in state.scope.items() if value == NOT_STORED]
    amount_text = format_comparison(scope.total.spend, scope.rule.min_threshold)[0]
    summary = (
        f"Budget {state.budget} does not count {amount_text} of this {state.per}'s spend, from before "
        f"{' and '.join(names)} was stored; list a label under spend.labels before a budget needs it"
    )
    gap, time = f"stored:{','.join(names)}", state.chart_samples[0][0]
    return TelemetryGapFound(SPEND_PARTITION_KEY, time, gap, {"budget": state.budget}, summary, True)


def _list_top_spenders(scope: BudgetScope) -> list[Spender]:
    largest = nlargest(5, scope.total.spenders.items(), key=lambda item: (item[1], item[0]))
    return [
        Spender(task_type=name.partition("\n")[0], agent=name.partition("\n")[2], spent_usd=to_usd(nano_usd))
        for name, nano_usd in largest
        if nano_usd
    ]


def _get_usd(threshold: Amount) -> float | None:
    return threshold.nano_usd / NANO_PER_USD if threshold.nano_usd < math.inf else None


def _get_tokens(threshold: Amount) -> int | None:
    return int(threshold.tokens) if threshold.tokens < math.inf else None
