"""LiteLLM's generic guardrail API: translates each model call of a LiteLLM proxy to a check."""

import uuid
from typing import Any

import msgspec
from aiohttp import web
from pydantic import ValidationError

from haltwire.common.label_lists import parse_label_list
from haltwire.schemas.api.check import CheckRequest
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.event_coercion import replace_lone_surrogates
from haltwire.server.auth import allow_agents
from haltwire.server.ingest_service import INGEST_SERVICE
from haltwire.server.keys import WORKER
from haltwire.server.routes.check import evaluate_check

_LABEL_SOURCES = {
    "litellm_key": "user_api_key_alias",
    "litellm_team": "user_api_key_team_alias",
    "litellm_user": "user_api_key_user_id",
    "litellm_end_user": "user_api_key_end_user_id",
}
"""The prefix keeps them from replacing a task's own labels, which would exempt it from a halt on those."""
_REDACTED_HEADER_VALUE = "[present]"
_MAX_ID_LENGTH = 512


class _Message(msgspec.Struct):
    role: Any = None


class _GuardrailRequest(msgspec.Struct):
    """Prompts, images and tool definitions are not declared, so the decoder skips them."""

    input_type: str = "request"
    litellm_trace_id: str | None = None
    structured_messages: list[_Message] | None = None
    request_data: dict[str, Any] | None = None
    request_headers: dict[str, str] | None = None


_decode_request = msgspec.json.Decoder(_GuardrailRequest).decode


def add_routes(app: web.Application) -> None:
    app.router.add_post("/beta/litellm_basic_guardrail_api", _post_guardrail)


@allow_agents
async def _post_guardrail(request: web.Request) -> web.Response:
    """A refusal has status 200. LiteLLM turns an error status into a 500, which SDKs retry."""
    max_bytes = request.app[WORKER].config.server.max_body_mib << 20
    async with request.app[INGEST_SERVICE].body_reader.read_body(request, max_bytes) as body:
        try:
            call = _decode_request(replace_lone_surrogates(body))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return web.json_response({"error": f"not a LiteLLM guardrail request: {error}"}, status=400)
    if call.input_type != "request":  # a response has been paid for
        return _build_response(None)
    try:
        check = _build_check(call)
    except HaltwireError as error:  # with an error status, the caller's own mistake could exempt it from a halt
        return _build_response(str(error))
    response = evaluate_check(request.app, check)
    return _build_response(response.reason if response else None)


def _build_response(refusal: str | None) -> web.Response:
    reply = {"action": "BLOCKED", "blocked_reason": f"haltwire: {refusal}"} if refusal else {"action": "NONE"}
    return web.json_response(reply)


def _build_check(call: _GuardrailRequest) -> CheckRequest:
    """Raises `HaltwireError` if the caller's headers are invalid."""
    headers = {name.lower(): value for name, value in (call.request_headers or {}).items()}
    if any(name.startswith("x-haltwire-") and value == _REDACTED_HEADER_VALUE for name, value in headers.items()):
        raise HaltwireError("the guardrail's extra_headers must list each x-haltwire-* header of this request")
    key_fields = call.request_data or {}
    labels = parse_label_list(headers.get("x-haltwire-labels", ""), "x-haltwire-labels")
    labels |= {name: str(key_fields[source]) for name, source in _LABEL_SOURCES.items() if key_fields.get(source)}
    # LiteLLM's trace id is the caller's session id or trace id, and otherwise random.
    task_id = headers.get("x-haltwire-task-id") or call.litellm_trace_id or uuid.uuid4().hex
    # A conversation that has a response from the model is running, whichever worker checked its first call.
    has_model_response = any(message.role in ("assistant", "tool") for message in call.structured_messages or ())
    try:
        return CheckRequest(
            task_id=task_id[:_MAX_ID_LENGTH],
            root_id=headers.get("x-haltwire-root-id"),
            task_type=headers.get("x-haltwire-task-type"),
            labels=labels,
            starting=False if has_model_response else "auto",
            nudges=False,
        )
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        raise HaltwireError(f"x-haltwire-* headers: {first_error['loc'][0]}: {first_error['msg']}") from None
