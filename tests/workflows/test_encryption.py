"""With ENCRYPTION_KEYS, a run stores no text of its tasks or callers in plain text."""

import pytest

from django_ray import child, fan_out, first_of, step, wait_for_signal, with_options
from django_ray.models import TaskExecution
from django_ray.operations import progress, reencrypt, runs
from django_ray.testing import drain
from tests.app.tasks import echo, fail
from tests.payloads.support import dump_stored_data
from tests.workflows import tasks
from tests.workflows.helpers import (
    drain_and_get_row,
    drain_and_get_value,
    register_graph,
    run_audit,
    start_graph,
)

pytestmark = pytest.mark.django_db

SECRET = "ada@example.com"


@pytest.fixture(autouse=True)
def encryption_keys(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["k" * 32]}


def test_errors_are_encrypted_and_read_back():
    inner = register_graph(lambda: fan_out(tasks.report_and_fail, [SECRET]).named("items"))
    run = start_graph(lambda: child(tasks.flexible, inner).named("inner"))
    drain_and_get_row(run)
    assert SECRET not in dump_stored_data()
    expected = f"items[0] failed: ValueError: {SECRET}"
    detail = runs.inspect_run(run.id)
    assert detail.error == detail.events[-1].note == f"inner failed: {expected}"
    (node,) = runs.run_steps(run.id).items
    assert node.traceback.startswith(f"{expected}\n\nTraceback")
    for item in (runs.run_steps(node.id).items[1], progress.nodes(node.id).items[1]):
        assert (item.error, item.progress["message"]) == (f"ValueError: {SECRET}", SECRET)
    assert len(run_audit("--all")) == 2


def test_failures_of_a_fan_out_are_decrypted():
    run = start_graph(lambda: fan_out(fail, [SECRET], max_failures=1).failures[0]["error"])
    assert drain_and_get_value(run, raise_errors=False) == f"ValueError: {SECRET}"


def test_system_task_error_is_encrypted():
    run = start_graph(lambda: step(echo, step(echo, {})[SECRET]))
    drain_and_get_row(run)
    assert SECRET not in dump_stored_data()
    assert f"has no [{SECRET!r}]" in runs.inspect_run(run.id).error


def test_event_notes_are_encrypted():
    run = start_graph(lambda: wait_for_signal("go"))
    runs.cancel_run(run.id, note=SECRET)
    assert runs.run_events(run.id).items[1].note == SECRET
    assert SECRET not in dump_stored_data()


def test_paths_and_key_options_in_plans_are_encrypted():
    keyed = with_options(tasks.per_customer, unique_key=SECRET)

    def build_graph():
        source = step(echo, {SECRET: "value"}).after(step(echo, "paid").compensate(keyed))
        default = wait_for_signal("go", timeout=1, default={SECRET: source[SECRET]})
        picked = step(keyed, first_of(source[SECRET])).when(source[SECRET])
        return step(fail, [default, fan_out(keyed, [picked])])

    run = start_graph(build_graph)
    drain_and_get_row(run, advance=2)
    assert SECRET not in dump_stored_data()
    assert runs.inspect_run(run.id).error.endswith(str([{SECRET: "value"}, ["value"]]))
    compensation = TaskExecution.objects.get(kind="compensation")
    picked = TaskExecution.objects.get(node="per_customer")
    assert (compensation.state, compensation.unique_key) == ("SUCCEEDED", picked.unique_key)


def test_run_can_be_cancelled_and_read_without_the_key(settings):
    run = start_graph(lambda: step(echo, value=wait_for_signal("go")[SECRET]))
    drain()
    settings.DJANGO_RAY = {}
    runs.cancel_run(run.id)
    assert runs.inspect_run(run.id).state == "cancelled"


@pytest.mark.parametrize("old_keys", [[], ["o" * 32]], ids=["plain", "old key"])
def test_reencrypt_rewrites_plans(settings, old_keys):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": old_keys}
    run = start_graph(lambda: step(echo, value=step(echo, {SECRET: 1})[SECRET]))
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["n" * 32, *old_keys]}
    assert reencrypt()
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["n" * 32]}
    assert SECRET not in dump_stored_data()
    assert drain_and_get_value(run) == 1
