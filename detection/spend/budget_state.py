"""The stored state of one scope of a period budget, and the scope as it is evaluated."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from haltwire.detection.fleet_messages import LimitOverrideRequested
from haltwire.detection.spend.ledger import NOT_STORED, OTHER, is_scope
from haltwire.detection.spend.limits import BudgetRule, Limits
from haltwire.detection.spend.scope_routes import ScopeTotal
from haltwire.schemas.records import Alert, Command

_CHART_POINTS = 96


class BudgetState(Struct, array_like=True):
    """A scope has a state only once it has passed a threshold, or while it is among its budget's largest."""

    budget: str
    per: str
    scope: dict[str, str]
    period: str
    starts_at: float
    ends_at: float
    spend_nano_usd: int = 0
    """As of the last chart sample."""
    format_1_spenders: Any = None
    format_1_rate_samples: Any = None
    chart_samples: list[tuple[float, int]] = []
    """Times, and the nano-dollars spent by then."""

    passed_warn_threshold: float | None = None
    """The warning threshold in nano-dollars that was passed. Reset when it is raised above the spend."""
    warning_alert: Alert | None = None
    exceeded_limit: float | None = None
    exceeded_alert: Alert | None = None
    command: Command | None = None
    revision: int = 0
    """Part of the ids of alerts and commands. Incremented so that none reuses the id of one that has ended."""
    passed_warn_tokens: float | None = None
    exceeded_tokens: float | None = None
    warning_terms: str | None = None
    """The warning threshold and the limit when `warning_alert` was fired."""
    has_projection: bool = True
    """Whether `warning_alert` says when, or whether, the limit will be reached."""

    @property
    def is_warned(self) -> bool:
        return self.passed_warn_threshold is not None or self.passed_warn_tokens is not None

    @property
    def is_exceeded(self) -> bool:
        return self.exceeded_limit is not None or self.exceeded_tokens is not None

    def record_sample(self, time: float, spend_nano_usd: int) -> None:
        samples, self.spend_nano_usd = self.chart_samples, spend_nano_usd
        time = max(time, samples[-1][0]) if samples else time
        if len(samples) > 1 and time - samples[-2][0] < (samples[-1][0] - samples[0][0]) / (_CHART_POINTS / 2):
            samples.pop()
        samples.append((time, spend_nano_usd))
        if len(samples) > _CHART_POINTS:
            self.chart_samples = samples[::2]


@dataclass(slots=True, eq=False)
class BudgetScope:
    """A state, with the budget and the total that it belongs to under the current configuration."""

    key: str
    rule: BudgetRule
    total: ScopeTotal
    state: BudgetState
    limits: Limits
    override: LimitOverrideRequested | None = None
    """The operator's request, if it has raised `limits`."""

    @property
    def is_unlabelled(self) -> bool:
        return not (self.has_limits or self.is_overflow)

    @property
    def is_unstored(self) -> bool:
        """Whether this is spend from before one of the budget's labels was stored."""
        return NOT_STORED in self.total.values

    @property
    def is_overflow(self) -> bool:
        return OTHER in self.total.values

    @property
    def has_limits(self) -> bool:
        return is_scope(self.total.values)
