"""Each model call of a trace is charged once, for spans in any arrival order."""

import math
import random
from itertools import permutations

import msgspec
import pytest

from haltwire.ingest.traces.assembler import TraceAssembler
from haltwire.schemas.config import Config
from tests.support.events import T0
from tests.support.spans import (
    make_agent_span,
    make_chat_span,
    make_nested_run,
    make_span,
    make_tool_span,
)
from tests.support.traces import accumulate_input_tokens, assemble_events, convert_spans, filter_by_type, replay_spans


@pytest.mark.parametrize("seed", range(25))
def test_nested_spans_count_once_and_never_exceed_budget_equal_to_actual_spend(seed):
    spans = make_nested_run() * 2
    random.Random(seed).shuffle(spans)
    result = replay_spans(spans, {"budgets": [{"name": "task", "per": "task", "limit_usd": "0.0058"}]}, until=7200)
    assert (result.summary.input_tokens, result.summary.output_tokens) == (4500, 130)
    assert result.summary.spend_usd == {"2026-03-02": 0.0058}
    assert result.records == []


TRACE_SHAPES = {
    "aggregates only": ([make_agent_span("run", None, 0, 9, (500, 5)), make_tool_span("t", "run", 1, 2)], 500),
    "an aggregate with a missing intermediate span": (
        [
            make_span("root", None, 0, 9),
            make_agent_span("run", "root", 0, 9, (200, 20)),
            make_chat_span("a", "lost", 1, 2),
            make_chat_span("b", "lost", 3, 4),
        ],
        200,
    ),
    "an aggregate that includes an earlier run": (
        [make_agent_span("run", None, 0, 9, (900, 90)), make_chat_span("a", "run", 1, 2)],
        100,
    ),
    "an aggregate with a small call in a tool": (
        [
            make_agent_span("run", None, 0, 9, (900, 90)),
            make_tool_span("t", "run", 1, 4),
            make_chat_span("a", "t", 2, 3),
        ],
        900,
    ),
    "a sub-agent inside a model's span": (
        [
            make_chat_span("outer", "run", 0, 9, (300, 30)),
            make_tool_span("t", "outer", 2, 8),
            make_agent_span("sub", "t", 2, 8),
            make_chat_span("a", "sub", 3, 4),
        ],
        400,
    ),
    "equal concurrent calls": (
        [make_chat_span("a", "run", 0, 5), make_chat_span("b", "run", 0, 5), make_chat_span("c", "run", 1, 4)],
        300,
    ),
    "equal calls in parallel agents": (
        [
            make_agent_span("x", "run", 0, 6),
            make_agent_span("y", "run", 0, 6),
            make_chat_span("a", "x", 0, 5),
            make_chat_span("b", "y", 1, 4),
        ],
        200,
    ),
    "calls in parallel agents that never finish": (
        [make_chat_span("a", "x", 0, 5, (300, 30)), make_chat_span("b", "y", 1, 4)],
        400,
    ),
    "one response reported by siblings": (
        [make_chat_span(name, "run", 0, 1, attributes={"gen_ai.response.id": "r1"}) for name in "ab"],
        100,
    ),
    "a server that reuses its response id": (
        [make_chat_span(f"c{n}", "run", n, n + 1, (100 + n, 10), {"gen_ai.response.id": "r1"}) for n in range(2)],
        201,
    ),
    "a server that reuses its response id and token counts": (
        [make_chat_span(f"c{n}", "run", n, n + 1, attributes={"gen_ai.response.id": "r1"}) for n in range(3)],
        300,
    ),
    "a cached response with a unique id": (
        [make_chat_span(f"c{n}", "run", n, n + 1, attributes={"gen_ai.response.id": "r1" * 16}) for n in range(3)],
        100,
    ),
    "an aggregate over calls with and without usage": (
        [
            make_agent_span("x", "run", 0, 6, (300, 30)),
            make_chat_span("a", "x", 0, 1),
            make_span("step", "x", 2, 3),
            make_chat_span("b", "step", 2, 3, None),
        ],
        300,
    ),
    "an accumulated aggregate over a failed call": (
        [
            make_agent_span("x", "run", 0, 6, (9000, 900)),
            make_chat_span("a", "x", 0, 1, None, failure="429"),
            make_chat_span("b", "x", 2, 3),
        ],
        100,
    ),
    "an inner span with no usage": (
        [make_chat_span("outer", "run", 0, 3), make_chat_span("inner", "outer", 1, 2, None)],
        100,
    ),
    "a workflow aggregate over agent aggregates": (
        [
            make_agent_span("all", None, 0, 9, (300, 30)),
            make_agent_span("x", "all", 0, 4, (100, 10)),
            make_agent_span("y", "all", 5, 9, (200, 20)),
        ],
        300,
    ),
    "spans that are each other's parents": (
        [make_chat_span("a", "b", 0, 1), make_chat_span("b", "a", 0, 1), make_chat_span("c", "c", 2, 3)],
        200,
    ),
}


@pytest.mark.parametrize("shape", TRACE_SHAPES)
def test_token_total_is_exact_and_never_overshoots_in_any_order(shape):
    spans, expected = TRACE_SHAPES[shape]
    for order in permutations(spans):
        totals = accumulate_input_tokens(assemble_events(order))
        assert (totals[-1], max(totals)) == (expected, expected), [span["name"] for span in order]


def make_random_run(rng, name, parent, start, end, depth=0):
    """Return the spans of a random agent run, and its actual input token count."""
    spans, actual_tokens, slot = [], 0, (end - start) / 4
    for n in range(rng.randint(1, 4)):
        span_name, parent_name = f"{name}.{n}", name
        first, last = (start, end) if rng.random() < 0.3 else (start + n * slot, start + (n + 1) * slot)
        if rng.random() < 0.4:
            spans.append(make_span(parent_name := f"{span_name} node", name, first, last))
        if depth < 2 and rng.random() < 0.3:
            child_spans, tokens = make_random_run(rng, span_name, f"{span_name} tool", first, last, depth + 1)
            spans += [make_tool_span(f"{span_name} tool", parent_name, first, last), *child_spans]
        else:
            tokens = rng.choice([100, 100, rng.randint(1, 999)])
            for layer in range(rng.randint(1, 3)):
                spans.append(make_chat_span(f"{span_name} chat{layer}", parent_name, first, last, (tokens, 0)))
                parent_name = f"{span_name} chat{layer}"
                if rng.random() < 0.3:
                    spans.append(make_span(f"{parent_name} http", parent_name, first, last))
                    parent_name += " http"
        actual_tokens += tokens
    return [
        *spans,
        make_agent_span(name, parent, start, end, (actual_tokens, 0) if rng.random() < 0.5 else None),
    ], actual_tokens


def restore_assembler(assembler):
    restored = TraceAssembler(Config())
    for name, table in assembler.tables.items():
        for key, value in table.rows.items():
            restored.tables[name].rows[key] = msgspec.msgpack.decode(
                msgspec.msgpack.encode(value), type=table.value_type
            )
    restored.rebuild_indexes()
    return restored


@pytest.mark.parametrize("seed", range(150))
def test_token_total_of_random_tree_is_exact_with_duplicates_and_restarts(seed):
    rng = random.Random(seed)
    spans, actual_tokens = make_random_run(rng, "run", None, 0, 64)
    events = convert_spans(spans)
    events += rng.choices(events, k=5)
    rng.shuffle(events)
    assembler, checkpoint, emitted = TraceAssembler(Config()), TraceAssembler(Config()), []
    for event in events:
        emitted += assembler.add_span(event, event.time, T0)
        for name, table in assembler.tables.items():  # only dirty rows survive a restart
            checkpoint.tables[name].rows.update(
                {key: msgspec.structs.replace(table.rows[key]) for key in table.changed}
            )
            table.changed.clear()
        if rng.random() < 0.1:
            assembler = restore_assembler(checkpoint)
    totals = accumulate_input_tokens(emitted + assembler.advance_time(math.inf))
    assert (totals[-1], max(totals)) == (actual_tokens, actual_tokens)


def test_charged_aggregate_is_refunded_before_late_calls_are_charged():
    assembler = TraceAssembler(Config())
    root, call = convert_spans([make_agent_span("run", None, 0, 9, (100, 10)), make_chat_span("a", "node", 1, 2)])
    emitted = (
        assembler.add_span(root, root.time, T0)
        + assembler.advance_time(T0 + 60)
        + assembler.add_span(call, call.time, T0 + 61)
    )
    emitted += assembler.advance_time(T0 + 120)
    assert accumulate_input_tokens(event for event in emitted if event.input_tokens) == [0, 100, 0, 100]


def test_refund_uses_price_of_original_charge():
    later_span = make_span("GET", None, 60, 61, trace="1" * 32)
    result = replay_spans([make_agent_span("run", None, 0, 9, (100, 10)), later_span, make_chat_span("a", "run", 1, 2)])
    assert result.summary.spend_usd == {"2026-03-02": 0.0002}


def test_deferred_call_is_charged_within_two_grace_periods_in_active_trace():
    assembler, emitted = TraceAssembler(Config()), []
    parallel = [make_chat_span("a", "x", 0, 9, (300, 30)), make_chat_span("b", "y", 1, 4)]
    for second, event in enumerate(convert_spans(parallel + [make_tool_span(f"t{n}", "x", 9, 10) for n in range(11)])):
        emitted += assembler.advance_time(T0 + second) + assembler.add_span(event, event.time, T0 + second)
    assert accumulate_input_tokens(emitted)[-1] == 400


def test_nested_spans_of_one_call_yield_one_step():
    in_order = sorted(make_nested_run(), key=lambda span: (span["endTimeUnixNano"], -int(span["startTimeUnixNano"])))
    for spans in (in_order, make_nested_run()):
        assert sorted(step.action for step in filter_by_type("step", assemble_events(spans))) == [
            "chat",
            "chat",
            "search",
        ]
    for spans in permutations(
        [make_tool_span("outer", "run", 0, 3, "{}"), make_tool_span("inner", "outer", 1, 2, "{}")]
    ):
        assert len(filter_by_type("step", assemble_events(spans))) == 1
