import hashlib
import json

import pytest
from django.core import checks
from django.core.management import call_command

from django_ray import operations, with_options
from django_ray.models import TaskExecution, TaskInputPayload
from django_ray.queue import complete
from django_ray.testing import advance_clock, drain
from tests.app.tasks import echo
from tests.payloads import tasks
from tests.payloads.support import (
    LARGE,
    claim_one,
    corrupt_payload,
    dump_stored_data,
    get_row,
    list_stored_objects,
    reload_result,
)

pytestmark = pytest.mark.django_db

OLD, NEW = "old-" * 8, "new-" * 8
SECRET = "patient 4711"


def test_no_plaintext_is_stored_anywhere(anywhere, configure):
    configure(ENCRYPTION_KEYS=[NEW])
    keyed = with_options(echo, unique_key=True, limit_key=lambda value: value, concurrency_limit=1)
    results = {value: keyed.enqueue(value) for value in (SECRET, SECRET + LARGE)}
    for value in results:
        assert keyed.enqueue(value).id == results[value].id
        tasks.save_each.enqueue([value])
        with_options(tasks.refuse, on_failure=echo).enqueue(value)
    drain(raise_errors=False)
    assert all(reload_result(result).return_value == value for value, result in results.items())
    stored = dump_stored_data(anywhere)
    assert SECRET not in stored and LARGE[:20] not in stored and NEW not in stored
    assert hashlib.sha256(json.dumps(SECRET + LARGE).encode()).hexdigest() not in stored


def test_equal_values_look_different_in_rows_but_payloads_are_shared(small_rows, configure):
    configure(ENCRYPTION_KEYS=[NEW])
    assert get_row(echo.enqueue(1)).input != get_row(echo.enqueue(1)).input
    assert get_row(echo.enqueue(LARGE)).input_payload == get_row(echo.enqueue(LARGE)).input_payload


def test_altered_ciphertext_fails_permanently(small_rows, configure):
    configure(ENCRYPTION_KEYS=[NEW])
    small, large = echo.enqueue("x" * 50), echo.enqueue(LARGE)
    TaskExecution.objects.filter(input__isnull=False).update(input=get_row(small).input[:-8])
    corrupt_payload(get_row(large).input_payload, None)
    drain(raise_errors=False)
    for result in (small, large):
        assert (
            get_row(result).reason == "integrity"
            and "altered" in operations.find_task(result.id).error
        )


@pytest.mark.parametrize("workers_keys", [[], [OLD]])
@pytest.mark.parametrize("value", [SECRET, LARGE], ids=["small", "large"])
def test_worker_without_key_leaves_task_to_one_with_it(small_rows, configure, workers_keys, value):
    configure(ENCRYPTION_KEYS=[NEW, OLD])
    result = echo.enqueue(value)
    configure(ENCRYPTION_KEYS=workers_keys)
    drain()
    advance_clock("30d")
    drain()
    assert (get_row(result).state, get_row(result).attempts) == ("QUEUED", 0)
    assert "not in this process's ENCRYPTION_KEYS" in operations.find_task(result.id).error
    configure(ENCRYPTION_KEYS=[OLD, NEW])
    drain(advance="2m")
    assert reload_result(result).return_value == value


@pytest.mark.django_db(transaction=True)
def test_after_reencryption_old_key_can_be_removed(anywhere, configure, capsys):
    finished = []
    for keys in ([], [OLD]):
        configure(ENCRYPTION_KEYS=keys)
        finished += [echo.enqueue(SECRET), echo.enqueue(SECRET + LARGE)]
        drain()
    retried = with_options(tasks.save_each, max_attempts=2, backoff="1m").enqueue([LARGE], True)
    drain()
    count = len(list_stored_objects(anywhere))

    configure(ENCRYPTION_KEYS=[NEW, OLD])
    call_command("django_ray", "reencrypt")
    assert capsys.readouterr().out == "encrypted 12 values with the first key\n"
    assert not operations.reencrypt()

    configure(ENCRYPTION_KEYS=[NEW])
    assert len(list_stored_objects(anywhere)) == TaskInputPayload.objects.count() == count - 2
    assert SECRET not in dump_stored_data(anywhere)
    drain(advance="2m")
    assert reload_result(retried).return_value == LARGE
    assert [reload_result(result).return_value for result in finished] == [
        SECRET,
        SECRET + LARGE,
    ] * 2
    assert [result.args for result in finished] == [[SECRET], [SECRET + LARGE]] * 2


def test_reencryption_reports_when_old_key_is_still_needed(small_rows, configure):
    with pytest.raises(operations.OperationError, match="ENCRYPTION_KEYS is not set"):
        operations.reencrypt()
    configure(ENCRYPTION_KEYS=[OLD])
    echo.enqueue(LARGE), echo.enqueue(1)
    running = claim_one()
    configure(ENCRYPTION_KEYS=[NEW, OLD])
    with pytest.raises(
        operations.OperationError, match=r"encrypted 1 value .* not 1 more .*running task"
    ):
        operations.reencrypt()
    complete.complete_claims([(running, running.build_unstarted_outcome())])
    configure(ENCRYPTION_KEYS=[NEW])
    with pytest.raises(operations.OperationError, match="not in this process's ENCRYPTION_KEYS"):
        operations.reencrypt()


def test_unique_key_holds_across_rotation(configure):
    configure(ENCRYPTION_KEYS=[OLD])
    first = with_options(echo, unique_key=True).enqueue(SECRET)
    configure(ENCRYPTION_KEYS=[NEW, OLD])
    assert with_options(echo, unique_key=True).enqueue(SECRET).id == first.id


@pytest.mark.once
def test_weak_key_fails_system_check_without_showing_it(configure):
    configure(ENCRYPTION_KEYS=[NEW, "swordfish"])
    (problem,) = checks.run_checks(tags=["django_ray"])
    assert "key 2 is shorter than 32" in problem.msg and "swordfish" not in problem.msg
