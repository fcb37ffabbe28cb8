"""`haltwire check`: validates a configuration or a saved export, explains routing, and tests Kafka and receivers."""

import argparse
import asyncio
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import cast

from haltwire.alerting import internal_alerts
from haltwire.alerting.messages import DELIVERY_POLICIES, Message
from haltwire.alerting.receivers.senders import send_once, validate_senders
from haltwire.alerting.routes import RouteNode, build_route_tree
from haltwire.cli import options
from haltwire.cli.errors import convert_file_errors
from haltwire.common.formatting import format_duration, format_scope
from haltwire.common.masking import Masker
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.matchers import format_labels, matches_all, parse_matchers
from haltwire.schemas.settings.budgets import Budget
from haltwire.schemas.settings.receivers import Destination, Receiver
from haltwire.status.budget_queries import format_budget_settings

_HEAD_BYTES = 4096
_match_telemetry = re.compile(
    rb'(?s)\x1f\x8b|(?:\xef\xbb\xbf)?\s*[\[{].*?"(?:resource(?:Spans|Logs|Metrics)|batches)"\s*:'
    rb'|[\s\[]*\{[^{]*"task_id"\s*:'
).match


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="a configuration, or saved OTLP or events; - for stdin"
    )
    options.add_config_option(parser)
    parser.add_argument(
        "--route",
        nargs="+",
        metavar="LABEL=VALUE",
        help="explain the routing of an alert with these labels, such as alertname=loop team=search",
    )
    parser.add_argument("--send", metavar="RECEIVER", help="send a test notification")
    parser.add_argument(
        "--kafka",
        action="store_true",
        help="also check the broker, topics, permissions and recent events' missing fields; implied by --brokers",
    )
    options.add_brokers_option(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.file and _is_telemetry_file(args.file):
        return _check_telemetry(args)
    args.config = args.file or args.config
    unset: list[str] = []
    config = options.load_config(args, unset=unset)
    validate_senders(config)
    path = options.get_config_path(args)
    print(f"{path} is valid." if path else "There is no configuration file, so the defaults apply.")
    if args.route:
        print("", *_explain_routing(config, _parse_route_labels(args.route, config)), sep="\n")
    elif not args.send:
        print("", *(f"{title:<11}{text}" for title, text in _summarize_config(config)), sep="\n")
        for warning in _list_warnings(config, unset):
            print(f"Note: {warning}")
    kafka_exit_code = _check_kafka(config) if args.kafka or args.brokers else 0
    return max(kafka_exit_code, _test_receiver(config, args.send, unset) if args.send else 0)


def _is_telemetry_file(path: Path) -> bool:
    """A configuration may also be JSON, so the file's keys decide. A missing file is reported as a configuration."""
    if str(path) == "-" or path.suffix in (".jsonl", ".ndjson", ".gz"):
        return True
    if path.suffix in (".yaml", ".yml") or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as stream:
        return _match_telemetry(stream.read(_HEAD_BYTES)) is not None
    return False


def _check_telemetry(args: argparse.Namespace) -> int:
    """Print how the file is read, and return 1 if it has an invalid record or no task. A gap is not an error."""
    # Imported lazily, so that validating a configuration does not load the engine.
    from haltwire.cli.output.report import print_blocks
    from haltwire.cli.output.telemetry_check import render_telemetry_check
    from haltwire.reports.telemetry_check import check_telemetry

    if args.route or args.send or args.kafka or args.brokers:
        raise HaltwireError(f"{args.file} is telemetry; --route, --send, --kafka and --brokers need a configuration")
    config, is_stdin = options.load_config(args, unset=[]), str(args.file) == "-"
    with (
        convert_file_errors(args.file),
        cast(BufferedReader, sys.stdin.buffer) if is_stdin else args.file.open("rb") as stream,
    ):
        result = check_telemetry("stdin" if is_stdin else str(args.file), stream, config)
    print_blocks(render_telemetry_check(result))
    return int(bool(result.dead_letters) or not result.step_counts)


def _check_kafka(config: Config) -> int:
    """Print the Kafka diagnostics, and return 1 if any is an error. A field missing from events is not an error."""
    # Imported lazily, so that validating only the file does not load the Kafka client.
    from haltwire.operations.diagnostics import run_diagnostics

    print(flush=True)
    exit_code, previous_subject = 0, ""
    for subject, text, is_error in run_diagnostics(config):
        print(f"{subject if subject != previous_subject else '':<11}{'✗ ' * is_error}{text}", flush=True)
        exit_code, previous_subject = exit_code | is_error, subject
    return exit_code


def _summarize_config(config: Config) -> Iterator[tuple[str, str]]:
    disabled_detectors = [name for name, settings in config.detectors if not settings.enabled]
    yield "Kafka", f"{config.kafka.brokers} ({config.kafka.protocol}), group {config.kafka.group}"
    yield "Time zone", config.timezone
    yield "Detectors", "all on" + (f" but {', '.join(disabled_detectors)}" if disabled_detectors else "")
    sections = {
        "Budgets": [f"{budget.name}: {format_budget_settings(budget)}" for budget in config.budgets],
        "Rules": [", ".join(rule.name for rule in config.rules)] if config.rules else [],
        "Conduct": [", ".join(rule.name for rule in config.conduct)] if config.conduct else [],
        "Receivers": list(map(_format_receiver, config.receivers)),
        "Routes": list(_format_route_tree(build_route_tree(config))) if config.receivers else [],
    }
    for title, lines in sections.items():
        for index, line in enumerate(lines or ["none"]):
            yield "" if index else title, line


def _list_warnings(config: Config, unset: list[str]) -> Iterator[str]:
    if unset:
        yield f"not set here, and needed by `haltwire run`: {', '.join(dict.fromkeys(unset))}"
    if not any(receiver.destinations for receiver in config.receivers):
        yield "no receiver sends anything, so alerts reach only the console and the alerts topic"
    for budget in config.budgets:
        yield from _list_budget_warnings(budget, Masker(config.mask))
    if config.route:
        routed_receivers = {route.receiver for _, route in config.route.iterate_routes(())}
        yield from (
            f"no route leads to {receiver.name}"
            for receiver in config.receivers
            if receiver.name not in routed_receivers
        )


def _list_budget_warnings(budget: Budget, masker: Masker) -> Iterator[str]:
    matches = [override.match for override in budget.overrides]
    for index, match in enumerate(matches):
        if any(earlier.items() <= match.items() for earlier in matches[:index]):
            yield f"budget {budget.name} never uses its override for {format_scope(match)}: an earlier one matches"
    labels = [item for match in (dict.fromkeys(budget.by, "value"), budget.match, *matches) for item in match.items()]
    for name in dict.fromkeys(name for name, value in labels if masker.mask_value({name: value}) != {name: value}):
        yield f"budget {budget.name} cannot tell tasks apart by {name}, which is masked as a secret"


def _format_receiver(receiver: Receiver) -> str:
    return (
        f"{receiver.name} ({', '.join(destination.kind for destination in receiver.destinations) or 'sends nothing'})"
    )


def _format_route_tree(node: RouteNode, depth: int = 0) -> Iterator[str]:
    if node.receiver:
        yield f"{'  ' * depth}{_format_matchers(node)} → {node.receiver}{', and continue' if node.continues else ''}"
    for child in node.children:
        yield from _format_route_tree(child, depth + bool(node.receiver))


def _format_matchers(node: RouteNode) -> str:
    return ", ".join(map(str, node.matchers)) or "any alert"


def _parse_route_labels(pairs: list[str], config: Config) -> dict[str, str]:
    """Parse `pairs` into labels. `severity` defaults to the configured severity of the `alertname`."""
    try:
        matchers = parse_matchers(pairs)
    except ValueError:
        matchers = []
    if not matchers or any(matcher.operator != "=" for matcher in matchers):
        raise HaltwireError("--route: expected labels like alertname=loop team=search")
    labels = {matcher.name: matcher.value for matcher in matchers}
    settings_by_alert_name = dict(config.get_detector_settings(labels.get("task_type", ""))) | {
        rule.name: rule for rule in config.named_rules
    }
    settings = settings_by_alert_name.get(labels.get("alertname", ""))
    return {"severity": settings.severity, **labels} if settings else labels


def _explain_routing(config: Config, labels: Mapping[str, str]) -> Iterator[str]:
    root, receivers = build_route_tree(config), {receiver.name: receiver for receiver in config.receivers}
    yield f"An alert with {format_labels(labels)}"
    yield from _trace_route_matches(root, labels, 1)
    for node in root.match_routes(labels):
        if not (receiver := receivers.get(node.receiver or "")):
            yield "goes to no receiver"
            continue
        fallback_reason = ", since no child route matches it" if node is root else ""
        yield f"goes to {_format_receiver(receiver)}{fallback_reason}"
        if receiver.destinations:
            wait, interval, repeat = map(format_duration, (node.group_wait, node.group_interval, node.repeat_interval))
            groups = [node.select_group_labels(labels, destination.kind) for destination in receiver.destinations]
            yield from dict.fromkeys(f"  in the group {format_labels(group)}" for group in groups)
            if node.mute_intervals:
                yield f"  except during {' and '.join(interval.name for interval in node.mute_intervals)}"
            if node.active_intervals:
                yield f"  only during {' or '.join(interval.name for interval in node.active_intervals)}"
            yield f"  first after {wait}, then changes every {interval} and reminders every {repeat}"
    for index, rule in enumerate(config.inhibit_rules):
        if matches_all(rule.target, labels):
            source = ", ".join(map(str, rule.source)) or "any labels"
            equal_clause = f" and the same {', '.join(rule.equal)}" if rule.equal else ""
            yield f"unless an alert with {source}{equal_clause} is firing ({rule.name or f'inhibit_rules[{index}]'})"


def _trace_route_matches(node: RouteNode, labels: Mapping[str, str], depth: int) -> Iterator[str]:
    evaluated_children = list(node.evaluate_children(labels))
    for child, is_match in evaluated_children:
        if is_match:
            yield f"{'  ' * depth}✓ {_format_matchers(child)}{', and continue' if child.continues else ''}"
            yield from _trace_route_matches(child, labels, depth + 1)
        else:
            label_name = next(matcher.name for matcher in child.matchers if not matcher.matches_labels(labels))
            yield f"{'  ' * depth}✗ {_format_matchers(child)}: {label_name} is {labels.get(label_name) or 'not set'}"
    for child in node.children[len(evaluated_children) :]:
        yield f"{'  ' * depth}· {_format_matchers(child)}: not tried, since the route above has no continue"


def _test_receiver(config: Config, receiver_name: str, unset: list[str]) -> int:
    receivers = {receiver.name: receiver for receiver in config.receivers}
    if receiver_name not in receivers:
        raise HaltwireError(
            f"--send: no receiver is named {receiver_name}; expected one of: {', '.join(receivers) or 'none'}"
        )
    if not (destinations := receivers[receiver_name].destinations):
        raise HaltwireError(f"--send: receiver {receiver_name} has no destinations")
    for destination in destinations:
        if missing := options.find_unset_variables(destination, unset):
            raise HaltwireError(f"--send: {receiver_name} needs {', '.join(missing)}, which is not set")
    return max(_test_destination(config, receiver_name, destination) for destination in destinations)


def _test_destination(config: Config, receiver_name: str, destination: Destination) -> int:
    alert = internal_alerts.build_test_alert(time.time())
    message = Message(receiver_name, [alert.id], "firing", "first notification", time.time(), new=[alert])
    exit_code = _send_message(message, destination, config, "the test notification")
    if exit_code or not DELIVERY_POLICIES[destination.kind].tracks_incidents:
        return exit_code
    if sys.stdin.isatty():
        with suppress(EOFError, KeyboardInterrupt):
            input("Press Enter to resolve the test incident. ")
    resolve_message = replace(message, status="resolved", new=[], resolved=[alert.build_resolved(time.time())])
    return _send_message(resolve_message, destination, config, "its resolution")


def _send_message(message: Message, destination: Destination, config: Config, description: str) -> int:
    # Clear `external_url`: the console has no page for the test alert, so a link would be broken.
    failure = asyncio.run(send_once(message, destination, config.model_copy(update={"external_url": None})))
    destination_name = f"{message.receiver} ({destination.kind})"
    if failure:
        print(f"haltwire: {destination_name} did not accept {description}: {failure.reason}", file=sys.stderr)
        return 1
    print(f"{destination_name} accepted {description}.")
    return 0
