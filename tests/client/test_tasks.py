"""Tasks, outcomes, commands and caps, against the in-memory engine."""

import asyncio
import pickle
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from haltwire.client import CapReached, Client, Drained, Halted, Memory
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Command, to_datetime


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def client(memory):
    with Client(memory, agent="pricer", labels={"team": "shop"}) as client:
        yield client


def filter_events(memory, event_type):
    return [event for event in memory.events if event.type == event_type]


def test_task_sends_start_steps_end_and_verdict(memory):
    times = iter(range(1000, 2000))
    with Client(memory, agent="pricer", labels={"team": "shop"}, clock=lambda: next(times)) as client:
        with client.task("price", id=7, labels={"version": 2}) as task:
            task.step("click", target="#buy", args={"button": "left"}, result="done", goal=True, items=0)
            task.step("model", model="gpt-4o", input_tokens=100, output_tokens=5)
        task.verdict(False, source="orders")

    _, step, usage, end, verdict = memory.events
    assert [event.type for event in memory.events] == ["start", "step", "step", "end", "verdict"]
    assert (step.action, step.target, step.args, step.result) == ("click", "#buy", {"button": "left"}, "done")
    assert (step.goal, step.items, usage.input_tokens, end.outcome, verdict.ok) == (True, 0, 100, "success", False)
    assert end.duration_s > 0
    assert len({event.id for event in memory.events}) == 5
    assert [event.time for event in memory.events] == sorted({event.time for event in memory.events})
    # Steps and starts use different topics, so every event must carry the task's identity.
    for event in memory.events:
        assert (event.task_id, event.root_id, event.task_type, event.agent) == ("7", "7", "price", "pricer")
        assert event.labels == {"team": "shop", "version": "2"}


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError("no"), "failed"),
        (TimeoutError(), "timeout"),
        (httpx.ReadTimeout("slow"), "timeout"),
        (KeyboardInterrupt(), "aborted"),
        (asyncio.CancelledError(), "aborted"),
        (Halted("from a sub-task"), "halted"),
        (ExceptionGroup("sub-tasks", [ValueError(), Halted("stop")]), "halted"),
    ],
)
def test_exception_propagates_and_sets_outcome(client, memory, error, outcome):
    with pytest.raises(type(error)), client.task("price"):
        raise error
    (end,) = filter_events(memory, "end")
    assert end.outcome == outcome
    assert end.error.startswith(type(error).__name__)


def test_only_first_end_is_reported_and_can_add_labels(client, memory):
    with client.task("price") as task:
        task.end("degraded", items=3, labels={"score": 0.5})
    (end,) = filter_events(memory, "end")
    assert (end.outcome, end.items, end.labels) == ("degraded", 3, {"team": "shop", "score": "0.5"})


def test_close_aborts_running_tasks(client, memory):
    client.task("price").start()
    client.close()
    assert [end.outcome for end in filter_events(memory, "end")] == ["aborted"]
    with pytest.raises(HaltwireError, match="closed"):
        client.task("price").start()


def test_halt_raises_after_next_step_is_reported(client, memory):
    with pytest.raises(Halted, match="issued in memory") as raised, client.task("price") as task:
        task.step("look")
        command = memory.halt(root_id=task.id)
        task.step("look", cost_usd=0.5)
    assert pickle.loads(pickle.dumps(raised.value)).command == command
    assert [event.type for event in memory.events] == ["start", "step", "step", "ack", "end"]
    assert (memory.events[2].cost_usd, memory.events[3].command_id, task.outcome) == (0.5, command.id, "halted")


def test_suppressed_halt_raises_again_is_acknowledged_once_and_ends_as_halted(client, memory):
    with client.task("price") as task:
        memory.halt()
        for _ in range(3):
            with pytest.raises(Halted):
                task.step("look")
    assert (len(filter_events(memory, "ack")), task.outcome) == (1, "halted")


def test_task_can_succeed_after_halt_is_resumed(client, memory):
    with client.task("price") as task:
        command = memory.halt()
        with suppress(Halted):
            task.check()
        memory.resume(command)
        task.step("look")
    assert task.outcome == "success"


def test_drain_rejects_only_new_root_tasks(client, memory):
    with client.task("price") as running:
        command = memory.drain(team="shop")
        running.step("look")
        with running.subtask("lookup"), client.task("remote", root_id=running.id):
            pass
        for _ in range(2):
            with pytest.raises(Drained):
                client.task("price", id="refused").start()
        with client.task("price", labels={"team": "other"}):
            pass
    assert [end.outcome for end in filter_events(memory, "end")] == ["success"] * 4
    assert "refused" not in {event.task_id for event in memory.events}
    assert [(ack.command_id, ack.agent) for ack in filter_events(memory, "ack")] == [(command.id, "pricer")] * 2


def test_resuming_one_command_leaves_other_active(client, memory):
    drain, halt = memory.drain(), memory.halt(agent="pricer")
    with pytest.raises(Halted):
        client.task("price").start()
    memory.resume(halt)
    with pytest.raises(Drained):
        client.task("price").start()
    memory.resume(drain)
    client.task("price").start()


def test_expired_halt_allows_start(memory):
    now = 100
    client = Client(memory, clock=lambda: now)
    memory.commands.add_command(
        Command(command="halt", id="h", scope={}, time=to_datetime(90), reason="", expires_at=to_datetime(110))
    )
    with pytest.raises(Halted):
        client.task("price").start()
    now = 110
    with client.task("price") as task:
        task.step("look")


def test_subtask_inherits_labels_and_root_halt(client, memory):
    with client.task("price", labels={"channel": "web"}) as root:
        leaf = root.subtask("search").start().subtask("fetch", labels={"team": "infra"}).start()
        assert (memory.events[-1].root_id, memory.events[-1].labels) == (root.id, {"team": "infra", "channel": "web"})
        memory.halt(root_id=root.id)
        with pytest.raises(Halted):
            leaf.step("get")
        with pytest.raises(Halted):
            root.subtask("another").start()


def test_site_halt_matches_latest_url(client, memory):
    memory.halt(site="shop.example")
    with pytest.raises(Halted):
        client.task("price", url="https://shop.example/kettle").start()
    with client.task("price") as task:
        task.step("open", url="https://other.example/")
        task.step("open", url="http://[broken")
        with pytest.raises(Halted):
            task.step("open", url="https://SHOP.example:8443/kettle")


@pytest.mark.parametrize(
    ("cap", "usage", "step_count"),
    [
        ({"max_steps": 4}, {}, 4),
        ({"max_steps": 0}, {}, 0),
        ({"max_tokens": 250}, {"input_tokens": 90, "output_tokens": 10}, 3),
        ({"max_usd": 1}, {"cost_usd": 0.1}, 10),
        ({"max_usd": 0.01}, {"model": "gpt-4o", "input_tokens": 1000, "output_tokens": 100}, 3),
        ({"max_usd": 10}, {"model": "unknown-model", "input_tokens": 1_000_000}, 2),
    ],
)
def test_cap_applies_to_task_tree_and_stops_before_next_call(client, memory, cap, usage, step_count):
    task = client.task("price", **cap)
    with pytest.raises(CapReached, match=next(iter(cap))), task:
        for _ in range(100):
            with task.subtask("lookup") as lookup:
                lookup.step("ask", **usage)
    assert len(filter_events(memory, "step")) == step_count
    assert task.outcome == ("halted" if step_count else None)


def test_halt_stops_only_matching_coroutine(client, memory):
    async def run_task(name):
        async with client.task("price", id=name) as task:
            for _ in range(3):
                await asyncio.sleep(0)
                task.step("look")
                memory.halt(task_id="b")

    async def run_tasks():
        return await asyncio.gather(run_task("a"), run_task("b"), return_exceptions=True)

    assert [type(result) for result in asyncio.run(run_tasks())] == [type(None), Halted]
    assert {end.task_id: end.outcome for end in filter_events(memory, "end")} == {"a": "success", "b": "halted"}


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda client: client.task("price", id=""), "task id"),
        (lambda client: client.task("price", id="x" * 513), "task id"),
        (lambda client: client.task("price", labels=dict.fromkeys(map(str, range(65)), "")), "at most 64 labels"),
        (lambda client: client.task("price").step("look"), "has not started"),
        (lambda client: client.task("price").start().end("sucess"), "expected one of success"),
        (lambda client: Client(Memory(), mask=["("]), "mask"),
    ],
)
def test_invalid_api_usage_raises_descriptive_error(client, invalid_call, message):
    with pytest.raises(HaltwireError, match=message):
        invalid_call(client)


def test_client_import_loads_no_heavy_dependency():
    program = "import sys; from haltwire.client import Client, Memory; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"faust", "aiohttp", "httpx", "confluent_kafka", "genai_prices"} & set(loaded)
