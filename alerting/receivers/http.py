"""Sends one POST and classifies the response.

URLs and headers are secrets and exception messages may quote them, so those messages are never propagated.
"""

import asyncio
import json
import logging
import math
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache

import httpx
from socksio import SOCKSError

from haltwire.alerting.messages import DeliveryFailure
from haltwire.common.formatting import format_duration
from haltwire.common.proxies import get_proxy_options
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.settings.receivers import Endpoint

_RETRIABLE_STATUSES = {408, 425, 429}
_MAX_RESPONSE_BYTES = 4096
_ERROR_DESCRIPTIONS = (
    (ssl.SSLCertVerificationError, "the certificate could not be verified; name a private CA with ca_file"),
    (ssl.SSLError, "the TLS handshake failed"),
    (socket.gaierror, "the host name could not be resolved"),
    (ConnectionRefusedError, "the connection was refused"),
)

_get_default_ssl_context = cache(httpx.create_ssl_context)


class WebhookClient:
    def __init__(
        self, endpoint: Endpoint, path: str = "", *, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        """`path` is appended to the endpoint's URL unless already present. `transport` replaces httpx's default."""
        logging.getLogger("httpx").setLevel(logging.WARNING)  # at INFO it logs each URL
        try:
            self._url = httpx.URL(endpoint.url.get_secret_value())
        except httpx.InvalidURL, ValueError:
            raise ConfigError("url: not a valid URL") from None
        if path:
            self._url = self._url.copy_with(path=self._url.path.rstrip("/").removesuffix(path) + path)
        self._timeout_s = endpoint.timeout
        headers = httpx.Headers({"Content-Type": "application/json", "User-Agent": "haltwire"})
        headers.update({name: value.get_secret_value() for name, value in endpoint.headers.items()})
        self._client = httpx.AsyncClient(
            transport=transport,
            headers=headers,
            timeout=None,
            **get_proxy_options(self._url, _create_ssl_context(endpoint)),
        )

    async def post_json(
        self, payload: object, parse_error: Callable[[str], str] | None = None
    ) -> DeliveryFailure | None:
        """`parse_error` extracts from an error response's body the text that is safe to display."""
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                self._client.stream("POST", self._url, content=json.dumps(payload)) as response,
            ):
                body = await _read_body_prefix(response)
        except TimeoutError:
            return DeliveryFailure(f"no response within {format_duration(math.ceil(self._timeout_s))}")
        except (httpx.HTTPError, OSError, SOCKSError) as error:
            return DeliveryFailure(_describe_error(error))
        if response.is_success:
            return None
        status = response.status_code
        return DeliveryFailure(
            f"HTTP {status} {(parse_error and parse_error(body)) or httpx.codes.get_reason_phrase(status)}".strip(),
            is_permanent=status < 500 and status not in _RETRIABLE_STATUSES,
            retry_after_s=_parse_retry_after(response.headers.get("Retry-After", "")),
        )

    async def close(self) -> None:
        await self._client.aclose()


def _create_ssl_context(endpoint: Endpoint) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=endpoint.ca_file) if endpoint.ca_file else _get_default_ssl_context()
    except OSError as error:
        reason = "holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"ca_file: {endpoint.ca_file}: {reason}") from None


async def _read_body_prefix(response: httpx.Response) -> str:
    body = b""
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) >= _MAX_RESPONSE_BYTES:
            break
    return body[:_MAX_RESPONSE_BYTES].decode(errors="replace")


def _describe_error(error: BaseException) -> str:
    current: BaseException | None = error
    while current:
        if description := next(
            (text for error_type, text in _ERROR_DESCRIPTIONS if isinstance(current, error_type)), None
        ):
            return description
        current = (
            current.exceptions[0] if isinstance(current, ExceptionGroup) else current.__cause__ or current.__context__
        )
    return f"the connection failed ({type(error).__name__})"


def _parse_retry_after(value: str) -> float:
    """Return the delay in seconds. `value` is a number of seconds or an HTTP date."""
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
