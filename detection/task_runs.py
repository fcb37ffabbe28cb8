"""Decides whether a start event begins a new run of its task id, and creates that run."""

from haltwire.detection.task import Task
from haltwire.schemas.events import Event

_MAX_REORDER_S = 2
"""A start with no time of its own that arrives this soon after an end may have been overtaken by it."""


def is_new_run(task: Task, start: Event, time: float) -> bool:
    """Whether `start`, which is not a duplicate by its id, follows the run `task` instead of belonging to it.

    A halt also ends a run, since a halted process may be killed before it reports its end.
    """
    if not (task.ended_at or task.halts):
        return False
    if not task.started_at:  # the run's own start is optional, and other events may have overtaken it
        return time > (task.ended_at or task.last_activity_time) + (_MAX_REORDER_S if start.time is None else 0)
    if start.time is None and task.ended_at:  # in a file without times, all events have the same time
        return time >= task.started_at
    # A retry may run on a host whose clock is behind, so an event id takes precedence over the end time.
    return time > task.started_at and (time >= task.ended_at or bool(start.id))


def create_next_run(previous: Task, start: Event, arrival_time: float) -> Task:
    """The new run keeps the event ids that have been seen and, if `start` has no labels, its own labels."""
    task = Task(
        previous.id,
        previous.root_id,
        arrival_time,
        first_arrival_time=arrival_time,
        event_id_hashes=previous.event_id_hashes,
        run_number=previous.run_number + 1,
        previous_run=previous,
        earlier_runs_nano_usd=previous.earlier_runs_nano_usd + previous.cost_nano_usd,
    )
    if not (start.task_type or start.labels):
        task.task_type = previous.task_type
        task.labels = {name: value for name, value in previous.labels.items() if name not in previous.inherited_labels}
    previous.is_superseded, previous.previous_run, previous.event_id_hashes = True, None, b""
    return task
