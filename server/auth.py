"""Authorization. Unless its handler has a decorator from here, a GET requires a viewer, and the rest an operator."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler, Middleware

from haltwire.common.urls import is_loopback
from haltwire.operations.tokens import Credential, Role, find_credential, list_credentials
from haltwire.schemas.config import Config
from haltwire.server.sessions import COOKIE_NAME, decode_session


class Principal(NamedTuple):
    role: Role
    name: str = ""
    is_verified: bool = False
    """Whether `name` is that of a token, and not one that the caller has provided."""
    has_session: bool = False


PRINCIPAL = web.RequestKey("principal", Principal)
_REQUIRED_ROLES: dict[Handler, Role | None] = {}


def allow_anonymous[H: Handler](handler: H) -> H:
    _REQUIRED_ROLES[handler] = Role.ANYONE
    return handler


def allow_agents[H: Handler](handler: H) -> H:
    _REQUIRED_ROLES[handler] = Role.AGENT
    return handler


def allow_scrapers[H: Handler](handler: H) -> H:
    _REQUIRED_ROLES[handler] = Role.METRICS
    return handler


def skip_authorization[H: Handler](handler: H) -> H:
    """For a handler that checks a credential of its own."""
    _REQUIRED_ROLES[handler] = None
    return handler


def create_auth_middleware(
    get_config: Callable[[], Config], sign_in_handler: Handler, *, is_loopback_listener: bool
) -> Middleware:
    """`get_config` is called for each request, so that a reload rotates the tokens.

    `sign_in_handler` responds to a browser that navigates to a page without a session.
    """

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (required_role := _get_required_role(request)) is None:
            return await handler(request)
        config = get_config()
        credentials = list_credentials(config.server)
        external_url = urlsplit(str(config.external_url or ""))
        principal = _authenticate_request(request, credentials, required_role)
        role = principal.role
        if is_loopback_listener and role is Role.ANYONE:
            # Prevents DNS rebinding, in which a page resolves its own hostname to 127.0.0.1 to read this server.
            if not _is_allowed_host(request.host, external_url.hostname):
                raise web.HTTPForbidden(text="The Host header must be a loopback host or the host of external_url.")
            role = get_default_role(credentials)
        if _is_cross_site(request, external_url.netloc):
            raise web.HTTPForbidden(text="Cross-site requests are not allowed.")
        request[PRINCIPAL] = principal._replace(role=role)
        if role.includes_role(required_role):
            return await handler(request)
        can_sign_in = any(credential.role >= Role.VIEWER for credential in credentials)
        if required_role is Role.VIEWER and can_sign_in and "text/html" in request.headers.get("Accept", ""):
            return await sign_in_handler(request)
        raise _build_auth_error(principal.role, required_role, credentials)

    return authorize_request


def authenticate_header(header: str, credentials: list[Credential]) -> Principal:
    """Match the bearer token or the Basic password of an `Authorization` header against `credentials`."""
    (scheme, _, token), username = header.partition(" "), ""
    if scheme.lower() != "bearer":
        token = ""
        with suppress(ValueError):
            username, token, _ = BasicAuth.decode(header, "utf-8")
    credential = find_credential(token, credentials)
    return _build_principal(credential, username) if credential else Principal(Role.ANYONE, username)


def get_default_role(credentials: list[Credential]) -> Role:
    """The role of a loopback request without a token. An agent must not gain privileges by omitting its token."""
    if any(credential.role is Role.AGENT for credential in credentials):
        return Role.ANYONE
    return Role.AGENT if credentials else Role.OPERATOR


def _get_required_role(request: web.Request) -> Role | None:
    if request.match_info.http_exception:  # an agent with a wrong path or method gets 404 or 405, not 403
        return Role.VIEWER if COOKIE_NAME in request.cookies else Role.AGENT
    default_role = Role.VIEWER if request.method in ("GET", "HEAD") else Role.OPERATOR
    return _REQUIRED_ROLES.get(request.match_info.handler, default_role)


def _authenticate_request(request: web.Request, credentials: list[Credential], required_role: Role) -> Principal:
    """A cookie is not accepted for agents' routes, some of which take a body that any page's form could send."""
    api_key = request.headers.get("X-Api-Key")  # how LiteLLM sends its guardrail's `api_key`
    header = request.headers.get("Authorization", f"Bearer {api_key}" if api_key else "")
    principal = authenticate_header(header, credentials)
    if principal.role >= Role.VIEWER or required_role is Role.AGENT:
        return principal
    session = decode_session(request.cookies.get(COOKIE_NAME, ""), credentials, time.time())
    return _build_principal(*session)._replace(has_session=True) if session else principal


def _build_principal(credential: Credential, username: str) -> Principal:
    return Principal(credential.role, credential.name or username, is_verified=bool(credential.name))


def _is_allowed_host(host_header: str, external_host: str | None) -> bool:
    try:
        hostname = urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return False
    return is_loopback(hostname) or hostname == external_host


def _is_cross_site(request: web.Request, external_netloc: str) -> bool:
    """A top-level GET navigation, such as a link in a notification, is exempt."""
    headers = request.headers
    if fetch_site := headers.get("Sec-Fetch-Site"):
        is_navigation = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        return fetch_site not in ("same-origin", "none") and not is_navigation
    origin = headers.get("Origin")
    return origin is not None and origin.partition("://")[2] not in (request.host, external_netloc or request.host)


def _build_auth_error(role: Role, required_role: Role, credentials: list[Credential]) -> web.HTTPException:
    name = "operator" if required_role is Role.VIEWER else required_role.name.lower()
    if role is Role.VIEWER:
        return web.HTTPForbidden(text="A viewer's token cannot change anything.")
    if required_role is not Role.AGENT and not any(item.role.includes_role(required_role) for item in credentials):
        return web.HTTPForbidden(text=f"This route requires the {name} token, but server.{name}_token is not set.")
    if role is Role.AGENT:
        return web.HTTPForbidden(text=f"This route requires the {name} token, not the agent token.")
    text = f"Send the {name} token as `Authorization: Bearer TOKEN`, or as the Basic password."
    return web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": 'Bearer realm="haltwire"'})
