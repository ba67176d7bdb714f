"""Row locks on tasks. The root of a run is always locked before any of its steps."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from django_ray import db
from django_ray.db import lock_timeout
from django_ray.db.dialects import TASK_TABLE

# How long to wait for a row of a run. It is long enough for a worker to commit.
LOCK_TIMEOUT_MS = 200


def lock_roots(root_ids: Collection[int]) -> None:
    """Lock root tasks in id order. Every change to a step must do this first."""
    if root_ids and db.is_postgresql():
        statement = (
            f"SELECT 1 FROM {TASK_TABLE} "
            f"WHERE {db.get_dialect().match_json_list('id', 'ids')} ORDER BY id FOR UPDATE"
        )
        db.execute_prepared(statement, ids=db.to_json(list(root_ids)))


def lock_available_tasks(ids: Collection[int]) -> dict[int, str]:
    """Lock the rows that no other transaction holds, and return their states by id."""
    if not ids:
        return {}
    sql = db.get_dialect()
    statement = (
        f"SELECT id, state FROM {TASK_TABLE} "
        f"WHERE {sql.match_json_list('id', 'ids')} {sql.skip_locked}"
    )
    return dict(db.execute_prepared(statement, ids=db.to_json(list(ids))))


def lock_available_roots(root_ids: Collection[int]) -> set[int]:
    """Lock roots, except those held for longer than LOCK_TIMEOUT_MS. Return the locked ids."""
    available = set(lock_available_tasks(root_ids))
    if contended := set(root_ids) - available:
        with suppress(lock_timeout.LockTimeout), lock_timeout.limit_lock_wait(LOCK_TIMEOUT_MS):
            lock_roots(contended)
            return set(root_ids)
    return available


def get_root_ids(ids: Collection[int]) -> dict[int, int]:
    """Return the root's id for each task that is a run or part of one."""
    among = db.get_dialect().match_json_list("id", "ids")
    roots = f"SELECT id, coalesce(root_id, id) FROM {TASK_TABLE} WHERE {among} AND kind IS NOT NULL"
    return dict(db.run_query(roots, ids=db.to_json(list(ids))))


def lock_available_roots_of(ids: Sequence[int]) -> list[int]:
    """Lock the tasks' roots, and return the tasks whose root no long transaction holds."""
    roots = get_root_ids(ids)
    available = lock_available_roots({*roots.values()})
    return [pk for pk in ids if pk not in roots or roots[pk] in available]


def lock_tasks(ids: Sequence[int]) -> dict[int, str]:
    """Lock the rows in id order, waiting for other transactions, and return their states by id."""
    if not ids:
        return {}
    lock_clause = db.get_dialect().for_update
    among = db.get_dialect().match_json_list("id", "ids")
    statement = f"SELECT id, state FROM {TASK_TABLE} WHERE {among} ORDER BY id {lock_clause}"
    return dict(db.run_query(statement, ids=db.to_json(ids)))


def find_locked_tasks(ids: Collection[int]) -> set[int]:
    """Return those of `ids` whose row, or whose root run's row, another transaction has locked."""
    if not db.is_postgresql():
        return set()
    sql = db.get_dialect()
    tasks = f"FROM {TASK_TABLE} WHERE {sql.match_json_list('id', 'ids')}"
    roots = dict(
        db.execute_with_index_scans(
            f"SELECT id, coalesce(root_id, id) {tasks}", ids=db.to_json([*ids])
        )
    )
    rows = db.execute_with_index_scans(
        f"SELECT id {tasks} EXCEPT (SELECT id FROM (SELECT id {tasks} {sql.skip_locked}) AS free)",
        ids=db.to_json([*roots, *roots.values()]),
    )
    locked = {pk for (pk,) in rows}
    return {pk for pk, root in roots.items() if pk in locked or root in locked}
