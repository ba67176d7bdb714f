"""From the start of a command's process to its end, beside Django's own `check`."""

import statistics
import subprocess
import sys

from benchmarks import harness

COMMANDS = [
    "check",
    "django_ray workers check",
    "django_ray stats",
    "django_ray tasks list",
    "django_ray doctor",
]


def run():
    with harness.run_worker("--sync"):
        rounds = [[harness.time_call(manage, command) for command in COMMANDS] for _ in range(5)]
    for command, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        yield command, statistics.median(times), "s"


def manage(command):
    arguments = [sys.executable, "-m", "django", *command.split()]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
