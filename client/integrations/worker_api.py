"""Posts checks and events to the worker at `HALTWIRE_URL`, with one connection for each request."""

import json
import os
import socket
import time

from haltwire.schemas.errors import HaltwireError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

type JsonObject = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:4318"
_TIMEOUT_S = 2
_MAX_RESPONSE_BYTES = 4 << 20
_PROXY_VARIABLES = {"http_proxy", "https_proxy", "all_proxy"}
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


class WorkerUnavailableError(HaltwireError):
    """No worker gave a current response. Any other `HaltwireError` is a mistake in the settings or in the request."""


class WorkerApi:
    def __init__(self) -> None:
        url = os.environ.get("HALTWIRE_URL", "").strip().rstrip("/") or DEFAULT_URL
        self.url = url if "://" in url else f"http://{url}"
        self.token = os.environ.get("HALTWIRE_AGENT_TOKEN", "").strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise HaltwireError("HALTWIRE_AGENT_TOKEN must contain only printable ASCII characters")

    def post_check(self, fields: JsonObject) -> JsonObject:
        """A worker that has lost Kafka may not know of a halt, so its `allow` raises `WorkerUnavailableError`."""
        decision, age_s = self._post_json("/v1/check", fields, "allow")
        if age_s and decision["allow"] and not decision.get("nudges"):
            raise WorkerUnavailableError(f"the worker cannot reach Kafka, so its commands are {age_s} s old")
        return decision

    def post_events(self, events: list[JsonObject]) -> None:
        self._post_json("/v1/events", events, "accepted")

    def _post_json(self, path: str, value: object, expected_key: str) -> tuple[JsonObject, int]:
        """Return the response's body and its `Age`."""
        scheme, _, remainder = self.url.partition("://")
        authority, slash, base_path = remainder.partition("/")
        address = authority.rpartition("@")[2]
        host, port = _split_address(scheme.lower(), address)
        body = json.dumps(value).encode()
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        may_use_proxy = host not in _LOOPBACK_HOSTS and not _PROXY_VARIABLES.isdisjoint(map(str.lower, os.environ))
        try:
            if scheme == "http" and authority == address and self.url.isascii() and not may_use_proxy:
                headers |= {"Host": address, "Content-Length": str(len(body)), "Connection": "close"}
                status, age, content = _post_with_socket(host, port, slash + base_path + path, headers, body)
            else:
                status, age, content = _post_with_httpx(self.url + path, headers, body)
        except OSError as error:
            raise WorkerUnavailableError(f"cannot reach the worker at {address} ({error.strerror or error})") from None
        except ValueError:
            raise WorkerUnavailableError(f"the response from {address} is not valid HTTP") from None
        if status in (401, 403):
            raise HaltwireError(f"HTTP {status} from {address}; check HALTWIRE_AGENT_TOKEN")
        try:
            response = json.loads(content)
        except ValueError:
            response = None
        response = response if isinstance(response, dict) else {}
        if status == 400 and "error" in response:
            raise HaltwireError(f"the worker rejected the request: {response['error']}")
        if status != 200 or expected_key not in response:
            raise WorkerUnavailableError(f"unexpected response (HTTP {status}) from {address}")
        return response, int(age) if age.isdecimal() else 0


def _split_address(scheme: str, address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = address, "443" if scheme == "https" else "80"
    if scheme not in ("http", "https") or not (host and port.isdecimal() and int(port) < 65536):
        raise HaltwireError("HALTWIRE_URL must be a URL like https://haltwire.example:8080")
    return host.strip("[]"), int(port)


def _post_with_socket(host: str, port: int, path: str, headers: dict[str, str], body: bytes) -> tuple[int, str, bytes]:
    """Return the status, the `Age` header and the body. Importing any HTTP client takes longer than the whole hook."""
    deadline, response = time.monotonic() + _TIMEOUT_S, b""
    head = "".join([f"POST {path} HTTP/1.1\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items()), "\r\n"])
    address: Any = (host.encode(), port)  # a host in bytes does not load the IDNA codec
    with socket.create_connection(address, _TIMEOUT_S) as connection:
        connection.sendall(head.encode() + body)
        while data := connection.recv(65536):
            response += data
            if time.monotonic() > deadline or len(response) > _MAX_RESPONSE_BYTES:
                raise TimeoutError("timed out")
    response_head, _, content = response.partition(b"\r\n\r\n")
    status_line, *lines = response_head.decode(errors="replace").lower().split("\r\n")
    fields = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if fields.get("transfer-encoding") == "chunked":  # from a reverse proxy
        content = _decode_chunks(content)
    return int(status_line[9:12]), fields.get("age", ""), content


def _decode_chunks(data: bytes) -> bytes:
    content = b""
    while True:
        size_line, _, data = data.partition(b"\r\n")
        if not (size := int(size_line.partition(b";")[0], 16)):
            return content
        content, data = content + data[:size], data[size + 2 :]


def _post_with_httpx(url: str, headers: dict[str, str], body: bytes) -> tuple[int, str, bytes]:
    """Like `_post_with_socket`, with TLS and proxies."""
    import httpx

    from haltwire.common.proxies import get_proxy_options

    try:
        response = httpx.post(url, content=body, headers=headers, timeout=_TIMEOUT_S, **get_proxy_options(url))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(str(error) or type(error).__name__) from None
    return response.status_code, response.headers.get("Age", ""), response.content
