"""One model call that several senders report."""

import random
from itertools import permutations

import pytest

from haltwire.detection.spend import duplicate_calls
from tests.support.events import T0, make_step
from tests.support.spans import (
    TRACE_ID,
    convert_exports,
    make_agent_span,
    make_chat_span,
    make_log,
    make_scoped_export,
    make_span_id,
    replay_task_events,
)
from tests.support.stages import InMemoryStages

PRICES = {"prices": {"house": {"input": 1000, "output": 0}}}
OTHER_TRACE_ID = "7" * 32
RESPONSE_ID = {"gen_ai.response.id": "r1"}


def export_call(
    scope="sdk", parent=None, start=1, end=2, tokens=(250, 9), trace=OTHER_TRACE_ID, service="shop", **fields
):
    span = make_chat_span(f"{scope}{start}", parent, start, end, tokens, trace=trace, **fields)
    return convert_exports([make_scoped_export(scope, [span], {"service.name": service})])[0]


def export_inference_log():
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "house"}
    attributes |= {"gen_ai.usage.input_tokens": 250, "gen_ai.usage.output_tokens": 9}
    name, context = (
        "gen_ai.client.inference.operation.details",
        {"traceId": TRACE_ID, "spanId": make_span_id("framework0")},
    )
    return convert_exports([make_scoped_export("framework", [make_log(name, 2, attributes, **context)])])[0]


def make_client_step(task, tokens=(250, 9), at=3, **fields):
    return make_step(task, at, "model", model="house", input_tokens=tokens[0], output_tokens=tokens[1], **fields)


FRAMEWORK_CALL = export_call("framework", "run", 0, 3, trace=TRACE_ID, attributes=RESPONSE_ID)
SECOND_REPORTS = {
    "the provider's SDK in its own trace": ([export_call()], 1),
    "the provider's SDK as a sibling": ([export_call(parent="run", trace=TRACE_ID)], 1),
    "a gateway with the response id": ([export_call(parent="POST", service="gateway", attributes=RESPONSE_ID)], 1),
    "a log record": ([export_inference_log()], 1),
    "a client's step in the same task": ([make_client_step(TRACE_ID)], 1),
    "a traced client's step in its own task": ([make_client_step("t", traced=True)], 1),
    "a client and the provider's SDK": ([make_client_step("t", traced=True), export_call()], 1),
    "two calls inside one": ([export_call(), export_call(start=1.5, trace="8" * 32)], 2),
    "other token counts": ([export_call(tokens=(250, 8))], 2),
    "a later call": ([export_call(start=4, end=5)], 2),
    "another process": ([export_call(service="search")], 2),
    "the same instrumentor": ([export_call("framework")], 2),
    "another run": ([export_call(parent="other run")], 2),
    "a client's other call in the same task": ([make_client_step(TRACE_ID, (250, 8))], 2),
    "a client without OpenTelemetry": ([make_client_step("t")], 2),
}


@pytest.mark.parametrize("case", SECOND_REPORTS)
def test_call_is_charged_once_only_if_reports_match_in_any_order(case):
    events, call_count = SECOND_REPORTS[case]
    config = PRICES | {"budgets": [{"name": "day", "per": "day", "limit_usd": 0.25 * call_count + 0.01}]}
    for order in permutations([FRAMEWORK_CALL, *events]):
        result, _ = replay_task_events(order, config)
        assert (sum(result.summary.spend_usd.values()), result.commands) == (0.25 * call_count, [])


@pytest.mark.parametrize("seed", range(5))
def test_calls_on_other_partitions_are_charged_to_framework_task_only_with_restarts(seed):
    rng, events = (
        random.Random(seed),
        convert_exports([make_scoped_export("framework", [make_agent_span("run", None, 0, 30)])]),
    )
    for n in range(8):
        events += [
            export_call("framework", "run", 3 * n, 3 * n + 3, trace=TRACE_ID),
            export_call(start=3 * n + 1, end=3 * n + 2, trace=f"{n + 1:032x}"),
        ]
    events *= 2
    rng.shuffle(events)
    stages = InMemoryStages(PRICES | {"budgets": [{"name": "day", "per": "day", "limit_usd": 2.01}]}, T0 + 30, 4)
    stages.process_with_restarts(events, rng, batch_size=9)
    stages.run_rounds(30)
    costs = {task_id: task.cost_nano_usd for task_id, task in stages.get_tasks().items() if task.step_count}
    assert (costs, stages.read_daily_spend()) == ({TRACE_ID: 2 * 10**9}, {"2026-03-02": 2})
    assert stages.read_output_records("drain") == []


def test_refund_of_span_that_matched_client_step_keeps_one_charge():
    inner_call = export_call(parent="framework0", trace=TRACE_ID)
    for order in permutations([make_client_step(TRACE_ID), FRAMEWORK_CALL, inner_call]):
        assert replay_task_events(order, PRICES)[0].summary.spend_usd == {"2026-03-02": 0.25}


def test_table_of_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(duplicate_calls, "MAX_CALLS", 20)
    result, _ = replay_task_events([make_client_step("t", at=n, traced=True) for n in range(100)], PRICES)
    assert 0 < len(result.engine.fleet.tables["model_calls"].rows) <= 20


def test_retracted_lone_call_is_no_task_and_has_no_outcome():
    run = convert_exports([make_scoped_export("framework", [make_agent_span("run", None, 0, 4, failure="boom")])])
    result, applied = replay_task_events([export_call(), FRAMEWORK_CALL, *run], PRICES, until=600)
    assert [event.outcome for event in applied if event.type == "end" and not event.span] == ["failed"]
    assert (list(result.engine.tasks.tasks.rows), result.get_firing()) == ([TRACE_ID], [])
