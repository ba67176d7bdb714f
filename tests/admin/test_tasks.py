import json
from datetime import datetime, timedelta

import pytest
from django.contrib.admin.models import LogEntry

from django_ray import call, enqueue_many, operations
from django_ray.models import TaskExecution, TaskInputPayload
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.admin.helpers import (
    ADMIN_URL,
    MARKUP,
    add_worker,
    get_page_text,
    get_pk,
    get_task_url,
    post_action,
)
from tests.admin.tasks import stumble, train
from tests.app.tasks import add, echo, fail, succeed_on

TASKS = f"{ADMIN_URL}/taskexecution/"


def get_listed_pks(client, **query):
    return [task.pk for task in client.get(TASKS, query).context["tasks"]]


def test_filters(admin_client):
    old = echo.enqueue()
    advance_clock("2h")
    failed, mail = fail.enqueue(), add.using(queue_name="mail").enqueue(1, 2)
    drain(raise_errors=False)
    queued = echo.enqueue()
    old, failed, mail, queued = map(get_pk, (old, failed, mail, queued))

    assert get_listed_pks(admin_client) == [queued, mail, failed, old]
    assert get_listed_pks(admin_client, state="QUEUED") == [queued]
    assert get_listed_pks(admin_client, queue="mail") == [mail]
    assert get_listed_pks(admin_client, task=echo.module_path) == [queued, old]
    assert get_listed_pks(admin_client, reason="retryable") == [failed]
    assert get_listed_pks(admin_client, since="1h", state="SUCCEEDED") == [mail]


def test_pagination_keeps_filters(admin_client):
    ids = [get_pk(result) for result in enqueue_many(call(echo, n) for n in range(60))][::-1]
    first = admin_client.get(TASKS, {"state": "QUEUED"})
    assert f"?state=QUEUED&amp;cursor={ids[49]}" in first.content.decode()
    assert get_listed_pks(admin_client, state="QUEUED", cursor=ids[49]) == ids[50:]


def test_search_accepts_whitespace_uppercase_and_row_number(admin_client):
    result = echo.enqueue()
    for typed in (result.id, f"  {result.id.upper()}\n", f"#{get_pk(result)}"):
        assert admin_client.get(TASKS, {"q": typed}).url == get_task_url(result)
    assert "No task has the id 9" in get_page_text(admin_client.get(TASKS, {"q": "9" * 40}))


@pytest.mark.parametrize(
    "query", ["state=lost", "reason=x", "since=soon", "cursor=x", "task=%00", "q=%00"]
)
def test_invalid_filter_returns_400(admin_client, query):
    assert admin_client.get(f"{TASKS}?{query}").status_code == 400


def test_page_shows_arguments_result_and_each_attempt(admin_client):
    result = succeed_on.enqueue(attempt=3)
    drain()
    page_text = get_page_text(admin_client.get(get_task_url(result)))
    assert "attempt=3" in page_text
    assert "Result Download 3" in page_text
    assert "Attempt 3 Succeeded" in page_text
    assert "Attempt 2 Failed" in page_text
    assert 'raise ValueError(f"attempt' in page_text
    assert "ValueError: attempt 1" in page_text


def test_page_shows_wait_reason(admin_client):
    url = get_task_url(train.enqueue())
    assert "No worker serves queue default" in get_page_text(admin_client.get(url))
    add_worker(unplaceable={TaskExecution.objects.get().pool: "no Ray node offers num_gpus=1"})
    for page in (url, f"{ADMIN_URL}/dashboard/"):
        assert "no Ray node offers num_gpus=1" in get_page_text(admin_client.get(page))
    operations.pause_queue("default")
    assert "Queue default is paused" in get_page_text(admin_client.get(url))


def test_unknown_task_is_shown_and_retried(admin_client):
    result = echo.enqueue("kept")
    TaskExecution.objects.update(name="gone.tasks.old")
    drain(advance="1h", raise_errors=False)
    assert "Failed (unknown task)" in get_page_text(admin_client.get(get_task_url(result)))
    for section in ("taskexecution", "deadletter", "dashboard"):
        assert "gone.tasks.old" in get_page_text(admin_client.get(f"{ADMIN_URL}/{section}/"))
    post_action(admin_client, "deadletter", "retry", "gone.tasks.old", reason="unknown_task")
    assert operations.find_task(result.id).state == "QUEUED"


def test_times_are_local_without_time_zone_support(admin_client, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    result = echo.enqueue()
    noon = datetime(clock.now_datetime().year + 1, 7, 1, 12)
    TaskExecution.objects.update(due_at=noon, enqueued_at=clock.now_datetime() - timedelta(hours=3))
    page_text = get_page_text(admin_client.get(get_task_url(result)))
    assert f"Due{noon:%Y-%m-%d} 12:00:00 JST" in page_text
    assert "3 h ago" in page_text


def test_ids_are_not_localised(admin_client, settings):
    settings.USE_THOUSAND_SEPARATOR = True
    echo.enqueue()
    TaskExecution.objects.update(id=1234567)
    assert 'name="target" value="1234567"' in admin_client.get(TASKS).content.decode()


def test_text_from_tasks_is_escaped(admin_client):
    unsafe_text = f"{MARKUP}\0\ud800"
    results = (
        stumble.using(queue_name=MARKUP).enqueue(unsafe_text),
        echo.enqueue([unsafe_text, float("nan")]),
    )
    drain(raise_errors=False)
    TaskExecution.objects.update(
        progress=json.dumps({"current": 1, "total": 2, "message": unsafe_text})
    )
    lists = (
        f"{ADMIN_URL}/{name}/" for name in ("taskexecution", "deadletter", "queue", "dashboard")
    )
    for url in (*map(get_task_url, results), *lists):
        response = admin_client.get(url)
        assert "<img src=x" not in response.content.decode()
        assert MARKUP in get_page_text(response)


def test_secrets_are_redacted_on_every_page(admin_client, settings):
    settings.DJANGO_RAY = {"RUNTIME_ENV": {"env_vars": {"DB_PASSWORD": "hunter2hunter2"}}}
    result = stumble.enqueue("postgres://app:swordfish@db/app hunter2hunter2 ")
    drain(raise_errors=False)
    worker = add_worker(address="ray://app:swordfish@head", ray={"nodes": []})
    for url in (
        get_task_url(result),
        f"{TASKS}{get_pk(result)}/input.json",
        f"{ADMIN_URL}/deadletter/",
        f"{ADMIN_URL}/dashboard/",
        f"{ADMIN_URL}/worker/{worker.pk}/change/",
    ):
        content = admin_client.get(url).content.decode()
        assert "********" in content
        assert "swordfish" not in content
        assert "hunter2" not in content


def test_large_values_are_truncated_or_linked_and_downloadable(admin_client):
    medium, large = echo.enqueue("m" * 100_000), echo.enqueue("l" * 1_000_000)
    drain()
    for result in (medium, large):
        assert len(admin_client.get(get_task_url(result)).content) < 80_000
        assert admin_client.get(f"{TASKS}{get_pk(result)}/result.json").json() == result.args[0]
    key = TaskInputPayload.objects.get(pk=operations.find_task(large.id).result_payload_id).pk
    assert key[:12] in get_page_text(admin_client.get(f"{ADMIN_URL}/taskinputpayload/"))
    response = admin_client.get(f"{ADMIN_URL}/taskinputpayload/{key}/change/")
    assert [task.pk for task in response.context["tasks"]] == [get_pk(large)]
    assert (
        len(admin_client.get(f"{ADMIN_URL}/taskinputpayload/{key}/content.json").json())
        == 1_000_000
    )


def test_encrypted_value_is_shown_and_corrupt_value_is_reported(admin_client, settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["k" * 43]}
    url = get_task_url(echo.enqueue("in the clear"))
    assert '"in the clear"' in get_page_text(admin_client.get(url))
    TaskExecution.objects.update(input="[[")
    assert "It cannot be read" in get_page_text(admin_client.get(url))


def test_actions_change_the_selected_tasks_and_are_logged(admin_client):
    first, second, third = (get_pk(echo.enqueue()) for _ in range(3))
    response = post_action(admin_client, "taskexecution", "cancel", first, second, 999_999)
    assert f"Cancelled task {first}, and 1 more like it" in get_page_text(response)
    assert "No task or run has the id '999999'" in get_page_text(response)
    post_action(admin_client, "taskexecution", "retry", first, third)

    states = dict(TaskExecution.objects.values_list("pk", "state"))
    assert states == {first: "QUEUED", second: "CANCELLED", third: "QUEUED"}
    entries = LogEntry.objects.order_by("pk")
    assert [entry.object_id for entry in entries] == [str(first), str(second), str(first)]
    assert "Cancel by admin" in get_page_text(admin_client.get(entries[0].get_admin_url()))


def test_action_redirects_only_to_local_urls(admin_client):
    for next_url, expected in (("/admin/?x=1", "/admin/?x=1"), ("//example.com/", TASKS)):
        assert (
            admin_client.post(f"{TASKS}act/", {"verb": "retry", "next": next_url}).url == expected
        )


def test_dead_letters_are_grouped_and_a_group_is_retried_alone(admin_client):
    enqueue_many([*(call(fail, f"order {n}") for n in range(3)), call(stumble, "x")])
    drain(raise_errors=False)
    page_text = get_page_text(admin_client.get(f"{ADMIN_URL}/deadletter/"))
    assert "3 tests.app.tasks.fail ValueError: order 2" in page_text
    assert "1 tests.admin.tasks.stumble LookupError" in page_text

    assert "nothing was retried" in get_page_text(
        post_action(admin_client, "deadletter", "retry", "")
    )
    group = {"reason": "retryable", "error_class": "builtins.ValueError"}
    response = post_action(admin_client, "deadletter", "retry", fail.module_path, **group)
    assert "Requeued 3 tasks" in get_page_text(response)
    assert [group.task for group in response.context["groups"]] == [stumble.module_path]
