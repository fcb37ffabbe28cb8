"""Reads event files, detecting the format from the content, and merges files by event time."""

import gzip
import heapq
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import BufferedReader
from itertools import chain

from haltwire.common.masking import Masker
from haltwire.ingest.dead_letters import build_dead_letter
from haltwire.ingest.json_records import BYTE_ORDER_MARK, MAX_DOCUMENT_BYTES, is_document, split_document, split_lines
from haltwire.ingest.otlp.json_decoder import decode_json_export, is_json_export
from haltwire.ingest.otlp.spans import SpanConverter
from haltwire.ingest.run_logs import RunLogParser, find_tag
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError, InvalidEventError
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import Event, get_event_time
from haltwire.schemas.records import DeadLetter

type EventOrDeadLetter = Event | DeadLetter

_CHUNK_BYTES = 256 * 1024
_HEAD_BYTES = 4096
_MAX_PREAMBLE_BYTES = 4 * 1024 * 1024  # the limit on other output before the first line of a run log
_UNSUPPORTED_SIGNATURES = {
    (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff", b"{\0", b"[\0", b"\0{", b"\0["): "UTF-16 or UTF-32; save it as UTF-8",
    (b"PK\3\4", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed, and not with gzip; decompress it first",
}


class EventFileReader:
    """Yields the events of one file, and a dead letter for each invalid record. Calls `on_read` after each chunk."""

    def __init__(
        self,
        name: str,
        config: Config,
        on_read: Callable[[], None] = lambda: None,
        converter: SpanConverter | None = None,
    ) -> None:
        self._name = name
        self._masker = Masker(config.mask, config.drop_content)
        self._span_reader = converter or SpanConverter(config.otlp)
        self._on_read = on_read
        self._gzip_dead_letters: list[EventOrDeadLetter] = []

    def read_events(self, stream: BufferedReader) -> Iterator[EventOrDeadLetter]:
        """Raises `HaltwireError` if the file is not UTF-8 text or exceeds a size limit."""
        chunks = self._read_chunks(stream)
        head = b""
        while len(head.lstrip()) < _HEAD_BYTES and len(head) < _MAX_PREAMBLE_BYTES and (chunk := next(chunks, None)):
            head += chunk
        head = head.removeprefix(BYTE_ORDER_MARK)
        for signatures, cause in _UNSUPPORTED_SIGNATURES.items():
            if head.startswith(signatures):
                raise HaltwireError(f"{self._name}: the file is {cause}")
        content = chain([head], chunks)
        return chain(
            self._parse_document(content) if is_document(head) else self._parse_lines(content), self._gzip_dead_letters
        )

    def _read_chunks(self, stream: BufferedReader) -> Iterator[bytes]:
        read = gzip.GzipFile(fileobj=stream).read1 if stream.peek(1)[:1] == b"\x1f" else stream.read1
        try:
            while chunk := read(_CHUNK_BYTES):
                self._on_read()
                yield chunk
        except EOFError, zlib.error, gzip.BadGzipFile:
            reason = "the gzip data is truncated or corrupt; the records before the error were read"
            self._gzip_dead_letters.append(build_dead_letter(b"", reason, self._name, self._masker))

    def _parse_document(self, chunks: Iterable[bytes]) -> Iterator[EventOrDeadLetter]:
        content = bytearray()
        for chunk in chunks:
            content += chunk
            if len(content) > MAX_DOCUMENT_BYTES:
                raise HaltwireError(
                    f"{self._name}: JSON over {MAX_DOCUMENT_BYTES >> 20} MiB must have one record per line"
                )
        spans: list[Event] = []
        for line_number, record in split_document(bytes(content)):
            for item in self._parse_record(record, line_number):
                if isinstance(item, Event) and item.span:
                    spans.append(item)
                else:
                    yield item
        yield from sorted(spans, key=lambda span: span.time if isinstance(span.time, float) else 0)

    def _parse_lines(self, chunks: Iterable[bytes]) -> Iterator[EventOrDeadLetter]:
        lines = chain.from_iterable(split_lines(chunks, self._name))
        preamble, preamble_bytes = [], 0
        for line in lines:
            preamble.append(line)
            preamble_bytes += len(line) + 64
            if find_tag(line) or is_json_export(line) or _is_event(line) or preamble_bytes > _MAX_PREAMBLE_BYTES:
                break
        numbered_lines = enumerate(chain(preamble, lines), 1)
        if preamble and find_tag(preamble[-1]):
            return self._parse_run_log(numbered_lines)
        if preamble and is_json_export(preamble[-1]):
            return chain.from_iterable(self._parse_record(line, line_number) for line_number, line in numbered_lines)
        return self._parse_event_lines(numbered_lines)

    def _parse_event_lines(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[EventOrDeadLetter]:
        for line_number, line in lines:
            try:
                yield parse_event(line)
            except InvalidEventError:
                yield from self._parse_record(line, line_number)

    def _parse_run_log(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[EventOrDeadLetter]:
        parser = RunLogParser()
        for line_number, line in lines:
            source = f"{self._name}:{line_number}"
            try:
                if event := parser.parse_line(line, source):
                    yield event
            except InvalidEventError as error:
                yield build_dead_letter(line.rstrip(), str(error), source, self._masker)

    def _parse_record(self, record: bytes, line_number: int) -> list[EventOrDeadLetter]:
        record = record.rstrip(b"\r\n").removeprefix(BYTE_ORDER_MARK)  # concatenated files may each start with one
        source = f"{self._name}:{line_number}"
        try:
            if not is_json_export(record):
                return [parse_event(record)] if record.strip() else []
            events, errors = self._span_reader.convert_spans(
                decode_json_export(record, self._span_reader.attribute_keys)
            )
        except InvalidEventError as error:
            return [build_dead_letter(record, str(error), source, self._masker)]
        return [*events, *(build_dead_letter(b"", str(error), source, self._masker) for error in errors)]


def _is_event(line: bytes) -> bool:
    with suppress(InvalidEventError):
        return bool(parse_event(line))
    return False


def merge_by_time(files: list[Iterator[EventOrDeadLetter]], config: Config) -> Iterator[EventOrDeadLetter]:
    """Merge `files` by event time, preserving the order within each. An item with no time uses the previous item's."""
    if len(files) == 1:
        return files[0]
    zone, now = config.zone, time.time()

    def add_sort_keys(
        index: int, items: Iterator[EventOrDeadLetter]
    ) -> Iterator[tuple[float, bool, int, EventOrDeadLetter]]:
        timestamp = 0.0
        for item in items:
            if isinstance(item, Event):
                timestamp = get_event_time(item, zone, now, timestamp)
            yield timestamp, isinstance(item, Event) and item.type in ("end", "verdict", "wait"), index, item

    return (entry[-1] for entry in heapq.merge(*(add_sort_keys(index, items) for index, items in enumerate(files))))
