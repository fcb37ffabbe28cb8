"""Classifies a step by comparing it with the task's action history. `loop_rules.py` counts the resulting classes."""

import re
from string import ascii_lowercase, ascii_uppercase, punctuation
from typing import Any
from zlib import crc32

from haltwire.common.digests import (
    MIN_FULL_RESULT_LENGTH,
    has_full_result,
    hash_step,
    normalize_result,
    normalize_url,
    parse_step_args,
)
from haltwire.common.prose import MIN_SENTENCE_WORDS, has_echoed_plan, has_plan_args, has_prose_result
from haltwire.detection.task import Task
from haltwire.schemas.events import Event

# The class bytes are stored in checkpoints, so their values must not change.
PROGRESS = "."
POLL = "p"
"""A step of a polling action, within its polling timeout."""
REPEAT = "R"
"""The call and result of an earlier step, or the same result for a reworded call."""
ERROR = "E"
REPEATED_ERROR = "X"
REVISIT = "W"
"""A new call that returns to an earlier state."""
NEUTRAL = "o"
"""Neither progress, a repeat nor an error: for example a reasoning step, or a click that leaves the page unchanged."""

REPEAT_CLASSES = (REPEAT, REPEATED_ERROR, REVISIT)
ERROR_CLASSES = (ERROR, REPEATED_ERROR)

# An entry of `Task.step_hashes` is the call hash, the result hash, the class, and the low byte of the step number.
ENTRY_SIZE = 18
CALL_HASH, RESULT_HASH, CLASS_OFFSET, NUMBER_OFFSET = slice(0, 8), slice(8, 16), 16, 17
_list_step_hashes = re.compile(rb"(.{16})..", re.DOTALL).findall

_NORMALIZATION_TABLE = bytes.maketrans(
    (ascii_uppercase + punctuation).encode(), (ascii_lowercase + " " * len(punctuation)).encode()
)
_MAX_QUERY_LENGTH = 150
_MAX_WORD_HASHES = 40
_MIN_REREADS = 2
_MAX_EMPTY_OUTPUT_TOKENS = 3
"""Some providers count a few tokens for a response with no content."""
_is_non_generative = re.compile("embed|rerank|moderat", re.IGNORECASE).search


def normalize_tool_result(event: Event) -> Event | None:
    """Return a copy of a successful tool call without the run metadata in its result, or `None` if it has none."""
    return None if event.error or _is_model_call(event) else normalize_result(event)


def hash_call_without_url_tokens(task: Task, event: Event, call_hash: bytes) -> bytes:
    """Return the hash to store for a call with a known result. The first attempt's hash includes its token."""
    if task.step_hashes.find(call_hash) < 0 and (normalized := normalize_url(event)):
        return hash_step(normalized)[0]
    return call_hash


def is_empty_model_call(event: Event) -> bool:
    """Whether a step with nothing else to compare is a call to a generative model that returned no output."""
    if not event.model:
        return False
    if event.result == "":
        has_no_output = (event.output_tokens or 0) <= _MAX_EMPTY_OUTPUT_TOKENS
    else:  # without input tokens, a count of 0 means that usage was not reported
        has_no_output = event.output_tokens == 0 and bool(event.input_tokens)
    return has_no_output and not _is_non_generative(f"{event.action} {event.model}")


def classify_empty_call(task: Task, event: Event) -> str | None:
    """Return `REPEAT` if the previous step was also an empty call of the same conversation, or else `None`."""
    state, input_tokens = get_loop_state(task), event.input_tokens or 0
    previous_number, previous_input_tokens = state.get("empty_call", (-1, 0))
    state["empty_call"] = [task.step_count, input_tokens]
    # The input of a conversation does not shrink, unlike that of a batch of unrelated calls.
    if previous_number != task.step_count - 1:
        return None
    return REPEAT if input_tokens >= previous_input_tokens else PROGRESS


def classify_step(task: Task, event: Event, call_hash: bytes, result_hash: bytes) -> str:
    history = task.step_hashes
    if history.find(call_hash + result_hash) >= 0:
        if event.error:
            return REPEATED_ERROR
        return PROGRESS if event.items and not (event.result or event.digest) else REPEAT
    previous_class = chr(history[CLASS_OFFSET - ENTRY_SIZE]) if history else ""
    is_known_result = history.find(result_hash) >= 0
    if event.error:
        # A known call that returns a new error after a change, such as a test run after an edit.
        is_retest = previous_class in (PROGRESS, NEUTRAL) and not is_known_result and history.find(call_hash) >= 0
        return NEUTRAL if is_retest else ERROR
    if not is_known_result:
        return NEUTRAL if task.repeat_streak and _is_reasoning(task, event, call_hash) else PROGRESS
    if _is_state_result(event):
        if history[-ENTRY_SIZE:][RESULT_HASH] != result_hash:
            return REVISIT
        is_form_input = event.args and event.target and task.recent_steps.count(task.last_step[3]) == 1
        return PROGRESS if is_form_input else NEUTRAL
    if previous_class in (ERROR, REPEATED_ERROR) and task.get_recent_steps(2)[0][2] == task.last_step[2]:
        return PROGRESS  # a successful retry of the previous action
    if _follows_rereads(task) and has_plan_args(event):
        return NEUTRAL
    return _classify_by_wording(task, event, result_hash)


def get_loop_state(task: Task) -> dict[str, Any]:
    state: dict[str, Any] = task.memory.setdefault("loop", {})
    return state


def get_step_classes(task: Task) -> str:
    return task.step_hashes[CLASS_OFFSET::ENTRY_SIZE].decode()


def get_recent_hashes(task: Task, limit: int) -> list[bytes]:
    """Return the call and result hashes of the last `limit` steps, oldest first."""
    return _list_step_hashes(task.step_hashes[-ENTRY_SIZE * limit :])


def count_rereads(task: Task, event: Event, step_class: str) -> None:
    """Update the number of consecutive distinct calls that returned a full result again. `event` is the last entry."""
    if step_class == REPEAT and not event.url and has_full_result(event):
        state = get_loop_state(task)
        is_same_step = len(set(get_recent_hashes(task, 2))) == 1
        state["rereads"] = 1 if is_same_step else state.get("rereads", 0) + 1
    elif "loop" in task.memory:
        task.memory["loop"].pop("rereads", None)


def _is_model_call(event: Event) -> bool:
    return bool(event.model) and not (event.target or event.args or event.url)


def _is_reasoning(task: Task, event: Event, call_hash: bytes) -> bool:
    """Whether a new result that follows a repeat or an error is only the agent's own text: a plan or a summary."""
    if event.url or not event.result:
        return False
    if _is_model_call(event):
        return task.step_hashes[-ENTRY_SIZE:][CALL_HASH] != call_hash
    if not _follows_rereads(task):
        return False
    return has_prose_result(event) if task.step_hashes.find(call_hash) >= 0 else has_echoed_plan(event)


def _follows_rereads(task: Task) -> bool:
    return bool(task.memory.get("loop", {}).get("rereads", 0) >= _MIN_REREADS)


def _is_state_result(event: Event) -> bool:
    """Whether the result identifies a state, such as a page, and is not a short response common to many records."""
    if event.url:
        return has_full_result(event)
    return bool(event.digest) and (not event.args or len(event.result or "") >= MIN_FULL_RESULT_LENGTH)


def _classify_by_wording(task: Task, event: Event, result_hash: bytes) -> str:
    """Classify a new call with a known result: it is the next item of a batch, unless only its wording differs."""
    args = event.args if type(event.args) is dict else parse_step_args(event.args)
    free_text, identifiers = "", []
    for value in (event.target, *args.values()) if type(args) is dict else (event.target, args):
        if type(value) is str and " " in value:
            free_text += " " + value
        else:
            identifiers.append(value)
    if not free_text:
        return PROGRESS
    words = free_text[:_MAX_QUERY_LENGTH].encode().translate(_NORMALIZATION_TABLE).split()
    overlap = 0.0
    if event.result and len(free_text) < _MAX_QUERY_LENGTH:
        subject_hash = crc32(repr((event.action, event.url, sorted(map(repr, identifiers)))).encode() + result_hash)
        overlap = _update_word_overlap(task, subject_hash, words)
    if overlap == 1:
        return REPEAT
    if event.target and " " not in event.target:  # a write to a named target, such as a file edit
        return PROGRESS
    return NEUTRAL if overlap > 0.5 or sum(map(bytes.isalpha, words)) >= MIN_SENTENCE_WORDS else PROGRESS


def _update_word_overlap(task: Task, subject_hash: int, words: list[bytes]) -> float:
    """Record `words`, and return the fraction of them that earlier calls with the same `subject_hash` contained.

    Only 16-bit hashes are stored, so that the words cannot be recovered.
    """
    state, word_hashes = get_loop_state(task), {crc32(word) & 0xFFFF for word in words}
    known_hashes = state["words"] if state.get("subject") == subject_hash else []
    new_hashes = sorted(word_hashes.difference(known_hashes))
    state["subject"], state["words"] = subject_hash, (known_hashes + new_hashes)[-_MAX_WORD_HASHES:]
    return 1 - len(new_hashes) / len(word_hashes) if word_hashes else 0
