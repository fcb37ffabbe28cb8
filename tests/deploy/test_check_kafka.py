import json

import pytest

from haltwire.detection.coverage import FieldCoverage
from haltwire.schemas.config import Config
from haltwire.schemas.event_parser import parse_event
from haltwire.streams.kafka.topics import TopicCatalog, find_copartition_errors, find_missing_topics
from tests.support.events import make_end, make_start, make_step, make_verdict
from tests.support.programs import find_free_port, run_haltwire

CONFIG = {
    "budgets": [{"name": "team", "per": "day", "by": "team", "limit_usd": 5}],
    "conduct": [{"name": "late", "task_type": "order*", "after": "pay", "at_most": 0}],
}
EXTRACTION_DETECTORS = ("empty_extraction", "empty_streak", "extraction_drop", "identical_results")
COMPLETE_EVENTS = {
    "start": make_start(task_type="orders", labels={"team": "a"}),
    "step": make_step(action="pay", target="#pay", result="paid", items=0, input_tokens=9),
    "end": make_end(),
    "verdict": make_verdict(),
}


def find_coverage_gaps(events, config=CONFIG):
    coverage = FieldCoverage()
    for event in events:
        coverage.add_event(parse_event(json.dumps(event).encode()))
    return {
        name.split(" (")[0] for names in coverage.find_gaps(Config.model_validate(config)).values() for name in names
    }


@pytest.mark.parametrize(
    ("overrides", "expected_gaps"),
    [
        ({}, set()),
        ({"verdict": None}, {"false_success"}),
        ({"verdict": None, "end": make_end(outcome="hallucination")}, set()),
        ({"end": None}, {"step_anomaly", "stall", "timeout", "failure_rate"}),
        ({"start": make_start(task_type="orders")}, {"budget team"}),
        ({"start": make_start(task_type="search", labels={"team": "a"})}, {"rule late"}),
        ({"step": COMPLETE_EVENTS["step"] | {"action": "look"}}, {"rule late"}),
        ({"step": make_step(action="pay")}, {"loop", *EXTRACTION_DETECTORS, "budget team"}),
        (
            {"step": None, "end": make_end(outcome="empty", cost_usd=0)},
            {"loop", "step_anomaly", "identical_results", "rule late"},
        ),
    ],
)
def test_coverage_with_missing_field_lists_dependent_detectors(overrides, expected_gaps):
    assert find_coverage_gaps(filter(None, (COMPLETE_EVENTS | overrides).values())) == expected_gaps


def test_coverage_ignores_detector_disabled_for_all_task_types():
    events, disabled = [COMPLETE_EVENTS["step"], COMPLETE_EVENTS["end"]], {"detectors": {"false_success": "off"}}
    assert find_coverage_gaps(events, disabled) == set()
    assert find_coverage_gaps(events, disabled | {"task_types": {"orders": {"false_success": "on"}}}) == {
        "false_success"
    }


def test_coverage_lists_rules_whose_fields_or_labels_are_missing():
    rules = [
        {"name": "covered", "matchers": ['team="b"', 'error!=""', 'region!="eu"']},
        {"name": "no_label", "matchers": 'region="eu"'},
        {"name": "no_args", "matchers": "args.amount>5"},
        {"name": "no_duration", "over": "5m", "measure": "p95_duration_s", "above": 1},
    ]
    gaps = find_coverage_gaps(COMPLETE_EVENTS.values(), {"rules": rules})
    assert gaps == {"rule no_label", "rule no_args", "rule no_duration"}


def test_check_kafka_reports_topics_events_and_missing_fields(kafka):
    kafka.produce_events(
        [{"task_id": "t", "action": "click", "cost_usd": 1}, {"task_id": "t", "outcome": "success"}, b"\x1b["]
    )
    result = run_haltwire("check", "--kafka", "--config", kafka.write_config_file(CONFIG))
    assert (result.returncode, result.stderr) == (0, "")
    for line in (
        "Topics     all exist; the input has 4 partitions",
        "Events     read 3 records from the last 7d",
        f"1 dead letter among them, such as {kafka.topics.steps}:0:",
        "Fields     loop: no step has a target, args, url, result, digest or error",
        "empty_extraction, empty_streak, extraction_drop, identical_results: no event has items",
        "budget team: no event has the label team",
    ):
        assert line in result.stdout


def test_check_creates_no_topic(kafka):
    kafka.section = {**kafka.section, "group": f"{kafka.settings.group}-new"}
    for _ in range(2):
        result = run_haltwire("check", "--brokers", kafka.settings.brokers, "--config", kafka.write_config_file())
        assert f"will create {kafka.section['group']}.board" in result.stdout


def test_check_with_unreachable_broker_prints_one_line_error(tmp_path):
    brokers = f"127.0.0.1:{find_free_port()}"
    result = run_haltwire("check", "--brokers", brokers, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, f"haltwire: cannot reach Kafka at {brokers}: connection refused\n")


@pytest.mark.parametrize("existing", [{}, {"agent.tasks": 6}, {"haltwire.task-state": 9, "haltwire.fleet": 2}])
def test_missing_topics_use_partition_count_of_existing_topics(existing):
    config = Config()
    counts = existing | {name: spec.partition_count for name, spec in find_missing_topics(config, existing).items()}
    assert counts.keys() == TopicCatalog(config.kafka).get_specs().keys()
    assert (counts["agent.steps"], counts["agent.control"]) == (max(existing.values(), default=4), 1)
    assert not list(find_copartition_errors(TopicCatalog(config.kafka), counts))
