"""The Faust app as declared, without starting it."""

import asyncio
from types import SimpleNamespace

from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.app import create_app
from haltwire.streams.kafka.topics import TopicCatalog


def declare_app(topics):
    async def create_in_event_loop():  # Faust needs an event loop
        return create_app(Kafka(), topics, owner=None, process_batch=None)

    return asyncio.run(create_in_event_loop())


def test_create_app_declares_an_agent_and_a_table_for_each_stage():
    app = declare_app(TopicCatalog(Kafka(group="g")))
    assert {name: list(agent.channel.topics) for name, agent in app.agents.items()} == {
        "task_stage": ["agent.steps", "agent.tasks", "g.forwarded"],
        "fleet_stage": ["g.fleet"],
        "delivery_stage": ["g.delivery"],
    }
    assert {name: table.changelog_topic.get_topic_name() for name, table in app.tables.items()} == {
        "task": "g.task-state",
        "fleet": "g.fleet-state",
        "delivery": "g.delivery-state",
    }


def test_assignor_keeps_a_stage_together_when_partition_counts_differ():
    topics = TopicCatalog(Kafka())
    assignors = {member: declare_app(topics).assignor for member in ("first", "second")}
    names = {name for group in topics.get_copartition_groups() for name in group}
    cluster = SimpleNamespace(partitions_for_topic=lambda name: set(range(7 if name == topics.steps else 4)))
    subscriptions = {member: assignor.metadata(names) for member, assignor in assignors.items()}
    for member_assignment in assignors["first"].assign(cluster, subscriptions).values():
        partitions = {name: set(indexes) for name, indexes in member_assignment.assignment}
        assert len(partitions[topics.steps]) == 2
        assert partitions[topics.steps] == partitions[topics.tasks] == partitions[topics.state["task"]]


def test_table_ignores_changelog_records_of_another_stage():
    topics = TopicCatalog(Kafka())

    def build_event(stage):
        message = SimpleNamespace(topic=topics.state[stage], partition=1, key=b"1/1/1/1/0/1", value=stage.encode())
        return SimpleNamespace(key="1/1/1/1/0/1", value=message.value, message=message)

    async def recover_table():
        table = create_app(Kafka(), topics, owner=None, process_batch=None).tables["task"]
        table.apply_changelog_batch([build_event("task"), build_event("fleet")])
        return dict(table.data)

    assert asyncio.run(recover_table()) == {"1/1/1/1/0/1": b"task"}
