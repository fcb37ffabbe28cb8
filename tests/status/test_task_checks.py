from haltwire.schemas.api.check import CheckRequest
from haltwire.schemas.config import Config
from haltwire.schemas.records import Command, to_datetime
from haltwire.status.store import StatusStore
from haltwire.status.task_checks import TaskChecker
from tests.support.events import T0, make_event, make_start, run_replay


def find_refusal(events, command_type, scope, **request):
    store = StatusStore()
    store.add_command(Command(command=command_type, id="c", scope=scope, time=to_datetime(T0), reason="why"))
    checker = TaskChecker(store, run_replay(events).engine.tasks.tasks.rows.get)
    return checker.check_task(CheckRequest(**request), Config(), T0).decision.command


def test_check_of_sub_task_inherits_labels_of_root_except_site():
    events = [make_start(labels={"team": "shop"}, url="https://shop.example/")]
    assert find_refusal(events, "halt", {"team": "shop"}, task_id="sub", root_id="t")
    assert not find_refusal(events, "halt", {"site": "shop.example"}, task_id="sub", root_id="t")


def test_drain_does_not_refuse_start_that_continues_waiting_task():
    events = [make_start(), make_event("wait", at=1)]
    assert not find_refusal(events, "drain", {}, task_id="t", task_type="refund", starting=True)
    assert find_refusal(events, "drain", {}, task_id="new", task_type="refund", starting=True)


def test_drain_of_site_refuses_start_whose_url_has_that_host():
    scope = {"site": "shop.example"}
    assert find_refusal([], "drain", scope, task_id="new", url="https://Shop.example/kettle", starting=True)
    assert not find_refusal([], "drain", scope, task_id="new", url="https://other.example/", starting=True)
