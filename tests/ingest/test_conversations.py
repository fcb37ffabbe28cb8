"""Tasks that span many traces and log records, and tasks that both send events and export spans."""

import json
import random

import pytest

from tests.support.events import T0, make_end, make_event, make_step
from tests.support.sdk_records import (
    CLAUDE_LOGS,
    CLAUDE_SPANS,
    CLAUDE_TOKENS,
    CODEX_TOKENS,
    GEMINI_TOKENS,
    make_gemini_tool_attributes,
)
from tests.support.spans import (
    convert_exports,
    make_agent_span,
    make_chat_span,
    make_log,
    make_scoped_export,
    make_span,
    make_tool_span,
    replay_task_events,
)
from tests.support.stages import InMemoryStages

SESSION = {"session.id": "s1"}
PRICES = {"prices": {name: {"input": 1000, "output": 0, "cache_read": 0} for name in ("m", "house")}}
CALL_USD = 0.4
TASK_BUDGET = {"name": "task", "per": "task", "limit_usd": 1.5 * CALL_USD}


def make_claude_exports(count, at=0, tool=None):
    logs, spans = [], []
    for n in range(count):
        time, trace = at + 2 * n, f"{at + n + 1:032x}"
        call = SESSION | {"tool_name": "Bash", "tool_use_id": f"toolu_{time}"} | (tool or {})
        logs += [
            make_log("api_request", time + 1, SESSION | CLAUDE_TOKENS),
            make_log("tool_result", time + 2, call | {"tool_input": '{"command": "ls"}'}),
        ]
        spans += [
            make_span("claude_code.llm_request", "turn", time, time + 1, SESSION | CLAUDE_TOKENS, trace=trace),
            make_span("claude_code.tool", "turn", time + 1, time + 2, call | {"full_command": "ls"}, trace=trace),
        ]
    return [make_scoped_export(CLAUDE_LOGS, logs), make_scoped_export(CLAUDE_SPANS, spans)]


def make_gemini_exports(count, tokens=GEMINI_TOKENS):
    logs, spans = [], []
    for n in range(count):
        usage = {"gen_ai.operation.name": "llm_call", "gen_ai.request.model": "m"} | SESSION
        logs += [
            make_log("gemini_cli.api_response", 0.2 * n + 0.1, SESSION | tokens),
            make_log(
                "gemini_cli.tool_call", 0.2 * n + 0.2, SESSION | {"function_name": "find", "function_args": '{"q": 1}'}
            ),
        ]
        spans += [
            make_chat_span("llm_call", None, 0.2 * n, 0.2 * n + 0.1, (1000, 30), usage, trace=f"{n + 1:032x}"),
            make_span(
                "tool_call",
                "schedule",
                0.2 * n + 0.1,
                0.2 * n + 0.2,
                SESSION | make_gemini_tool_attributes(n),
                trace=f"{n + 99:032x}",
            ),
        ]
    return [make_scoped_export("gemini-cli", logs), make_scoped_export("gemini-cli", spans)]


def list_alert_names(result):
    return sorted(alert.name for alert in result.get_firing())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("make_exports", [make_claude_exports, make_gemini_exports])
def test_logs_and_spans_of_one_session_count_once_in_any_order_with_restarts(make_exports, seed):
    rng, events = random.Random(seed), convert_exports(make_exports(12)) * 2
    rng.shuffle(events)
    stages = InMemoryStages(
        PRICES | {"budgets": [{"name": "task", "per": "task", "limit_usd": 12 * CALL_USD}]}, T0 + 30
    )
    for start in range(0, len(events), 20):
        stages.produce_events(events[start : start + 20])
        stages.run_rounds(0.3, rounds=3)
        for key in stages.stages:
            stages.save_checkpoint(key)
            stages.restart_stage(key)
    stages.run_rounds(30)
    ((task_id, task),) = stages.get_tasks().items()
    assert (task_id, task.step_count, task.cost_nano_usd) == ("s1", 24, 4_800_000_000)
    assert [record["name"] for record in stages.read_output_records()] == ["loop"]


@pytest.mark.parametrize("log_time", [None, 1, 100])
def test_codex_turn_total_counts_only_without_logs(log_time):
    turn = {"thread.id": "s1", "model": "m", "codex.turn.token_usage.input_tokens": 1000}
    exports = [make_scoped_export("codex_exec", [make_span("session_task.turn", "session", 0, 2, turn)])]
    if log_time:
        log = make_log("codex.sse_event", log_time, CODEX_TOKENS | {"conversation.id": "s1"})
        exports.append(make_scoped_export("codex_otel", [log]))
    for order in (exports, exports[::-1]):
        assert replay_task_events(convert_exports(order), PRICES)[0].summary.input_tokens == 1000


def test_conversation_with_long_pauses_is_one_run_with_one_budget_and_no_stall():
    events = convert_exports([make_claude_exports(1, at)[0] for at in (0, 7200, 14_400)])
    config = PRICES | {"budgets": [{"name": "task", "per": "task", "limit_usd": 1}]}
    result, applied = replay_task_events(events, config, until=50_000)
    assert [command.scope for command in result.commands] == [{"root_id": "s1"}]
    assert list_alert_names(result) == ["budget_exceeded"]
    assert [event.type for event in applied if event.type in ("start", "end")] == ["start", "end"]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_session_that_a_framework_also_traces_remains_one_run(is_reversed):
    exports = [
        make_scoped_export("app", [make_agent_span("query", None, 0, 2, None, SESSION)]),
        make_claude_exports(1)[0],
    ]
    exports = [*(exports[::-1] if is_reversed else exports), make_claude_exports(1, 600)[0]]
    result, _ = replay_task_events(convert_exports(exports), PRICES | {"budgets": [TASK_BUDGET]}, until=700)
    assert [command.scope for command in result.commands] == [{"root_id": "s1"}]


def test_pause_between_turns_in_a_backlog_raises_no_stall():
    stages = InMemoryStages(PRICES, T0 + 8000)
    stages.produce_events(convert_exports([make_claude_exports(1, at)[0] for at in (0, 7200)]))
    stages.run_rounds(3600)
    assert (stages.get_tasks()["s1"].step_count, stages.read_output_records()) == (4, [])


def test_call_repeated_after_each_user_prompt_raises_no_loop():
    exports = [make_claude_exports(1, at)[0] for at in range(0, 200, 10)]
    prompts = make_scoped_export(CLAUDE_LOGS, [make_log("user_prompt", at, SESSION) for at in range(0, 200, 10)])
    events = sorted(convert_exports([*exports, prompts]), key=lambda event: event["time"])
    assert list_alert_names(replay_task_events(events, PRICES)[0]) == []


def test_edits_without_arguments_between_equal_commands_raise_no_loop():
    calls = [{"tool_name": "Edit", "file_path": "a.py"}, {"tool_name": "Bash", "full_command": "make test"}] * 12
    spans = [
        make_span(
            "claude_code.tool", "turn", n / 10, n / 10, SESSION | call | {"tool_use_id": n}, trace=f"{n + 1:032x}"
        )
        for n, call in enumerate(calls)
    ]
    result, _ = replay_task_events(convert_exports([make_scoped_export(CLAUDE_SPANS, spans)]))
    assert list_alert_names(result) == ["telemetry_gap"]


def test_tool_call_from_hook_and_telemetry_is_one_step_and_keeps_hook_labels():
    hook_events = [make_event("start", "s1", 0, task_type="review"), make_step("s1", 1, "Bash", id="toolu_0")]
    result, applied = replay_task_events([*hook_events, *convert_exports(make_claude_exports(1))], PRICES)
    assert [event.action for event in applied if event.type in ("step", "end")] == ["Bash", "chat"]
    assert result.engine.tasks.tasks.rows["s1"].task_type == "review"


def test_spans_with_task_id_on_resource_join_ended_task_without_new_run():
    resource = {"haltwire.task_id": "job", "haltwire.root_id": "batch", "haltwire.label.team": "a"}
    spans = [make_chat_span("c", "run", 1, 2, (1000, 0)), make_agent_span("run", None, 0, 3, failure="boom")]
    own_events = [make_event("start", "job", 0, root_id="batch"), make_end("job", 2.5, root_id="batch")]
    result, _ = replay_task_events(
        [*own_events, *convert_exports([make_scoped_export("app", spans, resource)])], PRICES
    )
    tasks = result.engine.tasks.tasks.rows
    assert (set(tasks), tasks["batch"].cost_nano_usd) == ({"job", "batch"}, 10**9)
    assert (tasks["job"].outcome, tasks["job"].run_number, tasks["job"].labels["team"]) == ("success", 0, "a")


def test_joined_task_that_goes_silent_raises_stall():
    spans = make_scoped_export("app", [make_chat_span("c", "run", 1, 2)], {"haltwire.task_id": "job"})
    result, _ = replay_task_events([make_event("start", "job", 0), *convert_exports([spans])], PRICES, until=3600)
    assert list_alert_names(result) == ["stall"]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_gemini_tool_tokens_are_charged_once_as_input(is_reversed):
    exports = make_gemini_exports(2, GEMINI_TOKENS | {"tool_token_count": 500})
    result, _ = replay_task_events(convert_exports(exports[::-1] if is_reversed else exports), PRICES, until=60)
    assert (result.summary.input_tokens, result.summary.output_tokens) == (3000, 100)


@pytest.mark.parametrize("output_tokens", [None, 0])
@pytest.mark.parametrize(
    ("scope", "attributes", "usage_key", "input_key", "output_key"),
    [
        (
            "langfuse-sdk",
            {"langfuse.observation.type": "generation"},
            "langfuse.observation.usage_details",
            "input",
            "output",
        ),
        (
            "langsmith",
            {"langsmith.span.kind": "llm"},
            "langsmith.metadata.usage_metadata",
            "input_tokens",
            "output_tokens",
        ),
    ],
)
def test_usage_object_without_output_count_leaves_it_unknown(
    scope, attributes, usage_key, input_key, output_key, output_tokens
):
    usage = {input_key: 100} | ({} if output_tokens is None else {output_key: output_tokens})
    span = make_span("call", "run", attributes=attributes | {usage_key: json.dumps(usage)})
    [event] = convert_exports([make_scoped_export(scope, [span])])
    assert (event["input_tokens"], event.get("output_tokens")) == (100, output_tokens)


def test_claude_code_command_repeated_in_each_interaction_raises_no_loop_without_logs():
    spans, call = [], SESSION | {"tool_name": "Bash", "full_command": "git status"}
    for n in range(20):
        trace = f"{n + 1:032x}"
        spans += [
            make_span("claude_code.tool", "claude_code.interaction", 9 * n, 9 * n + 1, call, trace=trace),
            make_span("claude_code.interaction", None, 9 * n, 9 * n + 2, SESSION, trace=trace),
        ]
    result, _ = replay_task_events(convert_exports([make_scoped_export(CLAUDE_SPANS, spans)]))
    assert list_alert_names(result) == []


@pytest.mark.parametrize(
    ("scope", "prompt_event", "tool_event", "attributes"),
    [
        (CLAUDE_LOGS, "user_prompt", "tool_result", {"tool_name": "Bash", "tool_result_size_bytes": 9}),
        ("gemini-cli", "gemini_cli.user_prompt", "gemini_cli.tool_call", {"function_name": "ls", "content_length": 9}),
    ],
)
def test_tool_logs_without_arguments_after_user_prompt_raise_telemetry_gap(scope, prompt_event, tool_event, attributes):
    logs = [make_log(prompt_event, 0, SESSION), *(make_log(tool_event, n, SESSION | attributes) for n in range(1, 6))]
    result, _ = replay_task_events(convert_exports([make_scoped_export(scope, logs)]))
    assert list_alert_names(result) == ["telemetry_gap"]


@pytest.mark.parametrize(("has_agent_span", "expected_alerts"), [(False, []), (True, ["step_anomaly"])])
def test_model_call_outside_an_agent_run_is_no_sample_for_the_step_median(has_agent_span, expected_alerts):
    spans = []
    for n in range(150):
        trace, parent = f"{n + 1:032x}", "run" if has_agent_span else None
        spans.append(make_chat_span("chat", parent, n, n + 0.5, trace=trace))
        spans += [make_agent_span("run", None, n, n + 0.6, trace=trace)] * has_agent_span
    spans += [make_tool_span(f"t{n}", "run", 200 + n, 201 + n, f'{{"page": {n}}}', f"rows {n}") for n in range(60)]
    spans.append(make_agent_span("run", None, 200, 261))
    result, _ = replay_task_events(convert_exports([make_scoped_export("app", spans)]), PRICES)
    assert list_alert_names(result) == expected_alerts
