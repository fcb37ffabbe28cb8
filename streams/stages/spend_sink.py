"""Sends one task partition's spend to the fleet stage, and its daily totals to the spend topic."""

from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter
from typing import Any

from haltwire.detection.spend.aggregator import SpendAggregator
from haltwire.detection.spend.history import SpendHistory
from haltwire.detection.task import Task
from haltwire.schemas.config import Config
from haltwire.schemas.status_records import DaySpend
from haltwire.state.table import Table
from haltwire.streams.stages.base import StageContext
from haltwire.streams.stages.fleet_buffer import FleetMessageBuffer

_HISTORY_INTERVAL_S = 0.2
_RELABELLED_TASKS_PER_CALL = 4000
_EMBEDDED_REWRITE_INTERVAL_S = 60
"""The embedded broker does not compact but discards the oldest records, so every day is written again this often."""


class SpendSink:
    """It outlives a reload, and `attach_aggregator` gives it the aggregator of each configuration."""

    history: SpendHistory
    _tasks: Table[Task]

    def __init__(self, context: StageContext, fleet_buffer: FleetMessageBuffer) -> None:
        self._context, self._fleet_buffer = context, fleet_buffer
        self._aggregator: SpendAggregator | None = None
        self._has_sent_snapshot = False
        self._tasks_to_relabel: list[Task] = []
        """The tasks whose spend is from before a label was stored, latest first."""
        self._next_history_at = self._next_rewrite_at = 0.0

    @property
    def tables(self) -> Mapping[str, Table[Any]]:
        return {"spend_history": self.history.table, "spend_labels": self.history.label_expiries}

    def attach_aggregator(self, config: Config, aggregator: SpendAggregator, tasks: Table[Task]) -> None:
        self._tasks = tasks
        if self._aggregator:
            aggregator.ledger.adopt_index(self._aggregator.ledger)
        self._aggregator, self.history = aggregator, SpendHistory(config, aggregator, self._context.partition)

    def rebuild_state(self, now: float) -> None:
        """A new owner sends all totals, since the fleet stage discards those of the previous one."""
        self.history.close_days(now)
        self.history.refresh_labels(now)
        if not (aggregator := self._aggregator):
            return
        if not self._has_sent_snapshot:
            self._has_sent_snapshot = True
            self._fleet_buffer.add_spend(aggregator.build_snapshot())
        separator_count = 2 * len(aggregator.key_labels)
        tasks = [
            task
            for task in self._tasks.rows.values()
            if task.spend_key and task.spend_key.count("\n") != separator_count
        ]
        self._tasks_to_relabel = sorted(tasks, key=attrgetter("last_arrival_time"), reverse=True)

    def flush_spend(self, now: float) -> None:
        if not (aggregator := self._aggregator):
            return
        if totals := aggregator.flush_totals():
            self._fleet_buffer.add_spend(totals)
        if self._tasks_to_relabel:
            self._relabel_tasks(aggregator)
        if now < self._next_history_at:
            return
        self._next_history_at, context = now + _HISTORY_INTERVAL_S, self._context
        if context.topics.is_on_embedded_broker and now >= self._next_rewrite_at:
            self._next_rewrite_at = now + _EMBEDDED_REWRITE_INTERVAL_S
            aggregator.ledger.changed_sections.update(aggregator.ledger.keys_by_section)
        for key, value in self.history.build_records(now, context.status_store.get_all(DaySpend)):
            context.publisher.send_bytes(context.topics.spend, key, value)

    def _relabel_tasks(self, aggregator: SpendAggregator) -> None:
        """Move some tasks' spend to the new labels. Each minute has its own message, so that rates stay right."""
        tasks = self._tasks_to_relabel[: -_RELABELLED_TASKS_PER_CALL - 1 : -1]
        del self._tasks_to_relabel[-_RELABELLED_TASKS_PER_CALL:]
        for _, minute_tasks in groupby(tasks, lambda task: task.last_arrival_time // 60):
            for task in minute_tasks:
                aggregator.reassign_spend(task, task.last_arrival_time)
                self._tasks.touch(task.id)
            if totals := aggregator.flush_totals():
                self._fleet_buffer.add_spend(totals)
