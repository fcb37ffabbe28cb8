"""Loops whose steps are not identical, loops across sub-tasks, and the healthy work that resembles them."""

import json
import random
import string

import pytest

from haltwire.client.encoder import EventEncoder
from haltwire.common.content_hashes import drop_event_content
from haltwire.config.loader import load_yaml
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import dump_event
from tests.detection.test_loop import PAGE, get_loop_alerts, make_click, make_tool_call, repeat_calls
from tests.support.events import get_offset_s, make_end, make_step, make_steps, run_replay

MODEL_CALL = {"action": "chat", "model": "gpt-4o", "input_tokens": 900}
HALT = {"detectors": {"loop": {"halt": True}}}
REREADS = [make_tool_call("read", PAGE + name, path=name) for name in ("rules.md", "style.md")]
EMPTY_CALL = MODEL_CALL | {"output_tokens": 0}


def make_token(seed, length=32, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def make_sentence(seed):
    return f"First {make_token(seed, 6, 'bcdglmno')} the invoice rounding, then run all of the tests again."


def make_plan(seed):
    return {"todos": [{"content": make_sentence(seed), "status": "pending"}]}


def make_page(target, url, result=PAGE):
    return {"action": "navigate", "target": target, "url": f"https://a.example{url}", "result": result}


LOOPING = {
    "elapsed time": lambda n: [make_tool_call("shell", f"1 failed in {0.41 + n / 7:.2f}s", command="pytest")],
    "elapsed time after long output": lambda n: [
        make_tool_call("shell", f"{PAGE * 30} ({90 + n * 7} ms)", command="t")
    ],
    "a duration field": lambda n: [make_tool_call("run", json.dumps({"exit": 1, "duration_ms": 80 + n}), job=1)],
    "a short hex id": lambda n: [
        make_tool_call("get", f"No rows. Request {make_token(n, 8, '0123456789abcdef')}", q=1)
    ],
    "a short mixed id": lambda n: [make_tool_call("get", f"No rows were found (ref {make_token(n, 10)})", q=1)],
    "a token in the query": lambda n: [make_page("/find", f"/challenge?t={make_token(n)}")],
    "a token in the path": lambda n: [make_page("/find", f"/challenge/{make_token(n)}")],
    "a token and no target": lambda n: [make_page(None, f"/challenge?token={make_token(n)}")],
    "rereading after compaction": lambda n: [make_tool_call("compact", make_sentence(n), trigger="auto"), *REREADS],
    "rereading after a new plan": lambda n: [make_tool_call("plan", "Plan updated", **make_plan(n)), *REREADS],
    "rereading after an echoed plan": lambda n: [make_tool_call("plan", str(make_plan(n)), **make_plan(n)), *REREADS],
    "new model text between repeats": lambda n: [MODEL_CALL | {"result": make_sentence(n)}, make_click("#buy", "no")],
    "model calls with no output tokens": lambda n: [EMPTY_CALL | {"input_tokens": 900 + n}],
    "model calls with empty text": lambda n: [MODEL_CALL | {"output_tokens": 2, "result": ""}],
}
HEALTHY = {
    "fewer failures in each run": lambda n: [make_tool_call("shell", f"{30 - n} failed in 0.{n}s", command="pytest")],
    "a queue of bare ids": lambda n: [make_tool_call("pop", make_token(n, 10), queue="orders")],
    "pages of ids": lambda n: [
        make_tool_call("next", PAGE + " ".join(make_token(f"{n}/{k}", 10) for k in range(9)), table="orders")
    ],
    "numbered files": lambda n: [make_tool_call("next", f"Now processing the file report{n}.csv", queue="in")],
    "requested tokens with one result": lambda n: [make_page(url := f"/confirm?t={make_token(n)}", url)],
    "record ids in the url with one result": lambda n: [make_page(None, f"/cancel?order_id={make_token(n)}")],
    "a cursor in the url": lambda n: [make_page("a.next", f"/list?after={make_token(n)}", "clicked")],
    "edits between unchanged checks": lambda n: [
        make_tool_call("edit", f"Changed: {make_sentence(n)}", path="README.md", text=make_sentence(n)),
        *REREADS,
    ],
    "rereading rules for each ticket": lambda n: [
        make_tool_call("next_ticket", make_sentence(n), queue="in"),
        *REREADS,
        make_tool_call("reply", "sent", ticket=n),
    ],
    "a rising count between unchanged checks": lambda n: [make_tool_call("status", f"{n}% done", job=1), *REREADS],
    "a status in prose that changes every third poll": lambda n: (
        [make_tool_call("status", PAGE + make_sentence(n), job=1)] * 3
    ),
    "embeddings": lambda n: [EMPTY_CALL | {"action": "embeddings", "model": "bge-large"}],
    "model calls without usage": lambda n: [EMPTY_CALL | {"input_tokens": 0}],
    "structured output with no text": lambda n: [MODEL_CALL | {"output_tokens": 80, "result": ""}],
    "an empty model call before each tool": lambda n: [EMPTY_CALL, "search"],
    "model answers that often recur": lambda n: [MODEL_CALL | {"result": make_sentence(n) if n % 3 == 0 else "no"}],
}


def encode_with_client(calls, drop_content=False):
    encoder = EventEncoder([], drop_content)
    steps = (step | {"root_id": "t"} for step in make_steps(calls))
    return [encoder.encode_event(step)[2].decode() for step in steps]


def drop_content_twice(calls):
    """The client drops the content, and then the worker does."""
    events = (parse_event(line.encode()) for line in encode_with_client(calls, drop_content=True))
    return [dump_event(drop_event_content(event)).decode() for event in events]


EVENT_ENCODINGS = [make_steps, encode_with_client, drop_content_twice]


@pytest.mark.parametrize("prepare_events", EVENT_ENCODINGS)
@pytest.mark.parametrize("name", LOOPING)
def test_loop_with_varying_steps_fires_within_ten_iterations(name, prepare_events):
    alert, *_ = run_replay(prepare_events(repeat_calls(LOOPING[name]))).get_firing("loop")
    assert get_offset_s(alert) <= 10 * len(LOOPING[name](0))


@pytest.mark.parametrize("prepare_events", EVENT_ENCODINGS)
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_task_that_resembles_a_loop_does_not_fire(name, prepare_events):
    assert [alert.summary for alert in run_replay(prepare_events(repeat_calls(HEALTHY[name]))).get_firing("loop")] == []


def test_silent_writes_with_one_error_and_one_repeat_do_not_fire():
    writes = [make_tool_call("bash", "", command=f"echo this is the text of one case > {n}.py") for n in range(12)]
    assert (
        get_loop_alerts([REREADS[0], make_tool_call("bash", "KeyError", True, command="t"), *writes, REREADS[0]]) == []
    )


def test_loop_resolves_after_progress_and_fires_again_with_new_id():
    stuck, progress = [make_click("#buy", "no")] * 8, [make_click(f"#{n}", f"row {n}") for n in range(12)]
    result = run_replay([*make_steps(stuck + progress + stuck), make_end(at=40, outcome="loop")])
    assert [get_offset_s(alert) for alert in result.get_firing("loop")] == [6, 25]
    assert [get_offset_s(alert) for alert in result.get_resolved("loop")] == [18, 40]
    assert len({alert.id for alert in result.get_firing("loop")}) == 2


def test_loop_with_occasional_progress_does_not_resolve():
    result = run_replay(
        make_steps(repeat_calls(lambda n: [*[make_click("#a", "no")] * 6, make_click(f"#{n}", f"{n}!")]))
    )
    assert (len(result.get_firing("loop")), result.get_resolved("loop")) == (1, [])


def make_tree(get_message, count=30, interval_s=10, root="root", at=0):
    """Return a root's sub-tasks, each of which sends `get_message(number)` and ends 3 s after its first step."""
    events = [make_step(root, at, task_type="lead")]
    for number in range(count):
        task, start = f"{root}.{number}", at + 1 + number * interval_s
        calls = [MODEL_CALL, make_tool_call("send", "delivered", to=number % 3, text=get_message(number))]
        events += [*make_steps(calls, task, start, root_id=root), make_end(task, start + 4, root_id=root)]
    return sorted(events, key=lambda event: event["time"])


def test_ring_of_sub_tasks_fires_on_root_and_halts_tree_once_unmistakable():
    result = run_replay(make_tree(lambda n: "Noted."), HALT)
    (alert,), (halt,) = result.get_firing("loop"), result.commands
    assert (alert.labels["task_id"], alert.evidence["sub_task_id"]) == ("root", "root.7")
    assert (halt.scope, get_offset_s(halt)) == ({"root_id": "root"}, 225)


def test_ring_of_sub_tasks_is_nudged_and_then_halted():
    result = run_replay(make_tree(lambda n: "Noted."), {"detectors": {"loop": {"halt": True, "nudge": True}}})
    assert [command.command for command in result.commands] == ["nudge", "halt"]


def test_distinct_or_concurrent_sub_tasks_do_not_fire():
    assert run_replay(make_tree(lambda n: f"Part {n}")).get_firing() == []
    assert run_replay(make_tree(lambda n: "Noted.", interval_s=1)).get_firing() == []


def test_equal_sub_tasks_of_a_root_that_progresses_do_not_fire():
    root_steps = make_steps([make_tool_call("delegate", "started", file=n) for n in range(30)], "root", -2, every=10)
    assert run_replay(sorted(make_tree(lambda n: "Done.") + root_steps, key=lambda e: e["time"])).get_firing() == []


def test_unbounded_delegation_fires_step_anomaly_on_root():
    events = []
    for number in range(12):
        events += [*make_tree(str, 2, root=f"ok{number}", at=number * 30), make_end(f"ok{number}", number * 30 + 29)]
    events += [make_step("root", 400, task_type="lead"), *(make_step(n, 401 + n, root_id="root") for n in range(40))]
    (alert,) = run_replay(events).get_firing()
    assert (alert.name, alert.labels["task_id"], alert.evidence["sub_task_count"]) == ("step_anomaly", "root", 11)


POLLING_RULE = {"matchers": ['action="bash"', 'args.command=~"gh run view.*"'], "allow": "10m"}


@pytest.mark.parametrize(("command", "expected_time_s"), [("gh run view 12", 12 * 60), ("cat log", 6 * 60)])
def test_polling_rule_applies_only_to_matching_arguments(command, expected_time_s):
    (alert,) = get_loop_alerts([make_tool_call("bash", "queued", command=command)] * 30, 60, polling=[POLLING_RULE])
    assert get_offset_s(alert) == expected_time_s


def test_polling_rules_of_task_type_take_precedence_over_global_mapping():
    config = {
        "detectors": {"loop": {"polling": {"b*": "1h", "job.status": "20m", "job*": "1m"}}},
        "task_types": {"ci": {"loop": {"polling": [POLLING_RULE]}}},
    }

    def get_alert_minutes(action, command):
        steps = make_steps([make_tool_call(action, "queued", command=command)] * 30, every=60, task_type="ci")
        return [get_offset_s(alert) / 60 for alert in run_replay(steps, config).get_firing("loop")]

    assert get_alert_minutes("bash", "gh run view 1") == [12]
    assert get_alert_minutes("bash", "ls") == []
    assert get_alert_minutes("job.status", "") == [22]


@pytest.mark.parametrize(
    ("rule", "expected_error"),
    [
        ("{matchers: ['action=a']}", r":4: detectors.loop.polling\[0\].allow: missing$"),
        ("{matchers: [], allow: 1m}", r"polling\[0\].matchers: .*at least 1"),
        ("{matchers: ['action=a'], allow: 20}", r"allow: expected a duration"),
        ("{matchers: ['action=a'], allow: 1m, alow: 2m}", r"alow: unknown key; did you mean allow\?"),
    ],
)
def test_invalid_polling_rule_is_reported_with_its_line(tmp_path, rule, expected_error):
    (path := tmp_path / "haltwire.yaml").write_text(f"detectors:\n  loop:\n    polling:\n      - {rule}\n")
    with pytest.raises(ConfigError, match=expected_error):
        load_yaml(path, Config)
