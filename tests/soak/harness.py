"""Three workers on two Ray nodes, their workload, and the faults injected into them."""

import random
import signal
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta

import psutil
from django.db import connection, transaction
from django.utils import timezone

from django_ray import call, enqueue_many
from django_ray.models import TaskExecution, Worker
from tests.soak import checker, tasks
from tests.support.faults import DatabaseRole, Failover
from tests.support.pgbouncer import PgBouncer
from tests.support.processes import WorkerProcess, build_database_url
from tests.support.ray_cluster import Cluster, build_worker_options
from tests.support.rows import get_pk
from tests.support.waiting import FileLatch, wait_until
from tests.workflows import random_graphs

LEASE = 6
# The last worker reaches the database through a pooler; the others, with logins of their own.
POOLED_WORKER = 2
RUNS_PER_FAULT = 5
FAULTS = (
    "kill_worker",
    "kill_runner",
    "kill_node",
    "kill_head",
    "kill_postgres",
    "suspend_worker",
    "suspend_past_lease",
    "deploy",
    "hold_transaction",
    "refuse_logins",
    "pause_pooler",
    "fail_over",
    "corrupt_rows",
)
# (task, arguments, relative frequency)
TASK_MIX = (
    (tasks.instant, (), 750),
    *((tasks.fair, (tenant,), 25) for tenant in "ab"),
    *((tasks.ordered, (key,), 8) for key in "ab"),
    *((tasks.metered, (cost,), 8) for cost in (0.5, 2)),
    (tasks.waits, (0.05,), 60),
    (tasks.sleeps, (0.002,), 40),
    (tasks.queries, (), 20),
    (tasks.fails_once, (), 4),
    (tasks.limited, (), 42),
    (tasks.always_fails, (), 1),
    (tasks.sleeps, (1.0,), 1),
)
MAX_MEMORY_GROWTH_BYTES = 30 * 2**20


class SoakHarness:
    """Runs the workers, the workload and the faults. Each name in `FAULTS` is a method."""

    def __init__(
        self, directory, postgres, seed, *, on_ray=True, env=None, report=lambda text: None
    ):
        self.postgres, self.random, self.report = postgres, random.Random(seed), report
        self.log = directory / "soak.log"
        self.env = {"SOAK_LOG": str(self.log), **(env or {})}
        self.cluster = Cluster() if on_ray else None
        self.workers, self.expected, self.faults, self.memory_samples = [], {}, [], []
        self.runs, self.open_runs, self.unreadable = [], [], []
        self.cleanup, self.database_urls = ExitStack(), [build_database_url()] * 3

    def __enter__(self):
        if self.cluster:
            self.cluster.start_head(services=False)
            self.node = self.cluster.add_node()
        if self.postgres:
            self.failover = self.cleanup.enter_context(closing(Failover(self.postgres)))
            self.logins = [DatabaseRole(f"soak_worker_{index}") for index in range(POOLED_WORKER)]
            self.pooler = self.cleanup.enter_context(closing(PgBouncer()))
            self.database_urls = [*(login.url for login in self.logins), self.pooler.url]
        self.workers += map(self.start_worker, range(3))
        for worker in self.workers:
            worker.ready()
        return self

    def __exit__(self, *error):
        for worker in self.workers:
            worker.kill()
        if self.cluster:
            self.cluster.close()
        self.cleanup.close()

    def run(self, count, rounds):
        """Enqueue `count` tasks over `rounds` rounds, each with every fault in a random order."""
        schedule = [name for _ in range(rounds) for name in self.random.sample(FAULTS, len(FAULTS))]
        for index, name in enumerate(schedule):
            self.enqueue(count // len(schedule) + (index < count % len(schedule)))
            self.start_runs()
            self.sleep(self.random.uniform(0.05, 1))
            for run in self.random.sample(self.open_runs, 2):
                random_graphs.apply_random_operation(run, self.random)
            with self.run_exclusive_task(index):
                self.inject_fault(name)
            # The first worker is never killed, so that a leak would build up in it.
            self.memory_samples.append(psutil.Process(self.workers[0].pid).memory_info().rss)
        return self.check_results()

    def enqueue(self, count, mix=TASK_MIX):
        """Enqueue `count` tasks. Half are ready now, and half come due during the fault."""
        now, calls = timezone.now(), []
        due_times = [now + timedelta(seconds=self.random.uniform(0, 4)) for _ in range(8)]
        variants = {
            entry: [entry[0]] * 8 + [entry[0].using(run_after=at) for at in due_times]
            for entry in mix
        }
        for entry in self.random.choices(mix, [weight for *_, weight in mix], k=count):
            calls.append(call(self.random.choice(variants[entry]), *entry[1]))
        for result in enqueue_many(calls):
            fails = result.task.func is tasks.always_fails.func
            self.expected[get_pk(result)] = "FAILED" if fails else "SUCCEEDED"

    @contextmanager
    def run_exclusive_task(self, index):
        """Keep a task with a concurrency limit of 1 running, and another one waiting for it."""
        latch = FileLatch(self.log.with_name(f"exclusive{index}"))
        urgent = tasks.exclusive.using(priority=100)
        self.exclusive_results = enqueue_many([call(urgent, latch.path)] * 2)
        self.expected |= dict.fromkeys(map(get_pk, self.exclusive_results), "SUCCEEDED")
        latch.wait_for_starts()
        yield
        latch.open()

    def start_runs(self):
        self.advance_runs()
        for _ in range(RUNS_PER_FAULT):
            run = random_graphs.start_run(self.random.randrange(10**6), seconds=0.02)
            self.runs.append(run.id)
            self.open_runs.append(run.id)

    def advance_runs(self):
        """Resume or retry the runs that need it. Return whether all have succeeded."""
        self.open_runs = [
            r for r in self.open_runs if not random_graphs.recover_run(r, self.random)
        ]
        return not self.open_runs

    def occupy_workers(self, task, *args):
        for result in enqueue_many(call(task, *args) for _ in self.workers):
            self.expected[get_pk(result)] = "SUCCEEDED"
        wait_until(lambda: self.log.exists() and self.log.read_text().count("start") == 3)

    def inject_fault(self, name):
        self.report(f"{name}, with {self.count_unfinished()} tasks unfinished")
        started_at = time.time()
        getattr(self, name)()
        self.faults.append((name, started_at, time.time()))

    def check_results(self, timeout=240):
        """Wait at most `timeout` seconds for all work to finish, and return the check's result."""

        def is_done():
            self.sleep(0.3)
            return self.advance_runs() and not self.count_unfinished()

        with suppress(AssertionError):
            wait_until(is_done, timeout)
        result = checker.check_guarantees(self.expected, self.log, self.faults, self.unreadable)
        for run in self.runs:
            try:
                random_graphs.verify_run(run)
            except (AssertionError, ValueError) as error:
                result.problems.append(f"run {run}: {error}")
        for worker in self.workers:
            if worker.has_ended:
                result.problems.append(f"a worker exited unexpectedly:\n{worker.output[-3000:]}")
        steady_samples = self.memory_samples[len(self.memory_samples) // 3 :]
        if steady_samples and steady_samples[-1] > steady_samples[0] + MAX_MEMORY_GROWTH_BYTES:
            result.problems.append(f"a worker's memory grew: {self.memory_samples}")
        return result

    def count_unfinished(self):
        return TaskExecution.objects.filter(finished_at=None).count()

    def start_worker(self, index):
        env = {**self.env, "DATABASE_URL": self.database_urls[index]}
        modules = [tasks.__name__, random_graphs.__name__]
        config = {"LEASE": LEASE, "SHUTDOWN_TIMEOUT": 1, "TASK_MODULES": modules}
        if not self.cluster:
            return WorkerProcess("--sync", env=env, **config)
        options = build_worker_options(self.cluster, env=env, **config)
        options["RUNTIME_ENV"]["env_vars"].update(self.env)
        return WorkerProcess(f"--cluster={self.cluster.address}", "--concurrency=2", **options)

    def sleep(self, seconds):
        """Sleep for the duration of a fault, or of the interval before it."""
        time.sleep(seconds)

    def kill_worker(self):
        self._replace_worker(signal.SIGKILL)

    def deploy(self):
        self._replace_worker(signal.SIGTERM)

    def kill_runner(self):
        def find_runners():
            found = []
            for process in self.node.descendants() + self.cluster.head.descendants():
                with suppress(psutil.Error):
                    if "DjangoRayRunner.serve" in " ".join(process.cmdline()):
                        found.append(process)
            return found

        with suppress(psutil.Error):
            self.random.choice(wait_until(find_runners)).kill()
        self.sleep(0.5)

    def kill_node(self):
        self.node.kill()
        self.node = self.cluster.add_node()

    def kill_head(self):
        reconnections = [worker.output.count("Connected to Ray") for worker in self.workers]
        self.cluster.head.kill()
        self.node.kill()
        self.cluster.start_head(services=False)
        self.node = self.cluster.add_node()
        for worker, before in zip(self.workers, reconnections, strict=True):
            worker.wait_for_output("Connected to Ray", before + 1)

    def kill_postgres(self):
        self.failover.primary.stop("immediate")
        self.sleep(self.random.uniform(0.5, 3))
        self.failover.primary.start()
        connection.close()

    def hold_transaction(self):
        """Lock running tasks and a run in a transaction, and wait for other tasks to finish."""
        done = TaskExecution.objects.filter(state="SUCCEEDED")
        self.enqueue(100)
        with transaction.atomic():
            rows = TaskExecution.objects.select_for_update(skip_locked=True).order_by("pk")
            list(rows.filter(state="RUNNING", limit_key=None)[:20])
            list(rows.filter(state="WAITING", root=None)[:1])
            for _ in range(3):
                self._wait_for_progress(done)
            self.sleep(1)

    def _wait_for_progress(self, done):
        before = done.count()
        wait_until(lambda: done.count() > before or self.is_queue_empty())

    def is_queue_empty(self):
        ready = TaskExecution.objects.filter(
            state="QUEUED", hold="", name=tasks.instant.module_path
        )
        return not ready.exists()

    def refuse_logins(self):
        """Refuse one worker's logins, preferably the one that runs the exclusive task."""
        ids = [*map(get_pk, self.exclusive_results)]
        pids = TaskExecution.objects.filter(pk__in=ids).values_list("worker__pid", flat=True)
        index = int(self.workers[1].pid in pids)
        self.logins[index].refuse()
        self.sleep(LEASE + 3)
        self.logins[index].allow()

    def pause_pooler(self):
        self.pooler.pause()
        self.sleep(LEASE + 3)
        self.pooler.resume()

    def fail_over(self):
        """Promote a replica that lacks a second of commits, so that some task ids are reused."""
        self.failover.start_replica()
        enqueue_many(call(tasks.lost_in_failover.using(priority=100)) for _ in range(50))
        self.sleep(1)
        self.failover.promote_replica()
        self.enqueue(100)
        self.sleep(2)

    def corrupt_rows(self):
        with transaction.atomic():
            for column in ("input", "options", "captured", "metadata", "checkpoint", "pool"):
                self.unreadable.append(pk := get_pk(tasks.instant.enqueue()))
                TaskExecution.objects.filter(pk=pk).update(**{column: "{"})

    def suspend_worker(self):
        worker = self.random.choice(self.workers)
        worker.send(signal.SIGSTOP)
        self.sleep(LEASE / 4)
        worker.send(signal.SIGCONT)

    def suspend_past_lease(self):
        worker = self.random.choice(self.workers)
        row = Worker.objects.filter(pid=worker.pid).latest("pk")
        worker.send(signal.SIGSTOP)
        wait_until(lambda: Worker.objects.get(pk=row.pk).reclaimed)
        worker.send(signal.SIGCONT)
        wait_until(lambda: Worker.objects.filter(pid=worker.pid, pk__gt=row.pk).exists())

    def _replace_worker(self, signal_number):
        index = self.random.randrange(1, len(self.workers))
        self.workers[index].send(signal_number)
        self.workers[index].wait()
        self.workers[index] = self.start_worker(index)
        self.workers[index].ready()
