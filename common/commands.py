"""The set of active commands. The engine and every client compute it with this code."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime

from haltwire.schemas.records import Command

REISSUE_SUFFIX = "+"
"""Appended to the id of a command that is issued again after a pause."""

type _Strings = tuple[str, ...]


class CommandSet:
    """The materialized control topic. It is independent of the order of records, and of duplicates."""

    def __init__(self) -> None:
        self.by_id: dict[str, Command] = {}
        self.version = 0
        """Incremented on every change."""
        self.pauses: dict[str, Command] = {}
        """The resumes that have an expiry, by id."""
        self._resume_ids: dict[str, set[str]] = {}
        # There can be a command for each task or customer, so those with no resume are indexed by their scope's
        # names, and then by its values.
        self._by_scope: dict[_Strings, dict[_Strings, dict[str, Command]]] = {}
        self.halted_task_ids: Counter[str] = Counter()
        """The number of indexed halts by their scope's task id, or by "": a fast pre-check for `find_matching`."""
        self.drain_count = 0
        """The number of indexed drains, including expired ones."""

    def add_command(self, command: Command) -> None:
        if command.id in self.by_id:
            return
        self.by_id[command.id] = command
        self.version += 1
        if command.command != "resume":
            if command.id not in self._resume_ids:
                names, values = _split_scope(command)
                self._by_scope.setdefault(names, {}).setdefault(values, {})[command.id] = command
                self._update_counts(command, 1)
        elif command.lifts:
            self._resume_ids.setdefault(command.lifts, set()).add(command.id)
            self._remove_from_index(self.by_id.get(command.lifts))
            if command.expires_at:
                self.pauses[command.id] = command

    def remove_command(self, command_id: str) -> None:
        """Apply a tombstone."""
        command = self.by_id.pop(command_id, None)
        self.pauses.pop(command_id, None)
        self.version += 1
        self._remove_from_index(command)
        if command and command.lifts in self._resume_ids:
            self._resume_ids[command.lifts].discard(command_id)
            if not self._resume_ids[command.lifts]:
                del self._resume_ids[command.lifts]

    def __bool__(self) -> bool:
        """Whether any command may be active: a fast pre-check for `find_matching`."""
        return bool(self._by_scope)

    def may_halt(self, task_id: str, root_id: str) -> bool:
        """A fast pre-check: if False, `find_matching` yields no halt for the task."""
        task_ids = self.halted_task_ids
        return task_id in task_ids or root_id in task_ids or "" in task_ids

    def is_active(self, command: Command, now: float) -> bool:
        return command.command != "resume" and command.id not in self._resume_ids and not has_expired(command, now)

    def list_resumes(self, command_id: str) -> list[Command]:
        """Return the resumes of a command and of its reissues, including pauses, oldest first."""
        resumes: list[Command] = []
        while resume_ids := self._resume_ids.get(command_id):
            resumes += map(self.by_id.__getitem__, resume_ids)
            command_id += REISSUE_SUFFIX
        return sorted(resumes, key=lambda resume: (resume.time, resume.id))

    def list_active(self, now: float) -> list[Command]:
        return sorted(
            (command for command in list(self.by_id.values()) if self.is_active(command, now)),
            key=lambda command: command.time,
        )

    def find_matching(self, task_id: str, root_id: str, labels: Mapping[str, str], now: float) -> Iterator[Command]:
        """Yield the active commands whose scope matches a task. `labels` includes `task_type`, `agent` and `site`."""
        ids = {"task_id": task_id, "root_id": root_id}
        # Iterate over copies, because a client's reader thread may add commands concurrently.
        for names, by_values in tuple(self._by_scope.items()):
            if indexed := by_values.get(tuple([ids.get(name) or labels.get(name, "") for name in names])):
                yield from [command for command in tuple(indexed.values()) if self.is_active(command, now)]

    def find_obsolete_ids(self, now: float) -> list[str]:
        """Return the ids that can be deleted from the topic.

        A resume is deleted after the command that it cancels, which would otherwise become active again.
        """

        def is_older_than(time: datetime | None, days: int) -> bool:
            return time is not None and time.timestamp() + days * 86400 < now

        resumed_ids = {
            command.lifts
            for command in self.by_id.values()
            if command.command == "resume" and is_older_than(command.time, days=1)
        }
        return [
            command.id
            for command in self.by_id.values()
            if command.id in resumed_ids
            or is_older_than(command.expires_at, days=1)
            or (command.command == "resume" and command.lifts not in self.by_id and is_older_than(command.time, days=2))
        ]

    def _remove_from_index(self, command: Command | None) -> None:
        if command is None:
            return
        names, values = _split_scope(command)
        by_values = self._by_scope.get(names, {})
        if by_values.get(values, {}).pop(command.id, None):
            self._update_counts(command, -1)
            if not by_values[values]:
                del by_values[values]
            if not by_values:
                del self._by_scope[names]

    def _update_counts(self, command: Command, delta: int) -> None:
        if command.command == "drain":
            self.drain_count += delta
        elif command.command == "halt":
            task_id = get_scope_task_id(command)
            self.halted_task_ids[task_id] += delta
            if not self.halted_task_ids[task_id]:
                del self.halted_task_ids[task_id]


def get_scope_task_id(command: Command) -> str:
    """Return the id of the task that the scope of `command` names, or "" if it names none."""
    return command.scope.get("task_id") or command.scope.get("root_id") or ""


def _split_scope(command: Command) -> tuple[_Strings, _Strings]:
    return tuple(command.scope), tuple(command.scope.values())


def has_expired(command: Command, now: float) -> bool:
    return command.expires_at is not None and command.expires_at.timestamp() <= now
