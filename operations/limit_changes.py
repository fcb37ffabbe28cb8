"""Validates and describes an operator's change to a budget's limit: `raise-limit`, or a resume of its command."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse

from haltwire.common.formatting import format_count, format_scope
from haltwire.common.money import NANO_PER_USD, format_usd, to_nano
from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY, LimitOverrideRequested
from haltwire.detection.spend.limits import BudgetRule
from haltwire.operations.formatting import format_allowance
from haltwire.schemas.api.requests import NotFoundError, RaiseLimitRequest, ResumeRequest
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Command
from haltwire.schemas.settings.budgets import Budget
from haltwire.schemas.status_records import BudgetStatus
from haltwire.status.store import StatusStore


@dataclass
class _ScopeLimit:
    """Amounts in the request's unit: nano-dollars or tokens. A limit that is not set is infinite."""

    per: str
    configured: float
    current: float
    spend: float = 0


class LimitChange:
    """Raises `HaltwireError` if `request` is invalid. Status records take precedence over `config`, which may differ
    from the workers'."""

    def __init__(self, request: RaiseLimitRequest, store: StatusStore, config: Config) -> None:
        self._request, self._store = request, store
        self._is_in_tokens = request.limit_usd is None
        self._new_limit = request.limit_tokens or 0 if request.limit_usd is None else to_nano(request.limit_usd)
        budget = next((budget for budget in config.budgets if budget.name == request.budget), None)
        self._scope = (budget.match if budget else {}) | request.scope
        self.is_fleet_wide = not request.scope and not (budget and budget.match and not budget.by)
        self._limits = self._read_limits() or [self._find_configured_limit(budget, config)]
        self._current_limit = min(limit.current for limit in self._limits)
        self.is_lowering = self._new_limit < self._current_limit
        self._validate_limit()

    def build_message(self, now: float) -> LimitOverrideRequested:
        request = self._request
        nano_usd, tokens = (None, self._new_limit) if self._is_in_tokens else (self._new_limit, None)
        return LimitOverrideRequested(
            SPEND_PARTITION_KEY, now, request.budget, request.scope, nano_usd, request.author, request.reason, tokens
        )

    def describe_change(self) -> str:
        request, format_amount = self._request, self._format_amount
        subject = f"budget {request.budget}" + (f" for {format_scope(request.scope)}" if request.scope else "")
        amounts = f"from {format_amount(self._current_limit)} to {format_amount(self._new_limit)}"
        return f"the limit of {subject} {amounts} until the {self._limits[0].per} ends"

    def describe_effect(self) -> str:
        """Return sentences, each after a space, on what the operator may not expect."""
        spends = (limit.spend for limit in self._limits if limit.spend > max(self._new_limit, limit.configured))
        max_spend, statuses = max(spends, default=0), self._list_matching_statuses()
        text = f" {self._format_amount(max_spend)} is spent already, so it is exceeded." if max_spend else ""
        if count := sum(map(self._has_higher_own_limit, statuses)):
            text += f" This does not lower {format_count(count, 'scope')} that had been given a higher limit."
        if self._request.scope and not statuses:
            text += " No spend is listed for that scope: if you expected some, check its spelling."
        return text

    def is_applied(self) -> bool:
        limits = [limit.current for limit in self._read_limits()]
        return not limits or (self._new_limit in limits if self.is_lowering else min(limits) >= self._new_limit)

    def _validate_limit(self) -> None:
        name, configured = self._request.budget, min(limit.configured for limit in self._limits)
        if self._limits[0].per == "task":
            raise HaltwireError(f"budget {name} has `per: task`; to allow one task more, resume its halt")
        if configured == math.inf:
            key = "limit_tokens" if self._is_in_tokens else "limit_usd"
            raise HaltwireError(f"budget {name} has no `{key}`, so there is no limit to raise")
        if self._current_limit == configured >= self._new_limit:
            raise HaltwireError(
                f"the limit of budget {name} is {self._format_amount(configured)}; the new limit must be higher"
            )
        if self._new_limit < configured:
            raise HaltwireError(
                f"a raised limit can be lowered only to the configured {self._format_amount(configured)}; "
                "for a lower one, edit the configuration"
            )

    def _list_statuses(self) -> list[BudgetStatus]:
        statuses = self._store.get_all(BudgetStatus).values()
        return [status for status in statuses if status.budget == self._request.budget and not status.unlabelled]

    def _list_matching_statuses(self) -> list[BudgetStatus]:
        return [status for status in self._list_statuses() if self._request.scope.items() <= status.scope.items()]

    def _read_limits(self) -> list[_ScopeLimit]:
        return list(map(self._convert_status, filterfalse(self._has_higher_own_limit, self._list_matching_statuses())))

    def _has_higher_own_limit(self, status: BudgetStatus) -> bool:
        is_narrower = status.raised_scope.keys() > self._scope.keys()
        return is_narrower and self._convert_status(status).current > self._new_limit

    def _convert_status(self, status: BudgetStatus) -> _ScopeLimit:
        amounts, factor = (status.configured_limit_usd, status.limit_usd, status.spent_usd), NANO_PER_USD
        if self._is_in_tokens:
            amounts, factor = (status.configured_limit_tokens, status.limit_tokens, status.spent_tokens), 1
        configured, current, spend = (math.inf if amount is None else round(amount * factor) for amount in amounts)
        return _ScopeLimit(status.per, min(configured, current), current, spend)

    def _find_configured_limit(self, budget: Budget | None, config: Config) -> _ScopeLimit:
        """For a scope with no status record: it has no spend, or is not among the budget's largest."""
        name, scope, statuses = self._request.budget, self._request.scope, self._list_statuses()
        if not (budget or statuses):
            names = {status.budget for status in self._store.get_all(BudgetStatus).values()}
            names_text = ", ".join(sorted(names | {budget.name for budget in config.budgets}))
            raise NotFoundError(f"no budget is named {name}" + (f"; there are: {names_text}" if names_text else ""))
        label_names = statuses[0].scope.keys() if statuses or not budget else set(budget.label_names)
        match = budget.match if budget else {}
        if not all(key in label_names and value and match.get(key, value) == value for key, value in scope.items()):
            raise NotFoundError(
                f"budget {name} has no spend for {format_scope(scope)}; `haltwire status` shows its scopes"
            )
        if not budget:
            lowest = min(map(self._convert_status, statuses), key=lambda limit: limit.configured)
            return _ScopeLimit(lowest.per, lowest.configured, lowest.configured)
        limit = BudgetRule(budget).get_limits(match | scope).limit
        configured = limit.tokens if self._is_in_tokens else limit.nano_usd
        return _ScopeLimit(budget.per, configured, configured)

    def _format_amount(self, amount: float) -> str:
        if amount == math.inf:
            return "none"
        return format_count(int(amount), "token") if self._is_in_tokens else format_usd(amount)


def build_resume(command: Command, request: ResumeRequest, now: float) -> Command:
    """The resume of a budget's command states how much it allows. The budget reads it from the control topic."""
    resume = command.build_resume(now, request.reason, request.author)
    if not command.is_from_budget or request.duration:
        return resume
    if request.no_limit:
        return resume.model_copy(update={"no_limit": True})
    allow_usd = command.allow_usd if request.allow_usd is None else float(request.allow_usd)
    return resume.model_copy(
        update={"allow_usd": allow_usd, "allow_tokens": request.allow_tokens or command.allow_tokens}
    )


def validate_allowance(request: ResumeRequest, commands: Sequence[Command]) -> None:
    budget_commands = [command for command in commands if command.is_from_budget]
    if request.has_allowance and not budget_commands:
        raise HaltwireError("an allowance, or no limit, applies only to a budget's command, and none was selected")
    for command in budget_commands:
        if request.allow_usd is not None and command.budget and command.allow_usd is None:
            raise HaltwireError(f"budget {command.budget} has no limit in dollars; give the allowance in tokens")
        if request.allow_tokens is not None and command.allow_tokens is None:
            raise HaltwireError(
                f"budget {command.budget or 'command'} has no limit in tokens; give the allowance in dollars"
            )


def describe_allowance(request: ResumeRequest, commands: Sequence[Command]) -> str:
    """Return a sentence, after a space, on what the budgets of `commands` allow once they are resumed."""
    if not (budget_commands := [command for command in commands if command.is_from_budget]):
        return ""
    command = budget_commands[0]
    subject = (
        "Each budget" if len(budget_commands) > 1 else f"Budget {command.budget}" if command.budget else "Its budget"
    )
    if request.duration:
        return f" {subject} sets no limit in that time."
    if request.no_limit:
        extent = "the task" if all(item.scope_type == "task" for item in budget_commands) else "the period"
        return f" {subject} then sets no limit on that scope for the rest of {extent}."
    amounts = {format_allowance(build_resume(command, request, 0)) for command in budget_commands}
    amount_text = amounts.pop() if len(amounts) == 1 else "its default allowance"
    return f" {subject} then allows {amount_text} more, and is enforced again."
