import os
import re
import signal
import sys
from http.cookiejar import CookieJar
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from tests.support.processes import Process, is_running
from tests.support.waiting import wait_until


@pytest.mark.once
def test_serve_prints_valid_login_runs_tasks_and_cleans_up(tmp_path):
    command = [sys.executable, "-m", "example_project.serve", "--port=0", "--sync"]
    serve = Process(command, {**os.environ, "TMPDIR": str(tmp_path)})
    try:
        serve.wait_for_output("Ctrl-C")
        url, name, password = re.search(
            r"Open (\S+)\nLog in as (\S+) with the password (\S+)", serve.output
        ).groups()
        browser = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))
        form = browser.open(url)
        token = re.search(r'csrfmiddlewaretoken" value="(\w+)', form.read().decode())[1]
        fields = {"username": name, "password": password, "csrfmiddlewaretoken": token}
        assert browser.open(form.url, urlencode(fields).encode()).url == url
        assert b"uPlot" in browser.open(urljoin(url, "/static/django_ray/charts.js")).read()
        wait_until(lambda: re.search(rb"Succeeded <strong>[1-9]", browser.open(url).read()))

        started = serve.descendants()
        serve.send(signal.SIGINT, group=True)
        assert serve.wait() == 0
        wait_until(lambda: not any(is_running(process.pid) for process in started))
        assert list(tmp_path.glob("*/db.sqlite3")) == []
    finally:
        serve.kill()
