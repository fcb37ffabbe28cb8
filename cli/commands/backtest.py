"""`haltwire backtest`: replays past events under one or two configurations. It sends no notifications."""

import argparse
import math
import multiprocessing
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from haltwire.cli.event_sources import EventSource, add_event_source_arguments
from haltwire.cli.options import add_config_option, get_config_path, load_config
from haltwire.cli.output.backtest import render_backtests
from haltwire.cli.output.report import print_blocks
from haltwire.config.loader import load_yaml
from haltwire.ingest.files import EventOrDeadLetter
from haltwire.reports.backtest import Backtest, run_backtest
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.events import Event, get_event_time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_event_source_arguments(parser)
    add_config_option(parser)
    parser.add_argument("--against", type=Path, metavar="FILE", help="a second configuration to compare with")
    parser.add_argument("--json", action="store_true", help="write the results as JSON")


def run_command(args: argparse.Namespace) -> None:
    config, config_name = load_config(args, unset=[]), str(get_config_path(args) or "defaults")
    source = EventSource.from_arguments(args, config)
    if args.against:
        # Override the second configuration's `kafka` section, so that both read the same events.
        second_config = load_yaml(args.against, Config, unset=[]).model_copy(update={"kafka": config.kafka})
        results = _run_in_parallel(source, (config, config_name), (second_config, str(args.against)))
    else:
        results = [_run_backtest(source, config, config_name)]
    if args.json:
        sys.stdout.buffer.write(msgspec.json.encode({"backtests": results}) + b"\n")
    else:
        print_blocks(render_backtests(results))


def _run_backtest(source: EventSource, config: Config, config_name: str) -> Backtest:
    items = source.read_events(config)
    return run_backtest(
        _filter_since(source, items, config) if source.since > -math.inf else items, config, config_name, source.until
    )


def _filter_since(
    source: EventSource, items: Iterable[EventOrDeadLetter], config: Config
) -> Iterator[EventOrDeadLetter]:
    """Yield the items at or after `source.since`. A dead letter takes the time of the preceding event."""
    zone, event_time = config.zone, source.since
    for item in items:
        if isinstance(item, Event):
            event_time = get_event_time(item, zone, source.request_time, event_time)
        if event_time >= source.since:
            yield item


def _run_in_parallel(source: EventSource, first: tuple[Config, str], second: tuple[Config, str]) -> list[Backtest]:
    """Backtest `second` in a subprocess. Each run reads `source` itself: `timezone` and `otlp` affect parsing."""
    spawn_context, default_sigint_args = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    with (
        tempfile.TemporaryDirectory() as spool_directory,
        ProcessPoolExecutor(1, spawn_context, signal.signal, default_sigint_args) as pool,
    ):
        files = [
            _spool_pipe(path, Path(spool_directory, f"pipe-{number}"))
            for number, path in enumerate(dict.fromkeys(source.files), 1)
        ]
        source = replace(source, files=files)
        second_future = pool.submit(_run_backtest, source, *second)
        return [_run_backtest(source, *first), second_future.result()]


def _spool_pipe(path: str, spool_path: Path) -> str:
    """Return a path that can be read twice: `path` itself, or `spool_path` with a copy if `path` is a pipe."""
    if not (path == "-" or path.startswith("/dev/") or Path(path).is_fifo()):
        return path
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as pipe, spool_path.open("wb") as file:
            shutil.copyfileobj(pipe, file)
    except OSError as error:
        raise HaltwireError(f"cannot copy {path} to {spool_path.parent}: {error.strerror}") from None
    return str(spool_path)
