"""Responses for the web console, `haltwire status` and the JSON API. Every list is bounded and has a total count."""

from typing import Literal

from pydantic import AwareDatetime

from haltwire.schemas.api.tasks import LiveTask, MissingPartitions
from haltwire.schemas.records import Command, Record, Severity
from haltwire.schemas.status_records import AlertStatus, BudgetStatus, DaySpend, ReceiverHealth, Silence, UnlimitedTask


class AlertListItem(Record):
    fingerprint: str
    name: str
    severity: Severity
    state: Literal["firing", "resolved", "announced"]
    time: AwareDatetime
    """The resolution time, if the alert is resolved."""
    labels: dict[str, str]
    summary: str
    muted: str | None
    """`silenced` or `inhibited`."""


class AlertGroup(Record):
    """The open alerts with one severity, name and task type (or else budget, model or receiver)."""

    labels: dict[str, str]
    count: int
    muted: int
    sites: int
    since: AwareDatetime
    latest: AlertListItem


class AlertNameSummary(Record):
    severity: Severity
    name: str
    count: int
    groups: list[AlertGroup]
    """The largest groups."""
    group_count: int


class ActiveCommand(Record):
    command: Command
    acknowledged: int
    senders: list[str]
    paused_until: AwareDatetime | None = None
    is_task_running: bool | None = None
    """Set for the halt of one task, once the task's worker has reported it."""


class CommandList(Record):
    commands: list[ActiveCommand]
    count: int
    next: str | None
    """The value of `after` for the next page."""


class BudgetList(Record):
    budgets: list[BudgetStatus]
    """Exceeded scopes first, and then by descending utilization."""
    count: int
    exceeded_count: int
    unlisted_count: int
    """The number of further scopes, of all budgets, that are below every threshold and too small to be published."""


class StageHealth(Record):
    stage: str
    partitions: int
    served: int
    lag: int
    """The last reported consumer lag, in records."""


class FleetStatus(Record):
    time: AwareDatetime
    timezone: str
    problems: list[str]
    """Problems with haltwire itself."""
    events: int
    last_event_at: AwareDatetime | None
    open_alerts: dict[Severity, int]
    alerts: list[AlertNameSummary]
    recent: list[AlertListItem]
    """Alerts that are resolved or announced."""
    today: DaySpend
    budgets: list[BudgetStatus]
    """Each budget's exceeded scopes, and those that have the highest utilization."""
    budget_count: int
    exceeded_budget_count: int = 0
    unlimited_tasks: list[UnlimitedTask] = []
    """Those that have spent the most."""
    commands: list[ActiveCommand]
    command_count: int
    silences: list[Silence]
    silence_count: int
    workers: list[str]
    stages: list[StageHealth]
    receivers: list[ReceiverHealth]
    disabled_receivers: dict[str, list[str]] = {}
    """By receiver, the unset variables because of which `haltwire dev` has disabled a destination."""


class AlertList(Record):
    alerts: list[AlertListItem]
    count: int
    """The total number of matching alerts."""
    next: str | None = None
    """The value of `after` for the next page."""
    suggestion: str | None = None
    """If no alert matches, similar matchers with known names and values."""


class SilenceList(Record):
    silences: list[Silence]


class AlertDetail(Record):
    status: AlertStatus
    tasks: list[str]
    scope: dict[str, str]
    """The scope of a command that would stop all tasks like the alert's. Empty if the alert has no such labels."""
    silence_labels: dict[str, str]
    """The labels for a silence of this alert and similar ones."""
    group: AlertGroup | None
    others: list[AlertListItem]
    """The latest of the group's other open alerts."""
    commands: list[ActiveCommand]
    budgets: list[BudgetStatus]
    """The budgets that the alert's tasks are charged to."""
    links: dict[str, str]
    task: LiveTask | None = None
    """The present state of the alert's task, while a worker retains it."""
    missing: list[MissingPartitions] = []
    """If there is no `task`, the partitions that may have it and did not answer."""


class TaskDetail(Record):
    task: LiveTask
    alerts: list[AlertListItem]
    """Those of the task and, for a root task, of its sub-tasks."""
    commands: list[ActiveCommand]
    budgets: list[BudgetStatus]
