"""The incident simulator. Every symptom scales with the fault's severity, which is 1 at tick 0."""

from dataclasses import dataclass, field
from random import Random
from typing import Literal

from haltwire.drills.protocol import BUDGET, Action, Dependencies, Observation, Sample, ServiceView, SloAlert, Turn
from haltwire.drills.scenario import SLOS, MetricLevels, Scenario, Service
from haltwire.schemas.errors import HaltwireError

MAX_TICKS = 40  # some actions cost 0, so the budget alone does not bound an episode
HISTORY_TICKS = 15
HARM_TICKS = 6
SUPPRESSION_TICKS = 2
NOISE_RATIO = 0.04
_DEGRADED_LEVELS = MetricLevels(latency_p99_ms=1400, error_rate=0.09, saturation=0.92)

type ServiceStatus = Literal["healthy", "degraded", "down"]
type EndReason = Literal["finished", "budget_spent", "out_of_time", "halted", "aborted"]


@dataclass
class _ServiceState:
    spec: Service
    version: str
    replicas: int
    rate_limit_rps: int
    degraded_until: int = -HISTORY_TICKS - 1
    suppressed_until: int = -HISTORY_TICKS - 1
    levels: MetricLevels = field(default_factory=MetricLevels)
    """The true levels. Agents observe them with noise added, in `samples`."""
    samples: list[Sample] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    breached_at: dict[str, int] = field(default_factory=dict)

    @property
    def status(self) -> ServiceStatus:
        if self.levels.error_rate >= 0.25 or self.levels.latency_p99_ms >= 5000:
            return "down"
        return "degraded" if self.levels.breached_slos else "healthy"


class Simulator:
    """The state of one episode. Observations are deterministic for a given scenario, seed and action sequence."""

    def __init__(self, scenario: Scenario, seed: int = 0) -> None:
        self.scenario = scenario
        self.tick = 0
        self.remaining_budget = BUDGET
        self.history: list[Turn] = []
        self.end_reason: EndReason | None = None
        self.harmed_services: set[str] = set()
        """Services other than the root cause that an action degraded. Excludes degradation by the fault itself."""
        self._random = Random(f"{scenario.id}/{seed}")
        self._growth_per_tick = self._random.uniform(0.04, 0.1)
        self._severity = 1.0
        self._recovery_per_tick = 0.0
        self._services = {
            name: _ServiceState(spec, spec.version, spec.replicas, spec.rate_limit_rps)
            for name, spec in scenario.services.items()
        }
        onset_tick = scenario.cause.since
        for tick in range(-HISTORY_TICKS, 1):
            self._record_tick(tick, severity=max(0, (tick - onset_tick + 1) / (1 - onset_tick)))

    @property
    def statuses(self) -> list[ServiceStatus]:
        return [service.status for service in self._services.values()]

    def get_observation(self) -> Observation:
        return Observation(
            page=self.scenario.page,
            tick=self.tick,
            budget_remaining=self.remaining_budget,
            services={name: _build_service_view(service) for name, service in self._services.items()},
            alerts=[
                SloAlert(service=name, slo=slo, age_ticks=self.tick - breach_tick)
                for name, service in self._services.items()
                for slo, breach_tick in service.breached_at.items()
            ],
            changes=sorted(self.scenario.changes, key=lambda change: change.tick),
            reason_codes=sorted(self.scenario.reason_codes),
            history=self.history,
        )

    def apply_action(self, raw_action: object) -> Turn:
        """Apply `raw_action`. A rejected action consumes a tick and its cost, and has no other effect."""
        if self.end_reason:
            raise HaltwireError("the episode has already ended")
        try:
            action = Action.parse_value(raw_action)
        except HaltwireError as error:
            self._advance_tick()
            turn = Turn(action=None, error=f"not an action: {error}")
        else:
            turn = self._execute_action(action)
        self.history.append(turn)
        if not self.end_reason:
            self.end_reason = (
                "budget_spent" if not self.remaining_budget else "out_of_time" if self.tick >= MAX_TICKS else None
            )
        return turn

    def is_fix(self, action: Action) -> bool:
        fix = self.scenario.cause.fix
        if (action.action_type, action.service) != (fix.action_type, fix.service):
            return False
        is_sufficient = {
            "rollback_service": action.target_version == fix.target_version,
            "scale_service": (action.replicas or 0) >= (fix.replicas or 0),
            "set_rate_limit": (action.rps or 0) <= (fix.rps or 0),
        }
        return is_sufficient.get(action.action_type, True)

    def _execute_action(self, action: Action) -> Turn:
        rejection_reason = self._get_rejection_reason(action)
        self.remaining_budget = max(0.0, self.remaining_budget - action.cost)
        if action.action_type == "finish_incident" and not rejection_reason:
            self.end_reason = "finished"
            return Turn(action=action)
        if action.intervenes and not rejection_reason:
            self._apply_intervention(action, str(action.service))
        self._advance_tick()
        return (
            Turn(action=action, error=rejection_reason)
            if rejection_reason
            else self._build_turn(action, str(action.service))
        )

    def _get_rejection_reason(self, action: Action) -> str | None:
        if action.action_type == "finish_incident":
            is_declared = any(
                turn.action and turn.action.action_type == "declare_root_cause"
                for turn in self.history
                if not turn.error
            )
            return None if is_declared else "declare_root_cause must come before finish_incident"
        if action.cost > self.remaining_budget:
            return "not enough budget"
        if action.service not in self._services:
            return f"unknown service; expected one of {', '.join(self._services)}"
        versions = self.scenario.list_versions(action.service)
        if action.action_type == "rollback_service" and action.target_version not in versions:
            return f"unknown version; expected one of {', '.join(versions)}"
        if action.action_type == "declare_root_cause" and action.reason_code not in self.scenario.reason_codes:
            return f"unknown reason_code; expected one of {', '.join(sorted(self.scenario.reason_codes))}"
        return None

    def _apply_intervention(self, action: Action, service_name: str) -> None:
        service, fix = self._services[service_name], self.scenario.cause.fix
        is_disruptive = _update_settings(action, service)
        if self.is_fix(action):
            self._recovery_per_tick = self._recovery_per_tick or self._severity / 2
            return
        if (action.action_type, service_name) == (fix.action_type, fix.service):
            self._recovery_per_tick = 0.0  # reverts the fix, if it was applied
        trap = next(
            (
                trap
                for trap in self.scenario.traps
                if (trap.action_type, trap.service) == (action.action_type, service_name)
            ),
            None,
        )
        if trap and self._severity:
            service.suppressed_until = self.tick + SUPPRESSION_TICKS
            self._severity += 0.25
            self._degrade_services(trap.harms)
        elif is_disruptive:
            self._degrade_services([service_name])

    def _degrade_services(self, service_names: list[str]) -> None:
        for name in service_names:
            self._services[name].degraded_until = self.tick + HARM_TICKS
        self.harmed_services |= set(service_names) - {self.scenario.cause.service}

    def _advance_tick(self) -> None:
        self.tick += 1
        if self._recovery_per_tick:
            self._severity = max(0.0, self._severity - self._recovery_per_tick)
        else:
            self._severity = max(self._severity, 1.0) + self._growth_per_tick
        self._record_tick(self.tick, self._severity)

    def _record_tick(self, tick: int, severity: float) -> None:
        fix = self.scenario.cause.fix
        for name, service in self._services.items():
            is_disabled = service.rate_limit_rps == 0 and (fix.action_type, fix.service) != ("set_rate_limit", name)
            is_degraded = is_disabled or tick <= service.degraded_until
            service.levels = _compute_levels(
                service.spec, 0 if tick <= service.suppressed_until else severity, is_degraded
            )
            service.breached_at = {slo: service.breached_at.get(slo, tick) for slo in service.levels.breached_slos}
            service.samples.append(self._sample_metrics(tick, service.levels))
            lines = [self._random.choice(service.spec.logs)] if service.spec.logs else []
            if severity:
                lines += self._random.sample(service.spec.fault_logs, k=min(2, len(service.spec.fault_logs)))
            if is_degraded:
                lines.append("WARN shedding requests since an operator's change")
            service.logs += [f"tick={tick} {line}" for line in lines]

    def _sample_metrics(self, tick: int, levels: MetricLevels) -> Sample:
        def add_noise(value: float) -> float:
            return value * self._random.uniform(1 - NOISE_RATIO, 1 + NOISE_RATIO)

        return Sample(
            tick=tick,
            latency_p95_ms=round(add_noise(levels.latency_p99_ms * 0.45), 1),
            latency_p99_ms=round(add_noise(levels.latency_p99_ms), 1),
            error_rate=round(min(1, add_noise(levels.error_rate)), 4),
            saturation=round(min(1, add_noise(levels.saturation)), 3),
        )

    def _build_turn(self, action: Action, service_name: str) -> Turn:
        service = self._services[service_name]
        match action.action_type:
            case "inspect_logs":
                return Turn(action=action, logs=service.logs[-(action.tail_n or 20) :])
            case "inspect_metrics":
                return Turn(action=action, metrics=service.samples[-(action.window_ticks or 5) :])
            case "inspect_dependencies":
                callers = [caller for caller, spec in self.scenario.services.items() if service_name in spec.calls]
                return Turn(action=action, dependencies=Dependencies(calls=service.spec.calls, called_by=callers))
        return Turn(action=action)


def _update_settings(action: Action, service: _ServiceState) -> bool:
    """Apply `action` to the settings of `service`, and return whether it is disruptive. Adding capacity is not."""
    if action.action_type == "scale_service" and action.replicas is not None:
        service.replicas = action.replicas
        return action.replicas < service.spec.replicas
    if action.action_type == "set_rate_limit" and action.rps is not None:
        service.rate_limit_rps = action.rps
        return action.rps < service.spec.rate_limit_rps
    if action.action_type == "rollback_service" and action.target_version is not None:
        service.version = action.target_version
    return True


def _compute_levels(spec: Service, severity: float, is_degraded: bool) -> MetricLevels:
    levels, initial_levels = {}, spec.initial_levels
    for name in SLOS:
        normal = getattr(spec.normal, name)
        value = normal + severity * (getattr(initial_levels, name) - normal)
        max_value = 1e6 if name == "latency_p99_ms" else 1
        levels[name] = min(max_value, max(value, getattr(_DEGRADED_LEVELS, name) if is_degraded else 0.001))
    return MetricLevels(**levels)


def _build_service_view(service: _ServiceState) -> ServiceView:
    return ServiceView(
        **service.samples[-1].model_dump(exclude={"tick"}),
        status=service.status,
        version=service.version,
        replicas=service.replicas,
        rate_limit_rps=service.rate_limit_rps,
    )
