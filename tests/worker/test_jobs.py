"""--job-api, against Ray's real Job API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from django.db import connection
from django.test import override_settings

from django_ray import operations, with_options
from django_ray.models import Worker
from django_ray.queue import claim
from django_ray.utils.public_ids import parse_public_id
from tests.app.tasks import add, async_nap, echo, held
from tests.support.processes import is_running
from tests.support.ray_cluster import build_worker_options
from tests.support.rows import get_endings, get_row, wait_for_finish, wait_for_value
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.workflows.tasks import nested

pytestmark = pytest.mark.once


def list_jobs(cluster, result):
    token = {"Authorization": f"Bearer {cluster.access['RAY_AUTH_TOKEN']}"}
    jobs = requests.get(f"{cluster.job_api}/api/jobs/", headers=token, timeout=30).json()
    return [job for job in jobs if result.id in (job["submission_id"] or "")]


@pytest.fixture
def forgetful_proxy(cluster):
    """The Job API, except that the reply to the first submission never arrives."""
    submissions = []

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = cluster.job_api + self.path
            reply = requests.request(self.command, url, headers=self.headers, data=body, timeout=60)
            if (self.command, self.path) == ("POST", "/api/jobs/"):
                submissions.append(json.loads(body)["submission_id"])
                if len(submissions) == 1:
                    return
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_PUT = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", submissions
        server.shutdown()


def test_jobs_succeed_time_out_crash_and_are_cancelled(start_worker, cluster, create_latch):
    env = {"RAY_ADDRESS": "http://127.0.0.1:9", "DJANGO_RAY_METRICS_TOKEN": "for-the-worker"}
    options = build_worker_options(cluster, CANCEL_GRACE=0.2, env=env)
    start_worker(f"--job-api={cluster.job_api}", **options)
    stuck, cancelled, crashing = create_latch(), create_latch(), create_latch()
    gpu = with_options(tasks.variable, num_gpus=1).enqueue("CUDA_VISIBLE_DEVICES")
    token = tasks.variable.enqueue("DJANGO_RAY_METRICS_TOKEN")
    sleeping = async_nap.enqueue(0)
    timed = with_options(tasks.holds_the_gil, timeout=0.5).enqueue(stuck.path)
    crashed = with_options(tasks.kills_itself, max_reclaims=0).enqueue(crashing.path)
    to_cancel = tasks.has_children.enqueue(cancelled.path)
    ((pid, _),) = cancelled.wait_for_starts()
    operations.cancel(to_cancel.id)

    assert (wait_for_finish(to_cancel).state, is_running(pid)) == ("CANCELLED", False)
    assert wait_for_value(gpu) in ("0", "1")
    assert wait_for_value(sleeping)
    assert wait_for_value(token) is None
    assert (wait_for_finish(timed).reason, is_running(stuck.starts()[0][0])) == ("timeout", False)
    assert (wait_for_finish(crashed).reason, get_endings(crashed)) == ("reclaim_limit", ["crashed"])
    (job,) = list_jobs(cluster, sleeping)
    assert job["entrypoint"].split()[-3:] == [*map(str, parse_public_id(sleeping.id)), "1"]
    if password := connection.settings_dict["PASSWORD"]:
        assert password not in json.dumps(job)


def test_job_survives_deploy_and_crash_and_is_adopted(start_worker, cluster, create_latch):
    def start():
        return start_worker(
            f"--job-api={cluster.job_api}", **build_worker_options(cluster, LEASE=3)
        )

    def is_owned_by(worker):
        return Worker.objects.get(pk=get_row(result).worker_id).pid == worker.pid

    first, running = start(), create_latch()
    result = held.enqueue(running.path)
    running.wait_for_starts()
    assert first.stop() == 143
    assert get_row(result).state == "RUNNING"
    second = start()
    wait_until(lambda: is_owned_by(second))
    third = start().ready()
    second.kill()
    wait_until(lambda: is_owned_by(third))
    third.kill()
    # With no worker at all, the job still stores its outcome.
    running.open()
    assert (wait_for_value(result), get_row(result).execution_generation) == ("released", 1)
    assert len(running.starts()) == len(list_jobs(cluster, result)) == 1


def test_dropped_response_creates_no_duplicate_job(start_worker, cluster, forgetful_proxy):
    url, submissions = forgetful_proxy
    worker = start_worker(f"--job-api={url}", **build_worker_options(cluster))
    result = add.enqueue(1, 2)
    assert (wait_for_value(result), get_endings(result)) == (3, ["succeeded"])
    assert len(submissions) == len(set(submissions)) == 1
    worker.wait_for_output("The Job API is back")


def test_pending_job_times_out_without_an_attempt(start_worker, cluster):
    start_worker(
        f"--job-api={cluster.job_api}", **build_worker_options(cluster, JOB_START_TIMEOUT=1)
    )
    never = with_options(echo, num_gpus=64).enqueue()
    wait_until(lambda: get_row(never).execution_generation > 1)
    assert get_endings(never) == []


def test_lost_claims_and_workflows_run_beside_a_job_that_cannot_start(start_worker, cluster):
    options = build_worker_options(cluster, TASK_MODULES=["tests.workflows.tasks"])
    worker = start_worker(f"--job-api={cluster.job_api}", **options).ready()
    with override_settings(DJANGO_RAY={"RUNTIME_ENVS": {"newer": {}}}):
        unknown = with_options(echo, runtime_env="newer").enqueue()
    run = nested.start(1)
    # As when a claim commits, and the connection breaks before its reply.
    orphaned = add.using(queue_name="unserved").enqueue(1, 2)
    claim.claim_tasks(Worker.objects.get().pk, ["unserved"], "", claim.ClaimCapacity(1, 1))
    Worker.objects.update(command="partition:0.5")

    assert (wait_for_value(orphaned), get_row(orphaned).execution_generation) == (3, 1)
    assert len(list_jobs(cluster, orphaned)) == 1
    assert wait_for_value(run) == "bottom"
    assert worker.output.count("'newer' is not in this worker's RUNTIME_ENVS") == 1
    assert (get_row(unknown).state, get_endings(unknown)) == ("QUEUED", [])


def test_project_that_jobs_cannot_load_logs_one_error(start_worker, cluster, tmp_path):
    (tmp_path / "only_here.py").touch()
    result = add.enqueue(1, 2)
    options = build_worker_options(
        cluster, TASK_MODULES=["only_here"], env={"PYTHONPATH": str(tmp_path)}
    )
    (shipped := tmp_path / "shipped").mkdir()
    (shipped / "other.py").touch()
    options["RUNTIME_ENV"]["working_dir"] = str(shipped)
    worker = start_worker(f"--job-api={cluster.job_api}", **options)
    assert worker.wait() == 1
    assert worker.output.count("No module named 'only_here'") == 1
    assert "Uploading" not in worker.output
    assert (get_row(result).state, get_endings(result)) == ("QUEUED", [])
