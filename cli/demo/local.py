"""Runs the demo with an embedded engine. It reads no user configuration and connects only to loopback."""

import argparse
import asyncio
import json
import os
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from haltwire.cli.demo.display import DemoDisplay
from haltwire.cli.demo.scenario import DAY_LIMIT_USD, DemoScenario
from haltwire.common.formatting import format_count
from haltwire.drills.fake_receivers import ROUTING_KEY, PagerDuty, Slack
from haltwire.drills.simulated_fleet import FAULTS, OVERSPEND_FAULT, Fleet
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.server.lifecycle import start_worker
from haltwire.server.signals import install_shutdown_handlers
from haltwire.streams.kafka.embedded import run_embedded_broker

STARTER_CONFIG_PATH = Path(str(files("haltwire.config") / "starter.yaml"))
NEXT_STEPS = """\
haltwire demo --keep-open   explore the web console
haltwire drill              score an agent on simulated incidents
haltwire init               write a configuration for your own fleet"""


def run_local_demo(args: argparse.Namespace) -> None:
    if not args.listen:  # the demo needs no tokens on loopback, and these variables are for the user's engine
        for name in ("HALTWIRE_AGENT_TOKEN", "HALTWIRE_OPERATOR_TOKEN"):
            os.environ.pop(name, None)
    display = DemoDisplay()
    display.print_title("Simulated agents → embedded Kafka → the real worker → local Slack and PagerDuty")
    with run_embedded_broker() as brokers, Slack() as slack, PagerDuty() as pagerduty:
        config = build_demo_config(brokers, slack.url, pagerduty.url, datetime.now(UTC))
        asyncio.run(_run_worker_and_fleet(args, config, display, slack, pagerduty))


def build_demo_config(brokers: str, slack_url: str, pagerduty_url: str, now: datetime) -> Config:
    """Build a configuration with the starter file's routes, pointing its receivers at the fake ones."""
    starter_config: dict[str, Any] = yaml.safe_load(STARTER_CONFIG_PATH.read_bytes())
    fake_destinations = {"slack": {"url": slack_url}, "pagerduty": {"url": pagerduty_url, "routing_key": ROUTING_KEY}}
    return Config.model_validate(
        {
            "kafka": {"brokers": brokers},
            "timezone": "Etc/GMT+12" if now.hour == 23 else "UTC",  # midnight would reset the daily budget
            "budgets": [
                {"name": "task", "per": "task", "warn_usd": "0.10"},
                {"name": "fleet", "per": "day", "limit_usd": DAY_LIMIT_USD, "action": "halt"},
            ],
            "route": starter_config["route"],
            "receivers": [
                {
                    "name": receiver["name"],
                    **{
                        integration: settings
                        for integration, settings in fake_destinations.items()
                        if integration in receiver
                    },
                }
                for receiver in starter_config["receivers"]
            ],
        }
    )


async def _run_worker_and_fleet(
    args: argparse.Namespace, config: Config, display: DemoDisplay, slack: Slack, pagerduty: PagerDuty
) -> None:
    listen = args.listen or (None if args.keep_open else "127.0.0.1:0")
    async with start_worker(config, listen) as (worker, url):
        with display.console.status("Starting the worker"):
            while not worker.is_ready:
                if worker.liveness_error:
                    raise HaltwireError(f"the worker did not start: {worker.liveness_error}")
                await asyncio.sleep(0.05)
        with Fleet(config.kafka.brokers, step_duration_s=0.12) as fleet:
            await DemoScenario(worker, fleet, display).run_scenario()
            display.print_message("✓", verify_deliveries(slack, pagerduty), "bold green")
            if args.keep_open:
                display.print_message(
                    "", f"Console: {url}\nKafka: {config.kafka.brokers}\nCtrl-C ends the demo.", "cyan"
                )
                await install_shutdown_handlers().wait()
            else:
                display.print_message("", NEXT_STEPS, "dim")


def verify_deliveries(slack: Slack, pagerduty: PagerDuty) -> str:
    """Check that the fake receivers got every expected alert, independently of the engine's delivery status.

    Returns a summary line. Raises `HaltwireError` if an alert is missing.
    """
    expected_alerts = {
        "Slack": [fault.alert_name for fault in (*FAULTS, OVERSPEND_FAULT)],
        "PagerDuty": ["false_success", OVERSPEND_FAULT.alert_name],
    }
    for vendor, receiver in (("Slack", slack), ("PagerDuty", pagerduty)):
        if missing := [name for name in expected_alerts[vendor] if name not in json.dumps(receiver.messages)]:
            raise HaltwireError(f"{', '.join(missing)} did not reach {vendor}")
    messages, pages = format_count(len(slack.messages), "message"), format_count(len(pagerduty.incidents), "page")
    return f"Slack accepted {messages} and PagerDuty {pages}. No healthy agent was flagged."
