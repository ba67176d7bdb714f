import itertools
import shutil

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connections
from django.test import Client

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(autouse=True)
def project(settings):
    settings.ROOT_URLCONF = "tests.admin.site"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "tests.admin.site.strict_policy"]


@pytest.fixture
def staff(db):
    """Return a function that logs in a new staff user with the given permissions."""
    numbers = itertools.count()

    def log_in(*codenames):
        user = User.objects.create_user(f"staff{next(numbers)}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        assert user.user_permissions.count() == len(codenames)
        client = Client()
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def page(live_server, admin_client, monkeypatch):
    """A logged-in browser tab that accepts confirmations. Any console error fails the test."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Install chromium to run the browser tests.")
    # Playwright runs an event loop in this thread, so Django treats the test as async code.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    expect.set_options(timeout=60_000)
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        context = browser.new_context(base_url=live_server.url)
        session = admin_client.cookies["sessionid"].value
        context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])
        tab = context.new_page()
        tab.on("console", lambda line: line.type == "error" and errors.append(line.text))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("dialog", lambda dialog: dialog.accept())
        yield tab
        browser.close()
        connections.close_all()
    assert errors == []
