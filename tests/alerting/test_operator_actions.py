"""The dispatcher's handling of an operator's commands and manual resolutions."""

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.alerting.operator_alerts import build_command_alerts
from haltwire.schemas.delivery_requests import ResolveAlert
from haltwire.schemas.settings.routing import Routing
from tests.support.alerts import T0, build_alert
from tests.support.status import build_command, build_store


def test_only_recent_fleet_wide_operator_command_is_announced_and_only_once():
    operator_commands = [
        build_command("fleet"),
        build_command("fleet+"),
        build_command("old", at=T0 - 7200),
        build_command("team", team="a"),
    ]
    commands = [command.model_copy(update={"author": "alice"}) for command in operator_commands]
    store, dispatcher = build_store(*commands, build_command("engine")), Dispatcher(Routing())
    for now in T0, T0 + 1:
        for alert in build_command_alerts(store.commands, now):
            dispatcher.emit_alert(alert, now)
    assert [alert.summary for alert in dispatcher.drain_emitted_alerts()] == ["alice halted the whole fleet: why"]


def test_manually_resolved_alert_gains_final_cost_when_its_task_ends():
    dispatcher, alert = Dispatcher(Routing()), build_alert()
    dispatcher.process_alert(alert, T0)
    dispatcher.process_request(ResolveAlert(fingerprint=alert.fingerprint, author="alice", reason="seen"), T0 + 1)
    evidence = {"spent_usd": 1.36, "outcome": "success"}
    dispatcher.process_alert(alert.build_resolved(T0 + 2).model_copy(update={"evidence": evidence}), T0 + 2)
    ((_, _, status),) = dispatcher.drain_status_changes()
    assert (status.resolution.summary, status.resolution.evidence) == ("Resolved by alice: seen", evidence)
