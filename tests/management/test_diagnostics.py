import json
import signal
import sys

import pytest

from django_ray import operations, wait_result
from django_ray.diagnostics.polling import compute_overlap_ratio
from django_ray.models import AttemptCount, Rollup, TaskAttempt, TaskExecution, Worker
from tests.app.tasks import echo, fail
from tests.management.tasks import poison
from tests.management.test_controls import expire_heartbeat
from tests.support.postgres import find_free_port
from tests.support.processes import ROOT, Process, build_environment, run_manage_command
from tests.support.waiting import wait_until

POLLING = "django_ray_benchmark_polling"
WATCH_FLAGS = ("--not-production", "--watch")


def get_nonempty_models():
    return [
        m for m in (TaskExecution, TaskAttempt, Worker, AttemptCount, Rollup) if m.objects.exists()
    ]


def test_worker_is_counted_reset_restarted_and_drained(cli, start_worker):
    worker = start_worker("--sync", LEASE=2).ready()
    for task in (echo, echo, echo, fail):
        wait_result(task.enqueue(), timeout=60)
    (row,) = cli.json("workers", "list")
    assert (row["pid"], row["succeeded"], row["failed"]) == (worker.pid, 3, 1)
    assert "75.0%" in cli("workers", "list")
    assert "reset the counts" in cli("workers", "reset", row["id"])
    assert cli.json("workers", "list")[0]["succeeded"] == 0

    assert "to restart" in cli("workers", "restart", row["id"])
    worker.wait_for_output("is ready", count=2)
    (restarted,) = cli.json("workers", "list")
    assert "to drain" in cli("workers", "drain", restarted["id"])
    assert worker.wait() == 0
    assert "already ended" in cli("workers", "drain", restarted["id"])
    assert [row["status"] for row in cli.json("workers", "list", "--all")] == ["stopped"] * 2


def test_maintain_recovers_tasks_and_runs_none(transactional_db, add_worker):
    result = echo.enqueue()
    dead = add_worker(claims=1, lease=0.01)
    expire_heartbeat(dead)
    assert run_manage_command("django_ray", "maintain", "--once").returncode == 0
    assert operations.find_task(result.id).state == "QUEUED"
    assert Worker.objects.get(pk=dead).state == "DEAD"


@pytest.mark.parametrize(
    "scenario", ["worker-kill", "network-partition", "load-spike", "task-corrupt", "slow-task"]
)
def test_chaos_is_rejected_in_production_and_without_workers(cli, add_worker, settings, scenario):
    settings.DEBUG = True
    assert "No worker is running" in cli.run_failing("chaos", scenario)
    settings.DEBUG = False
    add_worker()
    assert "--not-production" in cli.run_failing("chaos", scenario)
    assert not TaskExecution.objects.exists()
    assert Worker.objects.get().command is None


def test_chaos_on_two_workers(cli, start_worker, settings):
    workers = [start_worker("--sync", LEASE=1.5) for _ in range(2)]
    for worker in workers:
        worker.ready()

    assert "FAILED      integrity" in cli("chaos", "task-corrupt", *WATCH_FLAGS)
    assert "cannot enforce a timeout" in cli.run_failing("chaos", "slow-task", *WATCH_FLAGS)

    output = cli("chaos", "worker-kill", "--seed", "--seed-duration", 1, *WATCH_FLAGS)
    assert all(word in output for word in ("is dead", "worker_lost", "SUCCEEDED", "\nrecovered")), (
        output
    )
    killed, survivor = sorted(workers, key=lambda worker: f":{worker.pid})" not in output)
    assert killed.wait() == -signal.SIGKILL

    output = cli("chaos", "network-partition", "--secs", 1.5, *WATCH_FLAGS)
    assert all(word in output for word in ("cut 1 worker off", "is quiet", "\nrecovered")), output
    assert "Leaving the database" in survivor.output

    settings.DJANGO_RAY = {"ADMISSION": {"rate_limit": "1/1h"}}
    output = cli("chaos", "load-spike", "--rps", 5, "--duration", 1, *WATCH_FLAGS)
    assert all(word in output for word in ("accepted 1, rejected ", "errored 0", "SUCCEEDED")), (
        output
    )


def test_cluster_status_and_slow_task(cli, add_worker):
    assert "No live worker" in cli("cluster", "status")
    node = {"id": "a1", "address": "ray-head", "alive": True, "resources": {"GPU": 2}}
    ray = {"version": "2.61.0", "dashboard_url": None, "nodes": [node]}
    status = {"ray": {**ray, "total": {"GPU": 2}, "available": {"GPU": 0.5}}}
    worker_ids = {add_worker(["ml"], status=status), add_worker(["ml"], status=status)}
    assert [set(cluster["workers"]) for cluster in cli.json("cluster", "status")] == [worker_ids]
    assert "1.5 of 2 in use" in cli("cluster", "status")
    assert "sleeps 35 s with a timeout of 30 s" in cli("chaos", "slow-task", "--not-production")
    assert TaskExecution.objects.get().queue_name == "ml"


@pytest.mark.once
def test_on_ray_slow_task_times_out_and_crashing_task_is_reported_and_retried(
    cli, start_worker, tmp_path
):
    worker = start_worker("--local", "--concurrency=1").ready()
    (cluster,) = wait_until(lambda: cli.json("cluster", "status"))
    assert [node["alive"] for node in cluster["nodes"]] == [True]
    assert "CPU" in cli("cluster", "status")
    assert "FAILED      timeout" in cli("chaos", "slow-task", "--timeout", 0.2, *WATCH_FLAGS)

    result = poison.enqueue(str(tmp_path / "antidote"))
    wait_result(result, timeout=90)
    advice = "dlq retry --task tests.management.tasks.poison --reason reclaim_limit"
    assert all(text in cli("doctor") for text in ("kept crashing", advice))
    (tmp_path / "antidote").touch()
    cli(*advice.split())
    wait_until(lambda: operations.find_task(result.id).state == "SUCCEEDED")
    worker.stop()


def test_bench_reports_timings_and_deletes_its_rows(transactional_db):
    narrow = {"TASKS": {"default": {"BACKEND": "django_ray.backends.RayTaskBackend"}}}
    flags = ["--sync", "--iterations=5", "--warmup=1", "--tasks=20", "--format=json"]
    completed = run_manage_command("django_ray", "bench", *flags, settings=narrow)
    assert completed.returncode == 0, completed.stderr
    result = json.loads(completed.stdout)
    assert 0 < result["enqueue_ms"]["p50"] <= result["enqueue_ms"]["p99"]
    assert min(result["latency_ms"]["p50"], result["drain_per_second"]) > 0
    assert not get_nonempty_models()


@pytest.mark.once
def test_bench_reads_the_cluster_as_a_worker_does(transactional_db):
    job_api = {"DJANGO_RAY": {"CLUSTER": f"http://127.0.0.1:{find_free_port()}"}}
    completed = run_manage_command(
        "django_ray", "bench", "--iterations=1", "--warmup=0", settings=job_api
    )
    assert (completed.returncode, "use it with --job-api" in completed.stderr) == (1, True)


def test_bench_fails_while_a_worker_serves_all_queues(cli, add_worker):
    Worker.objects.filter(pk=add_worker()).update(queues=None)
    assert "serves all queues" in cli.run_failing("bench")


@pytest.mark.postgres
def test_polling_benchmark_compares_three_policies(transactional_db):
    other = echo.enqueue()
    quick = [
        "--idle-seconds=0.3",
        "--base-interval-seconds=0.02",
        "--enqueue-interval-seconds=0.01",
    ]
    completed = run_manage_command(
        POLLING, "--workers=2", "--tasks=4", *quick, "--json", settings={"DEBUG": True}
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    report = json.loads(completed.stdout)
    assert list(report["results"]) == ["fixed", "adaptive", "notify"]
    assert all(result["latency_p95_ms"] > 0 for result in report["results"].values())
    migration = max(path.stem for path in (ROOT / "django_ray/migrations").glob("0*.py"))
    assert report["metadata"].items() >= {"seed": 53, "migration": migration}.items()
    assert [(row.public_id, row.state) for row in TaskExecution.objects.all()] == [
        (other.id, "QUEUED")
    ]
    assert get_nonempty_models() == [TaskExecution]


@pytest.mark.postgres
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_polling_benchmark_removes_its_rows_when_interrupted(transactional_db, signal_number):
    command = [sys.executable, "-m", "django", POLLING, "--idle-seconds=0.01", "--tasks=10000"]
    process = Process(command, build_environment())
    try:
        wait_until(TaskAttempt.objects.exists)
        process.send(signal_number)
        assert process.wait() == 128 + signal_number, process.output
    finally:
        process.kill()
    assert not get_nonempty_models()


@pytest.mark.sqlite
def test_polling_benchmark_rejects_sqlite(cli):
    assert "needs PostgreSQL" in cli.run_failing(command=POLLING)


@pytest.mark.once
def test_overlap_counts_only_other_workers():
    assert compute_overlap_ratio([(0, 1), (0.01, 1), (1, 1), (1.02, 2)], window=0.025) == 0.5
