"""A fan-out stores large kwargs once."""

import pytest
from django.core.management import call_command

from django_ray import fan_out
from django_ray.models import TaskExecution, TaskInputPayload
from tests.app.tasks import add
from tests.workflows.helpers import drain_and_get_value, get_step_row, run_tasks, start_graph

pytestmark = pytest.mark.django_db

SUFFIX = "x" * 20_000
OLD_KEY, NEW_KEY = "o" * 32, "n" * 32


def count_input_bytes():
    inline = TaskExecution.objects.exclude(input=None).values_list("input", flat=True)
    return sum(map(len, inline)) + sum(TaskInputPayload.objects.values_list("size", flat=True))


@pytest.mark.parametrize("keys", [[], [OLD_KEY]], ids=["plain", "encrypted"])
def test_kwargs_are_stored_once_and_reach_every_item(settings, keys):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": keys}
    items = [str(index) for index in range(50)]
    run = start_graph(lambda: fan_out(add, items, kwargs={"b": SUFFIX}))
    run_tasks()
    assert count_input_bytes() < 3 * len(SUFFIX)
    item = add.get_result(get_step_row("add[7]").public_id)
    assert (item.args, item.kwargs) == (["7"], {"b": SUFFIX})
    assert drain_and_get_value(run) == [item + SUFFIX for item in items]


def test_items_run_after_a_key_rotation(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": [OLD_KEY]}
    run = start_graph(lambda: fan_out(add, ["a", "b"], kwargs={"b": SUFFIX}))
    run_tasks()
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": [NEW_KEY, OLD_KEY]}
    call_command("django_ray", "reencrypt")
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": [NEW_KEY]}
    assert count_input_bytes() < 3 * len(SUFFIX)
    assert drain_and_get_value(run) == [f"a{SUFFIX}", f"b{SUFFIX}"]
