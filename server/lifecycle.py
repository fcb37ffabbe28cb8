"""Starts and stops a worker with its HTTP server and configuration reloader, for `run`, `dev` and `demo`."""

import asyncio
import gc
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from haltwire.alerting.receivers.senders import validate_senders
from haltwire.config.reloader import ConfigReloader
from haltwire.schemas.config import Config
from haltwire.server.advertised_url import get_peer_url
from haltwire.server.app import serve_http
from haltwire.server.signals import install_shutdown_handlers
from haltwire.streams.metrics.fleet import FleetMetrics
from haltwire.streams.runtime.memory import limit_malloc_arenas
from haltwire.streams.worker import Worker


@asynccontextmanager
async def start_worker(config: Config, listen: str | None) -> AsyncIterator[tuple[Worker, str]]:
    """Yield the worker, which is not yet ready, and its URL. A worker error cancels the block and is re-raised."""
    gc.set_threshold(10_000, 1, 3000)  # task state has no cycles, and a full collection of it is a long pause
    limit_malloc_arenas()
    sys.setswitchinterval(0.001)  # by default the consumer thread waits 5 ms for the GIL after each read
    worker, stop_event, caller_task = Worker(config), asyncio.Event(), asyncio.current_task()
    validate_senders(config)
    await worker.connect_to_kafka()
    worker.registry.register(FleetMetrics(worker))
    async with serve_http(worker, listen) as url:
        worker.url = await asyncio.to_thread(get_peer_url, config, url)
        _apply_config(worker, config, url)
        worker_task = asyncio.create_task(worker.run(stop_event))
        is_stopping = False
        worker_task.add_done_callback(lambda _: is_stopping or (caller_task and caller_task.cancel()))
        try:
            yield worker, url
        finally:
            is_stopping = True
            stop_event.set()
            await worker_task
            gc.freeze()  # skips the full collection at interpreter exit


async def run_worker(
    load_config: Callable[[], Config], config_path: Path | None, listen: str | None, on_start: Callable[[str], None]
) -> None:
    """Run a worker until SIGTERM or SIGINT. `on_start` is called with its URL."""
    shutdown_event = install_shutdown_handlers()
    reloader = ConfigReloader(config_path, load_config, validate_senders)
    async with start_worker(load_config(), listen) as (worker, url):
        on_start(url)
        reloader_task = asyncio.create_task(
            reloader.reload_on_change(lambda config: _apply_config(worker, config, url))
        )
        await shutdown_event.wait()
        reloader_task.cancel()


def _apply_config(worker: Worker, config: Config, url: str) -> None:
    """Default `external_url` to this worker's URL, so that notifications link to its console."""
    worker.apply_config(config.model_copy(update={"external_url": config.external_url or get_console_url(url)}))
    worker.metrics.initialize_series(config)


def get_console_url(url: str) -> str:
    """Replace a wildcard address in `url` by the hostname, since a link cannot use a wildcard."""
    parts = urlsplit(url)
    return f"http://{socket.gethostname()}:{parts.port}" if parts.hostname in ("0.0.0.0", "::") else url
