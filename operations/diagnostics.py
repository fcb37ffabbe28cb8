"""Read-only checks that a worker can start on this cluster, and that its events have the fields detectors need."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from haltwire.common.formatting import format_count, format_duration, strip_control_characters
from haltwire.detection.coverage import FieldCoverage
from haltwire.ingest.traces.assembler import TraceAssembler
from haltwire.schemas.api.history import HISTORY_RETENTION_S
from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.records import DeadLetter
from haltwire.streams.kafka.admin import ClusterAdmin
from haltwire.streams.kafka.history import read_history
from haltwire.streams.kafka.topics import (
    TopicCatalog,
    create_topics,
    find_cleanup_policy_errors,
    find_copartition_errors,
    find_missing_receiver_topics,
    find_missing_topics,
)

# The window widens until it holds `_MIN_SAMPLE_SIZE` records, so a busy fleet is evaluated on its recent events.
_LOOKBACK_WINDOWS_S = (300, 3600, 86400, 7 * 86400)
_MIN_SAMPLE_SIZE = 10_000
_MAX_SAMPLE_SIZE = 50_000


class DiagnosticResult(NamedTuple):
    subject: str
    text: str
    is_error: bool = False


def run_diagnostics(config: Config) -> Iterator[DiagnosticResult]:
    """Raises `BrokerError` if Kafka cannot be reached."""
    admin, topics = ClusterAdmin(config.kafka), TopicCatalog(config.kafka)
    yield DiagnosticResult(
        "Broker", f"reached at {config.kafka.brokers}; the cluster has {format_count(admin.broker_count, 'broker')}"
    )
    yield from _check_topics(admin, topics, config)
    yield _check_access(admin, topics, config)
    if not {topics.steps, topics.tasks} & admin.partition_counts.keys():
        return
    try:
        yield from _check_events(config)
    except BrokerError as error:
        yield DiagnosticResult("Events", str(error), is_error=True)


def _check_topics(admin: ClusterAdmin, topics: TopicCatalog, config: Config) -> Iterator[DiagnosticResult]:
    missing_topics = find_missing_topics(config, admin.partition_counts)
    missing_topics |= find_missing_receiver_topics(config, admin.partition_counts)
    errors = [*find_copartition_errors(topics, admin.partition_counts), *find_cleanup_policy_errors(admin, topics)]
    try:
        create_topics(admin, missing_topics, dry_run=True)
    except BrokerError as error:
        errors.append(str(error))
    yield from (DiagnosticResult("Topics", message, is_error=True) for message in errors)
    if missing_topics and not errors:
        yield DiagnosticResult("Topics", f"`haltwire run` will create {', '.join(missing_topics)}")
    elif not errors:
        yield DiagnosticResult(
            "Topics", f"all exist; the input has {format_count(admin.partition_counts[topics.steps], 'partition')}"
        )
    settings = admin.get_topic_settings(topics.get_specs())
    unchecked_topics = (topics.get_specs().keys() & admin.partition_counts.keys()) - settings.keys()
    if unchecked_topics and not admin.is_embedded:
        yield DiagnosticResult(
            "Topics",
            f"without DescribeConfigs, compaction is unchecked on {format_count(len(unchecked_topics), 'topic')}",
        )
    history_retention_ms = int(settings.get(topics.history, {}).get("retention.ms") or -1)
    if 0 <= history_retention_ms < HISTORY_RETENTION_S * 1000:
        advice = f"set retention.ms={HISTORY_RETENTION_S * 1000} to keep 90 days"
        retention_text = format_duration(history_retention_ms / 1000)
        yield DiagnosticResult("Topics", f"{topics.history} retains only {retention_text}; {advice}")
    input_topics = [topic for topic in (topics.steps, topics.tasks) if topic in settings]
    create_time_topics = [topic for topic in input_topics if settings[topic]["message.timestamp.type"] == "CreateTime"]
    if create_time_topics:
        advice = "set message.timestamp.type=LogAppendTime, so that stalls do not depend on agents' clocks"
        yield DiagnosticResult("Topics", f"on {' and '.join(create_time_topics)}, {advice}")


def _check_access(admin: ClusterAdmin, topics: TopicCatalog, config: Config) -> DiagnosticResult:
    operations_by_topic = {topic: spec.operations for topic, spec in topics.get_specs().items()}
    operations_by_topic |= {receiver.kafka.topic: ("Write",) for receiver in config.receivers if receiver.kafka}
    operations_by_topic = {
        topic: operations for topic, operations in operations_by_topic.items() if topic in admin.partition_counts
    }
    groups = [config.kafka.group]
    for topic in config.otlp.topics:
        operations_by_topic[topic] = ("Read",)
        groups.append(f"{config.kafka.group}-otlp")
    if acl_error := next(admin.find_acl_errors(operations_by_topic, groups), None):
        return DiagnosticResult("Access", acl_error, is_error=True)
    return DiagnosticResult(
        "Access", "this user may do what a worker does, in its group and the topics that it can see"
    )


def _check_events(config: Config) -> Iterator[DiagnosticResult]:
    for window_s in _LOOKBACK_WINDOWS_S:
        coverage, record_count, dead_letters = _sample_events(config, time.time() - window_s)
        if record_count >= _MIN_SAMPLE_SIZE:
            break
    yield DiagnosticResult(
        "Events", f"read {format_count(record_count, 'record')} from the last {format_duration(window_s)}"
    )
    if dead_letters:
        example = strip_control_characters(f"{dead_letters[-1].source}: {dead_letters[-1].reason}")
        yield DiagnosticResult(
            "Events", f"{format_count(len(dead_letters), 'dead letter')} among them, such as {example}"
        )
    if coverage.event_count:
        gaps = coverage.find_gaps(config)
        yield from (
            DiagnosticResult("Fields", f"{', '.join(affected_names)}: {gap}") for gap, affected_names in gaps.items()
        )
        if not gaps:
            yield DiagnosticResult("Fields", "every detector, budget and rule has what it needs")


def _sample_events(config: Config, since: float) -> tuple[FieldCoverage, int, list[DeadLetter]]:
    """Return the field coverage, the record count and the dead letters of the input records from `since`."""
    coverage, assembler, record_count, dead_letters = FieldCoverage(), TraceAssembler(config), 0, []
    for record in islice(read_history(config, since), _MAX_SAMPLE_SIZE):
        record_count += 1
        if isinstance(record, DeadLetter):
            dead_letters.append(record)
        else:
            for event in assembler.add_span(record, since, since) if record.span else [record]:
                coverage.add_event(event)
    for event in assembler.advance_time(math.inf):
        coverage.add_event(event)
    return coverage, record_count, dead_letters
