"""`haltwire exec`: runs a program as a task, checks the task while it runs, and ends the program on a halt."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from haltwire.client.integrations.process_group import ProcessGroup, block_signals
from haltwire.client.integrations.task_identity import build_child_environment, build_header
from haltwire.client.integrations.worker_api import JsonObject, WorkerApi, WorkerUnavailableError
from haltwire.schemas.errors import HaltwireError

EXIT_REFUSED = os.EX_TEMPFAIL
EXIT_INVALID_SETTINGS, EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND = 125, 126, 127  # as in env(1) and timeout(1)
MAX_OFFLINE_S = 30
"""With `--fail-closed`, a running program survives a worker's restart that is shorter than this."""
_CHECK_INTERVAL_S = 0.5
_END_RETRY_S = 5


def run_program(
    command: list[str],
    *,
    task_id: str | None,
    task_type: str | None,
    labels: dict[str, str],
    kill_after_s: float,
    fail_closed: bool,
) -> int:
    """Return the exit status for this process."""
    try:
        if not (command and command[0]):
            raise HaltwireError("expected a command after --")
        worker = WorkerApi()
        header = build_header(task_id or os.urandom(12).hex(), task_type or Path(command[0]).name, labels)
        task = _Task(worker, header, fail_closed)
        refusal = task.check_start()
    except HaltwireError as error:
        _print_message(str(error))
        return EXIT_INVALID_SETTINGS
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if refusal:
        _print_message(refusal)
        return EXIT_REFUSED

    with block_signals() as signal_mask:
        task.report_start()
        try:
            group = ProcessGroup(command, build_child_environment(header, worker), signal_mask)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            message = f"{command[0]}: {'command not found' if is_missing else error.strerror}"
            _print_message(message)
            task.report_end("failed", message)
            return EXIT_NOT_FOUND if is_missing else EXIT_NOT_EXECUTABLE
        has_exited = Event()
        supervisor = Thread(target=_supervise_program, args=(task, group, has_exited, kill_after_s), daemon=True)
        supervisor.start()
    exit_code = group.wait_for_exit(on_suspend=task.report_suspension)
    has_exited.set()
    supervisor.join()
    return _finish_task(task, group, exit_code)


def _supervise_program(task: _Task, group: ProcessGroup, has_exited: Event, kill_after_s: float) -> None:
    """The last check follows the exit: a program that its own hook or client has stopped may exit with 0."""
    is_last_check = False
    while not (task.refusal or is_last_check):
        is_last_check = has_exited.wait(_CHECK_INTERVAL_S)
        task.check_continue()
    if task.refusal:
        group.terminate(kill_after_s)


def _finish_task(task: _Task, group: ProcessGroup, exit_code: int) -> int:
    if task.refusal:
        _print_message(task.refusal)
        task.report_end("halted", task.refusal)
        return EXIT_REFUSED
    if not exit_code:
        task.report_end("success", None)
        return 0
    is_aborted = group.is_interrupted or exit_code in (-signal.SIGINT, 128 + signal.SIGINT)
    cause = f"exit status {exit_code}" if exit_code > 0 else f"signal {-exit_code}"
    task.report_end("aborted" if is_aborted else "failed", cause)
    if group.is_interrupted_by_key:  # a script that runs this command must stop too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.killpg(0, signal.SIGINT)
    return exit_code if exit_code > 0 else 128 - exit_code


class _Task:
    def __init__(self, worker: WorkerApi, header: JsonObject, fail_closed: bool) -> None:
        self.refusal: str | None = None
        """Why the running program must end."""
        self._worker, self._header, self._fail_closed = worker, header, fail_closed
        self._started_at = self._last_response_at = time.monotonic()
        self._is_offline = self._has_checked_start = False
        self._unsent_events: list[JsonObject] = []

    def check_start(self) -> str | None:
        """Return why the program may not start. Raises `HaltwireError` if the worker rejects the token or a label."""
        try:
            return self._post_check().get("reason")
        except WorkerUnavailableError as error:
            if self._fail_closed:
                return f"{error}; --fail-closed is set"
            self._record_failure(error)
            return None

    def check_continue(self) -> None:
        try:
            decision = self._post_check()
        except HaltwireError as error:
            self._record_failure(error)
            if self._fail_closed and time.monotonic() - self._last_response_at > MAX_OFFLINE_S:
                self.refusal = f"{error}; --fail-closed is set"
            return
        if self._is_offline:
            self._is_offline = False
            _print_message("the worker answers again")
        # A drain is the answer only to a delayed first check, when the program is already running.
        if decision.get("command", {}).get("command") == "halt":
            self.refusal = decision["reason"]
        else:
            with suppress(HaltwireError):
                self._send_events()

    def report_start(self) -> None:
        self._unsent_events.append(self._build_event("start"))
        if not self._is_offline:
            with suppress(HaltwireError):  # the next check retries
                self._send_events()

    def report_suspension(self) -> None:
        with suppress(HaltwireError):
            self._worker.post_events([self._build_event("wait", reason="its shell to resume it")])

    def report_end(self, outcome: str, error_message: str | None) -> None:
        duration_s, deadline = time.monotonic() - self._started_at, time.monotonic() + _END_RETRY_S
        self._unsent_events.append(
            self._build_event("end", outcome=outcome, error=error_message, duration_s=duration_s)
        )
        while self._unsent_events:
            try:
                self._send_events()
            except HaltwireError as error:
                # If no worker has ever answered, there is no open task to stall.
                if time.monotonic() > deadline or not self._has_checked_start:
                    _print_message(f"the task's end was not reported: {error}")
                    return
                time.sleep(_CHECK_INTERVAL_S)

    def _post_check(self) -> JsonObject:
        """The nudges are left for the program's own hooks or client, which can reach its model."""
        fields = {"starting": not self._has_checked_start, "heartbeat": self._has_checked_start, "nudges": False}
        decision = self._worker.post_check(self._header | fields)
        self._has_checked_start, self._last_response_at = True, time.monotonic()
        return decision

    def _send_events(self) -> None:
        if self._unsent_events:
            self._worker.post_events(self._unsent_events)
            self._unsent_events = []

    def _record_failure(self, error: HaltwireError) -> None:
        if not self._is_offline:
            self._is_offline = True
            _print_message(f"{error}; the program cannot be halted until a worker answers")

    def _build_event(self, event_type: str, **fields: object) -> JsonObject:
        return {"type": event_type, "id": os.urandom(8).hex(), "time": time.time(), **self._header, **fields}


def _print_message(message: str) -> None:
    text = "".join(character if character.isprintable() else " " for character in message)
    with suppress(OSError):  # a closed pipe or terminal must not end the supervision
        print(f"haltwire: {text}", file=sys.stderr, flush=True)
