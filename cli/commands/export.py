"""`haltwire export`: writes events from Kafka as JSON Lines, with secrets masked."""

import argparse
import gzip
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from haltwire.cli.event_sources import EventSource, add_time_range_options
from haltwire.cli.options import add_config_option, load_config
from haltwire.common.formatting import format_count
from haltwire.common.masking import Masker
from haltwire.ingest.event_masking import mask_event
from haltwire.ingest.files import EventOrDeadLetter
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.events import dump_event
from haltwire.schemas.records import DeadLetter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    add_time_range_options(parser)
    parser.add_argument("--task", metavar="ID", help="only this task, with its sub-tasks if it is a root")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="compressed if *.gz; default: standard output"
    )


def run_command(args: argparse.Namespace) -> None:
    config = load_config(args, unset=[])
    source = EventSource.from_time_range(args, config, files=[])
    items = source.read_kafka_events(config, task_id=args.task)
    # A worker has masked what it sends, so only this configuration's own settings remain to be applied.
    needs_masking = source.worker_url is None or config.mask or config.drop_content
    masker = Masker(config.mask, config.drop_content) if needs_masking else None
    with _open_output(args.output) as file:
        event_count, dead_letter_count = _write_events(items, file, masker)
    skipped_suffix = f", leaving out {format_count(dead_letter_count, 'dead letter')}" if dead_letter_count else ""
    print(f"Exported {format_count(event_count, 'event')}{skipped_suffix}.", file=sys.stderr)


def _write_events(items: Iterable[EventOrDeadLetter], file: BufferedIOBase, masker: Masker | None) -> tuple[int, int]:
    """Write the events in `items` to `file`, and return the event count and the dead letter count."""
    event_count = dead_letter_count = 0
    for item in items:
        if isinstance(item, DeadLetter):
            dead_letter_count += 1
        else:
            event_count += 1
            line = dump_event(item)
            file.write((mask_event(item, line, masker) if masker else line) + b"\n")
    return event_count, dead_letter_count


@contextmanager
def _open_output(path: Path | None) -> Iterator[BufferedIOBase]:
    """Open `path`, or stdout. A regular file is replaced atomically, so a failed export keeps the previous file."""
    if path is None or str(path) == "-":
        yield cast(BufferedIOBase, sys.stdout.buffer)
        return
    is_special_file = path.is_symlink() or (path.exists() and not path.is_file())  # such as /dev/stdout
    write_path = path if is_special_file else path.with_name(f".{path.name}.partial")
    try:
        with write_path.open("wb") as file:
            if path.suffix == ".gz":
                with gzip.GzipFile(path.name, "wb", 6, file) as gzip_file:
                    yield gzip_file
            else:
                yield file
        if not is_special_file:
            write_path.replace(path)
    except OSError as error:
        raise HaltwireError(f"{path}: {error.strerror}") from None
    finally:
        if not is_special_file and write_path.exists():
            write_path.unlink()
