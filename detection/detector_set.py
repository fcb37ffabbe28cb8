"""Selects the task detectors' hooks once for each task type, so that an event calls only those that apply."""

from collections.abc import Callable

from haltwire.detection.detector import DetectionContext, TaskDetector, collect_hooks
from haltwire.detection.detectors.registry import TASK_DETECTORS
from haltwire.detection.rules.conduct import ConductEvaluator
from haltwire.detection.task import Task
from haltwire.schemas.detectors import Detectors
from haltwire.schemas.events import Event

type _Hooks = tuple[Callable[[Task, Event, float], None], ...]


class DetectorSet:
    """The hooks of the detectors that are enabled for one task type."""

    def __init__(self, settings: Detectors, context: DetectionContext, conduct: ConductEvaluator | None) -> None:
        detectors = [
            detector_type(name, detector_settings, context)
            for name, detector_type in TASK_DETECTORS.items()
            if (detector_settings := getattr(settings, name)).enabled
        ]
        self.on_step: _Hooks = collect_hooks(detectors, TaskDetector.on_step) + ((conduct.on_step,) if conduct else ())
        self.on_end: _Hooks = collect_hooks(detectors, TaskDetector.on_end) + ((conduct.on_end,) if conduct else ())
        self.on_verdict: _Hooks = collect_hooks(detectors, TaskDetector.on_verdict)
        self.on_extraction: _Hooks = collect_hooks(detectors, TaskDetector.on_extraction)
        self.on_sub_task_start = collect_hooks(detectors, TaskDetector.on_sub_task_start)
        self.on_sub_task_end = collect_hooks(detectors, TaskDetector.on_sub_task_end)
        self.halt_grace_s = settings.halt_ignored.after
