"""`isolates_keys`: which middleware context is part of a unique key."""

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.tasks import task

from django_ray import call, enqueue_many, fan_out, operations, step, with_options, workflow
from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.app.tasks import echo, fail
from tests.queue.support import get_return_value
from tests.tasks.test_middleware import Tenant, tenant, use_tenant

pytestmark = pytest.mark.django_db


class RequestId(Tenant):
    isolates_keys = False


class Undeclared:
    def capture(self):
        return {"tenant": tenant.get()}


@task(unique_key=True, unique_for="1h")
def build_report(month):
    return f"{tenant.get()} {month}"


@task(unique_key="index", debounce="10s")
def rebuild_index(text):
    return f"{tenant.get()} {text}"


@task(unique_key="alert", unique_for="1h")
def send_alert(failure):
    return tenant.get()


@workflow
def build_reports(month):
    return [
        step(build_report, month),
        step(build_report, step(echo, month + 1)),
        fan_out(build_report, [month + 2]),
    ]


@pytest.fixture(autouse=True)
def set_middleware(settings):
    def install(*classes, **config):
        paths = [f"{each.__module__}.{each.__name__}" for each in classes]
        settings.DJANGO_RAY = {"TASK_MIDDLEWARE": paths, **config}

    install(Tenant)
    return install


def enqueue_for_tenants(enqueue, names="ab"):
    results = []
    for name in names:
        with use_tenant(name):
            results.append(enqueue())
    drain(advance="1m", raise_errors=False)
    return results


@pytest.mark.parametrize("keys", [[], ["key-" * 8]], ids=["plain", "encrypted"])
@pytest.mark.parametrize(
    "enqueue",
    [lambda: build_report.enqueue(1), lambda: enqueue_many([call(build_report, 1)] * 2)[1]],
    ids=["enqueue", "enqueue_many"],
)
def test_unique_key_is_separate_for_each_tenant(set_middleware, enqueue, keys):
    set_middleware(Tenant, ENCRYPTION_KEYS=keys)
    results = enqueue_for_tenants(enqueue, "aba")
    assert [get_return_value(result) for result in results] == ["a 1", "b 1", "a 1"]
    assert TaskExecution.objects.count() == 2


def test_debounce_is_separate_for_each_tenant():
    texts = iter("123")
    results = enqueue_for_tenants(lambda: rebuild_index.enqueue(next(texts)), "aba")
    assert [get_return_value(result) for result in results] == ["a 3", "b 2", "a 3"]


def test_failure_handler_key_is_separate_for_each_tenant():
    enqueue_for_tenants(with_options(fail, on_failure=send_alert).enqueue, "aba")
    handlers = TaskExecution.objects.filter(name=send_alert.module_path).order_by("pk")
    assert [row.result for row in handlers] == ['"a"', '"b"']


def test_step_keys_are_separate_for_each_tenant():
    runs = enqueue_for_tenants(lambda: build_reports.start(1))
    assert [get_return_value(run) for run in runs] == [
        ["a 1", "a 2", ["a 3"]],
        ["b 1", "b 2", ["b 3"]],
    ]


def test_triggered_schedule_does_not_take_the_result_of_another_tenant():
    operations.save_schedule("report", build_report, every="1d", args=[1], overlap=True)
    enqueue_for_tenants(lambda: operations.trigger_schedule("report"))
    assert sorted(TaskExecution.objects.values_list("result", flat=True)) == ['"a 1"', '"b 1"']


def test_context_that_does_not_isolate_leaves_keys_shared(set_middleware):
    set_middleware(RequestId)
    first, second = enqueue_for_tenants(lambda: build_report.enqueue(1))
    assert first.id == second.id


def test_tracing_leaves_keys_shared(settings):
    settings.DJANGO_RAY = {"TASK_MIDDLEWARE": ["django_ray.tracing.layer.Tracing"]}
    assert build_report.enqueue(1).id == build_report.enqueue(1).id
    assert checks.run_checks(tags=["django_ray"]) == []


def test_undeclared_middleware_is_rejected_only_for_unique_tasks(set_middleware):
    set_middleware(Undeclared)
    echo.enqueue(1)
    with pytest.raises(ImproperlyConfigured, match=r"Undeclared must set isolates_keys"):
        build_report.enqueue(1)
    (error,) = checks.run_checks(tags=["django_ray"])
    assert error.id == "django_ray.E006"
    assert "Undeclared must set isolates_keys" in error.msg
