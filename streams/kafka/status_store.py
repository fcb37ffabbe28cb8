"""The status store, kept up to date from Kafka."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pydantic import ValidationError

from haltwire.schemas.masking_policy import MASKING_POLICY_KEY, MaskingPolicy, parse_masking_policy
from haltwire.schemas.settings.kafka import Kafka
from haltwire.status.store import StatusStore
from haltwire.streams.kafka.topic_reader import READ_TIMEOUT_S, TopicReader, build_timeout_error, list_partitions
from haltwire.streams.kafka.topics import TopicCatalog

_BATCH_RECORDS = 5000
_POLL_TIMEOUT_S = 0.02
_FOLLOW_INTERVAL_S = 0.05
"""The least time between two batches, so that a busy topic does not wake the event loop for each record."""
_MIN_STALE_AGE_S = 4  # a worker confirms its copy every second


class KafkaStatusStore(StatusStore):
    def __init__(self, kafka: Kafka, fetch_wait_ms: int = 100) -> None:
        """An idle reader fetches once in `fetch_wait_ms`, and takes that long to detect the end of a topic."""
        super().__init__()
        self.fetch_wait_ms = fetch_wait_ms
        self.masking_policy = MaskingPolicy()
        self._kafka = kafka
        self._topics = TopicCatalog(kafka)
        self._reader: TopicReader | None = None
        self._confirmed_at = time.monotonic()

    @property
    def age_s(self) -> int:
        age_s = int(time.monotonic() - self._confirmed_at)
        return age_s if age_s >= _MIN_STALE_AGE_S else 0

    def confirm_current(self) -> None:
        self._confirmed_at = time.monotonic()

    def load_topics(self, *, commands_only: bool = False) -> None:
        """Block until both topics, or only the control topic, are read to the end. Raises `BrokerError`."""
        topics = [self._topics.control] if commands_only else [self._topics.status, self._topics.control]
        self._reader = self._create_reader(topics)
        for _ in self._read_to_end(self._reader, _POLL_TIMEOUT_S):
            pass

    async def reload_topics(self) -> None:
        """Read both topics again, after either was recreated. Commands stay active until they are resumed."""
        reader = await asyncio.to_thread(self._create_reader, [self._topics.status, self._topics.control])
        self.close()
        self.clear_status_records()
        self.masking_policy = MaskingPolicy()
        self._reader = reader
        for record_count in self._read_to_end(reader, 0):
            await asyncio.sleep(0 if record_count else _POLL_TIMEOUT_S)

    async def follow_topics(self) -> None:
        """Apply records as they arrive, until cancelled. Call `close` afterwards, which ends the waiting thread."""
        executor = ThreadPoolExecutor(1, "status-store")  # it would occupy a thread of the default executor
        while True:
            if self._reader:
                await asyncio.wrap_future(executor.submit(self._reader.wait_for_message))
            self.poll_records()
            await asyncio.sleep(_FOLLOW_INTERVAL_S)

    def poll_records(self, timeout_s: float = 0) -> int:
        """Apply the records that have arrived, and return their count. It does nothing unless the store is open."""
        messages = self._reader.poll_records(_BATCH_RECORDS, timeout_s) if self._reader else []
        for message in messages:
            key = (message.key() or b"").decode(errors="replace")
            if message.topic() == self._topics.status:
                self.apply_status_record(key, message.value())
            elif key == MASKING_POLICY_KEY:
                with suppress(ValidationError):
                    self.masking_policy = parse_masking_policy(message.value())
            else:
                self.apply_control_record(key, message.value())
        return len(messages)

    def close(self) -> None:
        """Disconnect from Kafka. The records that have been applied remain readable."""
        if self._reader:
            self._reader.close()
            self._reader = None

    def _create_reader(self, topics: list[str]) -> TopicReader:
        partitions = list_partitions(self._kafka, topics)
        reader = TopicReader(self._kafka, {"fetch.wait.max.ms": self.fetch_wait_ms})
        reader.assign_from_beginning(partitions)
        return reader

    def _read_to_end(self, reader: TopicReader, poll_timeout_s: float) -> Iterator[int]:
        """Yield the record count of each poll."""
        deadline = time.monotonic() + READ_TIMEOUT_S
        while reader.lagging_partitions:
            if record_count := self.poll_records(poll_timeout_s):
                deadline = time.monotonic() + READ_TIMEOUT_S
            elif reader.lagging_partitions and time.monotonic() > deadline:
                raise build_timeout_error(min(reader.lagging_partitions))
            yield record_count
