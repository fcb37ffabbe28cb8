"""Sums chunks of daily totals into a spend report. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from heapq import nsmallest
from itertools import compress, repeat
from operator import neg

from haltwire.common.formatting import format_count
from haltwire.common.money import to_usd
from haltwire.detection.spend.history import SpendChunk
from haltwire.detection.spend.ledger import OTHER
from haltwire.schemas.api.spend import SpendQuery, SpendReport, SpendRow

_TOKEN_BITS = 80
"""A sum holds nano-dollars above this many bits and tokens below them, which halves the dictionary updates."""
_MAX_LISTED_DAYS = 5

type _Sums = defaultdict[str, int]
"""By group: the values of the `by` labels, separated by newlines."""


def build_report(
    chunks: Sequence[SpendChunk], query: SpendQuery, days: tuple[date, date], timezone: str
) -> SpendReport:
    sums_by_day: defaultdict[str, _Sums] = defaultdict(lambda: defaultdict(int))
    for chunk in chunks:
        _add_chunk(sums_by_day[chunk.day if query.daily else ""], chunk, query)
    sums_by_group = _merge_sums(sums_by_day.values()) if query.daily else sums_by_day[""]
    groups = list(compress(sums_by_group, sums_by_group.values()))
    ranked = zip(map(neg, filter(None, sums_by_group.values())), groups, strict=True)
    listed = {group for _, group in nsmallest(query.limit, ranked)} if query.limit else set(groups)
    total_nano_usd, total_tokens = _unpack_sum(sum(sums_by_group.values()))
    return SpendReport(
        first_day=days[0],
        last_day=days[1],
        timezone=timezone,
        by=query.by,
        daily=query.daily,
        source="totals",
        rows=[row for day in sorted(sums_by_day) for row in _build_rows(day, sums_by_day[day], listed, query.by)],
        total_usd=to_usd(total_nano_usd),
        total_tokens=total_tokens,
        group_count=len(groups),
        incomplete=any(chunk.incomplete for chunk in chunks),
        input_lost=any(chunk.input_lost for chunk in chunks),
        notes=_list_notes(chunks, query, groups),
    )


def _add_chunk(sums: _Sums, chunk: SpendChunk, query: SpendQuery) -> None:
    columns = [chunk.get_column(name) for name in query.by]
    groups: Iterable[str] = repeat("")
    if columns:
        groups = columns[0] if len(columns) == 1 else map("\n".join, zip(*columns, strict=True))
    rows: Iterable[tuple[str, int, int]] = zip(groups, chunk.nano_usd, chunk.tokens, strict=False)
    if query.match:
        values = zip(*map(chunk.get_column, query.match), strict=True)
        rows = compress(rows, map(tuple(query.match.values()).__eq__, values))
    for group, nano_usd, tokens in rows:
        sums[group] += (nano_usd << _TOKEN_BITS) + tokens


def _unpack_sum(packed: int) -> tuple[int, int]:
    """Tokens are signed, since usage that was counted twice is subtracted."""
    nano_usd = (packed + (1 << _TOKEN_BITS - 1)) >> _TOKEN_BITS
    return nano_usd, packed - (nano_usd << _TOKEN_BITS)


def _merge_sums(all_sums: Iterable[_Sums]) -> _Sums:
    merged: _Sums = defaultdict(int)
    for sums in all_sums:
        for group, amount in sums.items():
            merged[group] += amount
    return merged


def _build_rows(day: str, sums: _Sums, listed: set[str], names: list[str]) -> list[SpendRow]:
    def build_row(values: Sequence[str], amount: int, is_remainder: bool = False) -> SpendRow:
        nano_usd, tokens = _unpack_sum(amount)
        labels, row_day = dict(zip(names, values, strict=False)), date.fromisoformat(day) if day else None
        return SpendRow(day=row_day, labels=labels, spent_usd=to_usd(nano_usd), tokens=tokens, remainder=is_remainder)

    amounts = sorted((-sums[group], group) for group in listed & sums.keys() if sums[group])
    rows = [build_row(group.split("\n"), -amount) for amount, group in amounts]
    if remainder := sum(sums.values()) + sum(amount for amount, _ in amounts):
        rows.append(build_row([OTHER] * len(names), remainder, is_remainder=True))
    return rows


def _list_notes(chunks: Sequence[SpendChunk], query: SpendQuery, groups: list[str]) -> list[str]:
    notes = []
    if days := {chunk.day for chunk in chunks if chunk.input_lost}:
        notes.append(f"Spend is incomplete on {_format_days(days)}: input was lost or cannot be read.")
    if days := {chunk.day for chunk in chunks if chunk.incomplete and not chunk.input_lost}:
        notes.append(f"Spend on {_format_days(days)} includes estimates at fallback_price, for models with no price.")
    for name in dict.fromkeys((*query.by, *query.match)):
        if days := {chunk.day for chunk in chunks if not chunk.is_stored_by(name)}:
            notes.append(f"Spend from before {name} was stored counts as unlabelled, on {_format_days(days)}.")
    if OTHER in "\n".join(groups):
        notes.append(f"A label had too many values in a day to store each one; the rest are {OTHER}.")
    return notes


def _format_days(days: set[str]) -> str:
    if len(days) > _MAX_LISTED_DAYS:
        return f"{format_count(len(days), 'day')} from {min(days)} to {max(days)}"
    return ", ".join(sorted(days))
