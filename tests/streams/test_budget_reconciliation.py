"""Commands and alerts follow reloads, operator requests and the loss of the control topic."""

import pytest

from haltwire.cli.output.status import render_overview
from haltwire.common.formatting import format_scope
from haltwire.operations.formatting import format_limit
from haltwire.schemas.api.requests import HaltRequest, RaiseLimitRequest, ResumeRequest
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.status_records import BudgetStatus
from haltwire.status.queries import StatusQueries
from tests.support.events import T0, make_end, make_start, make_step
from tests.support.stages import InMemoryStages


def build_config(**fields):
    return {"budgets": [{"name": "b", "per": "day", "limit_usd": 5} | fields]}


def produce_spend(stages, cost_usd, task_id="t", **fields):
    stages.produce_events([make_step(task_id, stages.now - T0, cost_usd=cost_usd, **fields)])
    stages.run_rounds(rounds=6)


def create_exceeded_stages(**fields):
    stages = InMemoryStages(build_config(**fields), T0)
    produce_spend(stages, 6)
    return stages


def submit_request(stages, request_type, **fields):
    message = stages.submit_request(request_type, **fields).message
    stages.run_rounds(rounds=6)
    return message


def list_active(stages):
    return [command.command for command in stages.list_active_commands()]


def get_last_alert(stages):
    return stages.read_output_records("budget_exceeded")[-1]


@pytest.mark.parametrize(("per", "command_type"), [("day", "drain"), ("task", "halt")])
def test_reloads_of_an_exceeded_budget_keep_its_command_and_alert_current(per, command_type):
    stages = create_exceeded_stages(per=per, enforce=False)
    for config, expected_commands, expected_text in (
        (build_config(per=per), [command_type], "limit of $5.00; "),
        ({}, [], None),
        (build_config(per=per), [command_type], "limit of $5.00; "),
        (build_config(per=per, action="halt"), ["halt"], "limit of $5.00; halting"),
        (build_config(per=per, limit_usd=4, action="halt"), ["halt"], "limit of $4.00; halting"),
        (build_config(per=per, limit_usd=7), [], None),
    ):
        stages.reload_config(config)
        stages.run_rounds(rounds=6)
        alert = get_last_alert(stages)
        assert (list_active(stages), alert["status"]) == (expected_commands, "firing" if expected_text else "resolved")
        assert (expected_text or "") in alert["summary"]
    record_ids = [record["id"] for record in stages.read_output_records()]
    assert len(record_ids) == len(set(record_ids)), "delivery and agents ignore an id that they have seen"


@pytest.mark.parametrize("per", ["day", "task"])
@pytest.mark.parametrize("is_checkpointed", [True, False])
def test_command_returns_after_a_worker_with_the_old_configuration_has_owned_the_partition(per, is_checkpointed):
    stages = create_exceeded_stages(per=per)
    new_config = stages.config
    for stage_key in stages.stages:
        stages.save_checkpoint(stage_key)
    for config, command_count in ((Config(), 0), (new_config, 1)):
        stages.config = config
        for stage_key in stages.stages:
            stages.restart_stage(stage_key)
        stages.run_rounds(rounds=6)
        assert len(list_active(stages)) == command_count
        for stage_key in stages.stages if is_checkpointed else ():
            stages.save_checkpoint(stage_key)


@pytest.mark.parametrize("per", ["day", "task"])
def test_command_is_rewritten_after_the_control_topic_is_deleted(per):
    stages = create_exceeded_stages(per=per)
    commands = stages.list_active_commands()
    stages.delete_control_topic()
    stages.run_rounds(8)
    assert stages.list_active_commands() == commands != []


@pytest.mark.parametrize("per", ["day", "task"])
def test_resume_allows_a_stated_amount_and_then_the_budget_is_enforced_again(per):
    stages = create_exceeded_stages(per=per)
    assert "then allows $0.50 more, and is enforced again" in submit_request(stages, ResumeRequest, all=True)
    produce_spend(stages, 0.5)
    assert (list_active(stages), get_last_alert(stages)["status"]) == ([], "resolved")
    produce_spend(stages, 0.25)
    (command,) = stages.list_active_commands()
    assert "over its limit of $6.50" in command.reason


def test_no_limit_is_shown_with_its_author_until_a_limit_is_set_again():
    stages = create_exceeded_stages()
    assert "sets no limit" in submit_request(stages, ResumeRequest, no_limit=True)
    produce_spend(stages, 100)
    (status,) = stages.poll_status_topic().get_all(BudgetStatus).values()
    assert (list_active(stages), format_limit(status)) == ([], "today, limit removed by on-call")
    message = submit_request(stages, RaiseLimitRequest, budget="b", limit_usd=50)
    assert message.startswith("Lowered the limit of budget b from none to $50.00")
    assert "over its limit of $50.00 (raised by on-call)" in stages.list_active_commands()[0].reason


@pytest.mark.parametrize("per", ["day", "task"])
def test_no_limit_on_a_task_halt_is_shown_with_its_author_until_the_task_ends(per):
    def render_status():
        status = StatusQueries(stages.poll_status_topic(), stages.config, stages.now).get_status()
        return "\n".join(map(str, render_overview(status)))

    stages = create_exceeded_stages(per=per)
    produce_spend(stages, 1)
    submit_request(stages, ResumeRequest, scope="root_id=t", no_limit=True)
    for stage_key in list(stages.stages):
        stages.save_checkpoint(stage_key)
        stages.restart_stage(stage_key)
    produce_spend(stages, 100)
    assert "halt" not in list_active(stages)
    assert 'b root_id="t" $107.00 so far, limit removed by on-call' in render_status()
    stages.produce_events([make_end("t", stages.now - T0)])
    stages.run_rounds(rounds=6)
    assert "limit removed" not in render_status()


def test_limit_of_a_budget_with_one_scope_is_set_again_without_naming_the_scope():
    stages = InMemoryStages(build_config(match={"team": "x"}), T0)
    produce_spend(stages, 60, labels={"team": "x"})
    submit_request(stages, ResumeRequest, scope="team=x", no_limit=True)
    submit_request(stages, RaiseLimitRequest, budget="b", limit_usd=50)
    assert list_active(stages) == ["drain"]


def test_raise_of_one_scope_in_tokens_keeps_the_raise_of_all_scopes_in_dollars():
    stages = InMemoryStages(build_config(by="team", limit_tokens=1000), T0)
    produce_spend(stages, 30, labels={"team": "x"})
    submit_request(stages, RaiseLimitRequest, budget="b", limit_usd=40)
    submit_request(stages, RaiseLimitRequest, budget="b", scope="team=x", limit_tokens=2000)
    assert list_active(stages) == []


def test_raise_limit_result_names_the_scopes_that_it_does_not_change():
    stages = InMemoryStages(build_config(by="team"), T0)
    produce_spend(stages, 30, labels={"team": "x"})
    assert "check its spelling" in submit_request(stages, RaiseLimitRequest, budget="b", scope="team=y", limit_usd=9)
    submit_request(stages, RaiseLimitRequest, budget="b", scope="team=x", limit_usd=100)
    assert submit_request(stages, RaiseLimitRequest, budget="b", limit_usd=20) == (
        "Raised the limit of budget b from $9.00 to $20.00 until the day ends. "
        "This does not lower 1 scope that had been given a higher limit."
    )


def test_printed_scope_with_quotes_selects_its_command():
    stages = InMemoryStages(build_config(by="team"), T0)
    produce_spend(stages, 6, labels={"team": 'a", site="b\\'})
    submit_request(stages, ResumeRequest, scope=format_scope(stages.list_active_commands()[0].scope))
    assert list_active(stages) == []


def test_raise_for_all_scopes_lowers_no_scope_that_has_a_higher_limit():
    stages = InMemoryStages(build_config(by="team"), T0)
    for team in "ab":
        produce_spend(stages, 30, team, labels={"team": team})
    submit_request(stages, RaiseLimitRequest, budget="b", scope="team=a", limit_usd=100)
    submit_request(stages, RaiseLimitRequest, budget="b", limit_usd=40)
    submit_request(stages, RaiseLimitRequest, budget="b", scope="team=b", limit_usd=5)
    statuses = stages.poll_status_topic().get_all(BudgetStatus).values()
    assert {status.scope["team"]: status.limit_usd for status in statuses} == {"a": 100, "b": 5}
    assert [command.scope for command in stages.list_active_commands()] == [{"team": "b"}]


@pytest.mark.parametrize(
    ("request_type", "fields", "message"),
    [
        (ResumeRequest, {"allow_tokens": 5}, "no limit in tokens"),
        (ResumeRequest, {"allow_usd": 5, "no_limit": True}, "mutually exclusive"),
        (ResumeRequest, {"allow_usd": 0}, "greater than 0"),
        (RaiseLimitRequest, {"budget": "b", "limit_tokens": 5}, "no `limit_tokens`"),
        (RaiseLimitRequest, {"budget": "b"}, "either limit_usd or limit_tokens"),
    ],
)
def test_invalid_limit_change_error_names_the_cause(request_type, fields, message):
    with pytest.raises(HaltwireError, match=message):
        create_exceeded_stages().submit_request(request_type, **fields)


def test_allowance_halt_returns_after_its_resume_and_ends_with_its_drain():
    stages = create_exceeded_stages()
    produce_spend(stages, 1)
    submit_request(stages, ResumeRequest, scope="root_id=t")
    produce_spend(stages, 0.5)
    assert list_active(stages) == ["drain"]
    produce_spend(stages, 0.1)
    assert list_active(stages) == ["drain", "halt"]
    submit_request(stages, RaiseLimitRequest, budget="b", limit_usd=50)
    assert list_active(stages) == []


def test_halt_by_an_inherited_label_reaches_the_sub_task_and_ends_with_its_parent():
    stages = InMemoryStages({}, T0)
    stages.produce_events([make_start("root", labels={"team": "x"}), make_step("child", root_id="root")])
    stages.produce_events([make_step("labelled", root_id="root", labels={"team": "x"})])
    stages.run_rounds(rounds=6)
    submit_request(stages, HaltRequest, scope="team=x")
    assert [command.scope for command in stages.list_active_commands()] == [{"team": "x"}, {"task_id": "child"}]
    submit_request(stages, ResumeRequest, scope="team=x")
    assert list_active(stages) == []


def test_status_counts_all_scopes_and_lists_the_largest_and_the_unlabelled():
    stages = InMemoryStages(build_config(by="customer"), T0)
    stages.produce_events(
        make_end(f"t{n}", cost_usd=n / 100, labels={"customer": f"c{n}" if n > 1 else ""}) for n in range(1, 201)
    )
    stages.run_rounds(15, rounds=6)
    status = StatusQueries(stages.poll_status_topic(), stages.config, stages.now).get_status()
    assert [budget.scope["customer"] for budget in status.budgets] == ["c200", "c199", "c198", "c197", ""]
    assert status.budget_count == 200
    assert len(stages.status_store.get_all(BudgetStatus)) == 21


def test_budget_that_is_put_back_counts_the_spend_from_its_absence():
    stages = InMemoryStages(build_config(by="team"), T0)
    stages.reload_config({})
    produce_spend(stages, 6, labels={"team": "x"})
    stages.reload_config(build_config(by="team"))
    stages.run_rounds(rounds=6)
    assert [command.scope for command in stages.list_active_commands()] == [{"team": "x"}]
