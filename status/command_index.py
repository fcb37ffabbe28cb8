"""A sorted index of commands, so that the overview's cost does not depend on their number."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice

from haltwire.common.commands import CommandSet, get_scope_task_id
from haltwire.schemas.records import Command, ScopeType
from haltwire.status.sorted_list import update_sorted_list

_SCOPE_RANK = {"task": 0, "labels": 1, "fleet": 2}

type _SortKey = tuple[int, datetime, str]


class CommandIndex:
    """The commands that have not been resumed. With one halt per looping task, there can be thousands."""

    def __init__(self, commands: CommandSet) -> None:
        self._commands = commands
        self._indexed: dict[str, Command] = {}
        self._sort_keys: list[_SortKey] = []
        self._expiry_times: defaultdict[tuple[str, ScopeType], list[float]] = defaultdict(list)
        self._ids_by_task: dict[str, list[str]] = {}

    def reindex_command(self, command_id: str) -> None:
        """Call after the command has been added to, resumed in or removed from the `CommandSet`."""
        if previous := self._indexed.pop(command_id, None):
            self._update_index(previous, -1)
        if (command := self._commands.by_id.get(command_id)) and self._commands.is_active(command, -math.inf):
            self._update_index(self._indexed.setdefault(command_id, command), +1)

    def count_active(self, now: float) -> int:
        return sum(self.count_by_type(now).values())

    def count_by_type(self, now: float) -> dict[tuple[str, ScopeType], int]:
        """Count the active commands by their `command` and `scope_type`."""
        return {key: len(times) - bisect_right(times, now) for key, times in self._expiry_times.items()}

    def iterate_by_scope(self, now: float) -> Iterator[Command]:
        """Yield the active commands, in descending order of `_get_sort_key`."""
        commands = (self._indexed[command_id] for _, _, command_id in reversed(self._sort_keys))
        active_commands = (command for command in commands if self._commands.is_active(command, now))
        return islice(active_commands, self.count_active(now))

    def list_by_task(self, task_ids: Iterable[str], now: float) -> list[Command]:
        """Return the active commands whose scope names one of `task_ids`."""
        command_ids = (command_id for task_id in task_ids for command_id in self._ids_by_task.get(task_id, ()))
        commands = map(self._indexed.__getitem__, command_ids)
        return [command for command in commands if self._commands.is_active(command, now)]

    def _update_index(self, command: Command, delta: int) -> None:
        if task_id := get_scope_task_id(command):
            update_sorted_list(self._ids_by_task.setdefault(task_id, []), command.id, delta)
            if not self._ids_by_task[task_id]:
                del self._ids_by_task[task_id]
        expiry_time = command.expires_at.timestamp() if command.expires_at else math.inf
        update_sorted_list(self._sort_keys, _get_sort_key(command), delta)
        update_sorted_list(self._expiry_times[command.command, command.scope_type], expiry_time, delta)


def _get_sort_key(command: Command) -> _SortKey:
    """Order by scope and then by time, so that many task halts cannot push a fleet drain off the overview."""
    return _SCOPE_RANK[command.scope_type], command.time, command.id
