from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from django.tasks import task

from django_ray import InvalidValue, call, enqueue_many, with_options
from django_ray.models import TaskExecution
from tests.app.tasks import fail, succeed_on
from tests.tasks.tasks import record, seen

tenant = ContextVar("tenant", default=None)


class Tenant:
    isolates_keys = True

    def capture(self):
        return {"tenant": tenant.get()}

    @contextmanager
    def around(self, ctx, captured):
        seen.append(f"enter {captured.get('tenant')} {ctx.attempt}")
        with use_tenant(captured.get("tenant")):
            yield
        seen.append("leave")


class Reporter:
    @contextmanager
    def around(self, ctx, captured):
        try:
            yield
        except ValueError as error:
            seen.append(f"{tenant.get()} saw {error}")
            raise


class Broken:
    def around(self, ctx, captured):
        raise LookupError("no such tenant")


@contextmanager
def use_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


@task
def whose():
    return tenant.get()


@task
async def async_whose():
    return tenant.get()


@pytest.fixture
def use(settings):
    def install(*layers):
        settings.DJANGO_RAY = {"TASK_MIDDLEWARE": [f"{__name__}.{c.__name__}" for c in layers]}

    return install


@pytest.mark.parametrize("asker", [whose, async_whose], ids=["def", "async"])
def test_captured_context_is_active_in_the_task(use, run_until_finished, asker):
    use(Tenant)
    with use_tenant("acme"):
        results = [asker.enqueue(), *enqueue_many([call(asker)])]
    results.append(asker.enqueue())
    assert [run_until_finished(result).return_value for result in results] == ["acme", "acme", None]


def test_layers_nest_in_order_and_see_each_attempts_error(use, run_until_finished):
    use(Tenant, Reporter)
    with use_tenant("acme"):
        result = succeed_on.enqueue(2)
    assert run_until_finished(result).return_value == 2
    assert seen == ["enter acme 1", "acme saw attempt 1", "enter acme 2", "leave"]


def test_failure_handler_inherits_captured_context(use, run_until_finished):
    use(Tenant)
    with use_tenant("acme"):
        result = with_options(fail, on_failure=record).enqueue()
    run_until_finished(result)
    assert seen[:2] == ["enter acme 1", "enter acme 1"]


def test_task_from_before_the_layer_was_added_gets_an_empty_dict(use, run_until_finished):
    result = whose.enqueue()
    use(Tenant)
    assert run_until_finished(result).status == "SUCCESSFUL"
    assert seen == ["enter None 1", "leave"]


def test_layer_that_raises_fails_the_attempt_before_the_body(use, run_until_finished):
    use(Broken)
    result = run_until_finished(record.enqueue("body"))
    assert (result.errors[0].exception_class, seen) == (LookupError, [])


@pytest.mark.django_db
def test_capture_that_json_cannot_hold_is_rejected(use):
    use(Tenant)
    with use_tenant(object()), pytest.raises(InvalidValue, match=r"capture\(\).*\['tenant'\]"):
        whose.enqueue()
    assert not TaskExecution.objects.exists()
