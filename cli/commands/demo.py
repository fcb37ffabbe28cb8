"""`haltwire demo`: runs a simulated fleet against an embedded engine or a running one."""

import argparse

from haltwire.cli.demo.remote import run_remote_demo
from haltwire.cli.logs import configure_logging
from haltwire.cli.options import add_listen_option
from haltwire.common.urls import add_default_scheme


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_mode_option = parser.add_mutually_exclusive_group().add_argument
    add_mode_option("--keep-open", action="store_true", help="afterwards, serve the console until Ctrl-C")
    add_mode_option(
        "--brokers", metavar="HOST:PORT", help="run only the fleet, until Ctrl-C, for an engine on this Kafka"
    )
    add_mode_option("--url", type=add_default_scheme, help="the same, for the worker at this URL")
    add_listen_option(parser)


def run_command(args: argparse.Namespace) -> None:
    configure_logging("error")
    if args.brokers or args.url:
        run_remote_demo(args)
        return
    from haltwire.cli.demo.local import run_local_demo  # imports Faust, which the remote demo does not need

    run_local_demo(args)
