"""Turns an operator request into the records to write and the result to return. No I/O."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, get_args

import msgspec

from haltwire.common.formatting import format_count, format_duration, format_scope
from haltwire.detection.fleet_messages import SPEND_PARTITION_KEY
from haltwire.detection.output import TASK_HALT_TTL_S
from haltwire.operations.duplicates import find_equal_command, find_equal_silence
from haltwire.operations.formatting import format_age
from haltwire.operations.limit_changes import LimitChange, build_resume, describe_allowance, validate_allowance
from haltwire.schemas import delivery_requests as delivery
from haltwire.schemas.api.history import HistoryEntry
from haltwire.schemas.api.requests import (
    AddSilenceRequest,
    ConfirmationRequiredError,
    ExpireSilenceRequest,
    HaltRequest,
    NotFoundError,
    NudgeRequest,
    OperationResult,
    OperatorRequest,
    RaiseLimitRequest,
    ResolveAlertRequest,
    ResumeRequest,
)
from haltwire.schemas.config import Config
from haltwire.schemas.delivery_requests import MAX_SILENCES
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.matchers import matches_all, parse_matchers
from haltwire.schemas.records import Command, Severity, derive_id, to_datetime
from haltwire.schemas.status_records import AlertStatus, Silence
from haltwire.status.action_history import build_command_entry
from haltwire.status.alert_explanations import AlertExplainer
from haltwire.status.id_prefixes import resolve_id
from haltwire.status.pauses import list_paused_commands
from haltwire.status.store import StatusStore
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.runtime.envelopes import (
    OPERATOR_SOURCE,
    Envelope,
    OperatorMessage,
    SequencedMessage,
    encode_msgpack,
)
from haltwire.streams.runtime.serialization import OPERATOR_ENVELOPE_VERSION, encode_json

_MAX_LISTED_COMMANDS = 20
_MAX_SUGGESTED_COMMANDS = 5
_MAX_TOTAL_PAUSE_S = 23 * 3600
"""A command is deleted a day after its first pause began."""

type _NonCommandRequest = RaiseLimitRequest | AddSilenceRequest | ExpireSilenceRequest | ResolveAlertRequest


class PlannedWrite(NamedTuple):
    topic: str
    key: str | None
    """A record without a key is written to partition 0."""
    value: bytes


@dataclass
class Plan:
    writes: list[PlannedWrite]
    result: OperationResult
    history: Sequence[HistoryEntry] = ()
    is_applied: Callable[[], bool] = lambda: True
    """Whether the status store reflects the writes."""


def plan_request(request: OperatorRequest, store: StatusStore, config: Config, now: float) -> Plan:
    """Raises `HaltwireError`, which for a fleet-wide `request` without `confirm` is `ConfirmationRequiredError`."""
    planner = _Planner(store, config, now)
    match request:
        case HaltRequest():
            return planner.plan_halt(request)
        case NudgeRequest():
            return planner.plan_nudge(request)
        case ResumeRequest():
            return planner.plan_resume(request)
        case RaiseLimitRequest():
            return planner.plan_raise_limit(request)
        case AddSilenceRequest():
            return planner.plan_add_silence(request)
        case ExpireSilenceRequest():
            return planner.plan_expire_silence(request)
        case ResolveAlertRequest():
            return planner.plan_resolve_alert(request)
    raise TypeError(f"unsupported request type {type(request).__name__}")


class _Planner:
    def __init__(self, store: StatusStore, config: Config, now: float) -> None:
        self._store, self._config, self._now = store, config, now
        self._topics = TopicCatalog(config.kafka)

    def plan_halt(self, request: HaltRequest) -> Plan:
        effect = "keeps every agent from starting a task" if request.drain else "stops every running task"
        _require_confirmation(request, not request.scope, f"This {effect}, in the whole fleet.")
        duration = request.duration or (TASK_HALT_TTL_S if request.scope_type == "task" else None)
        command = Command(
            command="drain" if request.drain else "halt",
            id=_generate_id(request),
            scope=request.scope,
            time=to_datetime(self._now),
            reason=request.reason,
            author=request.author,
            expires_at=to_datetime(self._now + duration) if duration else None,
        )
        expiry_text = f"for {format_duration(duration)}" if duration else "until it is resumed"
        return self._plan_new_command(command, f"is active {expiry_text}")

    def plan_nudge(self, request: NudgeRequest) -> Plan:
        _require_confirmation(request, not request.scope, "This sends the message to every task, in the whole fleet.")
        command = Command(
            command="nudge",
            id=_generate_id(request),
            scope=request.scope,
            time=to_datetime(self._now),
            reason=request.reason or " ".join(request.message.split()),
            author=request.author,
            expires_at=to_datetime(self._now + request.duration),
            message=request.message,
        )
        return self._plan_new_command(
            command, f"is active for {format_duration(request.duration)}, and each task receives it once"
        )

    def plan_resume(self, request: ResumeRequest) -> Plan:
        active_commands = self._store.commands.list_active(self._now)
        # A paused command can be resumed permanently, or paused until another time.
        pauses = list_paused_commands(self._store.commands, self._now)
        resumable = active_commands + [command for command, _ in pauses]
        selected = _select_commands(request, {command.id: command for command in resumable})
        description = (
            f"the {_format_command(selected[0])}" if len(selected) == 1 else format_count(len(selected), "command")
        )
        is_fleet_wide = request.all or not all(command.scope for command in selected)
        validate_allowance(request, selected)
        allowance_text = describe_allowance(request, selected)
        _require_confirmation(request, is_fleet_wide, f"This resumes {description}.{allowance_text}")
        resumes = [build_resume(command, request, self._now) for command in selected]
        if request.duration:
            self._validate_pause(selected, request.duration)
            updates = {"expires_at": to_datetime(self._now + request.duration)}
            resumes = [item.model_copy(update=updates | {"id": _generate_id(request, item.id)}) for item in resumes]
            description += f" for {format_duration(request.duration)}"
        resumed_ids = {command.id for command in selected}
        remaining = sorted(
            (command for command in active_commands if command.id not in resumed_ids),
            key=lambda command: len(command.scope) > 0,
        )
        remaining_text = (
            f"Still active: {format_count(len(remaining), 'command')}." if remaining else "No command is active now."
        )
        message = f"Resumed {description}.{allowance_text} {remaining_text}"
        return self._plan_commands(
            OperationResult(message=message, commands=resumes, standing=remaining[:_MAX_LISTED_COMMANDS])
        )

    def plan_raise_limit(self, request: RaiseLimitRequest) -> Plan:
        change = LimitChange(request, self._store, self._config)
        verb, past_tense = ("lowers", "Lowered") if change.is_lowering else ("raises", "Raised")
        description = change.describe_change()
        _require_confirmation(request, change.is_fleet_wide, f"This {verb} {description}, for the whole fleet.")
        envelope = _encode_operator_message(SequencedMessage(change.build_message(self._now)))
        result = OperationResult(message=f"{past_tense} {description}.{change.describe_effect()}")
        entry = self._build_entry(request, f"{past_tense} {description}", request.scope, budget=request.budget)
        write = PlannedWrite(self._topics.fleet, SPEND_PARTITION_KEY, envelope)
        return Plan([write], result, [entry], change.is_applied)

    def plan_add_silence(self, request: AddSilenceRequest) -> Plan:
        matchers = parse_matchers(request.matchers)
        if matches_all(matchers, {}):
            raise HaltwireError(
                'a silence requires a matcher that does not match an empty label, like alertname="loop"'
            )
        silences = self._store.get_all(Silence).values()
        if sum(silence.get_state(self._now) != "expired" for silence in silences) >= MAX_SILENCES:
            raise HaltwireError(f"the limit of {MAX_SILENCES:,} unexpired silences has been reached; expire some first")
        is_fleet_wide = all(
            matches_all(matchers, {"alertname": "any", "severity": severity}) for severity in get_args(Severity)
        )
        _require_confirmation(request, is_fleet_wide, "This silences every alert of the whole fleet.")
        start_time = self._now + request.starts_in
        silence = Silence(
            id=_generate_id(request),
            matchers=request.matchers,
            starts_at=to_datetime(start_time),
            ends_at=to_datetime(start_time + max(request.duration, 1)),
            author=request.author,
            reason=request.reason,
        )
        if earlier := find_equal_silence(silence, silences, self._now):
            message = f"This silence was already added, so nothing was done. Its id is {earlier.id}."
            return Plan([], OperationResult(message=message, silence=earlier))
        start_text = f", starting in {format_duration(request.starts_in)}" if request.starts_in else ""
        summary = f"Silenced {', '.join(map(str, matchers))} for {format_duration(request.duration)}{start_text}"
        result = OperationResult(message=f"{summary}. Its id is {silence.id}.", silence=silence)
        entry = self._build_entry(request, summary, _get_silence_scope(silence)).model_copy(update={"id": silence.id})
        return self._plan_delivery_request(silence, result, entry, lambda: silence.id in self._store.get_all(Silence))

    def plan_expire_silence(self, request: ExpireSilenceRequest) -> Plan:
        silence_id = resolve_id(request.id, self._store.get_all(Silence), "silence")

        def is_expired() -> bool:
            silence = self._store.get_all(Silence).get(silence_id)
            return silence is None or silence.get_state(self._now) == "expired"

        if is_expired():
            raise HaltwireError(f"silence {silence_id} has already expired")
        delivery_request = delivery.ExpireSilence(id=silence_id, author=request.author)
        silence = self._store.get_all(Silence)[silence_id]
        summary = f"Ended the silence of {', '.join(map(str, parse_matchers(silence.matchers)))}"
        entry = self._build_entry(request, summary, _get_silence_scope(silence), subject_id=silence_id)
        result = OperationResult(message=f"Ended the silence {silence_id}.")
        return self._plan_delivery_request(delivery_request, result, entry, is_expired)

    def plan_resolve_alert(self, request: ResolveAlertRequest) -> Plan:
        alerts = self._store.alerts.by_fingerprint
        fingerprint = resolve_id(request.fingerprint, alerts, "alert")
        summary = alerts[fingerprint]
        if summary.state != "firing":
            state_text = (
                "is already resolved" if summary.state == "resolved" else "is a one-time notification and is not firing"
            )
            raise HaltwireError(f"alert {fingerprint} {state_text}")
        delivery_request = delivery.ResolveAlert(fingerprint=fingerprint, author=request.author, reason=request.reason)
        description = f"Resolved the {summary.alert.name} alert {fingerprint}"
        entry = self._build_entry(request, description, summary.get_labels(), subject_id=fingerprint)
        result = OperationResult(message=f"{description}.{self._describe_open_incidents(fingerprint)}")
        return self._plan_delivery_request(
            delivery_request, result, entry, lambda: fingerprint not in alerts or alerts[fingerprint].state != "firing"
        )

    def _describe_open_incidents(self, fingerprint: str) -> str:
        status = self._store.get_record(AlertStatus, fingerprint)
        receivers = AlertExplainer(self._store, self._config, self._now).list_shared_incidents(status) if status else []
        return "".join(f" Its incident at {name} stays open: other alerts in it are firing." for name in receivers)

    def _validate_pause(self, commands: list[Command], duration: float) -> None:
        for command in commands:
            first_pause = next(iter(self._store.commands.list_resumes(command.id)), None)
            if first_pause and self._now + duration > first_pause.time.timestamp() + _MAX_TOTAL_PAUSE_S:
                raise HaltwireError(
                    f"a command can stay paused for at most {format_duration(_MAX_TOTAL_PAUSE_S)} in all; "
                    "choose a shorter duration, or resume it permanently"
                )

    def _build_entry(
        self, request: _NonCommandRequest, summary: str, scope: dict[str, str], **fields: str
    ) -> HistoryEntry:
        request_fields = {"action": request.action, "author": request.author, "reason": request.reason}
        entry_fields = {"id": _generate_id(request), "time": to_datetime(self._now), "summary": summary, "scope": scope}
        return HistoryEntry.model_validate(request_fields | entry_fields | fields)

    def _plan_new_command(self, command: Command, predicate: str) -> Plan:
        commands = self._store.commands
        if earlier := find_equal_command(command, commands, self._now):
            state = "is active" if commands.is_active(earlier, self._now) else "has since ended"
            age = format_age(earlier.time, self._now)
            message = f"The same {_format_command(earlier)} was given {age} and {state}, so nothing was done."
            return Plan([], OperationResult(message=f"{message} Its id is {earlier.id}.", commands=[earlier]))
        message = f"The {_format_command(command)} {predicate}. Its id is {command.id}."
        return self._plan_commands(OperationResult(message=message, commands=[command]))

    def _plan_commands(self, result: OperationResult) -> Plan:
        writes = [
            PlannedWrite(self._topics.control, command.id, command.model_dump_json(exclude_none=True).encode())
            for command in result.commands
        ]
        return Plan(writes, result, [build_command_entry(command, self._store.commands) for command in result.commands])

    def _plan_delivery_request(
        self,
        request: delivery.DeliveryRequest,
        result: OperationResult,
        entry: HistoryEntry,
        is_applied: Callable[[], bool],
    ) -> Plan:
        envelope = _encode_operator_message(OperatorMessage(msgspec.Raw(request.model_dump_json())))
        return Plan([PlannedWrite(self._topics.delivery, None, envelope)], result, [entry], is_applied)


def _select_commands(request: ResumeRequest, commands: Mapping[str, Command]) -> list[Command]:
    if request.ids:
        command_ids = dict.fromkeys(resolve_id(prefix, commands, "active command") for prefix in request.ids)
        return [commands[command_id] for command_id in command_ids]
    if selected := [command for command in commands.values() if request.all or command.scope == request.scope]:
        return selected
    if not commands:
        raise NotFoundError("there is no active command to resume")
    suggestions = [
        f"{command.id} ({_format_command(command)})" for command in islice(commands.values(), _MAX_SUGGESTED_COMMANDS)
    ]
    if omitted_count := len(commands) - len(suggestions):
        suggestions.append(f"and {omitted_count:,} more")
    raise NotFoundError(
        f"no command has exactly the scope {format_scope(request.scope)}. "
        f"Use the id or scope of an active command: {'; '.join(suggestions)}"
    )


def _require_confirmation(request: OperatorRequest, is_fleet_wide: bool, effect: str) -> None:
    if is_fleet_wide and not request.confirm:
        raise ConfirmationRequiredError(effect)


def _format_command(command: Command) -> str:
    return f"{command.command} of {format_scope(command.scope)}"


def _get_silence_scope(silence: Silence) -> dict[str, str]:
    return {matcher.name: matcher.value for matcher in parse_matchers(silence.matchers) if matcher.operator == "="}


def _generate_id(request: OperatorRequest, subject_id: str = "") -> str:
    """A retry of a request with a `request_id` gets the same id, even on a worker that has not seen the first."""
    if request.request_id is None:
        return secrets.token_hex(8)
    fields = request.model_dump(mode="json", exclude={"confirm", "check_match", "deadline"})
    return derive_id(request.action, fields, subject_id)


def _encode_operator_message(message: SequencedMessage | OperatorMessage) -> bytes:
    return encode_msgpack(Envelope(OPERATOR_SOURCE, [encode_json(message)], version=OPERATOR_ENVELOPE_VERSION))
