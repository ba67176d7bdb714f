"""In Chromium, under a strict content security policy, with a real worker."""

import pytest
from playwright.sync_api import expect

from django_ray import operations, wait_result
from django_ray.models import Schedule
from tests.admin.helpers import ADMIN_URL, MARKUP, get_pk, get_task_url
from tests.admin.tasks import awaits_file, halfway, release
from tests.app.tasks import echo

pytestmark = pytest.mark.once


def test_workflow_retry_and_cancel_with_real_worker(page, start_worker, create_latch, tmp_path):
    """Three scenarios share one worker, because a worker on Ray takes seconds to start."""
    start_worker("--local", "--concurrency=2", CANCEL_GRACE=0.5).ready()
    check_workflow_page(page, create_latch())
    check_dead_letter_retry(page, tmp_path / "late.txt")
    check_running_task_cancel(page, create_latch())


def check_workflow_page(page, latch):
    def get_box(key):
        return page.locator(".graph svg a").filter(has=page.locator(f"title:text('{key}:')"))

    run = release.start(latch.path, MARKUP)
    page.goto(f"{ADMIN_URL}/run/")
    page.get_by_role("link", name=release.module_path).click()
    expect(get_box("halfway")).to_contain_text("1 of 2")
    expect(get_box("halfway")).to_have_attribute("data-state", "RUNNING")
    expect(get_box("squares")).to_have_attribute("data-state", "PENDING")
    expect(page.locator(".graph .edge")).to_have_count(3)
    page.get_by_label("Value, as JSON").fill('"ship it"')

    latch.open()
    expect(get_box("squares")).to_contain_text("5 of 5")
    expect(get_box("approval")).to_have_attribute("data-state", "WAITING")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#state")).to_have_text("Completed")
    expect(page.locator(".graph [data-state=SUCCEEDED]")).to_have_count(4)
    expect(page.locator("#result")).to_contain_text("ship it")
    assert wait_result(run, timeout=60).return_value == "ship it"
    expect(page.locator(".graph title").last).to_contain_text(MARKUP)
    expect(page.locator("#ray img")).to_have_count(0)

    get_box("squares").click()
    page.get_by_role("link", name="squares[3]").click()
    expect(page.locator("#result pre")).to_have_text("9")


def check_dead_letter_retry(page, file):
    page.goto(f"{ADMIN_URL}/dashboard/")
    expect(page.locator(".chart canvas")).to_have_count(3)
    expect(page.locator("#dead strong")).to_have_text("0")

    dead = awaits_file.enqueue(str(file))
    expect(page.locator("#dead strong")).to_have_text("1")
    expect(page.locator("#clusters")).to_contain_text("reserved")

    page.click("#dead")
    expect(page.locator("#ray tbody")).to_contain_text("FileNotFoundError")
    file.write_text("found at last")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#ray")).to_contain_text("There are no dead letters")
    assert wait_result(dead, timeout=60).return_value == "found at last"


def check_running_task_cancel(page, latch):
    running = halfway.enqueue(latch.path)
    latch.wait_for_starts()
    page.goto(f"{ADMIN_URL}/dashboard/")
    page.locator("#workers").get_by_role("link", name="halfway").click()
    page.get_by_role("link", name=str(get_pk(running)), exact=True).click()
    expect(page.locator("#progress")).to_contain_text("1 of 2: <b>halfway</b>")
    expect(page.locator("#progress progress")).to_have_js_property("position", 0.5)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("Cancelled")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    assert len(latch.starts()) == 1


def test_page_shows_refresh_failure_and_recovers(page):
    result = echo.enqueue()
    page.goto(get_task_url(result))
    page.route("**/change/", lambda route: route.fulfill(body="Down for maintenance"))
    expect(page.get_by_text("out of date")).to_be_visible()
    operations.cancel(result.id)
    page.unroute("**/change/")
    expect(page.locator("#state")).to_have_text("Cancelled")
    expect(page.get_by_text("out of date")).to_be_hidden()


def test_schedule_form_previews_its_times(page):
    page.goto(f"{ADMIN_URL}/schedule/add/")
    page.get_by_label("Name", exact=True).fill("nightly")
    page.get_by_label("Task", exact=True).select_option(echo.module_path)
    page.get_by_label("Cron").fill("61 2 * * *")
    expect(page.locator("#preview")).to_contain_text("bad minute")
    page.get_by_label("Cron").fill("30 2 * * *")
    expect(page.locator("#preview dt")).to_contain_text(["02:30:00 UTC"] * 5)
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".messagelist")).to_contain_text("Saved schedule nightly")
    assert Schedule.objects.get().cron == "30 2 * * *"
