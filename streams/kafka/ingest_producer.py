"""The producer for events received over HTTP and OTLP. It is separate so that overload never delays the stages."""

import logging
import threading
from concurrent.futures import Future

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from haltwire.ingest.encoder import ProducerRecord
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.streams.kafka.clients import STREAMING_PRODUCER_OPTIONS, create_producer

log = logging.getLogger(__name__)

# Less than an OpenTelemetry exporter's 10 s timeout, so that the exporter receives the error response.
DELIVERY_TIMEOUT_S = 8
_IDLE_POLL_INTERVAL_S = 1


class IngestProducer:
    """Its queue is unbounded, so callers must limit their records in flight."""

    def __init__(self, config: Config) -> None:
        self._kafka = config.kafka
        self._producer = self._create_producer()
        self._closing, self._has_work = threading.Event(), threading.Event()
        self._poll_thread = threading.Thread(target=self._poll_until_closed, name="ingest-producer", daemon=True)
        self._poll_thread.start()

    def publish_records(self, records: list[ProducerRecord]) -> Future[None]:
        """Return a future that completes once all `records` are acknowledged, or fails with `BrokerError`."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        pending_count = len(records)
        completion_lock = threading.Lock()  # never released: only the first caller completes the future

        def complete_future(error: KafkaError | None) -> None:
            if not completion_lock.acquire(blocking=False):
                return
            if error:
                future.set_exception(BrokerError(f"Kafka did not acknowledge the records: {error.str()}"))
            else:
                future.set_result(None)

        def on_delivery(error: KafkaError | None, _: Message) -> None:
            nonlocal pending_count
            pending_count -= 1
            if error or not pending_count:
                complete_future(error)

        produce = self._producer.produce
        try:
            for topic, value, key in records:
                produce(topic, value, key, on_delivery=on_delivery)
        except KafkaException as error:
            complete_future(error.args[0])
        self._has_work.set()
        if not records:
            complete_future(None)
        return future

    def close(self) -> None:
        self._closing.set()
        self._has_work.set()
        self._poll_thread.join()
        self._purge_producer(self._producer)

    def _create_producer(self) -> Producer:
        options = {"message.timeout.ms": DELIVERY_TIMEOUT_S * 1000, "queue.buffering.max.kbytes": 2**31 - 1}
        return create_producer(self._kafka, STREAMING_PRODUCER_OPTIONS | options)

    def _poll_until_closed(self) -> None:
        while not self._closing.is_set():
            try:
                self._has_work.clear()
                self._producer.poll(0.1 if len(self._producer) else 0)
                if not (len(self._producer) or self._closing.is_set()):
                    self._has_work.wait(_IDLE_POLL_INTERVAL_S)
            except (KafkaException, SystemError) as error:  # fatal to an idempotent producer
                log.warning("restarting the producer for HTTP and OTLP events: %s", error)
                failed_producer, self._producer = self._producer, self._create_producer()
                self._purge_producer(failed_producer)

    @staticmethod
    def _purge_producer(producer: Producer) -> None:
        """Fail all queued records, so that their senders retry."""
        try:
            producer.purge()
            producer.flush(1)
        except (KafkaException, SystemError) as error:
            log.debug("closing a producer: %s", error)
