"""Answers task queries from the partitions that one worker owns."""

from collections.abc import Iterable, Mapping
from heapq import nlargest

from haltwire.common.commands import CommandSet
from haltwire.common.decision import Run, remove_exempt_commands
from haltwire.common.money import to_usd
from haltwire.detection.task import MAX_RECENT_STEPS, Task
from haltwire.schemas.api.tasks import (
    LiveTask,
    PeerResponse,
    TaskListQuery,
    TaskLookupQuery,
    TaskSort,
    TaskState,
    TaskStep,
    TaskSummary,
    TaskWait,
)
from haltwire.schemas.matchers import parse_matchers
from haltwire.schemas.records import to_datetime
from haltwire.status.task_index import SORT_KEYS, TaskIndex, filter_tasks, get_start_time

_MAX_SUB_TASKS = 50
_MAX_WAITS = 10


def sort_summaries(tasks: Iterable[TaskSummary], sort: TaskSort) -> list[TaskSummary]:
    """Order the tasks of several workers as each has ordered its own. Ties keep their order between refreshes."""

    def get_key(task: TaskSummary) -> tuple[float, str]:
        return {"cost": -task.cost_usd, "steps": -task.steps, "age": task.started_at.timestamp()}[sort], task.task_id

    return sorted(tasks, key=get_key)


class LocalTaskQueries:
    """Answers one query. Call `query_partition` for each partition, and then `build_response`."""

    def __init__(
        self, query: TaskListQuery | TaskLookupQuery, commands: CommandSet, now: float, *, drop_content: bool
    ) -> None:
        self._drop_content = drop_content
        self._query, self._commands, self._now = query, commands, now
        self._matchers = parse_matchers(query.matchers) if isinstance(query, TaskListQuery) else []
        self._partitions: list[int] = []
        self._tasks: list[tuple[Task, Mapping[str, Task]]] = []
        """Each task with the rows of its partition."""
        self._count = 0
        self._label_values: dict[str, list[str]] = {}

    def query_partition(self, partition: int, index: TaskIndex) -> None:
        query, rows = self._query, index.rows
        self._partitions.append(partition)
        if isinstance(query, TaskLookupQuery):
            self._tasks += [(rows[query.task_id], rows)] if query.task_id in rows else []
            return
        tasks, count = index.query_tasks(self._matchers, query.sort, query.limit, self._now)
        if (since := query.ended_since) is not None:
            ended_tasks = [task for task in rows.values() if task.ended_at and task.last_arrival_time >= since]
            ended_tasks = filter_tasks(ended_tasks, self._matchers)
            tasks, count = tasks + ended_tasks, count + len(ended_tasks)
        self._tasks += [(task, rows) for task in tasks]
        self._count += count
        if self._matchers and not self._count:
            for name, values in index.find_close_labels(self._matchers, self._now).items():
                self._label_values.setdefault(name, []).extend(values)

    def build_response(self) -> PeerResponse:
        query = self._query
        if isinstance(query, TaskLookupQuery):
            latest = max(self._tasks, key=lambda item: item[0].last_arrival_time, default=None)
            return PeerResponse(partitions=self._partitions, task=self._build_live_task(*latest) if latest else None)
        get_key = SORT_KEYS[query.sort]
        top_tasks = nlargest(query.limit, self._tasks, key=lambda item: get_key(item[0]))
        return PeerResponse(
            partitions=self._partitions,
            tasks=[self._build_summary(task, rows) for task, rows in top_tasks],
            count=self._count,
            label_values=self._label_values,
        )

    def _build_summary(self, task: Task, rows: Mapping[str, Task]) -> TaskSummary:
        return TaskSummary(
            task_id=task.id,
            root_id=task.root_id,
            state=self._get_state(task, rows.get(task.root_id, task)),
            labels=task.labels,
            cost_usd=to_usd(task.cost_nano_usd),
            steps=task.step_count,
            started_at=to_datetime(get_start_time(task)),
            last_activity_at=to_datetime(max(task.last_activity_time, task.ended_at) or task.last_arrival_time),
            last_action=task.last_step[2] if task.recent_steps else None,
            ended_at=to_datetime(task.ended_at) if task.ended_at else None,
            outcome=task.outcome or None,
        )

    def _get_state(self, task: Task, root: Task) -> TaskState:
        if task.ended_at:
            return "ended"
        if self._commands.may_halt(task.id, task.root_id):
            matching = self._commands.find_matching(task.id, task.root_id, task.labels, self._now)
            runs = [Run(run.id, run.started_at) for run in (task, root)]
            if any(command.command == "halt" for command in remove_exempt_commands(matching, runs)):
                return "halted"
        return "stalled" if task.is_stalled else "waiting" if task.waits else "running"

    def _build_live_task(self, task: Task, rows: Mapping[str, Task]) -> LiveTask:
        sub_tasks = [
            sub_task
            for task_id in dict.fromkeys(task.sub_task_ids or ())
            if (sub_task := rows.get(task_id)) and sub_task.root_id == task.id
        ]
        top_sub_tasks = nlargest(_MAX_SUB_TASKS, sub_tasks, key=lambda item: (not item.ended_at, item.cost_nano_usd))
        waits = sorted((task.waits or {}).items(), key=lambda item: item[1].started_at)[:_MAX_WAITS]
        end_tokens = task.reported_totals.charged_tokens if task.reported_totals else (0, 0)
        return LiveTask(
            **dict(self._build_summary(task, rows)),
            model=task.model or None,
            input_tokens=task.input_tokens + end_tokens[0],
            output_tokens=task.output_tokens + end_tokens[1],
            is_cost_estimated=task.tree_fallback_nano_usd > 0,
            run=task.run_number + 1,
            all_runs_cost_usd=to_usd(task.cost_nano_usd + task.earlier_runs_nano_usd),
            recent_steps=[
                TaskStep(
                    number=number, time=to_datetime(time), action=action, target=None if self._drop_content else target
                )
                for number, time, action, target in task.get_recent_steps(MAX_RECENT_STEPS)
            ],
            waits=[
                TaskWait(
                    task_id=task_id,
                    reason=wait.reason,
                    started_at=to_datetime(wait.started_at),
                    deadline=to_datetime(wait.deadline),
                )
                for task_id, wait in waits
            ],
            sub_tasks=[self._build_summary(sub_task, rows) for sub_task in top_sub_tasks],
            sub_task_count=len(sub_tasks),
        )
