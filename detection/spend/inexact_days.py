"""The days whose spend totals are inexact, and why."""

from collections.abc import Collection
from typing import NamedTuple


class InexactDays(NamedTuple):
    """Both collections are updated in place by their owners."""

    estimated: Collection[str]
    """Some spend was charged at the fallback price."""
    lost: Collection[str]
    """Some input is lost or cannot be read."""

    def get_flags(self, first_day: str, last_day: str) -> tuple[bool, bool]:
        """Return whether a day in the range, which includes `last_day`, is estimated, and whether one is lost."""
        is_estimated, is_lost = (any(first_day <= day <= last_day for day in days) for days in self)
        return is_estimated, is_lost

    def create_snapshot(self) -> set[tuple[str, bool]]:
        return {(day, False) for day in self.estimated} | {(day, True) for day in self.lost}
