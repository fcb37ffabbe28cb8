"""`POST /v1/check`: whether a task may continue. The response never waits for Kafka."""

import time

from aiohttp import web
from pydantic import ValidationError

from haltwire.common.decision import format_refusal
from haltwire.ingest.encoder import ProducerRecord
from haltwire.schemas.api.check import CheckRequest, CheckResponse
from haltwire.schemas.event_coercion import replace_lone_surrogates
from haltwire.schemas.events import Event, dump_event
from haltwire.schemas.settings.rules import Rule
from haltwire.server.auth import allow_agents
from haltwire.server.ingest_service import INGEST_SERVICE
from haltwire.server.keys import WORKER
from haltwire.status.block_rules import BlockRules, format_block_reason
from haltwire.status.task_checks import CheckResult, TaskChecker

_CHECKER = web.AppKey("task_checker", TaskChecker)
_BLOCK_RULES = web.AppKey("block_rules", BlockRules)
_MAX_RECORDED_BYTES = 64 * 1024
_MAX_HEARTBEAT_INTERVAL_S = 60
_ALLOW_BODY = CheckResponse(allow=True).model_dump_json(exclude_none=True).encode()


def add_routes(app: web.Application) -> None:
    worker = app[WORKER]
    app[_CHECKER] = TaskChecker(worker.status_store, worker.find_task)
    app[_BLOCK_RULES] = BlockRules()
    app.router.add_post("/v1/check", _post_check)


@allow_agents
async def _post_check(request: web.Request) -> web.Response:
    try:
        check = CheckRequest.model_validate_json(replace_lone_surrogates(await request.read()))
    except web.HTTPRequestEntityTooLarge:
        message = f"the body exceeds the limit of {request.client_max_size >> 20} MiB; truncate args"
        return web.json_response({"error": message}, status=413)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        return web.json_response({"error": f"{(*first_error['loc'], 'body')[0]}: {first_error['msg']}"}, status=400)
    response = evaluate_check(request.app, check)
    body = response.model_dump_json(exclude_none=True).encode() if response else _ALLOW_BODY
    headers = {"Age": str(request.app[WORKER].status_store.age_s)}
    return web.Response(body=body, content_type="application/json", headers=headers)


def evaluate_check(app: web.Application, check: CheckRequest) -> CheckResponse | None:
    """Return None for the common case: the task may continue, and there is nothing else to tell it."""
    config, now = app[WORKER].config, time.time()
    result = app[_CHECKER].check_task(check, config, now)
    if result.unacknowledged:
        _publish_acknowledgements(app, check.task_id, result)
    if check.heartbeat and not result.decision.command:
        _publish_heartbeat(app, check.task_id, result, now)
    rule = None if result.decision.command else app[_BLOCK_RULES].find_rule(check, result.labels, config)
    if rule:
        _publish_blocked_step(app, check, result.root_id, rule)
    return _build_response(result, rule, is_new_task=check.starting == "auto" and result.is_starting)


def _build_response(result: CheckResult, blocking_rule: Rule | None, *, is_new_task: bool) -> CheckResponse | None:
    command, nudges = result.decision
    if command:
        return CheckResponse(allow=False, reason=format_refusal(command), command=command)
    if blocking_rule:
        reason = format_block_reason(blocking_rule)
        return CheckResponse(allow=False, nudges=nudges, reason=reason, rule=blocking_rule.name)
    return CheckResponse(allow=True, nudges=nudges, starting=is_new_task or None) if nudges or is_new_task else None


def _publish_heartbeat(app: web.Application, task_id: str, result: CheckResult, now: float) -> None:
    """A wait of no length is activity that no detector counts as a step."""
    config = app[WORKER].config
    stall_timeout_s = config.get_detector_settings(result.labels.get("task_type", "")).stall.after
    if app[_CHECKER].record_heartbeat(task_id, min(stall_timeout_s / 4, _MAX_HEARTBEAT_INTERVAL_S), now):
        event = Event(type="wait", task_id=task_id, root_id=result.root_id, timeout_s=0)
        record = ProducerRecord(config.kafka.topics.tasks, dump_event(event), result.root_id)
        app[INGEST_SERVICE].producer.publish_records([record])


def _publish_acknowledgements(app: web.Application, task_id: str, result: CheckResult) -> None:
    topic, agent = app[WORKER].config.kafka.topics.tasks, result.labels.get("agent")
    events = (
        Event(type="ack", task_id=task_id, id=f"ack-{command.id}", agent=agent, command_id=command.id)
        for command in result.unacknowledged
    )
    app[INGEST_SERVICE].producer.publish_records(
        [ProducerRecord(topic, dump_event(event), result.root_id) for event in events]
    )


def _publish_blocked_step(app: web.Application, check: CheckRequest, root_id: str, rule: Rule) -> None:
    """Record the attempt as a step with an error, so that the rule fires and repeated attempts are a loop."""
    fields = {name: getattr(check, name) for name in ("task_id", "task_type", "agent", "labels", "action", "args")}
    step = Event(type="step", id=check.step_id, root_id=root_id, error=format_block_reason(rule), **fields)
    if len(raw := dump_event(step)) > _MAX_RECORDED_BYTES:  # masking it would block the event loop
        step.args = None
        raw = dump_event(step)
    app[INGEST_SERVICE].producer.publish_records([app[INGEST_SERVICE].get_encoder().encode_event(step, raw)])
