import asyncio
from itertools import count
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware
from langchain.tools import ToolRuntime
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from haltwire.client import Halted
from haltwire.client.adapters.langchain import Reporter

USAGE = {"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050}


class FakeModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def build_response(calls=(), **details):
    usage = USAGE | {"input_token_details": details}
    return AIMessage("…", tool_calls=list(calls), usage_metadata=usage, response_metadata={"model_name": "gpt-4o"})


def build_agent(tool, call_count):
    calls = [
        build_response([{"name": "find", "args": {"selector": "#price"}, "id": f"call-{index}"}])
        for index in range(call_count)
    ]
    tool = StructuredTool.from_function(tool, name="find", description="Read.", handle_tool_error=True)
    return create_agent(FakeModel(messages=iter([*calls, build_response()])), [tool])


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    def invoke(runnable, task, inputs=None):
        arguments = inputs or {"messages": "Price?"}, {"callbacks": [Reporter(task)]}
        return runnable.invoke(*arguments) if request.param == "sync" else asyncio.run(runnable.ainvoke(*arguments))

    return invoke


def test_model_and_tool_calls_are_reported_as_steps(client, get_steps, invoke):
    def find(selector: str):
        return "$25"

    with client.task("price") as task:
        invoke(build_agent(find, 1), task)
    model_step, tool_step, _ = get_steps()
    assert (model_step.action, model_step.model, model_step.input_tokens, model_step.output_tokens) == (
        "model",
        "gpt-4o",
        1000,
        50,
    )
    assert (tool_step.action, tool_step.args, tool_step.result, tool_step.error) == (
        "find",
        {"selector": "#price"},
        "$25",
        None,
    )
    assert model_step.duration_s > 0 < tool_step.duration_s
    assert task.outcome == "success"


def test_halt_stops_run_before_next_model_call(client, memory, get_steps, invoke):
    def find(selector: str):
        memory.halt()

    with pytest.raises(Halted), client.task("price") as task:
        invoke(build_agent(find, 5), task)
    assert ([step.action for step in get_steps()], task.outcome) == (["model", "find"], "halted")


def test_halt_stops_graph_without_model_or_tool(client, memory, invoke):
    class State(TypedDict):
        turn: int

    turns = count(1)

    def repeat_node(state):
        if next(turns) == 3:
            memory.halt()

    graph = (
        StateGraph(State)
        .add_node(repeat_node)
        .add_edge(START, "repeat_node")
        .add_edge("repeat_node", "repeat_node")
        .compile()
    )
    with pytest.raises(Halted), client.task("price") as task:
        invoke(graph, task, {"turn": 0})
    assert next(turns) == 4


def test_handled_and_unhandled_tool_errors_are_reported(client, get_steps, invoke):
    errors = [ValueError("crashed"), ToolException("not found")]

    def find(selector: str):
        raise errors.pop()

    with pytest.raises(ValueError, match="crashed"), client.task("price") as task:
        invoke(build_agent(find, 2), task)
    assert [step.error for step in get_steps() if step.action == "find"] == [True, "ValueError: crashed"]
    assert task.outcome == "failed"


def test_tool_call_ids_do_not_affect_fingerprint(client, get_steps, invoke):
    def find(selector: str, runtime: ToolRuntime):
        return Command(update={"messages": [ToolMessage("nothing", tool_call_id=runtime.tool_call_id)]})

    with client.task("price") as task:
        invoke(build_agent(find, 2), task)
    first, second = (step for step in get_steps() if step.action == "find")
    assert first.sealed == second.sealed


@pytest.mark.parametrize(
    "details",
    [
        {"cache_read": 600, "cache_creation": 300},
        {"cache_read": 600, "cache_creation": 0, "ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
        {"priority_cache_read": 600, "priority": 400, "cache_creation": 300},
    ],
)
def test_cache_read_and_write_tokens_are_reported_separately(client, get_steps, invoke, details):
    with client.task("price") as task:
        invoke(FakeModel(messages=iter([build_response(**details)])), task, "Price?")
    assert [(step.input_tokens, step.cache_read_tokens, step.cache_write_tokens) for step in get_steps()] == [
        (1000, 600, 300)
    ]


def test_locally_cached_response_reports_no_tokens(client, get_steps, invoke):
    model = FakeModel(messages=iter([build_response()]), cache=InMemoryCache())
    with client.task("price") as task:
        invoke(model, task, "Price?")
        invoke(model, task, "Price?")
    assert [step.input_tokens for step in get_steps()] == [1000, None]


def test_model_step_has_provider_response_id_and_whole_usage(client, get_steps, invoke):
    message = build_response(cache_creation=0, ephemeral_1h_input_tokens=200)
    raw_usage = {"input_tokens": 800, "server_tool_use": {"web_search_requests": 2}, "service_tier": "priority"}
    message.response_metadata |= {"id": "msg_1", "usage": raw_usage}
    with client.task("price") as task:
        invoke(FakeModel(messages=iter([message])), task, "Price?")
    (step,) = get_steps()
    assert (step.provider, step.response_id, step.service_tier) == ("fakemodel", "msg_1", "priority")
    assert (step.input_tokens, step.usage_details) == (1000, {"cache_write_1h_tokens": 200, "web_searches": 2})


@pytest.mark.parametrize(("failure_count", "expected_outcome"), [(20, "success"), (21, "failed")])
def test_failed_model_calls_are_steps_and_fail_task_unless_retry_succeeds(
    client, get_steps, invoke, failure_count, expected_outcome
):
    attempts = count(1)

    def generate_response():
        if next(attempts) <= failure_count:
            raise RuntimeError("429")
        return build_response()

    retry = ModelRetryMiddleware(max_retries=20, initial_delay=0)
    with client.task("price") as task:
        invoke(create_agent(FakeModel(messages=iter(generate_response, None)), middleware=[retry]), task)
    assert [step.error for step in get_steps()] == ["RuntimeError: 429"] * failure_count + [None] * (21 - failure_count)
    assert task.outcome == expected_outcome


@pytest.mark.parametrize(
    "result", ["$25", [{"type": "text", "text": "$25"}], [{"type": "image", "url": "http://a.example"}]]
)
def test_nudge_reaches_next_model_call_only_and_leaves_graph_state_unchanged(
    client, memory, invoke, monkeypatch, result
):
    def find(selector: str):
        if len(prompts) == 1:
            memory.nudge("use the API")
        return result

    def record_prompt(self, messages, *args, **options):
        prompts.append(str(messages))
        return generate(self, messages, *args, **options)

    prompts, generate = [], GenericFakeChatModel._generate
    monkeypatch.setattr(FakeModel, "_generate", record_prompt)
    with client.task("price") as task:
        state = invoke(build_agent(find, 2), task)
    assert [prompt.count("use the API") for prompt in prompts] == [0, 1, 0]
    assert "use the API" not in str(state)


@pytest.mark.parametrize("is_async", [False, True])
def test_interrupt_is_reported_as_wait_that_resume_ends(client, memory, is_async):
    graph = (
        StateGraph(dict).add_node("approve", lambda state: {"answer": interrupt("Refund?")}).add_edge(START, "approve")
    )
    graph = graph.compile(InMemorySaver())
    with client.task("refund") as task:
        config = {"callbacks": [Reporter(task)], "configurable": {"thread_id": task.id}}
        for inputs in ({"answer": None}, Command(resume="yes")):
            asyncio.run(graph.ainvoke(inputs, config)) if is_async else graph.invoke(inputs, config)
    waits = [(event.reason, event.timeout_s) for event in memory.events if event.type == "wait"]
    assert waits == [("interrupt", None), (None, 0)]
