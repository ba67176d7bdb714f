"""Rate limits are stored as text, which every worker must be able to read."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_ray import operations, with_options
from django_ray.models import LimitLock, TaskExecution
from django_ray.testing import drain
from django_ray.utils import parsing
from tests.app.tasks import add, echo
from tests.queue.support import get_row

pytestmark = pytest.mark.django_db


@pytest.mark.once
@settings(derandomize=True, database=None)
@given(st.integers(1, 10**9), st.floats(1e-9, parsing.MAX_SECONDS))
def test_rate_survives_storage(starts, seconds):
    parsed = parsing.parse_rate(str(parsing.Rate(starts, seconds)))
    # Durations have a resolution of one microsecond.
    assert parsed == (starts, pytest.approx(seconds, rel=1e-14, abs=1e-6))


@pytest.mark.parametrize("stored", [None, "2/2.592e+06s"], ids=["current", "format-1"])
def test_monthly_rate_limit_is_enforced(stored):
    for _ in range(3):
        with_options(echo, rate_limit="2/30d").enqueue()
    if stored:
        TaskExecution.objects.update(rate_limit=stored)
    assert drain(advance="29d") == 2
    assert drain(advance="2d") == 1


@pytest.mark.django_db(transaction=True)
def test_unreadable_rate_fails_only_its_own_task(start_worker):
    limited = with_options(echo, rate_limit="10/s")
    same_key, corrupt = limited.enqueue(), limited.enqueue()
    other_key = with_options(add, rate_limit="1000/30d").enqueue(1, 2)
    TaskExecution.objects.filter(pk=get_row(corrupt).pk).update(rate_limit="often")
    assert start_worker("--sync", "--burst").wait() == 0
    assert (get_row(same_key).state, get_row(other_key).state) == ("SUCCEEDED", "SUCCEEDED")
    row = get_row(corrupt)
    assert (row.state, row.reason) == ("FAILED", "integrity")
    assert "rate_limit 'often'" in row.error


def test_unreadable_limit_lock_falls_back_to_the_rate_of_its_tasks():
    for _ in range(3):
        with_options(echo, rate_limit="1/h").enqueue()
    assert drain() == 1
    assert LimitLock.objects.update(rate_limit="often") == 1
    assert drain(advance="61m") == 1
    assert operations.list_tasks(state="failed").items == []
