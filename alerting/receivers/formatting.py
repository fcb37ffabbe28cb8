"""Notification content as plain text of bounded length, shared by all human-readable integrations."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any
from urllib.parse import quote

from haltwire.alerting.messages import SEVERITY_RANK, Message
from haltwire.common.formatting import PAST_TENSE_BY_COMMAND, format_count, truncate_text
from haltwire.common.money import format_amount
from haltwire.schemas.matchers import get_matcher_labels
from haltwire.schemas.records import Alert
from haltwire.schemas.settings.routing import PLACEHOLDER, Routing

MAX_LINK_LENGTH = 1000
MAX_STEPS = 6

# Whitespace, control characters, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")
_LEADING_LABELS = ("task_id", "task_type", "site", "agent")


def format_single_line(text: object, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` characters."""
    return truncate_text(_UNPRINTABLE.sub(" ", str(text)).strip(), max_length)


def get_primary_alerts(message: Message) -> list[Alert]:
    """Return the resolved alerts of a resolved message, and otherwise the firing alerts."""
    return message.resolved if message.status == "resolved" else message.firing


def format_title(message: Message, label_values: Iterable[str] | None = None) -> str:
    """For example, `Warning: loop · price · 12 tasks`. `label_values` overrides the group's label values."""
    alerts = get_primary_alerts(message)
    names = [name for name, _ in Counter(alert.name for alert in alerts).most_common()]
    names_text = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    tasks = {task for alert in alerts if (task := alert.labels.get("task_id") or alert.labels.get("root_id"))}
    alert_count_text = format_count(len(alerts), "alert") if len(alerts) > 1 else ""
    count_text = format_count(len(tasks), "task") if tasks else alert_count_text
    values = [
        format_single_line(value, 40)
        for value in islice(list_group_values(message) if label_values is None else label_values, 3)
    ]
    state = "resolved" if message.status == "resolved" else message.severity
    parts = [format_single_line(names_text, 60), *values, count_text, _format_command_counts(alerts)]
    return f"{state.capitalize()}: " + " · ".join(filter(None, parts))


def format_summary(alert: Alert, max_length: int) -> str:
    """Return the summary as one line of at most `max_length` characters, followed by the actions and the cost."""
    return append_actions(format_single_line(alert.summary, max_length) or alert.name, alert)


def append_actions(summary: str, alert: Alert) -> str:
    """Append, for example, `haltwire nudged and then halted the task. Outcome: halted. Cost: $0.42.`"""
    is_task_alert, sentences = "task_id" in alert.labels, []
    if commands := alert.evidence.get("commands"):
        subject = "the task" if is_task_alert else "its scope" if "budget" in alert.labels else "the latest task"
        verbs = " and then ".join(PAST_TENSE_BY_COMMAND[command] for command in commands)
        sentences.append(f"haltwire {verbs} {subject}.")
    if is_task_alert:
        spent_usd, outcome = alert.evidence.get("spent_usd"), alert.evidence.get("outcome")
        cost_text = spent_usd and format_amount(spent_usd)
        if outcome and alert.status == "resolved":
            sentences.append(f"Outcome: {outcome}." + (f" Cost: {cost_text}." if cost_text else ""))
        elif cost_text:
            sentences.append(f"Cost so far: {cost_text}.")
    return " ".join([summary.removesuffix(".") + ".", *sentences]) if sentences else summary


def list_group_values(message: Message) -> list[str]:
    return [value for name, value in message.labels.items() if name not in ("alertname", "severity")]


def format_counts(message: Message) -> str:
    """For example, `2 new, 10 still firing, 1 resolved`."""
    counts = {
        "new": len(message.new),
        "still firing": len(message.ongoing),
        "resolved": len(message.resolved) - len(message.transient_alerts),
        "fired and resolved since the last message": len(message.transient_alerts),
    }
    text = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    return text + (f", in {len(message.group_keys):,} groups" if len(message.group_keys) > 1 else "")


def select_sample_alerts(message: Message, max_count: int) -> list[Alert]:
    """Sample the message's changed alerts: one per alert name first, then by severity, then newest first."""
    candidates = message.new or message.resolved or message.ongoing
    ranked = sorted(candidates, key=lambda alert: SEVERITY_RANK[alert.severity])[::-1]
    first_by_name = {alert.name: alert for alert in reversed(ranked)}
    return sorted(ranked, key=lambda alert: first_by_name[alert.name] is not alert)[:max_count]


def format_label_line(alert: Alert) -> str:
    names = dict.fromkeys([*_LEADING_LABELS, *alert.labels])
    pairs = (
        f"{format_single_line(name, 40)}: {format_single_line(alert.labels[name], 60)}"
        for name in names
        if alert.labels.get(name)
    )
    # The evidence of a multi-task alert lists only a sample of its tasks, so it gives no task count.
    sample_task_ids = [] if "task_id" in alert.labels else alert.evidence.get("tasks", [])[-3:]
    tasks = [format_single_line(task, 40) for task in sample_task_ids]
    return " · ".join([*islice(pairs, 8), *([f"tasks such as {', '.join(tasks)}"] if tasks else [])])


def format_step_lines(alert: Alert) -> list[str]:
    steps = alert.evidence.get("steps")
    return [_format_step_line(step) for step in steps[-MAX_STEPS:]] if isinstance(steps, list) else []


def build_console_link(alert: Alert, config: Routing) -> str | None:
    return f"{config.external_url}/alerts/{quote(alert.fingerprint, safe='')}" if config.external_url else None


def build_configured_links(alert: Alert, config: Routing) -> dict[str, str]:
    """Return the configured links by title, omitting any that references a label that `alert` lacks."""
    if not config.links:
        return {}
    values = {"root_id": alert.labels.get("task_id", ""), **get_matcher_labels(alert), "fingerprint": alert.fingerprint}
    urls = {
        title: PLACEHOLDER.sub(lambda match: quote(values[match[1]], safe="", errors="replace"), template)
        for title, template in config.links.items()
        if all(values.get(name, "").strip(".") for name in PLACEHOLDER.findall(template))
    }
    return {title: url for title, url in urls.items() if len(url) <= MAX_LINK_LENGTH}


def build_all_links(alert: Alert, config: Routing) -> dict[str, str]:
    console_url = build_console_link(alert, config)
    return ({"Open in haltwire": console_url} if console_url else {}) | build_configured_links(alert, config)


def _format_command_counts(alerts: list[Alert]) -> str:
    """Count each alert's latest command, as in `3 halted, 1 nudged`, or `halted` if it is the same for all."""
    counts = Counter(
        PAST_TENSE_BY_COMMAND[commands[-1]] for alert in alerts if (commands := alert.evidence.get("commands"))
    )
    return ", ".join(verb if count == len(alerts) else f"{count:,} {verb}" for verb, count in counts.items())


def _format_step_line(step: Mapping[str, Any]) -> str:
    call = " ".join(format_single_line(step[key], 60) for key in ("action", "target", "args") if step.get(key))
    error = step.get("error")
    outcome = f"error: {error}" if isinstance(error, str) else step.get("result") or ("error" if error else "")
    number = f"{step['number']}. " if "number" in step else ""
    outcome_text = f" → {format_single_line(outcome, 100)}" if outcome else ""
    return f"{number}{call}{outcome_text}{' ↻' if step.get('repeat') else ''}"
