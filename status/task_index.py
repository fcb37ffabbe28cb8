"""Ranks one partition's running tasks, at no cost to the processing of events.

The first query with some matchers and sort order scans the table and creates a view. While it is repeated, it reads
only the rows that have changed since, which the table already tracks for checkpoints.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from heapq import nlargest
from itertools import islice
from operator import attrgetter

from haltwire.detection.task import Task
from haltwire.schemas.api.tasks import LabelValues, TaskSort
from haltwire.schemas.matchers import Matcher
from haltwire.state.table import Table
from haltwire.status.label_suggestions import select_close_labels

_MAX_VIEWS = 8
_VIEW_TTL_S = 60
_SAMPLED_TASK_COUNT = 2000
_ID_GETTERS = {"task_id": attrgetter("id"), "root_id": attrgetter("root_id")}


def get_start_time(task: Task) -> float:
    return task.started_at or task.first_arrival_time or task.last_arrival_time


SORT_KEYS: dict[TaskSort, Callable[[Task], float]] = {
    "cost": attrgetter("cost_nano_usd"),
    "steps": attrgetter("step_count"),
    "age": lambda task: -(task.started_at or task.first_arrival_time),
}
"""The task with the highest key is listed first."""


def filter_tasks(tasks: list[Task], matchers: Iterable[Matcher]) -> list[Task]:
    """`matchers` see a task's labels, `task_id` and `root_id`."""
    for matcher in matchers:
        name, value = matcher.name, matcher.value
        if get_id := _ID_GETTERS.get(name):
            matches_id = value.__eq__ if matcher.operator == "=" else matcher.matches_value
            tasks = [task for task in tasks if matches_id(get_id(task))]
        elif matcher.operator == "=":
            tasks = [task for task in tasks if task.labels.get(name, "") == value]
        else:
            matches_value = cache(matcher.matches_value)
            tasks = [task for task in tasks if matches_value(task.labels.get(name, ""))]
    return tasks


class _View:
    """The running tasks that match. No task outside `_candidates` has a key above `_threshold`."""

    def __init__(self, rows: dict[str, Task], matchers: Sequence[Matcher], sort: TaskSort, limit: int) -> None:
        self._rows, self._matchers, self._get_key, self._limit = rows, matchers, SORT_KEYS[sort], limit
        tasks = self._filter_running(rows.values())
        self.matching_ids = {task.id for task in tasks}
        self.pending_ids: set[str] = set()
        self.label_values: LabelValues | None = None
        self.label_values_expire_at = self.expires_at = 0.0
        self._select_candidates(tasks, -math.inf)

    def list_top_tasks(self) -> list[Task]:
        if self.pending_ids:
            self._apply_changes()
        return self._candidates[: self._limit]

    def _apply_changes(self) -> None:
        changed_ids, self.pending_ids = self.pending_ids, set()
        changed_tasks = self._filter_running(filter(None, map(self._rows.get, changed_ids)))
        self.matching_ids -= changed_ids
        self.matching_ids.update([task.id for task in changed_tasks])
        get_key, threshold = self._get_key, self._threshold
        candidates = [task for task in self._candidates if task.id not in changed_ids]
        candidates += [task for task in changed_tasks if get_key(task) >= threshold]
        if len(candidates) < min(self._limit, len(self.matching_ids)):  # too many candidates have ended
            candidates, threshold = [self._rows[task_id] for task_id in self.matching_ids], -math.inf
        self._select_candidates(candidates, threshold)

    def _select_candidates(self, tasks: list[Task], threshold: float) -> None:
        capacity = 2 * self._limit
        self._candidates = nlargest(capacity, tasks, key=self._get_key)
        self._threshold = self._get_key(self._candidates[-1]) if len(tasks) > capacity else threshold

    def _filter_running(self, tasks: Iterable[Task]) -> list[Task]:
        return filter_tasks([task for task in tasks if task.active_at and not task.ended_at], self._matchers)


class TaskIndex:
    def __init__(self, table: Table[Task]) -> None:
        self.rows = table.rows
        self._table = table
        self._views: dict[tuple[object, ...], _View] = {}
        """The least recently used is first."""

    def query_tasks(
        self, matchers: Sequence[Matcher], sort: TaskSort, limit: int, now: float
    ) -> tuple[list[Task], int]:
        """Return the first `limit` running tasks that match, and the number of all that do."""
        self._table.report_changes()
        key = (*matchers, sort, limit)
        view = self._views.pop(key) if key in self._views else _View(self.rows, matchers, sort, limit)
        self._views[key] = view
        view.expires_at = now + _VIEW_TTL_S
        if len(self._views) > _MAX_VIEWS:
            del self._views[next(iter(self._views))]
        self._table.on_changes = self._record_changes
        return view.list_top_tasks(), len(view.matching_ids)

    def find_close_labels(self, matchers: Sequence[Matcher], now: float) -> LabelValues:
        """Return the labels closest to `matchers` among the retained tasks. Call after `query_tasks` with them."""
        view = next(reversed(self._views.values()))
        # An empty result is repeated by an open page, and this scans the table.
        if view.label_values is None or now >= view.label_values_expire_at:
            view.label_values = _select_close_labels(self.rows, matchers)
            view.label_values_expire_at = now + len(self.rows) / 1000
        return view.label_values

    def expire_views(self, now: float) -> None:
        while self._views and next(iter(self._views.values())).expires_at < now:
            del self._views[next(iter(self._views))]
        if not self._views:
            self._table.on_changes = None

    def _record_changes(self, task_ids: Collection[str]) -> None:
        for view in self._views.values():
            view.pending_ids.update(task_ids)


def _select_close_labels(rows: dict[str, Task], matchers: Sequence[Matcher]) -> LabelValues:
    """The labels that `matchers` name are read from all tasks, and the others only from the newest: each is a scan."""
    tasks, newest_tasks = rows.values(), list(islice(reversed(rows.values()), _SAMPLED_TASK_COUNT))
    matcher_names = {matcher.name for matcher in matchers}
    names = set[str]().union(*(task.labels for task in newest_tasks), _ID_GETTERS if tasks else ())
    names |= {name for name in matcher_names - names if any(name in task.labels for task in tasks)}

    def get_values(name: str) -> set[str]:
        scanned_tasks = tasks if name in matcher_names else newest_tasks
        get_id = _ID_GETTERS.get(name)
        return set(map(get_id, scanned_tasks)) if get_id else {task.labels.get(name, "") for task in scanned_tasks}

    return select_close_labels(matchers, names, get_values)
