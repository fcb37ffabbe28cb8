import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program, run_haltwire
from tests.support.reports import (
    make_pages,
    make_release_events,
    make_task,
    make_tasks,
    make_working_day,
    sort_by_time,
    write_events,
)

SECRETS = ("hunter2hunter2", "sk-abcdefghijklmnop1234567890", "ACME-4711")
TOKEN = "operator-token-0123456789"
MARKUP = "<img src=x onerror=alert(1)>[/bold]\x1b[2J"
CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


def run_command(*arguments, **options):
    process = run_haltwire(*arguments, **options)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def write_config(directory, name="haltwire.yaml", **config):
    (directory / name).write_text(json.dumps(config))
    return directory / name


@pytest.fixture(scope="module")
def day_file(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("day") / "events.jsonl", make_working_day())


@pytest.fixture
def hostile_file(tmp_path):
    text = f"{MARKUP} {SECRETS[1]} {SECRETS[2]}"
    login = {"action": text, "target": "#password", "args": {"text": SECRETS[0]}, "error": text}
    login["result"] = f"Typed {SECRETS[0]} {text}"
    login |= {"url": f"https://me:{SECRETS[0]}@shop.example/", "model": text, "cost_usd": 1}
    return write_events(
        tmp_path / "e.jsonl",
        make_tasks(20, f"{text} ", calls=[login] * 4, task_type=text, labels={"channel": text, text: text}),
    )


def test_report_from_stdin_equals_report_from_file(day_file):
    health = json.loads(run_command("report", day_file, "--json"))
    assert health == json.loads(run_command("report", "-", "--json", input=day_file.read_text()))
    cohort_summaries = [
        (entry["task_type"], entry["channel"], entry["tasks"], entry["score"] is None) for entry in health["cohorts"]
    ]
    assert (cohort_summaries[0], cohort_summaries[-1]) == (
        ("callback", "phone", 180, False),
        ("callback", "cron", 2, True),
    )
    assert all(health["traces"][key]["steps"] for finding in health["findings"] for key in finding["traces"])


def test_report_prints_findings_comparisons_and_timeline(day_file, tmp_path):
    text = " ".join(run_command("report", day_file).split())
    assert "it is the model service and not this skill" in text and "callback · cron too few tasks to score" in text
    for sides in (("version=1.4", "version=1.5"), ("..2026-03-02T13:00Z", "2026-03-02T13:00Z..")):
        assert f"refund · chat · {sides[1]}" in run_command(
            "report", day_file, "--compare", *sides, "--html", tmp_path / "r.html"
        )
    assert "issue_refund order 1000 [goal]" in run_command("report", day_file, "--trace", "chat-1000")


def test_outputs_contain_no_secrets_or_control_characters(hostile_file, tmp_path):
    config = write_config(tmp_path, mask=[r"ACME-\d+"], budgets=[{"name": "task", "per": "task", "limit_usd": 1}])
    outputs = [
        run_command(command, hostile_file, "-c", config, *options)
        for command in ("report", "backtest")
        for options in ([], ["--json"])
    ]
    task_id = json.loads(hostile_file.read_text().splitlines()[0])["task_id"]
    outputs.append(run_command("report", hostile_file, "-c", config, "--trace", task_id, "--html", tmp_path / "r.html"))
    for output in (*outputs, (tmp_path / "r.html").read_text()):
        assert "[/bold]" in output
        assert not [text for text in (*SECRETS, "\x1b", "\\u001b") if text in output]


def test_html_deduction_opens_escaped_trace_without_network_requests(hostile_file, tmp_path):
    chromium, page_file, requests = require_program("chromium"), tmp_path / "r.html", []
    run_command("report", hostile_file, "--html", page_file)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split()).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(page_file.as_uri())
        sheet, deduction = page.locator(".sheet:visible"), page.locator(".deduction").first
        expect(sheet).to_have_count(0)
        deduction.locator("summary").first.click()
        deduction.locator("a.task").first.click()
        expect(sheet.locator(".error").first).to_contain_text("<img src=x onerror=alert(1)>")
        sheet.get_by_text("Close").click()
        expect(sheet).to_have_count(0)
        assert (page.locator("img, script").count(), requests) == (0, [page_file.as_uri()])
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_html_comparison_shows_regressions_first_and_collapses_small_cohorts(tmp_path):
    chromium, page_file = require_program("chromium"), tmp_path / "r.html"
    events_file = write_events(tmp_path / "e.jsonl", make_release_events())
    run_command("report", events_file, "--compare", "version=old", "version=new", "--html", page_file)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split()).new_page()
        page.goto(page_file.as_uri())
        expect(page.locator(".pair h3:visible")).to_have_text(["invoice worse", "call better"])
        expect(page.locator(".finding h3").first).to_have_text("call · version=new worse")
        expect(page.locator(".finding h3").last).to_have_text("call · version=old fixed")
        page.get_by_text("31 other comparisons").click()
        expect(page.locator(".pair h3:visible")).to_have_count(33)
        expect(page.locator("header .figures")).to_contain_text("1,809")  # not the 20 events of version=beta

        failing_call = {"action": "open", "target": "cited", "error": "HTTP 500"}
        looping_calls = [{"action": "click", "target": "#buy", "result": "no change"}] * 25
        events = make_tasks(26) + make_tasks(21, "loop", calls=looping_calls)
        events += make_tasks(3, "long", calls=[*make_pages(0, 50), failing_call, *make_pages(50, 100)])
        config = write_config(tmp_path, detectors={"step_anomaly": "off"})
        run_command("report", write_events(events_file, events), "-c", config, "--html", page_file)
        page.reload()
        expect(page.locator(".ring")).to_have_text("58")
        page.locator(".finding", has_text="returned an error").locator("a.task").first.click()
        expect(page.locator(".sheet:visible .error")).to_have_text("HTTP 500")


def test_backtest_of_two_configs_from_stdin_sends_no_notifications(tmp_path):
    posts = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.path)

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        chat = {"name": "chat", "slack": {"url": f"http://127.0.0.1:{server.server_port}/"}}
        high_limit_config, low_limit_config = (
            write_config(
                tmp_path,
                f"{limit}.yaml",
                budgets=[{"name": "task", "per": "task", "limit_usd": limit}],
                route={"receiver": "chat"},
                receivers=[chat],
            )
            for limit in (9, 2)
        )
        events = write_events(
            tmp_path / "e.jsonl", make_task("t", 0, [{"action": "think", "cost_usd": 1}] * 5)
        ).read_text()
        results = json.loads(
            run_command("backtest", "-", "-c", high_limit_config, "--against", low_limit_config, "--json", input=events)
        )["backtests"]
        server.shutdown()
    assert [(entry["events"], entry["saved_usd"], bool(entry["messages"]["chat"])) for entry in results] == [
        (7, 0, False),
        (7, 2, True),
    ]
    assert posts == []


def test_time_range_from_kafka_and_from_a_worker_equals_time_range_from_file(kafka, tmp_path):
    events = make_tasks(30, interval_s=100, elapsed_s=150, outcome="timeout")
    kafka.produce_events(sort_by_time(events))
    options = (
        "-c",
        kafka.write_config_file(),
        "--since",
        "2026-03-02T09:05:10Z",
        "--until",
        "2026-03-02T09:45:00Z",
        "--json",
    )
    for command in ("report", "backtest"):
        assert run_command(command, *options) == run_command(
            command, write_events(tmp_path / "e.jsonl", events), *options
        )
    (cohort,) = json.loads(run_command("report", *options))["cohorts"]
    assert (cohort["task_type"], cohort["outcomes"]) == ("call", {"timeout": 22, "running": 2})

    kafka.produce_events([b"not an event", {"task_id": "late", "action": "login", "args": {"password": SECRETS[0]}}])
    worker = kafka.start_worker(env={"HALTWIRE_OPERATOR_TOKEN": TOKEN}, wait=False)
    environment = os.environ | {"HALTWIRE_OPERATOR_TOKEN": TOKEN}
    for command in ("report", "backtest"):
        assert run_command(command, "--url", worker.url, *options, env=environment) == run_command(command, *options)
    export = run_haltwire("export", "--since", "1h", env=environment | {"HALTWIRE_URL": worker.url})
    assert export.stderr == "Exported 1 event, leaving out 1 dead letter.\n"
    assert "login" in export.stdout and SECRETS[0] not in export.stdout
    (mask_path := tmp_path / "mask.yaml").write_text("mask: [login]")
    export = run_haltwire("export", "--since", "1h", "--url", worker.url, "--config", mask_path, env=environment)
    assert json.loads(export.stdout)["task_id"] == "late" and "login" not in export.stdout
    assert "requires a valid token" in run_haltwire("report", "--url", worker.url).stderr


def test_empty_file_yields_empty_report_and_backtest(tmp_path):
    (empty_file := tmp_path / "e.jsonl").touch()
    assert run_command("report", empty_file, "--html", tmp_path / "r.html").startswith("No tasks to report on.")
    assert run_command("backtest", empty_file).startswith("0 events")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report", "expected event files"),
        ("backtest missing.jsonl --against haltwire.yaml", "missing.jsonl: No such file"),
        ("backtest e.jsonl --url 127.0.0.1:1", "FILE arguments and --url are mutually exclusive"),
        ("report e.jsonl --compare old new", "expected LABEL=VALUE or FROM..TO"),
        ("report e.jsonl --compare task_type=call task_type=cal", "no task matches task_type=cal"),
        ("report e.jsonl --trace nobody", "no task 'nobody'"),
        ("report e.jsonl --html no/r.html", "directory no does not exist"),
        ("report --html e.jsonl e.jsonl", "would overwrite e.jsonl"),
        ("backtest e.jsonl --since 1h --until 2h", "earlier than"),
    ],
)
def test_invalid_arguments_exit_with_one_error_line(tmp_path, arguments, message):
    write_events(tmp_path / "e.jsonl", make_tasks(1))
    write_config(tmp_path)
    process = run_haltwire(*arguments.split(), cwd=tmp_path)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1) and message in process.stderr
