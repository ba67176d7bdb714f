"""The manual's examples of the command line."""

import re
import shlex

import pytest

from django_ray.testing import drain
from tests.app.tasks import fail
from tests.docs.pages import get_code_blocks, read_page

pytestmark = pytest.mark.once


def test_every_example_is_valid_command(cli):
    behavior, on_call = read_page("reference/cli-behavior"), read_page("how-to/on-call")
    examples = re.findall(r"^python manage.py django_ray (.*)", behavior + on_call, re.MULTILINE)
    inline_command = r"`((?:tasks|dlq|runs|queues|workers|locks|schedules|purge|chaos) .*?)`"
    examples += re.findall(inline_command, behavior + on_call)
    assert len(examples) > 20
    for example in examples:
        assert "Usage" in cli(*shlex.split(example), "--help")


def test_python_example_retries_dead_letters(db, capsys):
    fail.enqueue()
    drain(raise_errors=False)
    exec(get_code_blocks("reference/cli-behavior", "python")[0], {})
    assert capsys.readouterr().out == "1 requeued 1 task\n0\n"
