"""Each SDK's attributes, in JSON and protobuf."""

import random

import pytest

from tests.support.sdk_records import (
    CHAT,
    CLAUDE_LOGS,
    GENAI_TOKENS,
    LANGFUSE_CALL,
    MODEL_CALLS,
    OPENINFERENCE_CALL,
    TOOL,
    TOOL_CALLS,
    VERCEL_CALL,
    export_log,
    export_span,
)
from tests.support.spans import (
    convert_exports,
    make_agent_span,
    make_chat_span,
    make_scoped_export,
    make_span,
    make_tool_span,
    replay_task_events,
)


@pytest.mark.parametrize("sdk", MODEL_CALLS)
def test_model_call_has_inclusive_token_counts(sdk):
    (event,) = convert_exports([MODEL_CALLS[sdk]])
    fields = [event.get(name) for name in ("model", "input_tokens", "cache_read_tokens", "output_tokens", "cost_usd")]
    assert (event["span"]["role"], fields) == ("model", ["m", 1000, 600, 50, None])


@pytest.mark.parametrize("sdk", TOOL_CALLS)
def test_tool_call_has_arguments_and_result_without_envelope(sdk):
    (event,) = convert_exports([TOOL_CALLS[sdk]])
    assert (event["span"]["role"], event["action"], event["args"], event["result"]) == (
        "tool",
        "find",
        {"q": 1},
        "none",
    )


@pytest.mark.parametrize(("user_agent", "expected"), [("ai/5.0.9", 1100), ("ai/6.0.1", 1000)])
def test_vercel_version_decides_whether_input_includes_small_cache_count(user_agent, expected):
    usage = {
        "ai.usage.inputTokens": 1000,
        "ai.usage.cachedInputTokens": 100,
        "ai.request.headers.user-agent": user_agent,
    }
    (event,) = convert_exports([export_span("ai", VERCEL_CALL | usage | {"ai.model.provider": "anthropic.messages"})])
    assert event["input_tokens"] == expected


@pytest.mark.parametrize(
    ("scope", "attributes", "expected"),
    [
        (
            "app",
            {"openai.request.service_tier": "priority", "openai.response.service_tier": "default"},
            {"service_tier": None},
        ),
        ("app", {"openai.response.service_tier": "flex"}, {"service_tier": "flex"}),
        ("app", {"gen_ai.usage.details.web_search_requests": 8}, {"usage_details": {"web_searches": 8}}),
        ("app", {"gen_ai.system": "openai", "server.address": "api.groq.com"}, {"provider": "groq"}),
        ("app", {"gen_ai.system": "openai", "server.address": "gpu", "server.port": 11434}, {"provider": "ollama"}),
        ("litellm", {"litellm.cost.total": 0.25}, {"cost_usd": 0.25}),
        ("litellm", {"litellm.cache_hit": True}, {"cost_usd": 0}),
        ("any_agent", {"gen_ai.usage.input_cost": 0.25, "gen_ai.usage.output_cost": 0.5}, {"cost_usd": 0.75}),
        ("", LANGFUSE_CALL | {"langfuse.observation.cost_details": '{"input": 1, "output": 2}'}, {"cost_usd": 3}),
    ],
)
def test_model_call_has_pricing_fields(scope, attributes, expected):
    (event,) = convert_exports([export_span(scope, CHAT | GENAI_TOKENS | attributes)])
    assert {name: event.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    "export",
    [
        export_span("langsmith", CHAT | {"langsmith.span.kind": "prompt"}),
        export_span("openinference.instrumentation.llama_index", OPENINFERENCE_CALL, "OpenAI._prepare_chat_with_tools"),
        export_span("gcp.vertex.agent", TOOL | {"gen_ai.tool.name": "(merged tools)"}),
        export_span("codex_exec", GENAI_TOKENS),
        export_log("codex_otel", "codex.api_request", {"http.response.status_code": 200}),
        export_log("gemini-cli", "gen_ai.client.inference.operation.details", CHAT | GENAI_TOKENS),
        export_log(CLAUDE_LOGS, "tool_decision", {"decision": "accept", "tool_use_id": "7"}),
        export_log("app", "user signed in", GENAI_TOKENS),
    ],
)
def test_record_that_resembles_a_call_is_no_step(export):
    assert [event for event in convert_exports([export]) if event["type"] == "step"] == []


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("tool_operation", "expected"), [("framework", 3300), ("execute_tool", 6400)])
def test_spring_ai_usage_is_a_running_total_only_in_version_1(tool_operation, expected, seed):
    tool = {"gen_ai.operation.name": tool_operation, "spring.ai.kind": "tool_call"}
    spans = [
        make_chat_span(f"c{n}", "run", 2 * n, 2 * n + 1, (tokens, 10 * n))
        for n, tokens in enumerate((1000, 2100, 3300))
    ]
    spans += [make_span(f"t{n}", "run", 2 * n + 1, 2 * n + 2, tool) for n in range(2)]
    events = convert_exports([make_scoped_export("org.springframework.boot", spans)])
    random.Random(seed).shuffle(events)
    assert replay_task_events(events)[0].summary.input_tokens == expected


@pytest.mark.parametrize(("has_tool_call", "expected_usd"), [(True, 0.75), (False, 1.5)])
def test_mastra_generation_has_long_context_price_only_if_it_is_one_call(has_tool_call, expected_usd):
    attributes = {"mastra.span.type": "model_generation", "gen_ai.request.model": "claude-sonnet-4-5"}
    spans = [make_chat_span("generation", "run", 0, 9, (250_000, 0), attributes)]
    spans += [make_tool_span("t", "generation", 3, 4, "{}")] * has_tool_call
    result, _ = replay_task_events(convert_exports([make_scoped_export("@mastra/core", spans)]))
    assert sum(result.summary.spend_usd.values()) == expected_usd


def test_strands_0_1_tool_span_has_arguments_and_result():
    attributes = {"tool.name": "find", "tool.parameters": '{"q": 1}', "tool.result": "none"}
    (event,) = convert_exports([export_span("strands-agents", attributes, "Tool: find")])
    assert (event["type"], event["action"], event["args"], event["result"]) == ("step", "find", {"q": 1}, "none")


@pytest.mark.parametrize(
    ("scope", "metered_count", "expected_tokens", "expected_alerts"),
    [("app", 0, 500, []), ("app", 2, 500, []), ("app", 5, 500, []), ("strands", 2, 200, ["telemetry_gap"])],
)
def test_agent_total_covers_calls_without_usage_unless_it_accumulates(
    scope, metered_count, expected_tokens, expected_alerts
):
    spans = [make_chat_span(f"c{n}", "run", n, n + 0.5, (100, 10) if n < metered_count else None) for n in range(5)]
    spans.append(make_agent_span("run", None, 0, 6, (500, 50)))
    config = {"prices": {"house": {"input": 1, "output": 1}}}
    result, _ = replay_task_events(convert_exports([make_scoped_export(scope, spans)]), config)
    assert result.summary.input_tokens == expected_tokens
    assert [alert.name for alert in result.get_firing()] == expected_alerts


@pytest.mark.parametrize(
    ("scope", "attributes", "expected_usd"),
    [
        ("app", {"gen_ai.usage.cost": 0}, 0.1),
        ("app", {"llm.cost.total": 0.0}, 0.1),
        ("app", {"gen_ai.usage.cost": 0.5}, 0.5),
        ("litellm", {"litellm.cache_hit": True}, 0),
        ("langfuse-sdk", {"langfuse.observation.cost_details": '{"total": 0}'}, 0),
    ],
)
def test_stated_cost_of_zero_is_ignored_unless_call_is_known_to_be_free(scope, attributes, expected_usd):
    events = convert_exports([make_scoped_export(scope, [make_chat_span("c", "run", 0, 1, attributes=attributes)])])
    result, _ = replay_task_events(events, {"prices": {"house": {"input": 1000, "output": 0}}})
    assert sum(result.summary.spend_usd.values()) == expected_usd


@pytest.mark.parametrize(
    ("scope", "attributes"),
    [
        ("langsmith", {"langsmith.span.kind": "tool", "gen_ai.prompt": "{}", "gen_ai.completion": "{}"}),
        ("semantic_kernel.functions.kernel_function", {}),
    ],
)
def test_tool_span_with_hidden_content_is_a_call_without_arguments(scope, attributes):
    (event,) = convert_exports([export_span(scope, attributes)])
    assert (event["span"]["role"], event["span"]["missing_content"]) == ("tool", "all")


@pytest.mark.parametrize(
    ("scope", "key", "value", "expected_id"),
    [
        ("gen_ai", "ai.telemetry.metadata.sessionId", "c1", "c1"),
        ("gen_ai", "ai.settings.context.conversationId", "c1", "c1"),
        ("langsmith", "langsmith.metadata.thread_id", "c1", "c1"),
        ("traceloop.tracer", "traceloop.association.properties.thread_id", "c1", "c1"),
        ("gcp.vertex.agent", "gcp.vertex.agent.session_id", "c1", "c1"),
        ("@mastra/otel-exporter", "mastra.metadata.threadId", "c1", "c1"),
        ("org.springframework.boot", "spring.ai.chat.client.conversation.id", "c1", "c1"),
        ("org.springframework.boot", "spring.ai.chat.client.conversation.id", "default", None),
    ],
)
def test_conversation_id_is_read_under_each_sdk_key(scope, key, value, expected_id):
    (event,) = convert_exports([export_span(scope, CHAT | {key: value})])
    assert event["span"].get("conversation_id") == expected_id


@pytest.mark.parametrize(("failed_index", "expected"), [(0, "success"), (1, "failed")])
def test_vercel_stream_fails_only_if_its_last_model_call_fails(failed_index, expected):
    spans = [
        make_span(f"c{n}", "run", n, n + 1, VERCEL_CALL, failure="429" if n == failed_index else None) for n in range(2)
    ]
    spans.append(make_span("run", None, 0, 3, {"ai.operationId": "ai.streamText"}))
    _, applied = replay_task_events(convert_exports([make_scoped_export("ai", spans)]))
    assert applied[-1].outcome == expected


def test_openllmetry_workflow_with_ok_status_fails_with_its_openai_agent():
    workflow = make_span("Agent Workflow", None, 0, 3, {"traceloop.span.kind": "workflow"}, status={"code": 1})
    spans = [make_agent_span("shopper", "Agent Workflow", 0, 2, failure="Error in agent run"), workflow]
    export = make_scoped_export("opentelemetry.instrumentation.openai_agents", spans)
    assert replay_task_events(convert_exports([export]))[1][-1].outcome == "failed"
