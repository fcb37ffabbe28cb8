"""The console in a real browser, on a real worker."""

import json
import re
import signal
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from haltwire.client import Client, Halted
from haltwire.drills.fake_receivers import Slack
from tests.support.browser import get_button, sign_in, submit_dialog, submit_dialog_successfully
from tests.support.console import (
    OperatorApi,
    build_loop_events,
    build_spend_events,
)
from tests.support.fleets import get_midday_zone
from tests.support.kafka import create_test_cluster
from tests.support.programs import wait_until

MARKUP = "\"'><img src=x onerror=document.title='ran'><script>document.title='ran'</script>"


@pytest.fixture(scope="module", autouse=True)
def slack():
    """It is started before `browser`, since its event loop cannot start once Playwright's is running."""
    with Slack() as slack:
        yield slack


@pytest.fixture(scope="module")
def fleet(slack, tmp_path_factory):
    with create_test_cluster(tmp_path_factory.mktemp("fleet")) as kafka:
        config = {
            "timezone": get_midday_zone(),
            "budgets": [{"name": "team", "per": "day", "by": ["team"], "limit_usd": 10}],
            "route": {"receiver": "chat", "group_wait": "0s"},
            "receivers": [{"name": "chat", "slack": {"url": slack.url}}],
        }
        kafka.worker, kafka.slack = kafka.start_worker(config), slack
        kafka.url = kafka.worker.url
        kafka.api = OperatorApi(kafka.url)
        yield kafka


@pytest.fixture
def cross_site_url(tmp_path):
    (tmp_path / "index.html").write_text("<p>Another site</p>")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://localhost:{server.server_port}/"
        server.shutdown()


def test_alert_page_opened_from_notification_can_silence_and_halt(fleet, page, cross_site_url):
    with Client(fleet.settings, agent="pricer") as client, client.task("paged", id="paged-1") as task:
        task.step("open", result="Kettle")
        for _ in range(8):
            task.step("find", target="#price", result="no such element")
        message = wait_until(
            lambda: next((text for text in map(json.dumps, fleet.slack.messages) if "paged-1" in text), None)
        )
        page.goto(cross_site_url)
        page.set_content(f'<a href="{re.search(fleet.url + "/alerts/[0-9a-f]+", message)[0]}">Open</a>')
        page.get_by_text("Open").click()

        expect(page.get_by_role("heading", level=1)).to_have_text("loop")
        expect(page.locator(".timeline .repeat").first).to_contain_text("#price")
        expect(page.locator("#tasks")).to_contain_text("paged-1")
        expect(page.locator("#notifications")).to_contain_text(re.compile(r"sent\s+chat"))

        submit_dialog_successfully(get_button(page, "Silence…"), reason="being fixed")
        expect(page.locator(".callout")).to_contain_text(re.compile("Silenced by on-call.*being fixed"))

        submit_dialog_successfully(get_button(page, "Halt this task…"), reason="going nowhere")
        with pytest.raises(Halted, match="going nowhere"):
            wait_until(task.check)
        expect(page.locator("#commands")).to_contain_text("Acknowledged by pricer (paged-1)")

    page.get_by_role("link", name="Silences", exact=True).click()
    silence = page.get_by_role("listitem").filter(has_text="being fixed")
    submit_dialog_successfully(get_button(silence, "Expire…"))
    expect(silence).to_contain_text("expired")


def test_alert_page_marks_only_repeating_steps(fleet, page):
    fleet.produce_events(
        [*build_loop_events("marked")[:2], {"task_id": "marked", "outcome": "timeout"}, *build_loop_events("looped")]
    )
    for name, task, is_marked in ("timeout", "marked", False), ("loop", "looped", True):
        match = f"alertname={name},task_id={task}"
        (item,) = wait_until(lambda match=match: fleet.api.get("alerts", match=match, state="all")["alerts"])
        page.goto(f"{fleet.url}/alerts/{item['fingerprint']}")
        rows = page.locator(".timeline li").all()
        first, *remaining = (row.get_attribute("class") == "repeat" for row in rows if "#price" in row.inner_text())
        assert not first
        assert all(remaining) if is_marked else not any(remaining)


def test_pages_escape_agent_markup_and_fit_narrow_viewport(fleet, page):
    labels = {"team": MARKUP, "long": "x" * 200}
    fleet.produce_events(build_loop_events(MARKUP, MARKUP, task_type=MARKUP, agent=MARKUP, labels=labels, cost_usd=0.5))
    fingerprint = fleet.api.wait_for_alert(task_id=MARKUP)["fingerprint"]
    wait_until(lambda: fleet.api.get("spend", match=f"team={json.dumps(MARKUP)}")["rows"])
    page.set_viewport_size({"width": 360, "height": 700})
    task_path = f"/task?{urlencode({'id': MARKUP})}"
    for path in "/", "/alerts", "/tasks", task_path, "/budgets", "/spend?by=team", f"/alerts/{fingerprint}":
        assert "default-src 'none'" in page.goto(fleet.url + path).headers["content-security-policy"]
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator(".timeline .repeat code").first).to_have_text(MARKUP)

    submit_dialog_successfully(get_button(page, "Halt this task…"), reason=MARKUP)
    assert fleet.api.list_active_commands(root_id=MARKUP)
    submit_dialog_successfully(get_button(page, "Resolve…"), reason=MARKUP)
    expect(page.locator(".callout")).to_have_text(f"Resolved by on-call: {MARKUP}")
    assert page.title() == "loop · haltwire"
    for path in "/commands", "/history":
        page.goto(fleet.url + path)
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_fleet_drain_is_confirmed_by_keyboard_and_resumed(fleet, page):
    page.goto(fleet.url)
    get_button(page, "Drain fleet…").press("Enter")
    for text, key in ("a bad deploy", "Tab"), ("on-call", "Enter"):
        page.keyboard.type(text)
        page.keyboard.press(key)
    expect(page.get_by_role("checkbox", name="in the whole fleet")).to_be_focused()
    assert fleet.api.list_active_commands() == []
    page.keyboard.press("Space")
    page.keyboard.press("Enter")
    drain = page.locator("#commands li").filter(has_text="a bad deploy")
    expect(drain).to_contain_text(re.compile(r"drain\s+The whole fleet"))

    dialog = submit_dialog(get_button(drain, "Resume…"), reason="rolled back")
    dialog.get_by_role("checkbox").check()
    get_button(dialog, "Resume").click()
    expect(drain).to_have_count(0)

    page.get_by_role("navigation").get_by_role("link", name="History").click()
    entries = page.locator("#list li")
    expect(entries.nth(0)).to_contain_text(re.compile(r"Resumed the drain of the fleet\s+rolled back\s+By on-call"))
    expect(entries.nth(1)).to_contain_text(re.compile(r"Drained the fleet\s+a bad deploy\s+By on-call"))
    wait_until(lambda: "on-call drained the whole fleet: a bad deploy" in json.dumps(fleet.slack.messages))


def test_overview_updates_after_budget_limit_is_raised(fleet, page):
    page.goto(fleet.url)
    fleet.produce_events(build_spend_events("spender", 12, team="growth"))
    budget = page.locator(".budget").filter(has_text="growth")
    expect(budget).to_contain_text("$2.00 over the limit")
    expect(page.locator("#commands")).to_contain_text('team="growth"')

    dialog = submit_dialog(get_button(budget, "Raise limit…"), limit_usd="9", reason="a launch")
    expect(dialog.get_by_role("alert")).to_contain_text("the new limit must be higher")
    dialog.get_by_label("New limit").fill("30")
    get_button(dialog, "Raise limit").click()
    expect(budget).to_contain_text("$12.00 of $30.00 today, raised by on-call")
    expect(page.locator("#commands")).not_to_contain_text('team="growth"')


def test_cross_site_page_cannot_submit_or_read(fleet, page, cross_site_url):
    page.goto(cross_site_url)
    script = """async (url) => {
        const body = JSON.stringify({scope: "team=forged", reason: "forged"});
        await fetch(`${url}/api/halt`, {method: "POST", mode: "no-cors", body}).catch(() => {});
        const json = {method: "POST", headers: {"Content-Type": "application/json"}, body};
        const requests = [fetch(`${url}/api/halt`, json), fetch(`${url}/api/status`), fetch(url)];
        return (await Promise.allSettled(requests)).map((result) => result.status);
    }"""
    assert page.evaluate(script, fleet.url) == ["rejected"] * 3
    assert fleet.read_records("control", reason="forged") == []
    for path in "/", "/api/status":
        assert fleet.api.http.get(path, headers={"Host": "other.example"}).status_code == 403


def test_task_page_follows_task_and_offers_nudge_and_halt(fleet, page):
    with Client(fleet.settings) as client, client.task("live", id="live/1", labels={"team": "live"}) as task:
        task.step("open", target="first page", cost_usd=0.12)
        fleet.produce_events([{"task_id": "cheap", "action": "open", "cost_usd": 0.01, "labels": {"team": "live"}}] * 2)
        page.goto(f"{fleet.url}/tasks")
        page.get_by_role("textbox", name="Matchers").fill("team=live task_id=~.+")
        get_button(page, "Filter").click()
        expect(page.locator("#list a.title")).to_have_text(["live/1", "cheap"])
        page.get_by_role("link", name="Steps").click()
        expect(page.locator("#list a.title")).to_have_text(["cheap", "live/1"])
        page.get_by_role("link", name="live/1").click()
        expect(page.locator("#steps")).to_contain_text("first page")

        with task.subtask("fetch", id="live-sub") as sub_task:
            sub_task.step("download", cost_usd=1.24)
            sub_task.wait("an approval")
            expect(page.locator("#waits")).to_contain_text(re.compile(r"live-sub is waiting\s*: an approval"))
            expect(page.locator("#figures")).to_contain_text(re.compile(r"\$1.36\s+so far"))
            expect(page.locator("#sub-tasks")).to_contain_text("$1.24")

        submit_dialog_successfully(get_button(page, "Nudge this task…"), message="Use the cache")
        assert "Use the cache" in wait_until(task.pop_nudges)[0]
        submit_dialog_successfully(get_button(page, "Halt this task…"), reason="too dear")
        with pytest.raises(Halted, match="too dear"):
            wait_until(task.check)
    expect(page.locator("#figures")).to_contain_text(re.compile(r"\$1.36\s+in total"))
    expect(page.locator("#commands")).to_contain_text("its task is no longer running")


def test_alert_page_shows_present_then_final_cost(fleet, page):
    fleet.produce_events(build_loop_events("costly", cost_usd=0.01))
    page.goto(f"{fleet.url}/alerts/{fleet.api.wait_for_alert(task_id='costly')['fingerprint']}")
    fleet.produce_events(build_spend_events("costly", 1.27))
    expect(page.locator("#task")).to_contain_text("$1.36 so far")
    fleet.produce_events([{"task_id": "costly", "outcome": "timeout"}])
    expect(page.locator("#task")).to_contain_text("$1.36 in total")


def test_halt_dialog_previews_scope_and_confirms_misspelled_scope(fleet, page):
    fleet.produce_events(build_spend_events("previewed", 0.01, customer="acme", region="north"))
    wait_until(lambda: fleet.api.get("tasks", match="customer=acme")["count"])
    page.goto(fleet.url)
    dialog = submit_dialog(get_button(page, "Halt fleet…"), scope="custmer=Acme", reason="previewed")
    expect(dialog.locator(".preview")).to_contain_text(re.compile('matches nothing.*Did you mean customer="acme"'))
    expect(dialog.get_by_role("checkbox", name="Did you mean")).to_be_visible()
    assert fleet.read_records("control", reason="previewed") == []

    dialog.get_by_role("textbox", name="Scope").fill("customer=acme region=north")
    expect(dialog.locator(".preview")).to_have_text("It matches 1 running task: previewed.")
    get_button(dialog, "Halt").click()
    expect(dialog).to_be_hidden()
    assert fleet.api.list_active_commands(customer="acme", region="north")


def test_spend_page_charts_label_and_downloads_csv(fleet, page):
    for index, agent in enumerate(("=planner", "writer", "writer")):
        fleet.produce_events([{**build_spend_events(f"charted-{index}", 1.5, team="charted")[0], "agent": agent}])
    wait_until(lambda: fleet.api.get("spend", match="team=charted")["total_usd"] == 4.5)
    page.goto(f"{fleet.url}/spend")
    page.get_by_label("By", exact=True).fill("agent")
    page.get_by_label("Only").fill("team=charted")
    get_button(page, "Show").click()
    expect(page.locator("#chart tbody tr")).to_contain_text([re.compile(r"writer\s+\$3.00"), "=planner"])
    heights = [float(bar.get_attribute("height")) for bar in page.locator("#chart rect").all()]
    assert heights == [50, 25]
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = [line.split(",")[1:3] for line in download.value.path().read_text().splitlines()]
    assert rows == [["agent", "spent_usd"], ["writer", "3.0"], ["'=planner", "1.5"]]


def test_halt_cancelled_while_worker_is_suspended_has_no_effect(fleet, page):
    page.goto(f"{fleet.url}/silences")
    fleet.worker.process.send_signal(signal.SIGSTOP)
    try:
        with page.expect_request("**/api/halt"):
            dialog = submit_dialog(get_button(page, "Halt fleet…"), scope="job=1", reason="cancelled")
        with page.expect_event("requestfailed", lambda request: request.method == "POST"):
            get_button(dialog, "Cancel").click()
        get_button(page, "Halt fleet…").click()
        dialog.get_by_role("textbox", name="Scope").fill("job=2")
    finally:
        fleet.worker.process.send_signal(signal.SIGCONT)
    expect(dialog.locator(".preview")).to_contain_text("It matches nothing")
    for name, value in {"Reason": "intended", "Your name": "on-call"}.items():
        dialog.get_by_label(name).fill(value)
    get_button(dialog, "Halt").click()
    expect(dialog).to_be_hidden()
    assert (
        len(fleet.read_records("control", reason="intended")),
        fleet.read_records("control", reason="cancelled"),
    ) == (1, [])


def test_retry_after_lost_response_gives_one_command_whose_pause_can_be_extended(fleet, page):
    page.clock.set_system_time("2020-01-01")  # deadlines do not depend on the browser's clock
    page.goto(f"{fleet.url}/commands")
    page.route("**/api/halt", lambda route: (route.fetch(), route.abort()), times=1)
    dialog = submit_dialog(get_button(page, "Drain fleet…"), scope="job=3", reason="retried")
    expect(dialog.get_by_role("alert")).to_contain_text("The worker did not answer")
    get_button(dialog, "Drain").click()
    expect(dialog).to_be_hidden()
    assert len(fleet.read_records("control", reason="retried")) == 1

    row = page.get_by_role("listitem").filter(has_text="retried")
    for button_name, duration, expected_text in ("Resume…", "15m", "14m"), ("Extend pause…", "4h", "3h59m"):
        get_button(row, button_name).click()
        dialog.get_by_label("Duration").select_option(duration)
        dialog.get_by_label("Reason").fill("a trial")
        dialog.get_by_label("Reason").press("Enter")
        expect(row).to_contain_text(f"resumed for another {expected_text}")


def test_first_page_examples_raise_alerts_and_stay_visible(kafka, page):
    worker = kafka.start_worker({"server": {"operator_token": "secret"}})
    hosts, worker_host = set(), worker.url.removeprefix("http://")
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    page.goto(worker.url)
    sign_in(page, "secret", username="on-call")
    shell_example, python_example = (page.locator("#connect pre").nth(index).inner_text() for index in range(2))
    url, body = re.search(r"curl (\S+).*-d '(.*)'", shell_example, re.DOTALL).groups()
    OperatorApi(worker.url).http.post(url, json=json.loads(body)).raise_for_status()
    subprocess.run([sys.executable, "-c", python_example], check=True, timeout=60)
    expect(page.locator("#open")).to_contain_text("Task t1 is looping")
    expect(page.locator("#recent")).to_contain_text("(example) is looping")
    expect(page.locator("#connect")).to_be_visible()

    get_button(page, "Halt fleet…").click()
    expect(page.get_by_role("dialog").get_by_label("Your name")).to_have_value("on-call")
    page.keyboard.press("Escape")
    worker.process.kill()
    expect(page.locator("#offline")).to_be_visible()
    assert hosts == {worker_host}


def test_invalid_url_renders_error_page(fleet):
    for path, expected_status, expected_text in (
        ("/alerts/gone", 404, "No such alert"),
        ("/alerts?match=loop", 400, "Expected a matcher"),
        ("/alerts?skip=x", 400, "must be an integer"),
        ("/alerts?after=x", 400, "After must be"),
        ("/tasks/gone", 404, "No such task"),
        ("/tasks?sort=name", 400, "Sort must be one of"),
        ("/tasks?limit=1001", 400, "Limit must be between"),
        ("/history?after=-1", 400, "After must be"),
        ("/spend?since=yesteryear", 400, "Since"),
    ):
        response = fleet.api.http.get(path)
        assert (response.status_code, expected_text in response.text) == (expected_status, True)
