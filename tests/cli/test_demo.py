import os
import re
from datetime import UTC, datetime, timedelta

import pytest

from haltwire.cli.demo.local import build_demo_config, verify_deliveries
from haltwire.cli.demo.scenario import check_no_false_positives
from haltwire.client import Memory
from haltwire.drills.fake_receivers import PagerDuty, Slack
from haltwire.drills.simulated_fleet import FAULTS, HEALTHY_JOBS, Agent, Fleet
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Alert
from haltwire.streams.replay import Replay
from tests.support.programs import find_free_port, run_haltwire


def test_demo_ignores_user_configuration_and_delivers_every_alert(tmp_path):
    (tmp_path / "haltwire.yaml").write_text("not: [valid")
    unused_address = f"127.0.0.1:{find_free_port()}"
    environment = os.environ | {
        "HALTWIRE_BROKERS": unused_address,
        "HALTWIRE_URL": f"http://{unused_address}",
        "HALTWIRE_OPERATOR_TOKEN": "x",
        "HTTP_PROXY": f"http://{unused_address}",
        "SLACK_WEBHOOK_URL": "not a URL",
        "PYTHONIOENCODING": "utf-8",
    }
    result = run_haltwire("demo", cwd=tmp_path, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert dict(re.findall(r"(?:warning|critical) +(\w+)  → (.*)", result.stdout)) == {
        **dict.fromkeys(
            ["loop", "empty_streak", "identical_results", "step_anomaly", "cost_spike", "budget_warning"], "Slack"
        ),
        **dict.fromkeys(["false_success", "budget_exceeded"], "Slack, PagerDuty"),
    }
    unwrapped_output = " ".join(result.stdout.split())
    assert re.search(r"halt the fleet.*agents have stopped.*No healthy agent was flagged", unwrapped_output)
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("seed", range(3))
def test_simulated_fleet_raises_alerts_only_for_injected_faults(seed):
    memory, records = Memory(), []
    fleet = Fleet(memory, step_duration_s=0)
    healthy_agent, faulty_agent = Agent(fleet, seed), Agent(fleet, seed)
    for agent, job in [(healthy_agent, job) for job in HEALTHY_JOBS * 10] + [
        (faulty_agent, fault.job) for fault in FAULTS
    ]:
        agent.run_job(job, repeat=False)
    Replay(Config(), records.append).run(memory.events)
    alerts = [record for record in records if isinstance(record, Alert)]
    assert {alert.name for alert in alerts} == {"empty_extraction", *(fault.alert_name for fault in FAULTS)}
    check_no_false_positives(alerts, [faulty_agent])
    with pytest.raises(HaltwireError, match="a healthy agent was flagged"):
        check_no_false_positives(alerts, [healthy_agent])


def test_verify_deliveries_with_undelivered_alert_raises():
    with pytest.raises(HaltwireError, match=r"loop.* did not reach Slack"):
        verify_deliveries(Slack(), PagerDuty())


@pytest.mark.parametrize("time_of_day", ["23:59:59", "00:00:00", "22:59:59", "11:59:59"])
def test_demo_config_at_any_start_time_avoids_daily_budget_reset(time_of_day):
    now = datetime.fromisoformat(f"2027-01-31T{time_of_day}").replace(tzinfo=UTC)
    zone = build_demo_config("127.0.0.1:9092", "http://127.0.0.1/slack", "http://127.0.0.1/pager", now).zone
    assert now.astimezone(zone).date() == (now + timedelta(minutes=30)).astimezone(zone).date()
