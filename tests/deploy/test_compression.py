import asyncio

from confluent_kafka import Producer

from haltwire.alerting.messages import Message
from haltwire.alerting.receivers.kafka import TopicSender
from haltwire.client.transports.kafka import KafkaTransport
from haltwire.schemas.config import Config
from haltwire.schemas.settings.receivers import KafkaTopic
from haltwire.streams.kafka.publisher import Publisher
from tests.support.programs import run_haltwire, wait_until

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")


def test_worker_and_export_read_every_compression_codec(kafka):
    for codec in CODECS:
        # A batch is sent uncompressed unless compressing makes it smaller.
        steps = [{"task_id": codec, "action": "read", "result": f"{number} " * 500} for number in range(10)]
        kafka.produce_events(steps, **{"compression.type": codec})
    worker = kafka.start_worker()
    wait_until(lambda: worker.get_metric("haltwire_events_total") == 10 * len(CODECS))
    assert run_haltwire("export", "--config", worker.config_path).stdout.count("\n") == 10 * len(CODECS)


def test_every_producer_uses_the_configured_codec(kafka, monkeypatch):
    def create_producer(options):
        codecs.append(options["compression.type"])
        return Producer(options)

    codecs, config = [], Config(kafka=kafka.section | {"compression": "none"})
    for module in ("streams.kafka.clients", "client.transports.kafka", "alerting.receivers.kafka"):
        monkeypatch.setattr(f"haltwire.{module}.Producer", create_producer)
    Publisher(config.kafka)
    KafkaTransport(config.kafka).close()
    message = Message("team", ["key"], "firing", "reminder", 0)
    asyncio.run(TopicSender(KafkaTopic(topic="out")).send_message(message, config))
    assert codecs == ["none"] * 3
