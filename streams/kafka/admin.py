"""The Kafka admin API: connectivity, topics and their settings, and this principal's ACLs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    ResourceType,
)

from haltwire.common.kafka import explain_kafka_error
from haltwire.common.kafka_oauth import get_token_source
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka.clients import create_admin_client

CONNECT_TIMEOUT_S = 5
_REQUEST_TIMEOUT_S = 30
_AUTHORIZATION_ERRORS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)

# A broker closes the connection without a response if the client uses the wrong security protocol.
_NO_RESPONSE_HINTS = {
    "PLAINTEXT": "does this port need kafka.tls or kafka.sasl?",
    "SASL_PLAINTEXT": "does this port need kafka.tls?",
    "SSL": "does this port use TLS, and does it need kafka.sasl?",
    "SASL_SSL": "does this port use TLS? Only kafka.sasl.allow_plaintext sends a password without it",
}


def connect_admin_client(kafka: Kafka) -> AdminClient:
    """Return an admin client that has reached the cluster. Raises `BrokerError` with the cause on one line."""
    errors: list[str] = []
    options = {"allow.auto.create.topics": False, "error_cb": lambda error: errors.append(error.str())}
    try:
        admin = create_admin_client(kafka, options)
    except KafkaException as error:
        raise BrokerError(explain_kafka_error(error.args[0].str())) from None
    if kafka.sasl and kafka.sasl.mechanism == "OAUTHBEARER":
        get_token_source(kafka.sasl).require_token()
    try:
        admin.list_topics(timeout=CONNECT_TIMEOUT_S)
    except KafkaException:
        admin.poll(0)
        specific_errors = [text for text in errors if "brokers are down" not in text and "Disconnected" not in text]
        hint = _NO_RESPONSE_HINTS[kafka.protocol]
        cause = explain_kafka_error(specific_errors[-1]) if specific_errors else f"no response; {hint}"
        raise BrokerError(f"cannot reach Kafka at {kafka.brokers}: {cause}") from None
    return admin


class ClusterAdmin:
    def __init__(self, kafka: Kafka) -> None:
        self._admin = connect_admin_client(kafka)
        try:
            metadata = self._admin.list_topics(timeout=CONNECT_TIMEOUT_S)
        except KafkaException as error:
            raise BrokerError(f"cannot reach Kafka at {kafka.brokers}: {error.args[0].str()}") from None
        self.broker_count = len(metadata.brokers)
        self.partition_counts = {
            name: len(topic.partitions) for name, topic in metadata.topics.items() if topic.partitions
        }
        """By topic, for the topics that this principal could describe at connection time."""
        self.is_embedded = str(metadata.cluster_id).startswith("mockCluster")
        """The embedded broker has no admin API. It auto-creates a topic on the first metadata request for it."""
        if self.is_embedded:
            self._admin = create_admin_client(kafka, {"allow.auto.create.topics": True})

    def count_partitions(self, name: str) -> int:
        with suppress(KafkaException):
            return len(self._admin.list_topics(name, timeout=CONNECT_TIMEOUT_S).topics[name].partitions)
        return 0

    def create_topics(
        self, specs: Mapping[str, tuple[int, dict[str, str]]], *, dry_run: bool = False
    ) -> dict[str, str]:
        """Create topics from their (partition count, settings). Returns the error message of each rejected topic."""
        if self.is_embedded or not specs:
            return {}
        new_topics = [NewTopic(name, count, -1, config=settings) for name, (count, settings) in specs.items()]
        futures = self._admin.create_topics(new_topics, request_timeout=_REQUEST_TIMEOUT_S, validate_only=dry_run)
        return {
            name: error.str()
            for name, future in futures.items()
            # Another worker may have created the topic concurrently.
            if (error := _get_error(future)) and error.code() != KafkaError.TOPIC_ALREADY_EXISTS
        }

    def add_partitions(self, partition_counts: Mapping[str, int]) -> dict[str, str]:
        """Raise each topic to its partition count. Returns the error message of each rejected topic."""
        if self.is_embedded or not partition_counts:
            return {}
        requests = [NewPartitions(name, count) for name, count in partition_counts.items()]
        return {
            name: error.str()
            for name, future in self._admin.create_partitions(requests, request_timeout=_REQUEST_TIMEOUT_S).items()
            # Another worker may have added them concurrently.
            if (error := _get_error(future)) and error.code() != KafkaError.INVALID_PARTITIONS
        }

    def get_topic_settings(self, names: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return the settings by topic, omitting the topics whose settings this principal may not describe."""
        if self.is_embedded:
            return {}
        resources = [ConfigResource(ResourceType.TOPIC, name) for name in names]
        return {
            resource.name: defaultdict(str, {key: entry.value or "" for key, entry in future.result().items()})
            for resource, future in self._admin.describe_configs(resources, request_timeout=_REQUEST_TIMEOUT_S).items()
            if not _get_error(future)
        }

    def alter_topic_settings(self, name: str, settings: Mapping[str, str]) -> bool:
        """Apply `settings` to the topic, and return whether the broker accepted them."""
        entries = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in settings.items()]
        resource = ConfigResource(ResourceType.TOPIC, name, incremental_configs=entries)
        futures = self._admin.incremental_alter_configs([resource], request_timeout=_REQUEST_TIMEOUT_S)
        return not _get_error(futures[resource])

    def find_acl_errors(self, topics: Mapping[str, Collection[str]], groups: Iterable[str] = ()) -> Iterator[str]:
        """Yield one message listing the missing ACLs, if any: the operations in `topics`, and Read on `groups`."""
        if self.is_embedded:
            return
        options: dict[str, Any] = {"include_authorized_operations": True, "request_timeout": _REQUEST_TIMEOUT_S}
        missing_acls: defaultdict[str, list[str]] = defaultdict(list)
        if topics:
            for name, future in self._admin.describe_topics(TopicCollection(list(topics)), **options).items():
                for operation in _find_denied_operations(future, topics[name]):
                    missing_acls[f"{operation} on the topic"].append(name)
        for name in groups:
            if _find_denied_operations(self._admin.describe_consumer_groups([name], **options)[name], ["Read"]):
                missing_acls["Read on the group"].append(name)
        if missing_acls:
            descriptions = (f"{acl}{'s' * (len(names) > 1)} {', '.join(names)}" for acl, names in missing_acls.items())
            yield f"this Kafka user needs further ACLs: {'; '.join(descriptions)}"


def _find_denied_operations(description: Future[Any], required: Collection[str]) -> list[str]:
    if error := _get_error(description):
        return list(required) if error.code() in _AUTHORIZATION_ERRORS else []
    allowed = {operation.name for operation in description.result().authorized_operations or ()}
    # A successful response implies Describe, so an empty list means that the broker does not report operations.
    return [operation for operation in required if allowed and not allowed & {operation.upper(), "ALL"}]


def _get_error(future: Future[Any]) -> KafkaError | None:
    exception = future.exception()
    return exception.args[0] if exception else None
