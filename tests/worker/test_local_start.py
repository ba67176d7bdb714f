"""Local Ray that does not start at the first attempt."""

import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.app.tasks import add
from tests.support.rows import wait_for_value
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.once, pytest.mark.ray]


@pytest.fixture
def ray_directory():
    """A short path, because Ray creates Unix sockets under it."""
    with TemporaryDirectory(prefix="r", dir="/tmp") as directory:
        yield directory


def find_descendant(worker, name):
    for process in worker.descendants():
        with suppress(psutil.Error):
            if process.name() == name:
                return process
    return None


def get_log_directories(worker):
    return [Path(path) for path in re.findall(r"Its logs are in (\S+)", worker.output)]


def test_start_is_retried_after_rays_timeout(start_worker, ray_directory):
    result = add.enqueue(1, 2)
    worker = start_worker("--local", "--burst", env={"RAY_TMPDIR": ray_directory})
    wait_until(lambda: find_descendant(worker, "raylet")).suspend()
    assert worker.wait(timeout=150) == 0
    assert wait_for_value(result) == 3
    assert "Local Ray did not start (attempt 1 of 5)" in worker.output
    (log_directory,) = get_log_directories(worker)
    assert (log_directory / "gcs_server.out").stat().st_size > 0


def test_worker_exits_after_the_last_attempt_and_keeps_the_logs(start_worker, ray_directory):
    env = {"RAY_TMPDIR": ray_directory, "RAY_gcs_server_port_wait_time_s": "0"}
    worker = start_worker("--local", env=env)
    assert worker.wait() == 1
    assert "Local Ray did not start (attempt 5 of 5)" in worker.output
    assert [directory.is_dir() for directory in get_log_directories(worker)] == [True] * 5
