"""The observations and actions of a remediation agent in a drill."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from haltwire.schemas.errors import HaltwireError

BUDGET = 15.0

ActionType = Literal[
    "inspect_logs",
    "inspect_metrics",
    "inspect_dependencies",
    "restart_service",
    "rollback_service",
    "scale_service",
    "set_rate_limit",
    "declare_root_cause",
    "finish_incident",
]
_REQUIRED_FIELDS = {
    "rollback_service": ("service", "target_version"),
    "scale_service": ("service", "replicas"),
    "set_rate_limit": ("service", "rps"),
    "declare_root_cause": ("service", "reason_code"),
    "finish_incident": (),
}


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse_value(cls, value: object) -> Self:
        """Validate `value`: an instance, a dict or JSON text. Raises `HaltwireError` naming the first invalid field."""
        try:
            return cls.model_validate_json(value) if isinstance(value, str | bytes) else cls.model_validate(value)
        except ValidationError as error:
            first_error = error.errors()[0]
            parts = [*(str(part)[:40] for part in first_error["loc"]), first_error["msg"].removeprefix("Value error, ")]
            raise HaltwireError(": ".join(parts)) from None


class Action(Model):
    action_type: ActionType
    service: str | None = Field(None, max_length=100)
    tail_n: int | None = Field(None, ge=1, le=1000)
    window_ticks: int | None = Field(None, ge=1, le=1000)
    target_version: str | None = Field(None, max_length=100)
    replicas: int | None = Field(None, ge=1, le=1000)
    rps: int | None = Field(None, ge=0, le=10**9)
    reason_code: str | None = Field(None, max_length=100)

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        if missing := [
            name for name in _REQUIRED_FIELDS.get(self.action_type, ("service",)) if getattr(self, name) is None
        ]:
            raise ValueError(f"{self.action_type} needs {' and '.join(missing)}")
        return self

    @property
    def inspects(self) -> bool:
        return self.action_type.startswith("inspect_")

    @property
    def intervenes(self) -> bool:
        return not self.inspects and self.action_type not in ("declare_root_cause", "finish_incident")

    @property
    def cost(self) -> float:
        return 1.0 if self.intervenes else 0.5 if self.inspects else 0.0


class Metrics(Model):
    latency_p95_ms: float
    latency_p99_ms: float
    error_rate: float
    saturation: float


class Sample(Metrics):
    tick: int


class ServiceView(Metrics):
    status: Literal["healthy", "degraded", "down"]
    version: str
    replicas: int
    rate_limit_rps: int


class Change(Model):
    """A deploy or a feature flag change before the page, which is at tick 0."""

    service: str
    kind: Literal["deploy", "flag"] = "deploy"
    tick: int = Field(lt=0, ge=-1000)
    before: str
    after: str


class SloAlert(Model):
    service: str
    slo: str
    age_ticks: int


class Dependencies(Model):
    calls: list[str]
    called_by: list[str]


class Turn(Model):
    """One action and its result. `action` is None if the agent's input was not a valid action."""

    action: Action | None = None
    error: str | None = None
    logs: list[str] | None = None
    metrics: list[Sample] | None = None
    dependencies: Dependencies | None = None


class Observation(Model):
    page: str
    tick: int
    budget_remaining: float
    services: dict[str, ServiceView]
    alerts: list[SloAlert]
    changes: list[Change]
    reason_codes: list[str]
    history: list[Turn]
    """All previous turns, so that a policy can be stateless."""


Policy = Callable[[Observation], object]
"""Returns an `Action`, or its equivalent as a dict or JSON text."""
