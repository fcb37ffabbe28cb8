"""Reads events from files, standard input or a time range on Kafka, and displays progress on a terminal."""

import argparse
import io
import math
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

from haltwire.cli.errors import convert_file_errors
from haltwire.cli.options import add_brokers_option, parse_time_option
from haltwire.ingest.files import EventFileReader, EventOrDeadLetter, merge_by_time
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import DeadLetter

if TYPE_CHECKING:
    from rich.progress import Progress

_SMALL_FILE_BYTES = 256 * 1024
_PROGRESS_DELAY_S = 0.5
_REFRESH_INTERVAL_S = 0.1


def add_event_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="events or traces; - for stdin; default: Kafka")
    add_time_range_options(parser)


def add_time_range_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="TIME", help="start time, or a duration before now, such as 24h")
    parser.add_argument("--until", metavar="TIME", help="end time (default: the last event)")
    add_brokers_option(parser)
    parser.add_argument("--url", help="read the events through this worker's API, with $HALTWIRE_TOKEN")


@dataclass(frozen=True)
class EventSource:
    """The input of `report`, `backtest` and `export`: `files`, or a time range on Kafka if `files` is empty."""

    files: list[str]
    since: float
    until: float | None
    request_time: float
    """The end of the Kafka range if `until` is None, so that repeated reads return the same events."""
    worker_url: str | None = None
    """The worker that reads Kafka on the command's behalf."""

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, config: Config) -> EventSource:
        if args.files and (args.brokers or args.url):
            raise HaltwireError(f"FILE arguments and {'--url' if args.url else '--brokers'} are mutually exclusive")
        if not (args.files or args.since or args.until or args.brokers or args.url):
            raise HaltwireError("expected event files, or a time range to read from Kafka, such as --since 24h")
        return cls.from_time_range(args, config, args.files)

    @classmethod
    def from_time_range(cls, args: argparse.Namespace, config: Config, files: list[str]) -> EventSource:
        since = parse_time_option("--since", args.since, config) if args.since else -math.inf
        until = parse_time_option("--until", args.until, config) if args.until else None
        if until is not None and until <= since:
            raise HaltwireError("--since must be earlier than --until")
        if args.url is not None and args.brokers:
            raise HaltwireError("--url and --brokers are mutually exclusive")
        has_brokers = "brokers" in config.kafka.model_fields_set
        worker_url = args.url if args.url is not None or has_brokers else os.environ.get("HALTWIRE_URL") or None
        return cls(files, since, until, time.time(), worker_url)

    def read_events(self, config: Config, lookback_s: float = 0) -> Iterator[EventOrDeadLetter]:
        """Read `files` in full, or read Kafka starting `lookback_s` seconds before `since`."""
        return read_event_files(self.files, config) if self.files else self.read_kafka_events(config, lookback_s)

    def read_kafka_events(
        self, config: Config, lookback_s: float = 0, task_id: str | None = None
    ) -> Iterator[EventOrDeadLetter]:
        since, until = self.since - lookback_s if self.since > lookback_s else None, self.until or self.request_time
        # Imported lazily, so that a command that reads files loads neither the HTTP client nor the Kafka client.
        if self.worker_url is not None:
            from haltwire.operations.http_client import HttpOperatorClient

            yield from HttpOperatorClient(self.worker_url, config).read_history(since, until, task_id)
            return
        from haltwire.streams.kafka.history import read_history

        with closing(_ReadProgress()) as progress:
            yield from read_history(config, since, until, task_id, progress.refresh_display)


def read_event_files(paths: list[str], config: Config) -> Iterator[EventOrDeadLetter]:
    """Yield the events and dead letters in `paths`, merged by time. The path `-` is standard input.

    Raises `HaltwireError` if a file cannot be opened, or after the last item if every item was a dead letter.
    """
    return chain.from_iterable(_iterate_segments([str(path) for path in paths], config))


def _iterate_segments(paths: list[str], config: Config) -> Iterator[Iterator[EventOrDeadLetter]]:
    """Yield one iterator per item up to the first event, then the remainder, which adds no Python call per event."""
    with ExitStack() as stack, closing(_ReadProgress()) as progress:
        items = merge_by_time([_read_file(path, config, stack, progress) for path in dict.fromkeys(paths)], config)
        first_dead_letter: DeadLetter | None = None
        for item in items:
            yield iter([item])
            if not isinstance(item, DeadLetter):
                yield items
                return
            first_dead_letter = first_dead_letter or item
        if first_dead_letter:
            raise HaltwireError(f"no line could be read; {first_dead_letter.source}: {first_dead_letter.reason}")


def _read_file(path: str, config: Config, stack: ExitStack, progress: _ReadProgress) -> Iterator[EventOrDeadLetter]:
    source_name = "stdin" if path == "-" else path
    with convert_file_errors(source_name):
        stream = cast(io.BufferedReader, sys.stdin.buffer) if path == "-" else _open_file(Path(path), stack)
    progress.track_stream(stream)
    return EventFileReader(source_name, config, progress.refresh_display).read_events(stream)


def _open_file(path: Path, stack: ExitStack) -> io.BufferedReader:
    """Buffer a file of up to `_SMALL_FILE_BYTES` in memory: the file count may exceed the descriptor limit."""
    if path.is_file() and path.stat().st_size <= _SMALL_FILE_BYTES:
        return io.BufferedReader(io.BytesIO(path.read_bytes()))
    return stack.enter_context(path.open("rb"))


class _ReadProgress:
    """A transient progress line on stderr. It appears only on a terminal, after `_PROGRESS_DELAY_S` of reading."""

    def __init__(self) -> None:
        self._streams: list[io.BufferedReader] = []
        self._total_bytes = 0
        self._next_refresh_time = time.monotonic() + _PROGRESS_DELAY_S if sys.stderr.isatty() else math.inf
        self._display: Progress | None = None

    def track_stream(self, stream: io.BufferedReader) -> None:
        """Add the size of `stream` to the total if it is a regular file. A pipe has no size."""
        if not isinstance(stream.raw, io.BytesIO) and stat.S_ISREG((file_stat := os.fstat(stream.fileno())).st_mode):
            self._streams.append(stream)
            self._total_bytes += file_stat.st_size

    def refresh_display(self) -> None:
        if time.monotonic() < self._next_refresh_time:
            return
        self._next_refresh_time = time.monotonic() + _REFRESH_INTERVAL_S
        # rich is imported on first use, so that a short or redirected read does not load `rich.progress`.
        from rich.control import Control

        display = self._display = self._display or _create_progress_display(self._total_bytes)
        with display.console:  # buffers the output into one write
            display.update(display.task_ids[0], completed=sum(stream.tell() for stream in self._streams))
            display.start()  # idempotent
            display.refresh()
            # Return to column 0, so that the command's stdout overwrites the line. Keep the cursor visible, because
            # nothing would restore it if the process were killed.
            display.console.control(Control.move_to_column(0), Control.show_cursor(True))

    def close(self) -> None:
        if self._display:
            self._display.stop()


def _create_progress_display(total_bytes: int) -> Progress:
    """Show the percentage of `total_bytes` that was read, or the elapsed time if `total_bytes` is 0."""
    from rich.console import Console
    from rich.progress import Progress, TaskProgressColumn, TimeElapsedColumn, TotalFileSizeColumn

    columns = (TaskProgressColumn(), "of", TotalFileSizeColumn()) if total_bytes else ("for", TimeElapsedColumn())
    display = Progress(
        "Reading",
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,  # by default rich would send the command's stdout to stderr
        redirect_stderr=False,
    )
    display.add_task("", total=total_bytes or None)
    return display
