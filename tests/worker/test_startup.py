"""A runner loads the project as manage.py does, and proves that it is the worker's."""

import json
import subprocess
import sys

import pytest
from django.core.management import CommandError, call_command

from tests.app.models import Note
from tests.app.tasks import write_note
from tests.support.processes import ROOT, build_environment
from tests.support.ray_cluster import build_worker_options
from tests.support.rows import get_row

pytestmark = [pytest.mark.ray, pytest.mark.once]

# Like django-configurations, it installs something that the settings cannot be imported without.
MANAGE_PY = """
import builtins, os, sys
sys.path.insert(0, "lib")
builtins.IMPORTER_IS_INSTALLED = True
os.environ["DJANGO_SETTINGS_MODULE"] = "project_settings"
if __name__ == "__main__":
    from django.core.management import execute_from_command_line
    execute_from_command_line(sys.argv)
"""
SETTINGS_PY = """
from tests.settings import *
assert IMPORTER_IS_INSTALLED
DJANGO_RAY = {"TASK_MODULES": ["project_tasks"]}
"""
TASKS_PY = """
import os
from django.tasks import task

@task
def describe():
    import moto, yaml
    names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"
    return [moto.ORIGIN, yaml.ORIGIN, *map(os.environ.get, names)]
"""


def test_runner_has_the_import_path_and_setup_of_manage_py(transactional_db, tmp_path):
    (tmp_path / "lib").mkdir()
    # Ray has imported yaml before the project loads, but not moto.
    files = {f"lib/{name}.py": "ORIGIN = 'project'" for name in ("moto", "yaml")}
    files |= {"manage.py": MANAGE_PY, "project_settings.py": SETTINGS_PY}
    for name, text in (files | {"project_tasks.py": TASKS_PY}).items():
        (tmp_path / name).write_text(text)

    def run_manage_py(*arguments):
        env = build_environment(env={"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "0"})
        command = [sys.executable, "manage.py", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=150)

    def evaluate(expression):
        program = f"import json; from project_tasks import *; print(json.dumps({expression}))"
        return json.loads(run_manage_py("shell", "-v0", "-c", program))

    result_id = evaluate("describe.enqueue().id")
    run_manage_py("django_ray_worker", "--local", "--burst")
    actual = evaluate(f"describe.get_result({result_id!r}).return_value")
    assert actual == ["project", "project", "", "1"]


def test_worker_started_by_a_test_refuses_the_real_database(transactional_db):
    result = write_note.enqueue("written")
    with pytest.raises(CommandError, match=r"not the worker's|but the worker's is"):
        call_command("django_ray_worker", "--local", "--burst")
    assert (get_row(result).state, Note.objects.count()) == ("QUEUED", 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"TIME_ZONE": "Asia/Tokyo"}, "On the cluster TIME_ZONE is 'Asia/Tokyo'"),
        ({"MEDIA_ROOT": "media"}, "inside Ray's temporary copy of working_dir"),
    ],
)
def test_worker_refuses_runners_with_unsafe_settings(
    start_worker, cluster, tmp_path, changes, message
):
    (tmp_path / "empty.py").touch()
    options = build_worker_options(cluster)
    options["RUNTIME_ENV"]["working_dir"] = str(tmp_path)
    options["RUNTIME_ENV"]["env_vars"]["TEST_SETTINGS"] = json.dumps(changes)
    worker = start_worker(f"--cluster={cluster.address}", **options)
    assert worker.wait() == 1
    assert message in worker.output
