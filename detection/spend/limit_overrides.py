"""The limits that operators have set for the current period, with `raise-limit` or by resuming a budget's command."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial, reduce
from typing import NamedTuple

from msgspec import Struct, structs

from haltwire.detection.fleet_messages import LimitOverrideRequested
from haltwire.detection.spend.limits import UNLIMITED, Amount, compute_maximum
from haltwire.schemas.records import derive_id
from haltwire.state.table import Table


class LimitOverride(Struct, array_like=True):
    request: LimitOverrideRequested
    expires_at: float


class RaisedLimit(NamedTuple):
    limit: Amount
    request: LimitOverrideRequested
    """Of the requests that apply, the one with the highest limit."""


class LimitOverrides:
    """A request replaces earlier ones for its own scope, also with a lower limit. It lowers no narrower scope's."""

    def __init__(self) -> None:
        self.table: Table[LimitOverride] = Table(LimitOverride)
        self._index: defaultdict[str, dict[tuple[str, ...], dict[tuple[str, ...], LimitOverride]]] = defaultdict(dict)
        """By budget name, then by the sorted names of the scope, then by its values."""

    def expire_overrides(self, now: float) -> None:
        """Also rebuilds the index after a restore."""
        self._index.clear()
        for key, override in list(self.table.rows.items()):
            if override.expires_at <= now:
                self.table.pop(key)
            else:
                self._index_override(override)

    def put_request(self, request: LimitOverrideRequested, expires_at: float) -> None:
        key = derive_id(request.budget, request.scope)
        previous = self.table.rows.get(key)
        if previous and previous.expires_at == expires_at:
            if request.limit_nano_usd is None:
                request = structs.replace(request, limit_nano_usd=previous.request.limit_nano_usd)
            if request.limit_tokens is None:
                request = structs.replace(request, limit_tokens=previous.request.limit_tokens)
        self._index_override(self.table.put(key, LimitOverride(request, expires_at)))

    def find_limit(self, budget: str, scope: Mapping[str, str], period_end: float) -> RaisedLimit | None:
        if not (by_names := self._index.get(budget)):
            return None
        overrides = (by_values.get(tuple([scope.get(n, "") for n in names])) for names, by_values in by_names.items())
        candidates = [override.request for override in overrides if override and override.expires_at == period_end]
        requests = [request for request in map(partial(_remove_replaced_units, candidates), candidates) if request]
        if not requests:
            return None
        return RaisedLimit(reduce(compute_maximum, map(_get_limit, requests)), max(requests, key=_get_limit))

    def _index_override(self, override: LimitOverride) -> None:
        scope = dict(sorted(override.request.scope.items()))
        self._index[override.request.budget].setdefault(tuple(scope), {})[tuple(scope.values())] = override


def _remove_replaced_units(
    requests: list[LimitOverrideRequested], request: LimitOverrideRequested
) -> LimitOverrideRequested | None:
    """A later request for a narrower scope replaces `request` in each unit that it sets."""
    later = [other for other in requests if other.scope.keys() > request.scope.keys() and other.time >= request.time]
    for field in ("limit_nano_usd", "limit_tokens"):
        if any(getattr(other, field) is not None for other in later):
            request = structs.replace(request, no_limit=False, **{field: None})
    return request if any(_get_limit(request)) else None


def _get_limit(request: LimitOverrideRequested) -> Amount:
    return UNLIMITED if request.no_limit else Amount(request.limit_nano_usd or 0, request.limit_tokens or 0)
