"""`haltwire tasks`: lists the running tasks of the whole fleet."""

import argparse
import sys
import time

from haltwire.cli.operator import add_client_options, create_operator_client, join_matchers, print_response
from haltwire.cli.output.tasks import render_task_list
from haltwire.common.formatting import strip_control_characters
from haltwire.operations.formatting import format_missing_partitions
from haltwire.schemas.api.tasks import TASK_PAGE_SIZE, TASK_SORTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("matchers", nargs="*", metavar="MATCHER", help="such as team=shop or 'site=~shop.*'")
    parser.add_argument("--sort", choices=TASK_SORTS, default="cost", help="highest or oldest first; default: cost")
    parser.add_argument("--limit", type=int, default=TASK_PAGE_SIZE, metavar="N", help=f"default: {TASK_PAGE_SIZE}")
    add_client_options(parser)


def run_command(args: argparse.Namespace) -> None:
    client = create_operator_client(args)
    task_list = client.list_tasks(join_matchers(args.matchers), args.sort, args.limit)
    print_response(args, task_list, render_task_list(task_list, time.time()))
    if task_list.missing:
        from haltwire.operations.kafka_client import KafkaOperatorClient  # lazily, as in `create_operator_client`

        hint = " If this host cannot reach the workers, use --url." if isinstance(client, KafkaOperatorClient) else ""
        print(strip_control_characters(format_missing_partitions(task_list.missing)) + hint, file=sys.stderr)
