"""Announces an operator's fleet-wide command as the alert `operator_command`, so that it can be routed."""

from collections.abc import Iterator

from haltwire.common.commands import REISSUE_SUFFIX, CommandSet
from haltwire.common.formatting import PAST_TENSE_BY_COMMAND, format_duration
from haltwire.schemas.records import ENGINE_AUTHOR, Alert, Command, derive_id

ALERT_NAME = "operator_command"
_MAX_AGE_S = 3600
"""A command that was given while no worker ran is announced only if it is this recent."""


def build_command_alerts(commands: CommandSet, now: float) -> Iterator[Alert]:
    """Each alert's id is derived from its command's, so the caller can drop those that it has already seen."""
    for command in [command for command in commands.by_id.values() if not command.scope]:
        is_from_operator = command.author != ENGINE_AUTHOR and not command.id.endswith(REISSUE_SUFFIX)
        if is_from_operator and command.time.timestamp() > now - _MAX_AGE_S:
            yield _build_alert(command)


def _build_alert(command: Command) -> Alert:
    duration_s = (command.expires_at - command.time).total_seconds() if command.expires_at else 0
    period_text = f" for {format_duration(duration_s)}" if duration_s and command.command != "nudge" else ""
    verb = PAST_TENSE_BY_COMMAND[command.command]
    return Alert(
        id=derive_id(ALERT_NAME, command.id),
        name=ALERT_NAME,
        severity="info",
        time=command.time,
        starts_at=command.time,
        fingerprint=derive_id(ALERT_NAME, command.id, "fingerprint"),
        labels={"command": command.command, "author": command.author},
        summary=f"{command.author} {verb} the whole fleet{period_text}: {command.reason}",
        evidence={"command_id": command.id},
        resolves=False,
        repeats=False,
    )
