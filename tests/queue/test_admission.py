from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from django_ray import AdmissionRejected, call, enqueue_many
from django_ray.models import AdmissionRecord, TaskExecution
from django_ray.operations.admission import admission_status, reset_admission
from django_ray.operations.schedules import save_schedule
from django_ray.queue import admission
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.queue.support import run_on_other_connection
from tests.queue.tasks import doomed, export

pytestmark = pytest.mark.django_db


def view(request):
    return HttpResponse(echo.enqueue().id)


async def async_view(request):
    return HttpResponse((await echo.aenqueue()).id)


urlpatterns = [path("", view), path("async", async_view), path("bug", lambda request: 1 / 0)]


@pytest.fixture
def limit(settings):
    return lambda **limits: setattr(settings, "DJANGO_RAY", {"ADMISSION": limits})


def get_rejection(count=1):
    with pytest.raises(AdmissionRejected) as caught:
        enqueue_many([call(echo)] * count)
    return caught.value


def test_window_slides_and_retry_after_is_accurate(limit):
    limit(rate_limit="3/100s")
    echo.enqueue()
    advance_clock(40)
    enqueue_many([call(echo)] * 2)
    assert get_rejection().retry_after == pytest.approx(60, abs=5)
    assert get_rejection(2).retry_after == pytest.approx(100, abs=5)
    advance_clock(get_rejection().retry_after + 0.001)
    echo.enqueue()
    assert "3/100s" in str(get_rejection())
    assert TaskExecution.objects.count() == 4


def test_bulk_enqueue_larger_than_the_limit_is_rejected(limit):
    limit(rate_limit="3/s", max_backlog=5)
    assert "never pass ADMISSION's rate_limit" in str(get_rejection(4))
    assert "never pass ADMISSION's max_backlog" in str(get_rejection(6))
    assert len(enqueue_many([call(echo)] * 3)) == 3


def test_backlog_is_what_is_due_and_unclaimed(limit):
    limit(max_backlog=3)
    echo.using(run_after=clock.now_datetime() + timedelta(days=1)).enqueue()
    export.enqueue("a")
    echo.enqueue()
    assert "max_backlog is 3" in str(get_rejection(2))
    echo.enqueue()
    assert get_rejection().retry_after > 0
    drain()
    echo.enqueue()


def test_reused_count_includes_this_processs_own_tasks(limit, monkeypatch):
    monkeypatch.setattr(admission, "MIN_CACHED_BACKLOG", 0)
    monkeypatch.setattr(admission, "CACHE_TIME_FACTOR", 10**6)
    limit(max_backlog=3)
    for _ in range(3):
        echo.enqueue()
    get_rejection()


def test_retries_handlers_and_schedules_are_never_rejected(limit):
    limit(rate_limit="1/h", max_backlog=1)
    doomed.enqueue()
    save_schedule("tick", echo, every="40s")
    assert drain(advance=60, raise_errors=False) == 4


def test_status_and_reset(limit):
    assert admission_status().status == "OFF"
    assert not reset_admission()
    limit(rate_limit="2/m", max_backlog=3)
    echo.enqueue()
    status = admission_status()
    assert (status.status, status.admitted, status.limit, status.window) == ("ALLOWING", 1, 2, 60)
    echo.enqueue()
    assert admission_status().status == "SHEDDING"
    assert reset_admission().count == 2
    echo.enqueue()
    status = admission_status()
    assert (status.status, status.admitted, status.backlog) == ("SHEDDING", 1, 3)


def test_cleanup_deletes_only_records_that_have_left_the_window(limit):
    limit(rate_limit="2/m")
    echo.enqueue()
    advance_clock(61)
    enqueue_many([call(echo)] * 2)
    admission.delete_expired_records()
    assert AdmissionRecord.objects.count() == 2
    get_rejection()


@pytest.mark.urls(__name__)
def test_middleware_responds_with_429(limit, settings, client, async_client):
    limit(rate_limit="1/h")
    settings.MIDDLEWARE = ["django_ray.middleware.AdmissionMiddleware"]
    assert client.get("/").status_code == 200
    for response in (client.get("/"), async_to_sync(async_client.get)("/async")):
        assert response.status_code == 429
        assert 3590 < int(response["Retry-After"]) == response.json()["retry_after"] <= 3600
    with pytest.raises(ZeroDivisionError):
        client.get("/bug")


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_open_transaction_blocks_no_other_enqueue(limit):
    limit(rate_limit="10/m", max_backlog=10)
    with transaction.atomic():
        export.enqueue("a")
        run_on_other_connection(lambda: export.enqueue("a"))
        assert TaskExecution.objects.count() == 2
