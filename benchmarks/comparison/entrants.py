"""The compared queues and their configurations. Ours uses its defaults, except for flags here."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks import harness, work
from tests.support.processes import ROOT

CORES = os.cpu_count() or 2
ASYNC_CONCURRENCY, THREADS = 500, 100


@dataclass(frozen=True, eq=False)
class QueueSetup:
    # What `--peers` selects it by.
    key: str
    label: str
    # In benchmarks.peers.
    module: str
    # Arguments to Python for each worker process.
    workers: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    # Whether it runs in our environment, or in the peers'.
    own_python: bool = False
    database: str = "postgresql"
    needs_redis: bool = False
    # If true, workers are suspended only between transactions, or they could block the producer.
    locks_tables: bool = False
    # The working directory, from which `django_ray` is imported.
    directory: Path = ROOT

    def vary(self, env=None, **changes):
        return replace(self, env={**self.env, **(env or {})}, **changes)


def _build_serve_command(module):
    return f"-m benchmarks.peers {module} serve"


def _build_worker_command(*flags):
    return (" ".join(["-m django django_ray_worker --local", *flags]),)


def _build_celery_command(pool, concurrency):
    quiet = "--without-gossip --without-mingle --without-heartbeat --loglevel=WARNING"
    command = "-m celery -A benchmarks.peers.celery_queue worker"
    return (f"{command} --pool={pool} --concurrency={concurrency} {quiet}",)


def _build_django_env(backend):
    return {"DJANGO_SETTINGS_MODULE": "benchmarks.peers.settings", "BENCHMARK_BACKEND": backend}


def _build_bare_pool(label, concurrency):
    return QueueSetup("bare", label, "bare_pool", env={"BENCHMARK_CONCURRENCY": str(concurrency)})


OURS = QueueSetup(
    "ours",
    "django-ray-tasks",
    "django_queue",
    _build_worker_command(),
    {
        "DJANGO_SETTINGS_MODULE": harness.SETTINGS,
        "BENCHMARK_MODULES": "benchmarks.peers.django_queue",
    },
    own_python=True,
)
OURS_THREADS = OURS.vary(workers=_build_worker_command("--threads", f"--concurrency={THREADS}"))
OURS_CONCURRENT = OURS.vary(workers=_build_worker_command(f"--concurrency={work.CONCURRENT_TASKS}"))
OURS_SQLITE = OURS.vary(database="sqlite")
OURS_BACKLOG = OURS.vary(database="backlog", label="ours, beside old and deferred rows")

CELERY = QueueSetup(
    "celery", "Celery", "celery_queue", _build_celery_command("prefork", CORES), needs_redis=True
)
# A task that waits for the database leaves its core free for another.
CELERY_IO = CELERY.vary(workers=_build_celery_command("prefork", 2 * CORES))
CELERY_THREADS = CELERY.vary(workers=_build_celery_command("threads", THREADS))

PGQUEUER = QueueSetup(
    "pgqueuer", "PgQueuer", "pgqueuer_queue", (_build_serve_command("pgqueuer_queue"),) * CORES
)
PGQUEUER_WAITING = PGQUEUER.vary(
    {"BENCHMARK_BODIES": "wait_100ms", "BENCHMARK_CONCURRENCY": str(ASYNC_CONCURRENCY // CORES)}
)
GRAPHILE_WORKER = QueueSetup(
    "graphile-worker",
    "graphile-worker",
    "graphile_queue",
    (_build_serve_command("graphile_queue"),) * CORES,
)
# Its maintenance truncates partitions.
AWA = QueueSetup(
    "awa", "awa", "awa_queue", (_build_serve_command("awa_queue"),) * CORES, locks_tables=True
)
STREAQ = QueueSetup(
    "streaq",
    "streaQ",
    "streaq_queue",
    (_build_serve_command("streaq_queue"),) * CORES,
    needs_redis=True,
)
DBOS = QueueSetup("dbos", "DBOS", "dbos_queue", (_build_serve_command("dbos_queue"),) * CORES)
PROCRASTINATE = QueueSetup(
    "procrastinate",
    "Procrastinate",
    "procrastinate_queue",
    (_build_serve_command("procrastinate_queue"),) * CORES,
)
OX = QueueSetup(
    "django-ox",
    "django-ox",
    "django_queue",
    ("-m django ox_worker --concurrency=2 --interval=0.05",) * CORES,
    _build_django_env("django_ox.backend.OxBackend"),
)
TASKS_DB = QueueSetup(
    "django-tasks-db",
    "django-tasks-db",
    "django_queue",
    ("-m django db_worker --interval=0.05 --no-startup-delay --verbosity=0",) * CORES,
    _build_django_env("django_tasks_db.DatabaseBackend"),
)
# SQLite has one writer, so a second worker would only wait for the first.
TASKS_DB_SQLITE = TASKS_DB.vary(database="sqlite", workers=TASKS_DB.workers[:1])

PROCESS_POOL = _build_bare_pool("bare process pool", CORES)
PROCESS_POOL_IO = _build_bare_pool("bare process pool", 2 * CORES)
THREAD_POOL = _build_bare_pool("bare thread pool", THREADS)
EVENT_LOOP = _build_bare_pool("bare event loop", ASYNC_CONCURRENCY)
BARE_SQL = QueueSetup("bare", "bare INSERT or COPY", "bare_sql")
BARE_RAY = QueueSetup(
    "bare", "bare Ray", "bare_ray", (_build_serve_command("bare_ray"),), own_python=True
)

PEERS = sorted(
    e.key
    for e in (
        CELERY,
        PGQUEUER,
        GRAPHILE_WORKER,
        AWA,
        STREAQ,
        DBOS,
        PROCRASTINATE,
        OX,
        TASKS_DB,
        BARE_SQL,
    )
)
