"""The task index against a full scan, while tasks change and checkpoints are taken."""

import random

import pytest

from haltwire.detection.task import Task
from haltwire.schemas.matchers import matches_all, parse_matchers
from haltwire.state.table import Table
from haltwire.status.task_index import SORT_KEYS, TaskIndex
from haltwire.streams.runtime.checkpoints import CheckpointLog


def change_random_task(table, rng, time):
    task_id = f"t{rng.randrange(80)}"
    task, choice = table.rows.get(task_id), rng.random()
    if task is None or choice < 0.05:  # a new task, or a new run
        task = Task(task_id, task_id, time, active_at=time, first_arrival_time=time, labels={"team": "a"})
    elif choice < 0.1:
        table.pop(task_id)
        return
    elif choice < 0.2:
        task.ended_at = time
    elif choice < 0.3:
        task.labels = {"team": rng.choice("abc")}
    else:
        task.step_count += 1
        task.spend_nano_usd += rng.randrange(-2, 5)  # an end event may lower a task's cost
    table.put(task_id, task)


@pytest.mark.parametrize("seed", range(5))
def test_queries_equal_full_scan_and_checkpoints_lose_no_change(seed):
    rng, table, stored = random.Random(seed), Table(Task), {}
    tables, index, log, checkpoint = {"tasks": table}, TaskIndex(table), CheckpointLog(0, {}, 1), None
    for time in range(1, 300):
        for _ in range(rng.randrange(8)):
            change_random_task(table, rng, time)
        matchers = parse_matchers(rng.choice([[], ["team=a"], ["team!~b task_id=~t.?[0-7]"]]))
        sort = rng.choice(list(SORT_KEYS))
        tasks, count = index.query_tasks(matchers, sort, 3, time)
        index.expire_views(time)
        expected = [
            task
            for task in table.rows.values()
            if not task.ended_at and matches_all(matchers, task.labels | {"task_id": task.id})
        ]
        assert count == len(expected)
        assert all(task in expected for task in tasks)
        assert list(map(SORT_KEYS[sort], tasks)) == sorted(map(SORT_KEYS[sort], expected), reverse=True)[:3]

        if checkpoint is None and rng.random() < 0.2:
            checkpoint = log.begin_checkpoint(tables)
        elif checkpoint and rng.random() < 0.5:
            checkpoint.finish_snapshot(tables, {})
            stored |= (chunks := checkpoint.build_chunks())
            log.commit_checkpoint(checkpoint, list(chunks))
            checkpoint, restored = None, Table(Task)
            CheckpointLog(0, stored, 2).restore_tables(stored, {"tasks": restored})
            assert restored.rows == table.rows


def test_index_stops_observing_table_once_it_is_not_queried():
    index = TaskIndex(table := Table(Task))
    index.query_tasks([], "cost", 1, 0)
    index.expire_views(30)
    assert table.on_changes
    index.expire_views(61)
    assert table.on_changes is None


def test_close_labels_include_a_value_that_only_the_oldest_of_many_tasks_has():
    table = Table(Task)
    for number in range(3000):
        labels = {"team": "travel"} if number else {"customer": "northwind"}
        table.put(f"t{number}", Task(f"t{number}", f"t{number}", 1, active_at=1, labels=labels))
    index, matchers = TaskIndex(table), parse_matchers(["customer=nortwind", "site=travel"])
    index.query_tasks(matchers, "cost", 5, now=1)
    assert index.find_close_labels(matchers, now=1) == {"customer": ["northwind"], "team": ["travel"]}
