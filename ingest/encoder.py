"""Encodes events and OTLP exports as Kafka records."""

import random
from typing import NamedTuple

from haltwire.common.masking import Masker
from haltwire.ingest.dead_letters import build_dead_letter
from haltwire.ingest.event_masking import mask_event
from haltwire.ingest.json_records import collect_records
from haltwire.ingest.otlp.json_decoder import decode_json_export
from haltwire.ingest.otlp.protobuf_decoder import decode_protobuf_export
from haltwire.ingest.otlp.records import Signal
from haltwire.ingest.otlp.spans import SpanConverter
from haltwire.schemas.config import Config
from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.events import Event, dump_event
from haltwire.state.cache import BoundedCache

MAX_DEAD_LETTERS = 1000  # per request


class ProducerRecord(NamedTuple):
    topic: str
    value: bytes
    key: str


class RecordEncoder:
    """Builds the records to publish, with their secrets masked. Not thread-safe. Reuse one, since it has caches."""

    def __init__(self, config: Config) -> None:
        self.config, self._topics, self._converter = config, config.kafka.topics, SpanConverter(config.otlp)
        self._masker = Masker(config.mask, config.drop_content)
        self._has_secret_name = BoundedCache[tuple[str | None, ...], bool](
            lambda names: any(name and self._masker.mask_text(name) != name for name in names)
        )

    def encode_event(self, event: Event, raw: bytes) -> ProducerRecord:
        topic = self._topics.steps if event.type == "step" or event.span else self._topics.tasks
        return ProducerRecord(topic, mask_event(event, raw, self._masker), event.root_id or event.task_id)

    def encode_export(
        self, body: bytes, source: str, *, as_json: bool, signal: Signal = "traces"
    ) -> tuple[list[ProducerRecord], int, list[InvalidEventError]]:
        """Return the records for an OTLP request, the count of its events, and the errors of the invalid records.

        Raises `InvalidEventError` if `body` is not an export request.
        """
        converter = self._converter
        spans = (
            collect_records(decode_json_export(body or b"{}", converter.attribute_keys), "spans")
            if as_json
            else decode_protobuf_export(body, converter.attribute_keys, signal)
        )
        events, errors = converter.convert_spans(spans)
        records = list(map(self._encode_span, events))
        dead_letters = [
            self.encode_dead_letter(b"", str(error), f"{source}:{index}")
            for index, error in enumerate(errors[:MAX_DEAD_LETTERS])
        ]
        return records + dead_letters, len(events), errors

    def _encode_span(self, event: Event) -> ProducerRecord:
        """Most spans have no content, and the same names as an earlier one. The rest is ids and numbers."""
        value = dump_event(event)
        names = (event.task_type, event.agent, event.action, event.model, event.provider, event.service_tier)
        has_content = event.labels or event.args or event.url or event.result or event.error
        if has_content or self._has_secret_name[names] or self._masker.drop_content:
            value = mask_event(event, value, self._masker)
        return ProducerRecord(self._topics.steps, value, event.root_id or event.task_id)

    def encode_dead_letter(self, raw: bytes, reason: str, source: str) -> ProducerRecord:
        dead_letter = build_dead_letter(raw, reason, source, self._masker)
        return ProducerRecord(self._topics.dead_letters, dead_letter.model_dump_json().encode(), dead_letter.id)


def create_request_id(protocol: str) -> str:
    """Identify a request in the `source` of its dead letters. Unlike a UUID, this needs no system call."""
    return f"{protocol}:{random.getrandbits(48):012x}"
