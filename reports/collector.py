"""Observes a replay and builds a `Run` for each task, which outlives the task's eviction from the engine."""

from collections.abc import Iterable
from functools import lru_cache

from haltwire.detection.rules.conduct import match_pattern
from haltwire.detection.task import Task
from haltwire.reports.runs import FLAGGED_GOAL, RUNNING, SILENT, Run, Step
from haltwire.reports.spool import Spool
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event
from haltwire.schemas.records import Alert, DeadLetter, Summary
from haltwire.streams.replay import OutputRecord, Replay

DISPLAY_LENGTH = 200
_STORED_LENGTH = DISPLAY_LENGTH + 1001  # the masker's lookahead, for a secret that spans the truncation point
_MIN_SWEEP_SIZE = 10_000


class RunCollector:
    def __init__(self, config: Config, spool: Spool | None = None) -> None:
        self.replay = Replay(config, self.on_record, self.on_event)
        self.runs: dict[str, Run] = {}
        """The latest run of each task id."""
        self.tasks = self.replay.tasks.tasks.rows
        self._settings = settings = config.report
        self._spool = spool
        self._all_runs: list[Run] = []
        self._tracked_tasks: dict[str, tuple[Task, Run, int]] = {}
        """By task id: the engine's task, its run, and the run's step cost when that task was created."""
        self._sweep_threshold = _MIN_SWEEP_SIZE
        # A task may report its type after its goal step, so create snapshots for the goals of every task type.
        goals = [goal for targets in (settings, *settings.task_types.values()) for goal in targets.goal]
        self._may_be_goal = lru_cache(maxsize=8192)(lambda action: bool(match_pattern(goals, action, False, False)))

    def collect_runs(self, items: Iterable[Event | DeadLetter], until: float | None) -> tuple[list[Run], Summary]:
        summary = self.replay.run(items, until)
        for task_id in list(self._tracked_tasks):
            self._untrack_task(task_id)
        runs = [run for run in self._all_runs if run.outcome]
        for run in runs:
            self._finalize_run(run)
        return runs, summary

    def on_record(self, record: OutputRecord) -> None:
        if not isinstance(record, Alert) or record.status != "firing":
            return
        if run := self.runs.get(record.labels.get("task_id", "")):
            run.snapshots.setdefault(record.name, run.create_snapshot(record.time.timestamp()))

    def on_event(self, event: Event, time: float) -> None:
        event_type = event.type
        if event_type == "ack":
            if run := self.runs.get(event.task_id):
                run.event_count += 1
            return
        task = self.tasks[event.task_id]
        if task.previous_run and task.get_run(time) is not task:
            return
        tracked = self._tracked_tasks.get(task.id)
        if tracked is None or tracked[0] is not task:
            tracked = self._track_task(task, event, time)
        _, run, initial_cost_nano_usd = tracked
        run.event_count += 1
        if event_type == "step":
            step = Step(
                run.last_step_offset,
                run.step_count + 1,
                time,
                task.last_step[2],
                task.model if event.model or event.input_tokens or event.output_tokens else None,
                event.duration_s,
                initial_cost_nano_usd + task.spend_nano_usd - run.step_cost_nano_usd,
                event.output_tokens or 0,
                event.goal,
                event.error,
                event.target,
                event.args,
                event.url,
                event.result and event.result[:_STORED_LENGTH],
            )
            run.add_step(step, self._may_be_goal(step.action))
            if self._spool:
                run.last_step_offset = self._spool.append_step(step)
        elif event_type == "end":
            run.end_time, run.duration_s, run.empty_ok = time, event.duration_s, bool(event.empty_ok)
            return
        elif event_type != "start":
            return
        if event.time is not None and not run.has_timestamps:
            run.has_timestamps = True
        if time < run.start_time:
            run.start_time = time

    def _track_task(self, task: Task, event: Event, time: float) -> tuple[Task, Run, int]:
        if task.id in self._tracked_tasks:
            self._untrack_task(task.id)
        elif len(self._tracked_tasks) >= self._sweep_threshold:
            self._untrack_evicted_tasks()
        run = self.runs.get(task.id)
        # The engine evicts an ended task after an hour and an idle one after a day. Activity after an end is a new run.
        if run is None or (run.end_time is not None and event.type != "verdict"):
            run = self.runs[task.id] = Run(task.id, time, time)
            self._all_runs.append(run)
        tracked = self._tracked_tasks[task.id] = (task, run, run.step_cost_nano_usd)
        return tracked

    def _untrack_evicted_tasks(self) -> None:
        for task_id in self._tracked_tasks.keys() - self.tasks.keys():
            self._untrack_task(task_id)
        self._sweep_threshold = len(self._tracked_tasks) * 5 // 4 + _MIN_SWEEP_SIZE

    def _untrack_task(self, task_id: str) -> None:
        task, run, _ = self._tracked_tasks.pop(task_id)
        if not run.root_id or task.root_id != task_id:
            run.root_id = task.root_id
        run.labels = run.labels | task.labels if run.labels else task.labels
        totals = task.reported_totals
        run.cost_nano_usd += task.spend_nano_usd + (totals.charged_nano_usd if totals else 0)
        run.tree_cost_nano_usd += task.tree_spend_nano_usd
        if task.verdict:
            run.verdict = task.verdict[0]
        if task.outcome or task.active_at or task.step_count or task.spend_nano_usd:
            run.outcome = task.outcome or (SILENT if task.is_stalled else RUNNING)

    def _finalize_run(self, run: Run) -> None:
        if run.is_out_of_order and self._spool:
            run.reset_steps()
            steps = self._spool.read_steps_reversed(run.last_step_offset)
            for step in sorted(steps, key=lambda step: (step.time, step.number)):
                run.add_step(step, self._may_be_goal(step.action))
        run.compute_results(
            [snapshot for name, snapshot in run.snapshots.items() if self._is_goal(name, run.task_type)]
        )

    def _is_goal(self, snapshot_name: str, task_type: str) -> bool:
        if snapshot_name == FLAGGED_GOAL or not snapshot_name.startswith(FLAGGED_GOAL):
            return snapshot_name == FLAGGED_GOAL
        goals = self._settings.get_targets(task_type).goal
        return bool(match_pattern(goals, snapshot_name.removeprefix(FLAGGED_GOAL), False, False))
