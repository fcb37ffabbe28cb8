import random

import pytest

from haltwire.streams.stages.fleet import FleetStage
from tests.support.events import T0, get_offset_s, make_end, make_start, make_step, make_steps, run_replay
from tests.support.stages import InMemoryStages

NAME = "dependency_failing"
HALT_LOOPS = {
    "detectors": {"loop": {"halt": True, "errors": 5}, "halt_ignored": "off"},
    "receivers": [{"name": "chat", "slack": {"url": "https://chat.example/x"}}],
}
THROTTLED = {"action": "chat", "model": "gpt-4o", "error": "429 rate limited"}


def make_calls(*phases, seed=0, **fields):
    """Each phase is a task count and an error rate. A task starts every 6 s, and calls `crm` once."""
    rng, rates = random.Random(seed), [rate for task_count, rate in phases for _ in range(task_count)]
    return [
        event
        for number, rate in enumerate(rates)
        for event in (
            make_step(str(number), 6 * number, "crm", error=rng.random() < rate and "HTTP 503", **fields),
            make_end(str(number), 6 * number + 1),
        )
    ]


def make_retrying_tasks(task_count, retry_count=8, interval_s=1, step=THROTTLED):
    tasks = (
        [
            *make_steps([step] * retry_count, f"t{n}", n * interval_s, 3),
            make_end(f"t{n}", n * interval_s + 3 * retry_count + 1),
        ]
        for n in range(task_count)
    )
    return sorted((event for task in tasks for event in task), key=lambda event: event["time"])


def test_outage_fires_once_and_resolves_after_recovery():
    result = run_replay(make_calls((100, 0), (100, 1), (100, 0)))
    (alert,), (resolved,) = result.get_firing(), result.get_resolved()
    assert (alert.name, alert.labels, get_offset_s(alert)) == (NAME, {"action": "crm"}, 624)
    assert (
        alert.summary
        == 'The tool crm is failing in 5 tasks: 5 of its last 5 calls (100%), against 0.0% before ("HTTP 503")'
    )
    assert 1494 <= get_offset_s(resolved) <= 1560


def test_tool_that_never_worked_fires_without_baseline():
    assert [get_offset_s(alert) for alert in run_replay(make_calls((25, 1))).get_firing()] == [54]


@pytest.mark.parametrize(
    ("fields", "labels"),
    [({"model": "gpt-4o"}, {"model": "gpt-4o"}), ({"model": "gpt-4o", "output_tokens": 9}, {"action": "crm"})],
)
def test_error_is_attributed_to_model_only_if_it_did_not_answer(fields, labels):
    assert [alert.labels for alert in run_replay(make_calls((25, 1), **fields)).get_firing(NAME)] == [labels]


def test_steady_error_rate_is_quiet_until_it_rises():
    (alert,) = run_replay(make_calls((1500, 1 / 3), (40, 1))).get_firing(NAME)
    assert get_offset_s(alert) > 9000


def test_intermittent_outage_fires_at_most_twice():
    assert len(run_replay(make_calls((100, 0), *[(20, 1), (80, 0)] * 8)).get_firing(NAME)) == 2


def test_task_type_with_detector_off_is_not_counted():
    config = {"task_types": {"fuzz-*": {NAME: "off"}}}
    assert run_replay(make_calls((25, 1), task_type="fuzz-crm"), config).get_firing() == []


def test_one_task_that_retries_alone_is_halted_and_raises_no_fleet_alert():
    result = run_replay(make_retrying_tasks(1, 200), HALT_LOOPS)
    assert [alert.name for alert in result.get_firing()] == ["loop"]
    assert [get_offset_s(command) for command in result.commands] == [303]
    assert get_offset_s(result.get_records("notification")[0]) == 135


def test_throttled_tasks_are_one_notification_and_are_not_halted():
    result = run_replay(make_retrying_tasks(60, 25), HALT_LOOPS)
    (alert,) = result.get_firing(NAME)
    assert [loop.evidence["retrying"] for loop in result.get_firing("loop")] == [{"model": "gpt-4o"}] * 60
    assert [notification.alerts for notification in result.get_records("notification")] == [[alert.fingerprint]]
    assert result.commands == []


@pytest.mark.parametrize("step", [THROTTLED, {"action": "crm", "error": "Error code: 429"}])
@pytest.mark.parametrize(("interval_s", "retry_count"), [(10, 6), (10, 25), (120, 25)])
def test_first_tasks_of_throttling_are_not_halted_although_they_fail_alone(step, interval_s, retry_count):
    calls = [step] * retry_count + [step | {"error": None, "cost_usd": 0.01}]
    events = [
        event
        for number in range(30)
        for event in (
            *make_steps(calls, f"t{number}", number * interval_s),
            make_end(f"t{number}", number * interval_s + len(calls) + 1),
        )
    ]
    result = replay_sorted(events)
    (alert,) = result.get_firing(NAME)
    assert result.commands == []
    assert [notification.alerts for notification in result.get_records("notification")] == [[alert.fingerprint]]


def test_throttled_task_is_halted_at_once_while_other_tasks_succeed():
    other_steps = [make_step(str(number), number, "chat", model="gpt-4o") for number in range(30)]
    result = replay_sorted(other_steps + make_steps([THROTTLED] * 25))
    assert [get_offset_s(command) for command in result.commands] == [5]


def test_runs_of_one_task_id_count_as_separate_tasks():
    events = [
        event
        for at in range(0, 36_000, 600)
        for event in (make_start(at=at), make_step(at=at + 1, error=at >= 18_000 and "HTTP 503"), make_end(at=at + 2))
    ]
    (alert,) = run_replay(events).get_firing(NAME)
    assert (get_offset_s(alert), alert.evidence["tasks"]) == (21_601, ["t"])


def test_failure_rate_of_outage_is_not_sent_after_recovery():
    errors = [False] * 60 + [number % 6 > 0 for number in range(120)] + [False] * 100
    events = [
        event
        for number, error in enumerate(errors)
        for event in (
            make_step(str(number), 60 * number, "crm", error=error and "HTTP 503"),
            make_end(str(number), 60 * number + 1, "failed" if error else "success"),
        )
    ]
    result = run_replay(events, HALT_LOOPS)
    assert [alert.name for alert in result.get_resolved()] == ["failure_rate", NAME]
    assert [notification.status for notification in result.get_records("notification")] == ["firing", "resolved"]


def test_unrelated_loop_during_outage_is_notified_and_halted():
    stuck_steps = make_steps([{"action": "click", "target": "#buy", "error": "not found"}] * 30, "stuck", 40)
    result = run_replay(sorted(make_retrying_tasks(60) + stuck_steps, key=lambda event: event["time"]), HALT_LOOPS)
    assert [command.scope for command in result.commands] == [{"root_id": "stuck"}]
    notified = {fingerprint for sent in result.get_records("notification") for fingerprint in sent.alerts}
    assert [alert.labels["task_id"] for alert in result.get_firing("loop") if alert.fingerprint in notified] == [
        "stuck"
    ]


@pytest.mark.parametrize(("severity", "expected_names"), [("warning", {NAME}), ("critical", {NAME, "failure_rate"})])
def test_failure_rate_is_inhibited_unless_it_is_more_severe(severity, expected_names):
    events = make_calls((100, 0), (40, 1))
    events = [
        event | {"outcome": "failed"} if index > 200 and "outcome" in event else event
        for index, event in enumerate(events)
    ]
    result = run_replay(events, HALT_LOOPS | {"detectors": {"failure_rate": {"severity": severity}}})
    names = {alert.fingerprint: alert.name for alert in result.get_firing()}
    assert set(names.values()) == {NAME, "failure_rate"}
    assert {names[key] for sent in result.get_records("notification") for key in sent.alerts} == expected_names


def test_few_tasks_that_share_errors_are_halted_after_grace_period():
    result = run_replay(make_retrying_tasks(3, 30, step={"action": "crm", "error": "HTTP 500"}), HALT_LOOPS)
    assert (result.get_firing(NAME), [get_offset_s(command) for command in result.commands]) == ([], [63, 64, 65])


def test_stages_withhold_halts_before_fleet_stage_has_answered():
    stages = InMemoryStages(HALT_LOOPS, T0 + 100)
    stages.produce_events(make_retrying_tasks(60))
    stages.run_rounds()
    assert (len(stages.read_output_records(NAME)), stages.read_output_records("halt")) == (1, [])


@pytest.mark.parametrize("seed", range(3))
def test_call_counts_are_exact_across_batch_cuts_and_restores(seed):
    rng, events = random.Random(seed), make_calls((300, 0.1), seed=seed)
    stages = InMemoryStages({}, T0 + 2000)
    stages.produce_events(events, backdated=True)
    for _ in range(40):
        stages.run_rounds(0.2, max_records=rng.randint(1, 9), rounds=2)
        rng.choice([stages.save_checkpoint, stages.restart_stage])(rng.choice(list(stages.stages)))
    stages.run_rounds(rounds=10)
    fleet_stages = [stage for (stage_type, _), stage in stages.stages.items() if stage_type is FleetStage]
    (counts,) = (state.all_calls for stage in fleet_stages for state in stage.tables[NAME].rows.values())
    assert (counts.total, counts.failed) == (300, sum(bool(event.get("error")) for event in events))


def make_queries(task_count, get_error, at=0):
    """A task starts every 2 s, and calls `sql` once with arguments of its own."""
    names = ("".join(chr(ord("g") + int(digit)) for digit in str(at + number)) for number in range(task_count))
    return [
        event
        for number, name in enumerate(names)
        for event in (
            make_step(name, at + 2 * number, "sql", args={"table": name}, error=get_error(name)),
            make_end(name, at + 2 * number + 1),
        )
    ]


def make_stuck_task(error, at, step_count=30, every=1):
    return make_steps([{"action": "sql", "args": {"table": "x"}, "error": error}] * step_count, "stuck", at, every)


def replay_sorted(events, config=HALT_LOOPS):
    return run_replay(sorted(events, key=lambda event: event["time"]), config)


def test_varied_mistakes_of_agents_raise_no_fleet_alert_and_withhold_no_halt():
    mistakes = make_queries(100, "Table '{}' doesn't exist".format)
    result = replay_sorted(mistakes + make_stuck_task("Unknown column 'x'", 100))
    assert (result.get_firing(NAME), [get_offset_s(command) for command in result.commands]) == ([], [105])


@pytest.mark.parametrize(
    "template",
    ["HTTP 503 while reading {}", "Can't connect to the server for {}", "No replica for https://db/{} (request a81f3)"],
)
def test_outage_fires_among_mistakes_although_its_errors_quote_the_arguments(template):
    events = make_queries(60, "Table '{}' doesn't exist".format) + make_queries(40, template.format, 1000)
    (alert,) = run_replay(events).get_firing(NAME)
    assert 1000 < get_offset_s(alert) < 1050


def test_reliable_tool_that_fails_every_call_fires_although_all_errors_differ():
    events = make_queries(100, lambda _: False) + make_queries(30, "No backend for {}".format, 1000)
    assert [get_offset_s(alert) for alert in run_replay(events).get_firing(NAME)] == [1018]


def test_loop_on_own_error_is_halted_and_notified_during_outage_of_its_tool():
    result = replay_sorted(make_queries(100, lambda _: "HTTP 503") + make_stuck_task("Unknown column 'x'", 100))
    (loop,) = result.get_firing("loop")
    assert [get_offset_s(command) for command in result.commands] == [105]
    assert any(loop.fingerprint in sent.alerts for sent in result.get_records("notification"))


@pytest.mark.parametrize(("settings", "allowance_s"), [({}, 1800), ({"allow_retries": "5m"}, 300)])
def test_task_that_retries_outage_without_end_is_halted_after_allow_retries(settings, allowance_s):
    events = make_queries(50, lambda _: "HTTP 503") + make_stuck_task("HTTP 503", 50, 300, every=10)
    result = replay_sorted(events, {"detectors": HALT_LOOPS["detectors"] | {NAME: settings}})
    assert [get_offset_s(command) for command in result.commands] == [100 + allowance_s]
