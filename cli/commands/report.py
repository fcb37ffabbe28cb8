"""`haltwire report`: builds a health report from past events."""

import argparse
import math
import sys
from pathlib import Path

import msgspec

from haltwire.cli.errors import convert_file_errors
from haltwire.cli.event_sources import EventSource, add_event_source_arguments
from haltwire.cli.options import add_config_option, load_config, parse_time_option
from haltwire.cli.output.report import print_blocks, render_health_report, render_trace
from haltwire.reports.health.builder import ReportOptions, build_health_report
from haltwire.reports.health.cohorts import ComparisonFilter
from haltwire.reports.health.html import render_page
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError

_LOOKBACK_S = 3600
"""Read before `--since` to identify tasks already running then, so that none is evaluated on partial events."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_event_source_arguments(parser)
    add_config_option(parser)
    parser.add_argument("--by", action="append", default=[], metavar="LABEL", help="also group cohorts by this label")
    parser.add_argument(
        "--compare",
        nargs=2,
        default=[],
        metavar=("BEFORE", "AFTER"),
        help="two versions, such as version=1.4 version=1.5, or two periods, such as 14d..7d 7d..",
    )
    parser.add_argument("--trace", action="append", default=[], metavar="TASK_ID", help="show this task's timeline")
    parser.add_argument("--json", action="store_true", help="write the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as one self-contained page")


def run_command(args: argparse.Namespace) -> None:
    config = load_config(args, unset=[])
    source = EventSource.from_arguments(args, config)
    if args.compare and len(set(args.compare)) < 2:
        raise HaltwireError("--compare: BEFORE and AFTER must differ")
    if args.html:
        _validate_html_path(args.html)
    group_by = [label.strip() for labels in args.by for label in labels.split(",") if label.strip()]
    trace_task_ids = list(dict.fromkeys(args.trace))
    report_options = ReportOptions(
        source.since,
        source.until,
        group_by,
        [_parse_comparison_filter(text, config) for text in args.compare],
        trace_task_ids,
    )
    report = build_health_report(source.read_events(config, _LOOKBACK_S), config, report_options)
    if args.html:
        with convert_file_errors(args.html):
            args.html.write_text(render_page(report, len(trace_task_ids)), encoding="utf-8")
    if args.json:
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
        return
    print_blocks(
        map(render_trace, list(report.traces.values())[: len(trace_task_ids)])
        if trace_task_ids
        else render_health_report(report)
    )
    if args.html:
        print(f"Wrote {args.html}")


def _validate_html_path(path: Path) -> None:
    """Validate `path` before reading events, which can be slow and cannot be repeated on a pipe."""
    if not path.parent.is_dir():
        raise HaltwireError(f"{path}: directory {path.parent} does not exist")
    # A user who uses `--html` as a boolean flag would overwrite an input: `--html events.jsonl more.jsonl`.
    if path.is_file() and path.suffix.lower() not in (".html", ".htm") and path.stat().st_size:
        raise HaltwireError(f"--html would overwrite {path}, which is not an .html file")


def _parse_comparison_filter(text: str, config: Config) -> ComparisonFilter:
    label, is_label, value = text.partition("=")
    if is_label:
        return ComparisonFilter(text, lambda run: run.labels.get(label, "") == value)
    since_text, is_period, until_text = text.partition("..")
    if not is_period:
        raise HaltwireError(f"--compare: expected LABEL=VALUE or FROM..TO, got {text!r}")
    since = parse_time_option("--compare", since_text, config) if since_text else -math.inf
    until = parse_time_option("--compare", until_text, config) if until_text else math.inf
    return ComparisonFilter(text, lambda run: since <= run.start_time < until)
