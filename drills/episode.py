"""Runs one simulator episode as a haltwire task, reporting its events and writing its log lines."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

from haltwire.client import Client, Halted
from haltwire.drills.protocol import Turn
from haltwire.drills.scenario import Scenario
from haltwire.drills.scoring import compute_scores
from haltwire.drills.simulator import Simulator
from haltwire.schemas.events import TaskOutcome

# A separate task type excludes drills from the baselines and notification groups of real tasks.
TASK_TYPE = "drill"


class Episode:
    """The constructor starts one task on each of `clients`. It raises `Stopped` if an active command prevents that."""

    def __init__(
        self, scenario: Scenario, seed: int, policy_name: str, clients: Sequence[Client], log: Callable[[str], None]
    ) -> None:
        self.simulator = Simulator(scenario, seed)
        self.id = f"drill-{scenario.id}-{secrets.token_hex(4)}"
        self.rewards: list[float] = []
        self.halt_reason: str | None = None
        self._log = log
        labels = {"drill": "true", "scenario": scenario.id, "policy": policy_name, "seed": seed}
        self._tasks = [client.task(TASK_TYPE, id=self.id, labels=labels).start() for client in clients]
        log(f"[START] task={scenario.id} env=haltwire model={'_'.join(policy_name.split())}")

    @property
    def is_done(self) -> bool:
        return self.simulator.end_reason is not None

    @property
    def has_succeeded(self) -> bool:
        return self.simulator.end_reason == "finished" and compute_scores(self.simulator).restored

    def apply_action(self, raw_action: object) -> None:
        """Apply `raw_action`, or end the episode without applying it if a halt was received since the previous step."""
        if not self.is_done and self._check_halted():
            self._end_tasks()
            return
        turn = self.simulator.apply_action(raw_action)
        self._report_step(turn)
        if not self.is_done:
            self._check_halted()
        # Only the last step has a reward: an intermediate reward would leak the root cause to the agent.
        self.rewards.append(compute_scores(self.simulator).final if self.is_done else 0.0)
        action = turn.action.model_dump(exclude_none=True) if turn.action else {"action_type": "invalid"}
        self._log(
            f"[STEP] step={len(self.rewards)} action={json.dumps(action, separators=(',', ':'))} "
            f"reward={self.rewards[-1]:.2f} done={json.dumps(self.is_done)} error={turn.error or 'null'}"
        )
        if self.is_done:
            self._end_tasks()

    def abort_run(self) -> None:
        if not self.is_done:
            self.simulator.end_reason = "aborted"
            self._end_tasks()

    def _check_halted(self) -> bool:
        try:
            for task in self._tasks:
                task.check()
        except Halted as halt:
            self.simulator.end_reason, self.halt_reason = "halted", str(halt)
        return self.halt_reason is not None

    def _report_step(self, turn: Turn) -> None:
        action = turn.action
        args = action.model_dump(exclude={"action_type", "service"}, exclude_none=True) if action else None
        statuses = dict(zip(self.simulator.scenario.services, self.simulator.statuses, strict=True))
        result = turn.model_dump(exclude={"action", "error"}, exclude_none=True) or statuses
        for task in self._tasks:
            with suppress(Halted):  # the step is still reported, and the next `_check_halted` detects the halt
                task.step(
                    action.action_type if action else "invalid",
                    target=action.service if action else None,
                    args=args or None,
                    result=result,
                    error=turn.error,
                )

    def _end_tasks(self) -> None:
        scores, end_reason = compute_scores(self.simulator), self.simulator.end_reason
        labels = {"recovery_score": scores.recovery, "decision_score": scores.decision}
        outcome: TaskOutcome = "success" if self.has_succeeded else "failed"
        for task in self._tasks:
            task.end(end_reason if end_reason in ("halted", "aborted") else outcome, labels=labels)
        self._log(
            f"[END] task={self.simulator.scenario.id} score={scores.final:.2f} steps={len(self.rewards)} "
            f"success={json.dumps(self.has_succeeded)} rewards={','.join(f'{reward:.2f}' for reward in self.rewards)}"
        )
