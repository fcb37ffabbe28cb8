"""Sends events and polls commands through a worker's HTTP API, for agents without access to Kafka."""

import gzip
import logging
from collections.abc import Sequence
from threading import Event
from typing import Any

import httpx
from pydantic import ValidationError

from haltwire.client.encoder import EncodedEvent
from haltwire.client.errors import CheckFailed, Unauthorized
from haltwire.client.transports.base import CredentialsRejectedError, RetriableError
from haltwire.common.commands import CommandSet
from haltwire.common.proxies import get_proxy_options
from haltwire.schemas.api.check import CheckResponse
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.masking_policy import MaskingPolicy
from haltwire.schemas.records import Command

_LONG_POLL_S = 20
_CHECK_TIMEOUT_S = 5
_REJECTED_BATCH_STATUSES = (400, 413, 422)

# httpx logs each request at INFO, which would flood the agent's log.
logging.getLogger("httpx").addFilter(lambda record: not (record.threadName or "").startswith("haltwire-"))


class HttpTransport:
    def __init__(self, url: str, token: str | None) -> None:
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise HaltwireError("token must contain only printable ASCII characters")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._http = httpx.Client(
                base_url=url,
                headers=headers,
                timeout=httpx.Timeout(_LONG_POLL_S + 10, connect=5),
                **get_proxy_options(url),
            )
        except httpx.InvalidURL:
            raise HaltwireError("expected a URL like https://haltwire.example:8080") from None
        self.age_s = 0
        self.masking_policy: MaskingPolicy | None = MaskingPolicy()  # the worker applies its own
        self._etag: str | None = None
        self._commands = CommandSet()
        self._is_online = False

    def send_batch(self, batch: Sequence[EncodedEvent], closed: Event) -> list[str]:
        body = gzip.compress(b"\n".join(event.body for event in batch), compresslevel=1)
        headers = {"Content-Type": "application/x-ndjson", "Content-Encoding": "gzip"}
        response = self._http.post("v1/events", content=body, headers=headers)
        if response.status_code in _REJECTED_BATCH_STATUSES:
            return [_format_status(response)] * len(batch)
        return [rejection["reason"] for rejection in _require_ok(response).json()["rejected"]]

    def poll_commands(self) -> CommandSet | None:
        # A request after a failure or a stale response does not long-poll, so that the client is online again at once.
        was_online, self._is_online = self._is_online, False
        response = self._http.get(
            "v1/commands",
            params={"changes": "true", "wait": _LONG_POLL_S if was_online else 0},
            headers={"If-None-Match": self._etag} if self._etag else {},
        )
        if response.status_code != 304:
            self._apply_response(_require_ok(response).json())
            self._etag = response.headers.get("ETag")
        age = response.headers.get("Age", "")
        self.age_s = int(age) if age.isdecimal() else 0
        self._is_online = not self.age_s
        return None if was_online and self._is_online and response.status_code == 304 else self._commands

    def post_check(self, body: bytes) -> CheckResponse:
        """Raises `Unauthorized`, or `CheckFailed` if the worker gives no decision."""
        try:
            response = self._http.post(
                "v1/check", content=body, headers={"Content-Type": "application/json"}, timeout=_CHECK_TIMEOUT_S
            )
            return CheckResponse.model_validate_json(_require_ok(response).content)
        except CredentialsRejectedError as error:
            raise Unauthorized(f"haltwire rejected the client's credentials: {error}") from None
        except (httpx.HTTPError, RetriableError, ValidationError) as error:
            cause = error if isinstance(error, RetriableError) else type(error).__name__
            raise CheckFailed(f"the action could not be checked: {cause}") from None

    def _apply_response(self, body: dict[str, Any]) -> None:
        """`body` has only the changes if it has `removed`, and is otherwise a snapshot."""
        added = [Command.model_validate(fields) for fields in (*body["commands"], *body.get("nudges", ()))]
        commands = self._commands if "removed" in body else CommandSet()
        for command in added:
            if commands.by_id.get(command.id, command) != command:
                commands.remove_command(command.id)
            commands.add_command(command)
        for command_id in body.get("removed", ()):  # last, so that a replaced halt leaves no gap
            commands.remove_command(command_id)
        self._commands = commands

    def close(self) -> None:
        self._http.close()


def _require_ok(response: httpx.Response) -> httpx.Response:
    if response.status_code in (401, 403):
        raise CredentialsRejectedError(f"{_format_status(response)}; check `token` or HALTWIRE_AGENT_TOKEN")
    if response.status_code != 200:
        retry_after = response.headers.get("Retry-After", "")
        raise RetriableError(_format_status(response), min(int(retry_after), 300) if retry_after.isdecimal() else 0)
    return response


def _format_status(response: httpx.Response) -> str:
    return f"HTTP {response.status_code} from {response.url.host}"
