"""The `rules:` section."""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from haltwire.schemas.detectors import AlertSettings, Detectors
from haltwire.schemas.settings.base import ACCEPT_SINGLE_STRING, Duration, parse_duration
from haltwire.schemas.settings.rule_matchers import GroupName, RuleMatchers
from haltwire.schemas.step_matchers import parse_number, parse_step_matchers

MAX_RULES = 200
MAX_WINDOW_S = 31 * 86400

Measure = Literal["count", "error_rate", "cost_usd", "tokens", "p50_duration_s", "p95_duration_s", "p99_duration_s"]

_FIELDS_KNOWN_TO_CHECK = (None, "task_id", "action", "args")
_INTERNAL_ALERTS = (
    "fleet_silent",
    "delivery_failed",
    "delivery_delayed",
    "incident_left_open",
    "input_lost",
    "operator_command",
)


class Rule(AlertSettings):
    """Without `over`, it fires once for each task that has a matching step. With `over`, for each `by` group."""

    name: str = Field(min_length=1, max_length=100)
    matchers: RuleMatchers = []
    """Conditions on a step and its task's labels, such as `action="refund"` and `args.amount>500`. All must hold."""
    block: bool = False
    """Whether a check refuses a matching action before it runs."""
    over: Duration | None = None
    """The length of a sliding window over the matching steps of all tasks."""
    by: Annotated[list[GroupName], ACCEPT_SINGLE_STRING] = Field([], max_length=8)
    """The labels and step fields whose values form a group. Each group has its own window."""
    measure: Measure = "count"
    above: float | None = Field(None, ge=0, le=1e15)
    below: float | None = Field(None, gt=0, le=1e15)
    min_steps: int = Field(0, ge=0)
    """A window with fewer steps does not fire."""

    @property
    def threshold(self) -> float:
        return self.below or self.above or 0

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Unlike a detector's settings, a rule has no `off` shorthand."""
        return value

    @field_validator("name")
    @classmethod
    def _validate_alert_name(cls, name: str) -> str:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError("expected a name of letters, digits, _, - and ., like large_refund")
        if name in Detectors.model_fields or name in _INTERNAL_ALERTS:
            raise ValueError(f"the name {name} belongs to a built-in alert")
        return name

    @field_validator("over")
    @classmethod
    def _validate_window(cls, seconds: float | None) -> float | None:
        if seconds is not None and not 1 <= seconds <= MAX_WINDOW_S:
            raise ValueError(f"expected a window from 1s to {MAX_WINDOW_S // 86400}d")
        return seconds

    @field_validator("above", "below", mode="before", json_schema_input_type=float | str | None)
    @classmethod
    def _parse_unit(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept the unit of the measure: `20%`, `$10` or `1m30s`."""
        if not isinstance(value, str):
            return value
        measure, text = info.data.get("measure", ""), value.strip()
        expected_measure = "error_rate" if text.endswith("%") else "cost_usd" if text.startswith("$") else measure
        if measure not in ("", expected_measure):  # it is empty if it is invalid
            raise ValueError(f"{text} requires measure: {expected_measure}")
        if text.endswith("%"):
            try:
                return Decimal(text[:-1]) / 100
            except InvalidOperation:
                raise ValueError("expected a percentage like 20%") from None
        if measure.endswith("duration_s") and text[-1:].isalpha():
            return parse_duration(text)
        if (number := parse_number(text)) is None:
            raise ValueError("expected a number, like 20 or 1000000")
        return number

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if self.over is None:
            self._validate_step_rule()
        else:
            self._validate_window_rule()
        return self

    def _validate_step_rule(self) -> None:
        for key in ("by", "measure", "above", "below", "min_steps"):
            if key in self.model_fields_set:
                raise ValueError(f"{key} requires a window, like over: 5m")
        matchers = parse_step_matchers(self.matchers)
        if not matchers:
            raise ValueError("expected matchers, or a window with over")
        for matcher in matchers if self.block else ():
            if matcher.field not in _FIELDS_KNOWN_TO_CHECK:
                raise ValueError(
                    f"block cannot match {matcher.name}: a check knows only the action, its args and the task's labels"
                )

    def _validate_window_rule(self) -> None:
        if self.halt or self.nudge or self.block:
            raise ValueError("a rule with over cannot halt, nudge or block: it applies to no single task")
        if (self.above is None) == (self.below is None):
            raise ValueError("expected either above or below")
        if self.measure == "error_rate" and ((self.above or 0) >= 1 or self.threshold > 1):
            raise ValueError("expected an error_rate under 1, like 0.2 or 20%")
        if self.measure.endswith("duration_s") and not self.threshold:
            raise ValueError("expected a duration above 0")
        if self.measure == "count" and self.below and self.min_steps >= self.below:
            raise ValueError("expected min_steps under below, since a window with fewer steps does not fire")
        matchers = parse_step_matchers(self.matchers)
        if self.measure == "error_rate" and any(
            other.name == "error" and not other.test_value(None) for other in matchers
        ):
            raise ValueError("every step that matches has an error; remove the matcher on error, or use measure: count")
