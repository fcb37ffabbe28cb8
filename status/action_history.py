"""Describes commands as history entries, for both operators' requests and the engine's own commands."""

from haltwire.common.commands import REISSUE_SUFFIX, CommandSet
from haltwire.common.formatting import PAST_TENSE_BY_COMMAND, format_count, format_duration, format_scope
from haltwire.common.money import format_amount
from haltwire.schemas.api.history import HistoryEntry
from haltwire.schemas.records import ENGINE_AUTHOR, Command


def build_command_entry(command: Command, commands: CommandSet) -> HistoryEntry:
    """`commands` provides the command that a resume cancels."""
    resumed = commands.by_id.get(command.lifts or "")
    is_reissue = command.id.endswith(REISSUE_SUFFIX)
    return HistoryEntry(
        id=command.id,
        time=command.time,
        action=command.command,
        author=ENGINE_AUTHOR if is_reissue else command.author,
        summary=_describe_resume(command, resumed) if command.command == "resume" else _describe_command(command),
        reason=command.reason,
        scope=command.scope,
        subject_id=command.lifts,
        budget=command.budget or (resumed.budget if resumed else None) or None,
    )


def build_engine_entry(command: Command, commands: CommandSet) -> HistoryEntry:
    """The engine also resumes in an operator's name, as after a raised limit. That name is not verified again."""
    entry = build_command_entry(command, commands)
    return entry.model_copy(update={"is_author_verified": entry.author == ENGINE_AUTHOR})


def format_allowed_amounts(command: Command) -> str:
    """For example, `$5.00 or 1,000 tokens`. Empty if `command` has no allowance."""
    texts = [] if command.allow_usd is None else [format_amount(command.allow_usd)]
    texts += [] if command.allow_tokens is None else [format_count(command.allow_tokens, "token")]
    return " or ".join(texts)


def _describe_command(command: Command) -> str:
    text = f"{PAST_TENSE_BY_COMMAND[command.command].capitalize()} {format_scope(command.scope)}"
    if command.id.endswith(REISSUE_SUFFIX):
        return f"{text} again, at the end of its pause"
    if command.command == "nudge":
        return f"{text}: {command.message}" if command.message and command.message != command.reason else text
    return text + _format_period(command)


def _describe_resume(resume: Command, resumed: Command | None) -> str:
    subject = f"the {resumed.command} of {format_scope(resume.scope)}" if resumed else format_scope(resume.scope)
    text = f"Resumed {subject}{_format_period(resume)}"
    if resume.no_limit:
        return f"{text}, and removed its limit"
    allowance_text = format_allowed_amounts(resume)
    return f"{text}, allowing {allowance_text} more" if allowance_text else text


def _format_period(command: Command) -> str:
    return f" for {format_duration((command.expires_at - command.time).total_seconds())}" if command.expires_at else ""
