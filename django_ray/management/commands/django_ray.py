"""`manage.py django_ray`: registers the subcommands in `django_ray.management.cli`."""

import sys
from typing import Any

import typer
from django_typer.management import TyperCommand, initialize

from django_ray.management.cli import (
    controls,
    diagnostics,
    dlq,
    flags,
    limits,
    runs,
    slo,
    system,
    tasks,
    workers,
)
from django_ray.management.cli.base import OneLineErrorsMixin

GROUPS = {
    "tasks": tasks.app,
    "runs": runs.app,
    "dlq": dlq.app,
    "workers": workers.app,
    "queues": controls.queues,
    "schedules": controls.schedules,
    "limits": limits.limits,
    "locks": controls.locks,
    "admission": controls.admission,
    "slo": slo.app,
    "config": system.config,
    "cluster": system.cluster,
    "chaos": diagnostics.app,
}
TOP_LEVEL_COMMANDS: dict[str, Any] = {
    "doctor": system.run_doctor,
    "stats": system.show_stats,
    "actions": system.list_actions,
    "purge": system.purge_tasks,
    "reencrypt": system.reencrypt_values,
    "adopt-payloads": system.adopt_payloads,
    "maintain": diagnostics.run_maintenance,
    "bench": diagnostics.run_bench,
}


class Command(OneLineErrorsMixin, TyperCommand):
    help = "Inspect and control tasks, workflow runs and workers. In an incident, run `doctor`."
    # `doctor` runs the system checks itself, and a liveness probe should not wait for them.
    requires_system_checks: list[str] = []

    @initialize(invoke_without_command=True)
    def store_format(self, context: typer.Context, all_format: flags.FormatOption = None) -> None:
        # Stores a `--format` given before the subcommand. If the parameter were named `format`,
        # django-typer would let it override the subcommand's own option.
        self.format = all_format
        if context.invoked_subcommand is None:
            self.print_help(sys.argv[0], "django_ray")


for name, group in GROUPS.items():
    Command.typer_app.add_typer(group, name=name)
for name, function in TOP_LEVEL_COMMANDS.items():
    Command.typer_app.command(name)(function)
