"""Atomic checkpoints of a stage's tables and input offsets. No I/O.

Each owner of a partition writes its own log: a full checkpoint, then incremental ones with the changed rows. Once most
logged rows are stale, it writes a new full checkpoint and deletes the earlier ones. A checkpoint is split into chunks,
keyed `partition/epoch/number/base/chunk_index/chunk_count`. No key is written twice, so neither topic compaction nor
a zombie owner can corrupt a log. A checkpoint with a missing chunk is ignored.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from compression import zstd
from contextlib import suppress
from itertools import count, takewhile
from typing import Any, NamedTuple

from msgspec import DecodeError, Raw, Struct, field

from haltwire.schemas.errors import HaltwireError
from haltwire.state.table import Table
from haltwire.streams.runtime.serialization import CHECKPOINT_VERSION, encode_json, get_json_decoder

log = logging.getLogger(__name__)

CHUNK_BYTES = 512 * 1024
_MAX_INCREMENTAL_CHECKPOINTS = 500
_MIN_COMPACTION_BYTES = 1024 * 1024
_COPY_BATCH_ROWS = 1000
_ENCODE_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_CHUNK_KEY_PATTERN = re.compile(r"[0-9]{1,20}(/[0-9]{1,20}){5}")

type Tables = Mapping[str, Table[Any]]
type _KeysByTable = dict[str, list[str]]


class _Header(Struct):
    version: int = field(name="format")


class _CheckpointLine(_Header):
    offsets: dict[str, int] = field(name="positions")
    rows: dict[str, Raw]
    removed: dict[str, list[str]]
    newest: dict[str, list[str]] = {}
    """The keys to move to the end of each table, in order. A table's order is its eviction order."""


class _ChunkKey(NamedTuple):
    partition: int
    epoch: int
    number: int
    base: int
    """The number of the full checkpoint that this one extends. Equal to `number` in a full checkpoint."""
    chunk_index: int
    chunk_count: int


class PendingCheckpoint:
    """A checkpoint under construction: JSON lines, each of which overrides the earlier ones.

    `copy_batch` serializes rows in batches while the stage keeps processing. `finish_snapshot` appends the rows that
    changed in the meantime, so the result is a consistent snapshot of the state at that call.
    """

    def __init__(self, key_prefix: str, tables: Tables, is_full: bool) -> None:
        self.is_full = is_full
        self.row_count = 0
        self._key_prefix = key_prefix
        self._lines: list[bytes] = []
        for table in tables.values():
            table.collect_changes()
        self._uncopied_keys = {name: list(table.rows if is_full else table.changed) for name, table in tables.items()}
        self._newest_keys = {name: [] if is_full else _list_newest_keys(table) for name, table in tables.items()}
        for table in tables.values():
            table.changed.clear()

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._lines))

    def copy_batch(self, tables: Tables) -> bool:
        """Serialize one batch of rows. Returns False, copying nothing, once no table has more than a batch left."""
        name, keys = max(self._uncopied_keys.items(), key=lambda item: len(item[1]))
        if len(keys) <= _COPY_BATCH_ROWS:
            return False
        self._append_line(tables, {name: keys[:_COPY_BATCH_ROWS]}, {}, {})
        del keys[:_COPY_BATCH_ROWS]
        return True

    def finish_snapshot(self, tables: Tables, offsets: dict[str, int]) -> None:
        for table in tables.values():
            table.collect_changes()
        remaining_keys = {name: [*self._uncopied_keys[name], *table.changed] for name, table in tables.items()}
        newest_keys = {name: self._newest_keys[name] + _list_newest_keys(table) for name, table in tables.items()}
        self._append_line(tables, remaining_keys, offsets, {name: keys for name, keys in newest_keys.items() if keys})
        for table in tables.values():
            table.changed.clear()

    def build_chunks(self) -> dict[str, bytes]:
        """Compress the checkpoint and return its chunks by record key."""
        compressed = zstd.compress(b"\n".join(self._lines), level=1)
        starts = range(0, len(compressed), CHUNK_BYTES)
        return {
            f"{self._key_prefix}/{index}/{len(starts)}": compressed[start : start + CHUNK_BYTES]
            for index, start in enumerate(starts)
        }

    def _append_line(
        self, tables: Tables, keys_by_table: _KeysByTable, offsets: dict[str, int], newest: _KeysByTable
    ) -> None:
        encoded_rows, removed_keys = {}, {}
        for name, keys in keys_by_table.items():
            if not keys:
                continue
            rows = tables[name].rows
            self.row_count += len(keys)
            existing_rows = {key: rows[key] for key in keys if key in rows}
            encoded_rows[name] = Raw(_encode_rows(name, existing_rows))
            if len(existing_rows) < len(keys):
                removed_keys[name] = [key for key in keys if key not in rows]
        self._lines.append(
            encode_json(_CheckpointLine(CHECKPOINT_VERSION, offsets, encoded_rows, removed_keys, newest))
        )


class CheckpointLog:
    def __init__(self, partition: int, stored: Mapping[str, bytes], generation: int, min_epoch: int = 0) -> None:
        """`stored` is the content of the state topic, and `generation` is the consumer group's generation id.

        The new `epoch` exceeds those in `stored` and also `min_epoch`, since the state topic may have been lost.
        """
        self._partition = partition
        self._stored_keys = {
            _ChunkKey(*map(int, key.split("/"))): key
            for key in stored
            if key.startswith(f"{partition}/") and _CHUNK_KEY_PATTERN.fullmatch(key)
        }
        self._live_keys = list(self._stored_keys.values())
        # The low 32 bits order two owners that restored the same state. The high bits increase even if the group's
        # generation is reset.
        self.epoch = ((max([min_epoch, *(key.epoch for key in self._stored_keys)]) >> 32) + 1 << 32) + generation
        self.latest_id = (0, 0)
        """The epoch and number of the last checkpoint that was restored or committed."""
        self.dropped_row_count = 0
        """The number of stored rows that `restore_tables` could not decode."""
        self._number = self._base = 0
        self._row_count = self._size_bytes = 0

    def restore_tables(self, stored: Mapping[str, bytes], tables: Tables) -> dict[str, int] | None:
        """Load `tables` from the latest complete full checkpoint and its increments, and return the input offsets.

        Returns None if `stored` has no complete full checkpoint.
        """
        offsets = None
        for keys in self._list_restorable_checkpoints():
            number = keys[0].number
            try:
                content = zstd.decompress(b"".join(stored[self._stored_keys[key]] for key in keys))
                lines = [_parse_line(line) for line in content.split(b"\n")]
            except zstd.ZstdError, DecodeError:
                log.error(
                    "ignored checkpoint %d of partition %d and later ones: it is corrupt", number, self._partition
                )
                break
            for line in lines:
                self._apply_line(line, tables)
                offsets = line.offsets
            self.latest_id = keys[0].epoch, number
        return offsets

    def has_checkpoint(self, checkpoint_id: tuple[int, int]) -> bool:
        """Whether `restore_tables` would reach the checkpoint `checkpoint_id`, or a later one."""
        checkpoints = self._list_restorable_checkpoints()
        return checkpoint_id <= ((checkpoints[-1][0].epoch, checkpoints[-1][0].number) if checkpoints else (0, 0))

    def begin_checkpoint(self, tables: Tables) -> PendingCheckpoint:
        """Start the next checkpoint. The previous one must have been finished and committed."""
        self._number += 1
        live_row_count = sum(len(table.rows) for table in tables.values())
        is_mostly_stale = self._size_bytes > _MIN_COMPACTION_BYTES and self._row_count > 2 * live_row_count
        if not self._base or is_mostly_stale or self._number - self._base > _MAX_INCREMENTAL_CHECKPOINTS:
            self._base = self._number
        key_prefix = f"{self._partition}/{self.epoch}/{self._number}/{self._base}"
        return PendingCheckpoint(key_prefix, tables, is_full=self._base == self._number)

    def commit_checkpoint(self, checkpoint: PendingCheckpoint, keys: list[str]) -> list[str]:
        """Record that the broker has acknowledged the chunks under `keys`. Returns the keys that are now obsolete."""
        self.latest_id = self.epoch, self._number
        obsolete_keys: list[str] = []
        if checkpoint.is_full:
            obsolete_keys, self._live_keys, self._row_count, self._size_bytes = self._live_keys, [], 0, 0
        self._live_keys += keys
        self._row_count += checkpoint.row_count
        self._size_bytes += checkpoint.size_bytes
        return obsolete_keys

    def _list_restorable_checkpoints(self) -> list[list[_ChunkKey]]:
        """Return the chunks of the latest complete full checkpoint, and of each complete one that follows it."""
        checkpoints: defaultdict[tuple[int, int], list[_ChunkKey]] = defaultdict(list)
        for key in sorted(self._stored_keys):
            checkpoints[key.epoch, key.number].append(key)
        complete = {(epoch, n): keys for (epoch, n), keys in checkpoints.items() if len(keys) == keys[0].chunk_count}
        epoch, base = max(((epoch, n) for (epoch, n), keys in complete.items() if keys[0].base == n), default=(0, 0))
        return list(takewhile(bool, (complete.get((epoch, number), []) for number in count(base))))

    def _apply_line(self, line: _CheckpointLine, tables: Tables) -> None:
        for name, table in tables.items():
            rows = table.rows
            if name in line.rows:
                rows.update(self._decode_rows(name, line.rows[name], table.value_type))
            for key in line.removed.get(name, ()):
                rows.pop(key, None)
            for key in line.newest.get(name, ()):
                if key in rows:
                    rows[key] = rows.pop(key)

    def _decode_rows(self, name: str, encoded_rows: Raw, value_type: Any) -> dict[str, Any]:
        """Drop a row that cannot be decoded: raising would stop every later owner of the partition too."""
        with suppress(DecodeError):
            return get_json_decoder(dict[str, value_type]).decode(encoded_rows)  # type: ignore[no-any-return]
        rows = {}
        for key, encoded_row in get_json_decoder(dict[str, Raw]).decode(encoded_rows).items():
            try:
                rows[key] = get_json_decoder(value_type).decode(encoded_row)
            except DecodeError:
                log.error("dropped a row of table %s of partition %d: it cannot be decoded", name, self._partition)
                self.dropped_row_count += 1
        return rows


def _list_newest_keys(table: Table[Any]) -> list[str]:
    """Return the changed keys at the end of `table`, in order. They include all that were inserted or moved."""
    return list(takewhile(table.changed.__contains__, reversed(table.rows)))[::-1]


def _encode_rows(name: str, rows: dict[str, Any]) -> bytes:
    """Omit a row that cannot be encoded: after a crash, the same input would produce it again."""
    with suppress(*_ENCODE_ERRORS):
        return encode_json(rows)
    encodable_rows = {}
    for key, row in rows.items():
        try:
            encode_json({key: row})
        except _ENCODE_ERRORS as error:
            log.error("omitted a row of table %s from the checkpoint: %s", name, type(error).__name__)
        else:
            encodable_rows[key] = row
    return encode_json(encodable_rows)


def _parse_line(content: bytes) -> _CheckpointLine:
    if not 1 <= (version := get_json_decoder(_Header).decode(content).version) <= CHECKPOINT_VERSION:
        raise HaltwireError(
            f"the stored state has format {version} and this haltwire reads up to format {CHECKPOINT_VERSION}; "
            "upgrade it"
        )
    line: _CheckpointLine = get_json_decoder(_CheckpointLine).decode(content)
    return line
