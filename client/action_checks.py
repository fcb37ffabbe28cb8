"""Asks a worker whether a `block` rule refuses an action. The worker matches, so the client needs no RE2."""

import os
from typing import TYPE_CHECKING

from haltwire.common.urls import add_default_scheme
from haltwire.schemas.api.check import CheckResponse
from haltwire.schemas.errors import HaltwireError

if TYPE_CHECKING:
    from haltwire.client.transports.http import HttpTransport


class ActionChecker:
    def __init__(self, url: str | None, token: str | None) -> None:
        self._url, self._token = url, token
        self._transports: dict[int, HttpTransport] = {}
        """By process id: a forked child must not share its parent's connections."""

    def post_check(self, body: bytes) -> CheckResponse:
        if not self._url:
            raise HaltwireError("check_action needs a worker's URL: pass check_url to Client, or set HALTWIRE_URL")
        if (transport := self._transports.get(os.getpid())) is None:
            from haltwire.client.transports.http import HttpTransport

            transport = HttpTransport(add_default_scheme(self._url), self._token)
            transport = self._transports.setdefault(os.getpid(), transport)
        return transport.post_check(body)

    def close(self) -> None:
        if transport := self._transports.pop(os.getpid(), None):
            transport.close()
