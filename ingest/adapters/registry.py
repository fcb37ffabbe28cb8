"""Selects the adapter and the attribute keys with which to read a span."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain

from msgspec import Struct

from haltwire.ingest.adapters.base import Adapter
from haltwire.schemas.spans import SpanRole


class ReadPlan(Struct, frozen=True):
    """How to read every span that has the same scope and attribute keys."""

    sender: Adapter
    source: str
    """The sender's name. For an unknown SDK it is the scope's."""
    field_keys: dict[str, str]
    """The attribute key of each field of `SpanFields` that is present."""
    role_tables: list[tuple[str, Mapping[str, SpanRole]]]


class AdapterRegistry:
    """The tables of `conventions` apply to every span, and rank below those of its sender.

    Each sequence is in precedence order. The first convention is the sender of a span that no adapter claims.
    """

    def __init__(self, sdks: Sequence[Adapter], conventions: Sequence[Adapter]) -> None:
        self._conventions = conventions
        self._adapters = [*sdks, *conventions]
        self._by_name = {adapter.name: adapter for adapter in self._adapters}
        self.get_plan = lru_cache(1024)(self._build_plan)
        self.all_keys = frozenset(
            key
            for adapter in self._adapters
            for key in chain(adapter.markers, adapter.roles, adapter.extra_keys, *adapter.keys.values())
        )

    def _build_plan(self, scope: str, keys: frozenset[str]) -> ReadPlan:
        candidates = chain(
            (adapter for adapter in self._adapters if scope.startswith(adapter.scopes)),
            (adapter for adapter in self._adapters if any(marker in keys for marker in adapter.markers)),
        )
        sender = next(candidates, self._conventions[0])
        adapters = list(dict.fromkeys([sender, *self._conventions]))
        field_keys: dict[str, str] = {}
        for adapter in adapters:
            for field, field_candidates in adapter.keys.items():
                if key := next((key for key in field_candidates if key in keys), None):
                    field_keys.setdefault(field, key)
        role_tables = [(key, roles) for adapter in adapters for key, roles in adapter.roles.items() if key in keys]
        # A convention has many instrumentors, two of which may report the same call.
        source = scope if scope and sender in self._conventions else sender.name
        return ReadPlan(sender, source, field_keys, role_tables)

    def find_sender(self, source: str) -> Adapter:
        """Return the adapter of a `ReadPlan.source`."""
        return self._by_name.get(source) or self.get_plan(source, frozenset()).sender
