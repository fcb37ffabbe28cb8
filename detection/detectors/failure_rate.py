"""A task type's failure rate is significantly above its baseline, or nearly 100%.

Page's CUSUM test runs for each type. It sums the log-likelihood ratio of an elevated rate against the baseline rate.
"""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from math import log
from typing import get_args
from zlib import crc32

from msgspec import Struct, field

from haltwire.common.formatting import truncate_text
from haltwire.detection.dependencies.retries import build_retry_evidence
from haltwire.detection.detector import DetectionContext, FleetDetector
from haltwire.detection.evidence import format_task_type
from haltwire.detection.flapping import FlapDamper
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.detection.statistics import (
    NEARLY_ALWAYS_RATE,
    OutcomeCounts,
    compute_log_likelihood_ratio,
    compute_weights,
    scale_odds,
)
from haltwire.schemas.detectors import FailureRateSettings
from haltwire.schemas.events import SUCCESS_OUTCOMES
from haltwire.schemas.records import Alert, Severity
from haltwire.state.cache import BoundedDict
from haltwire.state.table import Table

MAX_TASK_TYPES = 10_000
BASELINE_TASKS = 2000
_STOPPED_OUTCOMES = ("aborted", "halted")
_NON_FAILURE_OUTCOMES = SUCCESS_OUTCOMES.union(_STOPPED_OUTCOMES)
_MIN_BASELINE_RATE = 0.01
"""The lower bound of the baseline rate, so that two or three failures are never significant."""
_REFERENCE_RATE = 0.07
_LARGE_ODDS_RATIO, _SMALL_ODDS_RATIO = 8, 2.5
"""The increase in the odds of failure that each of the two CUSUMs tests for."""
_MAX_OUTAGE_RATE = 0.95
_MIN_RESET_TASKS = 100
_MIN_NEARLY_ALWAYS_TASKS = 30
_MAX_FAILURES, _MAX_SUCCESSES, _MAX_LABELS = 16, 60, 16
_SAMPLING_INTERVAL = 4
_SEVERITIES = get_args(Severity)
_MIN_CORRELATION_SCORE = 3.0


class Cusum(Struct, array_like=True, gc=False):
    """One CUSUM test. While `score` is above 0, outcomes accumulate in `recent`; a reset moves them to `baseline`."""

    odds_ratio: float
    threshold_margin: float
    baseline: OutcomeCounts = field(default_factory=OutcomeCounts)
    recent: OutcomeCounts = field(default_factory=OutcomeCounts)
    score: float = 0
    weights: tuple[float, float] = (0, 0)

    def add_outcome(self, is_failure: bool, is_warming_up: bool) -> None:
        baseline, recent = self.baseline, self.recent
        if is_warming_up or not (is_failure or self.score):
            baseline.total += 1
            baseline.failed += is_failure
            return
        if not self.score:
            baseline.decay_to(BASELINE_TASKS)
            self.weights = compute_weights(self.baseline_rate, scale_odds(self.baseline_rate, self.odds_ratio))
        recent.total += 1
        recent.failed += is_failure
        self.score += self.weights[is_failure]
        # Also reset once `recent.total` exceeds the baseline size: an underestimated rate keeps `score` above 0.
        if self.score <= 0 or recent.total > max(baseline.total, _MIN_RESET_TASKS):
            baseline.total += recent.total
            baseline.failed += recent.failed
            self.score = recent.total = recent.failed = 0

    @property
    def baseline_rate(self) -> float:
        return max(self.baseline.smoothed_rate, _MIN_BASELINE_RATE)

    def is_significant(self, threshold: float) -> bool:
        """The CUSUM treats the baseline rate as exact, so a two-sample test must confirm the result."""
        if self.score < threshold:
            return False
        # Each failure is one more test, so a higher baseline rate needs a higher threshold.
        min_score = threshold + self.threshold_margin + max(0, log(self.baseline_rate / _REFERENCE_RATE))
        return self.score > min_score and compute_log_likelihood_ratio(self.recent, self.baseline) > 0.87 * min_score


class Failure(Struct, array_like=True, gc=False):
    task_id: str
    outcome: str
    labels: list[tuple[str, str]]
    retried_dependency: str = ""


class FailureRateState(Struct, array_like=True):
    cusums: tuple[Cusum, Cusum] = field(default_factory=lambda: _create_cusums(OutcomeCounts()))
    failures: list[Failure] = []
    successes: list[list[int]] = []
    """The label hashes of sampled successes. Sampling retains tasks from before a change that all new tasks share."""
    triggered_cusum: Cusum | None = None
    """The CUSUM that fired `alert`. Until the alert resolves, its `score` measures the evidence of recovery."""
    alert: Alert | None = None
    damper: FlapDamper = field(default_factory=FlapDamper)
    is_rate_accepted: bool = False
    """Whether the baseline is a rate of nearly 100% whose alert has already fired for `accept_after`."""
    finished_tasks: OutcomeCounts = field(default_factory=OutcomeCounts)
    """Unlike the CUSUMs, it does not count a stopped task as a success."""
    is_inhibited: bool = False
    """Whether `alert` names a failing dependency as its cause."""


class FailureRate(FleetDetector[FailureRateSettings]):
    def __init__(self, name: str, context: DetectionContext) -> None:
        super().__init__(name, context)
        self.table: Table[FailureRateState] = Table(FailureRateState)
        self._label_hashes = BoundedDict[tuple[object, ...], list[int]](1024)

    def on_task_ended(self, message: TaskEnded, now: float) -> None:
        settings = self.get_settings(message.partition_key)
        if not settings.enabled:
            return
        state = self.table.rows.get(message.partition_key) or FailureRateState()
        if evicted := self.table.put_newest(message.partition_key, state, MAX_TASK_TYPES):
            self.output.resolve_alert(evicted[1].alert, message.time)
        is_failure = message.outcome not in _NON_FAILURE_OUTCOMES
        if is_failure:
            failure = Failure(message.task_id, message.outcome, _select_labels(message), message.retried_dependency)
            state.failures = [*state.failures[1 - _MAX_FAILURES :], failure]
        elif len(state.successes) < _MAX_SUCCESSES or not crc32(message.task_id.encode()) % _SAMPLING_INTERVAL:
            state.successes.append(self._hash_labels(message))
            del state.successes[:-_MAX_SUCCESSES]
        if state.triggered_cusum:
            self._check_recovery(state, state.triggered_cusum, message, is_failure)
            return
        state.finished_tasks.add_counts(message.outcome not in _STOPPED_OUTCOMES, is_failure)
        for cusum in state.cusums:
            cusum.add_outcome(is_failure, cusum.baseline.total < settings.min_baseline)
            if is_failure and cusum.is_significant(settings.threshold):
                self._trigger_cusum(state, cusum, message)
                return
        if is_failure:
            self._check_nearly_always(state, message)

    def expire_rows(self, now: float) -> None:
        for task_type, state in self.table.rows.items():
            settings, alert, cusum = self.get_settings(task_type), state.alert, state.triggered_cusum
            if alert and cusum and (not settings.enabled or now > alert.time.timestamp() + settings.accept_after):
                summary = f"{format_task_type(task_type)} now take {cusum.recent.rate:.0%} failures as their baseline"
                self._resolve_alert(state, cusum.recent, now, summary)
                state.is_rate_accepted = settings.enabled
                self.table.touch(task_type)

    def get_firing_alerts(self) -> Iterable[Alert | None]:
        return (state.alert for state in self.table.rows.values())

    def _hash_labels(self, message: TaskEnded) -> list[int]:
        cache_key = (message.model, *message.labels, *message.labels.values())
        if (label_hashes := self._label_hashes.get(cache_key)) is None:
            label_hashes = self._label_hashes.put(cache_key, [*map(_hash_label, _select_labels(message))])
        return label_hashes

    def _check_nearly_always(self, state: FailureRateState, message: TaskEnded) -> None:
        """A type that has never worked has no baseline to rise from. It recovers to the prior rate of an empty one."""
        counts = state.finished_tasks
        counts.decay_to(BASELINE_TASKS)
        if counts.rate < NEARLY_ALWAYS_RATE - 0.1:
            state.is_rate_accepted = False
        elif (
            counts.rate >= NEARLY_ALWAYS_RATE
            and counts.total >= _MIN_NEARLY_ALWAYS_TASKS
            and not state.is_rate_accepted
        ):
            self._trigger_cusum(state, Cusum(_LARGE_ODDS_RATIO, 0, recent=copy(counts)), message)

    def _trigger_cusum(self, state: FailureRateState, cusum: Cusum, message: TaskEnded) -> None:
        state.triggered_cusum, cusum.score = cusum, 0
        state.damper.record_firing(message.time)
        self._fire_alert(state, cusum, message)

    def _check_recovery(self, state: FailureRateState, cusum: Cusum, message: TaskEnded, is_failure: bool) -> None:
        """Run the CUSUM in reverse, and resolve the alert when the score for the baseline rate passes `threshold`."""
        if message.outcome in _STOPPED_OUTCOMES:  # a stopped task is not evidence of recovery
            return
        cusum.recent.total += 1
        cusum.recent.failed += is_failure
        max_rate = scale_odds(cusum.baseline_rate, _LARGE_ODDS_RATIO)
        if state.is_inhibited:  # resolve before the dependency's alert does, or this one would be sent after the outage
            max_rate = max(max_rate, _MAX_OUTAGE_RATE)
        elevated_rate = min(max(cusum.recent.rate, scale_odds(cusum.baseline_rate, _SMALL_ODDS_RATIO)), max_rate)
        cusum.score = max(0, cusum.score - compute_weights(cusum.baseline_rate, elevated_rate)[is_failure])
        threshold = self.get_settings(message.partition_key).threshold
        cusum.score = min(cusum.score, 2 * threshold)
        if not cusum.score:
            state.damper.record_unhealthy(message.time)
        if cusum.score > threshold and state.damper.can_resolve(message.time):
            rate_text = _format_percent(cusum.baseline.rate)
            description = f"are back to their usual {rate_text} of failures" if cusum.baseline.total else "now succeed"
            summary = f"{format_task_type(message.partition_key)} {description}"
            self._resolve_alert(state, cusum.baseline, message.time, summary)
        elif is_failure and not cusum.score and state.alert and state.alert.historic and not message.historic:
            self._fire_alert(state, cusum, message)

    def _resolve_alert(self, state: FailureRateState, baseline: OutcomeCounts, time: float, summary: str) -> None:
        self.output.resolve_alert(state.alert, time, summary)
        state.alert = state.triggered_cusum = None
        state.cusums, state.finished_tasks = _create_cusums(baseline), copy(baseline)

    def _fire_alert(self, state: FailureRateState, cusum: Cusum, message: TaskEnded) -> None:
        recent, baseline = cusum.recent, cusum.baseline
        failures = state.failures[-int(recent.failed) :]
        correlated_labels = _find_correlated_labels(failures, state.successes)
        summary = (
            f"{format_task_type(message.partition_key)} are failing:"
            f" {recent.failed:,.0f} of the last {recent.total:,.0f}"
            f" ({recent.rate:.0%}), "
        )
        summary += f"against {_format_percent(baseline.rate)} before" if baseline.total else "and never did better"
        if correlated_labels:
            labels_text = " and ".join(
                f"{truncate_text(name, 40)}={truncate_text(value, 60)}" for name, value in correlated_labels.items()
            )
            summary += f". The failures share {labels_text}"
        evidence = {
            "recent_tasks": int(recent.total),
            "recent_failures": int(recent.failed),
            "baseline_rate": round(baseline.rate, 4),
            "baseline_tasks": int(baseline.total),
            "outcomes": dict(Counter(failure.outcome for failure in failures)),
            "tasks": [failure.task_id for failure in failures],
        }
        # Folding it under a less severe alert would withhold a page for tasks that really fail.
        settings = self.context.config.get_detector_settings(message.partition_key)
        dependency, failure_count = Counter(failure.retried_dependency for failure in failures).most_common(1)[0]
        is_more_severe = _SEVERITIES.index(settings.failure_rate.severity) > _SEVERITIES.index(
            settings.dependency_failing.severity
        )
        state.is_inhibited = bool(dependency) and failure_count > len(failures) / 2 and not is_more_severe
        if state.is_inhibited:
            evidence |= build_retry_evidence(dependency, is_shared=True)
        state.alert = self.output.fire_alert(
            self.name,
            self.get_settings(message.partition_key),
            message.time,
            correlated_labels | ({"task_type": message.partition_key} if message.partition_key else {}),
            summary,
            evidence | ({"shared": correlated_labels} if correlated_labels else {}),
            fingerprint_key=message.partition_key,
            occurrence_key=(message.task_id, message.time),
            historic=message.historic,
        )


def _create_cusums(baseline: OutcomeCounts) -> tuple[Cusum, Cusum]:
    large_shift, small_shift = (OutcomeCounts(baseline.total, baseline.failed) for _ in range(2))
    return Cusum(_LARGE_ODDS_RATIO, 0, large_shift), Cusum(_SMALL_ODDS_RATIO, 2, small_shift)


def _select_labels(message: TaskEnded) -> list[tuple[str, str]]:
    labels = {"model": message.model, "site": ""} | message.labels
    return [label for label in labels.items() if label[1] and label[0] != "task_type"][:_MAX_LABELS]


def _hash_label(label: tuple[str, str]) -> int:
    return crc32("=".join(label).encode())


def _find_correlated_labels(failures: list[Failure], successes: list[list[int]]) -> dict[str, str]:
    """Return the label that most failures have and significantly fewer successes do, or two with similar scores."""
    scores = {}
    for label, failure_count in Counter(label for failure in failures for label in failure.labels).items():
        if failure_count > len(failures) / 2:
            success_counts = OutcomeCounts(
                len(successes), sum(_hash_label(label) in label_hashes for label_hashes in successes)
            )
            scores[label] = compute_log_likelihood_ratio(OutcomeCounts(len(failures), failure_count), success_counts)
    min_score = max(_MIN_CORRELATION_SCORE, 0.9 * max(scores.values(), default=0))
    return dict([label for label in sorted(scores, key=lambda label: -scores[label]) if scores[label] >= min_score][:2])


def _format_percent(rate: float) -> str:
    return f"{rate:.0%}" if rate >= 0.02 else f"{rate:.1%}"
