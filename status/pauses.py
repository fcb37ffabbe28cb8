"""Pauses: resumes that have an expiry.

Agents treat a pause as an ordinary resume. When it expires, the engine reissues the command with `REISSUE_SUFFIX`
appended to its id. A resume without an expiry is permanent, and ends the command and all of its reissues.
"""

from collections.abc import Iterator

from haltwire.common.commands import REISSUE_SUFFIX, CommandSet, has_expired
from haltwire.schemas.records import Command, to_datetime


def list_paused_commands(commands: CommandSet, now: float) -> list[tuple[Command, Command]]:
    """Return each command that is paused and has yet to be reissued, with its latest pause."""
    pauses = sorted(commands.pauses.values(), key=lambda pause: (pause.time, pause.id))
    permanent_resumes = _get_permanent_resumes(commands) if pauses else {}
    paused_by_id = {
        command.id: (command, pause)
        for pause in pauses
        if (command := commands.by_id.get(pause.lifts or ""))
        and not has_expired(command, now)
        and command.id.rstrip(REISSUE_SUFFIX) not in permanent_resumes
        and command.id + REISSUE_SUFFIX not in commands.by_id
    }
    return list(paused_by_id.values())


def get_reissued_commands(commands: CommandSet, now: float) -> Iterator[Command]:
    """Yield a reissue for each expired pause, and a resume for each reissue of a permanently resumed command."""
    for command, pause in list_paused_commands(commands, now):
        if has_expired(pause, now):
            yield command.model_copy(update={"id": command.id + REISSUE_SUFFIX, "time": to_datetime(now)})
    reissued_commands = [
        command for command_id, command in commands.by_id.items() if command_id.endswith(REISSUE_SUFFIX)
    ]
    permanent_resumes = _get_permanent_resumes(commands) if reissued_commands else {}
    for command in reissued_commands:
        if (resume := permanent_resumes.get(command.id.rstrip(REISSUE_SUFFIX))) and commands.is_active(command, now):
            yield command.build_resume(now, resume.reason, resume.author)


def _get_permanent_resumes(commands: CommandSet) -> dict[str, Command]:
    """Return the resumes without an expiry, by the original id of the command that they resume."""
    return {
        resume.lifts.rstrip(REISSUE_SUFFIX): resume
        for resume in commands.by_id.values()
        if resume.lifts and not resume.expires_at
    }
