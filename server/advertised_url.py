"""The URL at which other workers reach this one."""

import os
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.settings.server import join_address, validate_advertised_url

_WILDCARD_FAMILIES = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}
_URL_VARIABLE = "HALTWIRE_ADVERTISED_URL"


def get_peer_url(config: Config, listen_url: str) -> str:
    """Default to `listen_url`, with a wildcard host replaced by this host's address on the route to Kafka."""
    try:
        if url := config.server.advertised_url or validate_advertised_url(os.environ.get(_URL_VARIABLE, "")):
            return url
    except ValueError as error:
        raise HaltwireError(f"{_URL_VARIABLE}: {error}") from None
    parts = urlsplit(listen_url)
    if (family := _WILDCARD_FAMILIES.get(parts.hostname or "")) is None:
        return listen_url
    host = _find_source_address(config.kafka.brokers, family) or socket.gethostname()
    return f"http://{join_address(host, parts.port)}"


def _find_source_address(brokers: str, family: socket.AddressFamily) -> str | None:
    """A container's hostname may not resolve in other containers. Connecting a UDP socket sends nothing."""
    for broker in brokers.split(","):
        with suppress(OSError, ValueError), socket.socket(family, socket.SOCK_DGRAM) as route_socket:
            address = urlsplit(f"//{broker.strip().rpartition('://')[2]}")
            route_socket.connect((address.hostname or "", address.port or 9092))
            return str(route_socket.getsockname()[0])
    return None
