"""The task stage's processor: applies each event to its task, charges its cost, and runs the detectors."""

from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_digest

from haltwire.common.masking import is_secret_name
from haltwire.detection.dependencies.counter import DependencyCounter
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detector_set import DetectorSet
from haltwire.detection.extractions import ExtractionReporter
from haltwire.detection.fleet_messages import CommandAcknowledged, TaskEnded
from haltwire.detection.rules.conduct import ConductEvaluator
from haltwire.detection.rules.step_rules import StepRuleEvaluator
from haltwire.detection.rules.window_aggregator import WindowAggregator
from haltwire.detection.spend.task_cost import TaskCostTracker
from haltwire.detection.task import MAX_RECENT_STEPS, Task, Wait
from haltwire.detection.task_commands import record_nudge_acknowledgement
from haltwire.detection.task_labels import TaskLabeler
from haltwire.detection.task_runs import create_next_run, is_new_run
from haltwire.detection.task_timers import TaskTimers
from haltwire.detection.violations import ViolationReporter
from haltwire.detection.watermarks import ActivityReporter
from haltwire.schemas.events import DEFAULT_WAIT_TIMEOUT_S, Event
from haltwire.schemas.records import Alert
from haltwire.state.cache import BoundedCache, BoundedSet
from haltwire.state.table import Table

MAX_EVENT_IDS = 2048
"""The deduplication window of each task. A duplicate of an older event is processed again."""
_MAX_RECENT_STEP_ITEMS = 3 * MAX_RECENT_STEPS
_MAX_WAITS_PER_TREE = 1000
_MAX_ID_HASH_BYTES = 8 * MAX_EVENT_IDS


class TaskProcessor:
    """Holds the tasks of one partition. Its output does not depend on how events are batched."""

    def __init__(self, context: DetectionContext) -> None:
        config = context.config
        self.tasks: Table[Task] = Table(Task)
        self._rows, self._changed = self.tasks.rows, self.tasks.changed
        self.spend = TaskCostTracker(context, self.tasks)
        self.timers = TaskTimers(context, self.tasks)
        self.tables: dict[str, Table[Any]] = {"tasks": self.tasks, "ledger": self.spend.aggregator.ledger.table}
        self._dependencies = DependencyCounter(context)
        self._action_successes = self._dependencies.action_successes
        self._model_successes = self._dependencies.model_successes
        self._windows = WindowAggregator(context)
        self.tables |= {"calls": self._dependencies.table, "rule_buckets": self._windows.table}
        self.tables["unlabelled_tasks"] = self.spend.label_gaps.table
        # Rules need the cost of each event, so they wrap the calls that charge it. Without rules they cost nothing.
        self._rules = StepRuleEvaluator(context, self._windows, self.spend) if config.rules else None
        self._charge_step = self._rules.charge_and_match_step if self._rules else self.spend.charge_step
        self._charge_usage = self._rules.charge_usage if self._rules else self.spend.charge_step
        self._charge_end = self._rules.charge_usage if self._rules else self.spend.charge_end
        self._extractions = ExtractionReporter(context)
        self._activity = ActivityReporter(context)
        self._violations = ViolationReporter(context, self.tasks)
        self._last_task: Task | None = None
        self.event_count = 0
        """The number of events accepted, excluding duplicates."""
        self._min_stall_timeout_s = self.timers.min_stall_timeout_s
        self._output = context.output
        self._clock = context.clock
        self._commands = context.commands
        self._commander = context.task_commander
        self._evidence = context.evidence
        self._masked_names = BoundedCache(context.evidence.mask_name)
        self._non_secret_keys = BoundedSet[str]()
        self._labeler = TaskLabeler(context.evidence)
        self._conduct = ConductEvaluator(context) if config.conduct else None
        self._default_detectors = DetectorSet(config.detectors, context, self._conduct)
        self._detectors_by_type = (
            config.map_detector_settings(lambda settings: DetectorSet(settings, context, self._conduct))
            if config.task_types
            else None
        )

    def rebuild_state(self) -> None:
        """Rebuild derived state after `tables` have been restored."""
        self.spend.aggregator.ledger.rebuild_state()
        self.timers.rebuild_state()
        self._windows.rebuild_state()
        for task in self.tasks.rows.values():
            task.spend_day = ""  # recompute the spend key: the budgets' `by` labels may have changed

    def adopt_task(self, task: Task, now: float) -> None:
        """Call after inserting a task from another partition into `tasks`."""
        for run in filter(None, (task, task.previous_run)):
            self.spend.aggregator.detach_spend(run)
        self.timers.schedule_timers(task)
        self.spend.halts.reconcile_task(task, now)

    def adopt_step(self, event: Event, time: float) -> None:
        """Add a step to an existing task's history. Rules and dependencies have counted it under another task id."""
        task = self._rows[event.task_id].get_run(time)
        task.step_count += 1
        task.recent_steps = [*task.recent_steps, time, event.action, None][-_MAX_RECENT_STEP_ITEMS:]
        if event.error:
            self._dependencies.record_error(task, event, time)
        for on_step in self._get_detectors(task).on_step:
            on_step(task, event, time)

    def flush_aggregates(self, watermark: float, *, force: bool = False) -> None:
        """Emit what has been aggregated. Call after each batch, and with `force` before `tables` are stored."""
        if task := self._last_task:
            self._last_task, time = None, min(max(task.active_at, task.ended_at), task.last_arrival_time)
            self._dependencies.flush_totals(time, task.last_arrival_time)
            self._activity.record_event(time, task.last_arrival_time)
        if self._rules:
            if not (force or self._rules.is_flush_due):
                return  # the watermark must follow the totals of the windows
            self._rules.flush_samples()
        self._activity.report_watermark(watermark)
        self.spend.label_gaps.report_gaps(watermark)

    def get_firing_alerts(self) -> Iterator[Alert | None]:
        return (alert for task in self.tasks.rows.values() if task.alerts for alert in task.alerts.values())

    def process_event(self, event: Event, time: float, arrival_time: float) -> None:
        """Apply one event. `time` is its event time."""
        event_type, task_id = event.type, event.task_id
        task = self._rows.get(task_id)
        if task is None:
            if event_type == "ack":  # from an agent between tasks
                self.event_count += 1
                self._process_ack(event, time)
                return
            task = self._create_task(task_id, event.root_id or task_id, arrival_time)
        if event.id:
            id_hash, id_hashes = xxh3_64_digest(event.id.encode()), task.event_id_hashes
            if id_hashes.find(id_hash) >= 0:
                return
            task.event_id_hashes = (id_hashes if len(id_hashes) < _MAX_ID_HASH_BYTES else id_hashes[8:]) + id_hash
        if event_type != "step" or task.previous_run:
            task = self._select_run(task, event, time, arrival_time) if event_type == "start" else task.get_run(time)
            if event_type == "end" and task.ended_at:
                return
        self.event_count += 1
        self._changed.add(task_id)
        task.last_arrival_time = arrival_time
        self._last_task = task

        if event.task_type or event.agent or event.labels:
            inherited_labels = task.inherited_labels
            if self._labeler.update_labels(task, event):
                self._on_labels_changed(task, time, inherited_labels)
        url = event.url
        if url and not (task.url_origin and url.startswith(task.url_origin)) and self._labeler.update_site(task, url):
            task.spend_day = ""
        root = task if task.root_id == task_id and not event.root_id else self._update_root(task, event, time)
        detectors = (
            self._default_detectors if self._detectors_by_type is None else self._detectors_by_type[task.task_type]
        )

        active_at = task.active_at
        if event_type == "step":
            if task.waits:
                self._end_wait(task, root, time)
            elif task.is_stalled or not active_at <= time <= active_at + self._min_stall_timeout_s:
                self._record_activity(task, time)
            else:
                task.active_at = time
            task.step_count += 1
            target, args, recent_steps = event.target, event.args, task.recent_steps
            if target:
                has_no_secret_args = type(args) is not dict or self._non_secret_keys.issuperset(args)
                target = self._masked_names[target] if has_no_secret_args else self._mask_target(event)
            recent_steps += (time, self._masked_names[event.action or ""], target)
            if len(recent_steps) > _MAX_RECENT_STEP_ITEMS:
                del recent_steps[:3]
            if event.error:
                self._dependencies.record_error(task, event, time)
            else:
                self._action_successes[event.action] += 1
                if event.model:
                    self._model_successes[event.model] += 1
            self._charge_step(task, root, event, time)
            if event.items is not None:
                self._process_extraction(task, event, time, detectors)
            for on_step in detectors.on_step:
                on_step(task, event, time)
            if self._commands.halted_task_ids and self._commands.may_halt(task_id, task.root_id):
                self._violations.check_compliance(task, time, detectors.halt_grace_s, is_root_start=False)
        elif event_type == "end":
            self._process_end(task, root, event, time, detectors)
        elif event_type == "start":
            if self._activity.tracks_starts:
                self._activity.report_start(task, time)
            if task.waits:
                self._end_wait(task, root, time)
            elif not active_at or task.is_stalled:  # a start can be processed before steps with an earlier time
                self._record_activity(task, time)
        elif event_type == "wait":
            self._begin_wait(task, root, event, time)
        else:
            self._process_auxiliary_event(task, root, event, time, detectors)
        if not active_at and task.active_at:
            if root is not task:
                root.sub_task_count += 1
                for on_sub_task_start in self._get_detectors(root).on_sub_task_start:
                    on_sub_task_start(root, task, time)
            elif self._commands and event_type != "wait":  # a refused session reports that it is idle
                self._violations.check_compliance(task, time, detectors.halt_grace_s, is_root_start=True)

    def _get_detectors(self, task: Task) -> DetectorSet:
        return self._default_detectors if self._detectors_by_type is None else self._detectors_by_type[task.task_type]

    def _process_auxiliary_event(
        self, task: Task, root: Task, event: Event, time: float, detectors: DetectorSet
    ) -> None:
        """Apply an ack, usage or verdict event. It counts as activity of an open task, but does not open one."""
        if task.waits and event.type != "ack":  # a client acknowledges commands while its task waits
            self._end_wait(task, root, time)
        elif task.active_at and not task.ended_at:
            self._record_activity(task, time)
        if event.type == "ack":
            record_nudge_acknowledgement(task, event.command_id, time)
            self._process_ack(event, time)
        elif event.type == "usage":
            self._charge_usage(task, root, event, time)
        elif not task.verdict or task.verdict[2] <= time:
            task.verdict = (bool(event.ok), self._masked_names[event.source or ""], time)
            self.timers.schedule_verdict_check(task)
            for on_verdict in detectors.on_verdict:
                on_verdict(task, event, time)

    def _select_run(self, task: Task, start: Event, time: float, arrival_time: float) -> Task:
        """Return the run to which `start` belongs, which may be a new one."""
        if is_new_run(task, start, time):
            self.timers.supersede_task(task, time)
            task = self._rows[task.id] = create_next_run(task, start, arrival_time)
            self.timers.schedule_timeout(task)
        elif task.started_at:
            task = task.get_run(time)
            task.started_at = max(time, task.started_at)
            return task
        task.started_at = time
        if task.previous_run or task.id in self._commands.halted_task_ids:
            self._commander.resume_earlier_runs(task, time)
        return task

    def _begin_wait(self, task: Task, root: Task, event: Event, time: float) -> None:
        if task.ended_at or (task.recent_steps and task.last_step[1] > time):  # it has already ended
            return
        self._end_wait(task, root, time)
        if event.timeout_s == 0:
            return
        wait = Wait(time, event.timeout_s or DEFAULT_WAIT_TIMEOUT_S, self._masked_names[event.reason or ""])
        for waiting_task in (task, root):
            waits = waiting_task.waits = waiting_task.waits or {}
            waits[task.id] = wait
            if len(waits) > _MAX_WAITS_PER_TREE:
                del waits[min(waits.items(), key=lambda item: item[1].deadline)[0]]

    def _end_wait(self, task: Task, root: Task, time: float) -> None:
        """Record activity at `time`, and then end the task's own wait unless it began later."""
        self._record_activity(task, time)
        if not task.waits or task.id not in task.waits or time < task.waits[task.id].started_at:
            return
        if root is not task and root.active_at and not root.ended_at:
            self._record_activity(root, time)
        for waiting_task in (task, root):
            if waiting_task.waits and waiting_task.waits.pop(task.id, None) and not waiting_task.ended_at:
                self.timers.schedule_timeout(waiting_task)

    def _process_ack(self, event: Event, time: float) -> None:
        command_id, agent = event.command_id or "", self._masked_names[event.agent or ""]
        self._output.messages.append(CommandAcknowledged(command_id, time, event.task_id, agent))
        if (command := self._commands.by_id.get(command_id)) and command.parent:
            self._output.messages.append(CommandAcknowledged(command.parent, time, event.task_id, agent))

    def _mask_target(self, event: Event) -> str | None:
        """Mask a target that may be a copy of a secret argument, and cache the argument names that are not secret."""
        for key in event.args:
            if len(key) < 100 and not is_secret_name(key):
                self._non_secret_keys.put(key)
        return self._evidence.mask_target(event)

    def _create_task(self, task_id: str, root_id: str, arrival_time: float, sub_task: Task | None = None) -> Task:
        task = self.tasks.rows[task_id] = Task(task_id, root_id, arrival_time, first_arrival_time=arrival_time)
        self.timers.schedule_timeout(task, protected_task=sub_task)
        return task

    def _update_root(self, task: Task, event: Event, time: float) -> Task:
        """Return the root of the task's tree, after recording the sub-task's activity as the root's."""
        root_id = task.root_id = event.root_id or task.root_id
        if root_id == task.id:
            return task
        root = self.tasks.rows.get(root_id) or self._create_task(root_id, root_id, task.last_arrival_time, task)
        if root.previous_run:
            root = root.get_run(time)
        self.tasks.touch(root_id)
        root.last_arrival_time = task.last_arrival_time
        if event.type in ("step", "end"):
            if root.active_at and not root.ended_at:
                self._record_activity(root, time)
            root.sub_tasks_active_at = max(time, root.sub_tasks_active_at)
        root.tree_spend_nano_usd += task.tree_spend_nano_usd  # spend from before the task had a `root_id`
        root.tree_tokens += task.tree_tokens
        task.tree_spend_nano_usd = task.tree_tokens = 0
        if task.root_labels is not root.labels:
            self._inherit_labels(task, root, time)
        return root

    def _inherit_labels(self, task: Task, root: Task, time: float) -> None:
        if self._labeler.inherit_labels(task, root):
            self.tasks.touch(task.id)
            if task.spend_key:
                self.spend.aggregator.reassign_spend(task, time)
            self.spend.halts.propagate_halts(task, time)

    def _on_labels_changed(self, task: Task, time: float, inherited_labels: tuple[str, ...]) -> None:
        """`inherited_labels` are those that the task had before. Its own values replace them also for earlier spend."""
        if self._activity.tracks_starts:  # a task that sends no start event starts when its type is known
            self._activity.report_start(task, time)
        if task.spend_key:
            self.spend.aggregator.reassign_spend(task, time, set(inherited_labels).difference(task.inherited_labels))
        for sub_task_id in task.sub_task_ids or ():
            if (sub_task := self._rows.get(sub_task_id)) and sub_task.root_id == task.id:
                self._inherit_labels(sub_task, task, time)
        if task.tree_spend_nano_usd or task.tree_tokens:
            self.spend.halts.reconcile_task(task, time)
        if task.memory and self._conduct:
            self._conduct.on_labels_changed(task)

    def _record_activity(self, task: Task, time: float) -> None:
        if task.ended_at:  # inactivity after the end is not a stall
            time = min(time, task.ended_at)
        if task.active_at:
            self.timers.record_activity(task, time)
        elif not task.ended_at:
            self.timers.schedule_timeout(task)
        if time > task.active_at:
            task.active_at = time

    def _process_end(self, task: Task, root: Task, event: Event, time: float, detectors: DetectorSet) -> None:
        task.ended_at = time or 1e-6  # 0 is reserved for a task that has not ended
        task.outcome = outcome = event.outcome or ""
        task.is_single_call = event.span is not None and task.step_count == 1
        if task.is_stalled or task.waits:
            self._end_wait(task, root, time)
        self._charge_end(task, root, event, time)
        if task.alerts or task.violated_command_ids:
            self.timers.close_task(task, time)  # after the charge, since a resolution states the cost
        self.timers.schedule_compaction(task)
        if event.items is not None or outcome == "empty":
            self._process_extraction(task, event, time, detectors)
        for on_end in detectors.on_end:
            on_end(task, event, time)
        if root is not task and not root.ended_at:
            for on_sub_task_end in self._get_detectors(root).on_sub_task_end:
                on_sub_task_end(root, task, time)
        self._output.messages.append(TaskEnded.from_task(task, time, self._clock.is_historic(task, time)))

    def _process_extraction(self, task: Task, event: Event, time: float, detectors: DetectorSet) -> None:
        # An end repeats the items that its steps reported, so only the event type that arrives first is counted.
        if task.extraction_event_type not in (None, event.type):
            return
        task.extraction_event_type = event.type
        if event.empty_ok and not event.items:
            return
        for on_extraction in detectors.on_extraction:
            on_extraction(task, event, time)
        self._extractions.report_extraction(task, event, time)
