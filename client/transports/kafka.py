"""Produces events to Kafka, and consumes commands from the control topic."""

import logging
import time
from collections.abc import Sequence
from threading import Event

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from pydantic import ValidationError

from haltwire.client.encoder import EncodedEvent, log
from haltwire.client.transports.base import CredentialsRejectedError, RetriableError
from haltwire.common.commands import CommandSet
from haltwire.common.kafka import build_client_options, explain_kafka_error
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.masking_policy import MASKING_POLICY_KEY, MaskingPolicy, parse_masking_policy
from haltwire.schemas.records import Command
from haltwire.schemas.settings.kafka import Kafka

_PROBE_INTERVAL_S = 3
_TOPIC_ERRORS = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)
_PRODUCER_OPTIONS = {
    "linger.ms": 0,  # the outbox already batches
    "message.timeout.ms": 0,
    # Preserves order across retries. Duplicates are harmless, since every event has an id.
    "max.in.flight": 1,
    # The engine creates the topics with the correct partition counts. Events stay buffered until then.
    "allow.auto.create.topics": False,
}
_CONSUMER_OPTIONS = {
    "group.id": "haltwire-client",  # required, though no group is joined
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "fetch.wait.max.ms": 100,
}

# librdkafka logs every reconnection attempt; the client logs each outage once instead.
_library_log = logging.getLogger("haltwire.librdkafka")
_library_log.setLevel(logging.CRITICAL)


class KafkaTransport:
    age_s = 0

    def __init__(self, settings: Kafka) -> None:
        self._settings = settings
        self._topics = settings.topics
        self._commands = CommandSet()
        self.masking_policy: MaskingPolicy | None = None
        self._latest_policy = MaskingPolicy()
        self._partitions: set[int] = set()
        self._lagging_partitions: set[int] = set()
        self._has_topics = self._is_login_rejected = self._has_logged_missing_topic = False
        self._has_changes = True
        self._next_probe_at = 0.0
        self._last_error = f"{settings.brokers} is not responding"
        options = build_client_options(settings) | {"logger": _library_log, "reconnect.backoff.max.ms": 2000}
        try:
            self._producer = Producer(options | _PRODUCER_OPTIONS | {"compression.type": settings.compression})
            self._consumer = Consumer(options | _CONSUMER_OPTIONS | {"error_cb": self._record_error})
        except KafkaException as error:
            raise BrokerError(f"Kafka settings: {explain_kafka_error(error.args[0].str())}") from None

    def send_batch(self, batch: Sequence[EncodedEvent], closed: Event) -> list[str]:
        if not self._has_topics:
            self._check_topics()
        errors: list[KafkaError] = []

        def on_delivery(error: KafkaError | None, _: Message) -> None:
            if error:
                errors.append(error)

        for event in batch:
            topic = self._topics.steps if event.is_step else self._topics.tasks
            try:
                self._producer.produce(topic, event.body, event.key, on_delivery=on_delivery)
            except KafkaException as error:
                errors.append(error.args[0])
        while self._producer.flush(0.2) and not closed.is_set():
            pass
        if topic_error := next((error for error in errors if error.code() in _TOPIC_ERRORS), None):
            self._has_topics = False
            raise RetriableError(topic_error.str())
        return [error.str() for error in errors]

    def poll_commands(self) -> CommandSet | None:
        if time.monotonic() >= self._next_probe_at:
            self._assign_new_partitions()
            self._next_probe_at = time.monotonic() + _PROBE_INTERVAL_S
        self._poll_messages(0.2)
        if self._partitions and not self._lagging_partitions:
            self.masking_policy = self._latest_policy
        if self._lagging_partitions or not self._has_changes:
            return None
        self._has_changes = False
        return self._commands

    def close(self) -> None:
        self._producer.purge()
        self._producer.flush(0)
        self._consumer.close()

    def _check_topics(self) -> None:
        for name in (self._topics.steps, self._topics.tasks):
            try:
                error = self._producer.list_topics(name, timeout=_PROBE_INTERVAL_S).topics[name].error
            except KafkaException:
                raise RetriableError(self._last_error) from None
            if error:
                raise RetriableError(f"{name}: {error.str()}; has the engine started?")
        self._has_topics = True

    def _assign_new_partitions(self) -> None:
        """Also the broker liveness check: a consumer's `poll` does not fail when the broker is unreachable."""
        name = self._topics.control
        try:
            topic = self._consumer.list_topics(name, timeout=_PROBE_INTERVAL_S).topics[name]
        except KafkaException:
            self._has_changes = True
            self._poll_messages(0)  # runs `error_cb`, which records the cause
            error_type = CredentialsRejectedError if self._is_login_rejected else RetriableError
            raise error_type(self._last_error) from None
        self._is_login_rejected = False
        if topic.error and topic.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            self._has_changes = True
            is_denied = topic.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
            message = f"{name}: {topic.error.str()}"
            raise self._handle_denied_read(message) if is_denied else RetriableError(message)
        if not topic.partitions and self.masking_policy is None and not self._has_logged_missing_topic:
            self._has_logged_missing_topic = True
            log.warning("buffering events until the topic %s exists; has the engine started?", name)
        if new_partitions := set(topic.partitions) - self._partitions:
            self._consumer.incremental_assign(
                [TopicPartition(name, partition, OFFSET_BEGINNING) for partition in new_partitions]
            )
            self._partitions |= new_partitions
            self._lagging_partitions |= new_partitions

    def _poll_messages(self, timeout_s: float) -> None:
        if (first_message := self._consumer.poll(timeout_s)) is not None:
            for message in (first_message, *self._consumer.consume(1000, 0)):
                self._process_message(message)

    def _process_message(self, message: Message) -> None:
        value = message.value()
        if error := message.error():
            if error.code() == KafkaError._PARTITION_EOF:
                self._lagging_partitions.discard(message.partition() or 0)
            elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                self._reset_consumer()
                raise self._handle_denied_read(f"{self._topics.control}: not authorized to read it")
            return
        if message.key() == MASKING_POLICY_KEY.encode():
            try:
                self._latest_policy = parse_masking_policy(value)
            except ValidationError:
                log.warning("skipped the engine's masking settings at offset %s: they are invalid", message.offset())
            return
        self._has_changes = True
        if value is None:
            self._commands.remove_command((message.key() or b"").decode(errors="replace"))
            return
        try:
            self._commands.add_command(Command.model_validate_json(value))
        except ValidationError:
            log.warning("skipped %s:%s:%s: not a command", message.topic(), message.partition(), message.offset())

    def _handle_denied_read(self, message: str) -> CredentialsRejectedError:
        """A client that may only write, such as one that reports verdicts, must not wait for the policy forever."""
        self.masking_policy = self._latest_policy
        return CredentialsRejectedError(message)

    def _reset_consumer(self) -> None:
        """Restart from the beginning: only consuming to the end of the topic proves that access is restored."""
        self._consumer.incremental_unassign(self._consumer.assignment())
        self._commands, self._partitions, self._has_changes, self._next_probe_at = CommandSet(), set(), True, 0

    def _record_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            # librdkafka uses the same error code for a disconnect during the login, which is only an outage.
            self._is_login_rejected = "SASL authentication error" in error.str()
            self._last_error = f"{self._settings.brokers}: {explain_kafka_error(error.str())}"
