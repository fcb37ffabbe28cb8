"""The detector interfaces and their context. `detectors/registry.py` lists the implementations."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Concatenate

from haltwire.common.commands import CommandSet
from haltwire.common.masking import Masker
from haltwire.detection.clock import InputClock
from haltwire.detection.dependencies.retries import FailingDependencies
from haltwire.detection.detectors.loop_policy import LoopSignal
from haltwire.detection.evidence import EvidenceMasker
from haltwire.detection.fleet_messages import ExtractionReported, TaskEnded
from haltwire.detection.output import OutputCollector
from haltwire.detection.task import Task
from haltwire.detection.task_alerts import TaskAlerter
from haltwire.detection.task_commands import TaskCommander
from haltwire.schemas.config import Config
from haltwire.schemas.detectors import AlertSettings
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert
from haltwire.schemas.status_records import Baseline
from haltwire.state.table import Table


@dataclass
class DetectionContext:
    """The inputs of a processor, and its output collector."""

    config: Config
    commands: CommandSet = field(default_factory=CommandSet)
    baselines: Mapping[str, Baseline] = field(default_factory=dict)
    output: OutputCollector = field(default_factory=OutputCollector)
    clock: InputClock = field(default_factory=InputClock)
    get_failing_dependencies: FailingDependencies = dict
    on_loop_signal: Callable[[Task, LoopSignal], None] | None = None
    """Observes the evidence of a loop before a limit is applied, so that a backtest can apply other limits."""
    evidence: EvidenceMasker = field(init=False)
    task_commander: TaskCommander = field(init=False)
    task_alerter: TaskAlerter = field(init=False)

    def __post_init__(self) -> None:
        self.evidence = EvidenceMasker(Masker(self.config.mask, self.config.drop_content))
        self.task_commander = TaskCommander(self.output, self.clock, self.commands)
        self.task_alerter = TaskAlerter(
            self.config, self.output, self.clock, self.task_commander, self.get_failing_dependencies
        )


class TaskDetector[S: AlertSettings]:
    """Evaluates one task at a time and stores its state on the task. A hook runs after `event` is applied to `task`."""

    def __init__(self, name: str, settings: S, context: DetectionContext) -> None:
        self.name = name
        self.settings = settings
        self.context = context

    def on_step(self, task: Task, event: Event, time: float) -> None:
        """Called for each step, including a late one that arrives after the task's end."""

    def on_end(self, task: Task, event: Event, time: float) -> None: ...

    def on_verdict(self, task: Task, event: Event, time: float) -> None: ...

    def on_extraction(self, task: Task, event: Event, time: float) -> None:
        """Called for each step or end that counts as an extraction."""

    def on_sub_task_start(self, root: Task, sub_task: Task, time: float) -> None:
        """Called for the detectors of `root`'s type, at the first activity of each sub-task."""

    def on_sub_task_end(self, root: Task, sub_task: Task, time: float) -> None:
        """Called for the detectors of `root`'s type, unless `root` has ended."""

    @staticmethod
    def compact_state(task: Task) -> None:
        """Delete state that an ended task no longer needs. Called even if the detector is disabled."""

    def fire(
        self, task: Task, time: float, description: str, evidence: Mapping[str, Any] = {}, **alert_fields: Any
    ) -> None:
        """Fire this detector's alert at most once for `task`. `description` completes the summary "Task t1 …"."""
        alerter = self.context.task_alerter
        alerter.fire_alert(task, self.name, self.settings, time, description, evidence, **alert_fields)


class FleetDetector[S: AlertSettings]:
    """Evaluates all tasks of a type together. It stores its state in `table`, and must bound the row count."""

    table: Table[Any]

    def __init__(self, name: str, context: DetectionContext) -> None:
        self.name = name
        self.context = context
        self.output = context.output
        self._settings_by_type: dict[str, S] = context.config.map_detector_settings(attrgetter(name))

    def get_settings(self, task_type: str) -> S:
        return self._settings_by_type[task_type]

    def on_task_ended(self, message: TaskEnded, now: float) -> None: ...

    def on_extraction(self, message: ExtractionReported, now: float) -> None: ...

    def expire_rows(self, now: float) -> None:
        """Delete expired rows. Called periodically and after a restore."""

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return ()


def collect_hooks[D, **P](
    detectors: Iterable[D], base_method: Callable[Concatenate[D, P], None]
) -> tuple[Callable[P, None], ...]:
    """Return the bound overrides of `base_method`, so that a detector without one adds no call to the hot path."""
    methods = (getattr(detector, base_method.__name__) for detector in detectors)
    return tuple(method for method in methods if method.__func__ is not base_method)
