"""Selectors of the steps for which a task is cited. A long timeline always shows them.

Each takes a run's steps in reverse order of arrival, and holds at most `MAX_SELECTED_STEPS` of them.
"""

import heapq
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise

from haltwire.detection.rules.conduct import match_pattern
from haltwire.reports.runs import Run, Step

MAX_SELECTED_STEPS = 20
_SLOWEST_STEP_COUNT = 5

type StepSelector = Callable[[Run, Iterator[Step]], Iterable[Step]]


def select_errors(run: Run, steps: Iterator[Step]) -> Iterable[Step]:
    return _select_earliest(step for step in steps if step.error)


def select_after_goal(run: Run, steps: Iterator[Step]) -> Iterable[Step]:
    return _select_earliest(step for step in steps if run.goal and step.time >= run.goal.time)


def select_slowest(run: Run, steps: Iterator[Step]) -> Iterable[Step]:
    """A step without `duration_s` is timed from the step before it."""
    timed_steps = (
        (step.duration_s or step.time - (previous.time if previous else run.start_time), step.number, step)
        for step, previous in pairwise(chain(steps, [None]))
        if step
    )
    return [step for *_, step in heapq.nlargest(_SLOWEST_STEP_COUNT, timed_steps)]


def build_call_selector(call_keys: Container[tuple[str, str | None]]) -> StepSelector:
    """Select the first calls whose (action, model) is in `call_keys`."""
    return lambda run, steps: _select_earliest(step for step in steps if (step.action, step.model) in call_keys)


def build_alert_selector(alert_name: str, action_patterns: Mapping[str, float] = {"*": 1}) -> StepSelector:
    """Select the last steps that match `action_patterns`, up to the one at which `alert_name` fired."""

    def select_steps(run: Run, steps: Iterator[Step]) -> Iterable[Step]:
        last_number = run.snapshots[alert_name].step_count if alert_name in run.snapshots else run.step_count
        matching_steps = (
            step
            for step in steps
            if step.number <= last_number
            and match_pattern(action_patterns, step.action, step.model is not None, bool(step.goal))
        )
        return islice(matching_steps, MAX_SELECTED_STEPS)

    return select_steps


def _select_earliest(reversed_steps: Iterable[Step]) -> Iterable[Step]:
    return deque(reversed_steps, maxlen=MAX_SELECTED_STEPS)
