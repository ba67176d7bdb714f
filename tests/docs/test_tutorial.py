"""Follow the tutorial, and the pages that continue its project, in an empty directory."""

import os
import re
import subprocess
import sys

import pytest

from tests.docs.pages import read_page
from tests.support.processes import ROOT, Process

TUTORIAL_PAGES = [
    "tutorial/getting-started",
    "tutorial/failures",
    "tutorial/controls",
    "tutorial/workflow",
]
CONTINUING_PAGES = ["tutorial/getting-started", "reference/tasks", "how-to/celery"]
DOCTEST = """
import doctest
outcome = doctest.testfile("session.txt", module_relative=False, optionflags=doctest.ELLIPSIS)
assert outcome.attempted and not outcome.failed
"""

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("pages", "worker_flag"),
    [
        pytest.param(TUTORIAL_PAGES, "--local", id="tutorial-ray", marks=pytest.mark.ray),
        pytest.param(TUTORIAL_PAGES, "--sync", id="tutorial-sync"),
        pytest.param(CONTINUING_PAGES, "--sync", id="continuing-pages"),
    ],
)
def test_examples_run_in_new_project(pages, worker_flag, tmp_path):
    env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
    env |= {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}

    def run_python(*args):
        command = [sys.executable, *args]
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout + process.stderr

    run_python("-m", "django", "startproject", "mysite", ".")
    run_python("-m", "django", "startapp", "shop")
    text = "".join(map(read_page, pages))
    files = re.findall(r"```python\n# (\S+\.py)\n(.*?)```", text, re.DOTALL)
    for session in re.findall(r"```pycon\n(.*?)```", text, re.DOTALL):
        # A --sync worker does not enforce timeouts.
        if worker_flag != "--sync" or "TaskTimeout" not in session:
            files.append(("session.txt", session))
    for name, code in files:
        with (tmp_path / name).open("a") as file:
            print(code, file=file)

    run_python("manage.py", "migrate")
    worker = Process([sys.executable, "manage.py", "django_ray_worker", worker_flag], env, tmp_path)
    try:
        worker.wait_for_output("is ready")
        run_python("manage.py", "shell", "-c", DOCTEST)
    finally:
        worker.kill()
    assert "Ran 1 test" in run_python("manage.py", "test", "shop")
    assert "count_words" in run_python("manage.py", "django_ray", "tasks", "list", "--format=json")
