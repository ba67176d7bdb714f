import pytest
from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry

from django_ray import with_options
from django_ray.models import Schedule
from django_ray.operations.schedules import get_schedule_arguments, save_schedule
from django_ray.testing import assert_enqueued
from tests.admin.helpers import ADMIN_URL, get_page_text, post_action
from tests.app.tasks import add, echo

SCHEDULES = f"{ADMIN_URL}/schedule/"
NIGHTLY = {
    "name": "sums/nightly_2",
    "task": add.module_path,
    "cron": " 0 2 * * * ",
    "timezone": "Asia/Tokyo",
    "args": "[1]",
    "kwargs": '{"b": 2}',
    "catch_up": 1,
}


def get_form_data(response):
    form = response.context["form"]
    return {field.name: field.value() for field in form if field.value() not in (None, False)} | {
        "catch_up": form["catch_up"].value()
    }


def test_schedule_is_created_edited_triggered_and_deleted(admin_client):
    name = NIGHTLY["name"]
    response = admin_client.post(f"{SCHEDULES}add/", NIGHTLY, follow=True)
    assert get_page_text(response).count("02:00:00 JST") == 5
    url = LogEntry.objects.get().get_admin_url()

    edited = get_form_data(response) | {
        "cron": "",
        "every": "1h30m",
        "args": "[5]",
        "name": "other",
    }
    admin_client.post(url, edited)
    row = Schedule.objects.get()
    assert (row.name, row.cron, row.every) == (name, None, 5400)

    assert "Paused schedule" in get_page_text(post_action(admin_client, "schedule", "pause", name))
    post_action(admin_client, "schedule", "trigger", name)
    assert_enqueued(add, 5, b=2)
    admin_client.post(f"{SCHEDULES}delete/", {"verb": "delete", "target": name})
    assert not Schedule.objects.exists()
    flags = LogEntry.objects.order_by("pk").values_list("action_flag", flat=True)
    assert list(flags) == [ADDITION, CHANGE, CHANGE, CHANGE, DELETION]


@pytest.mark.parametrize(
    ("invalid_fields", "message"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"every": "5m"}, "either cron or every"),
        ({"cron": "", "every": "1e300"}, "Schedule"),
        ({"timezone": "Asia/Tokio"}, "Asia/Tokyo"),
        ({"args": "[1,"}, "This is not JSON"),
        ({"kwargs": "[]"}, "This must look like"),
        ({"kwargs": '{"c": 2}'}, "do not fit add()"),
        ({"task": "os.system"}, "Select a valid choice"),
    ],
)
def test_invalid_form_shows_error_and_keeps_input(admin_client, invalid_fields, message):
    response = admin_client.post(f"{SCHEDULES}add/", NIGHTLY | invalid_fields)
    assert message in get_page_text(response)
    assert response.context["form"].errors
    assert response.context["form"]["name"].value() == NIGHTLY["name"]
    assert not Schedule.objects.exists()


def test_add_rejects_existing_name(admin_client):
    save_schedule(NIGHTLY["name"], echo, every="1h")
    assert "exists already" in get_page_text(admin_client.post(f"{SCHEDULES}add/", NIGHTLY))
    assert Schedule.objects.get().task_name == echo.module_path


def test_editing_keeps_what_the_form_does_not_change(admin_client):
    value = "é \0 \ud800"
    task = with_options(echo.using(backend="narrow", priority=5), max_attempts=4)
    save_schedule("kept", task, every="1h", args=[value])
    before, url = Schedule.objects.get(), f"{SCHEDULES}kept/change/"
    admin_client.post(url, get_form_data(admin_client.get(url)) | {"every": "2h"})
    row = Schedule.objects.get()
    assert (row.every, row.options, row.backend, row.priority) == (
        7200,
        before.options,
        "narrow",
        5,
    )
    assert get_schedule_arguments(row) == ([value], {})


def test_schedule_of_unknown_task_is_shown(admin_client):
    save_schedule("old", echo, every="1h")
    Schedule.objects.update(task_name="gone.tasks.old")
    url = f"{SCHEDULES}old/change/"
    assert "gone.tasks.old" in get_page_text(admin_client.get(SCHEDULES))
    response = admin_client.post(url, get_form_data(admin_client.get(url)))
    assert "gone.tasks.old" in response.context["form"].non_field_errors()[0]


def test_schedule_from_code_is_read_only(admin_client):
    save_schedule("coded", echo, every="1h")
    Schedule.objects.update(fingerprint="abc")
    url = f"{SCHEDULES}coded/change/"
    assert "declared in code" in get_page_text(admin_client.get(url))
    assert admin_client.post(url, NIGHTLY).status_code == 403
