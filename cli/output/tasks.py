"""Renders live tasks for a terminal."""

from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from haltwire.cli.output.status import render_active_commands, render_alert_item
from haltwire.cli.output.text import render_heading, render_omitted_count, render_row, render_text
from haltwire.common.formatting import format_count, format_scope, strip_control_characters
from haltwire.common.money import format_amount
from haltwire.operations.formatting import (
    format_age,
    format_interval,
    format_task_duration,
    format_task_state,
)
from haltwire.schemas.api.responses import TaskDetail
from haltwire.schemas.api.tasks import TaskList, TaskSummary

_STATE_STYLES = {"running": "green", "waiting": "blue", "stalled": "yellow", "halted": "magenta", "ended": "dim"}


def render_task_list(task_list: TaskList, now: float) -> Iterator[Text]:
    if task_list.tasks:
        yield from _render_task_table(task_list.tasks, now)
        yield from render_omitted_count(task_list.count, task_list.tasks, "more task", "--limit")
    elif not task_list.missing:
        suffix = f" Did you mean {task_list.suggestion}?" if task_list.suggestion else ""
        yield render_text(f"No running task matches.{suffix}")


def render_task_detail(detail: TaskDetail, now: float) -> Iterator[Text]:
    task = detail.task
    state_segment = (format_task_state(task), _STATE_STYLES[task.state])
    yield render_text((task.task_id, "bold"), "  ", state_segment, f", began {format_age(task.started_at, now)}")
    cost_text = "about " * task.is_cost_estimated + format_amount(task.cost_usd)
    fields = {
        "Cost": f"{cost_text} {'in total' if task.ended_at else 'so far'}",
        "Steps": f"{task.steps:,}, last active {format_age(task.last_activity_at, now)}",
        "Tokens": f"{task.input_tokens:,} in, {task.output_tokens:,} out",
        "Model": task.model,
        "Root task": task.root_id if task.root_id != task.task_id else None,
        "Run": f"{task.run}; {format_amount(task.all_runs_cost_usd)} in all runs" if task.run > 1 else None,
        "Labels": format_scope(task.labels) if task.labels else None,
    }
    yield from (render_row((f"{name}: ", "dim"), value) for name, value in fields.items() if value)
    for wait in task.waits:
        timeout_text = f"times out in {format_interval(wait.deadline.timestamp() - now)}"
        yield render_row((f"{wait.task_id} waits: ", "blue"), f"{wait.reason or 'no reason given'}; {timeout_text}")
    if task.recent_steps:
        yield render_heading("Latest steps")
    for step in task.recent_steps:
        age_segment = (f"  {format_age(step.time, now)}", "dim")
        yield render_row((f"{step.number:>4} ", "dim"), f"{step.action} {step.target or ''}".rstrip(), age_segment)
    if task.sub_tasks:
        yield render_heading(format_count(task.sub_task_count, "sub-task"))
        yield from _render_task_table(task.sub_tasks, now)
        yield from render_omitted_count(task.sub_task_count, task.sub_tasks, "more sub-task")
    if detail.alerts:
        yield render_heading("Alerts")
        yield from (render_alert_item(item, now) for item in detail.alerts)
    if detail.commands:
        yield render_heading("Active commands")
        yield from render_active_commands(detail.commands, now)


def _render_task_table(tasks: list[TaskSummary], now: float) -> Iterator[Text]:
    """Ids are never wrapped or truncated, so that they can be copied."""
    ids = [strip_control_characters(task.task_id) for task in tasks]
    id_width = max(map(cell_len, ["TASK", *ids]))
    yield render_text((f"{'TASK':<{id_width}}  {'STATE':<8}{'COST':>11}{'STEPS':>8}{'AGE':>8}  LABELS", "dim"))
    for task_id, task in zip(ids, tasks, strict=True):
        labels = task.labels | ({"root_id": task.root_id} if task.root_id != task.task_id else {})
        yield render_text(
            (set_cell_size(task_id, id_width), "bold"),
            (f"  {format_task_state(task):<8}", _STATE_STYLES[task.state]),
            f"{format_amount(task.cost_usd):>11}{task.steps:>8,}{format_task_duration(task, now):>8}",
            (f"  {format_scope(labels)}" if labels else "", "dim"),
        )
