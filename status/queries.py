"""Status, alert and silence queries over the store. The cost of `get_status` is independent of the alert count."""

from functools import cached_property
from heapq import nlargest
from typing import get_args

from haltwire.alerting.messages import SEVERITY_RANK
from haltwire.alerting.receivers.formatting import build_configured_links
from haltwire.common.formatting import format_count, format_duration
from haltwire.schemas.api.requests import NotFoundError
from haltwire.schemas.api.responses import (
    AlertDetail,
    AlertGroup,
    AlertList,
    AlertListItem,
    AlertNameSummary,
    BudgetList,
    CommandList,
    FleetStatus,
    SilenceList,
    StageHealth,
    TaskDetail,
)
from haltwire.schemas.api.tasks import LiveTask
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.matchers import Matcher, matches_all
from haltwire.schemas.records import Severity, to_datetime
from haltwire.schemas.status_records import AlertStatus, DaySpend, PartitionProgress, ReceiverHealth, Silence
from haltwire.state.calendar import get_local_day
from haltwire.status.alert_explanations import AlertExplainer
from haltwire.status.alert_index import GROUPING_LABELS, AlertBucket, AlertSummary
from haltwire.status.budget_queries import BudgetQueries
from haltwire.status.command_queries import CommandQueries
from haltwire.status.health import PROGRESS_TIMEOUT_S, select_live_partitions
from haltwire.status.id_prefixes import resolve_id
from haltwire.status.label_suggestions import select_close_labels, suggest_matchers
from haltwire.status.listing import PAGE_SIZE, SortKey, parse_filter, select_page, validate_limit
from haltwire.status.store import StatusStore

ALERT_STATE_FILTERS = ("open", "closed", "all")
_MAX_GROUPS = 5
_MAX_RELATED_ALERTS = 4
_MAX_TASK_ALERTS = 20
_MAX_LIST_ITEMS = 8
_STAGES = ("task", "fleet", "delivery")


class StatusQueries:
    def __init__(self, store: StatusStore, config: Config, now: float) -> None:
        self._store, self._config, self._now = store, config, now
        self._alert_index = store.alerts
        self._budgets = BudgetQueries(store, now)
        self._explainer = AlertExplainer(store, config, now)

    @cached_property
    def _commands(self) -> CommandQueries:
        return CommandQueries(self._store, self._now)

    def get_status(self) -> FleetStatus:
        partitions, live_partitions = self._get_progress()
        name_summaries = [self._summarize_alert_name(*key) for key in self._alert_index.open]
        name_summaries.sort(key=lambda summary: (-SEVERITY_RANK[summary.severity], -summary.count, summary.name))
        day = get_local_day(self._now, self._config.zone)
        silences = [silence for silence in self.list_silences().silences if silence.get_state(self._now) != "expired"]
        last_event_times = [progress.last_event_at for progress in partitions if progress.last_event_at]
        recent_sort_keys = reversed(self._alert_index.closed[-_MAX_LIST_ITEMS:])
        return FleetStatus(
            time=to_datetime(self._now),
            timezone=self._config.timezone,
            problems=self.list_problems(),
            events=sum(progress.events for progress in partitions),
            last_event_at=max(last_event_times, default=None),
            open_alerts={
                severity: sum(summary.count for summary in name_summaries if summary.severity == severity)
                for severity in reversed(get_args(Severity))
            },
            alerts=name_summaries,
            recent=[self._get_list_item(fingerprint) for _, fingerprint in recent_sort_keys],
            today=self._store.get_all(DaySpend).get(day) or DaySpend(day=day, spent_usd=0, incomplete=False),
            budgets=self._budgets.select_top_scopes(self._budgets.scopes),
            budget_count=self._budgets.count_scopes(),
            exceeded_budget_count=sum(budget.is_exceeded for budget in self._budgets.scopes),
            unlimited_tasks=self._budgets.list_unlimited_tasks(),
            commands=self._commands.select_top_commands(),
            command_count=self._commands.count_commands(),
            silences=silences[:_MAX_LIST_ITEMS],
            silence_count=len(silences),
            workers=sorted({progress.worker for progress in live_partitions}),
            stages=[
                StageHealth(
                    stage=stage,
                    partitions=sum(progress.stage == stage for progress in partitions),
                    served=sum(progress.stage == stage for progress in live_partitions),
                    lag=sum(progress.lag for progress in partitions if progress.stage == stage),
                )
                for stage in _STAGES
            ],
            receivers=self._list_receivers(),
            disabled_receivers=self._config.get_missing_variables(),
        )

    def list_alerts(
        self, match: str = "", state: str = "open", skip: int = 0, limit: int = PAGE_SIZE, after: str = ""
    ) -> AlertList:
        """Return firing alerts by descending severity, then closed alerts. Within each, the newest is first."""
        if state not in ALERT_STATE_FILTERS:
            raise HaltwireError(f"state must be one of {', '.join(ALERT_STATE_FILTERS)}")
        validate_limit(limit)
        if skip < 0:
            raise HaltwireError(f"skip must be at least 0, got {skip}")
        matchers = parse_filter(match)
        summaries = self.find_alerts(matchers, state)
        page, next_cursor = select_page(summaries, _get_sort_key, after, min(skip, len(summaries)) + limit)
        return AlertList(
            alerts=list(map(self._build_list_item, page[skip:])),
            count=len(summaries),
            next=next_cursor,
            suggestion=None if summaries else self.suggest_alert_matchers(matchers),
        )

    def find_alerts(self, matchers: list[Matcher], state: str = "open") -> list[AlertSummary]:
        return [
            summary
            for summary in self._alert_index.by_fingerprint.values()
            if state in ("all", "open" if summary.state == "firing" else "closed")
            and (not matchers or matches_all(matchers, summary.get_labels()))
        ]

    def suggest_alert_matchers(self, matchers: list[Matcher]) -> str | None:
        """Correct `matchers` against the labels of all retained alerts, and the names of those that can fire."""
        config = self._config
        alert_names = [*type(config.detectors).model_fields, *(rule.name for rule in config.named_rules)]
        label_sets = [summary.get_labels() for summary in self._alert_index.by_fingerprint.values()]
        label_sets += [{"alertname": name} for name in alert_names]
        label_sets += [{"severity": severity} for severity in get_args(Severity)]
        label_values = select_close_labels(
            matchers, set[str]().union(*label_sets), lambda name: {labels.get(name, "") for labels in label_sets}
        )
        return suggest_matchers(matchers, label_values)

    def list_commands(self, match: str = "", after: str = "", limit: int = PAGE_SIZE) -> CommandList:
        return self._commands.list_commands(match, after, limit)

    def list_budgets(self, match: str = "", limit: int = PAGE_SIZE) -> BudgetList:
        return self._budgets.list_budgets(match, limit)

    def describe_task(self, task: LiveTask) -> TaskDetail:
        index = self._alert_index
        summaries = map(index.by_fingerprint.__getitem__, set(index.by_task_id.get(task.task_id, ())))
        return TaskDetail(
            task=task,
            alerts=list(map(self._build_list_item, nlargest(_MAX_TASK_ALERTS, summaries, key=_get_sort_key))),
            commands=self._commands.find_matching(task.task_id, task.root_id, task.labels, task.started_at.timestamp()),
            budgets=self._budgets.select_top_scopes(self._budgets.find_matching(task.labels)),
        )

    def get_alert(self, fingerprint: str) -> AlertDetail:
        """`fingerprint` may be a unique prefix. Raises `NotFoundError`."""
        summaries = self._alert_index.by_fingerprint
        if fingerprint not in summaries:
            fingerprint = resolve_id(fingerprint, summaries, "alert")
        if not (status := self._store.get_record(AlertStatus, fingerprint)):
            raise NotFoundError(f"no alert has the id {fingerprint}")
        alert, labels = status.alert, status.alert.labels
        name_index = self._alert_index.open.get((alert.severity, alert.name))
        bucket = name_index.buckets.get(summaries[fingerprint].bucket_key) if name_index else None
        newest_sort_keys = bucket.sort_keys[-_MAX_RELATED_ALERTS - 1 :] if bucket else []
        related_fingerprints = [other for _, other in reversed(newest_sort_keys) if other != fingerprint]
        task_id = labels.get("task_id", "")
        matching_budgets = self._budgets.find_matching(labels)
        alerting_budgets = [budget for budget in matching_budgets if budget.budget == labels.get("budget")]
        scope = alerting_budgets[0].scope if alerting_budgets else _select_labels(labels, "task_type")
        return AlertDetail(
            status=self._explainer.update_status(status),
            tasks=list(dict.fromkeys(map(str, filter(None, [task_id, *alert.evidence.get("tasks", [])])))),
            scope=scope if all(scope.values()) else {},
            silence_labels={"alertname": alert.name, **_select_labels(labels, *GROUPING_LABELS, "site"), **scope},
            group=self._summarize_bucket(bucket) if bucket else None,
            others=list(map(self._get_list_item, related_fingerprints[:_MAX_RELATED_ALERTS])),
            commands=self._commands.find_matching(task_id, labels.get("root_id", task_id), labels),
            budgets=self._budgets.select_top_scopes(alerting_budgets or matching_budgets),
            links=build_configured_links(alert, self._config),
        )

    def list_silences(self) -> SilenceList:
        """Return unexpired silences, then expired ones. Within each, the newest is first."""
        silences = sorted(
            self._store.get_all(Silence).values(),
            key=lambda silence: (silence.get_state(self._now) != "expired", silence.starts_at, silence.id),
            reverse=True,
        )
        return SilenceList(silences=silences)

    def list_problems(self) -> list[str]:
        """Return a sentence for each reason why the status may be stale or notifications may be undelivered."""
        (partitions, live_partitions), problems = self._get_progress(), []
        if not partitions:
            problems.append("No worker has reported yet.")
        elif not live_partitions:
            age = format_duration(self._now - max(progress.time for progress in partitions).timestamp())
            problems.append(f"No worker has reported for {age}. No task is monitored, and this status is stale.")
        elif unserved_count := len(partitions) - len(live_partitions):
            problems.append(
                f"No worker is serving {format_count(unserved_count, 'partition')}, so alerts and spend may be missing."
            )
        today = self._store.get_all(DaySpend).get(get_local_day(self._now, self._config.zone))
        if today and today.input_lost:
            problems.append("Today's spend is incomplete: input is lost or unreadable. See the input_lost alert.")
        return problems + [
            f"Messages are not reaching {health.receiver} ({health.kind}): {health.error}"
            for health in self._list_receivers()
            if health.state != "ok"
        ]

    def _summarize_alert_name(self, severity: Severity, name: str) -> AlertNameSummary:
        name_index = self._alert_index.open[severity, name]
        groups = list(map(self._summarize_bucket, name_index.list_largest_buckets(_MAX_GROUPS)))
        return AlertNameSummary(
            severity=severity, name=name, count=name_index.count, groups=groups, group_count=len(name_index.buckets)
        )

    def _summarize_bucket(self, bucket: AlertBucket) -> AlertGroup:
        latest = self._alert_index.by_fingerprint[bucket.sort_keys[-1][1]]
        name, value = latest.bucket_key
        return AlertGroup(
            labels={name: value} if name else {},
            count=len(bucket.sort_keys),
            muted=bucket.muted_count,
            sites=len(bucket.site_counts),
            since=bucket.sort_keys[0][0],
            latest=self._build_list_item(latest),
        )

    def _get_list_item(self, fingerprint: str) -> AlertListItem:
        return self._build_list_item(self._alert_index.by_fingerprint[fingerprint])

    def _build_list_item(self, summary: AlertSummary) -> AlertListItem:
        alert = summary.alert
        return AlertListItem(
            fingerprint=alert.fingerprint,
            name=alert.name,
            severity=alert.severity,
            state=summary.state,
            time=summary.sort_key[0],
            labels=alert.labels,
            summary=alert.summary,
            muted=summary.mute.kind if summary.mute and self._explainer.is_muted(summary) else None,
        )

    def _get_progress(self) -> tuple[list[PartitionProgress], list[PartitionProgress]]:
        """Return the progress of all partitions, and of those that have a live worker."""
        partitions = list(self._store.get_all(PartitionProgress).values())
        return partitions, select_live_partitions(partitions, self._now, PROGRESS_TIMEOUT_S)

    def _list_receivers(self) -> list[ReceiverHealth]:
        return sorted(self._store.get_all(ReceiverHealth).values(), key=lambda health: health.key)


def _get_sort_key(summary: AlertSummary) -> SortKey:
    return (SEVERITY_RANK[summary.alert.severity] + 1 if summary.state == "firing" else 0, *summary.sort_key)


def _select_labels(labels: dict[str, str], *names: str) -> dict[str, str]:
    return {name: labels[name] for name in names if labels.get(name)}
