"""What mypy accepts and rejects in a program that uses the public API."""

import re
import subprocess
import sys

import pytest

from django_ray.conf import task_options
from tests.support.processes import ROOT, build_environment

pytestmark = [pytest.mark.once, pytest.mark.process]

PROGRAM = """
from typing import assert_type

from django.tasks import task

from django_ray import call, child, enqueue_many, options, step, wait_result, with_options, workflow


@task
@options(max_attempts=3, timeout="30s", retry_on=(OSError, ValueError))
def add(a: int, b: int) -> int:
    return a + b


@task
def shout(text: str) -> str:
    return text.upper()


@workflow
def add_twice(a: int) -> int:
    step(add, "one", 2)  # rejected
    step(add, 1)  # rejected
    return step(add, step(add, a, 1), b=2)


@workflow(deadline="1h", queue_name="default", max_attempts=2)
def parent() -> int:
    child(add_twice, "one")  # rejected
    return child(add_twice, 1)


assert_type(wait_result(add.enqueue(1, 2)).return_value, int)
assert_type(add_twice.start(1).return_value, int)
assert_type(parent.start().return_value, int)
assert_type(enqueue_many([call(add, 1, 2)])[0].return_value, int)
assert_type(with_options(add, timeout=None).enqueue(1, 2).return_value, int)
enqueue_many([call(add, 1, 2), call(shout, "mixed")])

call(add, 1, "two")  # rejected
add_twice.start("one")  # rejected
options(max_attempts="three")  # rejected
options(max_retries=3)  # rejected
with_options(add, prefetch="no")  # rejected
with_options(add, timeout=1).enqueue("one", 2)  # rejected
"""


def test_mypy_rejects_exactly_the_wrong_calls(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", str(path)]
    done = subprocess.run(
        command, cwd=ROOT, env=build_environment(), capture_output=True, text=True
    )
    rejected = {int(number) for number in re.findall(r"program\.py:(\d+): error", done.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert rejected == {number for number, line in lines if "# rejected" in line}, done.stdout


def test_every_option_is_typed():
    assert task_options.Options.__optional_keys__ == task_options.PARSERS.keys()
