"""Two workers under load, and the invariants that must hold after every fault."""

import time

import httpx

from haltwire.common.commands import CommandSet
from haltwire.schemas.records import Command
from haltwire.schemas.status_records import BudgetStatus
from tests.support.fleets import get_midday_zone
from tests.support.outcome import read_progress
from tests.support.programs import wait_until

STALL_TIMEOUT_S = 5
_TIMEOUT_S = 120
_MAX_LIVE_LAG = 8
"""The healthy tasks keep sending, so a few records are always in flight."""
_TASKS_PER_BATCH = 16
_STEP_COUNT, _STEP_COST_CENTS, _TASK_COST_CENTS = 8, 1, 12
_IDLE_TASK_COUNT = 10_000
"""Open tasks that only take memory, so that a leak of one copy of the state for each rebalance shows."""


class Deployment:
    """`workers[0]` is never replaced, so that its memory can be measured."""

    def __init__(self, kafka):
        self.kafka = kafka
        self.budget = {"name": "team", "per": "day", "by": ["team"], "limit_usd": 1}
        """One batch exceeds it. None if the configuration has no budget."""
        self._zone = get_midday_zone()
        self._batch_count = self._team_count = self._expected_cents = 0
        self._store = kafka.open_status_store()
        self.workers = []
        for _ in range(2):
            self.start_worker()
        idle_tasks = [{"type": "start", "task_id": f"idle-{n}", "task_type": "idle"} for n in range(_IDLE_TASK_COUNT)]
        kafka.produce_events(idle_tasks)
        self.wait_until_settled()

    def build_config(self):
        return {
            "timezone": self._zone,
            # `watch` keeps spend split by team while the enforced budget is removed.
            "budgets": [
                {"name": "watch", "per": "day", "by": ["team"], "warn_usd": 1000},
                *filter(None, [self.budget]),
            ],
            "detectors": {"stall": {"after": f"{STALL_TIMEOUT_S}s", "halt": True}, "halt_ignored": "off"},
            "task_types": {"idle": {"stall": {"after": "1d"}}},
        }

    def start_worker(self):
        worker = self.kafka.start_worker(self.build_config(), wait=False)
        worker.address = worker.url
        self.workers.append(worker)

    def reopen_status_store(self):
        self._store.close()
        self._store = self.kafka.open_status_store()

    def list_worker_urls(self):
        return [worker.address for worker in self.workers]

    def produce_batch(self):
        self.end_tasks(self.start_tasks())

    def start_tasks(self):
        """Start tasks of the latest team, and return them by partitioner. Half use another, and so are forwarded."""
        self._batch_count += 1
        fields, tasks_by_partitioner = {"labels": self._get_last_team(), "task_type": "idle"}, {}
        for partitioner in ("consistent_random", "murmur2_random"):
            task_ids = [f"paid-{self._batch_count}-{partitioner}-{index}" for index in range(_TASKS_PER_BATCH // 2)]
            tasks = tasks_by_partitioner[partitioner] = [{"task_id": task_id, **fields} for task_id in task_ids]
            steps = [
                {"action": "think", "target": str(n), "cost_usd": _STEP_COST_CENTS / 100} for n in range(_STEP_COUNT)
            ]
            events = [task | event for task in tasks for event in [{"type": "start"}, *steps]]
            self.kafka.produce_events(events, partitioner=partitioner)
        self.add_expected_spend(_TASKS_PER_BATCH * _TASK_COST_CENTS)
        return tasks_by_partitioner

    def end_tasks(self, tasks_by_partitioner):
        """Each end states a total that includes the steps, so a task that has lost its state is charged too much."""
        end = {"outcome": "success", "cost_usd": _TASK_COST_CENTS / 100}
        for partitioner, tasks in tasks_by_partitioner.items():
            self.kafka.produce_events([task | end for task in tasks], partitioner=partitioner)

    def add_expected_spend(self, cents):
        self._expected_cents += cents

    def get_status(self):
        return self._get_json("status")

    def count_partitions(self):
        return max(record.partition_count for record in read_progress(self._store) if record.stage == "task")

    def wait_until_settled(self):
        """Wait until both workers serve, and all that has been produced has passed through the three stages."""
        for worker in self.workers:
            worker.wait_until_ready()
        for _ in ("repartition", "task to fleet", "fleet to delivery"):
            since = time.time()
            wait_until(lambda since=since: self._has_zero_lag(since), _TIMEOUT_S, "zero lag on every partition")

    def check_spend(self, lost_topics):
        """Spend is exact, or `input_lost` says that it is not. Either way, later spend is counted exactly."""
        for topic in lost_topics:
            wait_until(lambda topic=topic: self._list_loss_alerts(topic), _TIMEOUT_S, f"input_lost for {topic}")
        self.wait_until_settled()
        is_exact = self._read_spend_cents() == self._expected_cents
        if not is_exact and lost_topics and self.get_status()["today"]["incomplete"]:
            alerts = [alert for topic in lost_topics for alert in self._list_loss_alerts(topic)]
            assert any("Spend is incomplete" in alert["summary"] for alert in alerts), alerts
            self._expected_cents = self._read_spend_cents()
        self._team_count += 1  # so that a budget is newly exceeded after each fault
        self.produce_batch()
        deadline = time.monotonic() + 60
        wait_until(lambda: self._read_spend_cents() == self._expected_cents or time.monotonic() > deadline, _TIMEOUT_S)
        assert self._read_spend_cents() == self._expected_cents, self._read_team_spend()
        return is_exact

    def check_commands(self):
        """Every exceeded budget has its command on the control topic, and no other command is active."""

        def have_expected_commands():
            expected = set()
            if self.budget and self.budget.get("enforce", True):
                teams = {team for team, spent_usd in self._read_team_spend().items() if spent_usd > 1.5}
                expected = {
                    (self.budget.get("action", "drain"), team) for team in {*teams, self._get_last_team()["team"]}
                }
            active = {(command.command, command.scope.get("team")) for command in self._read_active_commands()}
            # A team whose spend was partly lost may be on either side of the limit.
            return expected <= active and {action for action, _ in active} == {action for action, _ in expected}

        wait_until(have_expected_commands, 60, f"the commands of the budget {self.budget}")

    def check_healthy_tasks(self):
        """No task has had a stall alert or a halt."""
        assert self.kafka.read_records("alerts", name="stall") == []
        assert [command for command in self.kafka.read_records("control") if "team" not in command["scope"]] == []

    def check_silent_tasks(self):
        """Stalls are still enforced on every partition, so `check_healthy_tasks` has not passed for lack of them."""
        task_ids = {f"silent-{index}" for index in range(200)}
        self.kafka.produce_events([{"task_id": task_id, "action": "fetch"} for task_id in task_ids])

        def list_halted_ids():
            return {command.scope.get("root_id") for command in self._read_active_commands()}

        wait_until(lambda: task_ids <= list_halted_ids(), _TIMEOUT_S, "a halt of every silent task")

    def _get_last_team(self):
        return {"team": f"team-{self._team_count}"}

    def _get_json(self, path, **params):
        url = f"{self.workers[0].address}/api/{path}"
        return httpx.get(url, params=params, trust_env=False, timeout=60).raise_for_status().json()

    def _has_zero_lag(self, since):
        assert [worker.process.poll() for worker in self.workers] == [None, None], "a worker has exited"
        records = read_progress(self._store)
        pids = {str(worker.process.pid) for worker in self.workers}
        return {record.worker.rpartition(":")[2] for record in records} == pids and all(
            record.time.timestamp() > since + 0.5 and record.lag <= _MAX_LIVE_LAG for record in records
        )

    def _read_spend_cents(self):
        return round(100 * self.get_status()["today"]["spent_usd"])

    def _read_team_spend(self):
        self._store.poll_records()
        return {record.scope["team"]: record.spent_usd for record in self._store.get_all(BudgetStatus).values()}

    def _read_active_commands(self):
        commands = CommandSet()
        for record in self.kafka.read_records("control"):
            commands.add_command(Command.model_validate(record))
        return commands.list_active(time.time())

    def _list_loss_alerts(self, topic):
        alerts = self.kafka.read_records("alerts", name="input_lost", status="firing")
        return [alert for alert in alerts if alert["labels"]["topic"] == topic]
