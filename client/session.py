"""State shared by a client's tasks: the connection, the running tasks and command acknowledgements."""

import ctypes
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import RLock

from haltwire.client.action_checks import ActionChecker
from haltwire.client.connection import Connection
from haltwire.client.encoder import EventEncoder, EventFields, log
from haltwire.client.errors import Blocked, Drained, Halted, Offline, Unauthorized
from haltwire.client.lifecycle import register_session, unregister_session
from haltwire.client.memory import MemoryConnection
from haltwire.common.commands import CommandSet
from haltwire.common.decision import Run, decide_task, format_refusal, remove_exempt_commands
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.records import Command


@dataclass(eq=False)
class CommandTarget:
    """An entity that commands apply to: a task, or the client itself."""

    header: EventFields
    """The fields included in each of its events."""
    labels: dict[str, str]
    """The labels that command scopes are matched against."""
    acknowledged_ids: set[str] = field(default_factory=set)
    runs: tuple[Run, ...] = ()
    """The runs of the task's ancestors in this process and, once it has started, its own."""


@dataclass(eq=False, kw_only=True)
class Session:
    create_connection: Callable[[CommandSet], Connection | MemoryConnection]
    encoder: EventEncoder
    action_checker: ActionChecker | None
    """None for a `Memory`, which has no rules."""
    agent: str
    labels: Mapping[str, str]
    clock: Callable[[], float]
    start_timeout_s: float
    max_offline_s: float | None

    def __post_init__(self) -> None:
        self.running_tasks: dict[CommandTarget, Callable[[], None]] = {}
        """Maps each running task to its abort callback."""
        self._is_closed = self._has_waited = False
        self._known_commands = CommandSet()
        self._lock = RLock()  # reentrant: the SIGTERM handler may interrupt a holder
        self._connection: Connection | MemoryConnection | None = None
        self._open_connection()
        register_session(self)

    @property
    def connection(self) -> Connection | MemoryConnection:
        return self._connection or self._open_connection()

    def send_event(self, target: CommandTarget, fields: EventFields) -> None:
        fields["time"] = self.clock()
        self.connection.enqueue_event(target.header, fields)

    def is_ready(self) -> bool:
        return self.connection.wait_for_commands(0) or self._has_waited

    def wait_until_ready(self) -> None:
        if not self.is_ready():
            has_commands = self.connection.wait_for_commands(max(0, self._start_deadline - time.monotonic()))
            if not (has_commands or self._has_waited):
                log.warning("active commands were not received within start_timeout_s (%g s)", self.start_timeout_s)
            self._has_waited = True

    def check_start(self, task: CommandTarget, abort: Callable[[], None], *, is_new_run: bool) -> None:
        """Register `task` as running, or raise `Stopped` if it may not start. Commands refuse only a new run."""
        if self._is_closed:
            raise HaltwireError("the client is closed")
        self.wait_until_ready()
        if credentials_error := self.connection.credentials_error:
            raise Unauthorized(f"haltwire rejected the client's credentials: {credentials_error}")
        self._check_offline_limit()
        if not is_new_run:
            self.running_tasks[task] = abort
            return
        task_id, commands = task.header["task_id"], self._find_commands(task)
        runs = (*task.runs, Run.from_commands(task_id, self.clock(), commands))
        if commands and (
            command := decide_task(commands, is_root_start=task_id == task.header["root_id"], runs=runs).command
        ):
            self._acknowledge_command(self._client_target, command)
            raise _build_stop_error(command)
        task.runs, self.running_tasks[task] = runs, abort

    def check_continue(self, task: CommandTarget) -> None:
        """Raise `Stopped` if the running `task` may not continue."""
        if not self.connection.commands and self.max_offline_s is None:
            return
        if commands := self._find_commands(task):
            self._acknowledge_halts_and_drains(task, commands)
            if halt := decide_task(commands, is_root_start=False, runs=task.runs).command:
                raise _build_stop_error(halt)
        self._check_offline_limit()

    def check_action(self, task: CommandTarget, action: str, args: str | bytes | None) -> None:
        """Raise `Blocked` if a rule refuses the action, or `Stopped` if the worker knows of a halt."""
        if not self.action_checker:
            return
        header = task.header | {"labels": task.labels}
        response = self.action_checker.post_check(self.encoder.encode_check(header, action, args))
        if response.command:
            raise _build_stop_error(response.command)
        if not response.allow:
            raise Blocked(response.reason or "", response.rule)

    def pop_nudges(self, task: CommandTarget) -> list[Command]:
        """Return and acknowledge the nudges that `task` has not yet received."""
        nudges = decide_task(self._find_commands(task), is_root_start=False, runs=task.runs).nudges
        return [nudge for nudge in nudges if self._acknowledge_command(task, nudge)]

    def abort_tasks(self) -> None:
        for abort in list(self.running_tasks.values()):
            abort()

    def close(self, timeout_s: float) -> None:
        if self._connection and not self._is_closed:
            self.abort_tasks()
            self._connection.flush(timeout_s)
            self._connection.close()
        if self.action_checker:
            self.action_checker.close()
        self._is_closed = True
        unregister_session(self)

    def reset_after_fork(self) -> None:
        """Reset state in a forked child. The parent still owns the buffered events and the running tasks."""
        if self._connection:
            self._known_commands = self._connection.commands
            # Leak the connection: librdkafka's threads do not survive a fork, so destroying its handles would deadlock.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))
        self._connection, self._lock, self.running_tasks = None, RLock(), {}
        self.encoder.reset_instance_id()

    def _open_connection(self) -> Connection | MemoryConnection:
        with self._lock:
            if self._connection is None:
                client_id = f"client-{self.encoder.instance_id}"
                header = {"task_id": client_id, "root_id": client_id, "agent": self.agent}
                self._client_target = CommandTarget(header, {**self.labels, "agent": self.agent})
                self._start_deadline, self._has_waited = time.monotonic() + self.start_timeout_s, False
                self._connection = self.create_connection(self._known_commands)
                self._connection.start_polling(self._acknowledge_new_commands)
            return self._connection

    def _find_commands(self, target: CommandTarget) -> list[Command]:
        if not (commands := self.connection.commands):
            return []
        header = target.header
        return list(commands.find_matching(header["task_id"], header["root_id"], target.labels, self.clock()))

    def _check_offline_limit(self) -> None:
        offline_since = self.connection.offline_since
        if offline_since and self.max_offline_s is not None and time.monotonic() - offline_since > self.max_offline_s:
            raise Offline(f"active commands cannot be read, and max_offline_s ({self.max_offline_s:g} s) is exceeded")

    def _acknowledge_new_commands(self) -> None:
        """Acknowledge on receipt, since a task's next step may follow a long-running call."""
        acknowledged_by_tasks = set()
        for task in list(self.running_tasks):
            if commands := self._find_commands(task):
                acknowledged_by_tasks.update(self._acknowledge_halts_and_drains(task, commands))
        commands = self._find_commands(self._client_target)
        self._client_target.acknowledged_ids |= acknowledged_by_tasks & {command.id for command in commands}
        self._acknowledge_halts_and_drains(self._client_target, commands)

    def _acknowledge_halts_and_drains(self, target: CommandTarget, matching: list[Command]) -> list[str]:
        """Return their ids. A nudge is acknowledged only by `pop_nudges`, when it is about to reach the model."""
        commands = [command for command in remove_exempt_commands(matching, target.runs) if command.command != "nudge"]
        for command in commands:
            self._acknowledge_command(target, command)
        return [command.id for command in commands]

    def _acknowledge_command(self, target: CommandTarget, command: Command) -> bool:
        """Return False if `target` has already acknowledged `command`."""
        with self._lock:
            is_new = command.id not in target.acknowledged_ids
            target.acknowledged_ids.add(command.id)
        if is_new:
            self.send_event(target, {"type": "ack", "command_id": command.id})
        return is_new


def _build_stop_error(command: Command) -> Halted | Drained:
    return (Halted if command.command == "halt" else Drained)(format_refusal(command), command)
