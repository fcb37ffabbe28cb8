"""The server's listen address and authorization."""

import asyncio
import socket

import pytest
from aiohttp import encode_basic_auth, test_utils, web

from haltwire.operations.tokens import check_tokens
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.settings.server import Server
from haltwire.server.auth import allow_agents, allow_anonymous, create_auth_middleware

BOTH_TOKENS = {"agent_token": "a-token", "operator_token": "o-token"}
AGENT_HEADERS, OPERATOR_HEADERS = ({"Authorization": f"Bearer {token}"} for token in BOTH_TOKENS.values())
METRICS_HEADERS = {"Authorization": "Bearer m-token"}


def get_status_codes(tokens, headers, *, loopback=True, method="POST"):
    """Return the statuses of an anonymous, an agent and an operator route. The test server always binds loopback."""

    def create_handler():
        async def handle_request(_):
            return web.Response()

        return handle_request

    async def send_requests():
        config = Config.model_validate({"server": tokens, "external_url": "https://alerts.example"})
        app = web.Application(
            middlewares=[create_auth_middleware(lambda: config, create_handler(), is_loopback_listener=loopback)]
        )
        routes = {
            "/open": allow_anonymous(create_handler()),
            "/send": allow_agents(create_handler()),
            "/halt": create_handler(),
        }
        app.add_routes([web.route(method, path, handler) for path, handler in routes.items()])
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            return [(await client.request(method, path, headers=headers)).status for path in routes]

    return asyncio.run(send_requests())


@pytest.mark.parametrize("loopback", [True, False])
@pytest.mark.parametrize(
    ("tokens", "headers", "expected"),
    [
        (BOTH_TOKENS, {}, [200, 401, 401]),
        (BOTH_TOKENS, {"Authorization": "Bearer wröng"}, [200, 401, 401]),
        (BOTH_TOKENS, {"Authorization": "Basic ???"}, [200, 401, 401]),
        (BOTH_TOKENS, AGENT_HEADERS, [200, 200, 403]),
        (BOTH_TOKENS, OPERATOR_HEADERS, [200, 200, 200]),
        (BOTH_TOKENS, {"Authorization": encode_basic_auth("anyone", "o-token")}, [200, 200, 200]),
        ({"agent_token": "a-token"}, {}, [200, 401, 403]),
        ({"agent_token": "a-token"}, AGENT_HEADERS, [200, 200, 403]),
    ],
)
def test_token_authorizes_only_its_roles_routes(tokens, headers, expected, loopback):
    assert get_status_codes(tokens, headers, loopback=loopback) == expected


def test_request_without_token_is_authorized_only_on_loopback():
    assert get_status_codes({}, {}) == [200, 200, 200]
    assert get_status_codes({"operator_token": "o-token"}, {}) == [200, 200, 401]
    assert get_status_codes({"operator_token": "o-token"}, {}, loopback=False) == [200, 401, 401]
    assert get_status_codes({"agent_token": " "}, {"Authorization": "Bearer"}, loopback=False) == [200, 401, 403]


@pytest.mark.parametrize(
    ("method", "headers", "expected_status"),
    [
        ("GET", {"Host": "other.example"}, 403),
        ("GET", {"Host": "localhost.other.example"}, 403),
        ("GET", {"Host": "localhost:9999"}, 200),
        ("GET", {"Host": "[::1]:4318"}, 200),
        ("POST", {"Host": "alerts.example", "Origin": "https://alerts.example"}, 200),
        ("POST", {"Origin": "https://other.example"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("POST", {"Sec-Fetch-Site": "same-site"}, 403),
        ("POST", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_cross_site_request_is_forbidden_unless_navigation(method, headers, expected_status):
    assert get_status_codes({}, headers, method=method) == [expected_status] * 3


def test_cross_site_request_with_basic_credentials_is_forbidden():
    headers = {"Authorization": encode_basic_auth("", "o-token"), "Origin": "https://other.example"}
    assert get_status_codes(BOTH_TOKENS, headers, loopback=False) == [403] * 3


def test_check_tokens_rejects_missing_or_identical_tokens(monkeypatch):
    with pytest.raises(HaltwireError, match="requires a token"):
        check_tokens(Server(), "0.0.0.0")
    monkeypatch.setenv("HALTWIRE_AGENT_TOKEN", "a-token")
    check_tokens(Server(), "0.0.0.0")
    with pytest.raises(HaltwireError, match="are the same"):
        check_tokens(Server(operator_token="a-token"), "127.0.0.1")


def test_health_is_anonymous_and_agent_routes_require_token(start_server):
    http = start_server({"server": BOTH_TOKENS})
    assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200] * 2
    assert {http.post(f"/v1/{path}").status_code for path in ("events", "traces", "logs")} == {401}
    assert [http.get("/v1/commands", headers=headers).status_code for headers in ({}, AGENT_HEADERS)] == [401, 200]
    http.worker.health_error, http.worker.is_ready = "no progress", False
    assert [(response.status_code, response.text) for response in map(http.get, ("/healthz", "/readyz"))] == [
        (503, "no progress\n"),
        (503, "not ready\n"),
    ]
    assert http.get("/livez").status_code == 200
    http.worker.liveness_error = "no progress"
    assert http.get("/livez").status_code == 503


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ({}, [200, 200, 200, 200]),
        (BOTH_TOKENS | {"metrics_token": "m-token"}, [401, 403, 200, 200]),
        ({"operator_token": "o-token"}, [401, 401, 401, 200]),
        ({"agent_token": "a-token"}, [403, 403, 403, 403]),
    ],
)
def test_metrics_require_the_metrics_or_operator_token_once_any_token_is_set(start_server, tokens, expected):
    http, callers = start_server({"server": tokens}), ({}, AGENT_HEADERS, METRICS_HEADERS, OPERATOR_HEADERS)
    assert [http.get("/metrics", headers=headers).status_code for headers in callers] == expected


def test_metrics_token_authorizes_no_other_route():
    assert get_status_codes(BOTH_TOKENS | {"metrics_token": "m-token"}, METRICS_HEADERS) == [200, 401, 401]


def test_port_in_use_is_an_error_only_if_explicit(start_server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(HaltwireError, match=f"cannot listen on {address}: Address already in use"):
            start_server(listen=address)
        default_settings = Server.model_construct(_fields_set=set(), listen=address)
        assert start_server({"server": default_settings}, listen=None).get("/healthz").status_code == 200
    with pytest.raises(HaltwireError, match="expected HOST:PORT"):
        start_server(listen="localhost")
