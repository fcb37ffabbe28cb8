"""Traces that have their own root span and one conversation id."""

import json
import random

import pytest

from haltwire.common.kafka import compute_partition
from haltwire.streams.stages.fleet import FleetStage
from haltwire.streams.stages.task import TaskStage
from tests.support.events import T0, make_event, make_step
from tests.support.spans import (
    convert_exports,
    make_agent_span,
    make_chat_span,
    make_scoped_export,
    make_span,
    make_tool_span,
    replay_task_events,
)
from tests.support.stages import InMemoryStages

CONVERSATION = {"gen_ai.conversation.id": "c1"}
TURN_USD = 0.4
PRICES = {"prices": {"house": {"input": 1000, "output": 0}}}
ID_CARRIERS = {"every span": ("chat", "tool", "turn"), "model spans": ("chat",), "the root span": ("turn",)}


def configure_budget(limit_usd):
    return PRICES | {"budgets": [{"name": "task", "per": "task", "limit_usd": limit_usd}]}


def make_turn(index, at, *, carriers=("chat", "tool", "turn"), prompt=None, duration_s=2, tools=("profile",), **root):
    """Build a model call with a nested span of the provider's SDK, tool calls, and the root span."""
    trace, end = f"{index + 1:032x}", at + duration_s
    attributes = {name: CONVERSATION if name in carriers else {} for name in ("chat", "tool", "turn")}
    if prompt:
        messages = {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"content": prompt}]}])}
        attributes |= {name: attributes[name] | messages for name in ("chat", "turn")}
    calls = [
        make_tool_span(
            f"t{n}",
            "turn",
            end - 0.5 + n / 50,
            end - 0.49 + n / 50,
            "{}",
            "same",
            tool,
            attributes["tool"],
            trace=trace,
        )
        for n, tool in enumerate(tools)
    ]
    return [
        make_chat_span("sdk", "chat", at + 0.1, end - 1.1, (400, 1), trace=trace),
        make_chat_span("chat", "turn", at, end - 1, (400, 1), attributes["chat"], trace=trace),
        *calls,
        make_agent_span("turn", root.pop("parent", None), at, end, None, attributes["turn"], trace=trace, **root),
    ]


def make_turns(count, spacing_s, get_prompt=lambda _: None, **fields):
    return [span for n in range(count) for span in make_turn(n, n * spacing_s, prompt=get_prompt(n), **fields)]


def convert_in_batches(spans, batch_size=1, config=None):
    batches = [spans[start : start + batch_size] for start in range(0, len(spans), batch_size)]
    return convert_exports([make_scoped_export("app", batch) for batch in batches], config)


def list_alerts(result):
    return sorted((alert.name, alert.labels.get("task_id")) for alert in result.get_firing())


def list_outcomes(events):
    return [event.outcome for event in events if event.type == "end" and not (event.span and event.span.is_retraction)]


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("carriers", ID_CARRIERS)
@pytest.mark.parametrize(("spacing_s", "duration_s"), [(2, 2), (12, 2), (40, 39)])
def test_repeated_turns_are_one_task_with_one_loop_and_one_budget(spacing_s, duration_s, carriers, batch_size):
    spans = make_turns(12, spacing_s, lambda _: "go on", carriers=ID_CARRIERS[carriers], duration_s=duration_s)
    config = configure_budget(11.5 * TURN_USD)
    result, _ = replay_task_events(convert_in_batches(spans, batch_size), config, until=2000)
    assert list_alerts(result) == [("budget_exceeded", "c1"), ("loop", "c1")]
    assert [command.scope for command in result.commands] == [{"root_id": "c1"}]
    assert sum(result.summary.spend_usd.values()) == pytest.approx(12 * TURN_USD)
    assert list(result.engine.tasks.tasks.rows) == ["c1"]


@pytest.mark.parametrize("parent", [None, "remote"])
@pytest.mark.parametrize("carriers", ID_CARRIERS)
@pytest.mark.parametrize(("spacing_s", "has_prompts"), [(4, True), (30, False), (900, False)])
def test_long_chat_is_one_run_for_each_turn_with_no_alert(spacing_s, has_prompts, carriers, parent):
    fields = {"carriers": ID_CARRIERS[carriers], "tools": ("profile", "cart", "orders"), "parent": parent}
    spans = make_turns(12, spacing_s, lambda n: has_prompts and f"question {n}", **fields)
    result, applied = replay_task_events(
        convert_in_batches(spans), configure_budget(1.5 * TURN_USD), 12 * spacing_s + 400
    )
    assert (list_alerts(result), result.commands, list_outcomes(applied)) == ([], [], ["success"] * 12)
    task = result.engine.tasks.tasks.rows["c1"]
    assert (task.cost_nano_usd + task.earlier_runs_nano_usd) / 1e9 == pytest.approx(12 * TURN_USD)


@pytest.mark.parametrize("prompt_span", ["chat", "turn"])
def test_new_prompts_without_pause_share_a_budget_and_raise_no_loop(prompt_span):
    spans = make_turns(12, 2, lambda n: f"question {n}", tools=("profile", "cart", "orders"))
    for span in spans:
        if span["name"] != prompt_span:
            span["attributes"] = [pair for pair in span["attributes"] if "messages" not in pair["key"]]
    result, _ = replay_task_events(convert_in_batches(spans), configure_budget(11.5 * TURN_USD))
    assert list_alerts(result) == [("budget_exceeded", "c1")]


@pytest.mark.parametrize(
    ("get_prompt", "tools", "is_loop"),
    [
        pytest.param(lambda n: f"question {n}", ("profile", "cart"), False, id="new prompts"),
        pytest.param(lambda n: f"question {n}", ("profile",) * 8, True, id="a loop inside turns with new prompts"),
        pytest.param(lambda n: ("ping", "pong")[n % 2], ("profile",), True, id="two prompts that alternate"),
    ],
)
def test_shuffled_turns_raise_loop_only_for_calls_that_no_new_prompt_explains(get_prompt, tools, is_loop):
    spans = make_turns(12, 1.6, get_prompt, tools=tools)
    for seed in range(3):
        random.Random(seed).shuffle(spans)
        result, _ = replay_task_events(convert_in_batches(spans), PRICES)
        assert bool(result.get_firing("loop")) == is_loop


@pytest.mark.parametrize(
    "make_messages",
    [
        lambda n: [{"role": "user", "content": "go on"}, {"role": "assistant", "content": n}] * (n + 1),
        lambda n: {"messages": [[{"lc": 1, "kwargs": {"type": "human", "content": "go on", "id": n}}]]},
        lambda n: {"messages": [{"type": "human", "data": {"content": [{"type": "text", "text": "go on"}], "id": n}}]},
        lambda n: [
            {"role": "user", "content": "go on"},
            {"role": "user", "content": [{"type": "tool_result", "content": f"row {n}"}]},
        ],
    ],
)
def test_prompt_hash_depends_only_on_last_text_of_user(make_messages):
    inputs = ["go on", *(json.dumps(make_messages(n)) for n in range(2))]
    spans = [make_chat_span("c", "r", 0, 1, attributes=CONVERSATION | {"input.value": text}) for text in inputs]
    assert len({event["span"]["prompt_hash"] for event in convert_in_batches(spans)}) == 1


@pytest.mark.parametrize(
    ("spacing_s", "get_prompt", "is_halted"),
    [
        (60, lambda _: "go on", True),
        (60, lambda _: "", True),
        (60, "question {}".format, False),
        (600, lambda _: "", False),
    ],
)
def test_calls_without_parent_share_a_budget_until_a_new_prompt_or_a_long_pause(spacing_s, get_prompt, is_halted):
    spans = []
    for n in range(4):
        at, trace, attributes = n * spacing_s, f"{n + 1:032x}", CONVERSATION | {"gen_ai.prompt": get_prompt(n)}
        spans += [
            make_chat_span("sdk", "chat", at + 0.1, at + 0.9, (400, 1), trace=trace),
            make_chat_span("chat", None, at, at + 1, (400, 1), attributes, trace=trace),
        ]
    result, _ = replay_task_events(convert_in_batches(spans), configure_budget(3.5 * TURN_USD), 4000)
    assert list_alerts(result) == [("budget_exceeded", "c1")] * is_halted
    assert sum(result.summary.spend_usd.values()) == pytest.approx(4 * TURN_USD)


def test_daily_budget_by_conversation_label_covers_all_runs():
    config = PRICES | {
        "otlp": {"labels": {"conversation": "gen_ai.conversation.id"}},
        "budgets": [{"name": "chat", "per": "day", "by": ["conversation"], "limit_usd": 1, "action": "halt"}],
    }
    result, _ = replay_task_events(convert_in_batches(make_turns(3, 60), config=config), config)
    assert sum(result.summary.spend_usd.values()) == pytest.approx(3 * TURN_USD)
    assert [(command.command, command.scope) for command in result.commands] == [("halt", {"conversation": "c1"})]


def test_single_turn_ends_after_grace_period_with_its_outcome():
    result, applied = replay_task_events(convert_in_batches(make_turn(0, 0, failure="TimeoutError: slow")), PRICES, 10)
    assert (list_alerts(result), list_outcomes(applied)) == ([("timeout", "c1")], ["timeout"])


def test_turn_without_root_span_raises_stall_and_next_turn_is_a_new_run():
    spans = make_turn(0, 0)[:-1] + make_turn(1, 1000)
    result, applied = replay_task_events(convert_in_batches(spans), configure_budget(1.5 * TURN_USD), 2000)
    assert (list_alerts(result), list_outcomes(applied)) == ([("stall", "c1")], ["aborted", "success"])


def test_root_span_that_ends_minutes_after_last_step_raises_no_stall():
    *calls, root = make_turns(2, 2)
    root["endTimeUnixNano"] = str(int(root["endTimeUnixNano"]) + 200 * 10**9)
    stages = InMemoryStages(PRICES, T0 + 5, 1)
    for spans, seconds in ((calls, 200), ([root], 900)):
        stages.produce_events(convert_in_batches(spans))
        stages.run_rounds(seconds, rounds=seconds // 10)
    assert (stages.read_output_records(), stages.get_tasks()["c1"].outcome) == ([], "success")


def test_next_prompt_of_person_resumes_halt_of_previous_run():
    spans = make_turns(3, 2) + make_turn(3, 600)
    result, _ = replay_task_events(convert_in_batches(spans), configure_budget(2.5 * TURN_USD), 700)
    assert [command.command for command in result.commands] == ["halt", "resume"]


def test_sub_agent_with_its_own_conversation_id_stays_in_task_of_its_trace():
    sub_agent = make_chat_span("sub", "t0", 1.5, 1.505, (400, 1), {"gen_ai.conversation.id": "c2"}, trace=f"{1:032x}")
    *calls, root = make_turn(0, 0)
    result, _ = replay_task_events(convert_in_batches([*calls, sub_agent, root]), PRICES)
    assert {key: task.cost_nano_usd for key, task in result.engine.tasks.tasks.rows.items()} == {"c1": 800_000_000}


def test_turn_that_raised_alert_before_its_id_arrived_keeps_trace_id():
    spans = make_turn(0, 0, carriers=("turn",), tools=("profile",) * 12)
    result, applied = replay_task_events(convert_in_batches(spans), PRICES, 1000)
    assert (list_alerts(result), list_outcomes(applied)) == ([("loop", f"{1:032x}")], ["success"])


def test_turn_that_client_has_started_under_trace_id_is_halted_under_that_id():
    trace_id = f"{1:032x}"
    events = [make_event("start", trace_id, 0), *convert_in_batches(make_turn(0, 0), batch_size=4)]
    result, _ = replay_task_events(events, configure_budget(0.5 * TURN_USD), 20)
    assert [command.scope for command in result.commands] == [{"root_id": trace_id}]


def test_polls_that_match_by_arguments_raise_no_loop_when_root_span_has_conversation_id():
    polls = [make_tool_span(f"t{n}", "turn", n, n + 0.5, '{"command": "status"}', "pending", "run") for n in range(30)]
    polling = [{"matchers": ['args.command="status"'], "allow": "10m"}]
    events = convert_in_batches([*polls, make_agent_span("turn", None, 0, 30, None, CONVERSATION)])
    result, applied = replay_task_events(events, PRICES | {"detectors": {"loop": {"polling": polling}}}, 100)
    assert (list_alerts(result), list_outcomes(applied)) == ([], ["success"])


def test_throttled_turns_with_id_on_root_span_are_not_halted():
    spans = []
    for n in range(25):
        fields = {"trace": f"{n + 1:032x}", "failure": "429 Too Many Requests"}
        spans += [
            make_chat_span("chat", "turn", 4 * n, 4 * n + 1, None, **fields),
            make_agent_span("turn", None, 4 * n, 4 * n + 1.1, None, CONVERSATION, **fields),
        ]
    detectors = {"loop": {"halt": True}}
    result, _ = replay_task_events(convert_in_batches(spans), PRICES | {"detectors": detectors}, 100)
    assert [alert.evidence["retrying"] for alert in result.get_firing("loop")] == [{"model": "house"}]
    assert result.commands == []


def test_steps_that_move_to_conversation_count_once_in_window_rule():
    rule = {"name": "calls", "matchers": ['action="profile"'], "over": "5m", "measure": "count", "above": 3}
    for count, expected in ((3, []), (4, ["calls"])):
        events = convert_in_batches(make_turns(count, 2, carriers=("turn",)))
        result, _ = replay_task_events(events, PRICES | {"rules": [rule]}, 100)
        assert [alert.name for alert in result.get_firing("calls")] == expected


def test_web_request_with_session_id_is_a_task_only_if_it_runs_an_agent():
    request = make_span("GET /", None, 0, 3, {"session.id": "s1"}, trace=f"{1:032x}")
    for turn, expected in (([], []), (make_turn(0, 0, carriers=(), parent="GET /"), ["s1"])):
        for spans in ([request, *turn], [*turn, request]):
            result, applied = replay_task_events(convert_in_batches(spans), PRICES, 20)
            assert (list(result.engine.tasks.tasks.rows), len(list_outcomes(applied))) == (expected, len(expected))


def test_turn_gap_of_zero_leaves_each_trace_a_task():
    config = PRICES | {"otlp": {"turn_gap": 0}}
    result, _ = replay_task_events(convert_in_batches(make_turns(3, 2), config=config), config)
    assert list(result.engine.tasks.tasks.rows) == [f"{n + 1:032x}" for n in range(3)]


def test_calls_that_client_reports_under_conversation_id_count_once_and_raise_no_loop():
    tools = [f"tool{n}" for n in range(12)]
    own_events = [
        make_event("start", "c1", 0),
        make_step("c1", 1, "model", model="house", input_tokens=400, output_tokens=1),
        *(make_step("c1", 1.5, tool, args={}, result="same") for tool in tools),
    ]
    result, _ = replay_task_events([*own_events, *convert_in_batches(make_turn(0, 0, tools=tools))], PRICES, 20)
    task = result.engine.tasks.tasks.rows["c1"]
    assert (list_alerts(result), task.step_count, task.cost_nano_usd, task.ended_at) == ([], 13, 400_000_000, 0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("carriers", ID_CARRIERS)
def test_turns_on_other_partitions_count_once_in_any_order_with_restarts(carriers, seed):
    rng, events = random.Random(seed), convert_in_batches(make_turns(12, 1.6, carriers=ID_CARRIERS[carriers])) * 2
    rng.shuffle(events)
    stages = InMemoryStages(configure_budget(12 * TURN_USD), T0 + 30, 4)
    stages.process_with_restarts(events, rng, batch_size=16)
    stages.run_rounds(30)
    assert {key: task.cost_nano_usd for key, task in stages.get_tasks().items()} == {"c1": 4_800_000_000}
    assert stages.read_daily_spend() == {"2026-03-02": 4.8}
    assert {record["name"] for record in stages.read_output_records()} == {"loop"}


def test_chat_in_backlog_is_not_halted_although_partitions_reorder_its_turns():
    stages = InMemoryStages(configure_budget(1.5 * TURN_USD), T0 + 2000, 4)
    stages.produce_events(convert_in_batches(make_turns(20, 60)))
    stages.run_rounds(600)
    assert (stages.read_output_records(), stages.read_daily_spend()) == ([], {"2026-03-02": 8})


def test_earlier_turn_between_spans_of_later_turn_raises_no_stall():
    *calls, root = make_turn(1, 1000)
    stages = InMemoryStages(PRICES, T0 + 1003, 1)
    stages.produce_events(convert_in_batches([*calls, *make_turn(0, 0), root]), backdated=True)
    stages.run_rounds(30)
    assert (stages.read_output_records(), stages.read_daily_spend()) == ([], {"2026-03-02": 0.8})


@pytest.mark.parametrize(("limit_usd", "expected"), [(0.75 * TURN_USD, ["halt"]), (1.5 * TURN_USD, [])])
def test_spend_that_moves_to_another_partition_neither_ends_nor_begins_a_breach(limit_usd, expected):
    budget = {"name": "day", "per": "day", "limit_usd": limit_usd, "action": "halt"}
    stages = InMemoryStages(PRICES | {"budgets": [budget]}, T0, 3)
    stages.run_rounds(60, rounds=3)
    *calls, root = convert_in_batches(make_turn(1, 60, carriers=("turn",)))
    stages.produce_events(calls)
    stages.run_rounds(2, rounds=4)
    source, target = (stages.stages[TaskStage, compute_partition(key, 3)] for key in (root["task_id"], "c1"))
    stages.now += 1
    stages.read_topic(source, stages.topics.tasks)  # its next flush is now due after the target's
    stages.produce_events([root])
    for elapsed_s in (0.001, 0.03):
        stages.now += elapsed_s
        for topic in source.input_partitions:
            stages.read_topic(source, topic)
    stages.read_topic(target, stages.topics.inputs["task"][2])
    for partition in range(3):
        stages.read_topic(stages.stages[FleetStage, partition], stages.topics.fleet)
    stages.run_rounds(20, rounds=10)
    assert [record["command"] for record in stages.read_output_records() if "command" in record] == expected
