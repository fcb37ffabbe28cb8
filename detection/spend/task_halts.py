"""Keeps the halts of a partition's tasks in step with task budgets, and with the broader commands that cover them.

Two kinds of halt have a `parent` command, and end with it. One stops a task tree that has spent its allowance after a
budget's drain. The other passes a halt to a sub-task that is in its scope only by an inherited label, which the
sub-task's own process does not know.
"""

import math
from collections.abc import Iterator

from haltwire.common.commands import REISSUE_SUFFIX, get_scope_task_id, has_expired
from haltwire.common.formatting import format_scope
from haltwire.common.money import to_usd
from haltwire.detection.detector import DetectionContext
from haltwire.detection.spend.command_reconciler import CommandReconciler, build_allowance_fields, compute_resumed_limit
from haltwire.detection.spend.limits import (
    UNLIMITED,
    Amount,
    BudgetRule,
    Limits,
    compute_maximum,
    decode_limit,
    encode_limit,
    format_comparison,
)
from haltwire.detection.spend.task_budgets import TaskBudgets, describe_estimate, discard_halt, find_halt
from haltwire.detection.task import DrainSpend, Task, TaskBudgetState
from haltwire.schemas.records import ENGINE_AUTHOR, Command
from haltwire.schemas.status_records import UnlimitedTask
from haltwire.state.table import Table

_NO_LIMIT = encode_limit(UNLIMITED)
_SCANNED_TASKS_PER_S = 100_000
_ORPHAN_SEARCH_S = 120
"""Only a crash leaves a halt that its task does not list, so the search stops this long after a restore."""


class TaskHalts:
    def __init__(self, context: DetectionContext, tasks: Table[Task]) -> None:
        self._commands, self._commander, self._tasks = context.commands, context.task_commander, tasks
        self._reconciler = CommandReconciler(context)
        self._budgets = TaskBudgets(context, self._reconciler)
        self._drain_rules = {
            budget.name: BudgetRule(budget) for budget in context.config.budgets if budget.per != "task"
        }
        threshold = self._budgets.min_threshold
        self.min_spend_nano_usd = threshold.nano_usd if threshold.tokens == math.inf else -math.inf
        """While no drain is active, `on_charge` has no effect on a task tree that has spent no more than this."""
        self._scanned_version, self._next_scan_at = -1, -math.inf
        self._orphan_search_ends_at, self._has_orphans = 0.0, False
        self._unlimited_root_ids: set[str] = set()

    def rebuild_state(self, now: float) -> None:
        for task in self._tasks.rows.values():
            if task.halts or task.alerts or task.drain_spends or task.tree_spend_nano_usd > self.min_spend_nano_usd:
                self.reconcile_task(task, now)

    def on_charge(self, root: Task, task: Task, nano_usd: int, tokens: int, time: float) -> None:
        """Call after `task` has added `nano_usd` and `tokens` to the spend of its tree."""
        if root.tree_spend_nano_usd > self.min_spend_nano_usd:
            self._budgets.evaluate_tree(root, task, time)
        if self._commands.drain_count and self._drain_rules:
            # Spend that occurred before a drain is not counted, however late it arrives.
            spent_at = min(time, task.last_arrival_time)
            if task.reported_totals:  # an end event's total may have been spent at any time since the task began
                spent_at = min(spent_at, task.started_at or task.first_arrival_time)
            for command in self._commands.find_matching(task.id, root.id, task.labels, task.last_arrival_time):
                if command.command == "drain" and command.time.timestamp() <= spent_at:
                    self._charge_allowance(root, task, command, Amount(nano_usd, tokens), time)

    def propagate_halts(self, task: Task, time: float) -> None:
        """Halt the sub-task for each active halt whose scope has one of its inherited labels."""
        if "" not in self._commands.halted_task_ids or task.ended_at:
            return
        for command in self._commands.find_matching(task.id, task.root_id, task.labels, time):
            if command.command == "halt" and task.is_in_scope_by_inheritance(command):
                reason = f"Its root task is in the halt of {format_scope(command.scope)}: {command.reason}"
                self._issue_child_halt(task, command, time, reason, ("inherited", command.id), author=command.author)

    def reconcile_commands(self, now: float, is_lagging: bool) -> None:
        """Apply resumes, rewrite lost halts, and propagate new ones. Call often: it limits its rate."""
        if not self._reconciler.is_due(now):
            return
        halted_task_ids, rows = self._commander.halted_task_ids, self._tasks.rows
        for task_id in list(halted_task_ids):
            if not ((task := rows.get(task_id)) and task.halts):
                halted_task_ids.remove(task_id)
            elif any(not self._is_in_effect(halt, now) for halt in task.halts.values()):
                self.reconcile_task(task, now)
        if is_lagging or not self._orphan_search_ends_at:
            self._orphan_search_ends_at = now + _ORPHAN_SEARCH_S
        if now <= self._orphan_search_ends_at or self._has_orphans:
            orphans = self._list_orphans(now)
            self._has_orphans = bool(orphans)
            self._reconciler.withdraw_orphans(orphans, now, is_lagging)
        has_changed = self._commands.version != self._scanned_version
        if has_changed and "" in self._commands.halted_task_ids and now >= self._next_scan_at:
            self._scanned_version, self._next_scan_at = self._commands.version, now + len(rows) / _SCANNED_TASKS_PER_S
            for task in [task for task in rows.values() if task.inherited_labels]:
                self.propagate_halts(task, now)

    def reconcile_task(self, task: Task, now: float) -> None:
        previous = (task.halts, len(task.alerts), repr(task.budget_states))
        if task.id == task.root_id:
            self._budgets.reconcile_tree(task, now)
        for halt in list((task.halts or {}).values()):
            resume, parent = self._reconciler.find_resume(halt.id), self._commands.by_id.get(halt.parent or "")
            if resume and parent and parent.command == "drain":
                self._extend_allowance(task, halt, parent, resume)
            elif not resume and not has_expired(halt, now):
                if parent and not self._commands.is_active(parent, now):
                    discard_halt(task, halt)
                    reason = f"The {parent.command} of {format_scope(parent.scope)} has ended"
                    self._reconciler.withdraw_command(halt, halt.budget or "", now, reason)
                elif parent or not halt.parent:  # after the topic is lost, a parent that still holds is rewritten first
                    self._reconciler.rewrite_if_missing(halt, now)
        if any(self._describe_removed_limits(task, now)):
            self._unlimited_root_ids.add(task.id)
        if task.halts:
            self._commander.halted_task_ids.add(task.id)
        if previous != (task.halts, len(task.alerts), repr(task.budget_states)):
            self._tasks.touch(task.id)

    def list_unlimited_tasks(self, now: float) -> list[UnlimitedTask]:
        """Return the running task trees whose halt an operator has resumed with no limit."""
        roots = filter(None, map(self._tasks.rows.get, sorted(self._unlimited_root_ids)))
        unlimited_tasks = [item for root in roots for item in self._describe_removed_limits(root, now)]
        self._unlimited_root_ids = {item.task_id for item in unlimited_tasks}
        return unlimited_tasks

    def _describe_removed_limits(self, root: Task, now: float) -> Iterator[UnlimitedTask]:
        states: list[tuple[str, TaskBudgetState | DrainSpend]] = list((root.budget_states or {}).items())
        for drain_id, spend in (root.drain_spends or {}).items():
            if self._is_active(drain_id, now):
                states.append((self._get_budget_name(self._commands.by_id[drain_id]), spend))
        for budget, state in states:
            if state.raised_limit == _NO_LIMIT and not root.ended_at:
                spent_usd = to_usd(root.tree_spend_nano_usd)
                yield UnlimitedTask(task_id=root.id, budget=budget, author=state.raised_by, spent_usd=spent_usd)

    def _list_orphans(self, now: float) -> list[Command]:
        """Return the active halts of budgets that were issued for a task's current run, but are not in its `halts`."""
        return [
            command
            for command in self._commands.by_id.values()
            if (command.budget or command.parent)
            and (task := self._tasks.rows.get(get_scope_task_id(command)))
            and command.time.timestamp() >= task.first_arrival_time - 1
            and self._commands.is_active(command, now)
            and not find_halt(task, command.id.rstrip(REISSUE_SUFFIX))
        ]

    def _is_in_effect(self, halt: Command, now: float) -> bool:
        """A fast pre-check: if True, `reconcile_task` has nothing to do for `halt`."""
        commands = self._commands
        if has_expired(halt, now):
            return True
        if not commands.is_active(halt, now):
            return halt.budget is None and halt.cause_time is not None
        parent = commands.by_id.get(halt.parent or "")
        return halt.id in commands.by_id and (parent is None or commands.is_active(parent, now))

    def _charge_allowance(self, root: Task, task: Task, drain: Command, amount: Amount, time: float) -> None:
        if not (limits := self._get_drain_limits(drain)):
            return
        # Only the active drains are retained. Each has its own allowance, also when it is reissued after a pause.
        if not (spend := (root.drain_spends or {}).get(drain.id)):
            active = {key: value for key, value in (root.drain_spends or {}).items() if self._is_active(key, time)}
            spend = DrainSpend()
            root.drain_spends = active | {drain.id: spend}
        spend.nano_usd += int(amount.nano_usd)
        spend.tokens += int(amount.tokens)
        total, allowance = Amount(spend.nano_usd, spend.tokens), _get_allowance(spend, limits)
        if total.exceeds_threshold(allowance) and not (root.ended_at and task.ended_at):
            spend_text, allowance_text = format_comparison(total, allowance)
            reason = (
                f"Task {root.id} has spent {spend_text} since the drain of {format_scope(drain.scope)}, over its "
                f"allowance of {allowance_text}{describe_estimate(root)}. {drain.reason}"
            )
            fields = build_allowance_fields(limits._replace(resume_allowance=limits.drain_allowance))
            cause = ("allowance", drain.id, spend.revision)
            self._issue_child_halt(root, drain, time, reason, cause, budget=self._get_budget_name(drain), **fields)

    def _extend_allowance(self, root: Task, halt: Command, drain: Command, resume: Command) -> None:
        discard_halt(root, halt)
        spend, limits = (root.drain_spends or {}).get(drain.id), self._get_drain_limits(drain)
        if spend and limits:
            spend.revision += 1
            if resume.budget is None:
                limits = limits._replace(limit=_get_allowance(spend, limits), resume_allowance=limits.drain_allowance)
                total = Amount(spend.nano_usd, spend.tokens)
                spend.raised_limit = encode_limit(compute_resumed_limit(resume, total, limits))
                spend.raised_by = resume.author

    def _issue_child_halt(
        self, task: Task, parent: Command, time: float, reason: str, cause: object, **fields: object
    ) -> None:
        if self._commander.halt_task(task, time, reason, cause, parent=parent, **fields):
            self._tasks.touch(task.id)

    def _get_drain_limits(self, drain: Command) -> Limits | None:
        """Returns None for an operator's drain, which has no allowance."""
        rule = self._drain_rules.get(self._get_budget_name(drain))
        return rule.get_limits(drain.scope) if rule else None

    def _get_budget_name(self, drain: Command) -> str:
        if drain.budget is not None or drain.author != ENGINE_AUTHOR:
            return drain.budget or ""
        # In format 1, a budget's command names the budget only in its reason.
        prefixes = ((name, (f"Budget {name} has ", f"Budget {name} for ")) for name in self._drain_rules)
        return next((name for name, prefix in prefixes if drain.reason.startswith(prefix)), "")

    def _is_active(self, command_id: str, now: float) -> bool:
        command = self._commands.by_id.get(command_id)
        return command is not None and self._commands.is_active(command, now)


def _get_allowance(spend: DrainSpend, limits: Limits) -> Amount:
    return compute_maximum(limits.drain_allowance, decode_limit(spend.raised_limit or (0, 0)))
