"""A database that has been in use for a long time. It is built once, for all rounds."""

from functools import cache

from benchmarks import harness

FINISHED, DEFERRED = 5_000_000, 1_000_000
NAME = "'benchmarks.peers.django_queue.empty'"


@cache
def get_database():
    return harness.create_database("backlog")


def insert_rows(session):
    if session.sql("SELECT id FROM django_ray_task ORDER BY id LIMIT 1"):
        return
    finished, deferred = session.scale_count(FINISHED), session.scale_count(DEFERRED)
    session.sql(
        f"""
        INSERT INTO django_ray_task (token, name, input, result, state, attempts,
            execution_generation, enqueued_at, due_at, claimed_at, started_at, finished_at)
        SELECT n, {NAME}, '[[' || n || '],{{}}]', n::text, 'SUCCEEDED', 1, 1, at, at, at, at, at
        FROM generate_series(1, {finished}) AS n,
            LATERAL (SELECT now() - interval '31 days' + n * interval '0.5 s' AS at) AS times;

        INSERT INTO django_ray_attempt
            (task_id, execution_generation, number, ending, started_at, finished_at)
        SELECT id, 1, 1, 'succeeded', started_at, finished_at FROM django_ray_task;

        INSERT INTO django_ray_task (token, name, input, hold, enqueued_at, run_after, due_at)
        SELECT n, {NAME}, '[[' || n || '],{{}}]', 'deferred', now(), at, at
        FROM generate_series(1, {deferred}) AS n,
            LATERAL (SELECT now() + interval '1 day' + n * interval '1 s' AS at) AS times
        """
    )
    session.sql("VACUUM ANALYZE")
