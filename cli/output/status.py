"""Renders status responses for a terminal."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from haltwire.alerting.receivers.formatting import format_step_lines
from haltwire.cli.output.records import SEVERITY_STYLES
from haltwire.cli.output.text import render_detail, render_heading, render_omitted_count, render_row, render_text
from haltwire.common.formatting import format_count, format_scope
from haltwire.common.money import format_amount
from haltwire.operations.formatting import (
    format_acknowledgements,
    format_age,
    format_budget_scope,
    format_budget_spend,
    format_evidence,
    format_expiry,
    format_group_size,
    format_limit,
    format_missing_partitions,
    format_silence_period,
    format_spend_rate,
    format_task_cost,
    get_budget_level,
)
from haltwire.schemas.api.responses import (
    ActiveCommand,
    AlertDetail,
    AlertList,
    AlertListItem,
    BudgetList,
    CommandList,
    FleetStatus,
)
from haltwire.schemas.records import Command
from haltwire.schemas.status_records import BudgetStatus, Silence

_STYLES = {**SEVERITY_STYLES, "ok": "green", "resolved": "green"}


def render_overview(status: FleetStatus) -> Iterator[Text]:
    now = status.time.timestamp()
    yield from (render_text((problem, "bold red")) for problem in status.problems)
    severity_counts = ", ".join(
        f"{alert_count:,} {severity}" for severity, alert_count in status.open_alerts.items() if alert_count
    )
    yield render_text((f"Open alerts: {severity_counts}", "bold") if severity_counts else ("No open alerts", "bold"))
    for alert_type in status.alerts:
        for group in alert_type.groups:
            scope = f"  {format_scope(group.labels)}" if group.labels else ""
            severity_segment = (f"{alert_type.severity:<9}", _STYLES[alert_type.severity])
            yield render_row(
                severity_segment,
                (alert_type.name, "bold"),
                scope,
                f"  {format_group_size(group)}, began {format_age(group.since, now)}",
            )
            yield render_detail((f"{group.latest.fingerprint}  ", "dim"), group.latest.summary)
        yield from render_omitted_count(
            alert_type.group_count, alert_type.groups, f"more {alert_type.name} group", "status --alerts"
        )
    if status.commands:
        yield render_heading("Active commands")
        yield from render_active_commands(status.commands, now)
        yield from render_omitted_count(status.command_count, status.commands, "more command", "status --commands")
    estimate_prefix = "about " if status.today.incomplete else ""
    amount = estimate_prefix + format_amount(status.today.spent_usd) + " (incomplete)" * status.today.input_lost
    yield render_heading(f"Spend on {status.today.day}: {amount}")
    for budget in status.budgets:
        yield from render_budget(budget, now)
    exceeded_budgets = [budget for budget in status.budgets if budget.is_exceeded]
    exceeded_count = status.exceeded_budget_count - len(exceeded_budgets)
    hint = "status --budgets" + (f" ({exceeded_count:,} of them over the limit)" if exceeded_count > 0 else "")
    yield from render_omitted_count(status.budget_count, status.budgets, "more scope", hint)
    for task in status.unlimited_tasks:
        name = f"{task.budget} {format_scope({'root_id': task.task_id})} "
        spend_segment = (format_amount(task.spent_usd), _STYLES["warning"])
        yield render_row((name, "bold"), spend_segment, f" so far, limit removed by {task.author}")
    if status.silences:
        yield render_heading("Silences")
        yield from (render_silence(silence, now) for silence in status.silences)
        yield from render_omitted_count(status.silence_count, status.silences, "more silence", "silence list")
    yield from _render_engine_status(status, now)


def render_alert_detail(detail: AlertDetail, now: float) -> Iterator[Text]:
    status, alert = detail.status, detail.status.alert
    title = f" {alert.name}, {status.state}, began {format_age(alert.starts_at, now)}"
    yield render_text((alert.severity, _STYLES[alert.severity]), (title, "bold"))
    yield render_text(alert.summary)
    resolution_summary = status.resolution and status.resolution.summary != alert.summary and status.resolution.summary
    yield from (render_text(line) for line in (resolution_summary, status.mute and status.mute.reason) if line)
    if cost_text := format_task_cost(detail):
        yield render_text(f"The task has spent {cost_text}.")
    if detail.missing:
        yield render_text((format_missing_partitions(detail.missing), "yellow"))
    fields = alert.labels | format_evidence(alert.evidence) | detail.links | {"Tasks": ", ".join(detail.tasks)}
    yield from (render_row((f"{name}: ", "dim"), value) for name, value in fields.items() if value)
    if steps := format_step_lines(alert):
        yield render_heading("Steps")
        yield from map(render_row, steps)
    if detail.commands:
        yield render_heading("Active commands")
        yield from render_active_commands(detail.commands, now)
    yield render_heading("Notifications")
    for delivery in status.deliveries:
        yield render_row(
            (f"{delivery.outcome:<10}", "bold"),
            f"{delivery.receiver}: {delivery.reason}",
            (f"  route {delivery.route}", "dim"),
        )
    if status.unsent:
        yield render_row(f"Not sent: {status.unsent}")


def render_alert_list(alert_list: AlertList, now: float) -> Iterator[Text]:
    yield from [render_alert_item(item, now) for item in alert_list.alerts] or [Text("No open alert matches.")]
    yield from render_omitted_count(alert_list.count, alert_list.alerts, "more alert", "--limit")
    if alert_list.suggestion:
        yield render_text(f"Did you mean {alert_list.suggestion}?")


def render_command_list(command_list: CommandList, now: float) -> Iterator[Text]:
    yield from list(render_active_commands(command_list.commands, now)) or [Text("No active command matches.")]
    yield from render_omitted_count(command_list.count, command_list.commands, "more command", "--limit")


def render_budget_list(budget_list: BudgetList, now: float) -> Iterator[Text]:
    lines = [line for budget in budget_list.budgets for line in render_budget(budget, now)]
    yield from lines or [Text("No budget scope matches.")]
    yield from render_omitted_count(budget_list.count, budget_list.budgets, "more scope", "--limit")
    yield from render_omitted_count(budget_list.unlisted_count, (), "smaller scope", "haltwire spend")


def render_alert_item(item: AlertListItem, now: float) -> Text:
    label = "resolved" if item.state == "resolved" else item.severity
    metadata = f"  {format_age(item.time, now)}" + (f", {item.muted}" if item.muted else "")
    prefix_segments = (f"{item.fingerprint}  ", "dim"), (f"{label:<9}", _STYLES[label])
    return render_text(*prefix_segments, (f"{item.name}  ", "bold"), item.summary, (metadata, "dim"))


def render_command(command: Command, now: float) -> Text:
    metadata = f"  {command.id}, by {command.author} {format_age(command.time, now)}, {format_expiry(command, now)}"
    header = render_row(
        (f"{command.command:<9}", "bold magenta"), (format_scope(command.scope), "bold"), (metadata, "dim")
    )
    return Text("\n").join((header, render_detail(command.reason)))


def render_silence(silence: Silence, now: float) -> Text:
    metadata = f"  {silence.id}, by {silence.author}, {format_silence_period(silence, now)}"
    header = render_row(f"{silence.get_state(now):<9}", (", ".join(silence.matchers), "bold"), (metadata, "dim"))
    return Text("\n").join((header, render_detail(silence.reason)))


def render_active_commands(commands: Iterable[ActiveCommand], now: float) -> Iterator[Text]:
    for active_command in commands:
        yield render_command(active_command.command, now)
        yield render_detail(format_acknowledgements(active_command, now))


def render_budget(budget: BudgetStatus, now: float) -> Iterator[Text]:
    name = f"{budget.budget} {format_budget_scope(budget)}".rstrip()
    spend_segment = (format_budget_spend(budget), _STYLES[get_budget_level(budget)])
    yield render_row(
        (f"{name:<8} ", "bold"), spend_segment, f" {format_limit(budget)} · {format_spend_rate(budget, now)}"
    )
    if budget.top_spenders:
        yield render_detail(
            ", ".join(f"{spender.name} {format_amount(spender.spent_usd)}" for spender in budget.top_spenders[:3])
        )


def _render_engine_status(status: FleetStatus, now: float) -> Iterator[Text]:
    last_event_suffix = f", the last {format_age(status.last_event_at, now)}" if status.last_event_at else ""
    totals = f"{format_count(len(status.workers), 'worker')}, {format_count(status.events, 'event')}"
    yield render_heading(f"Engine: {totals}{last_event_suffix}")
    for stage in status.stages:
        yield render_row(
            f"{stage.stage:<9}lag {stage.lag:,}, {stage.served} of {format_count(stage.partitions, 'partition')} served"
        )
    for receiver in status.receivers:
        counts = f"{receiver.accepted:,} sent, {receiver.owed:,} waiting, {receiver.refused:,} refused"
        state = (f"{receiver.state:<9}", _STYLES["ok" if receiver.state == "ok" else "critical"])
        yield render_row(state, f"{receiver.receiver} ({receiver.kind}): {counts}")
    for name, variables in status.disabled_receivers.items():
        yield render_row(("disabled ", _STYLES["warning"]), f"{name}: {', '.join(variables)} is not set")
