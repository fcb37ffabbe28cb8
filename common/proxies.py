"""Selects the proxy for one URL from `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`.

httpx's own selection ignores address ranges, and raises for any entry that it cannot parse, even an unused one.
"""

import re
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.request import getproxies

import httpx

from haltwire.common.urls import add_default_scheme, is_loopback
from haltwire.schemas.errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_match_host_and_port = re.compile(r"(?:\w+://)?(?:\[(.+)\]|([^:]+))(?::(\d+))?/?").fullmatch


def get_proxy_options(url: httpx.URL | str, ssl_context: ssl.SSLContext | None = None) -> dict[str, Any]:
    """Return the options of an httpx client that connects only to `url`. Raises `ConfigError` for a bad proxy."""
    # `trust_env=False` also ignores SSL_CERT_FILE, which `create_ssl_context` reads.
    return {
        "proxy": find_proxy(httpx.URL(url)),
        "trust_env": False,
        "verify": ssl_context or httpx.create_ssl_context(),
    }


def find_proxy(url: httpx.URL) -> httpx.Proxy | None:
    proxies = getproxies()
    key = url.scheme if url.scheme in proxies else "all"
    # A proxy cannot reach this host's loopback interface.
    if key not in proxies or is_loopback(url.host):
        return None
    if any(_matches_no_proxy_entry(url, entry) for entry in re.findall(r"[^\s,]+", proxies.get("no", "").lower())):
        return None
    variable, address = f"{key.upper()}_PROXY", proxies[key].strip()
    try:
        proxy = httpx.Proxy(add_default_scheme(address))
    except httpx.InvalidURL, ValueError:  # its message would include the proxy's password
        raise ConfigError(f"{variable} must be an http://, https://, socks5:// or socks5h:// URL") from None
    return proxy


def _matches_no_proxy_entry(url: httpx.URL, entry: str) -> bool:
    """`entry` is `*`, an address, an address range or a domain with its subdomains, and may have a port."""
    match = _match_host_and_port(entry)
    host, port = (match[1] or match[2], match[3]) if match else (entry, None)
    if port and int(port) != (url.port or _DEFAULT_PORTS.get(url.scheme)):
        return False
    with suppress(ValueError):
        return ip_address(url.host) in ip_network(re.sub(r"[][]", "", host), strict=False)
    return host == "*" or f".{url.host.rstrip('.')}".endswith(f".{host.strip('*./')}")
