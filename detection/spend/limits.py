"""The thresholds that a budget sets for one scope or task tree. Pure functions of the configuration."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from haltwire.common.formatting import format_count
from haltwire.common.money import NANO_PER_USD, format_usd, to_nano
from haltwire.detection.spend.ledger import NOT_STORED
from haltwire.detection.task import StoredLimit
from haltwire.schemas.settings.budgets import Budget, BudgetLimits

_DEFAULT_WARN_RATIO = 0.8
_DEFAULT_ALLOWANCE_DIVISOR = 10


class Amount(NamedTuple):
    """A quantity in both units. In a threshold, a unit that is not limited is infinite."""

    nano_usd: float
    tokens: float

    def exceeds_threshold(self, threshold: Amount) -> bool:
        return self.nano_usd > threshold.nano_usd or self.tokens > threshold.tokens


UNLIMITED = Amount(math.inf, math.inf)


class Limits(NamedTuple):
    warning: Amount
    limit: Amount
    drain_allowance: Amount
    resume_allowance: Amount
    """The further spend that an operator's resume allows by default."""


class BudgetRule:
    """A budget's settings, converted to integers once."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.name = budget.name
        self.is_enforced = budget.is_enforced
        self._match = budget.match.items()
        self._default = _Thresholds(budget, budget)
        self._overrides = [(override.match.items(), _Thresholds(budget, override)) for override in budget.overrides]
        all_limits = [self._default.limits, *(thresholds.limits for _, thresholds in self._overrides)]
        self.min_threshold = compute_minimum(*(amount for limits in all_limits for amount in limits[:2]))
        """No scope that has spent at most this has passed a threshold."""
        self.max_limits = Limits(*(reduce(compute_maximum, amounts) for amounts in zip(*all_limits, strict=True)))

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        return self._match <= labels.items()

    def may_match_labels(self, labels: Mapping[str, str]) -> bool:
        """Like `matches_labels`, but a label that was not stored may have had any value."""
        return all(labels.get(name) in (value, NOT_STORED) for name, value in self._match)

    def get_limits(self, labels: Mapping[str, str], raised_limit: Amount | None = None) -> Limits:
        """`raised_limit` is an operator's. It applies only where it is higher than the configured limit."""
        thresholds, items = self._default, labels.items()
        for match, override in self._overrides:
            if match <= items:
                thresholds = override
                break
        return thresholds.limits if raised_limit is None else thresholds.compute_limits(raised_limit)


class _Thresholds:
    def __init__(self, budget: Budget, override: BudgetLimits) -> None:
        self._has_default_warning = budget.per != "task"
        usd, tokens = (_merge_amounts(budget, override, unit) for unit in ("usd", "tokens"))
        self._warning, self._limit, self._drain_allowance = map(Amount, usd, tokens, strict=True)
        self.limits = self.compute_limits(self._limit)

    def compute_limits(self, raised_limit: Amount) -> Limits:
        limit = compute_maximum(self._limit, raised_limit)
        default_warning = _scale_amount(limit, _DEFAULT_WARN_RATIO) if self._has_default_warning else UNLIMITED
        default_allowance = _scale_amount(self._limit, 1 / _DEFAULT_ALLOWANCE_DIVISOR)
        return Limits(
            _apply_default(self._warning, default_warning),
            limit,
            _apply_default(self._drain_allowance, default_allowance),
            default_allowance,
        )


def compute_minimum(*amounts: Amount) -> Amount:
    return Amount(*map(min, zip(UNLIMITED, *amounts, strict=True)))


def compute_maximum(first: Amount, second: Amount) -> Amount:
    return Amount(max(first.nano_usd, second.nano_usd), max(first.tokens, second.tokens))


def find_next_threshold(spend: Amount, *thresholds: Amount) -> Amount:
    """Return, in each unit, the lowest of `thresholds` that `spend` has not passed."""
    nano_usd = tokens = math.inf
    for threshold_nano_usd, threshold_tokens in thresholds:
        if spend.nano_usd <= threshold_nano_usd < nano_usd:
            nano_usd = threshold_nano_usd
        if spend.tokens <= threshold_tokens < tokens:
            tokens = threshold_tokens
    return Amount(nano_usd, tokens)


def format_comparison(spend: Amount, threshold: Amount) -> tuple[str, str]:
    """Format both in the unit in which `spend` passes `threshold`, dollars first, with enough digits to differ."""
    is_in_tokens = spend.tokens > threshold.tokens or threshold.nano_usd == math.inf
    if is_in_tokens and spend.nano_usd <= threshold.nano_usd:
        return format_count(int(spend.tokens), "token"), format_count(int(threshold.tokens), "token")
    spend_text, threshold_text = format_usd(spend.nano_usd), format_usd(threshold.nano_usd)
    decimal_count = 3
    while (
        spend_text.rstrip("0") == threshold_text.rstrip("0")
        and spend.nano_usd > threshold.nano_usd
        and decimal_count <= 9
    ):
        spend_text, decimal_count = f"${spend.nano_usd / NANO_PER_USD:,.{decimal_count}f}", decimal_count + 1
    return spend_text, threshold_text


def format_threshold(threshold: Amount) -> str:
    """Format the finite units, such as `$5.00 or 1,000 tokens`."""
    texts = [format_usd(threshold.nano_usd)] if threshold.nano_usd < math.inf else []
    texts += [format_count(int(threshold.tokens), "token")] if threshold.tokens < math.inf else []
    return " or ".join(texts) or "no limit"


def encode_limit(limit: Amount) -> StoredLimit:
    nano_usd, tokens = (None if amount == math.inf else int(amount) for amount in limit)
    return nano_usd, tokens


def decode_limit(limit: StoredLimit) -> Amount:
    return Amount(*(math.inf if amount is None else amount for amount in limit))


def _merge_amounts(budget: Budget, override: BudgetLimits, unit: str) -> tuple[float, float, float]:
    """Return the warning threshold, the limit and the drain allowance in `unit`. An unset one is infinite."""

    def read_amounts(limits: BudgetLimits) -> list[float]:
        values = (getattr(limits, f"{name}_{unit}") for name in ("warn", "limit", "drain_allowance"))
        return [math.inf if value is None else to_nano(value) if unit == "usd" else value for value in values]

    defaults, overridden = read_amounts(budget), read_amounts(override)
    if max(defaults[0], defaults[1], overridden[1]) < math.inf and defaults[1]:
        defaults[0] = defaults[0] * overridden[1] // defaults[1]
    warning, limit, allowance = map(_select_finite, overridden, defaults, strict=True)
    return warning, limit, allowance


def _select_finite(value: float, default: float) -> float:
    return value if value < math.inf else default


def _apply_default(amount: Amount, default: Amount) -> Amount:
    return Amount(*map(_select_finite, amount, default, strict=True))


def _scale_amount(amount: Amount, factor: float) -> Amount:
    return Amount(*(round(value * factor) if value < math.inf else value for value in amount))
