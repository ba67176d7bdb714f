"""Resource measurements. Each takes a session, and yields (label, value, unit)."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings

from benchmarks import harness
from benchmarks.comparison.session import get_cpu_seconds, get_process_tree
from tests.support.processes import ROOT

WEB_STARTS = 5
WEB_START = """
import time
start = time.perf_counter()
from django.core.wsgi import get_wsgi_application
from django.urls import get_resolver
get_wsgi_application()
get_resolver("django.contrib.auth.urls").url_patterns
print(time.perf_counter() - start)
"""


def measure_startup(session):
    if session.is_ours:
        session.run_driver("fill", "empty", 1)
    launched = time.time()
    session.start_workers()
    session.wait(1)
    yield "Start to first task", session.read_timings()[0].start - launched, "s"
    session.wait_until_idle()
    # Proportional sizes count the pages that processes share once.
    memory = sum(process.memory_full_info().pss for process in session.list_processes())
    yield "Idle memory, with Ray", memory / 1e6, "MB"


def measure_idle(session):
    session.warm_up("empty", 1)
    # Polling takes a while to slow down.
    time.sleep(2)
    everything = session.list_processes()
    ours, seconds = _exclude_ray_processes(everything), max(8 * session.scale, 1)
    with _log_statements() as log:
        offset, before = log.stat().st_size, (get_cpu_seconds(ours), get_cpu_seconds(everything))
        time.sleep(seconds)
        after, logged = (
            (get_cpu_seconds(ours), get_cpu_seconds(everything)),
            log.read_bytes()[offset:],
        )
    queries = len(re.findall(rb"LOG: +(?:statement|execute)", logged))
    yield "Idle CPU outside Ray", 100 * (after[0] - before[0]) / seconds, "% of a core"
    yield "Idle CPU with Ray", 100 * (after[1] - before[1]) / seconds, "% of a core"
    yield "Idle queries, BEGIN and COMMIT included", queries / seconds, "a second"


def measure_cost(session):
    count = session.scale_count(60_000)
    session.warm_up("empty", count // 10)
    server = int((_get_data_directory() / "postmaster.pid").read_text().split()[0])
    ours = _exclude_ray_processes(session.list_processes())
    size = "SELECT pg_database_size(current_database())"
    written = "SELECT pg_current_wal_lsn() - '0/0'"

    def get_cpu_times():
        return (
            get_cpu_seconds(get_process_tree(server)),
            get_cpu_seconds(ours),
            get_cpu_seconds(session.list_processes()),
        )

    bytes_before = [session.sql(query)[0][0] for query in (size, written)]
    session.enqueue_backlog("empty", count)
    before, remaining_count = get_cpu_times(), count - session.count()
    session.wait_for_rate(count)
    if remaining_count:
        database, worker, whole = (
            1e6 * (b - a) / remaining_count for a, b in zip(before, get_cpu_times(), strict=True)
        )
        yield "CPU a task, claim to result: PostgreSQL", database, "µs"
        yield "CPU a task, claim to result: worker", worker, "µs"
        yield "CPU a task, claim to result: runners and Ray", whole - worker, "µs"
    yield (
        "Tables and indexes a task, before vacuum",
        (session.sql(size)[0][0] - bytes_before[0]) / count,
        "bytes",
    )
    yield (
        "Write-ahead log a task",
        float(session.sql(written)[0][0] - bytes_before[1]) / count,
        "bytes",
    )


def measure_web_start(session):
    def seconds(**changes):
        env = {**session.env, "DJANGO_SETTINGS_MODULE": "tests.settings"}
        env["TEST_SETTINGS"] = json.dumps(changes)
        return float(subprocess.check_output([sys.executable, "-c", WEB_START], env=env, cwd=ROOT))

    others = [app for app in settings.INSTALLED_APPS if app != "django_ray"]
    pairs = [(seconds(), seconds(INSTALLED_APPS=others, TASKS={})) for _ in range(WEB_STARTS)]
    # The fastest of each is the one that nothing else disturbed.
    with_us, without = map(min, zip(*pairs, strict=True))
    yield "Added to a web process's start", 1000 * (with_us - without), "ms"


def _exclude_ray_processes(processes):
    """The command itself. Ray's daemons and workers, runners included, name Ray first."""
    ray_pattern = re.compile(r"^ray::|/ray/")
    return [p for p in processes if not any(map(ray_pattern.search, p.cmdline()[:3]))]


def _get_data_directory():
    return Path(harness.execute_sql("SHOW data_directory")[0][0])


@contextmanager
def _log_statements():
    harness.execute_sql("ALTER SYSTEM SET log_statement = 'all'")
    harness.execute_sql("SELECT pg_reload_conf()")
    try:
        yield _get_data_directory().parent / "log"
    finally:
        harness.execute_sql("ALTER SYSTEM RESET log_statement")
        harness.execute_sql("SELECT pg_reload_conf()")
