"""Statements and the work that they do, which must not grow with what the table holds."""

from contextlib import contextmanager

import pytest
from django.db import connection

from django_ray import call, db, enqueue_many, with_options
from django_ray.queue import admission, claim, limits, transitions
from django_ray.queue.fair_claim import FairClaimer
from django_ray.queue.snapshot import read_snapshot
from django_ray.testing import advance_clock
from tests.app.tasks import add, echo
from tests.queue.support import claim_tasks, complete_claims
from tests.queue.tasks import export, reindex, sync_user

pytestmark = pytest.mark.django_db
ROWS = 10_000


@pytest.fixture
def statements(monkeypatch):
    """The first word of each of the queue's statements, logged by Django or not."""
    seen = []
    for name in ("run_query", "execute_with_index_scans", "execute_prepared"):

        def noting(sql, /, run=getattr(db, name), **params):  # noqa: B008
            seen.append(sql.split()[0])
            return run(sql, **params)

        monkeypatch.setattr(db, name, noting)
    return seen


@pytest.mark.parametrize(
    ("task", "count"),
    [(echo, 1), (export, 1), (with_options(echo, expires=5, num_gpus=1), 1), (sync_user, 2)],
    ids=["plain", "limited", "options", "unique"],
)
@pytest.mark.django_db(transaction=True)
def test_statements_of_one_enqueue(task, count, settings, django_assert_num_queries):
    settings.DJANGO_RAY = {"NOTIFY": False}
    with django_assert_num_queries(count):
        task.enqueue(1)


def test_enqueue_in_a_transaction_is_one_insert_and_no_savepoint(django_assert_num_queries):
    with django_assert_num_queries(1) as queries:
        echo.enqueue(1)
    assert queries[0]["sql"].startswith("INSERT")


def test_enqueue_many_is_one_insert_for_5000_calls_of_any_tasks(statements):
    urgent = add.using(priority=1)
    results = enqueue_many(call(echo, n) if n % 2 else call(urgent, n, 1) for n in range(5001))
    assert statements == ["INSERT"] * 2
    ids = [int(result.id.partition("-")[0]) for result in results]
    assert ids == sorted(ids)
    for index in (0, 1, 4999, 5000):
        stored = results[index].task.get_result(results[index].id)
        assert (stored.args[0], stored.task.priority) == (index, 1 - index % 2)


def test_plain_claim_is_one_statement(statements):
    enqueue_many([call(echo)] * 3)
    statements.clear()
    assert len(claim.claim_tasks(1, ["default"], "", claim.ClaimCapacity(9, 9))) == 3
    assert len(statements) == 1


@pytest.mark.parametrize("keys", [1, 99])
def test_admitting_takes_the_same_statements_for_any_number_of_keys(keys, statements):
    enqueue_many(call(export, number % keys) for number in range(3 * keys))
    statements.clear()
    assert limits.admit_tasks().task_count == 2 * keys
    assert len(statements) == 11
    statements.clear()
    assert limits.admit_tasks().task_count == 0
    assert len(statements) == 4


@contextmanager
def measure_cost():
    """Yields a list that gets the pages that PostgreSQL reads, or the steps that SQLite takes."""
    pages = """SELECT
        sum(pg_stat_get_xact_blocks_fetched(oid) + pg_stat_get_xact_tuples_returned(oid))
        FROM pg_class WHERE starts_with(relname, 'django_ray_')"""
    measured, steps = [], []
    if db.is_postgresql():
        # Earlier statements' planner settings last as long as the test's transaction.
        db.run_query("RESET ALL")
        before = db.run_query(pages)[0][0]
        yield measured
        measured.append(int(db.run_query(pages)[0][0] - before))
    else:
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        yield measured
        connection.connection.set_progress_handler(None, 0)
        measured.append(len(steps))


def insert_rows(**columns):
    now = db.get_dialect().to_timestamp("4e9")
    columns = {"name": f"'{sync_user.module_path}'", "due_at": now, **columns}
    db.run_query(
        f"""INSERT INTO django_ray_task (token, enqueued_at, {", ".join(columns)})
        WITH RECURSIVE series(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM series WHERE n < {ROWS})
        SELECT n, {now}, {", ".join(columns.values())} FROM series"""
    )


def get_finished_columns():
    return {"state": "'SUCCEEDED'", "finished_at": db.get_dialect().to_timestamp("1e9")}


def fill_with_history_and_waiting_work():
    insert_rows(
        **get_finished_columns(),
        limit_key=f"'task:{export.module_path} small'",
        unique_key="'k' || n",
    )
    insert_rows(hold="'deferred'", unique_key="'later' || n", unique_slot="0")
    insert_rows(
        hold="'limited'", limit_key=f"'task:{export.module_path} big'", concurrency_limit="1"
    )
    insert_rows(queue_name="'paused'")
    insert_rows(queue_name="'fair'", pool="'*'", fairness_key="'big'")
    insert_rows(
        hold="'limited'", limit_key="'group:api'", concurrency_limit="1", fairness_key="'big'"
    )
    paused = "FROM django_ray_task WHERE queue_name = 'paused'"
    db.run_query(f"INSERT INTO django_ray_gate (key) SELECT 'other ' || id {paused}")
    db.run_query(
        f"INSERT INTO django_ray_permit (key, task_id, period) SELECT 'other', id, 1 {paused}"
    )


def claim_fairly(round):
    fair = with_options(echo, fairness_key=str)
    enqueue_many(call(fair.using(queue_name="fair"), key) for key in ("big", "small"))
    echo.using(queue_name="fair").enqueue()
    assert len(FairClaimer("").claim_tasks(1, ["fair"], claim.ClaimCapacity(3, 3))) == 3
    limited = with_options(fair, concurrency_limit=2 * round, limit_group="api")
    enqueue_many(call(limited.using(queue_name="other"), key) for key in ("big", "small"))
    assert limits.admit_woken_tasks().task_count


def measure_costs(round):
    """Return the cost of each operation of an enqueue or a worker."""
    steps = {
        "unique": lambda: [sync_user.enqueue(round) for _ in range(2)],
        "debounce": lambda: [reindex.enqueue(round, text) for text in "ab"],
        "enqueue": lambda: with_options(export, rate_limit="9/s").enqueue("small"),
        "wait": lambda: advance_clock(11),
        "snapshot": read_snapshot,
        "promote": transitions.promote_due_tasks,
        "expire": transitions.expire_overdue_tasks,
        "admit woken": limits.admit_woken_tasks,
        "admit": limits.admit_tasks,
        "fair claim": lambda: claim_fairly(round),
        "claim and finish": lambda: complete_claims(
            *(c for c in claim_tasks() if "big" not in str(c.limit_key))
        ),
        "backlog": lambda: admission.count_backlog(10),
    }
    found = {}
    for name, step in steps.items():
        with measure_cost() as measured:
            step()
        found[name] = measured[0]
    return found


@pytest.mark.parametrize("statistics", ["of the empty table", "fresh"])
def test_work_does_not_grow_with_finished_future_limited_or_paused_rows(statistics):
    db.run_query("INSERT INTO django_ray_queue_pause VALUES ('paused', '2020-01-01')")
    # After a purge, the planner estimates that the table's pages hold no rows.
    insert_rows(**get_finished_columns())
    db.run_query("DELETE FROM django_ray_task")
    db.run_query("ANALYZE")
    empty = measure_costs(1)
    fill_with_history_and_waiting_work()
    if statistics == "fresh":
        db.run_query("ANALYZE")
    full = measure_costs(2)
    # Deeper indexes and more keys cost a little more. A scan of one kind of row would cost ROWS.
    excessive = {name: cost for name, cost in full.items() if cost > 3 * empty[name] + ROWS // 10}
    assert excessive == {}, empty
