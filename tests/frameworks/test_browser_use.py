"""browser-use in a real Chromium, on local pages."""

import asyncio
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from browser_use import Agent, Browser
from browser_use.llm.views import ChatInvokeCompletion

from haltwire.client import Halted
from haltwire.client.adapters.browser_use import run
from haltwire.schemas.events import dump_event
from tests.support.examples import assert_example_is_halted
from tests.support.programs import require_program, wait_until

PAGE = b"""<h1>Kettle</h1><input id="pw" type="password"><input id="note">
<button id="next" onclick="count.innerText++">Next</button><p>Page <b id="count">10</b></p>
<button id="dead">Show price</button>"""
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
DONE = {"done": {"text": "No price.", "success": True}}
FIND = {"find_elements": {"selector": "#price"}}


class ShopHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE)


@pytest.fixture
def shop_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), ShopHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/kettle"
        server.shutdown()


class ScriptedModel:
    """Returns the scripted actions in order. The script gives an element's HTML id as its `index`."""

    model = name = model_name = "claude-sonnet-4-5"
    provider = "scripted"
    _verified_api_keys = True

    def __init__(self, *script):
        self.script = list(script)
        self.browser = None
        self.prompts = []

    async def ainvoke(self, messages, output_format=None, **options):
        self.prompts.append("\n".join(message.text for message in messages))
        action = self.script.pop(0)
        ((name, args),) = (action() if callable(action) else action).items()
        if "index" in args:
            args = args | {"index": await self.browser.get_index_by_id(args["index"])}
        usage = {"prompt_tokens": 700, "prompt_cached_tokens": 600, "prompt_cache_creation_tokens": 300}
        usage |= {"completion_tokens": 50, "total_tokens": 150, "prompt_image_tokens": None}
        return ChatInvokeCompletion(completion=output_format(memory="", action=[{name: args}]), usage=usage)


def create_agent(url, model, **options):
    model.browser = Browser(
        executable_path=require_program("chromium"),
        headless=True,
        chromium_sandbox=os.geteuid() != 0,
        enable_default_extensions=False,
        args=OFFLINE_FLAGS,
    )
    options |= {"initial_actions": [{"navigate": {"url": url}}], "use_judge": False, "use_vision": False}
    return Agent("Find the price.", model, browser=model.browser, **options)


def test_actions_and_tokens_are_reported_without_secrets(client, memory, get_steps, shop_url):
    model = ScriptedModel(
        {"input": {"index": "pw", "text": "hunter2"}},
        {"input": {"index": "note", "text": "opensesame"}},
        *[{"click": {"index": "next"}}] * 2,
        *[{"navigate": {"url": shop_url}}, {"click": {"index": "dead"}}] * 2,
        DONE,
    )
    callback_calls = []

    async def main(task):
        agent = create_agent(
            shop_url,
            model,
            sensitive_data={"phrase": "opensesame"},
            register_new_step_callback=lambda *_: callback_calls.append(1),
        )
        return await run(agent, task)

    with client.task("price") as task:
        assert asyncio.run(main(task)).final_result() == "No price."

    calls = [step for step in get_steps() if step.action == "model"]
    assert [
        (call.model, call.input_tokens, call.cache_read_tokens, call.cache_write_tokens, call.output_tokens)
        for call in calls
    ] == [("claude-sonnet-4-5", 1000, 600, 300, 50)] * 9
    next_click, second_next_click, noop_click, second_noop_click = (
        step for step in get_steps() if step.action == "click"
    )
    assert (next_click.url, "[id=next]" in next_click.target) == (shop_url, True)
    assert next_click.sealed != second_next_click.sealed, "the page changed"
    assert noop_click.sealed == second_noop_click.sealed, "the reloaded page is identical"
    sent_bytes = b"".join(map(dump_event, memory.events))
    assert (b"hunter2" in sent_bytes, b"opensesame" in sent_bytes) == (False, False)
    assert (task.outcome, len(callback_calls)) == ("success", 9)


def test_halt_during_model_call_prevents_action(client, memory, get_steps, shop_url):
    model = ScriptedModel(FIND, lambda: memory.halt() and FIND, FIND, DONE)

    async def main(task):
        await run(create_agent(shop_url, model), task)

    with pytest.raises(Halted), client.task("price") as task:
        asyncio.run(main(task))
    assert [step.action for step in get_steps()] == ["navigate", "model", "find_elements", "model"]
    assert (task.outcome, model.browser.is_cdp_connected) == ("halted", False)


def test_shared_model_is_charged_once_and_unsuccessful_run_is_failed(client, get_steps, shop_url):
    model = ScriptedModel(lambda: 1 / 0, *[{"done": {"text": "No price.", "success": False}}] * 2)

    async def run_task(agent):
        async with client.task("price") as task:
            await run(agent, task)
        return task

    async def main():
        return await asyncio.gather(run_task(create_agent(shop_url, model)), run_task(create_agent(shop_url, model)))

    tasks = asyncio.run(main())
    assert sorted(step.task_id for step in get_steps() if step.input_tokens) == sorted(task.id for task in tasks)
    assert [task.outcome for task in tasks] == ["failed"] * 2
    (failure,) = (step for step in get_steps() if step.error)
    assert (failure.action, failure.model, "division" in failure.error) == ("model", "claude-sonnet-4-5", True)
    assert {step.provider for step in get_steps() if step.model} == {"scripted"}


def test_engine_halts_looping_example(engine):
    require_program("chromium")
    assert_example_is_halted(engine, "browser_use_agent.py")

    (end,) = wait_until(lambda: engine.read_records("agent.tasks", type="end"))
    (halt,) = engine.read_records("agent.control")
    (ack,) = engine.read_records("agent.tasks", type="ack")
    assert (end["outcome"], halt["scope"], ack["command_id"]) == ("halted", {"root_id": end["task_id"]}, halt["id"])
    assert 3 <= len(engine.read_records("agent.steps", action="find_elements")) < 100
    (alert,) = engine.read_records("agent.alerts", name="loop", status="firing")
    assert alert["labels"]["site"] == "127.0.0.1"


def test_nudge_reaches_next_model_call_only(client, memory, shop_url):
    model = ScriptedModel(lambda: memory.nudge("use the API") and FIND, FIND, DONE)
    with client.task("price") as task:
        asyncio.run(run(create_agent(shop_url, model), task))
    assert [prompt.count("use the API") for prompt in model.prompts] == [0, 1, 0]
