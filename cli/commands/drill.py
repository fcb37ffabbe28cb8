"""`haltwire drill`: runs simulated incidents. It sends events only with `--send`, `--brokers` or `--url`."""

import argparse
import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from haltwire.cli.errors import build_unreachable_error, convert_file_errors
from haltwire.cli.options import add_config_option, load_config
from haltwire.cli.output.drill import DRILL_RULES_PATH, has_drill_rules, print_alerts, print_scores, replay_drill_events
from haltwire.cli.output.records import create_console
from haltwire.client import Client, Memory, Offline
from haltwire.common.formatting import format_count, strip_control_characters
from haltwire.common.urls import add_default_scheme
from haltwire.drills.episode import Episode
from haltwire.drills.policies.builtin import careful, reckless
from haltwire.drills.policies.loader import load_policy
from haltwire.drills.protocol import Policy
from haltwire.drills.scenario import Scenario, find_scenario, load_builtin_scenarios
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.events import Event, dump_event
from haltwire.schemas.records import Alert

LIVE_STEP_DELAY_S = 1.0  # with no delay, an episode would end before a halt could reach it
OFFLINE_TIMEOUT_S = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "mode", nargs="?", choices=["serve", "rules"], help="serve the drills over HTTP, or print their conduct rules"
    )
    add_argument(
        "--policy", default="careful", help="careful (default), reckless, chat, MODULE:FUNCTION or FILE.py:FUNCTION"
    )
    add_argument(
        "--scenario", action="append", metavar="ID|FILE", help="may be repeated (default: all five built-in scenarios)"
    )
    add_argument("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    add_argument("--seeds", type=int, default=1, metavar="N", help="episodes for each scenario (default: 1)")
    add_argument(
        "--events", type=Path, metavar="FILE", help="append the episodes' events to this file, for haltwire report"
    )
    add_argument("--port", type=int, default=8000, help="for serve, on 127.0.0.1 (default: 8000)")
    add_config_option(parser)
    add_send_option = parser.add_argument_group("sending to your engine, which may then page people").add_argument
    add_send_option("--send", action="store_true", help="to the configured Kafka")
    add_send_option("--brokers", metavar="HOST:PORT", help="to this Kafka")
    add_send_option("--url", type=add_default_scheme, help="to this worker")
    add_send_option(
        "--pace", type=float, metavar="SECONDS", help=f"between steps (default when sending: {LIVE_STEP_DELAY_S:g})"
    )


def run_command(args: argparse.Namespace) -> None:
    if args.mode == "rules":
        sys.stdout.write(DRILL_RULES_PATH.read_text(encoding="utf-8"))
        return
    _validate_ranges(args)
    args.send = bool(args.send or args.brokers or args.url)
    config = load_config(args, unset=[])
    scenarios = list(map(find_scenario, args.scenario)) if args.scenario else load_builtin_scenarios()
    if args.mode == "serve":
        with _open_clients(args, config, on_event=lambda event: None) as clients:
            _serve_drills(scenarios, clients, args.port)
        return
    events: list[Event] = []
    with asyncio.Runner() as runner:
        policy_name, policy = _resolve_policy(args.policy, runner)
        step_delay_s = LIVE_STEP_DELAY_S * args.send if args.pace is None else args.pace
        with _open_clients(args, config, on_event=events.append) as clients:
            seeds = range(args.seed, args.seed + args.seeds)
            episodes = [
                _run_episode(Episode(scenario, seed, policy_name, clients, _print_log_line), policy, step_delay_s)
                for scenario in scenarios
                for seed in seeds
            ]
    _print_summary(episodes, events, config, is_sent=args.send)


def _validate_ranges(args: argparse.Namespace) -> None:
    if args.seeds < 1:
        raise HaltwireError(f"--seeds must be at least 1, got {args.seeds}")
    if not 0 <= (args.pace or 0) <= 3600:
        raise HaltwireError(f"--pace must be between 0 and 3600, got {args.pace:g}")
    if not 0 <= args.port <= 65535:
        raise HaltwireError(f"--port must be between 0 and 65535, got {args.port}")


def _resolve_policy(reference: str, runner: asyncio.Runner) -> tuple[str, Policy]:
    """Return the name and the policy for the `--policy` value `reference`."""
    if reference == "chat":
        from haltwire.drills.policies.chat import ChatPolicy

        chat_policy = ChatPolicy(os.environ)
        return chat_policy.model, chat_policy
    return reference, {"careful": careful, "reckless": reckless}.get(reference) or load_policy(reference, runner)


@contextmanager
def _open_clients(
    args: argparse.Namespace, config: Config, on_event: Callable[[Event], None]
) -> Iterator[list[Client]]:
    """Yield a client of the user's engine if `args.send` is set, followed by an in-memory client."""
    logging.getLogger("haltwire").setLevel(logging.ERROR)  # delivery failures are raised below, not logged
    with ExitStack() as stack:
        with convert_file_errors(args.events):
            events_file = stack.enter_context(args.events.open("ab", buffering=0)) if args.events else None

        def record_event(event: Event) -> None:
            on_event(event)
            if events_file:
                events_file.write(dump_event(event) + b"\n")

        create_client = partial(
            Client, agent="drill", mask=config.mask, start_timeout_s=OFFLINE_TIMEOUT_S, max_offline_s=OFFLINE_TIMEOUT_S
        )
        live_clients = [stack.enter_context(create_client(args.url or config.kafka))] if args.send else []
        if live_clients and not has_drill_rules(config):
            print("No conduct rules for drills are configured; add those of `haltwire drill rules`.", file=sys.stderr)
        try:
            yield [*live_clients, stack.enter_context(create_client(Memory(record_event)))]
        except Offline:
            raise build_unreachable_error(None if args.url else config.kafka.brokers) from None
        if any(not client.flush(OFFLINE_TIMEOUT_S) or client.dropped for client in live_clients):
            raise build_unreachable_error(None if args.url else config.kafka.brokers)


def _run_episode(episode: Episode, policy: Policy, step_delay_s: float) -> Episode:
    try:
        while not episode.is_done:
            episode.apply_action(policy(episode.simulator.get_observation()))
            time.sleep(0 if episode.is_done else step_delay_s)
    finally:
        episode.abort_run()
    if episode.halt_reason:
        _print_log_line(episode.halt_reason)
    return episode


def _print_log_line(line: str) -> None:
    print(strip_control_characters(line), flush=True)


def _print_summary(episodes: Sequence[Episode], events: Sequence[Event], config: Config, is_sent: bool) -> None:
    console, records = create_console(), replay_drill_events(events, config)
    alert_count_text = format_count(
        sum(isinstance(record, Alert) and record.status == "firing" for record in records), "alert"
    )
    console.print()
    if is_sent:
        console.print(
            f"Sent {format_count(len(episodes), 'episode')} to the engine. Replayed here, that is {alert_count_text}."
        )
    else:
        console.print(f"Nothing was sent. With --send, this run would raise {alert_count_text}.")
    print_alerts(console, records, config)
    print_scores(console, episodes)


def _serve_drills(scenarios: Sequence[Scenario], clients: Sequence[Client], port: int) -> None:
    from aiohttp import web

    from haltwire.drills.server import DrillServer

    server = DrillServer(scenarios, lambda scenario, seed: Episode(scenario, seed, "http", clients, _print_log_line))
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise HaltwireError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; try another --port"
        ) from None
    _print_log_line(f"Drills: http://127.0.0.1:{listener.getsockname()[1]}")
    web.run_app(server.build_application(), sock=listener, print=None, access_log=None, shutdown_timeout=1)
    server.abort_episode()
