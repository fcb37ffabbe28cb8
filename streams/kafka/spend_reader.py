"""Reads daily totals from the spend topic, without a consumer group."""

import time
from contextlib import closing

from confluent_kafka import KafkaException

from haltwire.detection.spend.history import SpendChunk, decode_chunks
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.topic_reader import READ_TIMEOUT_S, TopicReader, build_timeout_error, list_partitions
from haltwire.streams.kafka.topics import TopicCatalog

_OFFSET_QUERY_TIMEOUT_S = 10
_POLL_TIMEOUT_S = 0.005
_BATCH_RECORDS = 200
_READER_OPTIONS = {"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10, "max.partition.fetch.bytes": 16 * 2**20}


def read_spend_chunks(kafka: Kafka, first_day: str, last_day: str, written_since: float) -> list[SpendChunk]:
    """Return the latest chunks of the days in the range. None may have been written before `written_since`.

    Raises `BrokerError`.
    """
    topic = TopicCatalog(kafka).spend
    partitions, records = list_partitions(kafka, [topic]), dict[str, bytes]()
    try:
        with closing(TopicReader(kafka, _READER_OPTIONS, fail_on_error=True)) as reader:
            offsets = reader.get_offsets_at(partitions, written_since, _OFFSET_QUERY_TIMEOUT_S)
            if all(offset >= 0 for offset in offsets.values()):
                reader.assign_offsets(offsets)
            else:  # the embedded broker has no time index
                reader.assign_from_beginning(partitions)
            deadline = time.monotonic() + READ_TIMEOUT_S
            while reader.lagging_partitions:
                if time.monotonic() > deadline:
                    raise build_timeout_error(min(reader.lagging_partitions))
                for message in reader.poll_records(_BATCH_RECORDS, _POLL_TIMEOUT_S):
                    deadline, key = time.monotonic() + READ_TIMEOUT_S, (message.key() or b"").decode(errors="replace")
                    if first_day <= key[:10] <= last_day:
                        records.pop(key, None)
                        if value := message.value():
                            records[key] = value
        return list(decode_chunks(records))
    except KafkaException as error:
        raise BrokerError(f"cannot read topic {topic} at {kafka.brokers}: {error.args[0].str()}") from None
    except ValueError as error:
        raise BrokerError(f"cannot read topic {topic}: {error}") from None
