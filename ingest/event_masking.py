"""Masks the secrets in an event that haltwire publishes, and preserves the step hashes of the unmasked event."""

from msgspec import json
from msgspec.structs import replace

from haltwire.common.content_hashes import drop_event_content
from haltwire.common.digests import seal_step
from haltwire.common.masking import Masker
from haltwire.schemas.events import MAX_EVENT_BYTES, Event, dump_event

_MAX_SHRUNK_TEXT_LENGTH = 2000
_MAX_SHRUNK_LABEL_LENGTH = 300
_MASKED_FIELDS = (
    "task_type",
    "agent",
    "labels",
    "action",
    "target",
    "args",
    "url",
    "result",
    "error",
    "model",
    "provider",
    "service_tier",
    "response_id",
    "source",
    "reason",
)


def mask_event(event: Event, raw: bytes, masker: Masker) -> bytes:
    """Return the record to publish for `event`, which was parsed from `raw`."""
    if masker.drop_content:
        event = drop_event_content(event)
        raw = dump_event(event)
    text = raw.decode(errors="replace")
    has_escaped_letter = "\\" in text and "\\u00" in text  # a search for one character is much faster
    if not (has_escaped_letter or masker.may_hold_secret(text)):
        return raw
    fields = {name: item for name in _MASKED_FIELDS if (item := getattr(event, name)) is not None}
    masked_fields = masker.mask_step(fields)
    masked_event = replace(event, selector=None, **masked_fields)
    if masked_fields == fields and len(value := dump_event(masked_event)) <= MAX_EVENT_BYTES:
        return value  # not `raw`, which may have a secret in an unknown field
    if event.type == "step":
        masked_event.sealed = b"".join(seal_step(event)).hex()
    value = dump_event(masked_event)
    return value if len(value) <= MAX_EVENT_BYTES else _shrink_event(masked_event)


def _shrink_event(event: Event) -> bytes:
    """Masking and encoding can enlarge a valid event past the limit. Cut its text, and keep its cost and hashes."""
    fields = {name: getattr(event, name) for name in (*_MASKED_FIELDS, "id", "digest") if name != "labels"}
    if event.args is not None and len(args_text := json.encode(event.args).decode()) > _MAX_SHRUNK_TEXT_LENGTH:
        fields["args"] = args_text
    texts = {name: text[:_MAX_SHRUNK_TEXT_LENGTH] for name, text in fields.items() if isinstance(text, str)}
    labels = {
        name[:_MAX_SHRUNK_LABEL_LENGTH]: text[:_MAX_SHRUNK_LABEL_LENGTH] for name, text in (event.labels or {}).items()
    }
    return dump_event(replace(event, labels=labels or None, **texts))
