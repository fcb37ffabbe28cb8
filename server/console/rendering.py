"""Renders the console's templates. Links are relative, so they work under a proxy's path prefix."""

import time
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from aiohttp import web

from haltwire.common.formatting import format_count, format_scope
from haltwire.common.money import format_amount
from haltwire.operations import formatting
from haltwire.operations.tokens import Role
from haltwire.schemas.matchers import Matcher
from haltwire.server.auth import PRINCIPAL
from haltwire.server.console.chart import build_budget_chart
from haltwire.server.keys import WORKER
from haltwire.status.budget_queries import format_budget_settings

_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def render_page(request: web.Request, page: str, http_status: int = 200, /, **variables: Any) -> web.Response:
    principal = request[PRINCIPAL]
    html = (
        _get_environment()
        .get_template(f"{page}.html")
        .render(
            page=page,
            root="../" * (request.rel_url.raw_path.count("/") - 1) or "./",
            query=request.query,
            now=time.time(),
            config=request.app[WORKER].config,
            principal=principal,
            can_act=principal.role is Role.OPERATOR,
            **variables,
        )
    )
    return web.Response(status=http_status, text=html, content_type="text/html", headers=_PAGE_HEADERS)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        formatting=formatting,
        build_budget_chart=build_budget_chart,
        format_budget_settings=format_budget_settings,
        format_count=format_count,
        format_scope=format_scope,
        encode_query=_encode_query,
    )
    environment.filters.update(
        usd=format_amount,
        matchers=_format_matchers,
        local=_format_local_time,
        number="{:,}".format,
        sentence=lambda text: text[:1].upper() + text[1:],
    )
    return environment


def _format_matchers(labels: Mapping[str, str]) -> str:
    """Format `labels` as equality matchers, quoted so that a form field parses them back unchanged."""
    return ", ".join(str(Matcher.from_parts(name, "=", value)) for name, value in labels.items())


def _encode_query(base: Mapping[str, object] = {}, /, **parameters: object) -> str:
    return urlencode({name: value for name, value in {**base, **parameters}.items() if value})


@jinja2.pass_context
def _format_local_time(
    context: jinja2.runtime.Context, time: datetime | float | str, time_format: str = "%Y-%m-%d %H:%M:%S %Z"
) -> str:
    zone = context["config"].zone
    if isinstance(time, float | int):
        return f"{datetime.fromtimestamp(time, zone):{time_format}}"
    return f"{(datetime.fromisoformat(time) if isinstance(time, str) else time).astimezone(zone):{time_format}}"
