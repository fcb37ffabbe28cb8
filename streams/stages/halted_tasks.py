"""Publishes which of a partition's running tasks have a halt of their own, and which were resumed with no limit."""

from collections.abc import Mapping
from heapq import nlargest

from haltwire.detection.spend.task_halts import TaskHalts
from haltwire.detection.task import Task
from haltwire.schemas.status_records import HaltedTasks
from haltwire.streams.stages.base import StageContext

_INTERVAL_S = 2
_MAX_TASK_IDS = 200


class HaltedTaskPublisher:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._published: HaltedTasks | None = None
        self._next_check_at = 0.0

    def publish_changes(self, rows: Mapping[str, Task], halts: TaskHalts, now: float) -> None:
        if now < self._next_check_at:
            return
        self._next_check_at, context = now + _INTERVAL_S, self._context
        halted_ids = rows.keys() & context.status_store.commands.halted_task_ids.keys()
        tasks = [task for task_id in halted_ids if not (task := rows[task_id]).ended_at]
        latest_tasks = nlargest(_MAX_TASK_IDS, tasks, key=lambda task: task.last_arrival_time)
        record = HaltedTasks(
            partition=context.partition,
            task_ids=sorted(task.id for task in latest_tasks),
            count=len(tasks),
            unlimited_tasks=nlargest(_MAX_TASK_IDS, halts.list_unlimited_tasks(now), key=lambda task: task.spent_usd),
        )
        if record != self._published:
            self._published = record
            context.publisher.publish_status(context.topics.status, record.key_prefix, record.key, record)
