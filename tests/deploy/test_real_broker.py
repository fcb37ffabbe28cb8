"""Topic creation and validation, which the embedded broker does not support."""

import gc
import json
import uuid

import pytest
from confluent_kafka import Uuid

from haltwire.schemas.config import Config
from haltwire.schemas.errors import BrokerError
from haltwire.streams.kafka.admin import ClusterAdmin
from haltwire.streams.kafka.topic_monitor import TopicMonitor
from haltwire.streams.kafka.topics import TopicCatalog, prepare_topics
from tests.support.kafka import REAL_BROKERS
from tests.support.programs import run_haltwire, wait_until


@pytest.fixture
def section():
    name = f"test-{uuid.uuid4().hex[:8]}"
    topics = {kind: f"{name}-agent.{kind}" for kind in ("steps", "tasks", "alerts", "control", "dead_letters")}
    return {"brokers": REAL_BROKERS, "group": name, "topics": topics, "partitions": 3}


def create_topics(section, **specs):
    """Create topics, each given as a partition count and settings, and return the configuration."""
    config = Config(kafka=section)
    specs_by_name = {getattr(TopicCatalog(config.kafka), kind): spec for kind, spec in specs.items()}
    assert not ClusterAdmin(config.kafka).create_topics(specs_by_name)
    wait_until(lambda: specs_by_name.keys() <= ClusterAdmin(config.kafka).partition_counts.keys())
    return config


def test_prepare_topics_creates_topics_as_specified(section):
    config = create_topics(section)
    topics = prepare_topics(config)
    settings = ClusterAdmin(config.kafka).get_topic_settings(topics.get_specs())
    for name, spec in topics.get_specs().items():
        assert topics.partition_counts[name] == (spec.partition_count or 3)
        assert spec.settings.items() <= settings[name].items()


def test_unequal_input_partition_counts_fail_with_fix_before_creating_topics(section, tmp_path):
    config = create_topics(section, steps=(5, {}), tasks=(2, {}))
    (tmp_path / "haltwire.yaml").write_text(json.dumps({"kafka": section}))
    for command in (["run", "--listen", "127.0.0.1:0"], ["check", "--kafka"]):
        result = run_haltwire(*command, cwd=tmp_path)
        assert result.returncode == 1
        assert f"--alter --topic {config.kafka.topics.tasks} --partitions 5\n" in result.stdout + result.stderr
    assert config.kafka.topics.control not in ClusterAdmin(config.kafka).partition_counts


def test_prepare_topics_enables_compaction_on_control_topic(section):
    config = create_topics(section, control=(1, {}))
    control = prepare_topics(config).control
    wait_until(lambda: ClusterAdmin(config.kafka).get_topic_settings([control])[control]["cleanup.policy"] == "compact")


def test_prepare_topics_rejects_compacted_input_topic(section):
    with pytest.raises(BrokerError, match=r"steps is compacted, so it would lose events.*cleanup\.policy=delete"):
        prepare_topics(create_topics(section, steps=(2, {"cleanup.policy": "compact"})))


def test_topic_monitor_retains_no_topic_id(kafka):
    def count_topic_ids():
        gc.collect()
        return sum(type(item) is Uuid for item in gc.get_objects())

    monitor, initial_count = TopicMonitor(kafka.settings, kafka.topics), count_topic_ids()
    views = [monitor.describe_topics() for _ in range(10)]
    assert views[0].identities[kafka.topics.steps].id == views[-1].identities[kafka.topics.steps].id != ""
    wait_until(lambda: count_topic_ids() <= initial_count, 5, "the topic ids to be freed")
