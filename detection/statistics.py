"""Likelihood tests on counts of failures, shared by the fleet detectors."""

from math import comb, log

from msgspec import Struct

NEARLY_ALWAYS_RATE = 0.9
"""A failure rate that is an incident regardless of the baseline."""


class OutcomeCounts(Struct, array_like=True, gc=False):
    total: float = 0
    failed: float = 0

    @property
    def rate(self) -> float:
        return self.failed / self.total if self.total else 0

    @property
    def smoothed_rate(self) -> float:
        """Laplace's estimate, which is never 0 or 1."""
        return (self.failed + 1) / (self.total + 2)

    def add_counts(self, total: float, failed: float) -> None:
        self.total += total
        self.failed += failed

    def decay_to(self, max_total: float) -> None:
        """Scale both counts down to `max_total`, so that old outcomes lose weight."""
        if self.total > max_total:
            self.failed *= max_total / self.total
            self.total = max_total


def scale_odds(rate: float, odds_ratio: float) -> float:
    return rate * odds_ratio / (1 - rate + rate * odds_ratio)


def compute_weights(baseline_rate: float, elevated_rate: float) -> tuple[float, float]:
    """Return the log-likelihood ratios, `elevated_rate` to `baseline_rate`, of a success and of a failure."""
    return log((1 - elevated_rate) / (1 - baseline_rate)), log(elevated_rate / baseline_rate)


def compute_log_likelihood_ratio(higher: OutcomeCounts, lower: OutcomeCounts) -> float:
    """Compare separate rates with a pooled rate. Return 0 unless `higher.rate` exceeds `lower.rate`."""
    if higher.rate <= lower.rate:
        return 0
    pooled = OutcomeCounts(higher.total + lower.total, higher.failed + lower.failed)
    return _compute_log_likelihood(higher) + _compute_log_likelihood(lower) - _compute_log_likelihood(pooled)


def compute_suffix_probability(abnormal_count: int, normal_count: int, similar_count: int, earlier_count: int) -> float:
    """Return the probability that the latest samples are so divided, if the order of all samples is random.

    `similar_count` of the `earlier_count` samples before them are abnormal too. No distribution is assumed.
    """
    length = abnormal_count + normal_count
    abnormal_choices = comb(similar_count + abnormal_count, abnormal_count)
    normal_choices = comb(earlier_count - similar_count + normal_count, normal_count)
    return abnormal_choices * normal_choices / comb(earlier_count + length, length)


def _compute_log_likelihood(counts: OutcomeCounts) -> float:
    return sum(
        count * log(count / counts.total) for count in (counts.failed, counts.total - counts.failed) if count > 0
    )
