from datetime import timedelta

import pytest
from django.db import transaction
from django.tasks import signals

from django_ray import InvalidOption, call, enqueue_many, operations, with_options
from django_ray.models import TaskExecution
from django_ray.queue import transitions
from django_ray.testing import advance_clock, drain
from django_ray.utils import clock
from tests.app.tasks import add, echo, fail
from tests.queue.support import (
    claim_tasks,
    complete_claims,
    get_return_value,
    get_row,
    run_on_other_connection,
)
from tests.queue.tasks import export, fail_until, hooks, reindex, sync_user

pytestmark = pytest.mark.django_db


def test_duplicate_gets_the_existing_result_until_it_finishes():
    once = with_options(echo, unique_key="k")
    first = once.enqueue(1)
    assert (second := once.enqueue(2)).id == first.id
    assert second.args == [1]
    (claimed,) = claim_tasks()
    assert once.enqueue(3).status == "RUNNING"
    complete_claims(claimed)
    assert once.enqueue(4).id != first.id


def test_keys_belong_to_one_task():
    first = with_options(echo, unique_key="k").enqueue()
    assert with_options(add, unique_key="k").enqueue(1, 2).id != first.id


def test_unique_key_true_matches_equivalent_calls():
    same = [sync_user.enqueue(1), sync_user.enqueue(user_id=1), sync_user.enqueue(1, False)]
    assert len({result.id for result in same}) == 1
    assert sync_user.enqueue(1, a=1, b=(2,)).id == sync_user.enqueue(1, b=[2], a=1).id
    different = [sync_user.enqueue(*args) for args in ([1], ["1"], [1, True], [1, 0], [2])]
    assert len({result.id for result in different}) == 5


@pytest.mark.parametrize(
    "key", ["", "a\0b", "\ud800", "x" * 5000, "%s %(x)s '", "sha256:0", 0], ids=range(7)
)
def test_any_key_works(key):
    once = with_options(echo, unique_key=key)
    assert once.enqueue().id == once.enqueue().id
    assert with_options(echo, unique_key=f"{key}!").enqueue().id != once.enqueue().id


@pytest.mark.parametrize("key", [None, object(), {1, 2}])
def test_key_with_no_stable_text_is_rejected(key):
    with pytest.raises(InvalidOption, match="unique_key gave"):
        with_options(echo, unique_key=lambda: key).enqueue()


def test_arguments_that_do_not_fit_are_named():
    with pytest.raises(TypeError, match=r"sync_user\(\).*user_id"):
        sync_user.enqueue()


def test_unique_for_holds_after_success_only():
    once = with_options(echo, unique_key="k", unique_for="1h")
    first = once.enqueue(1)
    drain(advance="59m")
    assert once.enqueue(2).return_value == 1
    advance_clock("61s")
    assert once.enqueue(3).id != first.id

    failing = with_options(fail, unique_key="k", unique_for="1h")
    failed = failing.enqueue()
    drain(raise_errors=False)
    assert failing.enqueue().id != failed.id


def test_key_is_held_between_attempts_and_freed_by_a_cancel():
    once = with_options(fail_until, unique_key="k")
    first = once.enqueue(2)
    drain()
    assert once.enqueue(2).id == first.id
    operations.cancel(first.id)
    assert once.enqueue(2).id != first.id


def test_duplicate_does_not_abort_the_callers_transaction_and_a_rollback_frees_the_key():
    with transaction.atomic():
        first = sync_user.enqueue(1)
        assert sync_user.enqueue(1).id == first.id
        assert TaskExecution.objects.count() == 1
        transaction.set_rollback(True)
    assert sync_user.enqueue(1).id != first.id


def test_enqueue_many_merges_duplicates_in_a_fixed_number_of_queries(django_assert_max_num_queries):
    earlier = enqueue_many(call(sync_user, number) for number in range(100))
    announced = []

    def note(task_result, **kwargs):
        announced.append(task_result.id)

    signals.task_enqueued.connect(note)
    with django_assert_max_num_queries(7):
        results = enqueue_many([call(echo), *(call(sync_user, n % 200) for n in range(400))])
    assert [result.args for result in results[1:]] == [[n % 200] for n in range(400)]
    assert [result.id for result in results[1:101]] == [result.id for result in earlier]
    assert len(announced) == len(set(announced)) == 101
    assert TaskExecution.objects.count() == 201


def test_debounce_postpones_and_takes_the_newest_arguments():
    first = reindex.enqueue("doc", "v1")
    assert drain(advance=9) == 0
    assert (second := reindex.enqueue("doc", "v2")).id == first.id
    assert second.args == ["doc", "v2"]
    assert drain(advance=9) == 0
    assert drain(advance=2) == 1
    assert get_return_value(first) == "v2"


def test_debounce_postpones_by_ten_periods_at_most():
    first = reindex.enqueue("doc", 0)
    for number in range(1, 15):
        assert drain(advance=7) == 0
        reindex.enqueue("doc", number)
    assert drain(advance=3) == 1
    assert get_return_value(first) == 14


def test_overdue_debounced_task_stays_ready_under_a_stream_of_updates():
    first = reindex.enqueue("doc", 0)
    advance_clock(101)
    transitions.promote_due_tasks()
    reindex.enqueue("doc", 1)
    assert get_row(first).hold == ""


def test_running_task_gets_one_successor_which_waits_for_it():
    first = reindex.enqueue("doc", "v1")
    advance_clock(11)
    (running,) = claim_tasks()
    second, third = reindex.enqueue("doc", "v2"), reindex.enqueue("doc", "v3")
    assert first.id != second.id == third.id
    assert drain(advance=30) == 0
    complete_claims(running)
    later = []
    hooks.append(lambda: later.append(reindex.enqueue("doc", "v4")))
    assert drain(advance=30) == 2
    assert [get_return_value(second), get_return_value(later[0])] == ["v3", "v4"]


def test_cancelled_task_is_not_retried_while_its_successor_holds_the_key():
    first = reindex.enqueue("doc", "v1")
    advance_clock(11)
    (running,) = claim_tasks()
    reindex.enqueue("doc", "v2")
    operations.cancel(first.id)
    complete_claims(running)
    assert transitions.requeue_tasks([running.id]) == []


def test_new_arguments_get_all_attempts_and_keep_the_backoff():
    debounced = with_options(fail_until, unique_key="k", debounce=1, max_attempts=2, backoff=60)
    first = debounced.enqueue(9)
    assert drain(advance=2) == 1
    debounced.enqueue(3)
    assert drain(advance=30) == 0
    assert drain(advance=120) == 2
    assert get_return_value(first) == 3


def test_duplicates_run_after_and_expiry_are_kept():
    first = with_options(reindex, expires=5).enqueue("doc", "v1")
    later = clock.now_datetime() + timedelta(hours=1)
    with_options(reindex, expires=5).using(run_after=later).enqueue("doc", "v2")
    assert drain(advance="59m") == 0
    drain(advance="2m")
    assert get_return_value(first) == "v2"


def test_debounce_in_bulk(django_assert_max_num_queries):
    enqueue_many(call(reindex, number, "old") for number in range(50))
    with django_assert_max_num_queries(7):
        results = enqueue_many(call(reindex, n % 60, f"\0{n // 60}") for n in range(120))
    assert drain(advance=11) == 60
    assert {get_return_value(result) for result in results} == {"\x001"}


def test_debounce_replaces_a_large_input_with_a_small_one_and_back(settings):
    settings.DJANGO_RAY = {"MAX_INLINE_BYTES": 100}
    for text in ("a" * 200, "b", "c" * 200):
        assert reindex.enqueue("doc", text).args == ["doc", text]


def test_keys_hold_no_plaintext_under_encryption(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["a" * 32]}
    first = sync_user.enqueue("ada@example.com")
    export.enqueue("ada@example.com")
    for text in ("one", "two"):
        reindex.enqueue("ada@example.com", text)
    assert "example" not in str(list(TaskExecution.objects.values()))
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["b" * 32, "a" * 32]}
    assert sync_user.enqueue("ada@example.com").id == first.id


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_uncommitted_update_hides_the_task_from_workers_without_blocking_them():
    first = reindex.enqueue("doc", "v1")
    advance_clock(200)
    with transaction.atomic():
        reindex.enqueue("doc", "v2")
        assert run_on_other_connection(claim_tasks) == []
    drain()
    assert get_return_value(first) == "v2"
