"""`haltwire exec` as a process, against a stub worker."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from haltwire.client import Client, Memory
from haltwire.client.integrations import exec_command
from haltwire.client.integrations.worker_api import WorkerApi
from haltwire.common.label_lists import parse_label_list
from tests.support.programs import HALTWIRE, find_free_port, run_haltwire, wait_until
from tests.support.stub_worker import DRAINED, HALTED, run_stub_worker


@pytest.fixture
def worker(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HALTWIRE_", "OTEL_"))]:
        monkeypatch.delenv(name)
    with run_stub_worker() as worker:
        monkeypatch.setenv("HALTWIRE_URL", worker.url)
        yield worker


def start_script(script, *options):
    """Return the process once `script` has printed its first line."""
    command = [HALTWIRE, "exec", *options, "--", "sh", "-c", script]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    process.stdout.readline()
    return process


def list_outcomes(worker):
    return [event.get("outcome", event["type"]) for event in worker.events]


@pytest.mark.parametrize(
    ("command", "exit_code", "outcome"),
    [
        (["sh", "-c", 'test "$1" = --', "sh", "--"], 0, "success"),
        (["sh", "-c", "exit 3"], 3, "failed"),
        (["sh", "-c", "kill -PIPE $$"], 128 + signal.SIGPIPE, "failed"),
        (["no-such-program"], 127, "failed"),
        ([__file__], 126, "failed"),
    ],
)
def test_exit_status_is_passed_through_and_reported(worker, command, exit_code, outcome):
    result = run_haltwire("exec", "--", *command)
    assert result.returncode == exit_code and "Traceback" not in result.stderr
    assert list_outcomes(worker) == ["start", outcome]


@pytest.mark.parametrize(
    ("response", "options", "exit_code"),
    [({"check_response": DRAINED}, [], 75), ({"status": 503}, ["--fail-closed"], 75), ({"status": 401}, [], 125)],
)
def test_refused_program_does_not_run(worker, response, options, exit_code):
    vars(worker).update(response)
    result = run_haltwire("exec", *options, "--", "echo", "ran")
    assert (result.returncode, result.stdout, worker.events) == (exit_code, "", [])


def test_halt_kills_the_group_even_after_its_leader_has_exited(worker):
    script = "trap 'echo terminated; exit 0' TERM; (trap '' TERM; echo ready; exec sleep 600) & wait"
    with start_script(script, "--kill-after", "0.5") as process:
        worker.check_response = HALTED
        assert process.stdout.read() == "terminated\n"  # the pipe closes only when `sleep` has died
    assert process.returncode == 75 and list_outcomes(worker) == ["start", "halted"]
    assert worker.checks[-1]["heartbeat"] and not any(check["nudges"] for check in worker.checks)


def test_signals_are_forwarded(worker):
    script = "trap 'echo reloaded' USR1; trap 'exit 9' TERM; echo ready; while :; do read line; done"
    with start_script(script) as process:
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "reloaded\n"
        process.terminate()
    assert process.returncode == 9 and list_outcomes(worker) == ["start", "aborted"]


def test_program_runs_without_a_worker(worker, monkeypatch):
    monkeypatch.setenv("HALTWIRE_URL", f"127.0.0.1:{find_free_port()}")
    result = run_haltwire("exec", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (0, "ran\n") and "cannot be halted" in result.stderr


def test_start_is_reported_when_the_worker_returns(worker):
    worker.status, worker.check_response = 503, DRAINED
    with start_script("echo ready; cat") as process:
        worker.status = 200
        wait_until(lambda: worker.events)
    assert process.returncode == 0 and list_outcomes(worker) == ["start", "success"]


def test_fail_closed_ends_the_program_only_after_the_offline_limit(worker, monkeypatch):
    task = exec_command._Task(WorkerApi(), {"task_id": "t"}, fail_closed=True)
    worker.status = 503
    task.check_continue()
    assert task.refusal is None
    monkeypatch.setattr(exec_command, "MAX_OFFLINE_S", 0)
    task.check_continue()
    assert "--fail-closed" in task.refusal


def read_child_environment(*arguments):
    lines = run_haltwire("exec", *arguments, "--", "env", "-0").stdout.split("\0")
    return dict(line.split("=", 1) for line in lines if line)


def test_environment_joins_spans_and_clients_to_the_task(worker, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=a")
    monkeypatch.setenv("HALTWIRE_AGENT_TOKEN", "secret")
    environment = read_child_environment("--id", "outer", "--", HALTWIRE, "exec", "--id=job", "--label", "team=a,b")
    assert parse_label_list(environment["OTEL_RESOURCE_ATTRIBUTES"], "") == {
        "service.name": "a",
        "haltwire.task_id": "job",
        "haltwire.root_id": "outer",
        "haltwire.task_type": "env",
        "haltwire.label.team": "a,b",
    }
    assert environment["OTEL_EXPORTER_OTLP_ENDPOINT"] == worker.url
    assert environment["OTEL_EXPORTER_OTLP_HEADERS"] == "Authorization=Bearer%20secret"
    monkeypatch.setenv("HALTWIRE_ROOT_ID", environment["HALTWIRE_ROOT_ID"])
    with Client(Memory()) as client:
        assert client.task("price").root_id == "outer"


def test_token_is_not_given_to_another_exporter(worker, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://collector.example/v1/traces")
    monkeypatch.setenv("HALTWIRE_AGENT_TOKEN", "secret")
    assert "OTEL_EXPORTER_OTLP_HEADERS" not in read_child_environment()


def test_interactive_program_has_the_terminal_and_job_control(worker):
    def send_and_expect(text, expected_output):
        output = bytearray()

        def has_output():
            while select.select([terminal], [], [], 0)[0]:
                output.extend(os.read(terminal, 4096))
            return expected_output.encode() in output

        os.write(terminal, text.encode())
        wait_until(has_output, description=repr(expected_output))

    program = "while True: print(input(str(6 * 7)).upper())"
    terminal, child_terminal = pty.openpty()
    login = (
        "import os, signal; os.login_tty(0);"
        "signal.signal(signal.SIGINT, signal.SIG_DFL);"  # it is ignored if pytest is a background job
        "os.execvp('bash', ['bash', '--norc', '--noediting', '+o', 'history', '-i'])"
    )
    with subprocess.Popen([sys.executable, "-c", login], stdin=child_terminal) as shell:
        try:
            send_and_expect(f"{HALTWIRE} exec -- {sys.executable} -c '{program}'\n", "42")
            send_and_expect("first\n", "FIRST\r\n42")
            send_and_expect("\x1a", "Stopped")
            send_and_expect("fg\nsecond\n", "SECOND\r\n42")
            send_and_expect("\x03", "KeyboardInterrupt")
            wait_until(lambda: list_outcomes(worker) == ["start", "wait", "aborted"])
            send_and_expect("echo status=$?\n", "status=130")
        finally:
            os.close(terminal)
            os.close(child_terminal)
            shell.kill()
