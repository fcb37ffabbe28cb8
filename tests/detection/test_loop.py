import json
import random
import uuid

import msgspec
import pytest

from haltwire.detection.detector import DetectionContext
from haltwire.detection.task_processor import TaskProcessor
from haltwire.schemas.config import Config
from haltwire.schemas.event_parser import parse_event
from tests.support.events import get_offset_s, make_end, make_steps, run_replay

PAGE = "A long page of text. " * 10
MODEL_CALL = {"action": "chat", "model": "gpt-4o", "input_tokens": 900, "args": {}}


def make_click(target, result=None, **fields):
    return {"action": "click", "target": target, "result": result, **fields}


def make_tool_call(action, result, error=None, **args):
    return {"action": action, "args": args, "result": result, "error": error}


def make_browser_call(action, target, page, **fields):
    return {"action": action, "target": target, "url": "https://a.example/", "result": PAGE + page, **fields}


def repeat_calls(make_calls, times=30):
    return [call for number in range(times) for call in make_calls(number)]


def make_uuid(number):
    return str(uuid.UUID(int=random.Random(number).getrandbits(128)))


def get_loop_alerts(calls, every=1, **settings):
    return run_replay(make_steps(calls, every=every), {"detectors": {"loop": settings}}).get_firing("loop")


def get_alert_times(calls, **settings):
    return [get_offset_s(alert) for alert in get_loop_alerts(calls, **settings)]


QUERIES = ["red running shoes", "running shoes red", "Red Running Shoes", "red shoes", "shoes, running", "shoes red"]
LOOPING = {
    "the same click": (repeat_calls(lambda n: [make_click("#buy", "nothing happened")]), 6),
    "the same tool call with a full result": (repeat_calls(lambda n: [make_tool_call("list", PAGE)]), 4),
    "scrolling at the end of a page": (repeat_calls(lambda n: [{"action": "scroll", "url": "/p", "digest": "end"}]), 6),
    "no results sent": (repeat_calls(lambda n: [make_click("#a"), make_click("#b")]), 7),
    "fresh ids and times": (
        repeat_calls(lambda n: [make_tool_call("send", f"{make_uuid(n)} at 09:{n:02}:00", to="ops")]),
        6,
    ),
    "model calls in between": (repeat_calls(lambda n: [MODEL_CALL, make_click("#buy", "no")]), 12),
    "distinct reasoning steps in between": (
        repeat_calls(
            lambda n: [
                make_tool_call("think", "OK", text=f"maybe attempt {n} is going to work"),
                make_click("#buy", "no"),
            ]
        ),
        12,
    ),
    "different errors": (repeat_calls(lambda n: [make_tool_call("edit", None, f"bad line {n}", line=n)]), 5),
    "one call with a counter in its error": (
        repeat_calls(lambda n: [make_tool_call("get", None, f"attempt {n} failed")]),
        6,
    ),
    "errors with nothing else to compare": (repeat_calls(lambda n: [{"action": "search", "error": True}]), 5),
    "reworded searches": ([make_tool_call("search", "no hits", q=query) for query in [*QUERIES, "red running"]], 7),
    "revisiting pages through new links": (
        repeat_calls(lambda n: [make_click(f"#link{n}", "clicked", digest=f"page{n * 2 % 5}")]),
        10,
    ),
    "one repeated page with occasional other pages": (
        repeat_calls(
            lambda n: [
                *[make_click("#go", digest="same", url="/p")] * 3,
                make_click(f"#x{n}", digest=f"other{n}", url="/p"),
            ]
        ),
        7,
    ),
    "revisiting pages whose result is text": (
        repeat_calls(lambda n: [make_browser_call("click", f"#{n}", str(n * 2 % 5))]),
        10,
    ),
    "a rejected login": (
        repeat_calls(
            lambda n: [
                make_browser_call("goto", None, "in"),
                make_browser_call("type", "#u", "in", args=n),
                make_browser_call("click", "#go", "no"),
            ]
        ),
        10,
    ),
    "a cycle of 8 pages": (repeat_calls(lambda n: [make_browser_call("click", f"#{k}", str(k)) for k in range(8)]), 16),
    "a cycle of 20 pages": (
        repeat_calls(lambda n: [make_browser_call("click", f"#{k}", str(k)) for k in range(20)]),
        30,
    ),
    "unproductive steps with an occasional new result": (
        repeat_calls(
            lambda n: [
                make_tool_call("read", f"file {n % 3}", path=n % 3),
                make_tool_call("fix", None, "bad", n=n),
                make_tool_call("ls", f"new {n}"),
            ]
        ),
        16,
    ),
}
HEALTHY = {
    "pagination": repeat_calls(lambda n: [make_click("a.next", "clicked", digest=f"page{n}")]),
    "pagination by url alone": repeat_calls(lambda n: [make_click("a.next", url=f"https://a.example/?page={n}")]),
    "pagination shown by items alone": repeat_calls(
        lambda n: [make_click("a.next"), {"action": "extract", "items": 20}]
    ),
    "a rising count": repeat_calls(lambda n: [make_tool_call("status", f"{n} rows at 09:{n:02}", job=1)]),
    "many ids, one result": repeat_calls(
        lambda n: [make_tool_call("delete", f"deleted {make_uuid(n)}", id=make_uuid(n))]
    ),
    "many ids, two results": repeat_calls(lambda n: [make_tool_call("find", "OK" if n % 2 else "not found", id=n)]),
    "many ids, half of them errors": repeat_calls(
        lambda n: [make_tool_call("find", "OK", (n % 2 and "404") or None, id=n)]
    ),
    "many names": repeat_calls(
        lambda n: [make_tool_call("add", "OK", name=f"{['Ada', 'Bo', 'Cy', 'Di', 'Ed'][n % 5]} Smith{n // 5}")]
    ),
    "one message to many, some bouncing": repeat_calls(
        lambda n: [
            make_tool_call("mail", "sent", None if n % 3 else "bounced", to=n, text="your order is on its way to you")
        ]
    ),
    "long texts that differ at the end": repeat_calls(lambda n: [make_tool_call("note", "OK", text=f"{PAGE}{n}")]),
    "a grid of ids": repeat_calls(
        lambda n: [make_tool_call("flights", "[]", route="from here to there", city=n // 6, day=n % 6)]
    ),
    "update and save": repeat_calls(lambda n: [make_tool_call("update", "OK", id=n), make_click("#save", "OK")]),
    "back to a list": repeat_calls(
        lambda n: [make_click(f"#item{n}", digest=f"item{n}"), make_click("#back", digest="list")]
    ),
    "a long path back to a list, and one error": repeat_calls(
        lambda n: [
            make_click(f"#item{n}", digest=f"item{n}", url="/list", error=n == 9),
            {"action": "back", "url": f"/item/{n}", "digest": "list"},
            {"action": "scroll", "url": "/list", "digest": "further down"},
        ][: 1 if n == 9 else 3]
    ),
    "filling a form": repeat_calls(lambda n: [{"action": "type", "target": f"#f{n}", "args": "x", "digest": "form"}]),
    "filling a form with a key between fields": repeat_calls(
        lambda n: [make_browser_call("type", f"#f{n}", "form", args="x"), make_browser_call("press", "Tab", "form")]
    ),
    "a long path through menus to each order": repeat_calls(
        lambda n: [
            *(make_browser_call("click", f"#menu{k}", f"menu {k}") for k in range(7)),
            make_browser_call("click", f"#{n}", f"no. {n}"),
        ]
    ),
    "many ids, two results with digests": repeat_calls(
        lambda n: [
            make_tool_call("find", "yes", id=n) | {"digest": "y"},
            make_tool_call("delete", "OK", id=n) | {"digest": "k"},
        ]
    ),
    "scrolling three times a page": repeat_calls(
        lambda n: [*[make_click("#down", "scrolled")] * 3, make_tool_call("read", f"part {n}")]
    ),
    "edits and passing tests": repeat_calls(
        lambda n: [
            {"action": "edit", "target": "a.py", "args": {"new": f"def step{n}(): return self, other"}, "result": "OK"},
            make_tool_call("test", "all passed"),
        ]
    ),
    "edits and fewer failing tests": repeat_calls(
        lambda n: [
            make_tool_call("edit", "OK", patch=f"make case {n} do the right thing"),
            make_tool_call("test", f"{30 - n} failed", True),
        ]
    ),
    "action names only": repeat_calls(lambda n: ["search", MODEL_CALL]),
    "occasional retries": repeat_calls(
        lambda n: [*[make_tool_call("get", None, "503", id=n)] * 2, make_tool_call("get", f"row {n}", id=n)]
    ),
}


@pytest.mark.parametrize("name", LOOPING)
def test_loop_fires_once_within_expected_steps(name):
    calls, max_alert_time = LOOPING[name]
    (alert_time,) = get_alert_times(calls)
    assert 4 <= alert_time <= max_alert_time


@pytest.mark.parametrize("name", HEALTHY)
def test_loop_does_not_fire_for_healthy_task(name):
    assert [alert.summary for alert in get_loop_alerts(HEALTHY[name])] == []


@pytest.mark.parametrize("period", [2, 3, 4, 5, 6, 7, 12, 26])
def test_loop_fires_five_steps_into_second_period_of_cycle(period):
    (alert,) = get_loop_alerts(repeat_calls(lambda n: [make_click(f"#tab{k}", f"panel {k}") for k in range(period)], 5))
    assert get_offset_s(alert) == period + 5
    assert f"a cycle of {period} steps" in alert.summary
    assert len({step["target"] for step in alert.evidence["steps"]}) == min(period, 12)


@pytest.mark.parametrize("differing_index", range(5))
def test_near_repeat_without_results_needs_four_of_five_matches(differing_index):
    first = [{"action": "click", "selector": f"#{name}"} for name in "abcde"]
    second = [make_click("#new") if index == differing_index else call for index, call in enumerate(first)]
    assert get_alert_times(first + second) == [10]
    assert get_alert_times(first + second, similarity=1) == []
    second[differing_index - 1] = make_click("#other")
    assert get_alert_times(first + second) == []


def test_near_repeat_is_not_a_loop_if_differing_step_has_new_result():
    def make_near_repeats(result):
        return repeat_calls(
            lambda n: [make_click(f"#try{n}", result(n)), *(make_click(f"#{name}", "no") for name in "abcd")]
        )

    assert get_alert_times(make_near_repeats(lambda n: "no")) == [10]
    assert get_alert_times(make_near_repeats(lambda n: f"item {n}")) == []


@pytest.mark.parametrize(
    "wait_calls", [[], [make_tool_call("sleep", "slept", seconds=30)], [make_click("#refresh")] * 2]
)
def test_polling_is_a_loop_only_after_polling_timeout(wait_calls):
    def run_polling(minutes, result=lambda n: "pending"):
        calls = repeat_calls(lambda n: [make_tool_call("job_status", result(n), job=1), *wait_calls], minutes)
        return get_loop_alerts(calls, every=60 / (1 + len(wait_calls)), polling={"*_status": "15m"})

    assert run_polling(15) == []
    assert run_polling(60, lambda n: f"phase {n // 10}") == []
    (alert,) = run_polling(30)
    assert 15 * 60 < get_offset_s(alert) <= 18 * 60
    assert "job_status has given the same result for 1" in alert.summary


def test_polling_between_productive_steps_is_not_a_loop():
    calls = repeat_calls(lambda n: [make_tool_call("status", "pending"), make_tool_call("read", f"row {n}", id=n)])
    assert get_loop_alerts(calls, every=60, polling={"status": "5m"}) == []


def test_polling_timeout_applies_only_to_matching_action():
    calls = [make_tool_call("status", "pending"), *[make_click("#buy", "no")] * 6]
    assert get_alert_times(calls, polling={"status": "1h"}) == [7]


def test_loop_thresholds_are_configurable():
    assert get_alert_times(LOOPING["the same click"][0], repeats=2) == [3]
    assert get_alert_times(repeat_calls(lambda n: [make_click("#buy", "no")], 60), repeats=50) == [51]
    assert get_alert_times(LOOPING["different errors"][0], errors=9) == [9]
    assert get_alert_times(LOOPING["the same tool call with a full result"][0], identical=2) == [2]
    assert get_alert_times(LOOPING["unproductive steps with an occasional new result"][0], fruitless=50)[0] > 50


def test_loop_evidence_marks_repeated_steps():
    calls = [
        make_tool_call("open", "welcome"),
        *repeat_calls(lambda n: [MODEL_CALL, make_click("#buy", "sold out", args={"n": 1})], 6),
    ]
    (alert,) = run_replay(make_steps(calls, task_type="order")).get_firing("loop")
    assert alert.summary == "Task t (order) is looping: click #buy gave the same result 6 times in a row"
    evidence_steps = [(step["number"], step.get("repeat"), step.get("result")) for step in alert.evidence["steps"]]
    assert [number for number, repeat, _ in evidence_steps if repeat] == [5, 7, 9, 11, 13]
    assert [number for number, _, result in evidence_steps if result == "sold out"] == [9, 11, 13]
    assert evidence_steps[:2] == [(2, None, None), (3, None, None)]
    assert alert.evidence["steps"][-1]["args"] == '{"n": 1}'


def test_error_loop_summary_includes_last_error():
    (alert,) = get_loop_alerts(LOOPING["different errors"][0])
    assert alert.summary.endswith('5 errors with no progress, the last from edit ("bad line 4")')
    assert all(step["error"] for step in alert.evidence["steps"])


def test_loop_resolves_at_end_without_second_alert_for_loop_outcome():
    replay_result = run_replay([*make_steps(LOOPING["the same click"][0]), make_end(at=40, outcome="loop")])
    assert [get_offset_s(alert) for alert in replay_result.get_firing("loop") + replay_result.get_resolved("loop")] == [
        6,
        40,
    ]


def test_loop_outcome_alone_fires_non_resolving_alert():
    replay_result = run_replay([make_end(outcome="loop")])
    assert [alert.resolves for alert in replay_result.get_firing("loop")] == [False]
    assert replay_result.get_resolved() == []


def test_loop_ignores_duplicate_event_ids():
    assert get_loop_alerts([make_click("#buy", "no", id="e1")] * 20) == []


def test_action_history_is_per_task():
    assert (
        run_replay([event for task in range(20) for event in make_steps([make_click("#buy", "no")], task)]).get_firing()
        == []
    )


@pytest.mark.parametrize("seed", range(20))
def test_loop_state_is_bounded_and_serializable_after_every_step(seed):
    rng = random.Random(seed)
    scenarios = [calls for calls, _ in LOOPING.values()] + list(HEALTHY.values())
    scenarios += [repeat_calls(lambda n: [make_tool_call("fetch", PAGE * 9, PAGE, text=PAGE, n=n) | {"url": PAGE}])]
    calls = [
        call for scenario in rng.choices(scenarios, k=40) for call in scenario[rng.randrange(3) :][: rng.randint(1, 5)]
    ]
    config = Config.model_validate({"detectors": {"loop": {"polling": {"status": "3s"}}}})
    uninterrupted, restarted = DetectionContext(config), DetectionContext(config)
    processors = TaskProcessor(uninterrupted), TaskProcessor(restarted)
    for fields in make_steps(calls):
        for processor in processors:
            processor.process_event(parse_event(json.dumps(fields).encode()), fields["time"], fields["time"])
        task = processors[1].tasks.rows["t"]
        if not task.alerts:
            assert len(msgspec.msgpack.encode(task)) < 4096
            task.memory = json.loads(json.dumps(task.memory))
    assert uninterrupted.output.records == restarted.output.records
