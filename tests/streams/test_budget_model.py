"""Random spend, budget edits, reloads, crashes and operator requests, against a model that recomputes everything."""

import math
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from haltwire.common.commands import get_scope_task_id
from haltwire.schemas.api.requests import RaiseLimitRequest, ResumeRequest
from haltwire.schemas.status_records import BudgetStatus
from tests.support.stages import InMemoryStages

SEED_COUNT = int(os.environ.get("HALTWIRE_TEST_SEEDS", "12"))
LABEL_VALUES = {"team": ["shop", "lab"], "customer": ["north", "south", "west"]}
STARTS = [  # each is shortly before the end of a month or week, or a change of the UTC offset
    ("UTC", "2026-03-31T21:10"),
    ("America/New_York", "2026-10-31T22:10"),
    ("Europe/Berlin", "2026-03-28T23:10"),
    ("Asia/Kathmandu", "2026-05-31T22:10"),
]
UNITS = ("usd", "tokens")


def generate_labels(rng, probability, names=LABEL_VALUES):
    return {name: rng.choice(LABEL_VALUES[name]) for name in names if rng.random() < probability}


def generate_budget(rng, name):
    budget = {"name": name, "per": rng.choice(["task", "hour", "day", "week", "month"])}
    budget["match"] = generate_labels(rng, 0.3, ["team"])
    if budget["per"] != "task":
        budget["by"] = rng.choice([[], ["customer"], ["customer"], ["team", "customer"], ["model"]])
    return edit_budget(rng, budget)


def edit_budget(rng, budget):
    """Keep the period and the labels, and draw everything else again."""
    budget = {key: budget[key] for key in ("name", "per", "match", "by") if key in budget}
    for unit in rng.choice([["usd"], ["usd"], ["tokens"], UNITS]):
        budget[f"limit_{unit}"] = rng.choice([10, 20, 40]) * (100 if unit == "tokens" else 1)
    if rng.random() < 0.2:
        budget["enforce"] = False
    if budget["per"] != "task":
        budget["action"] = rng.choice(["drain", "halt"])
    if "customer" in budget.get("by", ["customer"]) and rng.random() < 0.5:
        budget["overrides"] = [
            {"match": generate_labels(rng, 1, ["customer"]), "limit_usd": rng.choice([5, 60])} for _ in range(2)
        ]
    return budget


@dataclass
class Model:
    zone: ZoneInfo
    budgets: dict = field(default_factory=dict)
    own_labels: dict = field(default_factory=dict)
    open_roots: list = field(default_factory=list)
    charges: list = field(default_factory=list)
    """The task id, root id, time, model and amount by unit."""
    raised_limits: dict = field(default_factory=dict)
    """By budget name, scope and end of period, the limit by unit."""

    def get_period_end(self, time, per):
        local = datetime.fromtimestamp(int(time), self.zone)
        if per == "hour":
            return int(time) - local.minute * 60 - local.second + 3600
        day = local.date() + timedelta(days=1)
        while (per == "week" and day.weekday()) or (per == "month" and day.day != 1):
            day += timedelta(days=1)
        return datetime(day.year, day.month, day.day, tzinfo=self.zone).timestamp()

    def get_labels(self, task_id, root_id):
        return self.own_labels[root_id] | self.own_labels[task_id]

    def compute_spend(self, budget, now):
        """Return the spend by unit of each scope, which is a frozenset of pairs. A missing label is empty."""
        spend, per = {}, budget["per"]
        for task_id, root_id, time, model, amounts in self.charges:
            if per == "task":
                labels, scope = self.own_labels[root_id], {"root_id": root_id}
                is_current = root_id in self.open_roots
            else:
                labels = self.get_labels(task_id, root_id) | {"model": model}
                scope = {name: labels.get(name, "") for name in (*budget["match"], *budget["by"])}
                is_current = self.get_period_end(time, per) == self.get_period_end(now, per)
            if is_current and budget["match"].items() <= labels.items():
                spend.setdefault(frozenset(scope.items()), Counter()).update(amounts)
        return spend

    def get_configured_limit(self, budget, scope):
        labels = self.own_labels[dict(scope)["root_id"]] if budget["per"] == "task" else dict(scope)
        overrides = (item for item in budget.get("overrides", []) if item["match"].items() <= labels.items())
        amounts = budget | next(overrides, {})
        return {unit: amounts.get(f"limit_{unit}", math.inf) for unit in UNITS}

    def get_override_key(self, budget, scope, now):
        return budget["name"], scope, budget["per"] == "task" or self.get_period_end(now, budget["per"])

    def get_limit(self, budget, scope, now):
        raised = self.raised_limits.get(self.get_override_key(budget, scope, now), {})
        return {
            unit: max(limit, raised.get(unit, 0)) for unit, limit in self.get_configured_limit(budget, scope).items()
        }

    def list_commands(self, now):
        return Counter(
            (budget["name"], budget.get("action", "halt"), scope)
            for budget in self.budgets.values()
            if budget.get("enforce", True) and budget.get("by") != ["model"]
            for scope, spend in self.compute_spend(budget, now).items()
            if all(dict(scope).values())
            and any(spend[unit] > limit for unit, limit in self.get_limit(budget, scope, now).items())
        )


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.timezone, start = rng.choice(STARTS)
        self.model = Model(ZoneInfo(self.timezone), {name: generate_budget(rng, name) for name in "abc"})
        self.removed_budgets = {}
        now = datetime.fromisoformat(start).replace(tzinfo=self.model.zone).timestamp()
        self.stages = InMemoryStages(self.build_config(), now)

    def build_config(self):
        budgets = list(self.model.budgets.values())
        return {"timezone": self.timezone, "budgets": budgets, "spend": {"labels": list(LABEL_VALUES)}}

    def send_event(self, **fields):
        self.stages.produce_events([{"time": self.stages.now, **fields}])

    def run_until_idle(self, seconds=1.5):
        self.stages.run_rounds(seconds, rounds=5)

    def checkpoint_all(self):
        for stage_key in self.stages.stages:
            self.stages.save_checkpoint(stage_key)

    def produce_spend(self):
        rng, model = self.rng, self.model
        for _ in range(rng.randint(1, 6)):
            if len(model.open_roots) < 4:
                model.open_roots.append(root_id := f"root-{len(model.own_labels)}")
                model.own_labels[root_id] = generate_labels(rng, 0.75)
                self.send_event(type="start", task_id=root_id, labels=model.own_labels[root_id])
            root_id = rng.choice(model.open_roots)
            task_id = rng.choice([root_id, f"{root_id}-a", f"{root_id}-b"])
            # Only a sub-task's first event gives labels, and a root's later ones add those that it lacks.
            labels = generate_labels(rng, 0.25) if task_id == root_id or task_id not in model.own_labels else {}
            labels = model.own_labels[task_id] = labels | model.own_labels.get(task_id, {})
            amounts, name = {"usd": rng.randint(0, 9), "tokens": rng.randint(1, 900)}, rng.choice(["small", "large"])
            model.charges.append((task_id, root_id, self.stages.now, name, amounts))
            usage = {"model": name, "cost_usd": amounts["usd"], "input_tokens": amounts["tokens"]}
            self.send_event(task_id=task_id, root_id=root_id, action="call", labels=labels, **usage)

    def advance_time(self):
        for root_id in self.model.open_roots:
            self.send_event(type="end", task_id=root_id, outcome="success")
        self.model.open_roots.clear()
        self.run_until_idle()
        self.run_until_idle(self.rng.choice([1200, 3600, 3600, 86400]))

    def edit_budgets(self):
        rng, budgets, name = self.rng, self.model.budgets, self.rng.choice("abc")
        if name not in budgets:
            budgets[name] = self.removed_budgets.pop(name)
        elif (draw := rng.random()) < 0.3:
            self.removed_budgets[name] = budgets.pop(name)
        elif draw < 0.45 and "action" in budgets[name]:
            budgets[name] = budgets[name] | {"action": "drain" if budgets[name]["action"] == "halt" else "halt"}
        elif draw < 0.85 or any(key[0] == name for key in self.model.raised_limits):
            budgets[name] = edit_budget(rng, budgets[name])
        else:
            budgets[name] = generate_budget(rng, name)

    def reload_config(self):
        self.edit_budgets()
        self.stages.reload_config(self.build_config())

    def crash_stages(self):
        """Restore some stages from their last checkpoint, sometimes under an edited configuration."""
        stage_keys = list(self.stages.stages)
        if self.rng.random() < 0.5:
            self.edit_budgets()
            self.stages.config = self.stages.config.model_validate(self.build_config())
        else:
            stage_keys = self.rng.sample(stage_keys, self.rng.randint(1, 3))
        for stage_key in stage_keys:
            self.stages.restart_stage(stage_key)
        self.run_until_idle()
        self.run_until_idle(45)

    def delete_control_topic(self):
        self.checkpoint_all()
        self.stages.delete_control_topic()
        self.run_until_idle(8)

    def resume_command(self):
        if not (commands := self.list_budget_commands()):
            return
        command, model, now = self.rng.choice(commands), self.model, self.stages.now
        budget, scope = model.budgets[command.budget], frozenset(command.scope.items())
        configured = model.get_configured_limit(budget, scope)
        allowance, options = {unit: limit / 10 for unit, limit in configured.items()}, {}
        if self.rng.random() < 0.2:
            allowance, options = dict.fromkeys(UNITS, math.inf), {"no_limit": True}
        elif command.allow_usd and self.rng.random() < 0.5:
            allowance["usd"] = options["allow_usd"] = 7
        spend, limits = model.compute_spend(budget, now)[scope], model.get_limit(budget, scope, now)
        key = model.get_override_key(budget, scope, now)
        limits = {unit: max(limits[unit], spend[unit] + allowance[unit]) for unit in UNITS}
        limited_units = {unit: limit for unit, limit in limits.items() if configured[unit] < math.inf}
        previous = {unit: limit for unit, limit in model.raised_limits.get(key, {}).items() if limit < math.inf}
        model.raised_limits[key] = limits if "no_limit" in options else previous | limited_units
        self.submit_request(ResumeRequest, ids=[command.id], **options)

    def set_limit(self):
        """Raise a scope's limit in dollars, or lower it again."""
        model, now = self.model, self.stages.now
        candidates = [
            (budget, scope)
            for budget in model.budgets.values()
            if budget["per"] != "task" and "limit_usd" in budget
            for scope in model.compute_spend(budget, now)
            if all(dict(scope).values())
        ]
        if candidates:
            budget, scope = self.rng.choice(candidates)
            limit = model.get_configured_limit(budget, scope)["usd"] + self.rng.choice([1, 15, 100])
            key = model.get_override_key(budget, scope, now)
            previous = {unit: limit for unit, limit in model.raised_limits.get(key, {}).items() if limit < math.inf}
            model.raised_limits[key] = previous | {"usd": limit}
            self.submit_request(RaiseLimitRequest, budget=budget["name"], scope=dict(scope), limit_usd=limit)

    def submit_request(self, request_type, **fields):
        self.stages.submit_request(request_type, **fields)
        self.run_until_idle()
        self.checkpoint_all()  # a resume that is applied again counts from the spend of the last checkpoint

    def list_budget_commands(self):
        return [
            command
            for command in self.stages.list_active_commands()
            if command.budget
            and not command.parent
            and (command.scope_type != "task" or command.scope["root_id"] in self.model.open_roots)
        ]

    def assert_matches_model(self):
        model, now = self.model, self.stages.now
        commands = Counter(
            (command.budget, command.command, frozenset(command.scope.items()))
            for command in self.list_budget_commands()
        )
        assert commands == model.list_commands(now)
        active = {command.id: command for command in self.stages.list_active_commands()}
        for halt in (command for command in active.values() if command.parent):
            assert halt.parent in active or get_scope_task_id(halt) not in self.stages.get_tasks()
        published_spend = {
            (status.budget, frozenset(status.scope.items())): (status.spent_usd, status.spent_tokens)
            for status in self.stages.poll_status_topic().get_all(BudgetStatus).values()
            if status.spent_tokens
        }
        assert published_spend == {
            (budget["name"], scope): (spend["usd"], spend["tokens"])
            for budget in model.budgets.values()
            if budget["per"] != "task"
            for scope, spend in model.compute_spend(budget, now).items()
        }

    def assert_history_matches_model(self):
        expected, stored = Counter(), Counter()
        for task_id, root_id, time, name, amounts in self.model.charges:
            customer = self.model.get_labels(task_id, root_id).get("customer", "")
            expected[datetime.fromtimestamp(time, self.model.zone).date().isoformat(), customer, name] += amounts["usd"]
        for chunk in self.stages.read_spend_chunks():
            for *labels, nano_usd in zip(
                chunk.get_column("customer"), chunk.get_column("model"), chunk.nano_usd, strict=True
            ):
                stored[chunk.day, *labels] += nano_usd / 1e9
        assert stored == expected


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_spend_and_active_commands_equal_the_model_after_every_operation(seed):
    simulation = Simulation(seed)
    weights = {
        simulation.produce_spend: 10,
        simulation.reload_config: 4,
        simulation.resume_command: 3,
        simulation.set_limit: 2,
        simulation.crash_stages: 2,
        simulation.checkpoint_all: 2,
        simulation.advance_time: 1,
        simulation.delete_control_topic: 1,
    }
    for operation in simulation.rng.choices(list(weights), list(weights.values()), k=40):
        operation()
        simulation.run_until_idle()
        simulation.assert_matches_model()
    simulation.assert_history_matches_model()
    assert simulation.stages.read_output_records("input_lost") == []
