import asyncio
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from haltwire.schemas.config import Config
from haltwire.server.app import serve_http
from haltwire.status.store import StatusStore
from haltwire.streams.metrics.worker import WorkerMetrics
from tests.support.browser import launch_chromium, open_page


@pytest.fixture(autouse=True)
def _unset_token_variables(monkeypatch):
    for name in ("HALTWIRE_AGENT_TOKEN", "HALTWIRE_OPERATOR_TOKEN", "HALTWIRE_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start_server(kafka):
    """A function that starts a server with a fake worker, and returns an HTTP client with that worker as `.worker`."""
    with ExitStack() as cleanup:

        def start_with_config(config=None, listen="127.0.0.1:0"):
            worker = SimpleNamespace(
                config=Config.model_validate({"kafka": kafka.section, **(config or {})}),
                status_store=StatusStore(),
                metrics=(metrics := WorkerMetrics()),
                registry=metrics.registry,
                is_ready=True,
                tasks=(tasks := {}),
                find_task=tasks.get,
                task_indexes={},
                query_key="the-query-key",
                health_error=None,
                liveness_error=None,
            )
            url = cleanup.enter_context(_enter_in_thread(serve_http(worker, listen)))
            client = cleanup.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
            client.worker = worker
            return client

        yield start_with_config


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with open_page(browser) as page:
        yield page


@contextmanager
def _enter_in_thread(context):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        value = asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
        try:
            yield value
        finally:
            asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
