"""The send buffer. The caller enqueues raw fields; one thread encodes them and another sends them."""

import random
import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Condition, Event, RLock, Thread

from haltwire.client.encoder import EncodedEvent, EventEncoder, EventFields, describe_value, log
from haltwire.client.transports.base import RetriableError, Transport

_LINGER_S = 0.005
_POLICY_POLL_INTERVAL_S = 0.02
_BATCH_BYTES = 256 * 1024
_BATCH_EVENTS = 1000
_EVENT_OVERHEAD_BYTES = 500
_DROP_LOG_INTERVAL_S = 10


def compute_backoff(error: Exception, failure_count: int) -> float:
    """Return the retry delay in seconds, with jitter so that a fleet's clients do not retry simultaneously."""
    retry_after_s = error.retry_after_s if isinstance(error, RetriableError) else 0
    return retry_after_s + min(0.1 * 2.0 ** min(failure_count, 10), 2) * random.uniform(0.5, 1)


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, RetriableError) else describe_value(error)


class Outbox:
    """Encoding continues during an outage, so that buffered events are held at their truncated size."""

    def __init__(self, transport: Transport, encoder: EventEncoder, max_bytes: int, closed: Event) -> None:
        self.dropped_count = 0
        self._transport = transport
        self._encoder = encoder
        self._max_bytes = max_bytes
        self._closed = closed
        self._raw_events: SimpleQueue[tuple[EventFields, EventFields, int] | None] = SimpleQueue()
        """Tuples of header, event fields and estimated size in bytes. None only wakes the encoding thread."""
        self._encoded_events: deque[EncodedEvent] = deque()
        self._has_encoded_events = Event()
        self._lock = RLock()  # reentrant: a signal handler may close the client during a step
        self._batch_completed = Condition(self._lock)
        self._buffered_bytes = 0
        self._pending_count = 0
        self._drop_reason = ""
        self._logged_drop_count = 0
        self._next_log_at = 0.0
        self.sender_thread = Thread(target=self._run_send_loop, name="haltwire-send", daemon=True)
        self.sender_thread.start()
        Thread(target=self._run_encode_loop, name="haltwire-encode", daemon=True).start()

    def enqueue_event(self, header: EventFields, fields: EventFields) -> None:
        if self._closed.is_set():
            self.dropped_count += 1
            log.warning("dropped a %s event: the client is closed", fields["type"])
            return
        size_bytes = _EVENT_OVERHEAD_BYTES + len(fields.get("args") or "") + len(fields.get("result") or "")
        # Drop steps first: a task whose end event is lost would be reported as stalled.
        max_bytes = self._max_bytes * 0.9 if fields["type"] == "step" else self._max_bytes
        with self._lock:
            if self._buffered_bytes >= max_bytes:
                self.dropped_count += 1
                self._drop_reason = "the buffer is full"
                return
            self._buffered_bytes += size_bytes
            self._pending_count += 1
        self._raw_events.put((header, fields, size_bytes))

    def flush(self, timeout_s: float) -> bool:
        with self._batch_completed:
            return self._batch_completed.wait_for(lambda: not self._pending_count, timeout_s)

    def drop_pending(self) -> None:
        """Count pending events as dropped and wake the threads so that they exit. `closed` must already be set."""
        with self._lock:
            if self._pending_count:
                self.dropped_count += self._pending_count
                self._drop_reason = "the client closed before they were delivered"
            self._pending_count = 0
        self._log_drops()
        self._raw_events.put(None)
        self._has_encoded_events.set()

    def _run_encode_loop(self) -> None:
        while self._transport.masking_policy is None and not self._closed.wait(_POLICY_POLL_INTERVAL_S):
            self._log_drops_if_due()
        while not self._closed.is_set():
            with suppress(Empty):
                raw_event = self._raw_events.get(timeout=1)
                # Let the caller return, and a burst of steps accumulate, before this thread competes for the GIL.
                time.sleep(_LINGER_S)
                while raw_event:
                    self._encode_event(*raw_event)
                    raw_event = self._raw_events.get_nowait()
            self._log_drops_if_due()

    def _log_drops_if_due(self) -> None:
        if time.monotonic() >= self._next_log_at:
            self._log_drops()

    def _encode_event(self, header: EventFields, fields: EventFields, size_bytes: int) -> None:
        try:
            self._encoder.apply_policy(self._transport.masking_policy)
            encoded_event = self._encoder.encode_event(header | fields)
        except Exception as error:
            self._complete_batch(1, size_bytes, [f"an event could not be encoded ({type(error).__name__})"])
            return
        with self._lock:
            self._buffered_bytes += len(encoded_event.body) - size_bytes
            self._encoded_events.append(encoded_event)
        if not self._has_encoded_events.is_set():
            self._has_encoded_events.set()

    def _run_send_loop(self) -> None:
        while not self._closed.is_set():
            self._has_encoded_events.wait()
            self._has_encoded_events.clear()
            while not self._closed.is_set() and (batch := self._pop_batch()):
                size_bytes = sum(len(encoded_event.body) for encoded_event in batch)
                self._complete_batch(len(batch), size_bytes, self._send_with_retries(batch))

    def _pop_batch(self) -> list[EncodedEvent]:
        batch: list[EncodedEvent] = []
        size_bytes = 0
        while self._encoded_events and size_bytes < _BATCH_BYTES and len(batch) < _BATCH_EVENTS:
            batch.append(self._encoded_events.popleft())
            size_bytes += len(batch[-1].body)
        return batch

    def _send_with_retries(self, batch: list[EncodedEvent]) -> list[str]:
        failure_count = 0
        while not self._closed.is_set():
            try:
                return self._transport.send_batch(batch, self._closed)
            except Exception as error:
                failure_count += 1
                if failure_count == 3:
                    log.warning("cannot send events (%s); buffering them and retrying", describe_error(error))
                self._closed.wait(compute_backoff(error, failure_count))
        return []

    def _complete_batch(self, event_count: int, size_bytes: int, rejections: list[str]) -> None:
        with self._batch_completed:
            if self._closed.is_set():
                return
            self._buffered_bytes -= size_bytes
            self._pending_count -= event_count
            if rejections:
                self.dropped_count += len(rejections)
                self._drop_reason = rejections[0]
            self._batch_completed.notify_all()

    def _log_drops(self) -> None:
        with self._lock:
            new_drop_count, self._logged_drop_count = self.dropped_count - self._logged_drop_count, self.dropped_count
        if new_drop_count:
            self._next_log_at = time.monotonic() + _DROP_LOG_INTERVAL_S
            log.warning(
                "dropped %d events (%d in total): %s", new_drop_count, self._logged_drop_count, self._drop_reason
            )
