import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO

import pytest
from django.core.management import load_command_class
from django.db import connections

from django_ray.queue import claim, workers


@dataclass
class CompletedCommand:
    code: int
    out: str
    err: str


class CliRunner:
    """Runs `manage.py django_ray` in this process, capturing its output and exit code."""

    def run(self, *args, command="django_ray"):
        out, err, code = StringIO(), StringIO(), 0
        with redirect_stdout(out), redirect_stderr(err), pytest.MonkeyPatch.context() as patch:
            # The test's transaction must outlive the command.
            patch.setattr(connections, "close_all", lambda: None)
            try:
                argv = ["manage.py", command, *map(str, args)]
                load_command_class("django_ray", command).run_from_argv(argv)
            except SystemExit as exit:
                code = exit.code or 0
        return CompletedCommand(code, out.getvalue(), err.getvalue())

    def __call__(self, *args, **options):
        completed = self.run(*args, **options)
        assert (completed.code, completed.err) == (0, ""), completed
        return completed.out

    def json(self, *args):
        completed = self.run(*args, "--format", "json")
        assert completed.code == 0, completed
        return json.loads(completed.out, parse_constant=pytest.fail)

    def run_failing(self, *args, **options):
        completed = self.run(*args, **options)
        assert (completed.code, completed.out, completed.err.count("\n")) == (1, "", 1), completed
        return completed.err


@pytest.fixture
def cli(db):
    return CliRunner()


@pytest.fixture
def add_worker(db):
    """Return a function that adds a worker row, with no process, and claims `claims` tasks."""

    def add(queues=("default",), claims=0, status=None, **details):
        row = {"hostname": "web-1", "pid": 7, "mode": "local", "concurrency": 4, "lease": 200}
        pk = workers.register_worker(
            queues=list(queues), status=json.dumps(status or {}), **row | details
        )
        if claims:
            claim.claim_tasks(pk, queues, "", claim.ClaimCapacity(claims, claims))
        return pk

    return add
