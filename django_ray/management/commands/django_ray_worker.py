"""`manage.py django_ray_worker`: parses the options and runs the worker loop."""

import logging
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_ray import checks, conf, db
from django_ray.db import schema
from django_ray.exceptions import WorkerError
from django_ray.executors.address import resolve_cluster_address
from django_ray.executors.base import Executor
from django_ray.executors.ray_core.autoscaler import RunnerConfig
from django_ray.executors.ray_core.executor import CoreExecutor
from django_ray.executors.sync import SyncExecutor
from django_ray.runtime import output
from django_ray.tasks import registry
from django_ray.utils import parsing
from django_ray.worker import process
from django_ray.worker.loop import WorkerLoop
from django_ray.worker.worker_config import WorkerConfig

logger = logging.getLogger("django_ray")

UNLIMITED_THREADS = 2**31


def _build_argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap `parse` so that argparse shows the message of its ValueError."""

    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parse_argument


class Command(BaseCommand):
    help = "Claim tasks and run them on Ray."
    _called_from_command_line: bool

    def add_arguments(self, parser: CommandParser) -> None:
        parser.error = self.raise_usage_error  # type: ignore[method-assign]
        queues = parser.add_mutually_exclusive_group()
        queues.add_argument(
            "--queue",
            action="append",
            metavar="A,B",
            help="Queues to serve, separated by commas. Repeatable. Default: default.",
        )
        queues.add_argument(
            "--queues", nargs="+", metavar="NAME", help="Queues to serve, separated by spaces."
        )
        queues.add_argument("--all-queues", action="store_true", help="Serve every queue.")

        mode = parser.add_mutually_exclusive_group()
        mode.add_argument(
            "--local",
            action="store_true",
            help="Start a local Ray instance that stops with the worker.",
        )
        mode.add_argument(
            "--cluster",
            type=_build_argument_type(parsing.parse_text),
            metavar="ADDRESS",
            help="Connect to a Ray cluster: host:port, auto or a ray:// URL.",
        )
        mode.add_argument(
            "--job-api",
            type=_build_argument_type(parsing.parse_text),
            metavar="URL",
            help="Run each task as a Ray Job, through this Jobs API URL.",
        )
        mode.add_argument(
            "--sync",
            action="store_true",
            help="Run tasks one at a time in this process, without Ray.",
        )

        count_type = _build_argument_type(parsing.parse_count)
        parser.add_argument(
            "--concurrency",
            type=count_type,
            help="Maximum number of `def` tasks at once. Default: CONCURRENCY.",
        )
        parser.add_argument(
            "--threads",
            type=count_type,
            nargs="?",
            const=UNLIMITED_THREADS,
            default=1,
            metavar="N",
            help="Let N `def` tasks share a process; all of them if N is omitted. Default: 1.",
        )
        parser.add_argument(
            "--burst", action="store_true", help="Exit once no task is ready or running."
        )
        parser.add_argument(
            "--shutdown-timeout",
            type=_build_argument_type(parsing.parse_duration),
            metavar="DURATION",
            help="Time that running tasks get to finish in a drain. Default: SHUTDOWN_TIMEOUT.",
        )
        parser.add_argument(
            "--max-tasks-per-runner",
            type=count_type,
            metavar="N",
            help="Replace a runner after N tasks.",
        )
        parser.add_argument(
            "--max-memory-per-runner",
            type=_build_argument_type(parsing.parse_byte_size),
            metavar="SIZE",
            help="Replace a runner that uses more than SIZE, such as 2GiB, after a task.",
        )
        parser.add_argument(
            "--reload", action="store_true", help="Restart when the project's code changes."
        )

    def raise_usage_error(self, message: str) -> Any:
        """Report a usage error with exit code 1, like every other error. argparse would use 2."""
        if not self._called_from_command_line:
            raise CommandError(message)
        sys.exit(f"django_ray_worker: {message}")

    def handle(self, *args: Any, **options: Any) -> None:
        config = conf.get_config()
        timeout = options["shutdown_timeout"]
        worker_config = WorkerConfig(
            queues=_parse_queues(options),
            concurrency=1 if options["sync"] else options["concurrency"] or config.concurrency,
            burst=options["burst"],
            shutdown_timeout=config.shutdown_timeout if timeout is None else timeout,
        )
        _require_migrations()
        registry.discover_tasks()
        output.set_up_logging()
        try:
            loop = WorkerLoop(worker_config, _create_executor(options, worker_config.concurrency))
            queue_description = (
                "all queues"
                if worker_config.queues is None
                else ", ".join(map(repr, worker_config.queues))
            )
            logger.info("Serving %s %s.", queue_description, loop.executor.describe())
            if options["sync"] and self._called_from_command_line:
                output.prefix_standard_streams()
            if options["reload"]:
                from django_ray.worker.autoreload import Reloader

                Reloader(partial(loop.request_stop, restart=True)).start()
            exit_code = process.run_worker(loop)
        except WorkerError as error:
            raise CommandError(str(error)) from None
        if exit_code:
            sys.exit(exit_code)


def _parse_queues(options: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the names of the queues to serve, or None for all queues."""
    if options["all_queues"]:
        return None
    values = options["queue"] or options["queues"] or ["default"]
    joined = values if isinstance(values, str) else ",".join(values)
    names = tuple(dict.fromkeys(name.strip() for name in joined.split(",") if name.strip()))
    if not names:
        raise CommandError(f"Name at least one queue, got {joined!r}.")
    # Only a warning, because old rows may be on a queue that was removed from TASKS.
    for problem in checks.check_queue_names(names):
        logger.warning("%s", problem)
    return names


def _create_executor(options: dict[str, Any], concurrency: int) -> Executor:
    if options["sync"]:
        return SyncExecutor()
    if options["job_api"]:
        from django_ray.executors.ray_jobs.executor import JobExecutor

        return JobExecutor(options["job_api"], concurrency)
    address = None if options["local"] else resolve_cluster_address(options["cluster"])
    threads = min(options["threads"], concurrency)
    limits = options["max_tasks_per_runner"], options["max_memory_per_runner"]
    return CoreExecutor(address, RunnerConfig(concurrency, threads, *limits))


def _require_migrations() -> None:
    # Ignore an outage: the worker waits for the database, as it does if one occurs later.
    with suppress(*db.OUTAGE_ERRORS):
        if schema.get_unapplied_migrations():
            raise CommandError("django_ray's tables are not up to date. Run `manage.py migrate`.")
