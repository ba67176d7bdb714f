"""Run pytest on PostgreSQL and on SQLite: python -m tests.run [--database NAME] [pytest args]."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import postgres

#: A test that starts Ray keeps a core busy. More processes would only slow each other's workers.
PROCESS_COUNT = min(os.process_cpu_count(), 8)
QUICK_MARKERS = "not (ray or process or browser or soak)"


def run_pytest(label, args, output=None, **env):
    print(f"\n=== Testing on {label} ===", file=output, flush=True)
    command = [sys.executable, "-m", "pytest", *args]
    return subprocess.call(command, env={**os.environ, **env}, stdout=output, stderr=output)


def has_postgres_url():
    return os.environ.get("DATABASE_URL", "").startswith("postgres")


def run_on_postgres(args):
    parallel = ["--numprocesses", str(PROCESS_COUNT)]
    if has_postgres_url():
        return run_pytest("PostgreSQL at DATABASE_URL", [*parallel, *args])
    return run_pytest("PostgreSQL", ["-p", "tests.support.postgres_plugin", *parallel, *args])


def run_on_sqlite(args, output=None):
    return run_pytest("SQLite", args, output, DATABASE_URL="sqlite://:memory:")


def run_on_both(args, markers):
    """Run the two databases concurrently, and print SQLite's output last."""
    sqlite_markers = " and ".join(filter(None, ["not once", markers]))
    with tempfile.TemporaryFile("a+") as output, ThreadPoolExecutor() as executor:
        sqlite_run = executor.submit(run_on_sqlite, [*args, "-m", sqlite_markers], output)
        postgres_code, sqlite_code = run_on_postgres(args), sqlite_run.result()
        output.seek(0)
        print(output.read(), end="")
    return postgres_code or (sqlite_code != pytest.ExitCode.NO_TESTS_COLLECTED and sqlite_code)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--database", choices=["postgres", "sqlite"])
    parser.add_argument("--quick", action="store_true", help=f"Select -m '{QUICK_MARKERS}'.")
    options, args = parser.parse_known_args()
    markers = QUICK_MARKERS if options.quick else ""
    args = ["-m", markers, *args]
    if options.database:
        return {"postgres": run_on_postgres, "sqlite": run_on_sqlite}[options.database](args)
    if postgres.find_bin_directory() or has_postgres_url():
        return run_on_both(args, markers)
    code = run_on_sqlite(["--numprocesses", str(PROCESS_COUNT), *args])
    print("\nOnly SQLite was tested: install PostgreSQL's server programs, or set DATABASE_URL.")
    return code


if __name__ == "__main__":
    sys.exit(main())
