"""Fails when an upgrade changes a private API that `faust_internals` or `fetcher_internals` uses."""

import asyncio
import inspect
from types import SimpleNamespace

import faust
import pytest
from aiokafka.consumer.fetcher import Fetcher, FetchResult, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import SubscriptionState, TopicPartitionState
from aiokafka.errors import KafkaError
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread, Consumer

from haltwire.streams.runtime.faust_internals import BatchConsumer


@pytest.mark.parametrize(
    ("library_class", "snippets"),
    [
        (faust.App, ["def _new_transport", "def _create_directories"]),
        (AIOKafkaConsumerThread, ["def _create_consumer", "def _ensure_consumer", "def getmany", "def on_thread_stop"]),
        (Consumer, ["def _new_consumer_thread"]),
        (faust.transport.consumer.Consumer, ["getmany(timeout=", "self._read_offset", "def _get_active_partitions"]),
        (faust.transport.consumer.Consumer, ["self.seek_to_committed()", "self.verify_all_partitions_active()"]),
        (Fetcher, ["self._fetch_min_bytes,", "self._fetch_max_wait_ms,", "res_or_error.getall("]),
        (Fetcher, ["tp_state.await_reset(self._default_reset_strategy)", "tp_state.reset_to(offset)"]),
        (FetchResult, ["def check_assignment", "def _update_position", "self._partition_records = None"]),
        (SubscriptionState, ["def _assigned_state"]),
        (PartitionRecords, ["self._consumer_record(tp, record)", "self._records_iterator = self._unpack_records()"]),
        (PartitionRecords, ["records = self._records", "records.has_next()", "records.next_batch()"]),
        (
            GroupCoordinator,
            ["def check_errors", "self._pending_exception", "self._coordination_task", "def fetch_committed_offsets"],
        ),
        (TopicPartitionState, ["self.lso", "self.timestamp", "self.highwater", "self._position = None"]),
    ],
)
def test_library_source_contains_the_private_apis_in_use(library_class, snippets):
    source = inspect.getsource(library_class)
    assert [snippet for snippet in snippets if snippet not in source] == []


def test_request_that_the_consumer_thread_cancels_raises_kafka_error():
    async def cancel_request():
        raise asyncio.CancelledError

    async def send_request():
        consumer = SimpleNamespace(_thread=SimpleNamespace(thread_loop=asyncio.get_running_loop()))
        await BatchConsumer._run_in_thread(consumer, cancel_request())

    with pytest.raises(KafkaError, match="has stopped"):
        asyncio.run(send_request())
