"""A task's alert has fired, and then the configuration changes or the stage is restored."""

import pytest

from tests.support.events import T0, make_step
from tests.support.stages import InMemoryStages

CONFIG_BUILDERS = {
    "rule": lambda settings: {"rules": [{"name": "r", "matchers": 'action="work"', **settings}]},
    "conduct": lambda settings: {"conduct": [{"name": "c", "of": "work", "at_most": 0, **settings}]},
    "empty_extraction": lambda settings: {"detectors": {"empty_extraction": settings}},
    "cost_spike": lambda settings: {
        "budgets": [{"name": "task", "per": "task", "warn_usd": 0.5}],
        "detectors": {"cost_spike": settings},
    },
}
NUDGE_THEN_HALT = {"nudge": True, "halt": True}


def run_steps(stages, step_count):
    for _ in range(step_count):
        stages.produce_events([make_step(at=stages.now - T0, items=0, cost_usd=1)])
        stages.run_rounds(3, rounds=3)


@pytest.mark.parametrize("name", CONFIG_BUILDERS)
@pytest.mark.parametrize(
    ("before", "after", "halt_count"),
    [
        (NUDGE_THEN_HALT, NUDGE_THEN_HALT, 1),
        (NUDGE_THEN_HALT, {"halt": True}, 1),
        (NUDGE_THEN_HALT, {"nudge": True}, 0),
        ({}, {"halt": True}, 1),
    ],
)
def test_task_that_repeats_cause_after_reload_and_restore_is_halted_as_configured(name, before, after, halt_count):
    stages = InMemoryStages(CONFIG_BUILDERS[name](before), T0, partition_count=1)
    run_steps(stages, 1)
    stages.reload_config(CONFIG_BUILDERS[name](after))
    for stage_key in list(stages.stages):
        stages.save_checkpoint(stage_key)
        stages.restart_stage(stage_key)
    run_steps(stages, 4)
    assert len(stages.read_output_records("halt")) == halt_count
