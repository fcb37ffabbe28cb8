"""Trace assembly and detection for spans in any arrival order."""

import math
from itertools import permutations

import msgspec
import pytest

from haltwire.ingest.traces import assembler as assembler_module
from haltwire.ingest.traces.assembler import TraceAssembler
from haltwire.schemas.config import Config
from tests.support.events import T0
from tests.support.spans import (
    make_agent_span,
    make_chat_span,
    make_span,
    make_span_id,
    make_tool_span,
)
from tests.support.traces import accumulate_input_tokens, assemble_events, convert_spans, filter_by_type, replay_spans


def make_loop_spans(iteration_count=3, **tool_fields):
    calls = [
        [
            make_chat_span(f"c{n}", "run", 2 * n, 2 * n + 1),
            make_tool_span(f"t{n}", "run", 2 * n + 1, 2 * n + 2, **tool_fields),
        ]
        for n in range(iteration_count)
    ]
    return [span for pair in calls for span in pair]


def test_task_over_budget_is_halted_before_root_span_arrives():
    result = replay_spans(make_loop_spans(20), {"budgets": [{"name": "task", "per": "task", "limit_usd": "0.001"}]})
    assert [(command.command, command.time.timestamp() - T0) for command in result.commands] == [("halt", 11)]


def test_loop_is_detected_with_model_calls_between_tool_calls():
    assert len(replay_spans(make_loop_spans(10, args='{"q": "shoes"}', result="nothing")).get_firing("loop")) == 1


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"result": "ok"},
        {"args": "__REDACTED__", "result": "__REDACTED__"},
        {"attributes": {"url.full": "https://api.example/search"}},
        {"attributes": {"gcp.vertex.agent.tool_call_args": "{}", "gcp.vertex.agent.tool_response": "{}"}},
    ],
)
def test_calls_with_unknown_arguments_raise_telemetry_gap_and_no_loop_alert(call):
    assert [alert.name for alert in replay_spans(make_loop_spans(15, **call)).get_firing()] == ["telemetry_gap"]


def make_sub_agent_spans(agent_count, get_call_times, **tool_fields):
    """Each sub-agent makes a model call and then identical tool calls. `get_call_times` maps its index to all times."""
    spans = []
    for index in range(agent_count):
        agent, (model_times, *tool_times) = f"agent{index}", get_call_times(index)
        spans.append(make_chat_span(f"chat{index}", agent, *model_times))
        spans += [
            make_tool_span(f"tool{index}/{times}", agent, *times, '{"q": "policy"}', "text " * 30, **tool_fields)
            for times in tool_times
        ]
        spans.append(make_agent_span(agent, "run", model_times[0], tool_times[-1][1]))
    return sorted(spans, key=lambda span: int(span["endTimeUnixNano"]))


@pytest.mark.parametrize("failure", [None, "not found"])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("agent_count", "get_call_times", "is_loop"),
    [
        pytest.param(12, lambda n: [(0, 1), (1, 2 + n / 10)], False, id="overlapping calls"),
        pytest.param(12, lambda n: [(0, 1 + n), (1 + n, 1.1 + n)], False, id="overlapping sub-agents"),
        pytest.param(1, lambda _: [(0, 1), *((1, 2 + n) for n in range(12))], False, id="one parallel batch"),
        pytest.param(12, lambda n: [(2 * n, 2 * n + 1), (2 * n + 1, 2 * n + 2)], True, id="sequential sub-agents"),
        pytest.param(3, lambda n: [(k + n / 3, k + n / 3 + 1) for k in range(13)], True, id="all sub-agents loop"),
        pytest.param(3, lambda n: [(k, k + 1) for k in range(13 if n == 2 else 2)], True, id="one sub-agent loops"),
    ],
)
def test_identical_tool_calls_raise_loop_only_if_sequential(agent_count, get_call_times, is_loop, is_reversed, failure):
    spans = make_sub_agent_spans(agent_count, get_call_times, failure=failure)
    alerts = replay_spans(spans[::-1] if is_reversed else spans).get_firing()
    assert ("loop" in [alert.name for alert in alerts]) == is_loop


def wrap_spans(spans, depth):
    """Give each call `depth` wrapper spans of its own, as a graph does."""
    wrapped = []
    for span in spans:
        for level in range(0 if span["name"].startswith("agent") else depth):
            wrapper = span | {"spanId": make_span_id(f"{span['name']}/{level}"), "attributes": [], "status": {}}
            wrapped.append(span | {"parentSpanId": wrapper["spanId"]})
            span = wrapper
        wrapped.append(span)
    return wrapped


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(
    ("agent_count", "get_call_times", "is_loop"),
    [
        pytest.param(12, lambda n: [(0, 1 + n), (1 + n, 1.1 + n)], False, id="overlapping sub-agents"),
        pytest.param(40, lambda n: [(n, n + 3), (n + 3, n + 3.1)], False, id="a pool of three sub-agents"),
        pytest.param(12, lambda n: [(2 * n, 2 * n + 1), (2 * n + 1, 2 * n + 2)], True, id="sequential sub-agents"),
        pytest.param(24, lambda n: [(n - n % 2, n + 0.5), (n + 0.5, n + 0.6)], True, id="sequential pairs"),
        pytest.param(3, lambda n: [(k + n / 3, k + n / 3 + 0.2) for k in range(13)], True, id="all sub-agents loop"),
        pytest.param(1, lambda _: [(k, k + 1) for k in range(13)], True, id="one agent loops"),
    ],
)
def test_identical_tool_calls_in_wrapper_spans_raise_loop_only_if_sequential(
    agent_count, get_call_times, is_loop, depth
):
    alerts = replay_spans(wrap_spans(make_sub_agent_spans(agent_count, get_call_times), depth)).get_firing()
    assert ("loop" in [alert.name for alert in alerts]) == is_loop


def test_identical_tool_calls_in_steps_with_rounded_start_times_raise_loop():
    spans = []
    for n in range(12):
        spans += [
            make_chat_span(f"chat{n}", f"step{n}", n - 0.001, n + 0.5),
            make_tool_span(f"tool{n}", f"step{n}", n + 0.5, n + 1, '{"q": 1}', "none"),
            make_span(f"step{n}", "run", n - 0.001, n + 1),
        ]
    assert len(replay_spans(spans).get_firing("loop")) == 1


def test_identical_tool_calls_in_recursively_nested_cycles_raise_loop():
    spans = [make_span(f"cycle{n}", f"cycle{n - 1}", n, 12) for n in range(12)]
    spans += [make_tool_span(f"tool{n}", f"cycle{n}", n, n + 0.5, '{"q": 1}', "none") for n in range(12)]
    assert len(replay_spans(spans).get_firing("loop")) == 1


@pytest.mark.parametrize(
    "calls",
    [
        [{"gen_ai.request.model": "text-embedding-3-small"}] * 3,
        [{"gen_ai.usage.output_tokens": 5}, {}, {"gen_ai.usage.output_tokens": 5}],
    ],
)
def test_embeddings_and_single_empty_response_without_output_count_raise_no_gap(calls):
    usage = {"gen_ai.usage.input_tokens": 100}
    spans = [make_chat_span(f"c{n}", "run", 2 * n, 2 * n + 1, None, usage | call) for n, call in enumerate(calls)]
    assert replay_spans([*spans, make_agent_span("run", None, 0, 12)], until=60).get_firing() == []


@pytest.mark.parametrize(
    ("usage", "expected_alerts"),
    [
        ({"input_tokens": 100}, ["telemetry_gap"]),
        ({"total_tokens": 100}, ["telemetry_gap"]),
        ({"input_tokens": 100, "output_tokens": 0}, ["loop"]),
        ({"output_tokens": 10}, ["telemetry_gap"]),
        ({"input_tokens": 0, "output_tokens": 10}, ["telemetry_gap"]),
        ({"output_tokens": 10, "total_tokens": 110}, []),
    ],
)
def test_model_spans_with_partial_usage_treat_absent_count_as_unknown(usage, expected_alerts):
    attributes = {f"gen_ai.usage.{name}": count for name, count in usage.items()}
    spans = [make_chat_span(f"c{n}", "run", n, n + 1, None, attributes) for n in range(12)]
    result = replay_spans([*spans, make_agent_span("run", None, 0, 12)], until=60)
    assert [alert.name for alert in result.get_firing()] == expected_alerts


def test_trace_without_agent_span_yields_no_events():
    result = replay_spans(
        [make_span("SELECT", "GET /"), make_span("GET /"), make_span("orphan", "lost", trace="1" * 32)], until=7200
    )
    assert (result.summary.events, result.records) == (0, [])


def test_finished_traces_raise_no_stall_in_any_file_order():
    runs = [
        [
            make_tool_span("t", "run", at, at + 1, "{}", trace=f"{at + 1:032x}"),
            make_agent_span("run", None, at, at + 300, trace=f"{at + 1:032x}"),
        ]
        for at in (0, 3600, 7200)
    ]
    for order in permutations(runs):
        assert replay_spans([span for spans in order for span in spans], until=20_000).records == []


def test_trace_without_root_span_raises_stall():
    assert [alert.name for alert in replay_spans(make_loop_spans(2, args="{}"), until=7200).get_firing()] == ["stall"]


def test_unfinished_parent_of_finished_sub_agent_raises_stall():
    spans = [make_chat_span("a", "run", 0, 1), make_chat_span("b", "sub", 2, 3), make_agent_span("sub", "run", 2, 4)]
    assert [alert.name for alert in replay_spans(spans, until=7200).get_firing()] == ["stall"]


@pytest.mark.parametrize(
    "local_root", [make_agent_span("run", "elsewhere", 0, 5), make_span("run", "elsewhere", 0, 5, flags=0x301)]
)
def test_finished_run_with_remote_root_ends_without_alerts(local_root):
    assert replay_spans([*make_loop_spans(2, args="{}"), local_root], until=7200).get_firing() == []
    assert [end.outcome for end in filter_by_type("end", assemble_events([*make_loop_spans(2), local_root]))] == [
        "success"
    ]


def test_root_span_that_ends_before_work_does_not_end_task():
    assembler = TraceAssembler(Config())
    emitted = []
    for event in convert_spans(
        [make_span("POST", None, 0, 1), make_chat_span("a", "run", 5, 6), make_chat_span("b", "run", 60, 61)]
    ):
        emitted += assembler.advance_time(event.time) + assembler.add_span(event, event.time, event.time)
    assert filter_by_type("end", emitted) == []
    assert [end.time - T0 for end in filter_by_type("end", assembler.advance_time(T0 + 600))] == [61]


def test_end_event_follows_spans_that_arrive_after_root():
    events = assemble_events([make_agent_span("run", None, 0, 9), *make_loop_spans(2)])
    assert [event.type for event in events] == ["start"] + ["step"] * 4 + ["end"]
    assert (events[-1].time - T0, events[-1].duration_s) == (9, 9)


def test_short_stall_timeout_shortens_grace_period():
    assert (
        replay_spans(
            [make_chat_span("a", "run", 0, 1), make_agent_span("run", None, 0, 1)],
            {"detectors": {"stall": {"after": "2s"}}},
            60,
        ).get_firing()
        == []
    )


@pytest.mark.parametrize(
    ("spans", "outcome"),
    [
        ([make_agent_span("run", None, 0, 9, failure="boom")], "failed"),
        ([make_agent_span("run", None, 0, 9, attributes={"error.type": "TimeoutError"})], "timeout"),
        ([make_agent_span("run", None, 0, 9, failure="CancelledError: ")], "aborted"),
        ([make_span("POST", None, 0, 9), make_agent_span("run", "POST", 1, 8, failure="boom")], "failed"),
        (
            [
                make_span("POST", None, 0, 9),
                make_agent_span("a", "POST", 1, 3, failure="boom"),
                make_agent_span("b", "POST", 4, 8),
            ],
            "success",
        ),
        ([make_agent_span("run", None, 0, 9), make_tool_span("t", "run", 1, 2, failure="boom")], "success"),
        ([make_agent_span("run", None, 0, 9, attributes={"haltwire.outcome": "Validator_Error"})], "hallucination"),
    ],
)
def test_end_outcome_follows_span_status_and_attributes_in_any_order(spans, outcome):
    for order in permutations(spans):
        assert [end.outcome for end in filter_by_type("end", assemble_events(order))] == [outcome]


def test_configured_attributes_set_type_labels_goal_and_items_in_any_order():
    config = {
        "otlp": {
            "task_type": ["app.job", "service.name"],
            "labels": {"team": "app.team"},
            "goal": "app.paid",
            "items": "rows",
        }
    }
    spans = [
        make_span("POST", None, 0, 9, {"app.job": "checkout", "rows": 0, "haltwire.label.channel": "web"}),
        make_agent_span("inner", "outer", 2, 3),
        make_agent_span("outer", "POST", 1, 8),
        make_span("pay", "outer", 4, 5, {"app.paid": True}),
    ]
    for order in permutations(spans):
        events = assemble_events(order, config, {"service.name": "shop", "app.team": "payments"})
        last = [event for event in events if event.task_type][-1]
        assert (last.task_type, last.agent, last.labels) == (
            "checkout",
            "outer",
            {"team": "payments", "channel": "web"},
        )
        assert [(step.action, step.goal) for step in filter_by_type("step", events)] == [("pay", True)]
        assert [end.items for end in filter_by_type("end", events)] == [0]


def test_assembler_tables_contain_no_secrets():
    assembler = TraceAssembler(Config())
    secret = {"haltwire.label.api_key": "hunter2", "haltwire.label.db": "postgres://app:hunter2@db/x"}
    for event in convert_spans(
        [make_span("POST", attributes=secret), make_tool_span("t", "POST", 0, 1, '{"password": "hunter2"}')]
    ):
        assembler.add_span(event, event.time, T0)
    assert b"hunter2" not in msgspec.json.encode([table.rows for table in assembler.tables.values()])


def test_eviction_bounds_state_and_retains_running_task(monkeypatch):
    monkeypatch.setattr(assembler_module, "MAX_SPANS", 100)
    monkeypatch.setattr(assembler_module, "MAX_SPANS_PER_TRACE", 40)
    calls = [make_chat_span(f"c{n}", "run", n, n + 1) for n in range(200)]
    others = [make_span("GET", trace=f"{n + 1:032x}") for n in range(300)]
    assembler, emitted = TraceAssembler(Config()), []
    for event in convert_spans([*calls, *others, make_agent_span("run", None, 0, 201, (20_000, 2000))]):
        emitted += assembler.add_span(event, event.time, T0)
        assert len(assembler.tables["spans"].rows) <= 100
    assert accumulate_input_tokens(emitted + assembler.advance_time(T0 + 2 * 86_400))[-1] == 20_000
    assert [table.rows for table in assembler.tables.values()] == [{}, {}]
    assert assembler.next_deadline == math.inf
