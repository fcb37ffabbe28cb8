"""The command lines of `haltwire hook` and `haltwire exec`."""

import argparse
import math
import sys
from typing import NoReturn

from haltwire.client.integrations.hook import run_hook
from haltwire.client.integrations.hook_replies import REPLY_BUILDERS

HOOK_SUMMARY = "report and check a coding agent's tool calls, as its hook"
EXEC_SUMMARY = "run a program as a task, and end it on a halt"
_OTHER_COMMANDS_NOTE = "Commands other than hook and exec require the `haltwire` distribution."


class _ArgumentParser(argparse.ArgumentParser):
    usage_exit_code = 2

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.usage_exit_code, f"{self.prog}: error: {message}\n")


def dispatch_command(arguments: list[str]) -> int:
    """Run `hook` or `exec`, and return the process exit code."""
    parser = _ArgumentParser(prog="haltwire", epilog=_OTHER_COMMANDS_NOTE)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    hook_parser = subparsers.add_parser("hook", help=HOOK_SUMMARY, description=f"{HOOK_SUMMARY.capitalize()}.")
    add_hook_arguments(hook_parser)
    add_exec_arguments(subparsers.add_parser("exec", help=EXEC_SUMMARY, description=f"{EXEC_SUMMARY.capitalize()}."))
    is_hook = arguments[:1] == ["hook"]
    if is_hook:  # an agent reads exit code 2 as a refusal or, on a `Stop` hook, as a request to continue
        parser.usage_exit_code = hook_parser.usage_exit_code = 1
    elif arguments[:1] not in ([], ["exec"], ["-h"], ["--help"]):
        parser.error(_OTHER_COMMANDS_NOTE)
    args = parser.parse_args(arguments)
    return run_hook_command(args) if is_hook else run_exec_command(args)


def add_hook_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent_name", choices=REPLY_BUILDERS, help="the agent that writes to standard input")
    parser.add_argument("--fail-closed", action="store_true", help="refuse prompts and tools if no worker answers")
    parser.epilog = "It reads $HALTWIRE_URL, $HALTWIRE_AGENT_TOKEN, $HALTWIRE_TASK_TYPE and $HALTWIRE_LABELS."


def run_hook_command(args: argparse.Namespace) -> int:
    return run_hook(args.agent_name, fail_closed=args.fail_closed)


def add_exec_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] -- COMMAND ..."
    parser.add_argument("--task-type", metavar="TYPE", help="default: the program's file name")
    parser.add_argument(
        "--label", type=_parse_label, action="append", default=[], metavar="NAME=VALUE", help="may be repeated"
    )
    parser.add_argument("--id", help="the task id; default: a random one")
    parser.add_argument(
        "--kill-after",
        type=_parse_seconds,
        default=10,
        metavar="SECONDS",
        help="the time from SIGTERM to SIGKILL on a halt; default: %(default)s",
    )
    parser.add_argument("--fail-closed", action="store_true", help="refuse or end the program if no worker answers")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND", help="the program and its arguments")
    parser.epilog = (
        "It reads $HALTWIRE_URL and $HALTWIRE_AGENT_TOKEN. "
        "The exit status is the program's, or 75 if it was halted or refused."
    )


def run_exec_command(args: argparse.Namespace) -> int:
    from haltwire.client.integrations.exec_command import run_program

    return run_program(
        args.command[1:] if args.command[0] == "--" else args.command,
        task_id=args.id,
        task_type=args.task_type,
        labels=dict(args.label),
        kill_after_s=args.kill_after,
        fail_closed=args.fail_closed,
    )


def _parse_label(text: str) -> tuple[str, str]:
    name, _, value = map(str.strip, text.partition("="))
    if not (name and value):
        raise argparse.ArgumentTypeError("expected NAME=VALUE")
    return name, value


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError("expected a number of seconds, such as 30")
    return seconds
