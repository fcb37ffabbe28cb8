"""The `prices:`, `budgets:` and `spend:` sections."""

from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from haltwire.schemas.settings.base import NameList, Settings, UsdAmount


class Price(Settings):
    """USD per million tokens. `cache_read` and `cache_write` default to `input`."""

    input: UsdAmount
    output: UsdAmount
    cache_read: UsdAmount | None = None
    cache_write: UsdAmount | None = None


FALLBACK_PRICE = Price(input=Decimal(5), output=Decimal(25))


STEP_LABELS = ("model", "provider")
"""These belong to a step and not to its task, so no command's scope can select tasks by them."""


def _reject_task_ids[Names: (list[str], dict[str, str])](names: Names) -> Names:
    if {"task_id", "root_id"} & set(names):
        raise ValueError("expected labels other than task_id and root_id; for a limit on each task, use per: task")
    return names


def _validate_names(names: list[str]) -> list[str]:
    if invalid_names := [name for name in names if "," in name or not name.strip() or not name.isprintable()]:
        raise ValueError(f"expected a list of label names, like [team, customer], not {invalid_names[0]!r}")
    return list(dict.fromkeys(_reject_task_ids(names)))


def _reject_wildcards(labels: dict[str, str]) -> dict[str, str]:
    if name := next((name for name, value in labels.items() if "*" in value), None):
        raise ValueError(f"expected an exact value for {name}: match has no wildcards")
    return labels


_LabelText = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
LabelNames = Annotated[NameList, AfterValidator(_validate_names)]
LabelValues = Annotated[
    dict[_LabelText, _LabelText], AfterValidator(_reject_task_ids), AfterValidator(_reject_wildcards)
]
TokenCount = Annotated[int, Field(ge=0, le=10**15)]


class BudgetLimits(Settings):
    warn_usd: UsdAmount | None = None
    """For a period budget, the default is 80% of `limit_usd`."""
    limit_usd: UsdAmount | None = None
    warn_tokens: TokenCount | None = None
    """For a period budget, the default is 80% of `limit_tokens`."""
    limit_tokens: TokenCount | None = None
    """Input and output tokens together."""
    drain_allowance_usd: UsdAmount | None = None
    """What a task tree may spend after the budget's drain before it is halted. The default is 10% of `limit_usd`."""
    drain_allowance_tokens: TokenCount | None = None
    """The default is 10% of `limit_tokens`."""

    @property
    def has_limit(self) -> bool:
        return self.limit_usd is not None or self.limit_tokens is not None

    @property
    def has_drain_allowance(self) -> bool:
        return self.drain_allowance_usd is not None or self.drain_allowance_tokens is not None

    @model_validator(mode="after")
    def _validate_thresholds(self) -> Self:
        for unit in ("usd", "tokens"):
            warn_threshold, limit = getattr(self, f"warn_{unit}"), getattr(self, f"limit_{unit}")
            if warn_threshold is not None and limit is not None and warn_threshold > limit:
                raise ValueError(f"expected warn_{unit} to be at most limit_{unit}")
        return self


class BudgetOverride(BudgetLimits):
    """Other amounts for some scopes or tasks. If it sets a limit and no warning, the warning keeps its proportion."""

    match: LabelValues = Field(min_length=1)

    @model_validator(mode="after")
    def _validate_override(self) -> Self:
        if self.model_fields_set == {"match"}:
            raise ValueError("expected an amount to override, such as limit_usd")
        return self


class Budget(BudgetLimits):
    name: str = Field(min_length=1, max_length=100)
    per: Literal["task", "hour", "day", "week", "month"]
    match: LabelValues = {}
    """Count only spend that has all these labels. A task budget matches on the labels of the root task."""
    by: LabelNames = []
    """Track the budget separately for each combination of values of these labels."""
    overrides: list[BudgetOverride] = []
    """The first that matches applies."""
    enforce: bool = True
    """If false, the budget raises alerts but sends no commands. A budget by model or provider cannot be enforced."""
    action: Literal["drain", "halt"] = "drain"
    """The command that a period budget sends. A task budget always halts."""

    @property
    def label_names(self) -> tuple[str, ...]:
        """The names in the scope of a period budget, sorted."""
        return tuple(sorted({*self.match, *self.by}))

    @property
    def is_enforced(self) -> bool:
        return self.enforce and not any(name in self.match or name in self.by for name in STEP_LABELS)

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if not self.has_limit and self.warn_usd is None and self.warn_tokens is None:
            raise ValueError("expected limit_usd or warn_usd, or limit_tokens or warn_tokens")
        can_drain = self.per != "task" and self.action == "drain"
        if not can_drain and (self.has_drain_allowance or any(item.has_drain_allowance for item in self.overrides)):
            raise ValueError("a drain allowance has no effect, because this budget halts")
        if self.per == "task":
            self._validate_task_labels()
        else:
            self._validate_period_labels()
        return self

    def _validate_task_labels(self) -> None:
        if self.by:
            raise ValueError("by is for period budgets; a task budget applies to each task tree")
        for name in STEP_LABELS:
            if name in self.match or any(name in override.match for override in self.overrides):
                raise ValueError(f"a task budget cannot match on {name}, because each step has its own")

    def _validate_period_labels(self) -> None:
        if "enforce" in self.model_fields_set and self.enforce and not self.is_enforced:
            raise ValueError(
                "a budget by model or provider cannot be enforced: a command selects tasks by their labels, and each "
                "step has its own model. Remove enforce to get alerts only"
            )
        for override in self.overrides:
            for name, value in override.match.items():
                if name not in self.by and self.match.get(name) != value:
                    raise ValueError(f"an override on {name} would never match; add {name} to by")


class SpendSettings(Settings):
    labels: LabelNames = []
    """Labels by which daily totals are stored, in addition to task type, agent, model and the budgets' labels."""
