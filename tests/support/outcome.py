"""Reads the output of workers from their topics."""

import time

from haltwire.schemas.status_records import DaySpend, PartitionProgress
from tests.support.programs import wait_until


def read_progress(status_store):
    status_store.poll_records()
    return list(status_store.get_all(PartitionProgress).values())


def wait_for_events(status_store, count, timeout=90):
    """Wait until at least `count` events are accepted and every stage has processed all of its input."""
    wait_until(
        lambda: sum(record.events for record in read_progress(status_store)) >= count, timeout, f"{count} events"
    )
    for _ in ("task to fleet", "fleet to delivery"):
        _wait_for_zero_lag(status_store, time.time(), timeout)


def _wait_for_zero_lag(status_store, since, timeout):
    def has_zero_lag():
        return all(record.time.timestamp() > since and not record.lag for record in read_progress(status_store))

    wait_until(has_zero_lag, timeout, "zero lag")


def read_daily_spend(status_store):
    status_store.poll_records()
    return {day: record.spent_usd for day, record in status_store.get_all(DaySpend).items()}


def read_output_records(kafka):
    return kafka.read_records("alerts") + kafka.read_records("control")
