import pytest

from haltwire.common.decision import Run, decide_task, filter_stopping_commands
from haltwire.schemas.records import Command, to_datetime

DRAIN, HALT, SECOND_HALT = (
    Command(command=command_type, id=str(index), scope={}, time=to_datetime(0), reason="")
    for index, command_type in enumerate(["drain", "halt", "halt"])
)


@pytest.mark.parametrize(
    ("matching", "is_root_start", "expected_stopping", "expected_selected"),
    [
        ([], True, [], None),
        ([DRAIN], False, [], None),
        ([DRAIN], True, [DRAIN], DRAIN),
        ([DRAIN, HALT], False, [HALT], HALT),
        ([DRAIN, HALT, SECOND_HALT], True, [DRAIN, HALT, SECOND_HALT], HALT),
    ],
)
def test_halt_stops_any_task_and_drain_stops_only_root_start(
    matching, is_root_start, expected_stopping, expected_selected
):
    assert filter_stopping_commands(matching, is_root_start=is_root_start) == expected_stopping
    assert decide_task(matching, is_root_start=is_root_start).command == expected_selected


def make_command(command_type="halt", at=100, cause_at=None, **scope):
    times = {"time": to_datetime(at), "cause_time": cause_at and to_datetime(cause_at)}
    return Command(command=command_type, id=f"{command_type}-{at}", scope=scope, reason="", message="text", **times)


@pytest.mark.parametrize("is_root_start", [False, True])
def test_nudges_stop_nothing_and_are_sorted_by_time_unless_task_is_halted(is_root_start):
    newer, older = make_command("nudge", 2), make_command("nudge", 1)
    assert decide_task([newer, older], is_root_start=is_root_start) == (None, [older, newer])
    assert decide_task([newer, HALT], is_root_start=is_root_start) == (HALT, [])


@pytest.mark.parametrize(
    ("command", "started_at", "is_known_at_start", "is_exempt"),
    [
        pytest.param(make_command(cause_at=99, root_id="t"), 200, True, True, id="earlier run"),
        pytest.param(make_command(cause_at=99, root_id="t"), 50, True, True, id="earlier run, slow clock"),
        pytest.param(make_command(cause_at=99, root_id="t"), 99.5, False, True, id="in flight at the start"),
        pytest.param(make_command(cause_at=99, root_id="t"), 99, False, False, id="this run"),
        pytest.param(make_command(cause_at=99, root_id="t"), 4000, False, False, id="this run, fast clock"),
        pytest.param(make_command(root_id="t"), 200, True, False, id="operator's halt"),
        pytest.param(make_command(cause_at=99, root_id="root"), 200, True, False, id="root's halt"),
    ],
)
def test_run_is_exempt_only_from_engine_commands_of_earlier_runs(command, started_at, is_known_at_start, is_exempt):
    run = Run.from_commands("t", started_at, [command] * is_known_at_start)
    assert decide_task([command], is_root_start=False, runs=[run]).command == (None if is_exempt else command)
