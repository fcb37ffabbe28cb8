"""A task repeats itself without progress.

`step_classifier.py` classifies each step, `loop_rules.py` finds patterns in the classes, and `loop_policy.py` compares
them with the successful runs of the task's type.
"""

from typing import Any

from haltwire.common.digests import hash_step
from haltwire.common.formatting import format_count, format_duration, truncate_text
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.calibrated import CalibratedDetector
from haltwire.detection.detectors.loop_policy import (
    UNMISTAKABLE_STREAK,
    LoopSignal,
    Verdict,
    evaluate_loop,
)
from haltwire.detection.detectors.loop_rules import MIN_RULE_REPEATS, count_recent_repeats, is_exact_cycle, match_rules
from haltwire.detection.detectors.loop_tree import update_tree_streak
from haltwire.detection.detectors.polling import compile_polling, has_polled, update_polling_duration
from haltwire.detection.detectors.step_classifier import (
    ENTRY_SIZE,
    ERROR_CLASSES,
    NEUTRAL,
    NUMBER_OFFSET,
    POLL,
    PROGRESS,
    REPEAT,
    REPEAT_CLASSES,
    REPEATED_ERROR,
    classify_empty_call,
    classify_step,
    count_rereads,
    get_loop_state,
    get_step_classes,
    hash_call_without_url_tokens,
    is_empty_model_call,
    normalize_tool_result,
)
from haltwire.detection.evidence import format_step, serialize_steps
from haltwire.detection.task import MAX_RECENT_STEPS, Task
from haltwire.schemas.detectors import LoopSettings
from haltwire.schemas.events import Event
from haltwire.schemas.status_records import Baseline

_PROGRESS_SUFFIX = PROGRESS.encode() + b"\0"
_NEAR_REPEAT_SUFFIX = REPEAT + REPEAT + PROGRESS
_STREAK_ENDING_CLASSES = (PROGRESS, POLL)
_DETAILED_STEP_COUNT = 2
"""The number of steps before the alert that are stored with all their fields, for its evidence."""
_MAX_STORED_LENGTH = 100
_MIN_UNPRODUCTIVE_STEPS = 5
_MIN_UNPRODUCTIVE_FRACTION = 0.1
"""A task with fewer unproductive steps is only long, which is for `step_anomaly` to report."""
_RECOVERY_STEP_COUNT = 10
"""The alert resolves after this many steps of progress. Each repeat or error cancels two."""
_NO_SIGNAL = LoopSignal()
_THRESHOLD_NAMES = frozenset({"repeats", "identical", "errors", "fruitless", "similarity"})


class Loop(CalibratedDetector[LoopSettings]):
    def __init__(self, name: str, settings: LoopSettings, context: DetectionContext) -> None:
        super().__init__(name, settings, context)
        max_threshold = max(settings.repeats + 1, settings.errors, settings.fruitless, settings.identical)
        self._window_start = ENTRY_SIZE - ENTRY_SIZE * max(settings.window, 2 * max_threshold)
        self._find_polling_timeout_s = compile_polling(settings.polling) if settings.polling else None
        self._configured_names = _THRESHOLD_NAMES & settings.model_fields_set
        # The effort limit could fire before a threshold that the user has raised.
        self._uses_effort = all(
            getattr(settings, name) < LoopSettings.model_fields[name].default for name in self._configured_names
        )

    def on_step(self, task: Task, event: Event, time: float) -> None:
        if event.result or event.digest:
            call_hash, result_hash = hash_step(event)
            history = task.step_hashes
            if history.find(result_hash) >= 0:
                if event.url:
                    call_hash = hash_call_without_url_tokens(task, event, call_hash)
            # Only a call that keeps recurring justifies the cost of a second hash.
            elif not event.digest and history.count(call_hash) > 1 and (normalized := normalize_tool_result(event)):
                result_hash = hash_step(normalized)[1]
            elif not (event.error or task.repeat_streak or task.alerts) and (
                self._find_polling_timeout_s is None or self._find_polling_timeout_s(task, event) is None
            ):
                task.step_hashes = b"".join((history[self._window_start :], call_hash, result_hash, _PROGRESS_SUFFIX))
                return
        elif event.target or event.args or event.url or event.error or event.items:
            call_hash, result_hash = hash_step(event)
        else:
            may_be_empty = not event.output_tokens or event.result is not None
            if may_be_empty and is_empty_model_call(event) and (step_class := classify_empty_call(task, event)):
                self._record_step(task, event, time, b"".join(hash_step(event)), step_class)
            return
        self._record_step(
            task, event, time, call_hash + result_hash, classify_step(task, event, call_hash, result_hash)
        )

    def on_end(self, task: Task, event: Event, time: float) -> None:
        if event.outcome == "loop":
            evidence = {"steps": _annotate_steps(task, serialize_steps(task.get_recent_steps(MAX_RECENT_STEPS)))}
            self.fire(task, time, "stopped because it was looping", evidence, occurrence=get_loop_occurrence(task))

    def on_sub_task_end(self, root: Task, sub_task: Task, time: float) -> None:
        streak = update_tree_streak(root, sub_task)
        if streak == 0:
            self._update_recovery(root, PROGRESS, time)
        root.peak_repeats = max(root.peak_repeats, streak or 0)
        if streak is None or streak < self.settings.repeats:
            return
        signal = LoopSignal(streak, is_conclusive=streak >= UNMISTAKABLE_STREAK or "repeats" in self._configured_names)
        description = f"its last {streak} sub-tasks only repeated the calls and results of earlier ones"
        steps = serialize_steps(sub_task.get_recent_steps(MAX_RECENT_STEPS))
        if verdict := self._evaluate_signal(root, signal):
            self._report_loop(root, time, verdict, signal, description, {"sub_task_id": sub_task.id, "steps": steps})

    @staticmethod
    def compact_state(task: Task) -> None:
        task.step_hashes = b""
        if task.memory:
            task.memory = {name: value for name, value in task.memory.items() if name != "loop"}

    def _record_step(self, task: Task, event: Event, time: float, step_hash: bytes, step_class: str) -> None:
        """Append the step to the history, and evaluate the task."""
        if step_class != PROGRESS and event.span and event.span.is_concurrent:
            return
        description: str | None = None
        if self._find_polling_timeout_s and (timeout_s := self._find_polling_timeout_s(task, event)) is not None:
            if (duration_s := update_polling_duration(task, step_class, time)) > timeout_s:
                description = (
                    f"{format_step(task.last_step)} has given the same result for {format_duration(duration_s)}"
                )
            else:
                if step_class == PROGRESS:
                    self._update_recovery(task, step_class, time)
                step_class = POLL
        entry = step_hash + bytes((ord(step_class), task.step_count % 256))
        task.step_hashes = task.step_hashes[self._window_start :] + entry
        if task.repeat_streak or step_class == REPEAT:
            count_rereads(task, event, step_class)
        if task.alerts:
            self._update_recovery(task, step_class, time)
        if step_class in _STREAK_ENDING_CLASSES:
            previous_streak, task.repeat_streak = task.repeat_streak, 0
            if not previous_streak or not get_step_classes(task).endswith(_NEAR_REPEAT_SUFFIX):
                return
        else:
            task.repeat_streak += step_class != NEUTRAL
            task.wasted_effort += 2 if step_class in (REPEAT, REPEATED_ERROR) else 1
        if description:
            signal = LoopSignal(is_conclusive=True)
        else:
            signal, description = self._measure_loop(task, event, step_class)
        if description and (verdict := self._evaluate_signal(task, signal)):
            evidence = {} if self.name in task.alerts else {"steps": self._build_evidence_steps(task, event, time)}
            self._report_loop(task, time, verdict, signal, description, evidence)
        elif task.repeat_streak >= min(self.settings.repeats, self.settings.errors) - _DETAILED_STEP_COUNT:
            state = get_loop_state(task)
            masked_step = self.context.evidence.mask_step(task.step_count, time, event, _MAX_STORED_LENGTH)
            state["steps"] = [*state.get("steps", [])[1 - _DETAILED_STEP_COUNT :], masked_step]

    def _measure_loop(self, task: Task, event: Event, step_class: str) -> tuple[LoopSignal, str | None]:
        """Return the evidence of a loop at the last step, and its description, which is `None` if there is none."""
        signal, description = self._measure_effort(task, step_class)
        repeats = count_recent_repeats(task)
        # Recorded even if no rule holds: a few such samples already show that a type's runs come close to one.
        task.peak_repeats = max(task.peak_repeats, repeats)
        may_match = self._configured_names or max(repeats, task.repeat_streak) >= MIN_RULE_REPEATS
        if not (may_match and (matches := match_rules(task, event, self.settings))):
            return signal, description
        if is_unmistakable := task.repeat_streak >= UNMISTAKABLE_STREAK:
            repeats = task.repeat_streak
            task.peak_repeats = max(task.peak_repeats, repeats)
        configured_match = next((match for match in matches if match.setting in self._configured_names), None)
        is_conclusive = is_unmistakable or configured_match is not None
        signal = signal._replace(repeats=repeats, is_exact_cycle=is_exact_cycle(task), is_conclusive=is_conclusive)
        return signal, (configured_match or matches[0]).description

    def _measure_effort(self, task: Task, step_class: str) -> tuple[LoopSignal, str | None]:
        """Count the last step, and return the effort since the alert last resolved, if enough of it was wasted."""
        state = get_loop_state(task)
        unproductive_count = state["unproductive"] = state.get("unproductive", 0) + (step_class != PROGRESS)
        if unproductive_count < _MIN_UNPRODUCTIVE_STEPS or not self._uses_effort or has_polled(task):
            return _NO_SIGNAL, None
        step_count = task.step_count - state.get("resolved_steps", 0)
        if unproductive_count < _MIN_UNPRODUCTIVE_FRACTION * step_count:
            return _NO_SIGNAL, None
        effort = step_count + task.wasted_effort - state.get("resolved_waste", 0)
        signal = LoopSignal(effort=effort, step_count=step_count)
        return signal, f"{unproductive_count} of its last {step_count} steps made no progress"

    def _evaluate_signal(self, task: Task, signal: LoopSignal) -> Verdict:
        if self.context.on_loop_signal:
            self.context.on_loop_signal(task, signal)
        return evaluate_loop(signal, self.get_baseline(task))

    def _report_loop(
        self, task: Task, time: float, verdict: Verdict, signal: LoopSignal, description: str, evidence: dict[str, Any]
    ) -> None:
        baseline = self.get_baseline(task)
        if baseline.limit_samples:
            description += _describe_limits(signal, baseline)
            evidence["calibration"] = self.build_calibration_evidence(
                baseline,
                repeats=signal.repeats,
                repeat_limit=baseline.repeat_limit,
                effort=signal.effort,
                effort_limit=baseline.effort_limit,
            )
        last_step = (evidence.get("steps") or [{}])[-1]
        if (error := last_step.get("error")) and (message := last_step.get("result") if error is True else error):
            description += f' ("{truncate_text(message, 80)}")'
        # Effort never decreases, so it must not delay the resolution.
        if signal.repeats or self.name not in task.alerts:
            get_loop_state(task)["recovery"] = 0
        self.apply_verdict(task, time, verdict, f"is looping: {description}", evidence, get_loop_occurrence(task))

    def _update_recovery(self, task: Task, step_class: str, time: float) -> None:
        """Resolve the alert if the task has made enough progress since it last looped."""
        if not task.alerts.get(self.name) or step_class in (NEUTRAL, POLL):
            return
        state = get_loop_state(task)
        state["recovery"] = max(0, state.get("recovery", 0) + (1 if step_class == PROGRESS else -2))
        if state["recovery"] >= _RECOVERY_STEP_COUNT:
            state["occurrence"] = get_loop_occurrence(task) + 1
            state.update(resolved_steps=task.step_count, resolved_waste=task.wasted_effort, unproductive=0)
            self.context.task_alerter.resolve_alert(task, self.name, time)

    def _build_evidence_steps(self, task: Task, event: Event, time: float) -> list[dict[str, Any]]:
        detailed_steps = {step["number"]: step for step in get_loop_state(task).pop("steps", [])}
        detailed_steps[task.step_count] = self.context.evidence.mask_step(task.step_count, time, event)
        steps = serialize_steps(task.get_recent_steps(MAX_RECENT_STEPS))
        return _annotate_steps(task, [detailed_steps.get(step["number"], step) for step in steps])


def get_loop_occurrence(task: Task) -> int:
    """Return how many times the task's loop alert has resolved."""
    return int(task.memory.get("loop", {}).get("occurrence", 0))


def _describe_limits(signal: LoopSignal, baseline: Baseline) -> str:
    """Return a clause that names the learnt limit that `signal` exceeds, or an empty string if it exceeds none."""
    if signal.repeats > baseline.repeat_limit > 0:
        return f"; successful runs of this type repeat at most {format_count(baseline.repeat_limit, 'time')}"
    if signal.repeats > baseline.repeat_limit:
        return "; successful runs of this type do not loop"
    if signal.effort > baseline.effort_limit:
        return f"; its effort is {signal.effort}, and successful runs of this type need at most {baseline.effort_limit}"
    return ""


def _annotate_steps(task: Task, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Set `repeat` and `error` on the evidence `steps` according to their classes, and return them."""
    numbered_classes = zip(task.step_hashes[NUMBER_OFFSET::ENTRY_SIZE], get_step_classes(task), strict=True)
    class_by_number = {
        number: step_class for number, step_class in list(numbered_classes)[-len(steps) :] if step_class != PROGRESS
    }
    for step in steps:
        step_class = class_by_number.get(step["number"] % 256)
        if step_class in ERROR_CLASSES:
            step.setdefault("error", True)
        if step_class in REPEAT_CLASSES:
            step["repeat"] = True
    return steps
