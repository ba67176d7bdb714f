"""The entrypoint of a Ray Job. Its arguments are the task's id, token and generation."""

import base64
import os
import sys
from importlib import import_module

import msgspec

from django_ray.exceptions import WorkerError
from django_ray.executors import bootstrap
from django_ray.executors.ray_jobs import BOOT_FAILURE_EXIT_CODE, BOOT_VARIABLE, ENVIRONMENT_PACKAGE
from django_ray.supervision.protocol import BootConfig


def main() -> int:
    """Load the project, run the job's task, and return the exit code."""
    boot = msgspec.json.decode(base64.b64decode(os.environ[BOOT_VARIABLE]), type=BootConfig)
    boot.environ = import_module(ENVIRONMENT_PACKAGE).ENVIRON
    try:
        bootstrap.load_project(boot)
    except WorkerError as error:
        print(error, file=sys.stderr)
        return BOOT_FAILURE_EXIT_CODE
    from django_ray.executors.ray_jobs import job_supervisor

    task_id, token, generation = map(int, sys.argv[1:])
    job_supervisor.run_job((task_id, token, generation), boot.session_name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
