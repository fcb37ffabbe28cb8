"""Batches one task partition's messages for the fleet stage."""

from collections import defaultdict
from itertools import batched

from haltwire.common.kafka import compute_partition
from haltwire.detection.fleet_messages import (
    SPEND_PARTITION_KEY,
    ExtractionReported,
    FleetMessage,
    SpendTotals,
    TaskEnded,
)
from haltwire.state.cache import BoundedCache
from haltwire.streams.runtime.envelopes import SequencedMessage
from haltwire.streams.runtime.serialization import encode_json
from haltwire.streams.stages.base import Stage

_MAX_SPEND_KEY_LENGTH = 100_000
"""For all keys of one message, in characters of up to 4 bytes each."""
_NON_IDEMPOTENT_TYPES = (TaskEnded, ExtractionReported)
"""Only these carry an input offset for deduplication."""


class FleetMessageBuffer:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._topic = stage, stage.context.topics.fleet
        partition_count = stage.context.topics.partition_counts[self._topic]
        self._partition_by_key = BoundedCache[str, int](lambda key: compute_partition(key, partition_count))
        # The first flush sends an envelope to every fleet partition: the previous owner may have reported lag to any.
        self._unsent: defaultdict[int, list[bytes]] = defaultdict(list, {n: [] for n in range(partition_count)})
        self._notified_of_lag: set[int] = set()

    def drain_messages(self, messages: list[FleetMessage], input_id: str = "", offset: int = 0) -> None:
        """Move `messages` into the buffer. `input_id` and `offset` identify the event that caused them."""
        for message in messages:
            if type(message) in _NON_IDEMPOTENT_TYPES:
                item = SequencedMessage(message, input_id, offset)
            else:
                item = SequencedMessage(message)
            self._unsent[self._partition_by_key[message.partition_key]].append(encode_json(item))
        messages.clear()

    def add_spend(self, spend: SpendTotals) -> None:
        batch_size = max(1, _MAX_SPEND_KEY_LENGTH // max(map(len, spend.totals), default=1))
        batches = list(batched(spend.totals.items(), batch_size, strict=False))
        for batch in batches:
            self.drain_messages([SpendTotals(SPEND_PARTITION_KEY, spend.time, dict(batch), batch is not batches[-1])])

    def flush(self, is_lagging: bool) -> None:
        """Send the buffered messages. When lag ends, also notify each partition that was notified of it."""
        partitions = self._unsent.keys() | (set() if is_lagging else self._notified_of_lag)
        for partition in partitions:
            self._stage.send_envelopes(self._topic, partition, self._unsent.pop(partition, []), is_lagging)
        self._notified_of_lag = self._notified_of_lag | partitions if is_lagging else set()
