"""Run scenarios in rounds, alternating the entrants, and print the medians."""

import platform
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import django
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import harness
from benchmarks.comparison.entrants import CORES
from benchmarks.comparison.rates import PER_SECOND
from benchmarks.comparison.scenarios import SCENARIOS
from benchmarks.comparison.session import BenchmarkSession
from tests.support.processes import ROOT


def format_number(value):
    return f"{value:,.{0 if abs(value) >= 100 or isinstance(value, int) else 2}f}"


def compare(names, rounds, peers, scale, baseline=None):
    measurements = [
        measurement for name, some in SCENARIOS.items() if name in names for measurement in some
    ]
    with tempfile.TemporaryDirectory(prefix="baseline-") as directory:
        if baseline:
            measurements = _add_baseline(measurements, baseline, Path(directory))
        _run_trials(measurements, rounds, peers, scale)


def _add_baseline(measurements, revision, directory):
    """Return the measurements with one more entrant: the package as it is at a git revision."""
    archive = subprocess.check_output(["git", "archive", revision, "django_ray"], cwd=ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=directory, check=True)
    for package in ("benchmarks", "tests"):
        (directory / package).symlink_to(ROOT / package)
    copy_entrant = cache(lambda ours: ours.vary(label=f"ours at {revision}", directory=directory))
    return [
        measurement._replace(
            entrants=[*measurement.entrants, copy_entrant(measurement.entrants[0])]
        )
        for measurement in measurements
    ]


def _run_trials(measurements, rounds, peers, scale):
    # By measurement, then by (label, unit), then by entrant: a value for each round.
    results = [defaultdict(lambda: defaultdict(list)) for _ in measurements]
    began = time.monotonic()
    try:
        for round_ in range(1, rounds + 1):
            sessions = _plan_sessions(measurements, peers, is_first=round_ == 1)
            # Every other round is reversed, so that no entrant gains from its position.
            for entrant, indexes in sessions if round_ % 2 else reversed(sessions):
                with BenchmarkSession(entrant, scale) as session:
                    for index in indexes:
                        for label, value, unit in measurements[index].measure(session):
                            results[index][label, unit][entrant].append(value)
                            when = f"[{time.monotonic() - began:4.0f} s, round {round_}]"
                            print(f"{when} {entrant.label}: {label}: {format_number(value)} {unit}")
    finally:
        _show(measurements, results, scale)


def _plan_sessions(measurements, peers, is_first):
    """Measurements with the same set-up share a session, since workers are slow to start."""
    sessions = defaultdict(list)
    for index, measurement in enumerate(measurements):
        for entrant in measurement.entrants:
            if entrant.key in ("ours", *peers) and (is_first or not measurement.once):
                sessions[entrant, measurement.has_workers, measurement.once].append(index)
    return [(entrant, indexes) for (entrant, *_), indexes in sessions.items()]


def _show(measurements, results, scale):
    table = Table("Work", "Queue", box=box.MARKDOWN)
    for heading in ("Median", "Range", "Our lead"):
        table.add_column(heading, justify="right")
    for measurement, measured in zip(measurements, results, strict=True):
        for (label, unit), values in measured.items():
            medians = {e: statistics.median(values[e]) for e in measurement.entrants if e in values}
            ours = medians.get(measurement.entrants[0])
            for index, (entrant, median) in enumerate(medians.items()):
                lead = ""
                if index and ours:
                    lead = f"{ours / median if unit == PER_SECOND else median / ours:.2f}x"
                table.add_row(
                    "" if index else label,
                    entrant.label,
                    f"{format_number(median)} {unit}",
                    " to ".join(format_number(bound(values[entrant])) for bound in (min, max)),
                    lead,
                )
    Console(width=150).print(table)
    print(
        f"Above 1x, we are ahead. {CORES} cores, {platform.machine()}, "
        f"PostgreSQL {harness.execute_sql('SHOW server_version')[0][0].split()[0]}; "
        f"ours on Python {platform.python_version()} and Django {django.__version__}."
        + ("" if scale == 1 else f" Sizes are scaled by {scale:g}.")
    )
