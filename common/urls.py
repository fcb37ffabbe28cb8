"""The hosts and paths of URLs."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import quote, urlsplit

_MAX_PARSED_LENGTH = 8192  # `urlsplit` caches its arguments
_search_sign_in_segment = re.compile(r"/(?:log[-_]?[io]n|sign[-_]?in|auth|sso|captcha|challenge)(?:[/?#.]|$)").search


def extract_site(url: str) -> str:
    """Return the `site` label for `url`."""
    url = url[:_MAX_PARSED_LENGTH]
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        # Accept a URL with no scheme, such as `shop.example/p/1`, but not `/p/1` or `about:blank`.
        if not parts.netloc and "." in url.partition("/")[0].partition(":")[0].strip("."):
            parts = urlsplit("//" + url.strip())
        return parts.hostname or ""
    return ""


def add_default_scheme(address: str) -> str:
    return address if "://" in address else f"http://{address}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_sign_in_url(url: str) -> bool:
    return bool(_search_sign_in_segment(url[:_MAX_PARSED_LENGTH].lower(), len("https://")))


def remove_page_path(text: str, url: str) -> str:
    """Return a page's `text` without the path of its `url`, which a sign-in page echoes in its return link."""
    if (path_start := url.find("/", len("https://"))) > 0 and len(url) > path_start + 1:
        path = url[path_start:]
        text = text.replace(path, "")
        if "%2F" in text:
            text = text.replace(quote(path, safe=""), "")
    return text
