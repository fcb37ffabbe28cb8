"""The console in a real browser, on a status store with known records."""

import re
import time

import pytest
from playwright.sync_api import expect

from haltwire.schemas.config import Config
from haltwire.schemas.records import to_datetime
from haltwire.schemas.status_records import Delivery, HaltedTasks, Mute, Silence
from tests.support.alerts import T0
from tests.support.browser import get_button, sign_in
from tests.support.status import (
    apply_record,
    build_budget_status,
    build_command,
    build_firing_status,
    get_record_key,
)

PAGE_PATHS = ("", "tasks", "alerts", "commands", "silences", "spend", "budgets", "history", "connect", "alerts/x")


@pytest.fixture
def start_console(start_server):
    """A function that returns a console's URL, and its worker, whose status store has the given records."""

    def start_with_records(*records, **config):
        http = start_server(config)
        apply_records(http.worker, *records)
        return str(http.base_url).rstrip("/"), http.worker

    return start_with_records


def apply_records(worker, *records):
    for record in records:
        apply_record(worker.status_store, record)


def build_delivery(kind, outcome, reason):
    fields = {"route": "{}", "group": {"alertname": "loop"}, "time": to_datetime(T0)}
    return Delivery(receiver="on-call", kind=kind, outcome=outcome, reason=reason, **fields)


def test_sign_in_at_alert_link_lasts_until_token_changes(start_console, page):
    def build_server(token):
        return {"tokens": [{"name": "alice", "token": token}, {"name": "bob", "token": "viewer", "role": "viewer"}]}

    status = build_firing_status()
    url, worker = start_console(status, server=build_server("first"))
    page.goto(alert_url := f"{url}/alerts/{status.key}")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not an operator's or a viewer's token")
    sign_in(page, "first")
    expect(page).to_have_url(alert_url)
    expect(page.locator(".top")).to_have_css("display", "flex")
    get_button(page, "Silence…").click()
    expect(page.get_by_role("dialog").locator(".preview")).to_contain_text("It matches 1 open alert")
    expect(page.get_by_role("dialog").get_by_label("Your name")).to_have_value("alice")
    page.keyboard.press("Escape")

    worker.config = Config.model_validate({"server": build_server("second")})
    expect(page.locator("#signed-out")).to_be_visible()
    expect(page.locator("#offline")).to_be_hidden()
    page.get_by_role("link", name="Sign in again").click()
    sign_in(page, "viewer")
    expect(page.get_by_role("heading", level=1)).to_have_text("loop")
    expect(page.get_by_role("button")).to_have_text(["Sign out"])
    get_button(page, "Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_focused_button_follows_its_budget_when_rows_are_reordered(start_console, page):
    url, worker = start_console(build_budget_status("shop", 30), build_budget_status("growth", 20))
    page.goto(url)
    get_button(page.locator(".budget").filter(has_text="growth"), "Raise limit…").focus()
    apply_records(worker, build_budget_status("growth", 45))
    expect(page.locator(".budget")).to_contain_text(["growth", "shop"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text('Budget team for team="growth" has spent $45.00')
    expect(page.get_by_role("dialog").locator("[name=scope]")).to_have_value('team="growth"')


def test_overview_puts_exceeded_budgets_and_live_halts_first_and_links_to_rest(start_console, page):
    url, _ = start_console(
        *(build_budget_status(f"over-{index}", 60 + index) for index in range(22)),
        build_budget_status("barely", 50.000001),
        build_budget_status("under"),
        *(build_command(f"halt-{index}", at=T0 + index, root_id=f"task-{index}") for index in range(130)),
        HaltedTasks(partition=0, task_ids=["task-0"], count=1),
    )
    page.goto(url)
    expect(page.locator("#spend .budget.critical")).to_have_count(20)
    expect(page.locator("#spend .more")).to_contain_text("4 more scopes, 3 of them over the limit")
    expect(page.locator("#commands .title")).to_contain_text(["task-0", "task-129", "task-128", "task-127"])
    page.get_by_role("link", name="All 130 commands").click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#commands .row")).to_have_count(30)
    page.get_by_role("link", name="Budgets").click()
    expect(page.locator("#list h2")).to_have_text("24 scopes, 23 over the limit")
    expect(page.locator(".budget").filter(has_text="barely")).to_contain_text("$50.000001 of $50.00")


def test_alert_pages_skip_nothing_when_earlier_alerts_close(start_console, page):
    statuses = {
        f"task-{index}": build_firing_status(task_id=f"task-{index}", team="shop", site="a") for index in range(187)
    }
    url, worker = start_console(*statuses.values())
    page.goto(f"{url}/alerts?match=team%3Dshop+site%3Da")

    def list_fingerprints():
        return page.locator("#list .row").evaluate_all("rows => rows.map(row => row.dataset.key)")

    first_page = list_fingerprints()
    for status in statuses.values():
        if status.key in first_page[:30]:
            worker.status_store.apply_status_record(get_record_key(status), None)
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("link", name="First page")).to_be_visible()
    assert sorted(first_page + list_fingerprints()) == sorted(status.key for status in statuses.values())


def test_silence_is_shown_in_local_time_and_only_until_it_expires(start_console, page):
    ends_at = to_datetime(time.time() + 3600)
    silence = Silence(
        id="s", matchers=["a=b"], starts_at=to_datetime(T0), ends_at=ends_at, author="bob", reason="known"
    )
    mute = Mute(kind="silenced", by="s", reason="silenced by bob: known")
    fields = {"state": "announced", "mute": mute, "deliveries": [build_delivery("slack", "silenced", mute.reason)]}
    status = build_firing_status().model_copy(update=fields)
    url, worker = start_console(silence, status, timezone="Asia/Tokyo")
    page.goto(f"{url}/alerts/{status.key}")
    local_time = f"{ends_at.astimezone(worker.config.zone):%H:%M} JST"
    for selector in ".callout", "#notifications":
        expect(page.locator(selector)).to_contain_text(local_time)
    apply_records(worker, silence.model_copy(update={"expired_by": "bob"}))
    expect(page.locator("#headline")).not_to_contain_text(re.compile("silenced", re.IGNORECASE))
    expect(page.locator("#notifications")).to_contain_text("at the time it was silenced by bob")


def test_resolved_alert_explains_shared_incident_while_it_is_open(start_console, page):
    deliveries = {"deliveries": [build_delivery("pagerduty", "sent", "first notification")]}
    first, second = (build_firing_status(task_id=task_id).model_copy(update=deliveries) for task_id in "ab")

    def resolve_status(status):
        return status.model_copy(update={"state": "resolved", "resolution": status.alert.build_resolved(T0)})

    url, worker = start_console(resolve_status(first), second)
    page.goto(f"{url}/alerts/{first.key}")
    expect(page.locator("#notifications")).to_contain_text(re.compile(f"incident stays open.*{second.key}"))
    apply_records(worker, resolve_status(second))
    expect(page.locator("#notifications")).not_to_contain_text("stays open")


def test_every_page_has_red_bar_and_overview_names_missing_secret(start_console, page):
    url, worker = start_console(receivers=[{"name": "chat"}], route={"receiver": "chat"})
    receiver = worker.config.receivers[0].disable_destination("slack", "SLACK_WEBHOOK_URL")
    worker.config = worker.config.model_copy(update={"receivers": [receiver]})
    for path in reversed(PAGE_PATHS):
        page.goto(f"{url}/{path}")
        expect(page.locator("#problems")).to_have_text("No worker has reported yet.")
    expect(page.locator("#receivers")).to_contain_text(re.compile(r"chat\s*disabled\s+Set SLACK_WEBHOOK_URL"))
