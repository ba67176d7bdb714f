"""Run benchmarks on a temporary PostgreSQL. With no name, the default comparison with peers."""

import argparse
import os
import pkgutil
import sys
from importlib import import_module

from django.conf import settings
from django.test import override_settings

from benchmarks import features, harness
from benchmarks.comparison.entrants import PEERS
from benchmarks.comparison.rounds import compare, format_number
from benchmarks.comparison.scenarios import DEFAULT_SCENARIOS, SCENARIOS

FEATURES = sorted(module.name for module in pkgutil.iter_modules(features.__path__))
GROUPS = {"comparison": DEFAULT_SCENARIOS, "features": FEATURES, "all": [*SCENARIOS, *FEATURES]}


def run_feature(name):
    module = os.environ["BENCHMARK_MODULES"] = f"{features.__name__}.{name}"
    harness.truncate_tables()
    print(f"\n{name}")
    with override_settings(DJANGO_RAY={**settings.DJANGO_RAY, "TASK_MODULES": [module]}):
        for label, value, unit in import_module(module).run():
            print(f"  {label:<64} {format_number(value):>12} {unit}")


def parse_arguments():
    known = f"scenarios: {', '.join(SCENARIOS)}; features: {', '.join(FEATURES)}"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="name", help=f"{', '.join(GROUPS)}; {known}")
    add("--rounds", type=int, default=3, help="of the comparison (default: 3)")
    add("--peers", default=",".join(PEERS), help="'none', or some of: %(default)s")
    add("--baseline", metavar="REVISION", help="also time the package at this git revision")
    add("--scale", type=float, default=1.0, help="multiplies the comparison's sizes")
    options = parser.parse_args()
    names = options.names or DEFAULT_SCENARIOS
    options.names = [name for given in names for name in GROUPS.get(given, [given])]
    options.peers = {name.strip().lower() for name in options.peers.split(",")} - {"none", ""}
    if unknown := set(options.names) - set(GROUPS["all"]):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}. There are {known}")
    if unknown := options.peers - set(PEERS):
        parser.error(f"no peer is named {', '.join(sorted(unknown))}; try {', '.join(PEERS)}")
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above zero")
    return options


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    with harness.set_up_site():
        if scenarios := set(options.names) & set(SCENARIOS):
            compare(scenarios, options.rounds, options.peers, options.scale, options.baseline)
        for name in options.names:
            if name in FEATURES:
                run_feature(name)


if __name__ == "__main__":
    main()
