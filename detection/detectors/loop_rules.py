"""The rules that find a loop in the classes of a task's recent steps."""

from typing import NamedTuple

from haltwire.common.digests import has_full_result
from haltwire.common.formatting import format_count, truncate_text
from haltwire.detection.detectors.step_classifier import (
    CALL_HASH,
    ENTRY_SIZE,
    ERROR_CLASSES,
    NEUTRAL,
    POLL,
    PROGRESS,
    REPEAT,
    REPEAT_CLASSES,
    REPEATED_ERROR,
    RESULT_HASH,
    REVISIT,
    get_recent_hashes,
    get_step_classes,
)
from haltwire.detection.evidence import format_step
from haltwire.detection.task import Task
from haltwire.schemas.detectors import LoopSettings
from haltwire.schemas.events import Event

MIN_EXACT_REPEATS = 7
"""The number of steps by which an exact cycle must extend its first period to be unmistakable."""
_MIN_CYCLE_COUNT = 3
MIN_RULE_REPEATS = 3
"""With the default thresholds, no rule holds with fewer repeats and errors."""
_MIN_DISTINCT_STEPS = 4
"""Fewer distinct unproductive steps than this may be normal navigation back to a list."""
_NEAR_REPEAT_PERIOD = 5
_RECENT_STEP_COUNT = 16


class RuleMatch(NamedTuple):
    setting: str
    """The name of the setting whose threshold was reached."""
    description: str


def match_rules(task: Task, event: Event, settings: LoopSettings) -> list[RuleMatch]:
    """Return the rules that hold after `event`, which is the last entry of `task.step_hashes`."""
    # Ignore steps up to the last poll within its timeout: they include related steps, such as a sleep.
    classes = get_step_classes(task).rpartition(POLL)[2]
    classes_since_progress = classes.rpartition(PROGRESS)[2]
    descriptions = [
        ("repeats", _find_repeats(task, event, classes_since_progress, settings.repeats)),
        ("errors", _find_errors(task, classes_since_progress, settings.errors)),
    ]
    if REPEAT in classes or REPEATED_ERROR in classes:
        descriptions.append(("similarity", _find_near_repeat(task, classes, settings.similarity)))
        if classes[-1] in REPEAT_CLASSES and has_full_result(event):
            descriptions.append(("identical", _find_identical_calls(task, event, classes, settings.identical)))
            descriptions.append(("repeats", _find_frequent_result(task, classes, settings.repeats + 1)))
        descriptions.append(("fruitless", _find_unproductive_steps(task, event, classes, settings.fruitless)))
    return [RuleMatch(setting, description) for setting, description in descriptions if description]


def count_recent_repeats(task: Task) -> int:
    """Return the number of repeats and errors among the last `_RECENT_STEP_COUNT` steps."""
    classes = get_step_classes(task).rpartition(POLL)[2][-_RECENT_STEP_COUNT:]
    return len(classes) - _count_classes(classes, (PROGRESS, NEUTRAL))


def is_exact_cycle(task: Task) -> bool:
    """Whether the last steps repeat one period at least twice, and for `MIN_EXACT_REPEATS` steps, with no variation."""
    steps = get_recent_hashes(task, len(get_step_classes(task).rpartition(POLL)[2]) or 1)
    return steps.count(steps[-1]) >= _MIN_CYCLE_COUNT and any(
        steps[-length:] == steps[-length - period : -period]
        for period in range(1, len(steps) // _MIN_CYCLE_COUNT + 1)
        if period + (length := max(MIN_EXACT_REPEATS, (_MIN_CYCLE_COUNT - 1) * period)) <= len(steps)
    )


def _find_repeats(task: Task, event: Event, classes_since_progress: str, min_count: int) -> str | None:
    repeat_count = _count_classes(classes_since_progress, REPEAT_CLASSES)
    if repeat_count < min_count:
        return None
    period = _find_cycle_period(task, classes_since_progress)
    # A browser may follow a long known path to a new page, so allow one period, up to 2 × `min_count`.
    if event.url and period and repeat_count < min(period, 2 * min_count):
        return None
    last_step, length = format_step(task.last_step), len(classes_since_progress)
    if period == 1:
        return f"{last_step} gave the same result {repeat_count + 1} times in a row"
    if period is None:
        return f"its last {length} steps returned no new result, the last being {last_step}"
    cycle_text = " → ".join(truncate_text(format_step(step), 30) for step in task.get_recent_steps(min(period, 3)))
    return f"it repeats a cycle of {period} steps with the same results: {'… → ' * (period > 3)}{cycle_text}"


def _find_errors(task: Task, classes_since_progress: str, min_count: int) -> str | None:
    error_count = _count_classes(classes_since_progress, ERROR_CLASSES)
    if error_count < min_count:
        return None
    return f"{format_count(error_count, 'error')} with no progress, the last from {format_step(task.last_step)}"


def _find_near_repeat(task: Task, classes: str, similarity: float) -> str | None:
    """Detect a period that matches the previous one by at least `similarity` and has no new result."""
    # An exact repeat is left to `_find_repeats`.
    if (
        len(classes) < 2 * _NEAR_REPEAT_PERIOD
        or not similarity <= classes[-_NEAR_REPEAT_PERIOD:].count(REPEAT) / _NEAR_REPEAT_PERIOD < 1
    ):
        return None
    steps = get_recent_hashes(task, 2 * _NEAR_REPEAT_PERIOD)
    previous, current = steps[:_NEAR_REPEAT_PERIOD], steps[_NEAR_REPEAT_PERIOD:]
    match_count = sum(step == previous_step for step, previous_step in zip(current, previous, strict=True))
    if match_count / _NEAR_REPEAT_PERIOD < similarity:
        return None
    if {step[RESULT_HASH] for step in current} - {step[RESULT_HASH] for step in previous}:
        return None
    matches_text = format_count(match_count, "position")
    return f"its last {_NEAR_REPEAT_PERIOD} steps match the {_NEAR_REPEAT_PERIOD} before in {matches_text}"


def _find_identical_calls(task: Task, event: Event, classes: str, min_count: int) -> str | None:
    steps = get_recent_hashes(task, min(len(classes), min_count))
    # A page may respond slowly, so the rule does not apply to a step with a URL.
    if event.url or steps.count(steps[-1]) < min_count:
        return None
    return f"{format_step(task.last_step)} gave the same result {min_count} times in a row"


def _find_frequent_result(task: Task, classes: str, min_count: int) -> str | None:
    """Detect one call that keeps returning the same full result, with a few other steps in between."""
    steps = get_recent_hashes(task, min(len(classes), min_count * 3 // 2))
    if steps.count(steps[-1]) < min_count:
        return None
    return f"{format_step(task.last_step)} gave the same result {min_count} times in {len(steps)} steps"


def _find_unproductive_steps(task: Task, event: Event, classes: str, min_count: int) -> str | None:
    """Detect that half of the recent steps, several of them distinct, are unproductive, with errors and repeats."""
    recent_classes = classes[-2 * min_count :]
    if recent_classes[-1] == PROGRESS or len(recent_classes) - recent_classes.count(PROGRESS) < min_count:
        return None
    error_count = _count_classes(recent_classes, ERROR_CLASSES)
    if not (error_count and _count_classes(recent_classes, (REPEAT, REPEATED_ERROR))):
        return None
    # Not counted: an error whose retry succeeded and, in a browser, staying on a page or revisiting one.
    productive_classes = (PROGRESS, NEUTRAL, REVISIT) if event.url else (PROGRESS,)
    steps = list(zip(get_recent_hashes(task, len(recent_classes)), recent_classes, strict=True))
    successful_calls = {step[CALL_HASH] for step, step_class in steps if step_class == PROGRESS}
    unproductive_steps = [
        (step, step_class)
        for step, step_class in steps
        if step_class not in productive_classes
        and not (step_class in ERROR_CLASSES and step[CALL_HASH] in successful_calls)
    ]
    # A neutral step may be a write that prints nothing, so most of `min_count` must be repeats and errors.
    if (
        len(unproductive_steps) < min_count
        or 2 * sum(step_class != NEUTRAL for _, step_class in unproductive_steps) <= min_count
        or len({step for step, _ in unproductive_steps}) < _MIN_DISTINCT_STEPS
    ):
        return None
    return (
        f"{len(unproductive_steps)} of its last {len(recent_classes)} steps made no progress,"
        f" with {format_count(error_count, 'error')} among them"
    )


def _count_classes(classes: str, counted_classes: tuple[str, ...]) -> int:
    return sum(map(classes.count, counted_classes))


def _find_cycle_period(task: Task, classes_since_progress: str) -> int | None:
    """Return the period of the shortest cycle that contains the repeats, or `None` if they form no cycle."""
    steps = get_recent_hashes(task, len(task.step_hashes) // ENTRY_SIZE)
    run_length = len(classes_since_progress) - len(classes_since_progress.rstrip(REPEAT + REPEATED_ERROR))
    candidate_periods = (
        range(1, len(steps) - run_length + 1)
        if run_length >= _count_classes(classes_since_progress, REPEAT_CLASSES)
        else ()
    )
    return next(
        (period for period in candidate_periods if steps[-run_length:] == steps[-run_length - period : -period]), None
    )
