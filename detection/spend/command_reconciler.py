"""Compares the commands that budgets have issued with the control topic, and writes the difference."""

import math
from typing import Any

from haltwire.common.money import NANO_PER_USD
from haltwire.detection.detector import DetectionContext
from haltwire.detection.spend.limits import UNLIMITED, Amount, Limits
from haltwire.schemas.records import ENGINE_AUTHOR, Command
from haltwire.state.cache import BoundedDict

_RECONCILE_INTERVAL_S, _MAX_IDLE_INTERVAL_S = 1, 10
_RECONCILED_COMMANDS_PER_S = 10_000
"""Bounds the share of CPU time. While the topic is unchanged, the rate is a tenth of this."""
_REWRITE_DELAY_S = 5
"""The time for a written command to be read back. After it, a command that is absent has been lost."""
ORPHAN_DELAY_S = 30
"""How long a budget's command may be active with no state. After a crash, reprocessing restores the state."""
_MAX_TRACKED_WRITES = 200_000


class CommandReconciler:
    def __init__(self, context: DetectionContext) -> None:
        self._commands, self._output = context.commands, context.output
        self._written_at = BoundedDict[str, float](_MAX_TRACKED_WRITES)
        self._version, self._reconciled_at = -1, -math.inf
        self._orphaned_since: dict[str, float] = {}

    def is_due(self, now: float) -> bool:
        """Whether to reconcile all commands now: the topic has changed, or a write may have been lost."""
        interval_s = len(self._commands.by_id) / _RECONCILED_COMMANDS_PER_S
        if self._commands.version == self._version:
            interval_s = max(_RECONCILE_INTERVAL_S, interval_s, min(10 * interval_s, _MAX_IDLE_INTERVAL_S))
        if now < self._reconciled_at + interval_s:
            return False
        self._version, self._reconciled_at = self._commands.version, now
        return True

    def find_resume(self, command_id: str) -> Command | None:
        """Return the command's permanent resume. A budget's own, which has `budget` set, takes precedence."""
        resumes = [resume for resume in self._commands.list_resumes(command_id) if not resume.expires_at]
        return max(reversed(resumes), key=lambda resume: resume.budget is not None, default=None)

    def is_id_available(self, command: Command) -> bool:
        """An id is derived from its cause, so an earlier owner or configuration may have used it already."""
        resume, existing = self.find_resume(command.id), self._commands.by_id.get(command.id, command)
        has_same_effect = (existing.command, existing.expires_at) == (command.command, command.expires_at)
        return has_same_effect and not (resume and resume.budget is not None)

    def issue_command(self, command: Command, now: float) -> Command:
        """Write `command`, unless the topic already has its id. Returns the command that agents see."""
        if existing := self._commands.by_id.get(command.id):
            return existing
        self._output.records.append(command)
        self._written_at.put(command.id, now)
        return command

    def rewrite_if_missing(self, command: Command, now: float) -> None:
        is_missing = command.id not in self._commands.by_id
        if is_missing and now >= self._written_at.get(command.id, command.time.timestamp()) + _REWRITE_DELAY_S:
            self.issue_command(command, now)

    def withdraw_command(self, command: Command, budget: str, time: float, reason: str, author: str = "") -> None:
        resume = command.build_resume(time, reason, author or ENGINE_AUTHOR)
        self._output.records.append(resume.model_copy(update={"budget": budget}))

    def withdraw_orphans(self, orphans: list[Command], now: float, is_lagging: bool) -> None:
        """Resume the active commands that have had no state for `ORPHAN_DELAY_S`.

        A crash between a command and the next checkpoint leaves it so, if the configuration has changed meanwhile.
        """
        previous = {} if is_lagging else self._orphaned_since
        self._orphaned_since = {command.id: previous.get(command.id, now) for command in orphans}
        for command in orphans:
            if now >= self._orphaned_since[command.id] + ORPHAN_DELAY_S:
                self._orphaned_since[command.id] = now
                self.withdraw_command(command, command.budget or "", now, "No budget requires it any longer")


def build_allowance_fields(limits: Limits) -> dict[str, Any]:
    """Return the fields by which a budget's command states what a resume allows by default."""
    nano_usd, tokens = limits.resume_allowance
    return {
        "allow_usd": nano_usd / NANO_PER_USD if nano_usd < math.inf else None,
        "allow_tokens": tokens if tokens < math.inf else None,
    }


def compute_resumed_limit(resume: Command, spend: Amount, limits: Limits) -> Amount:
    """Return the limit after an operator's `resume`: the spend so far plus the allowance, and never a lower one."""
    if resume.no_limit:
        return UNLIMITED
    allowance = Amount(
        limits.resume_allowance.nano_usd if resume.allow_usd is None else _convert_to_nano(resume.allow_usd),
        limits.resume_allowance.tokens if resume.allow_tokens is None else resume.allow_tokens,
    )
    amounts = zip(limits.limit, spend, allowance, strict=True)
    # A unit that has no limit is not raised, so that one which is configured later applies.
    return Amount(*(max(limit, spent + more) if limit < math.inf else 0 for limit, spent, more in amounts))


def _convert_to_nano(usd: float) -> int:
    """Anyone who can write to the control topic sets `usd`, so it may be infinite or NaN."""
    return round(usd * NANO_PER_USD) if 0 <= usd <= 1e9 else 0
