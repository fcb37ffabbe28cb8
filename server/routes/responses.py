"""The responses of the JSON API."""

from functools import wraps

from aiohttp import web
from aiohttp.typedefs import Handler

from haltwire.schemas.api.requests import ConfirmationRequiredError, NotFoundError, RequestExpiredError
from haltwire.schemas.errors import BrokerError, HaltwireError, UnavailableError
from haltwire.schemas.records import Record

NO_STORE_HEADERS = {"Cache-Control": "no-store"}
STREAM_HEADERS = NO_STORE_HEADERS | {"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"}
_HTTP_STATUS_BY_ERROR = {
    NotFoundError: 404,
    RequestExpiredError: 412,  # a browser would repeat the request by itself after a 408
    ConfirmationRequiredError: 409,
    BrokerError: 503,
    UnavailableError: 503,
}


def get_http_status(error: HaltwireError) -> int:
    return _HTTP_STATUS_BY_ERROR.get(type(error), 400)


def convert_errors(handler: Handler) -> Handler:
    @wraps(handler)
    async def handle_request(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except HaltwireError as error:
            return build_error_response(get_http_status(error), str(error))

    return handle_request


def build_json_response(record: Record) -> web.Response:
    return web.json_response(text=record.model_dump_json(), headers=NO_STORE_HEADERS)


def build_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=NO_STORE_HEADERS)
