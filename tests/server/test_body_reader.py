import json
import select
import socket
from compression import zstd
from contextlib import ExitStack

from haltwire.server import body_reader
from haltwire.streams.kafka import ingest_producer
from tests.support.events import make_step
from tests.support.programs import wait_until

SMALL_LIMIT = {"server": {"max_body_mib": 1}}


def start_upload(http, body, content_length):
    connection = socket.create_connection(("127.0.0.1", http.base_url.port), timeout=30)
    connection.sendall(b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % content_length)
    connection.sendall(body)
    return connection


def test_zstd_body_is_published(start_server, kafka):
    event = make_step()
    body = zstd.compress(json.dumps(event).encode())
    assert start_server().post("/v1/events", content=body, headers={"Content-Encoding": "zstd"}).status_code == 200
    assert kafka.read_records("steps") == [event]


def test_stalled_upload_is_evicted_with_429_and_other_requests_succeed(start_server):
    http = start_server(SMALL_LIMIT)
    with ExitStack() as cleanup:
        stalled = [cleanup.enter_context(start_upload(http, b" " * (2**20 - 1), 2**20)) for _ in range(4)]

        def post_event_and_list_evicted():
            assert http.post("/v1/events", json=make_step()).status_code == 200
            return select.select(stalled, [], [], 0)[0]

        (evicted,) = wait_until(post_event_and_list_evicted)
        assert evicted.recv(4096).startswith(b"HTTP/1.1 429")


def test_complete_bodies_over_the_in_flight_limit_return_429_until_released(start_server, monkeypatch):
    monkeypatch.setattr(body_reader, "_MAX_BODIES_IN_FLIGHT", 1)
    monkeypatch.setattr(ingest_producer, "DELIVERY_TIMEOUT_S", 1)
    body, empty_body = json.dumps(make_step()).encode().ljust(600_000), b"[%b]" % (b" " * 600_000)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_broker:
        brokers = f"127.0.0.1:{unresponsive_broker.getsockname()[1]}"
        http = start_server(SMALL_LIMIT | {"kafka": {"brokers": brokers}})

        def post_behind_unacknowledged_body():
            with start_upload(http, body, len(body)):
                response = http.post("/v1/events", content=empty_body)
                return response.status_code == 429 and response

        assert wait_until(post_behind_unacknowledged_body).headers["Retry-After"] == "1"
        wait_until(lambda: http.post("/v1/events", content=empty_body).status_code == 200)
