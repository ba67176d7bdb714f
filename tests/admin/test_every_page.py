"""Invariants of every admin URL."""

import re

import pytest
from django.contrib import admin
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from django_ray import call, enqueue_many, operations, with_options
from django_ray.admin.model_admins import MODEL_ADMINS
from django_ray.models import Schedule, TaskExecution, TaskInputPayload, WorkflowManifest
from django_ray.testing import drain
from tests.admin.helpers import ADMIN_URL, add_worker, get_pk, get_task_url
from tests.admin.tasks import outer, secretive, stumble
from tests.app.tasks import echo, fail
from tests.support.processes import run_manage_command

SECRET = "classified"
VIEW, DATA, OPERATE = "view_taskexecution", "view_task_data", "operate"
ROUTES = [
    (model._meta.model_name, route)
    for model, model_admin in MODEL_ADMINS.items()
    for route in model_admin.routes
]
PERMISSION_BY_ROUTE = {
    "act": OPERATE,
    "download": DATA,
    "add": "add_schedule",
    "delete": "delete_schedule",
}
PERMISSION_BY_ROUTE["preview"] = "add_schedule"


@pytest.fixture
def urls(db):
    """Return a function that maps each route to its URL on a site. Each page has a row to show."""
    failed, run = stumble.enqueue(SECRET), secretive.start(SECRET)
    echo.enqueue(SECRET * 40_000)
    drain(raise_errors=False)
    operations.save_schedule("nightly", echo, every="1h", args=[SECRET])
    keys = {
        "taskexecution": get_pk(failed),
        "run": get_pk(run),
        "worker": add_worker().pk,
        "schedule": "nightly",
        "taskinputpayload": TaskInputPayload.objects.first().pk,
        "workflowmanifest": WorkflowManifest.objects.first().pk,
    }

    def url(site, model, route):
        args = [keys[model]] if route in ("change", "steps", "download") else []
        args += ["input"] * ((model, route) == ("taskexecution", "download"))
        return reverse(f"{site}:django_ray_{model}_{route}", args=args)

    return lambda site="admin": {route: url(site, *route) for route in ROUTES}


def get_page_urls(urls, site="admin"):
    page_routes = ("changelist", "change", "steps", "add")
    return [url for (_, route), url in urls(site).items() if route in page_routes]


def test_every_route_requires_view_permission(urls, staff, client):
    without_view = staff(DATA, OPERATE, "add_schedule", "change_schedule", "delete_schedule")
    for url in urls().values():
        assert "/admin/login/" in client.get(url).url
        assert without_view.get(url).status_code == without_view.post(url).status_code == 403
    assert "django_ray" not in without_view.get("/admin/").content.decode()


def test_each_permission_grants_only_its_routes(urls, staff):
    for granted in (VIEW, *set(PERMISSION_BY_ROUTE.values())):
        client = staff(*{VIEW, granted})
        for (_, route), url in urls().items():
            is_open = PERMISSION_BY_ROUTE.get(route, VIEW) in (VIEW, granted)
            response = client.post(url) if route in ("act", "delete") else client.get(url)
            assert (response.status_code != 403) == is_open, (granted, url)


def test_editing_schedule_requires_change_and_data_permissions(urls, staff):
    fields = {"task": echo.module_path, "every": "5m", "catch_up": 1}
    url = urls()["schedule", "change"]
    for permissions in ([DATA, OPERATE, "add_schedule"], ["change_schedule"]):
        assert staff(VIEW, *permissions).post(url, fields).status_code == 403
    staff(VIEW, DATA, "change_schedule").post(url, fields)
    assert Schedule.objects.get().every == 300


def test_data_is_shown_only_with_its_permission(urls, staff):
    limited = with_options(echo, concurrency_limit=1, limit_key=SECRET, unique_key=SECRET).enqueue()
    step = TaskExecution.objects.get(kind="step")
    page_urls = [
        *get_page_urls(urls),
        get_task_url(limited),
        f"{ADMIN_URL}/taskexecution/{step.pk}/change/",
    ]
    without_data, with_data = staff(VIEW, OPERATE), staff(VIEW, DATA)
    assert [url for url in page_urls if SECRET in without_data.get(url).content.decode()] == []
    content = with_data.get(urls()["taskexecution", "change"]).content.decode()
    assert all(f"{SECRET}-{part}" in content for part in ("error", "checkpoint", "metadata"))


def test_viewer_sees_no_buttons(urls, staff):
    viewer = staff(VIEW)
    assert [url for url in get_page_urls(urls) if b'name="verb"' in viewer.get(url).content] == []


def test_actions_require_post_and_csrf_token(urls, admin_client, admin_user):
    csrf_client = Client(enforce_csrf_checks=True)
    csrf_client.force_login(admin_user)
    for (_, route), url in urls().items():
        assert csrf_client.post(url, {"verb": "retry"}).status_code == 403
        if route in ("act", "delete"):
            assert admin_client.get(url).status_code == 405
            assert admin_client.post(url, {"verb": "finish"}).status_code == 400


def test_no_row_can_be_edited_by_hand(urls, admin_client):
    before = list(TaskExecution.objects.order_by("pk").values())
    for url in get_page_urls(urls):
        admin_client.post(url, {"state": "SUCCEEDED", "action": "delete_selected"})
    assert list(TaskExecution.objects.order_by("pk").values()) == before
    request = admin_client.get("/admin/").wsgi_request
    registered = map(admin.site.get_model_admin, MODEL_ADMINS)
    assert [entry.model for entry in registered if entry.has_change_permission(request)] == [
        Schedule
    ]


def test_missing_row_returns_404(admin_client):
    for model, route in ROUTES:
        if route == "change":
            for key in ("404", "x", "9" * 30):
                assert admin_client.get(f"{ADMIN_URL}/{model}/{key}/change/").status_code == 404


def test_custom_site_pages_use_own_urls_and_no_inline_or_external_assets(urls, admin_client):
    for url in get_page_urls(urls, "ops"):
        response = admin_client.get(url)
        content = response.content.decode()
        assert response.status_code == 200
        assert not re.search(r'"/admin/|(src|href)="(https?:)?//|<style| style=| on\w+="', content)
        assert not re.search(r'<script(?![^>]*(src=|type="application/json"))', content)


class StaleReplica:
    def db_for_read(self, model, **hints):
        return "no such replica" if model._meta.app_label == "django_ray" else None


def test_no_page_reads_from_a_replica(urls, admin_client, settings):
    settings.DATABASE_ROUTERS = [StaleReplica()]
    for (_, route), url in urls().items():
        assert admin_client.get(url).status_code == (405 if route in ("act", "delete") else 200)


def test_query_count_is_constant_and_lists_defer_value_columns(urls, admin_client):
    def capture_queries(url):
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(url)
        return [query["sql"] for query in captured]

    def add_rows(count):
        for n in range(count):
            outer.start("", items=n + 1)
            add_worker(f"box{count}-{n}")
            operations.save_schedule(f"every-{count}-{n}", echo, every="1h")
        enqueue_many(call(fail.using(queue_name=f"queue{n}")) for n in range(count))
        drain(raise_errors=False)
        echo.enqueue()

    add_rows(1)
    before = {url: len(capture_queries(url)) for url in get_page_urls(urls)}
    add_rows(4)
    assert {url: len(capture_queries(url)) for url in before} == before
    for (_, route), url in urls().items():
        if route == "changelist":
            assert not re.search(
                r'_task"\."(input|result|checkpoint)"', " ".join(capture_queries(url))
            )


@pytest.mark.once
def test_web_process_imports_views_lazily_and_never_imports_ray(transactional_db, admin_user):
    script = f"""if True:
        import sys
        from django.contrib.auth.models import User
        from django.test import Client
        from django.urls import reverse

        reverse("admin:index")
        assert "django_ray.admin.views.base" not in sys.modules
        client = Client()
        client.force_login(User.objects.get())
        for model in {[model for model, route in ROUTES if route == "changelist"]}:
            assert client.get(f"{ADMIN_URL}/{{model}}/").status_code == 200
        print("ray" in sys.modules)"""
    process = run_manage_command("shell", "-v0", "-c", script)
    assert process.stdout.strip() == "False", process.stderr
