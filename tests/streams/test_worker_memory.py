"""A worker frees the stages that it no longer serves, and decodes a bounded amount of input at a time."""

import asyncio
import gc
import json
import time
import weakref
from types import SimpleNamespace

import pytest

from haltwire.schemas.config import Config
from haltwire.streams.runtime.fetcher_internals import MAX_FETCH_BYTES
from haltwire.streams.runtime.input_partition import Fetch, InputPartition
from haltwire.streams.stages.task import TaskStage
from haltwire.streams.worker import Worker
from tests.support.kafka import REAL_BROKERS

_SESSION_TIMEOUT = "6s" if REAL_BROKERS else "3s"  # the embedded broker takes about this long to rebalance


@pytest.fixture
def _disable_automatic_collection():
    gc.disable()
    yield
    gc.enable()


async def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        await asyncio.sleep(0.05)


def run_with_worker(kafka, scenario):
    async def run_worker():
        worker, stop = Worker(Config(kafka=kafka.section | {"session_timeout": _SESSION_TIMEOUT})), asyncio.Event()
        await worker.connect_to_kafka()
        worker_task = asyncio.create_task(worker.run(stop))
        try:
            await wait_until(lambda: worker.is_ready)
            await scenario(worker)
        finally:
            stop.set()
            await worker_task

    asyncio.run(run_worker())


@pytest.mark.usefixtures("_disable_automatic_collection")
def test_worker_frees_its_stages_after_a_rebalance_and_its_session_after_a_restart(kafka):
    async def rebalance_and_restart(worker):
        stages, session = list(map(weakref.ref, worker.stages)), weakref.ref(worker._session)
        session()._app.consumer._thread._ensure_consumer()._coordinator.request_rejoin()
        await wait_until(lambda: worker.is_ready and worker.stages[0] is not stages[0]())
        assert [stage() for stage in stages] == [None] * 9

        app = weakref.ref(session()._app)
        session().stop()
        await wait_until(lambda: worker.is_ready and worker._session is not session())
        assert (session(), app()) == (None, None)

    run_with_worker(kafka, rebalance_and_restart)


def test_worker_buffers_a_bounded_size_of_highly_compressed_records(kafka, monkeypatch):
    value = json.dumps({"task_id": "t", "action": "read", "padding": "x" * 400_000}).encode()
    kafka.produce_events([value] * 200, **{"compression.type": "zstd"})
    buffered_sizes, receive = [], TaskStage.process_fetch

    def measure_and_receive(stage, partition, fetch, now):
        if partition.topic == kafka.topics.steps:
            buffered_sizes.append((partition.fetched_offset - partition.processed_offset) * len(value))
        receive(stage, partition, fetch, now)

    async def wait_for_events(worker):
        await wait_until(lambda: sum(stage.get_event_stats()[0] for stage in worker.stages) == 200)

    monkeypatch.setattr(TaskStage, "process_fetch", measure_and_receive)
    monkeypatch.setattr("haltwire.streams.stages.task.compute_partition", lambda *_: 0)
    run_with_worker(kafka, wait_for_events)
    assert max(buffered_sizes) < 4 * MAX_FETCH_BYTES


def test_input_partition_is_not_fetched_while_two_full_fetches_are_unprocessed():
    partition = InputPartition("task", "steps", 0)
    for offset in range(2):
        assert partition.can_fetch
        record = SimpleNamespace(offset=offset, timestamp=0, value=b"")
        partition.mark_fetched(Fetch([record], offset + 1, 0, size_bytes=MAX_FETCH_BYTES))
    assert not partition.can_fetch
    partition.mark_processed(1)
    assert partition.can_fetch
