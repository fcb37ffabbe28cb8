"""`haltwire replay`: runs the engine in memory over event files. It sends no notifications."""

import argparse

from haltwire.cli.event_sources import read_event_files
from haltwire.cli.options import add_config_option, load_config, parse_time_option
from haltwire.cli.output.records import create_console, render_record, render_summary, write_json
from haltwire.schemas.records import Alert
from haltwire.streams.replay import OutputRecord, Replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="events or traces; - for standard input")
    add_config_option(parser)
    parser.add_argument("--until", metavar="TIME", help="the final event time (default: that of the last event)")
    parser.add_argument("--json", action="store_true", help="write records as JSON Lines")


def run_command(args: argparse.Namespace) -> None:
    config = load_config(args, unset=[])
    until = parse_time_option("--until", args.until, config) if args.until else None
    events = read_event_files(args.files, config)
    if args.json:
        write_json(Replay(config, write_json).run(events, until))
        return
    console, alert_count = create_console(), 0

    def print_record(record: OutputRecord) -> None:
        nonlocal alert_count
        alert_count += isinstance(record, Alert) and record.status == "firing"
        line = render_record(record, config.zone)
        console.print(line) if console.is_terminal else print(line.plain)

    summary = Replay(config, print_record).run(events, until)
    console.print(render_summary(summary, alert_count))
