"""The timers of a partition's tasks: the stall timeout, compaction after the end, and eviction."""

import math
from collections import deque

from haltwire.detection.detector import DetectionContext, TaskDetector
from haltwire.detection.detectors.false_success import UnmatchedVerdicts
from haltwire.detection.detectors.registry import TASK_DETECTORS
from haltwire.detection.detectors.stall import StallDetector
from haltwire.detection.fleet_messages import CommandViolationEnded
from haltwire.detection.task import Task
from haltwire.detection.task_alerts import build_resolution_evidence
from haltwire.state.table import Table
from haltwire.state.timers import TimerQueue

COMPACTION_DELAY_S = 120
"""Detector state is retained for this long after the end, for steps that arrive out of order."""
ENDED_RETENTION_S = 3600 + 60
IDLE_RETENTION_S = 24 * 3600
MAX_OPEN_TASKS = 250_000
MAX_ENDED_TASKS = 250_000


class TaskTimers:
    """Each queue holds a lower bound on a task's deadline.

    The actual deadline is derived from `Task.last_arrival_time` when the timer fires, so an event updates no queue.
    """

    def __init__(self, context: DetectionContext, tasks: Table[Task]) -> None:
        self.next_deadline = math.inf
        self.evicted_count = 0
        """The number of tasks evicted early because of `MAX_OPEN_TASKS` or `MAX_ENDED_TASKS`."""
        self._output = context.output
        self._clock = context.clock
        self._tasks = tasks
        self._stall_detector = StallDetector(context)
        self.min_stall_timeout_s = self._stall_detector.min_timeout_s
        self._verdicts = UnmatchedVerdicts(context, tasks)
        self._compaction_hooks = tuple(
            detector_type.compact_state
            for detector_type in TASK_DETECTORS.values()
            if detector_type.compact_state is not TaskDetector.compact_state
        )
        self._timeouts = TimerQueue()
        """One timer for each open task."""
        self._compaction_queue: deque[tuple[float, Task]] = deque()
        self._eviction_queue: deque[tuple[float, Task]] = deque()

    def rebuild_state(self) -> None:
        for task in sorted(self._tasks.rows.values(), key=lambda task: task.last_arrival_time):
            self.schedule_timers(task)

    def schedule_timers(self, task: Task) -> None:
        """Call for a task that has been restored."""
        if task.ended_at:
            self.schedule_compaction(task)
        else:
            self.schedule_timeout(task)
            self.schedule_verdict_check(task)

    def schedule_verdict_check(self, task: Task) -> None:
        self._verdicts.schedule_check(task)
        self.next_deadline = min(self.next_deadline, self._verdicts.timers.next_deadline)

    def schedule_timeout(self, task: Task, protected_task: Task | None = None) -> None:
        """Call for a new task, and for one whose deadline may have moved earlier.

        At `MAX_OPEN_TASKS` this evicts another task, but not `protected_task`, whose event is being applied.
        """
        deadline, deadlines = task.last_arrival_time + self.min_stall_timeout_s, self._timeouts.deadlines
        if deadline < deadlines.get(task.id, math.inf):
            if len(deadlines) >= MAX_OPEN_TASKS and task.id not in deadlines:
                self._evict_longest_idle_task(protected_task)
            self._set_timeout(task, deadline)

    def schedule_compaction(self, task: Task) -> None:
        """Call when `task` ends."""
        self._timeouts.cancel_timer(task.id)
        deadline = task.last_arrival_time + COMPACTION_DELAY_S
        self._compaction_queue.append((deadline, task))
        if len(self._compaction_queue) + len(self._eviction_queue) > MAX_ENDED_TASKS:
            _, oldest = (self._eviction_queue or self._compaction_queue).popleft()
            self._evict_task(oldest, oldest.ended_at)
            self.evicted_count += 1
        if deadline < self.next_deadline:
            self.next_deadline = deadline

    def reopen_task(self, task: Task, time: float) -> bool:
        """Undo the end of `task`, which is active again at `time`. Return False if it has been compacted."""
        queue = self._compaction_queue
        offset = next((offset for offset, entry in enumerate(reversed(queue), 1) if entry[1] is task), None)
        if offset is None:
            return False
        del queue[-offset]
        task.ended_at, task.outcome, task.active_at = 0, "", max(task.active_at, time)
        self.schedule_timeout(task)
        return True

    def supersede_task(self, task: Task, time: float) -> None:
        """Call before a new run, which starts at `time`, replaces `task`. Its queued timers are then ignored."""
        if task.ended_at:
            self._check_gap_before_end(task)
        else:
            self._timeouts.cancel_timer(task.id)
            task.ended_at, task.outcome = task.last_activity_time or time, "halted"
        self.close_task(task, time)
        task.is_stalled, task.waits = False, None

    def record_activity(self, task: Task, time: float) -> None:
        """Call for activity at event time `time` if the task is stalled, or if the gap before it may be a stall."""
        detector = self._stall_detector
        if not task.is_stalled and task.active_at and detector.is_gap_a_stall(task, time):
            detector.fire_alert(task, has_resumed=True)
        if task.is_stalled:
            detector.resolve_alert(task, time)
            if not task.ended_at:
                self._set_timeout(task, task.last_arrival_time + self.min_stall_timeout_s)

    def advance_watermark(self, watermark: float) -> None:
        """Fire the timers before `watermark`. Every event that arrived before it must have been processed."""
        self._verdicts.advance_watermark(watermark)
        task = None
        try:
            while timer := self._timeouts.pop_before(watermark):
                self._check_open_task(task := self._tasks.rows[timer[1]], watermark)
            while self._compaction_queue and self._compaction_queue[0][0] < watermark:
                self._compact_task(task := self._compaction_queue.popleft()[1])
            while self._eviction_queue and self._eviction_queue[0][0] < watermark:
                self._check_ended_task(task := self._eviction_queue.popleft()[1], watermark)
        except Exception:
            # The task may have no timer left, and would then be retained forever. The next call fires the others.
            if task and not task.is_superseded:
                self._timeouts.cancel_timer(task.id)
                self._tasks.pop(task.id)
            raise
        deadlines = [queue[0][0] for queue in (self._compaction_queue, self._eviction_queue) if queue]
        self.next_deadline = min([self._timeouts.next_deadline, self._verdicts.timers.next_deadline, *deadlines])

    def finish_input(self, watermark: float) -> None:
        """Check for stalls by event time at the end of a file, which may be grouped by task and not sorted by time."""
        self._verdicts.advance_watermark(math.inf)
        while self._compaction_queue:
            self._compact_task(self._compaction_queue.popleft()[1])
        for task in [self._tasks.rows[task_id] for task_id in self._timeouts.deadlines]:
            # If its events kept arriving while other tasks advanced the watermark, its clock is slow: not a stall.
            is_contiguous = task.last_arrival_time == task.first_arrival_time
            if (
                is_contiguous
                and not task.is_stalled
                and task.active_at
                and task.last_activity_time < watermark - self._stall_detector.get_timeout_s(task)
            ):
                self._stall_detector.fire_alert(task)

    def close_task(self, task: Task, time: float) -> None:
        """Resolve the alerts and command violations that end with `task`."""
        for name, alert in task.alerts.items():
            if alert and alert.repeats:
                task.alerts[name] = None
                self._output.resolve_alert(alert, time, evidence=build_resolution_evidence(task))
        for command_id in task.violated_command_ids:
            self._output.messages.append(CommandViolationEnded(command_id, time, task.id))
        task.violated_command_ids = ()

    def discard_task(self, task: Task) -> None:
        """Delete a closed task that has moved to another partition or id. Its queued timers are then ignored."""
        self._timeouts.cancel_timer(task.id)
        self._tasks.pop(task.id)
        task.is_superseded = True

    def _set_timeout(self, task: Task, deadline: float) -> None:
        self._timeouts.reschedule_timer(task.id, deadline)
        if deadline < self.next_deadline:
            self.next_deadline = deadline

    def _check_open_task(self, task: Task, watermark: float) -> None:
        timeout_s = self._stall_detector.get_timeout_s(task)
        if task.active_at and not task.is_stalled:
            deadline = self._clock.outages.compute_deadline(task.last_arrival_time, timeout_s)
            if deadline < watermark:
                self._stall_detector.fire_alert(task)
            elif deadline < math.inf:
                self._set_timeout(task, deadline)
                return
            else:  # its end may be lost, so it gets no alert; its next event sets the timer again
                task.is_stalled = True
            self._tasks.touch(task.id)
        retention_s = max(IDLE_RETENTION_S, 2 * timeout_s)
        if task.last_arrival_time + retention_s >= watermark:
            self._set_timeout(task, task.last_arrival_time + retention_s)
        else:
            self._evict_task(task, (task.active_at or task.last_arrival_time) + retention_s)

    def _check_ended_task(self, task: Task, watermark: float) -> None:
        expires_at = task.last_arrival_time + (IDLE_RETENTION_S if any(task.alerts.values()) else ENDED_RETENTION_S)
        if expires_at < watermark:
            self._evict_task(task, task.ended_at)
        else:
            self._eviction_queue.append((min(expires_at, watermark + ENDED_RETENTION_S), task))

    def _evict_longest_idle_task(self, protected_task: Task | None) -> None:
        protected_timer = None
        while timer := self._timeouts.pop_due():
            deadline, task_id = timer
            task = self._tasks.rows[task_id]
            if protected_task and task_id == protected_task.id:
                protected_timer = task, deadline
            elif task.last_arrival_time + self.min_stall_timeout_s <= deadline:
                self._evict_task(task, task.active_at or task.last_arrival_time)
                self.evicted_count += 1
                break
            else:
                self._set_timeout(task, task.last_arrival_time + self.min_stall_timeout_s)
        if protected_timer:
            self._set_timeout(*protected_timer)

    def _check_gap_before_end(self, task: Task) -> None:
        """This is not checked at the end itself, because a late step could fill the gap."""
        if task.active_at and task.ended_at - task.active_at > self.min_stall_timeout_s:
            self.record_activity(task, task.ended_at)
            task.active_at = task.ended_at
            self._tasks.touch(task.id)

    def _compact_task(self, task: Task) -> None:
        if task.is_superseded:
            return
        self._check_gap_before_end(task)
        del task.recent_steps[:-6]  # retain the last two steps
        for compact_state in self._compaction_hooks:
            compact_state(task)
        self._eviction_queue.append((task.last_arrival_time + ENDED_RETENTION_S, task))

    def _evict_task(self, task: Task, time: float) -> None:
        if not task.is_superseded:
            if task.verdict:
                self._verdicts.fire_if_failing(task)
            self.close_task(task, time)
            self._tasks.pop(task.id)
