"""Finds sub-tasks that repeat each other, as when agents pass one message in a cycle."""

from xxhash import xxh32_intdigest

from haltwire.detection.detectors.step_classifier import (
    PROGRESS,
    get_loop_state,
    get_recent_hashes,
    get_step_classes,
)
from haltwire.detection.task import Task

_MAX_SIGNATURES = 32
_MAX_SIGNATURE_STEPS = 32


def update_tree_streak(root: Task, sub_task: Task) -> int | None:
    """Record the ended `sub_task`, and return how many consecutive sub-tasks have repeated an earlier one.

    Return `None` if `sub_task` has no steps to compare.
    """
    if not sub_task.step_hashes:
        return None
    signature = xxh32_intdigest(b"".join(get_recent_hashes(sub_task, _MAX_SIGNATURE_STEPS)))
    tree = get_loop_state(root).setdefault("tree", {"signatures": [], "streak": 0, "active_at": 0, "root_hash": 0})
    root_hash = xxh32_intdigest(root.step_hashes)
    has_root_progressed = root_hash != tree["root_hash"] and get_step_classes(root).endswith(PROGRESS)
    # Sub-tasks that overlap in time are a fan-out, whose workers may all make the same calls.
    is_sequential = sub_task.get_recent_steps(sub_task.step_count)[0][1] >= tree["active_at"]
    is_known = signature in tree["signatures"]
    tree["streak"] = tree["streak"] + 1 if is_known and is_sequential and not has_root_progressed else 0
    tree["active_at"], tree["root_hash"] = max(sub_task.ended_at, tree["active_at"]), root_hash
    if not is_known:
        tree["signatures"] = [*tree["signatures"][1 - _MAX_SIGNATURES :], signature]
    return int(tree["streak"])
