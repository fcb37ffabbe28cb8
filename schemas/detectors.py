"""The settings of each alert, and conduct rules."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StringConstraints, TypeAdapter, model_validator

from haltwire.schemas.matchers import quote_value
from haltwire.schemas.records import MAX_NUDGE_LENGTH, Severity
from haltwire.schemas.settings.base import Duration, NameList, Settings
from haltwire.schemas.step_matchers import StepMatchers

_NudgeText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NUDGE_LENGTH)]


class AlertSettings(Settings):
    enabled: bool = True
    severity: Severity = "warning"
    halt: bool = False
    """Whether to also halt the task that raised the alert. With `nudge`, only if the task continues after it."""
    nudge: Annotated[bool | _NudgeText, Field(union_mode="left_to_right")] = False
    """Whether to tell the task's model about the alert, or the text to tell it."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """`loop: off` is short for `loop: {enabled: false}`."""
        return {"enabled": value} if isinstance(value, str | bool) else value


class InfoSettings(AlertSettings):
    severity: Severity = "info"


class CriticalSettings(AlertSettings):
    severity: Severity = "critical"


class PollingRule(Settings):
    matchers: StepMatchers = Field(min_length=1)
    allow: Duration
    """How long a matching step may repeat unchanged."""


def _validate_polling(value: object) -> object:
    """Select the form before validating it, so that an error describes only that form."""
    if isinstance(value, dict) and "matchers" in value:
        value = [value]
    return TypeAdapter(list[PollingRule] if isinstance(value, list) else dict[str, Duration]).validate_python(value)


def _convert_to_polling_rules(polling: dict[str, float] | list[PollingRule]) -> list[PollingRule]:
    if isinstance(polling, list):
        return polling
    rules = []
    for pattern in sorted(polling, key=lambda pattern: "*" in pattern or "?" in pattern):  # exact names win
        regex = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
        rules.append(PollingRule(matchers=[f"action=~{quote_value(regex)}"], allow=polling[pattern]))
    return rules


class LoopSettings(AlertSettings):
    false_alarm_rate: float = Field(0.01, ge=0.001, le=0.5)
    """The fraction of a task type's successful runs for which `loop` or `step_anomaly` may fire."""
    repeats: int = Field(5, ge=1, le=50)
    """The number of repeated steps, with no progress between them, that is a loop."""
    identical: int = Field(4, ge=2, le=50)
    """The number of consecutive identical tool calls, with the same full result, that is a loop."""
    errors: int = Field(5, ge=1, le=50)
    """The number of errors, with no progress between them, that is a loop."""
    fruitless: int = Field(8, ge=4, le=50)
    """The number of unproductive steps, out of twice as many and including errors and repeats, that is a loop."""
    similarity: float = Field(0.8, gt=0, le=1)
    """The fraction of the last five steps that must match the previous five, if none had a new result."""
    window: int = Field(32, ge=10, le=100)
    """The number of previous steps to compare with. It is at least twice the largest of the counts above."""
    polling: Annotated[list[PollingRule] | dict[str, Duration], BeforeValidator(_validate_polling)] = {}
    """How long steps may repeat unchanged: by action name, with the wildcards `*` and `?`, or as a list of rules."""

    def merge_polling(self, overrides: LoopSettings) -> dict[str, float] | list[PollingRule]:
        """Return the `polling` of both, with that of `overrides` taking precedence."""
        if isinstance(self.polling, dict) and isinstance(overrides.polling, dict):
            return self.polling | overrides.polling
        return _convert_to_polling_rules(overrides.polling) + _convert_to_polling_rules(self.polling)


class StepAnomalySettings(AlertSettings):
    factor: float = Field(3, gt=1)
    min_samples: int = Field(10, ge=1, le=1000)
    window: int = Field(50, ge=1, le=1000)
    """The number of recent successful tasks from which the median is computed."""


class StallSettings(AlertSettings):
    after: Duration = Field(600, gt=0)


class EmptyStreakSettings(AlertSettings):
    length: int = Field(3, ge=1)


class FailureRateSettings(AlertSettings):
    min_baseline: int = Field(30, ge=5, le=2000)
    """The number of ended tasks that a task type needs to have a baseline."""
    threshold: float = Field(10.4, ge=1, le=100)
    """The log-likelihood ratio at which the alert fires. Adding 1 makes false alerts about three times rarer."""
    accept_after: Duration = Field(7 * 86400, gt=0)
    """The duration after which a higher failure rate becomes the new baseline."""


class DependencyFailingSettings(AlertSettings):
    min_tasks: int = Field(5, ge=2, le=30)
    """The number of tasks that must have failed. A dependency with no baseline needs twice as many."""
    threshold: float = Field(14, ge=1, le=50)
    """The log-likelihood ratio at which the alert fires. Adding 1 makes false alerts about three times rarer."""
    accept_after: Duration = Field(86400, gt=0)
    """The duration after which a higher error rate becomes the new baseline."""
    allow_retries: Duration = 1800
    """How long a task's halt is withheld while the task retries a failing dependency."""


class ExtractionDropSettings(AlertSettings):
    ratio: float = Field(0.5, gt=0, lt=1)
    """The fraction of the median item count at or below which an extraction is small."""
    min_samples: int = Field(5, ge=5, le=100)
    """The number of extractions that a site needs to have a baseline."""
    accept_after: Duration = Field(7 * 86400, gt=0)
    """The duration after which the smaller counts become the new baseline."""


class IdenticalResultsSettings(AlertSettings):
    min_samples: int = Field(5, ge=5, le=100)
    """The number of extractions that a site needs to have a baseline."""


class HaltIgnoredSettings(CriticalSettings):
    after: Duration = 30


class BudgetExceededSettings(CriticalSettings):
    task_severity: Severity = "warning"
    """The severity for a budget with `per: task`."""


class TelemetryGapSettings(InfoSettings):
    budget_severity: Severity = "warning"
    """The severity for a gap that hides spend from a budget."""


class Detectors(Settings):
    """The settings of each built-in alert, by alert name."""

    loop: LoopSettings = LoopSettings()
    loop_regression: AlertSettings = AlertSettings()
    step_anomaly: StepAnomalySettings = StepAnomalySettings()
    stall: StallSettings = StallSettings()
    empty_extraction: InfoSettings = InfoSettings()
    empty_streak: EmptyStreakSettings = EmptyStreakSettings()
    false_success: CriticalSettings = CriticalSettings()
    timeout: InfoSettings = InfoSettings()
    failure_rate: FailureRateSettings = FailureRateSettings()
    dependency_failing: DependencyFailingSettings = DependencyFailingSettings()
    extraction_drop: ExtractionDropSettings = ExtractionDropSettings()
    identical_results: IdenticalResultsSettings = IdenticalResultsSettings()
    rule_overflow: AlertSettings = AlertSettings()
    cost_spike: AlertSettings = AlertSettings()
    budget_warning: AlertSettings = AlertSettings()
    budget_exceeded: BudgetExceededSettings = BudgetExceededSettings()
    budget_scope_limit: AlertSettings = AlertSettings()
    halt_ignored: HaltIgnoredSettings = HaltIgnoredSettings()
    unpriced_model: AlertSettings = AlertSettings()
    telemetry_gap: TelemetryGapSettings = TelemetryGapSettings()
    input_lost: CriticalSettings = CriticalSettings()

    @model_validator(mode="after")
    def _validate_halt_settings(self) -> Self:
        for name in (
            "loop_regression",
            "false_success",
            "timeout",
            "failure_rate",
            "dependency_failing",
            "extraction_drop",
            "identical_results",
            "rule_overflow",
            "budget_warning",
            "budget_scope_limit",
            "halt_ignored",
            "unpriced_model",
            "telemetry_gap",
            "input_lost",
        ):
            if getattr(self, name).halt:
                raise ValueError(f"{name} cannot halt: the alert does not apply to one running task")
            if getattr(self, name).nudge:
                raise ValueError(f"{name} cannot nudge: the alert does not apply to one running task")
        if self.budget_exceeded.halt:
            raise ValueError(
                "budget_exceeded cannot halt: set `action: halt` on the budget; a task budget always halts"
            )
        for name in ("stall", "empty_streak", "budget_exceeded"):
            if getattr(self, name).nudge:
                raise ValueError(f"{name} cannot nudge: the task cannot correct the cause of the alert")
        return self

    def merge_overrides(self, overrides: Detectors) -> Detectors:
        """Return a copy of these settings with the explicitly set fields of `overrides` applied."""
        updates = overrides.model_dump(exclude_unset=True)
        if "polling" in updates.get("loop", {}):
            updates["loop"]["polling"] = self.loop.merge_polling(overrides.loop)
        return self.model_copy(update={name: getattr(self, name).model_copy(update=updates[name]) for name in updates})


def _coerce_weights(actions: object) -> object:
    if isinstance(actions, str):
        return {actions: 1}
    return dict.fromkeys(map(str, actions), 1) if isinstance(actions, list) else actions


class ConductRule(AlertSettings):
    """Limits an optionally weighted count of actions. Action names may contain the wildcards `*` and `?`."""

    name: str = Field(pattern=r"^[\w.-]{1,100}$")
    task_type: str = "*"
    of: Annotated[
        dict[str, Annotated[float, Field(ge=0, le=1e9)]],
        BeforeValidator(_coerce_weights, json_schema_input_type=str | list[str] | dict[str, float]),
    ] = {"*": 1}
    """The actions to count. `@model` is any step that called a model, and `@goal` the step with `goal: true`."""
    after: NameList = []
    """Start counting at the first of these actions that has no error."""
    before: NameList = []
    """Evaluate the count at the first of these actions. By default, `at_least` is evaluated when the task ends."""
    at_most: float | None = Field(None, ge=0, le=1e9)
    at_least: float | None = Field(None, ge=0, le=1e9)

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if self.at_most is None and self.at_least is None:
            raise ValueError("expected at_most or at_least")
        if self.at_most is not None and (self.at_least or 0) > self.at_most:
            raise ValueError("at_least is above at_most, so every task would violate the rule")
        if self.name in Detectors.model_fields:
            raise ValueError(f"the name {self.name} belongs to a built-in alert")
        return self
