import random

import pytest

from tests.support.events import T0, get_offset_s, make_end, make_step, make_steps, run_replay
from tests.support.stages import InMemoryStages

SIGN_IN = "Please sign in to continue"
CHAT = {
    "route": {"receiver": "chat", "repeat_interval": "7d"},
    "receivers": [{"name": "chat", "slack": {"url": "https://chat.example/x"}}],
    "detectors": {"empty_extraction": "off"},
}


def make_extractions(extractions, interval_s=60):
    """Each extraction is an item count, a result, or a dict of fields. Each has its own task and page."""
    fields = [
        {"items": item} if isinstance(item, int) else {"result": item} if isinstance(item, str) else item
        for item in extractions
    ]
    return [
        event
        for number, overrides in enumerate(fields)
        for event in (
            make_step(str(number), number * interval_s, "extract", task_type="news")
            | {"url": f"https://news.example/story/{number}", "items": 1}
            | overrides,
            make_end(str(number), number * interval_s),
        )
    ]


def list_transitions(extractions, name, interval_s=60):
    alerts = run_replay(make_extractions(extractions, interval_s)).get_records("alert")
    return [(alert.status, get_offset_s(alert) / interval_s) for alert in alerts if alert.name == name]


def make_stories(count, start=0):
    return [f"story {number}" for number in range(start, start + count)]


def test_extraction_drop_fires_on_run_of_small_counts_and_resolves():
    assert list_transitions([280] * 20 + [10] * 30 + [280] * 3, "extraction_drop") == [("firing", 24), ("resolved", 52)]


@pytest.mark.parametrize(
    "counts",
    [
        [280] * 4 + [10] * 20,
        [280] * 20 + [10, 10, 280] * 6,
        [280] * 20 + [200] * 30,
        [4] * 20 + [2] * 30,
        [280] * 20 + [0] * 9,
        [280] * 20 + [{"items": 3, "task_id": "short-list"}] * 4,
        [100, 100, 7] * 20 + [7] * 6,
    ],
)
def test_extraction_drop_ignores_weak_evidence(counts):
    assert list_transitions(counts, "extraction_drop") == []


def test_extraction_drop_accepts_lasting_change():
    transitions = list_transitions([280] * 20 + [10] * 60, "extraction_drop", interval_s=6 * 3600)
    assert transitions == [("firing", 24), ("resolved", 53)]


def make_tasks(steps_by_task, start_times=None):
    """Step n of a task is n seconds after its start. By default, a task starts every minute."""
    events = [
        event
        for number, steps in enumerate(steps_by_task)
        for at in [start_times[number] if start_times else 60 * number]
        for event in (
            *make_steps(steps, str(number), at, action="extract", url=f"https://news.example/{number}", items=1),
            make_end(str(number), at + len(steps) + 1),
        )
    ]
    return sorted(events, key=lambda event: event["time"])


def test_extraction_drop_fires_when_tasks_read_fewer_full_pages():
    tasks = [[{"items": 10, "args": page} for page in range(28 if number < 20 else 1)] for number in range(26)]
    assert [alert.summary for alert in run_replay(make_tasks(tasks)).get_firing()] == [
        "5 tasks in a row on news.example found about 10 items, against 280 before"
    ]


def test_extraction_drop_does_not_compare_entries_with_lists():
    events = make_tasks([[{"items": 280}, {"items": 1}]] * 60, [number // 20 * 600 for number in range(60)])
    assert run_replay(events).get_firing() == []


def test_extraction_drop_learns_nights_and_fires_when_drop_lasts_into_day():
    counts = ([100] * 12 + [10] * 12) * 4 + [10] * 6
    assert list_transitions(counts, "extraction_drop", 3600) == [("firing", 16), ("resolved", 26), ("firing", 97)]


def test_extraction_drop_learns_that_smallest_tasks_of_batch_end_first():
    events = [
        make_end(f"{batch}-{count}", batch * 7200 + count, items=count) for batch in range(6) for count in range(1, 200)
    ]
    assert len(run_replay(events).get_firing()) == 2


def test_extraction_drop_resolves_when_its_action_is_no_longer_used():
    extractions = [280] * 20 + [10] * 5 + [{"items": 280, "action": "scrape"}] * 30
    assert list_transitions(extractions, "extraction_drop", 3600) == [("firing", 24), ("resolved", 49)]


def test_identical_results_fires_once_although_tasks_also_extract_other_things():
    results = make_stories(20) + [SIGN_IN] * 20
    tasks = [[{"result": text}, {"result": text[:9]}, {"action": "save", "result": "saved"}] for text in results]
    assert [alert.name for alert in run_replay(make_tasks(tasks)).get_firing()] == ["identical_results"]


def test_identical_results_fires_although_some_sessions_still_work():
    extractions = make_stories(100) + [SIGN_IN if number % 4 else f"other {number}" for number in range(40)]
    (alert,) = run_replay(make_extractions(extractions)).get_firing()
    assert alert.summary.startswith("5 of the last 6 different pages on news.example")


def test_identical_results_fires_with_result_and_resolves():
    result = run_replay(make_extractions(make_stories(100) + [SIGN_IN] * 60 + make_stories(3, 100)))
    (alert,), (resolved,) = result.get_firing(), result.get_resolved()
    assert (
        alert.summary == f'5 different pages in a row on news.example for news tasks gave the same result ("{SIGN_IN}")'
    )
    assert (alert.labels, get_offset_s(resolved)) == ({"task_type": "news", "site": "news.example"}, 162 * 60)


@pytest.mark.parametrize(
    "make_fields",
    [
        lambda number: {"result": f"{SIGN_IN} at 09:{number}:00 ?next=%2Fstory%2F{number}"},
        lambda number: {"result": SIGN_IN, "sealed": f"{number:032x}"},
        lambda _: {"result": SIGN_IN, "url": "https://news.example/account/login"},
        lambda number: {"digest": "sign-in", "result": str(number)},
    ],
)
def test_identical_results_ignores_what_varies_between_sign_in_pages(make_fields):
    extractions = make_stories(30) + [make_fields(number) for number in range(30, 40)]
    assert [status for status, _ in list_transitions(extractions, "identical_results")] == ["firing"]


@pytest.mark.parametrize(
    "extractions",
    [
        ["OK"] * 100,
        make_stories(30) + [{"result": "$19.99", "task_id": "sizes-of-one-product"}] * 8,
        [f"Saved by version {number // 30}" for number in range(150)],
        make_stories(30) + [{"result": "unchanged", "url": "https://news.example/front"}] * 30,
        [story for number in range(30) for story in (f"story {number}", "Not found")] + ["Not found"] * 8,
    ],
)
def test_identical_results_ignores_usual_repeats(extractions):
    assert list_transitions(extractions, "identical_results") == []


@pytest.mark.parametrize(
    ("name", "extractions"),
    [("identical_results", make_stories(12) + [SIGN_IN] * 12), ("extraction_drop", [280] * 20 + [10] * 6)],
)
def test_stages_fire_once_on_backlog_that_arrives_partition_by_partition(name, extractions):
    stages = InMemoryStages({}, T0 + 100, partition_count=4)
    stages.produce_events(make_extractions(extractions, interval_s=1))
    stages.run_rounds(rounds=5)
    assert [(record["name"], record["status"]) for record in stages.read_output_records()] == [(name, "firing")]


def test_sign_in_page_with_fewer_items_is_one_notification():
    extractions = [{"result": story, "items": 50} for story in make_stories(100)] + [SIGN_IN] * 30
    result = run_replay(make_extractions(extractions), CHAT)
    assert [sent.alerts for sent in result.get_records("notification")] == [
        [result.get_firing("identical_results")[0].fingerprint]
    ]


@pytest.mark.parametrize("interval_s", [5, 60, 300])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("empty_streak", 20, 0), ("extraction_drop", 280, 10), ("identical_results", None, SIGN_IN)],
)
def test_site_that_lets_one_request_in_six_through_is_one_notification_and_one_resolution(name, good, bad, interval_s):
    rng = random.Random(1)
    states = [True] * 100 + [rng.random() < 1 / 6 for _ in range(100)] + [True] * 150
    extractions = [(good or f"story {number}") if is_good else bad for number, is_good in enumerate(states)]
    result = run_replay(make_extractions(extractions, interval_s), CHAT)
    assert {alert.name for alert in result.get_firing()} == {name}
    assert [notification.status for notification in result.get_records("notification")] == ["firing", "resolved"]
