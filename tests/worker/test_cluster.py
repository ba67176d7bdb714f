"""Workers on a Ray cluster of two nodes."""

import re
import sys

import psutil
import pytest

from django_ray import call, enqueue_many, operations, with_options
from django_ray.models import Worker
from tests.app.tasks import add, echo, held
from tests.support.processes import ROOT, build_database_url, is_running
from tests.support.ray_cluster import build_worker_options
from tests.support.rows import (
    get_attempts,
    get_endings,
    get_row,
    wait_for_all,
    wait_for_finish,
    wait_for_value,
)
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.worker.isolation_tasks import allocate_when_told

pytestmark = pytest.mark.once

SECRET = "pa$$word${NOT_A_VARIABLE}"


def enqueue_with_placement(**options):
    return wait_for_value(with_options(tasks.whereabouts, **options).enqueue())


def test_placement_on_two_nodes(start_worker, cluster, settings):
    named = {"special": {"env_vars": {"FLAVOUR": "mint"}}}
    settings.DJANGO_RAY = {"RUNTIME_ENVS": named}
    options = build_worker_options(cluster, RUNTIME_ENVS=named, RUNNER_IDLE_TIMEOUT=600)
    start_worker(f"--cluster={cluster.address}", **options)
    first, rerun = enqueue_with_placement(num_gpus=1), enqueue_with_placement(num_gpus=1)
    assert first == rerun
    assert (first["node"], first["loads"]) == (cluster.gpu_node.id, 1)
    assert first["gpus"] in ("0", "1")
    for demand in ({"resources": {"licence": 1}}, {"label_selector": {"zone": "b"}}):
        assert enqueue_with_placement(**demand)["node"] == cluster.gpu_node.id
    small = enqueue_with_placement(accelerator_type="T4", num_gpus=0.5, memory="64MiB")
    assert small["node"] == cluster.gpu_node.id
    assert (
        wait_for_value(with_options(tasks.variable, runtime_env="special").enqueue("FLAVOUR"))
        == "mint"
    )
    assert wait_for_value(tasks.variable.enqueue("FLAVOUR")) is None

    # Another worker needs both GPUs, so this one's idle runners are released.
    start_worker("--cluster=auto", "--queue=big", **build_worker_options(cluster))
    both = with_options(tasks.whereabouts, num_gpus=2).using(queue_name="big").enqueue()
    assert sorted(wait_for_value(both)["gpus"].split(",")) == ["0", "1"]
    assert not is_running(first["pid"])


def test_fractional_tasks_share_gpu_and_pending_tasks_report_demand(
    start_worker, cluster, create_latch
):
    options = build_worker_options(cluster, RUNNER_IDLE_TIMEOUT=1)
    start_worker(f"--cluster={cluster.address}", "--concurrency=6", **options)
    concurrent = create_latch()
    results = enqueue_many(
        call(with_options(held, num_gpus=0.5), concurrent.path) for _ in range(5)
    )
    concurrent.wait_for_starts(4)
    pending = wait_until(lambda: list_pending_actors(cluster))
    assert (pending, len(concurrent.starts())) == ([{"GPU": 0.5}], 4)
    concurrent.open()
    wait_for_all(results)
    wait_until(lambda: not any(is_running(pid) for pid, _ in concurrent.starts()))


def list_pending_actors(cluster):
    import requests

    reply = requests.get(
        f"{cluster.job_api}/api/v0/actors?detail=1",
        headers={"Authorization": f"Bearer {cluster.access['RAY_AUTH_TOKEN']}"},
        timeout=30,
    )
    actors = reply.json()["data"]["result"]["result"]
    pending = (actor for actor in actors if actor["state"] == "PENDING_CREATION")
    return [actor["required_resources"] for actor in pending if actor["required_resources"]]


def test_ray_client_with_a_shipped_project(start_worker, cluster, create_latch):
    runtime_env = {
        "py_modules": [str(ROOT / "tests")],
        "env_vars": {"DATABASE_URL": build_database_url(), "API_SECRET": SECRET},
    }
    options = {"env": cluster.access, "RUNTIME_ENV": runtime_env, "CANCEL_GRACE": 0, "LEASE": 5}
    worker = start_worker(f"--cluster={cluster.client_address}", **options)
    assert wait_for_value(tasks.variable.enqueue("API_SECRET")) == SECRET
    assert wait_for_all(enqueue_many(call(echo, n) for n in range(2000))).count() == 2000
    cancelled, lost = create_latch(), create_latch()
    results = held.enqueue(cancelled.path), held.enqueue(lost.path)
    cancelled.wait_for_starts()
    operations.cancel(results[0].id)
    assert wait_for_finish(results[0]).state == "CANCELLED"

    ((runner, _),) = lost.wait_for_starts()
    start_worker("--sync").ready()
    assert Worker.objects.earliest("pk").session_pid is None
    worker.kill()
    lost.wait_for_starts(2)
    wait_until(lambda: not is_running(runner))
    assert SECRET not in worker.output + str(list(Worker.objects.values()))


def test_ray_client_disconnects_without_errors(start_worker, cluster):
    worker = start_worker(
        f"--cluster={cluster.client_address}", "--burst", **build_worker_options(cluster)
    )
    assert worker.wait() == 0
    assert "Traceback" not in worker.output


def test_project_missing_on_cluster_logs_one_error(start_worker, cluster, tmp_path):
    (tmp_path / "only_here.py").touch()
    result = add.enqueue(1, 2)
    options = build_worker_options(
        cluster, TASK_MODULES=["only_here"], env={"PYTHONPATH": str(tmp_path)}
    )
    worker = start_worker(f"--cluster={cluster.address}", **options)
    assert worker.wait() == 1
    assert worker.output.count("No module named 'only_here'") == 1
    assert "RUNTIME_ENV" in worker.output
    assert get_row(result).execution_generation == 0


def test_version_mismatch_on_cluster_logs_one_error(start_worker, cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import django_ray; django_ray.__version__ = '9.9'")
    options = build_worker_options(cluster, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    worker = start_worker(f"--cluster={cluster.address}", **options)
    assert worker.wait() == 1
    assert (
        len(
            re.findall(
                r"The cluster has django-ray-tasks \S+ but the worker has 9.9", worker.output
            )
        )
        == 1
    )


def test_lost_node_and_lost_head_do_not_count_as_attempts(start_worker, own_cluster, create_latch):
    own_cluster.start_head(services=False)
    node = own_cluster.add_node()
    worker = start_worker(f"--cluster={own_cluster.address}", **build_worker_options(own_cluster))
    assert wait_for_value(tasks.whereabouts.enqueue())["node"] == node.id
    running = create_latch()
    result = held.enqueue(running.path)
    running.wait_for_starts()
    node.kill()
    running.wait_for_starts(2)
    assert get_endings(result) == ["node_lost"]
    assert node.id[:12] in get_attempts(result)[0].traceback

    own_cluster.head.kill()
    worker.wait_for_output("Ray is unavailable")
    waiting = add.enqueue(1, 2)
    running.open()
    own_cluster.start_head(services=False)
    assert (wait_for_value(waiting), get_endings(waiting)) == (3, ["succeeded"])
    assert (wait_for_value(result), result.attempts, get_row(result).reclaims) == ("released", 1, 0)
    assert worker.output.count("Ray is unavailable") == 1
    assert worker.stop() == 143


@pytest.mark.skipif(sys.platform != "linux", reason="Ray watches memory only on Linux")
def test_out_of_memory_kill_is_reported_and_counted_against_largest_task(
    start_worker, create_latch
):
    memory = psutil.virtual_memory()
    threshold = 1 - (memory.available - 2000 * 2**20) / memory.total
    env = {"RAY_memory_usage_threshold": str(threshold), "RAY_min_memory_free_bytes": "-1"}
    start_worker("--local", "--concurrency=2", env=env)
    result = with_options(tasks.eats_memory, max_reclaims=0).enqueue(2500)
    assert wait_for_finish(result).reason == "reclaim_limit"
    assert get_endings(result) == ["out_of_memory"]

    growing, sleeping = create_latch(), create_latch()
    large = with_options(allocate_when_told, max_reclaims=0).enqueue(growing.path, 2500)
    growing.wait_for_starts()
    newer = with_options(held, max_reclaims=1).enqueue(sleeping.path)
    sleeping.wait_for_starts()
    growing.open()
    assert (wait_for_finish(large).reason, get_endings(large)) == (
        "reclaim_limit",
        ["out_of_memory"],
    )
    sleeping.open()
    assert (wait_for_value(newer), get_row(newer).reclaims) == ("released", 0)
