"""Runs only the demo's simulated fleet, against an engine that is already running."""

import argparse
import asyncio
import time
from contextlib import suppress
from itertools import cycle

from haltwire.cli.errors import build_unreachable_error
from haltwire.cli.logs import configure_logging
from haltwire.client import Offline
from haltwire.drills.simulated_fleet import FAULTS, SCRAPER_FIX, Fleet
from haltwire.server.signals import install_shutdown_handlers

FAULT_INTERVAL_S = 20


def run_remote_demo(args: argparse.Namespace) -> None:
    asyncio.run(_inject_faults(_connect_fleet(args)))


def _connect_fleet(args: argparse.Namespace) -> Fleet:
    fleet = Fleet(args.brokers or args.url, step_duration_s=0.5)
    try:
        fleet.verify_connection()
    except Offline:
        raise build_unreachable_error(args.brokers) from None
    configure_logging("warning")  # after the first connection, the client logs an outage and retries
    return fleet


async def _inject_faults(fleet: Fleet) -> None:
    """Inject a fault every `FAULT_INTERVAL_S` until shutdown.

    `OVERSPEND_FAULT` is excluded: it would exhaust a real budget and halt real agents.
    """
    shutdown_event = install_shutdown_handlers()
    with fleet:
        print(
            f"{len(fleet.healthy_agents)} simulated agents are running, with a fault every {FAULT_INTERVAL_S} s.",
            flush=True,
        )
        for fault in cycle((*FAULTS, SCRAPER_FIX)):
            print(f"{time.strftime('%H:%M:%S')}  {fault.description}", flush=True)
            fleet.inject_fault(fault)
            with suppress(TimeoutError):
                await asyncio.wait_for(shutdown_event.wait(), FAULT_INTERVAL_S)
                return
