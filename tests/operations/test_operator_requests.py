"""The operator's commands and the JSON API, with no worker and with two workers."""

import getpass
import json
import os
import pty
import re
import subprocess
import time

import pytest

from haltwire.cli.main import main
from haltwire.common.kafka import compute_partition
from tests.support.console import OperatorApi, build_loop_events, build_spend_events
from tests.support.fleets import get_midday_zone
from tests.support.kafka import create_test_cluster
from tests.support.programs import HALTWIRE, find_free_port, wait_until

OPERATOR_TOKEN, AGENT_TOKEN = "the-operators-token", "an-agents-token"
NAMED_TOKENS = [{"name": "alice", "token": "alices-token"}, {"name": "bob", "token": "bobs-token", "role": "viewer"}]


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments, exit_code=0):
        assert main(list(map(str, arguments))) == exit_code, capsys.readouterr()
        return capsys.readouterr()[exit_code]

    return run_command


def test_halt_and_resume_succeed_without_worker(kafka, run_cli):
    config = "--config", kafka.write_config_file()
    run_cli(
        "halt", "team=shop", "--scope", "site=a.example", "--drain", "--for", "30m", "--reason", "bad prices", *config
    )
    assert "--yes" in run_cli("halt", "--reason", "all wrong", *config, exit_code=1)
    assert "--reason" in run_cli("halt", "--yes", *config, exit_code=1)
    (drain,) = kafka.read_records("control")
    assert (drain["command"], drain["scope"]) == ("drain", {"team": "shop", "site": "a.example"})
    assert (drain["reason"], drain["author"]) == ("bad prices", getpass.getuser())

    (halt,) = json.loads(run_cli("halt", "--reason", "all wrong", "--yes", "--json", *config))["commands"]
    output = run_cli("resume", "--yes", *config)
    assert "Resumed the halt of the fleet. Still active: 1 command." in output
    assert drain["id"] in output
    assert [resume["lifts"] for resume in kafka.read_records("control", command="resume")] == [halt["id"]]
    assert all(key.decode() == json.loads(value)["id"] for key, value in kafka.read_raw(kafka.topics.control))
    assert "No worker has reported" in run_cli("status", *config)
    entries = json.loads(run_cli("history", "--json", *config))["entries"]
    assert [entry["action"] for entry in entries] == ["resume", "halt", "drain"]


@pytest.mark.parametrize(("prompt_input", "expected_count"), [("y", 1), ("", 0)])
def test_halt_on_terminal_prompts_for_reason_and_confirmation(kafka, prompt_input, expected_count):
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, f"all wrong\n{prompt_input}\n".encode())
    process = subprocess.run(
        [HALTWIRE, "halt", "-c", kafka.write_config_file()], stdin=slave_fd, capture_output=True, text=True
    )
    os.close(master_fd)
    os.close(slave_fd)
    assert re.search(r"in the whole fleet\. .* Continue\?", process.stderr)
    assert (len(kafka.read_records("control", reason="all wrong")), process.returncode) == (
        expected_count,
        1 - expected_count,
    )


def test_halt_with_missing_topic_or_unreachable_worker_fails(kafka, run_cli):
    mistyped_config = kafka.write_config_file(
        {"kafka": {**kafka.section, "topics": {"control": f"{kafka.topics.control}-typo"}}}
    )
    assert "cannot find topic" in run_cli("halt", "team=a", "-r", "x", "-c", mistyped_config, exit_code=1)
    assert "no response from" in run_cli(
        "halt", "team=a", "-r", "x", "--url", f"127.0.0.1:{find_free_port()}", exit_code=1
    )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    config = {
        "timezone": get_midday_zone(),
        "server": {"operator_token": OPERATOR_TOKEN, "agent_token": AGENT_TOKEN, "tokens": NAMED_TOKENS},
        "budgets": [{"name": "team", "per": "day", "by": ["team"], "limit_usd": 10}],
    }
    with create_test_cluster(tmp_path_factory.mktemp("fleet")) as kafka:
        workers = [kafka.start_worker(config, wait=False) for _ in range(2)]
        kafka.urls, kafka.config_path = [worker.wait_until_ready().url for worker in workers], workers[0].config_path
        kafka.apis = [OperatorApi(url, OPERATOR_TOKEN) for url in kafka.urls]
        wait_until(lambda: len(kafka.apis[0].get("status")["workers"]) == 2, description="both workers to serve")
        yield kafka


@pytest.fixture(params=["kafka", "url"])
def transport(request, fleet, monkeypatch):
    """A label value unique to the test, followed by the CLI options that select Kafka or a worker's URL."""
    monkeypatch.setenv("HALTWIRE_OPERATOR_TOKEN", OPERATOR_TOKEN)
    options = ("--config", fleet.config_path) if request.param == "kafka" else ("--url", fleet.urls[1])
    return request.node.name, *options


def test_status_is_identical_on_both_workers_and_cli(fleet, run_cli):
    fleet.produce_events(event for index in range(12) for event in build_loop_events(f"same-{index}", task_type="same"))
    fleet.produce_events(
        event for index in range(12) for event in build_spend_events(f"same-spend-{index}", 0.25, team="same")
    )

    def extract_alerts_and_spend(status):
        groups = [group for summary in status["alerts"] for group in summary["groups"]]
        alerts = [(group["count"], group["latest"]) for group in groups if group["labels"] == {"task_type": "same"}]
        return alerts, [budget["spent_usd"] for budget in status["budgets"] if budget["scope"] == {"team": "same"}]

    def get_complete_result(api):
        alerts, spent = result = extract_alerts_and_spend(api.get("status"))
        return [count for count, _ in alerts] == [12] and spent == [3] and result

    first, second = (wait_until(lambda api=api: get_complete_result(api)) for api in fleet.apis)
    cli_status = json.loads(run_cli("status", "--json", "-c", fleet.config_path))
    assert first == second == extract_alerts_and_spend(cli_status)
    assert "12 open" in run_cli("status", "-c", fleet.config_path)
    assert len(run_cli("status", "--alerts", "task_type=same", "-c", fleet.config_path).splitlines()) == 12


def test_either_worker_shows_tasks_of_every_partition(fleet, run_cli, transport):
    job, *transport_options = transport
    task_ids = [f"{job}-{index}" for index in range(16)]
    assert len({compute_partition(task_id, 4) for task_id in task_ids}) == 4
    for index, task_id in enumerate(task_ids):
        fleet.produce_events(build_spend_events(task_id, index / 100, job=job))
    for api in fleet.apis:
        wait_until(lambda api=api: api.get("tasks", match=f"job={job}")["count"] == 16)
        task_list = api.get("tasks", match=f"job={job}", limit=5)
        assert ([task["task_id"] for task in task_list["tasks"]], task_list["missing"]) == (task_ids[:-6:-1], [])
        assert [api.get("task", id=task_id)["task"]["steps"] for task_id in task_ids] == [1] * 16
    lines = run_cli("tasks", f"job={job}", *transport_options).splitlines()
    assert [line.split()[0] for line in lines[1:]] == task_ids[::-1]
    assert "Cost: $0.15 so far" in run_cli("task", task_ids[-1], *transport_options)
    assert "no task has the id" in run_cli("task", "a/../unknown", *transport_options, exit_code=1)

    assert "matches 16 running tasks" in run_cli("halt", f"job={job} task_type=research", "-n", *transport_options)
    output = run_cli("halt", f"job={job.upper()}", "-r", "mistyped", *transport_options)
    assert f'It matches nothing now: no running task is in this scope. Did you mean job="{job}"?' in output
    assert "nothing was done" in run_cli("halt", f"job={job.upper()}", "-r", "mistyped", *transport_options)


def test_named_token_is_the_author_and_viewer_changes_nothing(fleet, run_cli, monkeypatch):
    url_options = "--url", fleet.urls[0]
    monkeypatch.setenv("HALTWIRE_TOKEN", "alices-token")
    run_cli("halt", "job=named", "-r", "named", "--author", "somebody else", *url_options)
    monkeypatch.setenv("HALTWIRE_TOKEN", "bobs-token")
    assert "cannot change anything" in run_cli("resume", "job=named", *url_options, exit_code=1)
    (entry,) = json.loads(run_cli("history", "job=named", "--json", *url_options))["entries"]
    assert (entry["author"], entry["is_author_verified"], entry["reason"]) == ("alice", True, "named")
    assert 'job="named"' in run_cli("status", "--commands", "author=alice", *url_options)


def test_request_past_its_deadline_is_not_applied(fleet):
    response = fleet.apis[0].post("halt", scope="job=late", reason="late", deadline=time.time() - 1)
    assert (response.status_code, fleet.read_records("control", reason="late")) == (412, [])


def test_raise_limit_resumes_drain_and_records_author(fleet, run_cli, transport):
    team, *transport_options = transport
    fleet.produce_events(build_spend_events(team, 11, team=team))
    (drain,) = wait_until(lambda: fleet.apis[1].list_active_commands(team=team))
    output = run_cli(
        "raise-limit", "team", "$25", f"team={team}", "-r", "a launch", "--author", "on-call", *transport_options
    )
    assert "from $10.00 to $25.00" in output
    (resume,) = wait_until(lambda: fleet.read_records("control", lifts=drain["command"]["id"]))
    assert resume["author"] == "on-call"
    assert resume["reason"].endswith("a launch")

    def list_entries():
        entries = json.loads(run_cli("history", f"team={team}", "--json", *transport_options))["entries"]
        return len(entries) == 3 and {(entry["action"], entry["author"]) for entry in entries}

    assert wait_until(list_entries) == {("drain", "haltwire"), ("raise-limit", "on-call"), ("resume", "on-call")}


def test_silence_is_added_listed_and_expired(fleet, run_cli, transport):
    task_id, *transport_options = transport
    silence = json.loads(
        run_cli("silence", "add", f"task_id={task_id}", "--for", "2h", "-r", "known", "--json", *transport_options)
    )["silence"]
    fleet.produce_events(build_loop_events(task_id))
    line = fleet.apis[1].wait_for_alert(task_id=task_id)
    assert line["muted"] == "silenced"
    assert f"silenced by {getpass.getuser()}" in run_cli("status", line["fingerprint"], *transport_options)
    assert silence["id"] in run_cli("silence", "list", *transport_options)
    run_cli("silence", "expire", silence["id"][:8], *transport_options)
    wait_until(lambda: fleet.apis[1].wait_for_alert(task_id=task_id)["muted"] is None)
    assert silence["id"] not in run_cli("silence", "list", *transport_options)
    assert silence["id"] in run_cli("silence", "list", "--all", *transport_options)
    history = fleet.apis[0].get("history", match=f"task_id={task_id}")
    assert [entry["action"] for entry in history["entries"]] == ["expire-silence", "silence"]


def test_tail_streams_firing_alert_manual_resolution_and_halt(fleet, run_cli, transport):
    task_id, *transport_options = transport
    tail = subprocess.Popen(
        [HALTWIRE, "tail", "--json", *transport_options], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        assert b"Following" in tail.stderr.readline()
        records = (json.loads(line) for line in tail.stdout if task_id.encode() in line)
        fleet.produce_events(build_loop_events(task_id))
        assert next(records)["status"] == "firing"
        fingerprint = fleet.apis[1].wait_for_alert(task_id=task_id)["fingerprint"]
        run_cli("resolve", fingerprint, "-r", "looked at", "--author", "on-call", *transport_options)
        assert next(records)["summary"] == "Resolved by on-call: looked at"
        run_cli("halt", f"root_id={task_id}", "-r", "enough", *transport_options)
        assert next(records)["command"] == "halt"
    finally:
        tail.kill()
        tail.communicate()
    wait_until(lambda: fleet.apis[1].get(f"alerts/{fingerprint}")["status"]["state"] == "resolved")
    assert "is already resolved" in run_cli("resolve", fingerprint, "-r", "again", *transport_options, exit_code=1)


def test_resume_with_duration_reissues_command_on_expiry(fleet):
    api = fleet.apis[0]
    (first,) = api.post("halt", scope={"team": "paused"}, reason="broken").json()["commands"]
    assert api.post("resume", ids=[first["id"]], duration="1s").status_code == 200
    (reissued,) = wait_until(
        lambda: [entry for entry in api.list_active_commands(team="paused") if entry["command"]["id"] != first["id"]]
    )
    assert (reissued["command"]["reason"], reissued["paused_until"]) == ("broken", None)


def test_console_and_api_require_operator_token(fleet, run_cli, monkeypatch):
    for token, expected_status in (None, 401), (AGENT_TOKEN, 403):
        api = OperatorApi(fleet.urls[0], token)
        paths = "/", "/alerts", "/alerts/x", "/silences", "/api/status", "/api/alerts", "/api/silences", "/api/tail"
        assert {api.http.get(path).status_code for path in paths} == {expected_status}
        assert api.post("halt", scope="team=refused", reason="x").status_code == expected_status
    monkeypatch.delenv("HALTWIRE_OPERATOR_TOKEN", raising=False)
    assert "HALTWIRE_OPERATOR_TOKEN" in run_cli("status", "--url", fleet.urls[0], exit_code=1)
    assert fleet.read_records("control", scope={"team": "refused"}) == []


def test_cli_uses_environment_token_if_configured_secret_is_missing(fleet, run_cli, monkeypatch):
    monkeypatch.setenv("HALTWIRE_OPERATOR_TOKEN", OPERATOR_TOKEN)
    config_path = fleet.write_config_file({"server": {"operator_token": "${file:only-on-the-workers}"}})
    assert "Engine:" in run_cli("status", "--url", fleet.urls[0], "-c", config_path)
    assert "no console at that path" in run_cli("status", "--url", f"{fleet.urls[0]}/alerts/94eba3d2", exit_code=1)


@pytest.mark.parametrize(
    ("body", "content_type", "status"),
    [
        ('{"reason": "bad"}', "application/json", 409),
        ('{"reason": "bad", "confirm": true}', "text/plain", 415),
        ('{"reason": "bad", "confirm": true, "scope": 7}', "application/json", 400),
        ('{"reason": "\\ud800", "confirm": true}', "application/json", 400),
        ("[]", "application/json", 400),
        pytest.param("[" * 50_000, "application/json", 400, id="deep"),
        pytest.param(" " * 100_000, "application/json", 413, id="large"),
    ],
)
def test_invalid_api_request_returns_json_error(fleet, body, content_type, status):
    response = fleet.apis[0].http.post("/api/halt", content=body, headers={"Content-Type": content_type})
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert fleet.apis[0].list_active_commands() == []
