"""Finds the issues of a cohort. Each lists its tasks, and is the source of both a deduction and a finding."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat

from haltwire.common.formatting import format_count
from haltwire.reports.formatting import format_average, format_list, format_number, format_percent, format_seconds
from haltwire.reports.health.cohorts import CohortRuns
from haltwire.reports.health.limits import ActionLimit
from haltwire.reports.health.step_selectors import (
    StepSelector,
    build_alert_selector,
    build_call_selector,
    select_after_goal,
    select_errors,
    select_slowest,
)
from haltwire.reports.runs import SILENT, ResourceUsage, Run, sum_usage
from haltwire.reports.stats import CRITICAL_Z, compute_mean, compute_rank_sum_z
from haltwire.schemas.detectors import ConductRule
from haltwire.schemas.events import SUCCESS_OUTCOMES

_FAILURE_DESCRIPTIONS = {
    "false_success": "claimed a success that did not happen",
    "interrupted_before_goal": "were interrupted before the goal",
    "failed": "failed",
    "timeout": "timed out",
    "empty": "returned no items",
    "halted": "were halted before the goal",
    "ended_looping": "ended in a loop",
    SILENT: "stalled and never ended",
}
_CAUSE_BY_OUTCOME = {"hallucination": "false_success", "aborted": "interrupted_before_goal", "loop": "ended_looping"}


@dataclass
class Issue:
    score_part: str | None
    """The name of the `ScorePart` that the issue reduces, if any."""
    cause: str
    title: str
    waste: dict[Run, ResourceUsage]
    """The usage that fixing the issue would save in each run."""
    text: str = ""
    """The text of the finding. Empty if the issue produces none."""
    always_report: bool = False
    select_steps: StepSelector = select_errors
    """Selects the steps of a run that show the issue."""


def find_issues(
    cohort: CohortRuns, limits: list[ActionLimit], rules: list[ConductRule], service_delays: Mapping[Run, ResourceUsage]
) -> list[Issue]:
    """`service_delays` is the time that each run lost to a slowdown of the model service."""
    failures, after_goal = list(_find_failures(cohort)), _find_steps_after_goal(cohort)
    engine_rules = [rule for rule in rules if all(rule.name != limit.rule_name for limit in limits) or rule.at_least]
    failed_task_usage = {run: usage for issue in failures for run, usage in issue.waste.items()}
    issues = [
        *failures,
        *_find_slow_tasks(cohort, service_delays),
        after_goal,
        *(_find_limit_excess(cohort, limit) for limit in limits if limit.at_most is not None),
        _find_step_errors(cohort),
        Issue("efficiency", "failed_tasks", "other steps of tasks that failed", failed_task_usage),
        *_find_loops(cohort),
        *_find_rule_violations(cohort, engine_rules, after_goal),
    ]
    return [issue for issue in issues if issue.waste]


def _format_task_share(runs: dict[Run, ResourceUsage], cohort: CohortRuns) -> str:
    task_count = len(cohort.finished_runs)
    return f"{len(runs):,} of {format_count(task_count, 'task')} ({format_percent(len(runs) / task_count)})"


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _classify_failure(run: Run) -> str:
    if run.outcome in SUCCESS_OUTCOMES:
        return "false_success"
    if run.verdict is False and run.goal and run.outcome != "hallucination":
        return "failed"
    return _CAUSE_BY_OUTCOME.get(run.outcome, run.outcome)


def _find_failures(cohort: CohortRuns) -> Iterator[Issue]:
    by_cause: defaultdict[str, dict[Run, ResourceUsage]] = defaultdict(dict)
    for run in cohort.finished_runs:
        if not run.succeeded:
            by_cause[_classify_failure(run)][run] = run.get_total_usage()
    for cause, waste in by_cause.items():
        description = (
            _FAILURE_DESCRIPTIONS[cause].replace("were", "was") if len(waste) == 1 else _FAILURE_DESCRIPTIONS[cause]
        )
        details = (
            _describe_interruptions(cohort)
            if cause == "interrupted_before_goal"
            else _describe_failures(list(waste), cohort)
        )
        text = _join_sentences(
            f"{_format_task_share(waste, cohort)} {description}.",
            cohort.describe_failure_difference(list(waste)),
            details,
        )
        title = _FAILURE_DESCRIPTIONS[cause].removeprefix("were ")
        yield Issue("reliability", cause, title, waste, text, always_report=cause == "false_success")


def _describe_failures(runs: list[Run], cohort: CohortRuns) -> str:
    failure_steps = [run.step_count for run in runs]
    success_steps = [run.step_count for run in cohort.finished_runs if run.succeeded]
    loop_count = sum("loop" in run.snapshots and run.outcome != "loop" for run in runs)
    is_significant = abs(compute_rank_sum_z(failure_steps, success_steps)) >= CRITICAL_Z
    failure_mean = format_average(compute_mean(failure_steps), "step")
    success_mean = format_number(compute_mean(success_steps))
    steps_text = f"They took {failure_mean} each, where a success takes {success_mean}."
    return _join_sentences(steps_text * is_significant, f"{loop_count:,} of them had been looping." * bool(loop_count))


def _describe_interruptions(cohort: CohortRuns) -> str:
    if not any(run.goal for run in cohort.runs):
        return "No step here is marked as the goal, so every interruption counts: send goal: true or set report.goal."
    after_goal_count = sum(run.outcome == "aborted" and run.succeeded for run in cohort.finished_runs)
    return (
        f"Another {after_goal_count:,} came after it, when the work was done, and do not count."
        if after_goal_count
        else ""
    )


def _find_slow_tasks(cohort: CohortRuns, service_delays: Mapping[Run, ResourceUsage]) -> Iterator[Issue]:
    if (threshold_s := cohort.slow_threshold_s) is None:
        return
    slow = {
        run: ResourceUsage(duration_s=run.duration_s - threshold_s)
        for run in cohort.finished_runs
        if run.duration_s and run.duration_s > threshold_s
    }
    delayed_by_service = {
        run: slow.pop(run)
        for run, excess in list(slow.items())
        if excess.duration_s <= service_delays.get(run, ResourceUsage()).duration_s
    }
    yield Issue(
        "latency",
        "model_service",
        "slowed by the model service, not this skill",
        delayed_by_service,
        select_steps=select_slowest,
    )
    meets_target = len(slow) <= (1 - cohort.targets.latency) * len(cohort.durations_s)
    text = _join_sentences(
        f"{_format_task_share(slow, cohort)} took over {format_seconds(threshold_s)}.",
        cohort.describe_difference(list(slow)),
    )
    yield Issue(
        "latency",
        "slow",
        f"took over {format_seconds(threshold_s)}",
        slow,
        "" if meets_target else text,
        select_steps=select_slowest,
    )


def _find_steps_after_goal(cohort: CohortRuns) -> Issue:
    allowed_steps = cohort.targets.steps_after_goal
    waste: dict[Run, ResourceUsage] = {}
    action_counts: defaultdict[str, int] = defaultdict(int)
    for run, usage in cohort.usage_after_goal.items():
        if usage.step_count > allowed_steps:
            waste[run] = (
                ResourceUsage(*(amount * (1 - allowed_steps / usage.step_count) for amount in usage))
                if allowed_steps
                else usage
            )
            for stats, calls_until_goal in zip(
                run.action_stats.values(), chain(run.get_calls_until_goal(), repeat(0)), strict=False
            ):
                action_counts[stats.action] += stats.call_count - calls_until_goal
    issue = Issue("efficiency", "after_goal", "work after the goal", waste, select_steps=select_after_goal)
    if waste:
        total_waste = sum_usage(waste.values())
        mean_steps = format_average(total_waste.step_count / len(waste), "step")
        mean_duration = format_seconds(total_waste.duration_s / len(waste))
        limit_text = f" beyond the {allowed_steps} allowed" if allowed_steps else ""
        issue.text = (
            f"{_format_task_share(waste, cohort)} kept working after the goal step had succeeded: "
            f"{mean_steps} and {mean_duration} each{limit_text}, "
            f"most often {max(action_counts, key=action_counts.__getitem__)}."
        )
    return issue


def _find_limit_excess(cohort: CohortRuns, limit: ActionLimit) -> Issue:
    waste = limit.find_excess()
    issue = Issue(
        "efficiency",
        limit.cause,
        f"{limit.description} over {limit.at_most:g} a task",
        waste,
        select_steps=build_call_selector(limit.weights),
    )
    if waste:
        call_keys = sorted(limit.weights, key=cohort.call_counts.__getitem__, reverse=True)
        mean_text = format_number(compute_mean(limit.count_by_run[run] for run in waste))
        limit_text = f"the rule {limit.rule_name} allows" if limit.rule_name else "the target is"
        action_names = format_list(list(dict.fromkeys(action for action, _ in call_keys)), 3)
        description = f"made too many {limit.description} ({action_names})"
        task_share = _format_task_share(waste, cohort)
        issue.text = f"{task_share} {description}: {mean_text} each, where {limit_text} {limit.at_most:g}."
        issue.always_report = bool(limit.rule_name)
    return issue


def _find_step_errors(cohort: CohortRuns) -> Issue:
    waste: dict[Run, ResourceUsage] = {}
    error_counts: Counter[str] = Counter()
    for run in cohort.finished_runs:
        for stats in run.action_stats.values():
            if stats.error_count:
                usage = run.estimate_call_usage(stats, stats.error_count)
                waste[run] = sum_usage((waste[run], usage)) if run in waste else usage
                error_counts[stats.action] += stats.error_count
    issue = Issue("efficiency", "errors", "steps that returned an error", waste)
    if waste:
        action, error_count = error_counts.most_common(1)[0]
        call_count = sum(count for (name, _), count in cohort.call_counts.items() if name == action)
        issue.text = (
            f"{_format_task_share(waste, cohort)} had steps that returned an error. "
            f"The most come from {action}, which failed in {error_count:,} of {format_count(call_count, 'call')}."
        )
    return issue


def _find_loops(cohort: CohortRuns) -> Iterator[Issue]:
    reported_runs: set[Run] = set()
    for alert, description in (
        ("loop", "repeated steps without progress"),
        ("step_anomaly", "ran far past the usual steps"),
    ):
        waste = {
            run: run.get_usage_since(run.snapshots[alert])
            for run in cohort.finished_runs
            if alert in run.snapshots and run not in reported_runs
        }
        if alert == "loop":  # include loop outcomes, even if the detector is disabled
            waste = {run: ResourceUsage() for run in cohort.finished_runs if run.outcome == "loop"} | waste
        reported_runs.update(waste)
        if waste:
            success_count = sum(run.succeeded for run in waste)
            outcome_text = (
                f"{success_count:,} of them still succeeded." if success_count else "None of them went on to succeed."
            )
            advice = "" if success_count else f"Setting halt: true on the {alert} detector would stop them there."
            top_actions = Counter(
                run.snapshots[alert].action for run, usage in waste.items() if usage.step_count
            ).most_common(1)
            text = (
                _join_sentences(
                    f"{_format_task_share(waste, cohort)} {description}, most often at {top_actions[0][0]}.",
                    outcome_text,
                    advice,
                )
                if top_actions
                else ""
            )
            yield Issue("loop_health", alert, description, waste, text, select_steps=build_alert_selector(alert))


def _find_rule_violations(cohort: CohortRuns, rules: list[ConductRule], after_goal: Issue) -> Iterator[Issue]:
    """Report the rules with ordering conditions or a minimum, which only the engine evaluates."""
    for rule in rules:
        waste = {run: ResourceUsage() for run in cohort.finished_runs if rule.name in run.snapshots}
        if not waste:
            continue
        is_upper_bound = rule.after and rule.at_most is not None and rule.at_least is None
        violated_after_goal = (run.goal and run.snapshots[rule.name].step_count > run.goal.step_count for run in waste)
        if is_upper_bound and waste.keys() <= after_goal.waste.keys() and all(violated_after_goal):
            after_goal.text += f" {len(waste):,} of them broke the rule {rule.name}."
            after_goal.always_report = True
            continue
        if is_upper_bound and rule.of == {"*": 1} and not rule.before:
            # The violating step and all later steps are waste.
            waste = {run: _include_violating_step(run.get_usage_since(run.snapshots[rule.name])) for run in waste}
        text = _join_sentences(
            f"{_format_task_share(waste, cohort)} broke the rule {rule.name}.", cohort.describe_difference(list(waste))
        )
        yield Issue(
            None,
            "conduct",
            f"broke {rule.name}",
            waste,
            text,
            always_report=True,
            select_steps=build_alert_selector(rule.name, rule.of),
        )


def _include_violating_step(usage: ResourceUsage) -> ResourceUsage:
    return usage._replace(step_count=usage.step_count + 1)
