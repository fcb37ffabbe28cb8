"""Consumes OTLP exports from a Collector's topics, and produces their records as events keyed by task.

Offsets are committed after the events are acknowledged. A crash redelivers spans, which are deduplicated by id.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import closing

from confluent_kafka import Consumer, KafkaError, KafkaException, Message

from haltwire.ingest.encoder import ProducerRecord, RecordEncoder
from haltwire.ingest.otlp.records import Signal
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError, InvalidEventError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.clients import create_consumer
from haltwire.streams.kafka.ingest_producer import IngestProducer

_BATCH_RECORDS = 20
_RETRY_DELAY_S = 2
log = logging.getLogger(__name__)


async def relay_spans(get_config: Callable[[], Config], producer: IngestProducer) -> None:
    """Run until cancelled, applying each reloaded configuration that `get_config` returns."""
    stop = threading.Event()
    relay_task = asyncio.ensure_future(asyncio.to_thread(_relay_until_stopped, get_config, producer, stop))
    try:
        await asyncio.shield(relay_task)
    finally:
        stop.set()
        await relay_task


def _relay_until_stopped(get_config: Callable[[], Config], producer: IngestProducer, stop: threading.Event) -> None:
    encoder = RecordEncoder(get_config())
    while not stop.is_set():
        if topics := get_config().otlp.topics:
            try:
                # A new consumer starts from the committed offsets, and so retries the failed batch.
                with closing(_create_subscriber(get_config().kafka, topics)) as consumer:
                    while not stop.is_set() and (config := get_config()).otlp.topics == topics:
                        encoder = encoder if encoder.config is config else RecordEncoder(config)
                        _relay_batch(consumer, encoder, producer)
            except (KafkaException, BrokerError) as error:
                log.warning("relaying spans from %s: %s", ", ".join(topics), error)
        stop.wait(_RETRY_DELAY_S)


def _create_subscriber(kafka: Kafka, topics: list[str]) -> Consumer:
    options = {
        "group.id": f"{kafka.group}-otlp",
        "session.timeout.ms": int(kafka.session_timeout * 1000),
        "heartbeat.interval.ms": 1000,
        "topic.metadata.refresh.interval.ms": 10_000,  # the Collector may create its topic later
    }
    consumer = create_consumer(kafka, options)
    consumer.subscribe(topics)
    return consumer


def _relay_batch(consumer: Consumer, encoder: RecordEncoder, producer: IngestProducer) -> None:
    records: list[ProducerRecord] = []
    has_consumed = False
    for message in consumer.consume(_BATCH_RECORDS, 0.1):
        if not (error := message.error()):
            records += _split_export(message, encoder)
            has_consumed = True
        elif error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            log.warning("waiting for the Collector to create the topic %s", message.topic())
        else:
            raise KafkaException(error)
    if has_consumed:
        producer.publish_records(records).result()
        consumer.commit(asynchronous=False)


def _split_export(message: Message, encoder: RecordEncoder) -> list[ProducerRecord]:
    body = message.value() or b""
    source = f"{message.topic()}:{message.partition()}:{message.offset()}"
    signal: Signal = "logs" if message.topic() == encoder.config.otlp.logs_topic else "traces"
    try:
        return encoder.encode_export(body, source, as_json=body[:1] == b"{", signal=signal)[0]
    except InvalidEventError as error:
        return [encoder.encode_dead_letter(b"", str(error), source)]
