"""The records between stages. Each is an envelope of many items, since a Kafka record costs far more than an item.

Tags, field names and the field order of `array_like` structs are serialized; `tag=` and `name=` pin those of version 1.
"""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct, field

from haltwire.detection.fleet_messages import FleetMessage
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Alert, Command
from haltwire.streams.runtime.serialization import ENVELOPE_VERSION

MAX_ENVELOPE_BYTES = 256 * 1024
"""A single larger item may exceed this. The event size limit keeps it well under a broker's 1 MB."""
OPERATOR_SOURCE = "operator"
"""The `Envelope.source` of operator requests."""
_ITEM_OVERHEAD_BYTES = 5  # the largest MessagePack header of a binary value


class Envelope(Struct):
    source: str
    """The sending stage partition, such as `task-3`."""
    items: list[bytes]
    epoch: int = 0
    """Increases with each new owner of `source`. The receiver drops envelopes of an earlier epoch (zombie fencing)."""
    is_lagging: bool = field(default=False, name="behind")
    """Whether `source` is processing a backlog."""
    watermark: float = field(default=0, name="clock")
    """`source` has forwarded every event with an earlier arrival time."""
    version: int = field(default=ENVELOPE_VERSION, name="format")
    partition_count: int = 0
    """The number of partitions among which `source` chose this one. 0 in version 1."""


class RepartitionedEvent(Struct, array_like=True):
    """An event forwarded to the partition of its root task. Encoded as MessagePack, which does not escape `record`."""

    input_id: str
    offset: int
    event_time: float
    arrival_time: float
    record: bytes
    is_row: bool = False
    """Whether `record` is a table row of a task that has moved, rather than an event."""


class SequencedMessage(Struct, array_like=True, gc=False):
    """A fleet message with the input offset of the event that caused it, for deduplication.

    A message with an empty `input_id` is never deduplicated.
    """

    message: FleetMessage
    input_id: str = ""
    offset: int = 0


class AlertMessage(Struct, tag="Raised"):
    alert: Alert
    late: bool = False
    """Whether the alert was detected in a backlog, in which case its resolution may follow immediately."""
    in_snapshot: bool = field(default=True, name="on_roll")
    """Whether the source lists the alert in each `FiringSnapshot` for as long as it fires."""


class CommandMessage(Struct, tag=True):
    """A copy of a command that the source has issued, for notifications to mention."""

    command: Command


class FiringSnapshot(Struct, tag="RollCall"):
    """All alerts firing in the source partition. Delivery resolves the others, which a crash has orphaned."""

    fingerprints: list[str]


class OperatorMessage(Struct, tag="Asked"):
    """An operator's request to the delivery stage."""

    request: msgspec.Raw


type DeliveryInput = AlertMessage | CommandMessage | FiringSnapshot | OperatorMessage

encode_msgpack = msgspec.msgpack.Encoder().encode
decode_repartitioned_event = msgspec.msgpack.Decoder(RepartitionedEvent).decode
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


def parse_envelope(value: bytes | None) -> Envelope | None:
    """Decode `value`, or return None if it is not an envelope. Raises `HaltwireError` for a later version."""
    try:
        envelope = _decode_envelope(value or b"")
    except msgspec.DecodeError:
        return None
    if envelope.version > ENVELOPE_VERSION:
        raise HaltwireError(
            f"a newer haltwire is writing envelopes of format {envelope.version} to this group's topics, "
            f"and this worker reads up to format {ENVELOPE_VERSION}; upgrade this worker"
        )
    return envelope


def split_into_batches(items: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Split `items` into batches of at most `MAX_ENVELOPE_BYTES`. Yields one empty batch if there are no items."""
    batch: list[bytes] = []
    size_bytes = 0
    for item in items:
        if batch and size_bytes + len(item) > MAX_ENVELOPE_BYTES:
            yield batch
            batch, size_bytes = [], 0
        batch.append(item)
        size_bytes += len(item) + _ITEM_OVERHEAD_BYTES
    yield batch
