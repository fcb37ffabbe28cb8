"""Lists active and paused commands: the broadest first, and those of tasks that are no longer running last."""

from collections.abc import Iterable, Mapping
from heapq import nlargest
from itertools import islice

from haltwire.common.commands import get_scope_task_id
from haltwire.common.decision import Run, remove_exempt_commands
from haltwire.schemas.api.responses import ActiveCommand, CommandList
from haltwire.schemas.matchers import matches_all
from haltwire.schemas.records import Command
from haltwire.schemas.status_records import Acknowledgements, HaltedTasks
from haltwire.status.listing import SortKey, filter_after_cursor, parse_filter, select_page, validate_limit
from haltwire.status.pauses import list_paused_commands
from haltwire.status.store import StatusStore

_MAX_COMMANDS = 20
_REPORT_DELAY_S = 5
"""By this long after a halt, `HaltedTasks` includes its task if that is running."""
_SCOPE_RANK = {"labels": 2, "fleet": 3}


class CommandQueries:
    def __init__(self, store: StatusStore, now: float) -> None:
        self._store, self._now = store, now
        self._pauses = {command.id: (command, pause) for command, pause in list_paused_commands(store.commands, now)}
        records = store.get_all(HaltedTasks).values()
        self._running_ids = {task_id for record in records for task_id in record.task_ids}
        self._has_all_running_ids = bool(records) and all(record.count == len(record.task_ids) for record in records)

    def count_commands(self) -> int:
        return self._store.active_commands.count_active(self._now) + len(self._pauses)

    def select_top_commands(self) -> list[ActiveCommand]:
        """The cost is independent of the number of halts of ended tasks."""
        return self.list_commands("", "", _MAX_COMMANDS).commands

    def find_matching(
        self, task_id: str, root_id: str, labels: Mapping[str, str], started_at: float = 0
    ) -> list[ActiveCommand]:
        """Return the commands that apply to a task, or that will when their pause ends."""
        task_labels = {**labels, "task_id": task_id, "root_id": root_id}.items()
        commands = [
            *self._store.commands.find_matching(task_id, root_id, labels, self._now),
            *(command for command, _ in self._pauses.values() if command.scope.items() <= task_labels),
        ]
        return self._describe_top_commands(remove_exempt_commands(commands, [Run(task_id, started_at)]))

    def list_commands(self, match: str, after: str, limit: int) -> CommandList:
        """`match` sees a command's scope, `command`, `author` and `budget`."""
        validate_limit(limit)
        matchers = parse_filter(match)
        index, paused = self._store.active_commands, [command for command, _ in self._pauses.values()]
        commands, count = index.iterate_by_scope(self._now), self.count_commands()
        if matchers:
            candidates = [item for item in (*commands, *paused) if matches_all(matchers, _get_matcher_labels(item))]
            count = len(candidates)
        else:
            # The index has the order of the list, except that the commands of running tasks come earlier.
            following = islice(filter_after_cursor(commands, self._get_sort_key, after), limit + 1)
            running = index.list_by_task(self._running_ids, self._now)
            candidates = list({command.id: command for command in (*following, *running, *paused)}.values())
        page, next_cursor = select_page(candidates, self._get_sort_key, after, limit)
        return CommandList(commands=list(map(self._describe_command, page)), count=count, next=next_cursor)

    def _describe_top_commands(self, commands: Iterable[Command]) -> list[ActiveCommand]:
        distinct_commands = {command.id: command for command in commands}.values()
        return list(map(self._describe_command, nlargest(_MAX_COMMANDS, distinct_commands, key=self._get_sort_key)))

    def _describe_command(self, command: Command) -> ActiveCommand:
        acks = self._store.get_record(Acknowledgements, command.id)
        return ActiveCommand(
            command=command,
            acknowledged=acks.count if acks else 0,
            senders=acks.senders if acks else [],
            paused_until=self._pauses[command.id][1].expires_at if command.id in self._pauses else None,
            is_task_running=self._is_task_running(command),
        )

    def _is_task_running(self, command: Command) -> bool | None:
        if command.command != "halt" or command.id in self._pauses or not (task_id := get_scope_task_id(command)):
            return None
        if task_id in self._running_ids:
            return True
        return False if self._has_all_running_ids and not self._is_recent(command) else None

    def _is_recent(self, command: Command) -> bool:
        return self._now < command.time.timestamp() + _REPORT_DELAY_S

    def _get_sort_key(self, command: Command) -> SortKey:
        is_live = get_scope_task_id(command) in self._running_ids or command.id in self._pauses
        rank = _SCOPE_RANK.get(command.scope_type) or int(is_live or self._is_recent(command))
        return rank, command.time, command.id


def _get_matcher_labels(command: Command) -> dict[str, str]:
    return command.scope | {"command": command.command, "author": command.author, "budget": command.budget or ""}
