"""Report text that the terminal and the HTML page share."""

from collections import Counter

from haltwire.common.formatting import format_count
from haltwire.reports.formatting import format_average, format_percent, format_seconds, format_usd
from haltwire.reports.health.models import Cohort, Comparison, HealthReport

_MAX_LEADING_COMPARISONS = 6


def split_comparisons(health: HealthReport) -> tuple[list[Comparison], list[Comparison]]:
    """Return the comparisons that precede the findings, which are the first that show a change, and the rest."""
    changed_count = sum(comparison.verdict in ("worse", "new", "better") for comparison in health.comparisons)
    leading_count = min(changed_count, _MAX_LEADING_COMPARISONS)
    return health.comparisons[:leading_count], health.comparisons[leading_count:]


def summarize_comparisons(health: HealthReport) -> str:
    phrases = {
        "same": "with no difference beyond chance",
        "gone": "with no tasks now",
        "unknown": "with too few tasks to tell",
    }
    counts = Counter(comparison.verdict for comparison in health.comparisons)
    parts = ", ".join(f"{count:,} {phrases.get(verdict, verdict)}" for verdict, count in counts.items())
    return f"{format_count(len(health.comparisons), 'cohort')}: {parts}."


def get_grade(score: float) -> str:
    return "good" if score >= 90 else "fair" if score >= 70 else "poor"


def list_caveats(health: HealthReport) -> list[str]:
    running_count = sum(cohort.running for cohort in health.cohorts)
    invalid_records = format_count(health.dead_letters, "record")
    conditions = {
        f"{invalid_records} could not be read; haltwire replay lists the causes.": health.dead_letters,
        f"Not evaluated, since still running at the end: {format_count(running_count, 'task')}.": running_count,
        f"Outside the range or the comparison: {format_count(health.left_out, 'task')}.": health.left_out,
        "Some spend is at the fallback price: a model has no price.": health.spend_incomplete,
    }
    return [sentence for sentence, applies in conditions.items() if applies]


def format_cohort_metrics(cohort: Cohort) -> dict[str, str]:
    """Return the formatted metrics of `cohort` by heading, omitting those that have no data."""
    metrics, verification = {}, cohort.verification
    if cohort.score is not None and cohort.score < sum(part.points for part in cohort.parts):
        part = min(cohort.parts, key=lambda part: part.score_cap)
        metrics["score"] = f"capped at {cohort.score}, since only {format_percent(part.rate)} {part.measure}"
    before, after = cohort.interrupted_before_goal, cohort.interrupted_after_goal
    if before or after:
        metrics["interrupted"] = f"{before:,} before the goal; {after:,} after it, which do not count"
    if cohort.steps_per_task:
        means = {"step": cohort.steps_per_task, "model turn": cohort.turns_per_task, "read": cohort.reads_per_task}
        metrics["a task"] = ", ".join(format_average(mean, noun) for noun, mean in means.items() if mean)
    if (time := cohort.time) and (time.model_s or time.tools_s):
        model, tools, other = map(format_seconds, (time.model_s, time.tools_s, time.other_s))
        metrics["time"] = f"{model} in the model, {tools} in tools, {other} elsewhere"
    if cohort.reached_goal:
        reached = format_count(cohort.reached_goal, "task")
        metrics["after the goal"] = f"{str(cohort.after_goal) or 'nothing'} in the {reached} that reached it"
    if cohort.spend_usd or cohort.cost_per_success_usd:
        per_success = f", {format_usd(cohort.cost_per_success_usd)} a success" if cohort.cost_per_success_usd else ""
        metrics["cost"] = f"{format_usd(cohort.spend_usd)} in all{per_success}"
    if verification.claimed:
        metrics["claimed success"] = (
            f"{verification.claimed:,}: {verification.confirmed:,} verified, "
            f"{verification.refuted:,} refuted, {verification.unchecked:,} unchecked"
        )
    if cohort.drills:
        metrics["drill scores"] = f"recovery {cohort.recovery_score:.2f}, decision {cohort.decision_score:.2f}"
    return metrics
