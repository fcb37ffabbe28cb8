"""Formats status values as text, for both the web console and the command line."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from haltwire.common.formatting import format_count, format_duration, format_scope
from haltwire.common.money import format_amount
from haltwire.detection.spend.ledger import NOT_STORED, is_masked
from haltwire.schemas.api.responses import ActiveCommand, AlertDetail, AlertGroup
from haltwire.schemas.api.tasks import MissingPartitions, TaskSummary
from haltwire.schemas.records import Command
from haltwire.schemas.status_records import BudgetStatus, Silence
from haltwire.status.action_history import format_allowed_amounts

_IDLE_THRESHOLD_S = 60
_MAX_LISTED_SENDERS = 5
_STRUCTURED_EVIDENCE_KEYS = {"steps", "tasks", "top_spenders"}


def format_interval(seconds: float) -> str:
    """Round down to whole minutes from 60 s, so that an idle page does not change at every refresh."""
    return format_duration(max(0, seconds) if seconds < 60 else seconds // 60 * 60)


def format_age(time: datetime, now: float) -> str:
    return f"{format_interval(now - time.timestamp())} ago"


def format_expiry(command: Command, now: float) -> str:
    if not command.expires_at:
        return "until resumed"
    return f"ends in {format_interval(command.expires_at.timestamp() - now)}"


def format_acknowledgements(entry: ActiveCommand, now: float) -> str:
    if entry.paused_until:
        return f"Paused: resumed for another {format_interval(entry.paused_until.timestamp() - now)}"
    if not entry.acknowledged:
        return "Its task is not running" if entry.is_task_running is False else "No acknowledgement yet"
    listed_senders = entry.senders[:_MAX_LISTED_SENDERS]
    suffix = (
        f" and {entry.acknowledged - len(listed_senders):,} more" if entry.acknowledged > len(listed_senders) else ""
    )
    suffix += "; its task is no longer running" if entry.is_task_running is False else ""
    return f"Acknowledged by {', '.join(listed_senders)}{suffix}"


def format_missing_partitions(missing: list[MissingPartitions]) -> str:
    """Return a sentence for each reason, such as `Tasks of partitions 0, 2 are missing: …`."""
    sentences = []
    for item in missing:
        noun = "partition" if len(item.partitions) == 1 else "partitions"
        subject = f"Tasks of {noun} {', '.join(map(str, item.partitions))}" if item.partitions else "All tasks"
        sentences.append(f"{subject} are missing: {item.reason}.")
    return " ".join(sentences)


def format_task_state(task: TaskSummary) -> str:
    return (task.outcome or "ended") if task.state == "ended" else task.state


def format_task_duration(task: TaskSummary, now: float) -> str:
    return format_interval((task.ended_at.timestamp() if task.ended_at else now) - task.started_at.timestamp())


def format_task_cost(detail: AlertDetail) -> str | None:
    """Return the latest known cost of the alert's task, and the time to which it applies."""
    if task := detail.task:
        return f"{format_amount(task.cost_usd)} {'in total' if task.ended_at else 'so far'}"
    alert, resolution = detail.status.alert, detail.status.resolution
    if "task_id" not in alert.labels:
        return None
    if resolution and "spent_usd" in (evidence := resolution.evidence):
        return f"{format_amount(evidence['spent_usd'])} {'in total' if 'outcome' in evidence else 'when it resolved'}"
    spent_usd = alert.evidence.get("spent_usd")
    return None if spent_usd is None else f"{format_amount(spent_usd)} when the alert fired"


def format_budget_spend(budget: BudgetStatus) -> str:
    """Format the amount spent, with enough digits to differ from a limit that it exceeds."""
    text = format_amount(budget.spent_usd)
    if budget.overshoot_usd and text == format_amount(budget.limit_usd or 0):
        text = _format_exact_amount(budget.spent_usd)
    return f"about {text}" if budget.incomplete else text


def format_silence_period(silence: Silence, now: float) -> str:
    match silence.get_state(now):
        case "pending":
            return f"starts in {format_interval(silence.starts_at.timestamp() - now)}"
        case "active":
            return f"ends in {format_interval(silence.ends_at.timestamp() - now)}"
    return f"ended {format_age(silence.ends_at, now)}" + (f" by {silence.expired_by}" if silence.expired_by else "")


def format_group_size(group: AlertGroup) -> str:
    sites_suffix = f" on {format_count(group.sites, 'site')}" if group.sites > 1 else ""
    muted_suffix = f", {group.muted:,} muted" if group.muted else ""
    return f"{group.count:,} open{sites_suffix}{muted_suffix}"


def get_budget_level(budget: BudgetStatus) -> str:
    if budget.is_exceeded:
        return "critical"
    thresholds = ((budget.spent_usd, budget.warn_usd), (budget.spent_tokens, budget.warn_tokens))
    is_warned = any(threshold is not None and spend > threshold for spend, threshold in thresholds)
    return "warning" if is_warned or budget.no_limit else "ok"


def format_budget_scope(budget: BudgetStatus) -> str:
    """Return the text that follows the budget's name. It is empty for a budget of the whole fleet."""
    scope = {name: value for name, value in budget.scope.items() if value not in ("", NOT_STORED)}
    texts = [format_scope(scope)] if scope else []
    for missing_value, template in (("", "unlabelled (no {})"), (NOT_STORED, "not counted (before {} was stored)")):
        if names := [name for name, value in budget.scope.items() if value == missing_value]:
            texts.append(template.format(" or ".join(names)))
    if any(map(is_masked, scope.values())):
        texts.append("masked, so not limited")
    return ", ".join(texts)


def format_limit(budget: BudgetStatus) -> str:
    """Return the text that follows the amount spent, such as `of $50.00 today`."""
    period = "today" if budget.per == "day" else f"this {budget.per}"
    if budget.no_limit:
        return f"{period}, limit removed by {budget.raised_by}"
    if budget.limit_usd is not None:
        text = f"of {format_amount(budget.limit_usd)} {period}"
    else:
        text = period if budget.warn_usd is None else f"{period}, warns at {format_amount(budget.warn_usd)}"
    if budget.limit_tokens is not None:
        text += f", {budget.spent_tokens:,} of {format_count(budget.limit_tokens, 'token')}"
    elif budget.warn_tokens is not None:
        text += f", {format_count(budget.spent_tokens, 'token')}, warns at {budget.warn_tokens:,}"
    return text + (f", raised by {budget.raised_by}" if budget.raised_by else "")


def format_allowance(command: Command) -> str:
    """Format what a resume allows, or what the resume of a budget's command allows by default."""
    return format_allowed_amounts(command) or "a tenth of its limit"


def format_spend_rate(budget: BudgetStatus, now: float) -> str:
    hourly_rate, idle_s = budget.rate_usd_per_hour, now - budget.history[-1][0] if budget.history else 0
    overshoot_text = (format_amount if budget.overshoot_usd >= 0.0001 else _format_exact_amount)(budget.overshoot_usd)
    overshoot_prefix = f"{overshoot_text} over the limit · " if budget.overshoot_usd else ""
    if idle_s > _IDLE_THRESHOLD_S:
        return f"{overshoot_prefix}nothing spent for {format_interval(idle_s)}"
    if budget.is_exceeded or not hourly_rate or budget.limit_usd is None:
        return f"{overshoot_prefix}{format_amount(hourly_rate)} an hour"
    time_to_limit_s = (budget.limit_usd - budget.spent_usd) / hourly_rate * 3600
    if now + time_to_limit_s >= budget.ends_at.timestamp():
        return f"{format_amount(hourly_rate)} an hour · lasts the {budget.per}"
    return f"{format_amount(hourly_rate)} an hour · reaches the limit in {format_interval(time_to_limit_s)}"


def format_evidence(evidence: Mapping[str, Any]) -> dict[str, str]:
    """Return the evidence as text by display name, without the keys that are rendered as lists or tables."""
    fields = {
        name: value for name, value in evidence.items() if name not in _STRUCTURED_EVIDENCE_KEYS and value is not None
    }
    return {
        name.replace("_usd", "").replace("_", " ").capitalize(): _format_evidence_value(name, fields[name])
        for name in fields
    }


def _format_exact_amount(amount_usd: float) -> str:
    return f"${amount_usd:,.9f}".rstrip("0")


def _format_evidence_value(name: str, value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return format_amount(value) if "_usd" in name else f"{round(value, 3):,}"
        case list():
            return ", ".join(_format_evidence_value(name, item) for item in value)
        case dict():
            return ", ".join(
                f"{key.replace('_', ' ')}: {_format_evidence_value(key, item)}" for key, item in value.items()
            )
    return str(value)
