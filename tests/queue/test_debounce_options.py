"""A debounced task runs as its newest call asked."""

import pytest
from django.tasks import task

from django_ray import step, with_options, workflow
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.queue.support import claim_tasks, get_return_value, get_row
from tests.queue.tasks import reindex, report

pytestmark = pytest.mark.django_db


@task(
    unique_key=lambda page, tenant: page,
    debounce="1s",
    concurrency_limit=1,
    limit_key=lambda page, tenant: tenant,
)
def index_for_tenant(page, tenant):
    return tenant


@workflow
def reindex_in_step():
    deferred = reindex.using(run_after=clock.to_datetime(clock.now() + 5))
    return step(with_options(deferred, debounce=None), "home", "from the step")


@pytest.mark.parametrize("is_admitted", [False, True])
def test_newest_arguments_choose_the_limit(is_admitted):
    index_for_tenant.enqueue(2, "globex")
    result = index_for_tenant.enqueue(1, "acme")
    if is_admitted:
        advance_clock(60)
        claim_tasks(queues=["unused"])
    index_for_tenant.enqueue(1, "globex")
    advance_clock(2)
    assert get_row(result).limit_key.endswith(" globex")
    assert len(claim_tasks()) == 1


def test_newest_call_sets_the_options():
    result = reindex.enqueue("home", "first")
    newest = with_options(reindex, timeout=9, on_failure=report, num_cpus=2, retention="1d")
    newest.using(priority=5, queue_name="other").enqueue("home", "second")
    row = get_row(result)
    assert (row.priority, row.queue_name, row.retention) == (5, "other", 86400)
    assert (row.options, row.pool) == ('{"timeout": 9.0}', '{"num_cpus":2.0}')
    assert report.module_path in row.on_failure


def test_debounce_does_not_replace_the_arguments_of_a_step():
    run = reindex_in_step.start()
    drain()
    result = reindex.enqueue("home", "from the caller")
    drain(advance="1m")
    assert (get_return_value(run), get_return_value(result)) == ("from the step", "from the caller")
