"""The fleet stage's processor: detection and budgets that aggregate over tasks."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from haltwire.detection.compliance import ComplianceTracker
from haltwire.detection.dependencies.monitor import DependencyMonitor
from haltwire.detection.detector import DetectionContext, FleetDetector, collect_hooks
from haltwire.detection.detectors.registry import FLEET_DETECTORS
from haltwire.detection.detectors.type_silence import TypeSilence
from haltwire.detection.fleet_messages import (
    CommandAcknowledged,
    CommandViolation,
    CommandViolationEnded,
    DependencyFailed,
    DependencyTotals,
    ExtractionReported,
    FleetMessage,
    GroupLimitReached,
    InputLost,
    LimitOverrideRequested,
    ModelCallReported,
    SpendTotals,
    TaskEnded,
    TaskTypeStarted,
    TelemetryGapFound,
    UnpricedModelUsed,
    WatermarkAdvanced,
    WindowTotals,
)
from haltwire.detection.input_losses import InputLosses
from haltwire.detection.rules.window_rules import WindowRuleEvaluator
from haltwire.detection.spend.duplicate_calls import DuplicateCalls
from haltwire.detection.spend.inexact_days import InexactDays
from haltwire.detection.spend.period_budgets import PeriodBudgets
from haltwire.detection.spend.unpriced_models import UnpricedModels
from haltwire.detection.telemetry_gaps import TelemetryGapAlerts
from haltwire.detection.watermarks import SourceWatermarks
from haltwire.schemas.records import Alert
from haltwire.state.table import Table

EXPIRY_INTERVAL_S = 600


class FleetProcessor:
    """`now` is the processing time in a worker, and the latest event time in a replay."""

    def __init__(self, context: DetectionContext) -> None:
        self._duplicate_calls = DuplicateCalls(context)
        self.telemetry_gaps = TelemetryGapAlerts(context)
        self.input_losses = InputLosses(context)
        self.unpriced_models = UnpricedModels(context)
        inexact_days = InexactDays(self.unpriced_models.days.rows, self.input_losses.incomplete_days)
        self.budgets = PeriodBudgets(context, inexact_days, self.telemetry_gaps.on_gap)
        self._compliance = ComplianceTracker(context)
        self.window_rules = WindowRuleEvaluator(context)
        self._type_silence = TypeSilence(context)
        self._watermarks = SourceWatermarks(context.config)
        self._detectors = [detector_type(name, context) for name, detector_type in FLEET_DETECTORS.items()]
        (self._dependencies,) = (detector for detector in self._detectors if isinstance(detector, DependencyMonitor))
        self._on_task_ended = collect_hooks(self._detectors, FleetDetector.on_task_ended)
        self._on_extraction = collect_hooks(self._detectors, FleetDetector.on_extraction)
        self._next_expiry_time = 0.0
        self.tables: dict[str, Table[Any]] = {
            "spend": self.budgets.totals.table,
            "recent_spend": self.budgets.totals.recent_spend,
            "accounts": self.budgets.states,
            "raises": self.budgets.overrides,
            "unpriced_models": self.unpriced_models.models,
            "unpriced_days": self.unpriced_models.days,
            "model_calls": self._duplicate_calls.table,
            "telemetry_gaps": self.telemetry_gaps.table,
            "input_losses": self.input_losses.incidents,
            "lost_days": self.input_losses.lost_days,
            "responses": self._compliance.table,
            "rule_windows": self.window_rules.table,
            "type_starts": self._type_silence.table,
            "watermarks": self._watermarks.table,
            **{detector.name: detector.table for detector in self._detectors},
        }

    @property
    def next_deadline(self) -> float:
        """The time at which `advance_time` must next be called."""
        budgets = self.budgets
        return min(budgets.totals.next_deadline, budgets.next_correction_deadline, self._compliance.next_deadline)

    @property
    def spend_by_day(self) -> Mapping[str, int]:
        """Nano-dollars by local day."""
        return {day: nano_usd for day, nano_usd in self.budgets.totals.spend_by_day.items() if nano_usd}

    @property
    def is_spend_incomplete(self) -> bool:
        """Whether any retained day includes spend at the fallback price."""
        return bool(self.unpriced_models.days.rows)

    @staticmethod
    def uses_processing_time(alert: Alert) -> bool:
        """Whether `alert` was evaluated on processing time, and so is current even if input lags."""
        return alert.name in ("budget_warning", "budget_exceeded", "budget_scope_limit", "input_lost")

    def compute_spend_headroom(self) -> float:
        """Return a lower bound on the nano-dollars that can be spent before any budget threshold is crossed."""
        return self.budgets.compute_headroom()

    def reset_source(self, source: str, now: float) -> None:
        """Discard the totals of the task partition `source`. Call before the first message from its new owner."""
        self.budgets.totals.reset_source(source, now)

    def rebuild_state(self, now: float, previous: FleetProcessor | None = None) -> None:
        """Rebuild derived state after `tables` have been restored, or copied from `previous` on a reload."""
        self.input_losses.rebuild_state()
        self.window_rules.rebuild_state(now)
        self._type_silence.rebuild_state(now)
        self._watermarks.rebuild_state()
        self.unpriced_models.rebuild_state(now)
        self.budgets.rebuild_state(now, previous.budgets if previous else None)
        self._duplicate_calls.rebuild_state()
        self._compliance.rebuild_state()

    def process_message(self, source: str, message: FleetMessage, now: float) -> None:
        """Apply a message from the task partition named `source`."""
        if type(message) is TaskEnded:
            for on_task_ended in self._on_task_ended:
                on_task_ended(message, now)
        elif type(message) is ExtractionReported:
            for on_extraction in self._on_extraction:
                on_extraction(message, now)
        elif type(message) is WindowTotals:
            self.window_rules.on_totals(source, message)
        elif isinstance(message, DependencyTotals):
            self._dependencies.on_totals(source, message, now)
        elif isinstance(message, DependencyFailed):
            self._dependencies.on_failure(source, message, now)
        elif isinstance(message, WatermarkAdvanced):
            self._watermarks.update_source(source, message)
            self.window_rules.advance_watermark(self._watermarks.watermark, message.historic)
            self._type_silence.advance_time(self._watermarks.event_time, message.historic)
        elif isinstance(message, TaskTypeStarted):
            self._type_silence.on_start(message)
        elif isinstance(message, GroupLimitReached):
            self.window_rules.on_group_limit(message)
        elif type(message) is ModelCallReported:
            self._duplicate_calls.on_call(message)
        elif isinstance(message, SpendTotals):
            self.budgets.on_spend(source, message, now)
        elif isinstance(message, CommandAcknowledged):
            self._compliance.on_ack(message)
        elif isinstance(message, CommandViolation):
            self._compliance.on_violation(message)
        elif isinstance(message, CommandViolationEnded):
            self._compliance.on_violation_ended(message)
        elif isinstance(message, LimitOverrideRequested):
            self.budgets.on_limit_override(message, now)
        elif isinstance(message, UnpricedModelUsed):
            self.unpriced_models.on_model_used(message)
        elif isinstance(message, TelemetryGapFound):
            self.telemetry_gaps.on_gap(message)
        elif isinstance(message, InputLost):
            self.input_losses.on_report(message)

    def advance_time(self, now: float) -> None:
        if now >= self.budgets.totals.next_deadline:
            self.budgets.advance_time(now)
        if self.budgets.totals.correction_deadlines:
            self.budgets.evaluate_corrections(now)
        self._compliance.advance_time(now)
        if now >= self._next_expiry_time:
            self._next_expiry_time = now + EXPIRY_INTERVAL_S
            self._duplicate_calls.expire_rows()
            for detector in self._detectors:
                detector.expire_rows(now)

    def publish_status(self, now: float) -> None:
        """Emit the status records that have changed. A replay has no status topic and does not call this."""
        self.budgets.publish_status(now)
        self._compliance.publish_status()

    def get_firing_alerts(self) -> Iterator[Alert | None]:
        return chain(
            self.input_losses.get_firing_alerts(),
            self.unpriced_models.get_firing_alerts(),
            self.budgets.get_firing_alerts(),
            self._compliance.get_firing_alerts(),
            self.window_rules.get_firing_alerts(),
            self._type_silence.get_firing_alerts(),
            *(detector.get_firing_alerts() for detector in self._detectors),
        )
