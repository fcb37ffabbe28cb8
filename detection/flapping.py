"""Delays the resolution of a fleet alert that has fired again soon after it resolved."""

from msgspec import Struct

FLAP_WINDOW_S = 1800
MIN_HOLD_S, MAX_HOLD_S = 600, 3600
MIN_HEALTHY_SAMPLES = 5


class FlapDamper(Struct, array_like=True, gc=False):
    """A first incident resolves at once. After a recurrence, the subject must stay healthy for `hold_s`.

    For a detector that calls `record_healthy`, a recurrence and a recovery are also measured in samples, since a
    subject with little traffic flaps slowly.
    """

    hold_s: float = 0
    unhealthy_at: float = 0
    healthy_count: int = 0

    def record_firing(self, time: float) -> None:
        healthy_s = time - self.unhealthy_at
        hold_s = min(MAX_HOLD_S, max(MIN_HOLD_S, 2 * self.hold_s, 2 * healthy_s))
        self.hold_s = 0 if self.has_expired(time) else hold_s
        self.record_unhealthy(time)

    def record_unhealthy(self, time: float) -> None:
        self.unhealthy_at, self.healthy_count = max(self.unhealthy_at, time), 0

    def record_healthy(self) -> None:
        self.healthy_count += 1

    def can_resolve(self, time: float) -> bool:
        return not self.hold_s or (time >= self.unhealthy_at + self.hold_s and not self._has_few_samples)

    def has_expired(self, time: float) -> bool:
        """Whether an alert at `time` would no longer be a recurrence."""
        return not self.unhealthy_at or (time >= self.expires_at and not self._has_few_samples)

    @property
    def expires_at(self) -> float:
        return self.unhealthy_at + FLAP_WINDOW_S + self.hold_s

    @property
    def _has_few_samples(self) -> bool:
        return 0 < self.healthy_count < MIN_HEALTHY_SAMPLES
