"""Unusual values and exceptions."""

import json
import math
import re
from collections import OrderedDict, UserList
from types import FunctionType

import pytest
from django.tasks import task, task_backends
from django.tasks.exceptions import InvalidTask
from django.utils.translation import gettext_lazy
from hypothesis import given, settings
from hypothesis import strategies as st

from django_ray import InvalidValue, PayloadTooLarge, call, enqueue_many, with_options
from django_ray.models import TaskExecution
from django_ray.testing import drain
from tests.app.models import Note
from tests.app.tasks import add, echo
from tests.tasks import tasks

UNUSUAL_VALUES = [
    "a\0b",
    "\ud800",
    "\\u0000 %s %(x)s ' \" \\",
    "😀",
    math.inf,
    -0.0,
    1e-320,
    1.0,
    10**40,
]
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(UNUSUAL_VALUES)
)
values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


@pytest.mark.django_db
@given(values)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
def test_any_json_value_round_trips(value):
    result = echo.enqueue(value)
    drain()
    stored = echo.get_result(result.id)
    assert repr(stored.return_value) == repr(stored.args[0]) == repr(value)


def test_values_that_jsonb_would_reject_or_rewrite_round_trip(run_until_finished):
    odd = [*UNUSUAL_VALUES, math.nan, -math.inf, {"z": 1, "\0": 2, "\udfff": 3, "a": 4}]
    results = enqueue_many(call(tasks.record, value, **{"k\0\ud800": value}) for value in odd)
    for value, result in zip(odd, results, strict=True):
        assert repr(run_until_finished(result).return_value) == repr(
            [[value], {"k\0\ud800": value}]
        )


@pytest.mark.django_db
@pytest.mark.parametrize("key", ["a\0b", "\ud800", math.nan, "x" * 10_000], ids=range(4))
def test_unusual_keys_distinguish_tasks(key):
    keyed = with_options(echo, unique_key=lambda value: value)
    assert keyed.enqueue(key).id == keyed.enqueue(key).id != keyed.enqueue(f"{key}.").id


def test_what_django_converts_is_converted(run_until_finished):
    value = (b"bytes", OrderedDict(a=UserList([1])), range(2))
    assert run_until_finished(echo.enqueue(value)).return_value == ["bytes", {"a": [1]}, [0, 1]]


# These tests have no database, so any SQL would fail them.
@pytest.mark.once
@pytest.mark.parametrize("kind", [kind for kind in tasks.UNSTORABLE if kind != "QuerySet"])
def test_argument_that_json_cannot_hold_is_rejected(kind):
    with pytest.raises(InvalidValue, match=rf"tests.app.tasks.add: kwargs\['b'\].* {kind}"):
        add.enqueue(1, b=tasks.UNSTORABLE[kind]())


@pytest.mark.once
def test_rejection_names_the_value_and_its_path():
    with pytest.raises(TypeError, match=re.escape("args[1]['rows'][2] is a set, which cannot")):
        add.enqueue(1, {"rows": [1, 2, {3}]})


@pytest.mark.once
@pytest.mark.parametrize("twins", [{1: "a", "1": "b"}, {None: 1, "null": 2}, {-0.5: 1, "-0.5": 2}])
def test_keys_that_json_would_merge_are_rejected(twins):
    with pytest.raises(InvalidValue, match="two keys that are both"):
        echo.enqueue([{"inner": twins}])


def test_lazy_text_is_rejected_as_django_rejects_it():
    with pytest.raises(InvalidValue, match=r"args\[0\]"):
        echo.enqueue(gettext_lazy("Hello"))


@pytest.mark.django_db
def test_queryset_is_rejected_without_running_it(django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(InvalidValue, match="is a QuerySet"):
        echo.enqueue(Note.objects.all())


@pytest.mark.once
@pytest.mark.parametrize("depth", [300, 100_000])
def test_value_nested_too_deep_is_rejected(depth):
    value = []
    for _ in range(depth):
        value = [value]
    with pytest.raises(InvalidValue, match="nested more than"):
        echo.enqueue(value)


@pytest.mark.once
def test_value_past_the_limit_is_rejected(settings):
    settings.DJANGO_RAY = {"MAX_PAYLOAD_BYTES": 1000, "MAX_INLINE_BYTES": 100}
    with pytest.raises(PayloadTooLarge, match="MAX_PAYLOAD_BYTES"):
        echo.enqueue("x" * 1001)


@pytest.mark.once
@pytest.mark.parametrize(
    ("module", "message"), [("__main__", "defined in __main__"), ("elsewhere", "TASK_MODULES")]
)
def test_task_that_workers_could_not_find_is_rejected(module, message):
    function = FunctionType(tasks.not_a_task.__code__, {"__name__": module})
    with pytest.raises(InvalidTask, match=message):
        task(function).enqueue()


@pytest.mark.once
@pytest.mark.parametrize("name", ["a\0b", "x" * 201, "\ud800"], ids=["nul", "long", "surrogate"])
def test_queue_name_that_cannot_be_stored_is_rejected(name):
    with pytest.raises(InvalidTask, match="queue_name must be"):
        echo.using(queue_name=name).enqueue()


@pytest.mark.parametrize(
    "name",
    [
        "os.system",
        "builtins.print",
        "tests.tasks.tasks.not_a_task",
        "tests.tasks.tasks.record.func",
        "tests.tasks.tasks.Note",
        "this.s",
        "tests.__main__.x",
        "..",
        "",
    ],
)
def test_row_can_name_only_a_task(run_until_finished, get_task_row, name, capsys):
    result = echo.enqueue("true")
    TaskExecution.objects.update(name=name)
    run_until_finished(result)
    assert get_task_row(result).state == "QUEUED"
    run_until_finished(result, advance="1h")
    assert (get_task_row(result).state, get_task_row(result).reason) == ("FAILED", "unknown_task")
    assert (tasks.seen, capsys.readouterr().out) == ([], "")
    assert task_backends["default"].get_result(result.id).attempts == 0


@pytest.mark.parametrize("kind", tasks.UNSTORABLE)
def test_unstorable_result_fails_once_and_names_its_type(run_until_finished, get_task_row, kind):
    result = run_until_finished(tasks.work_then_return.enqueue(kind))
    assert (result.status, result.attempts, get_task_row(result).reason) == (
        "FAILED",
        1,
        "permanent",
    )
    assert result.errors[0].exception_class is TypeError
    assert re.search(f"the result.* {kind}", result.errors[0].traceback)
    assert Note.objects.count() == 1


@pytest.mark.parametrize("thrower", [tasks.throw, tasks.async_throw], ids=["def", "async"])
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("keywords", "NeedsKeywords: code 7"),
        ("lock", "HoldsALock: holds a lock"),
        ("unprintable", "Unprintable"),
        ("falsy", "ListOfProblems"),
        ("group", "KeyError: 'two'"),
        ("odd text", r"nul \x00 surrogate \ud800 é"),
        ("exit", "SystemExit: 3"),
        ("interrupt", "KeyboardInterrupt"),
        ("cancelled", "CancelledError"),
    ],
)
def test_any_exception_is_a_failed_attempt_and_the_next_task_runs(
    run_until_finished, thrower, kind, text
):
    result, following = thrower.enqueue(kind), add.enqueue(1, 2)
    assert run_until_finished(result).status == "FAILED"
    (error,) = result.errors
    assert error.exception_class is type(tasks.ERRORS[kind]())
    assert text in error.traceback
    assert run_until_finished(following).return_value == 3


def test_huge_message_keeps_both_ends_and_is_marked_as_truncated(run_until_finished, get_task_row):
    result = run_until_finished(tasks.throw.enqueue("huge"))
    for text, limit in [(result.errors[0].traceback, 40_000), (get_task_row(result).error, 1000)]:
        assert len(text) < limit
        assert re.search(r"HEADx+\s\[\.\.\. [\d,]+ characters cut \.\.\.\]\sx+TAIL", text)


def test_recursion_traceback_is_bounded(run_until_finished):
    (error,) = run_until_finished(tasks.throw.enqueue("recursion")).errors
    assert len(error.traceback) < 40_000
    assert re.search(r"in throw.*characters cut.*RecursionError", error.traceback, re.DOTALL)


def test_result_is_stored_as_plain_json(run_until_finished, get_task_row):
    assert json.loads(get_task_row(run_until_finished(echo.enqueue({"é": (1, None)}))).result) == {
        "é": [1, None]
    }
