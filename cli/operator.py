"""Options, prompts and request submission shared by the operator commands."""

import argparse
import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json
from rich.console import RenderableType

from haltwire.cli.options import add_brokers_option, add_config_option, load_config
from haltwire.cli.output.records import create_console
from haltwire.cli.output.status import render_command
from haltwire.common.formatting import strip_control_characters
from haltwire.schemas.api.requests import ConfirmationRequiredError, OperatorRequest
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Record
from haltwire.status.listing import parse_filter

if TYPE_CHECKING:
    from haltwire.operations.http_client import HttpOperatorClient
    from haltwire.operations.kafka_client import KafkaOperatorClient


def add_client_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_config_option(parser)
    add_brokers_option(parser)
    parser.add_argument("--url", help="use this worker's API, with $HALTWIRE_TOKEN; default: $HALTWIRE_URL")


def add_action_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-r", "--reason", "--comment", metavar="TEXT", help="the reason, recorded with the author")
    parser.add_argument("--author", metavar="NAME", help="default: your user name; a named token overrides it")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask for confirmation")
    add_client_options(parser)


def add_scope_arguments(parser: argparse.ArgumentParser, metavar: str, help: str) -> None:
    parser.add_argument("selectors", nargs="*", default=[], metavar=metavar, help=help)
    parser.add_argument("--scope", action="append", default=[], metavar="NAME=VALUE", help="the same, as an option")


def add_duration_option(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--for", "--duration", "--expires", dest="duration", metavar="DURATION", help=help)


def add_dry_run_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="only show what it matches now")


def join_matchers(texts: Iterable[str]) -> str:
    """Join command-line arguments, each of which is an expression of its own."""
    return ", ".join(str(matcher) for text in texts for matcher in parse_filter(text))


def print_response(args: argparse.Namespace, record: Record, lines: Iterable[RenderableType]) -> None:
    if args.json:
        print(record.model_dump_json())
    else:
        create_console().print(*lines, sep="\n")


def create_operator_client(args: argparse.Namespace) -> KafkaOperatorClient | HttpOperatorClient:
    if args.url is not None and args.brokers:
        raise HaltwireError("--url and --brokers are mutually exclusive")
    try:
        to_json(vars(args) | {"config": None})  # validates the encoding; a path may contain arbitrary bytes
    except ValueError:
        raise HaltwireError("an argument is not UTF-8 text") from None
    config = load_config(args, unset=[])
    url = args.url if args.url is not None or args.brokers or args.config else os.environ.get("HALTWIRE_URL") or None
    # Each is imported lazily, so that loading the other's libraries does not delay a halt.
    if url is None:
        from haltwire.operations.kafka_client import KafkaOperatorClient

        return KafkaOperatorClient(config)
    from haltwire.operations.http_client import HttpOperatorClient

    return HttpOperatorClient(url, config)


def submit_request(args: argparse.Namespace, request_type: type[OperatorRequest], **fields: Any) -> None:
    """Build a `request_type` from `fields`, submit it and print the result. Prompts for a reason or confirmation."""
    if getattr(args, "dry_run", False):
        _print_preview(args, request_type.parse_fields({**fields, "reason": "dry run"}))
        return
    if reason_field := request_type.model_fields.get("reason"):
        is_reason_missing = args.reason is None and reason_field.is_required()
        fields["reason"] = _prompt_user("Reason: ", "--reason is required") if is_reason_missing else args.reason
    # A script cannot respond to a prompt, so its command is issued even if its scope seems mistyped.
    options = {"author": args.author, "confirm": args.yes, "check_match": _is_interactive()}
    request = request_type.parse_fields(fields | options)
    client = create_operator_client(args)
    try:
        result = client.submit_request(request)
    except ConfirmationRequiredError as error:
        warning = strip_control_characters(str(error))
        if _prompt_user(f"{warning} Continue? [y/N] ", f"{warning} To confirm, add --yes").lower() not in ("y", "yes"):
            raise HaltwireError("not confirmed; nothing was done") from None
        result = client.submit_request(request.model_copy(update={"confirm": True}))
    if args.json:
        print(result.model_dump_json())
        return
    print(strip_control_characters(result.message))
    for command in result.standing:
        create_console().print(render_command(command, time.time()))


def _print_preview(args: argparse.Namespace, request: OperatorRequest) -> None:
    if query := request.build_preview_query():
        preview = create_operator_client(args).preview_matches(query)
        print(preview.model_dump_json() if args.json else strip_control_characters(preview.message))


def _is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _prompt_user(prompt: str, error_message: str) -> str:
    """Read one line from the terminal. Raises `HaltwireError(error_message)` if stdin is not a terminal."""
    if _is_interactive():
        print(prompt, end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip()
    raise HaltwireError(error_message)
