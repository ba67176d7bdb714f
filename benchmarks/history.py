"""A large task table, made in SQL: a month of history with a backlog on top. PostgreSQL only."""

from django.db import connection

RARE_TASK = "shop.tasks.rare"

# Of each 40 rows, 36 succeeded, one failed and two are due in the future. The newest are ready.
_TASKS = """
    INSERT INTO django_ray_task (token, name, queue_name, state, hold, reason, error_class, error,
        input, result, attempts, execution_generation, enqueued_at, due_at, started_at, finished_at)
    SELECT n, CASE WHEN n = 7 THEN %(rare)s ELSE 'shop.tasks.task_' || n / 7 %% 20 END,
        (ARRAY['default', 'mail', 'reports'])[1 + n / 11 %% 3], state, hold,
        CASE WHEN state = 'FAILED' THEN (ARRAY['retryable', 'permanent'])[1 + n / 40 %% 2] END,
        CASE WHEN state = 'FAILED' THEN 'builtins.ValueError' END,
        CASE WHEN state = 'FAILED' THEN 'ValueError: order ' || n || ' has no address' END,
        '[[' || n || '],{}]',
        CASE WHEN state <> 'SUCCEEDED' THEN NULL
            WHEN n %% 100000 = 5 THEN '"' || repeat('x', 1000000) || '"' ELSE 'null' END,
        done::int, done::int, at,
        CASE WHEN hold = '' THEN at ELSE at + interval '60 days' END,
        CASE WHEN done THEN at END, CASE WHEN done THEN at + interval '20 ms' END
    FROM generate_series(1, %(rows)s) AS n,
        LATERAL (SELECT now() - interval '30 days' * (1 - n::float / %(rows)s) AS at,
            CASE WHEN n > %(rows)s * 0.975 OR n %% 20 = 3 THEN 'QUEUED'
                WHEN n %% 40 = 1 THEN 'FAILED' ELSE 'SUCCEEDED' END AS state,
            CASE WHEN n %% 20 = 3 THEN 'deferred' ELSE '' END AS hold) AS kind,
        LATERAL (SELECT state <> 'QUEUED' AS done) AS outcome"""
_ATTEMPTS = """
    INSERT INTO django_ray_attempt (task_id, execution_generation, number, ending, started_at,
        finished_at, error_class, traceback)
    SELECT id, 1, 1, lower(state), started_at, finished_at, error_class, error
    FROM django_ray_task WHERE finished_at IS NOT NULL"""


def insert_history(rows: int = 2_000_000) -> None:
    """Insert `rows` tasks and their attempts into empty tables."""
    with connection.cursor() as cursor:
        cursor.execute(_TASKS, {"rows": rows, "rare": RARE_TASK})
        cursor.execute(_ATTEMPTS)
        cursor.execute("VACUUM ANALYZE django_ray_task, django_ray_attempt")
