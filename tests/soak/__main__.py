"""python -m tests.soak: run work while processes are killed, and check that none is lost."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import django
from django.core.management import call_command

from tests.support import postgres


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3, help="Each has every kind of fault.")
    parser.add_argument("--seed", type=int, default=1)
    options, started_at = parser.parse_args(), time.monotonic()

    def report(text):
        print(f"{time.monotonic() - started_at:5.0f} s  {text}", flush=True)

    with (
        postgres.run_temporary_server() as (server, url),
        tempfile.TemporaryDirectory() as directory,
    ):
        os.environ.update(DATABASE_URL=url, DJANGO_SETTINGS_MODULE="tests.settings")
        django.setup()
        call_command("migrate", verbosity=0)
        from tests.soak.harness import SoakHarness

        with SoakHarness(Path(directory), server, options.seed, report=report) as harness:
            result = harness.run(options.tasks, options.rounds)
    report(
        f"{result.tasks:,} tasks, {len(harness.runs)} workflow runs, {len(harness.faults)} faults"
    )
    report(f"{result.repeat_count:,} attempts ran again")
    report(f"at most {result.max_unrecorded} finished tasks of one runner repeated by one fault")
    report(f"the first worker's memory in MiB: {[size >> 20 for size in harness.memory_samples]}")
    for problem in result.problems[:20]:
        print(problem)
    report(f"{len(result.problems)} problems")
    return bool(result.problems)


if __name__ == "__main__":
    sys.exit(main())
