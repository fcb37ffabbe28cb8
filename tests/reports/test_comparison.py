"""What a report puts first, and whether its citations and totals show what it says."""

import pytest

from haltwire.cli.output.report import print_blocks, render_health_report
from haltwire.reports.health.cohorts import ComparisonFilter
from haltwire.reports.health.html import render_page
from tests.support.reports import (
    GOAL_STEP,
    build_report,
    make_pages,
    make_release_events,
    make_task,
    make_tasks,
    make_version,
)

SIDES = [ComparisonFilter(name, lambda run, name=name: run.labels["version"] == name) for name in ("old", "new")]


@pytest.fixture(scope="module")
def release_report():
    return build_report(make_release_events(), comparison_filters=SIDES)


def test_comparison_ranks_regressions_above_fixed_faults(release_report):
    assert [(finding.cohort, finding.cause, finding.change) for finding in release_report.findings] == [
        ("call · new", "failed", "worse"),
        ("invoice · new", "failed", "new"),
        ("call · old", "timeout", "fixed"),
        ("call · old", "step_anomaly", "fixed"),
    ]


def test_comparison_includes_cohorts_with_one_side(release_report):
    verdicts = [(comparison.cohort, comparison.verdict) for comparison in release_report.comparisons]
    assert verdicts[:3] == [("invoice", "worse"), ("call", "better"), ("fax", "gone")]
    assert {verdict for _, verdict in verdicts[3:]} == {"unknown"} and len(verdicts) == 33
    assert release_report.comparisons[0].text == "New in new. 8 of 8 finished tasks did not succeed."


def test_cohorts_too_small_to_compare_follow_the_findings(release_report, capsys):
    print_blocks(render_health_report(release_report))
    for output in (capsys.readouterr().out, render_page(release_report)):
        leading, _, rest = output.partition("Findings")
        assert "invoice" in leading and "30 with too few tasks to tell" in " ".join(leading.split())
        assert "rare-" not in leading and "rare-0" in rest


def test_event_count_covers_only_the_reported_tasks():
    events = make_version("old", 3) + make_version("new", 4, at=1000) + make_version("beta", 5, at=2000)
    assert build_report(events).events == 12 * 4
    assert build_report(events, comparison_filters=SIDES).events == 7 * 4
    assert build_report(events, since=build_report(events).since.timestamp() + 1500).events == 5 * 4


@pytest.mark.parametrize(
    ("cause", "cited_calls"),
    [
        ("errors", [{"action": "open", "target": f"cited {index}", "error": "HTTP 500"} for index in range(2)]),
        ("reads", [{"action": "read_file", "target": f"cited {index}"} for index in range(4)]),
        ("slow", [{"action": "open", "target": "cited", "duration_s": 50}]),
    ],
)
def test_long_timeline_shows_the_steps_for_which_it_is_cited(cause, cited_calls):
    calls = [*make_pages(0, 50), *cited_calls, *make_pages(50, 100), GOAL_STEP]
    events = make_tasks(20) + make_tasks(3, "long", calls=calls)
    health = build_report(events, {"detectors": {"step_anomaly": "off"}})
    (finding,) = [finding for finding in health.findings if finding.cause == cause]
    steps = health.traces[finding.traces[0]].steps
    assert [step.detail for step in steps if "cited" in step.detail] == [call["target"] for call in cited_calls]
    assert len(steps) < 70


def test_score_is_capped_when_many_tasks_loop():
    looping_calls = [*[{"action": "click", "target": "#buy", "result": "no change"}] * 25, GOAL_STEP]
    events = make_tasks(29, elapsed_s=30)
    for index in range(21):
        events += make_task(f"loop{index}", 1000 + index * 40, calls=looping_calls, elapsed_s=30)
    health = build_report(events)
    assert (health.cohorts[0].score, sum(part.points for part in health.cohorts[0].parts)) == (58, 93)
    assert "capped at 58, since only 58% of tasks had no loop or step anomaly" in render_page(health)
