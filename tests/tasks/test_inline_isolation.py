"""Isolation where tasks run without Ray, and waits that cannot end."""

import threading

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from django_ray import wait_result
from django_ray.testing import drain
from tests.app.tasks import echo
from tests.support.rows import wait_for_finish, wait_for_value
from tests.worker import isolation_tasks as tasks

current_tenant = threading.local()


class TenantRouter:
    def db_for_write(self, model, **hints):
        return getattr(current_tenant, "alias", None)


@pytest.mark.parametrize(
    "name", ["environ", "directory", "replaced stream", "setting", "variable", "time zone"]
)
def test_drain_undoes_a_change(db, name):
    before, _, after = [
        tasks.report_process.enqueue(),
        tasks.change_state.enqueue(name),
        tasks.report_process.enqueue(),
    ]
    drain()
    assert wait_for_value(after) == wait_for_value(before)


def test_drain_hides_the_tests_context_variables(db):
    token = tasks.tenant_variable.set("acme")
    result = tasks.report_process.enqueue()
    drain()
    tasks.tenant_variable.reset(token)
    assert wait_for_value(result)["context"][0] is None


@pytest.mark.postgres
def test_drain_undoes_a_tasks_session_settings_and_keeps_the_tests(db):
    tasks.query("SET statement_timeout = '77s'")
    (transaction_id,) = tasks.query("SELECT txid_current()")
    tasks.run_sql.enqueue("SET app.tenant = 'acme'; SET search_path = acme, public")
    drain()
    names = "app.tenant", "search_path", "statement_timeout", "TimeZone"
    actual = [tasks.query(f"SHOW {name}")[0] for name in names]
    assert actual == ["", '"$user", public', "77s", connection.timezone_name]
    assert tasks.query("SELECT txid_current()") == [transaction_id]


def test_sync_worker_undoes_every_change(start_worker):
    start_worker("--sync")
    expected = wait_for_value(tasks.report_state.enqueue())
    for name in tasks.CHANGES:
        wait_for_finish(tasks.change_state.enqueue(name))
        assert wait_for_value(tasks.report_state.enqueue()) == expected, name


def test_wait_inside_drain_names_the_deadlock(db):
    tasks.wait_for_child.enqueue()
    with pytest.raises(TimeoutError, match="can never finish"):
        drain()


@pytest.mark.django_db(transaction=True)
def test_timeout_of_a_wait_says_that_no_worker_serves_the_queue():
    with pytest.raises(TimeoutError, match=r"0\.01 s\. No worker serves queue default\."):
        wait_result(echo.enqueue(), timeout=0.01)


def test_router_that_answers_per_tenant_is_rejected(db, settings, monkeypatch):
    settings.DATABASE_ROUTERS = [TenantRouter()]
    echo.enqueue()
    monkeypatch.setattr(current_tenant, "alias", "acme", raising=False)
    with pytest.raises(ImproperlyConfigured, match="sends django_ray to 'acme' here"):
        echo.enqueue()


def test_result_that_cannot_be_stored_is_a_type_error(run_until_finished):
    assert run_until_finished(tasks.return_set.enqueue()).errors[0].exception_class is TypeError


def test_rollback_restores_the_previous_checkpoint(run_until_finished):
    assert (
        run_until_finished(tasks.read_checkpoint_after_rollback.enqueue()).return_value
        == "committed"
    )
