"""Daily totals as records of the compacted spend topic, which retains them after they have left memory. No I/O.

Each task partition writes a snapshot of each section of its ledger, in chunks keyed `SECTION/PARTITION/INDEX`. A chunk
is columnar, so that a query decodes only the columns that it needs, and holds those of one chunk at a time.
"""

from collections.abc import Iterator, Mapping
from compression import zstd
from itertools import groupby
from operator import itemgetter

import msgspec
from msgspec import Raw, Struct, field

from haltwire.detection.spend.aggregator import RETENTION_DAYS, SpendAggregator, list_tracked_labels
from haltwire.detection.spend.ledger import LATE_SUFFIX, SCOPE_SUFFIX, Ledger, upgrade_totals
from haltwire.schemas.config import Config
from haltwire.schemas.status_records import DaySpend
from haltwire.state.calendar import get_local_day
from haltwire.state.table import Table

HISTORY_DAYS = 400
_MAX_CHUNK_KEY_LENGTH = 200_000
"""In characters, of up to 4 bytes each: a chunk must fit in one record."""
_ROWS_PER_INTERVAL_S = 2000
"""A section is written at most once in its row count divided by this, in seconds."""
_MAX_ROWS_PER_CALL = 10_000
_EXPIRY_INTERVAL_S = 600
_LABEL_RETENTION_S = 86400
"""A label stays in spend keys after its budget is removed, so that the budget is exact if it is put back."""
_FORMAT_1_LABELS = ("task_type", "agent")
"""These have always been stored, although a key of format 1 omits a label that the spend lacked."""

type HistoryRecord = tuple[str, bytes | None]
"""A record's key and value. None is a tombstone."""


class SpendChunk(Struct):
    day: str
    chunk_count: int
    """Of its snapshot. Chunks with a higher index are left over from an earlier one."""
    labels: dict[str, Raw]
    """Each label's column: a list with a string for each row, empty if the row lacks the label."""
    nano_usd_column: Raw = field(name="nano_usd")
    token_column: Raw = field(name="tokens")
    incomplete: bool = False
    input_lost: bool = False
    partial_labels: list[str] = []
    """The labels that have a column, but were not being stored when some of the spend occurred."""

    @property
    def nano_usd(self) -> list[int]:
        return _decode_amounts(self.nano_usd_column)

    @property
    def tokens(self) -> list[int]:
        return _decode_amounts(self.token_column)

    def is_stored_by(self, name: str) -> bool:
        is_complete = name in _FORMAT_1_LABELS or (name in self.labels and name not in self.partial_labels)
        return is_complete or not (any(self.nano_usd) or any(self.tokens))

    def get_column(self, name: str) -> list[str]:
        return _decode_column(self.labels[name]) if name in self.labels else [""] * len(self.nano_usd)


_decode_column = msgspec.msgpack.Decoder(list[str]).decode
_decode_amounts = msgspec.msgpack.Decoder(list[int]).decode
_get_names = itemgetter(slice(1, None, 2))


class SpendHistory:
    def __init__(self, config: Config, aggregator: SpendAggregator, partition: int) -> None:
        self.table: Table[int] = Table(int)
        """The number of chunks on the topic, by section."""
        self.label_expiries: Table[float] = Table(float)
        self._configured_labels = list_tracked_labels(config)
        self._aggregator, self._ledger = aggregator, aggregator.ledger
        self._zone, self._partition = config.zone, partition
        self._next_write_at: dict[str, float] = {}
        self._flags: dict[str, tuple[bool, bool]] = {}
        """By day, its `incomplete` and `input_lost` if either is set."""
        self._next_expiry_at = 0.0

    def close_days(self, now: float) -> None:
        """Call after a restore and before any input, so that no snapshot is replaced by a part of itself."""
        self._aggregator.close_days(self._get_past_day(now, RETENTION_DAYS))

    def refresh_labels(self, now: float) -> None:
        """Track the configured labels, and those that were configured recently. Call after a restore or reload."""
        for name in self._configured_labels:
            self.label_expiries.put(name, now + _LABEL_RETENTION_S)
        for name in [name for name, expires_at in self.label_expiries.rows.items() if expires_at < now]:
            self.label_expiries.pop(name)
        self._aggregator.set_key_labels(self.label_expiries.rows)

    def build_records(self, now: float, day_statuses: Mapping[str, DaySpend]) -> Iterator[HistoryRecord]:
        """Yield the snapshots that are due, and tombstones for expired days. Call after `flush_totals`."""
        self._update_flags(day_statuses, now)
        changed_sections, row_count = self._ledger.changed_sections, 0
        for section in sorted(changed_sections, reverse=True):
            keys = self._ledger.keys_by_section.get(section, [])
            if section.endswith(SCOPE_SUFFIX) or section[:10] < self._get_past_day(now, HISTORY_DAYS):
                changed_sections.remove(section)
            elif now >= self._next_write_at.get(section, 0) and row_count < _MAX_ROWS_PER_CALL:
                changed_sections.remove(section)
                self._next_write_at[section], row_count = now + len(keys) / _ROWS_PER_INTERVAL_S, row_count + len(keys)
                yield from self._build_snapshot(section)
        if now >= self._next_expiry_at:
            self._next_expiry_at = now + _EXPIRY_INTERVAL_S
            yield from self._expire_days(now)

    def _update_flags(self, day_statuses: Mapping[str, DaySpend], now: float) -> None:
        last_closed_day = self._get_past_day(now, RETENTION_DAYS)
        for day, status in day_statuses.items():
            flags = (status.incomplete, status.input_lost)
            if flags != self._flags.get(day, (False, False)):
                self._flags[day] = flags
                sections = {day, day + LATE_SUFFIX} & self._ledger.keys_by_section.keys()
                self._ledger.changed_sections |= sections | ({day} if day > last_closed_day else set())

    def _build_snapshot(self, section: str) -> Iterator[HistoryRecord]:
        chunks = build_chunks(self._ledger, section)
        for index, chunk in enumerate(chunks):
            chunk.incomplete, chunk.input_lost = self._flags.get(chunk.day, (False, False))
            yield self._build_key(section, index), zstd.compress(msgspec.msgpack.encode(chunk), level=1)
        if len(chunks) > self.table.rows.get(section, 0):
            self.table.put(section, len(chunks))

    def _expire_days(self, now: float) -> Iterator[HistoryRecord]:
        self.close_days(now)
        self.refresh_labels(now)
        # Rows outlive their day's closing by two days, in case the next owner's clock or time zone reopens it.
        first_day, first_day_in_memory = (self._get_past_day(now, days) for days in (HISTORY_DAYS, RETENTION_DAYS + 2))
        for section in self._ledger.keys_by_section.keys() - self._ledger.changed_sections:
            if section[:10] < (first_day if section.endswith(LATE_SUFFIX) else first_day_in_memory):
                self._ledger.delete_section(section)
                self._next_write_at.pop(section, None)
                self._flags.pop(section, None)
        for section in [section for section in self.table.rows if section[:10] < first_day]:
            yield from ((self._build_key(section, index), None) for index in range(self.table.pop(section) or 0))

    def _build_key(self, section: str, index: int) -> str:
        return f"{section}/{self._partition}/{index}"

    def _get_past_day(self, now: float, day_count: int) -> str:
        return get_local_day(max(0, now - day_count * 86400), self._zone)


def build_chunks(ledger: Ledger, section: str) -> list[SpendChunk]:
    """Convert a section to at least one chunk. Rows keep their order, so each stays in one chunk across snapshots."""
    batches: list[list[str]] = [[]]
    key_length = 0
    for key in ledger.keys_by_section.get(section, ()):
        if key_length > _MAX_CHUNK_KEY_LENGTH:
            batches.append([])
            key_length = 0
        batches[-1].append(key)
        key_length += len(key)
    return [_build_chunk(ledger, section, keys, len(batches)) for keys in batches]


def _build_chunk(ledger: Ledger, section: str, keys: list[str], chunk_count: int) -> SpendChunk:
    totals = list(map(upgrade_totals, map(ledger.table.rows.__getitem__, keys)))
    nano_usd, tokens = (_clamp_integers(list(map(itemgetter(index), totals))) for index in (0, 1))
    # Consecutive keys have the same names unless the stored labels changed, so each run is transposed as a whole.
    runs = [(names, list(rows)) for names, rows in groupby([key.split("\n") for key in keys], _get_names)]
    columns: dict[str, list[str]] = {name: [] for names, _ in runs for name in names}
    partial_labels, start = set(), 0
    for names, rows in runs:
        end, run_columns = start + len(rows), dict(zip(names, list(zip(*rows, strict=True))[2::2], strict=True))
        for name, column in columns.items():
            column += run_columns.get(name) or [""] * len(rows)
        if any(nano_usd[start:end]) or any(tokens[start:end]):
            partial_labels |= columns.keys() - names
        start = end
    labels = {name: _encode_column(column) for name, column in columns.items()}
    amounts = _encode_column(nano_usd), _encode_column(tokens)
    return SpendChunk(section[:10], chunk_count, labels, *amounts, partial_labels=sorted(partial_labels))


def _encode_column(values: list[str] | list[int]) -> Raw:
    return Raw(msgspec.msgpack.encode(values))


def decode_chunks(records: Mapping[str, bytes]) -> Iterator[SpendChunk]:
    """`records` has the latest value of each key, in the order of writing. An undecodable one raises `ValueError`."""
    chunk_counts: dict[str, int] = {}
    for key, value in reversed(list(records.items())):
        snapshot, _, index = key.rpartition("/")
        try:
            chunk = msgspec.msgpack.decode(zstd.decompress(value), type=SpendChunk)
        except (zstd.ZstdError, msgspec.DecodeError) as error:
            raise ValueError(f"the record {key[:60]!r} is not a chunk of daily totals") from error
        if int(index) < chunk_counts.setdefault(snapshot, chunk.chunk_count):
            yield chunk


def _clamp_integers(values: list[int]) -> list[int]:
    """MessagePack has 64-bit integers, which hold $9 billion. Only a faulty agent reports more in a day."""
    limit = 2**63 - 1
    return values if max(map(abs, values), default=0) <= limit else [max(-limit, min(n, limit)) for n in values]
