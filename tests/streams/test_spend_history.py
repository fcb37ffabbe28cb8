"""Daily totals on the spend topic: retention, late spend, crashes and totals from format 1."""

from collections import Counter

from haltwire.detection.spend import history
from haltwire.streams.stages.task import TaskStage
from tests.streams.test_stored_format import CHECKPOINT_TIME, FIXTURE, create_stages, load_chunks
from tests.support.events import T0, make_end
from tests.support.stages import InMemoryStages

DAY_S = 86400


def read_totals(stages):
    totals = Counter()
    for chunk in stages.read_spend_chunks():
        totals[chunk.day] += sum(chunk.nano_usd) / 1e9
    return dict(totals)


def test_day_leaves_memory_after_40_days_accepts_late_spend_and_is_deleted_after_400():
    stages = InMemoryStages({}, T0, partition_count=1)
    stages.produce_events([make_end("first", cost_usd=2)])
    stages.run_rounds(rounds=6)
    stages.run_rounds(45 * DAY_S, rounds=3)
    assert stages.stages[TaskStage, 0].tables["ledger"].rows == {}
    stages.save_checkpoint((TaskStage, 0))
    stages.produce_events([make_end("late", cost_usd=3)])
    for _ in range(2):  # the second time, after a crash
        stages.run_rounds(rounds=6)
        assert read_totals(stages) == {"2026-03-02": 5}
        stages.restart_stage((TaskStage, 0))
    stages.run_rounds(354 * DAY_S, rounds=3)
    assert read_totals(stages) == {"2026-03-02": 5}
    stages.run_rounds(3 * DAY_S, rounds=3)
    assert read_totals(stages) == stages.stages[TaskStage, 0].tables["ledger"].rows == {}


def test_chunks_of_a_larger_snapshot_are_ignored_after_a_crash(monkeypatch):
    monkeypatch.setattr(history, "_MAX_CHUNK_KEY_LENGTH", 50)
    stages = InMemoryStages({"spend": {"labels": ["customer"]}}, T0, partition_count=1)
    stages.produce_events(make_end(f"t{n}", cost_usd=1, labels={"customer": f"c{n}"}) for n in range(20))
    stages.run_rounds(rounds=6)
    assert len(stages.read_spend_chunks()) > 3
    stages.config = stages.config.model_validate({})
    stages.restart_stage((TaskStage, 0))
    stages.run_rounds(rounds=6)
    assert read_totals(stages) == {"2026-03-02": 20}


def test_totals_stored_in_format_1_are_written_to_the_spend_topic():
    stages = create_stages(CHECKPOINT_TIME + 100 * DAY_S)
    stages.stored[TaskStage] = load_chunks("task")
    for partition in range(2):
        stages.restart_stage((TaskStage, partition))
    expected = {
        record["day"]: record["spent_usd"]
        for key, record in FIXTURE["status_records"].items()
        if key.startswith("day/")
    }
    assert {day: round(total, 9) for day, total in read_totals(stages).items()} == expected
