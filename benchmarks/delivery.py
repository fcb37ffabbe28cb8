"""The cost of an alert storm, and the time from an event to its page."""

import queue
import statistics
import tempfile
import time
from pathlib import Path

from haltwire.drills.fake_receivers import PagerDuty, Slack
from tests.support.alerts import build_tiered_config
from tests.support.kafka import create_test_cluster
from tests.support.programs import wait_until

PAGE_COUNT = 100
STORM_SIZE = 10_000


def make_false_success(task_id, task_type):
    return {"task_id": task_id, "task_type": task_type, "outcome": "hallucination"}


def measure_page_delays(kafka, pages):
    """Each event opens a group of its own, so that each pages at once."""
    kafka.produce_events([{"task_id": "connects-the-producer", "type": "start"}], **{"linger.ms": 0})
    for number in range(PAGE_COUNT):
        send_time = time.perf_counter()
        kafka.produce_events([make_false_success(f"page-{number}", f"type-{number}")], **{"linger.ms": 0})
        yield pages.get(timeout=60) - send_time
        time.sleep(0.05)


def measure_storm_cpu(kafka, worker, slack):
    cpu_before = worker.get_metric("process_cpu_seconds_total")
    kafka.produce_events(make_false_success(f"storm-{number}", "storm") for number in range(STORM_SIZE))
    wait_until(lambda: f"{STORM_SIZE:,} tasks" in slack.messages[-1]["text"])
    time.sleep(2)  # includes the status records and the checkpoint that follow the message
    return worker.get_metric("process_cpu_seconds_total") - cpu_before


def main():
    pages = queue.Queue()
    with (
        tempfile.TemporaryDirectory() as directory,
        Slack() as slack,
        PagerDuty(lambda _: pages.put(time.perf_counter())) as pagerduty,
        create_test_cluster(Path(directory)) as kafka,
    ):
        worker = kafka.start_worker(build_tiered_config(slack.url, pagerduty.url, group_interval="5s"))
        time.sleep(3)
        first_delay, *delays = measure_page_delays(kafka, pages)
        time.sleep(6)  # for Slack's queue to empty
        message_count = len(slack.messages)
        cpu = measure_storm_cpu(kafka, worker, slack)
    print(f"Event to page, a worker's first            {first_delay * 1000:8.0f} ms")
    print(f"Event to page, median of {len(delays)}                {statistics.median(delays) * 1000:8.0f} ms")
    print(f"Event to page, slowest                     {max(delays) * 1000:8.0f} ms")
    print(f"Storm of {STORM_SIZE:,}, worker CPU, all stages    {cpu:8.1f} s")
    print(f"Storm of {STORM_SIZE:,}, Slack messages            {len(slack.messages) - message_count:8}")
    print(f"Requests outside the vendors' limits       {len(slack.violations + pagerduty.violations):8}")


if __name__ == "__main__":
    main()
