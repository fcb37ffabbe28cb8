"""Stores steps on disk until the cited tasks are known. The input may be a pipe, so it is read only once."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from haltwire.reports.runs import Step
from haltwire.schemas.errors import HaltwireError

_BATCH_BYTES = 1 << 20


class Spool:
    """Each step stores the offset of its task's previous step, so a run needs only the offset of its last step."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._reader = io.BufferedReader(file, 1024)
        self._written_bytes = 0
        self._batch = bytearray()
        self._encode_into = msgspec.json.Encoder().encode_into
        self._decode = msgspec.json.Decoder(Step).decode

    def append_step(self, step: Step) -> int:
        """Return the offset of `step`."""
        batch = self._batch
        offset = self._written_bytes + len(batch)
        self._encode_into(step, batch, -1)
        batch += b"\n"
        if len(batch) > _BATCH_BYTES:
            self._write_batch()
        return offset

    def read_steps_reversed(self, offset: int) -> Iterator[Step]:
        """Yield a task's steps from `offset` backwards. Call only after the last `append_step`."""
        self._write_batch()
        while offset >= 0:
            self._reader.seek(offset)
            step = self._decode(self._reader.readline())
            yield step
            offset = step.previous_offset

    def _write_batch(self) -> None:
        try:
            while self._batch:
                byte_count = self._file.write(self._batch)
                self._written_bytes += byte_count
                del self._batch[:byte_count]
        except OSError as error:
            raise HaltwireError(
                f"cannot write the step spool in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            ) from None


@contextmanager
def open_temporary_spool() -> Iterator[Spool]:
    """Spooled steps are unmasked, so the file is anonymous and is deleted when the process exits."""
    with tempfile.TemporaryFile(buffering=0) as file:
        yield Spool(file)
