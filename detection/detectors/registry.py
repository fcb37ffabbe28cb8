"""The detectors, in evaluation order. Each key is an alert name and a field of `schemas.detectors.Detectors`."""

from typing import Any

from haltwire.detection.baselines.learner import BaselineLearner
from haltwire.detection.dependencies.monitor import DependencyMonitor
from haltwire.detection.detector import FleetDetector, TaskDetector
from haltwire.detection.detectors.empty_extraction import EmptyExtraction
from haltwire.detection.detectors.empty_streak import EmptyStreak
from haltwire.detection.detectors.extraction_drop import ExtractionDrop
from haltwire.detection.detectors.failure_rate import FailureRate
from haltwire.detection.detectors.false_success import FalseSuccess
from haltwire.detection.detectors.identical_results import IdenticalResults
from haltwire.detection.detectors.loop import Loop
from haltwire.detection.detectors.step_anomaly import StepAnomaly
from haltwire.detection.detectors.timeout import Timeout

# `stall` is absent because timers drive it, not events: see `task_timers.py`.
TASK_DETECTORS: dict[str, type[TaskDetector[Any]]] = {
    "loop": Loop,
    "step_anomaly": StepAnomaly,
    "empty_extraction": EmptyExtraction,
    "false_success": FalseSuccess,
    "timeout": Timeout,
}

# A key is also the name of the detector's table in checkpoints.
FLEET_DETECTORS: dict[str, type[FleetDetector[Any]]] = {
    "step_anomaly": BaselineLearner,
    "empty_streak": EmptyStreak,
    "extraction_drop": ExtractionDrop,
    "identical_results": IdenticalResults,
    "failure_rate": FailureRate,
    "dependency_failing": DependencyMonitor,
}
