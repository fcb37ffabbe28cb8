"""The `otlp:` section."""

from pydantic import Field

from haltwire.schemas.settings.base import Duration, NameList, Settings
from haltwire.schemas.settings.kafka import TopicName


class Otlp(Settings):
    """Maps span attributes, or else resource attributes, to event fields. The first listed name present is used."""

    task_id: NameList = ["haltwire.task_id"]
    """It replaces the trace id and any conversation id, so it must be on the resource or on every span."""
    root_id: NameList = ["haltwire.root_id"]
    task_type: NameList = Field(["haltwire.task_type", "service.name"], max_length=100)
    labels: dict[str, NameList] = Field({}, max_length=32)
    """The attributes of each label. Every `haltwire.label.NAME` attribute is also a label."""
    goal: NameList = ["haltwire.goal"]
    items: NameList = ["haltwire.items"]
    empty_ok: NameList = ["haltwire.empty_ok"]
    outcome: NameList = ["haltwire.outcome"]
    """If absent, the outcome comes from the status of the outermost spans."""
    url: NameList = ["haltwire.url", "url.full", "http.url"]
    grace: Duration = Field(5, le=300)
    """How long to wait for out-of-order spans after a trace's root span arrives."""
    turn_gap: Duration = 20
    """The longest pause between two turns of one run, if the prompt is unknown or the same. 0 joins no turns."""
    topic: TopicName | None = None
    """The topic that a Collector's Kafka exporter writes to, usually `otlp_spans`."""
    logs_topic: TopicName | None = None
    """The same for log records, usually `otlp_logs`."""

    @property
    def topics(self) -> list[str]:
        return [topic for topic in (self.topic, self.logs_topic) if topic]
