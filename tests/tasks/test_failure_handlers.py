"""The options and the input of an `on_failure` task."""

import json
from datetime import UTC, datetime

import pytest
from django.core.files.storage import FileSystemStorage
from django.tasks import task

from django_ray import InvalidOption, operations, with_options
from django_ray.models import Schedule, TaskExecution
from django_ray.testing import drain
from tests.app.tasks import add
from tests.queue.tasks import bad_key
from tests.tasks.tasks import record, seen

pytestmark = pytest.mark.django_db
LARGE = "x" * 2000


class UnreliableStorage(FileSystemStorage):
    is_down = False

    def _open(self, name, mode="rb"):
        if self.is_down:
            raise ConnectionError("storage is down")
        return super()._open(name, mode)


@task
def break_storage(text, *, flag=None):
    UnreliableStorage.is_down = True
    raise ValueError("private text")


@task
def reject(value):
    raise ValueError("private text")


@task
def compare(left, right):
    return left == right


@task
async def record_async(failure):
    seen.append(failure)


@task(unique_key=lambda failure: str(failure["args"]), max_attempts=3)
def record_by_arguments(failure):
    seen.append(failure)


@pytest.fixture
def storage(settings, tmp_path, monkeypatch):
    backend = {"BACKEND": f"{__name__}.UnreliableStorage", "OPTIONS": {"location": tmp_path}}
    settings.STORAGES = {**settings.STORAGES, "payloads": backend}
    settings.DJANGO_RAY = {"PAYLOAD_STORAGE": "payloads", "MAX_INLINE_BYTES": 1000}
    monkeypatch.setattr(UnreliableStorage, "is_down", False)


def get_handler_row(handler):
    return TaskExecution.objects.get(name=handler.module_path)


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_handler_keeps_its_options(is_scheduled):
    handler = with_options(record, max_attempts=5, timeout=9, rate_limit="3/m").using(priority=4)
    failing = with_options(reject, on_failure=handler)
    if is_scheduled:
        operations.save_schedule("hourly", failing, every="1h", args=[1])
    else:
        failing.enqueue(1)
    drain(advance="61m", raise_errors=False)
    row = get_handler_row(record)
    assert (row.max_attempts, row.priority, row.rate_limit) == (5, 4, "3/60s")
    assert (json.loads(row.options), row.state) == ({"timeout": 9}, "SUCCEEDED")


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (with_options(record, unique_key=lambda failure: 1), "unique_key function cannot be"),
        (with_options(record, debounce=5), "need a unique_key"),
        (record.using(run_after=datetime(2100, 1, 1, tzinfo=UTC)), "cannot have a run_after"),
        (compare, "missing a required argument"),
    ],
)
def test_handler_that_cannot_run_as_given_is_rejected(handler, message):
    with pytest.raises(InvalidOption, match=f"on_failure.*{message}"):
        with_options(reject, on_failure=handler).enqueue(1)


@pytest.mark.parametrize("handler", [record, record_async], ids=["def", "async"])
def test_handler_loads_the_input_when_storage_is_back(storage, handler):
    result = with_options(break_storage, on_failure=handler).enqueue(LARGE, flag=1)
    drain(raise_errors=False)
    assert (get_handler_row(break_storage).state, seen) == ("FAILED", [])
    UnreliableStorage.is_down = False
    drain(advance="10m")
    (failure,) = seen
    assert (failure["id"], failure["args"], failure["kwargs"]) == (result.id, [LARGE], {"flag": 1})
    assert failure["error"] == "ValueError: private text"


def test_handler_of_a_handler_gets_the_first_failure(storage):
    with_options(add, on_failure=with_options(reject, on_failure=record)).enqueue(LARGE, 1)
    drain(raise_errors=False)
    (failure,) = seen
    assert (failure["task"], failure["args"][0]["args"]) == (reject.module_path, [LARGE, 1])


def test_key_function_that_needs_a_stored_input_drops_no_handler(storage):
    for text in ("a", "b"):
        with_options(reject, on_failure=record_by_arguments).enqueue(text * 2000)
    drain(raise_errors=False)
    assert [failure["args"][0][0] for failure in seen] == ["a", "b"]
    handlers = TaskExecution.objects.filter(name=record_by_arguments.module_path)
    assert {row.max_attempts for row in handlers} == {3}


@pytest.mark.parametrize("value", ["small", LARGE], ids=["inline", "payload"])
def test_handler_gets_the_error_decrypted(settings, value):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["key-" * 8], "MAX_INLINE_BYTES": 1000}
    with_options(reject, on_failure=record).enqueue(value)
    drain(raise_errors=False)
    assert (seen[0]["error"], seen[0]["args"]) == ("ValueError: private text", [value])
    assert "private" not in str(TaskExecution.objects.filter(name=record.module_path).values())


def test_schedule_error_is_stored_encrypted(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["key-" * 8]}
    operations.save_schedule("broken", bad_key, every="1m", args=[0])
    drain(advance="2m")
    assert "ZeroDivisionError" not in Schedule.objects.get().error
    (info,) = (each for each in operations.list_schedules() if each.name == "broken")
    assert info.error.startswith("ZeroDivisionError")
