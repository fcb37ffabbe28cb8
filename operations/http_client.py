"""The operator client that calls a worker's JSON API. `kafka_client.py` has the same methods over Kafka."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError
from socksio import SOCKSError

from haltwire.common.formatting import strip_control_characters, truncate_text
from haltwire.common.proxies import get_proxy_options
from haltwire.common.urls import add_default_scheme
from haltwire.operations.tokens import get_client_token
from haltwire.schemas.api.history import History
from haltwire.schemas.api.requests import (
    ConfirmationRequiredError,
    MatchPreview,
    OperationResult,
    OperatorRequest,
    PreviewQuery,
)
from haltwire.schemas.api.responses import (
    AlertDetail,
    AlertList,
    BudgetList,
    CommandList,
    FleetStatus,
    SilenceList,
    TaskDetail,
)
from haltwire.schemas.api.spend import SpendQuery, SpendReport
from haltwire.schemas.api.tasks import TaskList
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import Event
from haltwire.schemas.matchers import format_labels
from haltwire.schemas.records import Alert, Command, DeadLetter

_TIMEOUT = httpx.Timeout(45, connect=5)
_MAX_ERROR_BODY_LENGTH = 200


class HttpOperatorClient:
    def __init__(self, url: str, config: Config) -> None:
        self.config = config
        try:
            self._url = httpx.URL(add_default_scheme(url.strip()))
        except httpx.InvalidURL:
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise HaltwireError("--url must be a worker's HTTP or HTTPS URL, such as http://127.0.0.1:4318")
        self._origin = f"{self._url.scheme}://{self._url.netloc.decode()}"
        """Omits the credentials, so that messages can include it."""

    def submit_request(self, request: OperatorRequest) -> OperationResult:
        return self._request_model(OperationResult, "POST", request.action, json=request.model_dump(mode="json"))

    def get_queries(self) -> Self:
        return self

    def get_status(self) -> FleetStatus:
        return self._request_model(FleetStatus, "GET", "status")

    def list_alerts(self, match: str, *, limit: int) -> AlertList:
        return self._request_model(AlertList, "GET", "alerts", params={"match": match, "limit": limit})

    def get_alert(self, fingerprint: str) -> AlertDetail:
        return self._request_model(AlertDetail, "GET", f"alerts/{quote(fingerprint, safe='', errors='replace')}")

    def list_silences(self) -> SilenceList:
        return self._request_model(SilenceList, "GET", "silences")

    def list_commands(self, match: str, *, limit: int) -> CommandList:
        return self._request_model(CommandList, "GET", "commands", params={"match": match, "limit": limit})

    def list_budgets(self, match: str, *, limit: int) -> BudgetList:
        return self._request_model(BudgetList, "GET", "budgets", params={"match": match, "limit": limit})

    def list_tasks(self, match: str, sort: str, limit: int) -> TaskList:
        return self._request_model(TaskList, "GET", "tasks", params={"match": match, "sort": sort, "limit": limit})

    def get_task(self, task_id: str) -> TaskDetail:
        return self._request_model(TaskDetail, "GET", "task", params={"id": task_id})

    def list_history(self, match: str, since: str, after: str, limit: int) -> History:
        params = {"match": match, "since": since, "after": after, "limit": limit}
        return self._request_model(History, "GET", "history", params=params)

    def preview_matches(self, query: PreviewQuery) -> MatchPreview:
        params = {"scope": format_labels(query.scope), "matchers": query.matchers}
        return self._request_model(MatchPreview, "GET", "preview", params=params)

    def query_spend(self, query: SpendQuery) -> SpendReport:
        params = query.model_dump(exclude_defaults=True, exclude={"match"})
        match = {"match": format_labels(query.match)} if query.match else {}
        return self._request_model(SpendReport, "GET", "spend", params=params | match)

    def tail_records(self, on_start: Callable[[], None], on_record: Callable[[Alert | Command], None]) -> None:
        parse_record = TypeAdapter[Alert | Command](Alert | Command).validate_json
        with self._open_stream("GET", "tail") as response:
            on_start()
            for line in _iterate_lines(response):
                on_record(parse_record(line))
        raise HaltwireError(f"the worker at {self._origin} has stopped")

    def read_history(self, since: float | None, until: float, task_id: str | None) -> Iterator[Event | DeadLetter]:
        """Yield the masked events of a time range. Raises `HaltwireError` if the stream is incomplete."""
        query = {"since": since, "until": until, "task": task_id}
        parameters = {name: value for name, value in query.items() if value is not None}
        with self._open_stream("GET", "events", params=parameters) as response:
            for line in _iterate_lines(response):
                if not line.startswith((b'{"dead_letter":', b'{"error":', b'{"end":')):
                    yield parse_event(line)
                    continue
                match json.loads(line):
                    case {"dead_letter": fields}:
                        yield DeadLetter.model_validate(fields)
                    case {"error": message}:
                        raise HaltwireError(f"{self._origin}: {strip_control_characters(str(message))}")
                    case _:
                        return
        raise HaltwireError(f"the worker at {self._origin} stopped before it had sent all events")

    def _request_model[M: BaseModel](self, model_type: type[M], method: str, path: str, **options: Any) -> M:
        with self._open_stream(method, path, **options) as response:
            return model_type.model_validate_json(response.read())

    @contextmanager
    def _open_stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        token = get_client_token(self.config.server)
        headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
        client = httpx.Client(base_url=self._url, timeout=_TIMEOUT, **get_proxy_options(self._url))
        try:
            with client, client.stream(method, f"api/{path}", headers=headers, **options) as response:
                if response.status_code != httpx.codes.OK:
                    raise self._parse_error_response(response)
                yield response
        except httpx.LocalProtocolError:  # its message would include the token
            raise HaltwireError("the token contains a character that is invalid in an HTTP header") from None
        except (httpx.HTTPError, SOCKSError) as error:
            may_be_applied = method == "POST" and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            hint = "; the request may have been applied, and is safe to repeat" if may_be_applied else ""
            raise HaltwireError(f"no response from {self._origin}: {error}{hint}") from None
        except ValidationError:
            raise HaltwireError(f"invalid response from {self._origin}; is it a haltwire worker?") from None

    def _parse_error_response(self, response: httpx.Response) -> HaltwireError:
        response.read()
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return HaltwireError(
                f"{self._origin} requires a valid token; set HALTWIRE_TOKEN to your own, or HALTWIRE_OPERATOR_TOKEN"
            )
        try:
            message = strip_control_characters(str(response.json()["error"]))
        except ValueError, LookupError, TypeError:
            body = truncate_text(strip_control_characters(response.text), _MAX_ERROR_BODY_LENGTH)
            message = f"{self._origin} responded with HTTP {response.status_code}: {body}"
            if response.status_code == httpx.codes.NOT_FOUND:
                message = f"{self._origin} has no console at that path; use the console's root URL"
        return (ConfirmationRequiredError if response.status_code == httpx.codes.CONFLICT else HaltwireError)(message)


def _iterate_lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield non-empty lines. `iter_lines` would also split at Unicode line separators, which JSON strings may hold."""
    partial_line = b""
    for chunk in response.iter_bytes():
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        yield from filter(None, lines)
