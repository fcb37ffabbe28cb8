"""Reads a request body, encodes it as Kafka records and publishes them, for the event and OTLP endpoints."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from aiohttp import web
from prometheus_client import Counter

from haltwire.ingest.encoder import ProducerRecord, RecordEncoder
from haltwire.ingest.json_records import TooManyRecordsError
from haltwire.schemas.errors import BrokerError
from haltwire.server.body_reader import RETRY_AFTER_HEADERS, BodyReader, build_too_large_error
from haltwire.server.keys import WORKER
from haltwire.streams.kafka.ingest_producer import IngestProducer
from haltwire.streams.kafka.otlp_relay import relay_spans

if TYPE_CHECKING:
    from haltwire.streams.worker import Worker

_MAX_INLINE_BYTES = 8 * 1024
"""A body of this size is encoded on the event loop, which costs less than two thread switches."""

type Rejection = dict[str, Any]
type EncodedBody = tuple[list[ProducerRecord], int, list[Rejection]]
"""The records to publish, the number of accepted items, and a rejection for each invalid item."""
type BodyEncoder = Callable[[bytes, RecordEncoder], EncodedBody]


class IngestService:
    def __init__(self, worker: Worker) -> None:
        self.producer = IngestProducer(worker.config)
        self._worker = worker
        self._thread_state = threading.local()
        self.body_reader = BodyReader()
        # A thread keeps large bodies from blocking the event loop. More than one would starve the stages of the GIL.
        self._executor = ThreadPoolExecutor(1, "ingest")
        self._record_counter = Counter(
            "haltwire_http_records", "Events and spans sent over HTTP.", ["path", "result"], registry=worker.registry
        )

    def get_encoder(self) -> RecordEncoder:
        """Return the calling thread's encoder for the current configuration."""
        encoder: RecordEncoder | None = getattr(self._thread_state, "encoder", None)
        if encoder is None or encoder.config is not self._worker.config:
            encoder = self._thread_state.encoder = RecordEncoder(self._worker.config)
        return encoder

    async def ingest_request(self, request: web.Request, encode_body: BodyEncoder) -> tuple[int, list[Rejection]]:
        """Like `ingest_body`, but reads the body, and raises `HTTPException` for an error that has a status."""
        async with self.body_reader.read_body(request, self._worker.config.server.max_body_mib << 20) as body:
            try:
                return await self.ingest_body(body, encode_body, request.path)
            except TooManyRecordsError as error:
                raise build_too_large_error(str(error)) from None
            except BrokerError as error:
                raise web.HTTPServiceUnavailable(text=str(error), headers=RETRY_AFTER_HEADERS) from None

    async def ingest_body(self, body: bytes, encode_body: BodyEncoder, path: str) -> tuple[int, list[Rejection]]:
        """Return the accepted count and the rejections, once Kafka has acknowledged every record."""

        def publish_body() -> tuple[Future[None], int, list[Rejection]]:
            records, accepted_count, rejections = encode_body(body, self.get_encoder())
            return self.producer.publish_records(records), accepted_count, rejections

        delivery, accepted_count, rejections = (
            publish_body()
            if len(body) <= _MAX_INLINE_BYTES
            else await asyncio.wrap_future(self._executor.submit(publish_body))
        )
        try:
            await asyncio.wrap_future(delivery)
        except BrokerError:
            self._record_counter.labels(path, "unavailable").inc(accepted_count)
            raise
        self._record_counter.labels(path, "accepted").inc(accepted_count)
        self._record_counter.labels(path, "rejected").inc(len(rejections))
        self._worker.metrics.dead_letters.inc(len(rejections))
        return accepted_count, rejections

    async def close(self) -> None:
        await asyncio.to_thread(self._executor.shutdown, cancel_futures=True)
        await asyncio.to_thread(self.producer.close)


INGEST_SERVICE = web.AppKey("ingest_service", IngestService)


async def run_ingest_service(app: web.Application) -> AsyncIterator[None]:
    """An aiohttp cleanup context. It also runs the OTLP topic relay, which shares the service's producer."""
    worker = app[WORKER]
    service = app[INGEST_SERVICE] = IngestService(worker)
    relay_task = asyncio.create_task(relay_spans(lambda: worker.config, service.producer))
    yield
    relay_task.cancel()
    with suppress(asyncio.CancelledError):
        await relay_task
    await service.close()
