import os
import socket
import sys
from collections import Counter

import pytest

from django_ray.conf import opentelemetry
from django_ray.models import TaskExecution
from tests.app.tasks import echo
from tests.monitoring.receiver import Receiver, get_attributes
from tests.monitoring.support import read_code_blocks
from tests.support.processes import Process, build_environment, run_manage_command
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.once, pytest.mark.django_db(transaction=True)]

STATUS_ERROR = 2
# Disable periodic export, so that only the runners' explicit flushes send telemetry.
NO_PERIODIC_EXPORT = {
    "OTEL_BSP_SCHEDULE_DELAY": "3600000",
    "OTEL_METRIC_EXPORT_INTERVAL": "3600000",
}
PRELUDE = """
from django_ray.testing import drain
from tests.app.tasks import *
from tests.monitoring.tasks import *
"""


@pytest.fixture
def receiver():
    server = Receiver()
    yield server
    server.close()


def run_script(code, env, **options):
    completed = run_manage_command(
        "shell", "--no-imports", "-c", PRELUDE + code, env=env, **options
    )
    assert completed.returncode == 0, completed.stderr
    return completed


@pytest.mark.parametrize(
    ("variables", "is_on"),
    [
        ({}, False),
        ({"SERVICE_NAME": "shop"}, False),
        ({"EXPORTER_OTLP_ENDPOINT": " "}, False),
        ({"EXPORTER_OTLP_ENDPOINT": "somewhere"}, True),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "somewhere"}, True),
        ({"TRACES_EXPORTER": "console"}, True),
        ({"TRACES_EXPORTER": "console", "SDK_DISABLED": "True"}, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "somewhere", "TRACES_EXPORTER": "None"}, False),
    ],
)
def test_tracing_is_disabled_until_exporter_is_configured(monkeypatch, variables, is_on):
    monkeypatch.setattr(os, "environ", {f"OTEL_{k}": v for k, v in variables.items()})
    assert bool(opentelemetry.get_middleware_paths()) == is_on


def test_no_context_is_captured_by_default():
    echo.enqueue()
    assert TaskExecution.objects.get().captured is None


def test_one_trace_spans_request_tasks_and_steps_on_ray(receiver, start_worker):
    env = receiver.get_environment("grpc") | NO_PERIODIC_EXPORT
    (set_up,) = read_code_blocks("how-to/monitoring.md", "python", "DjangoInstrumentor")
    request_code = """
from django.test import Client
print(Client().get("/order/", headers={"baggage": "tenant=acme"}).text)"""
    site = {"ROOT_URLCONF": "tests.monitoring.traced_site"}
    run_id = run_script(set_up + request_code, env, settings=site).stdout.strip()
    assert start_worker("--local", "--burst", "--concurrency=2", env=env).wait() == 0
    expected = {
        "GET order/": 1,
        "tests.monitoring.tasks.enqueue_another": 1,
        "tests.monitoring.tasks.traced_async": 1,
        "own work": 1,
        "own async work": 1,
        "tests.app.tasks.echo": 4,
        "tests.app.tasks.add": 1,
    }
    assert Counter(span.name for span in receiver.get_spans()) >= Counter(expected)
    assert len({span.trace_id for span in receiver.get_spans()}) == 1
    by_id = {span.span_id: span.name.rpartition(".")[2] for span in receiver.get_spans()}
    assert {(by_id.get(s.parent_span_id), by_id[s.span_id]) for s in receiver.get_spans()} >= {
        ("GET order/", "enqueue_another"),
        ("enqueue_another", "own work"),
        ("own work", "echo"),
        ("traced_async", "own async work"),
    }
    run_ids = [get_attributes(span).get("django_ray.run_id") for span in receiver.get_spans("echo")]
    assert run_ids.count(run_id) == 3
    assert TaskExecution.objects.filter(input__contains="acme").count() == 1
    assert receiver.count_attempts("succeeded") >= 7


def test_idle_runner_flushes_before_it_is_killed(receiver):
    code = """
import time
from django_ray.runtime.runner_signals import runner_idle
echo.enqueue(); drain(); runner_idle.send(None, exiting=False); time.sleep(120)"""
    command = [sys.executable, "-m", "django", "shell", "--no-imports", "-c", PRELUDE + code]
    runner = Process(
        command, build_environment(env=receiver.get_environment("grpc") | NO_PERIODIC_EXPORT)
    )
    try:
        wait_until(lambda: receiver.get_spans("echo") and receiver.count_attempts("succeeded"))
    finally:
        runner.kill()
    assert [span.name for span in receiver.get_spans()] == ["enqueue", echo.module_path]


def test_retries_snoozes_and_errors_over_http(receiver):
    code = "succeed_on.enqueue(2); snooze_once.enqueue(); leak.enqueue(); drain(raise_errors=False)"
    run_script(code, receiver.get_environment("http/protobuf"), METRICS_TOKEN="open-sesame")
    first, second = receiver.get_spans("succeed_on")
    assert first.trace_id == second.trace_id
    assert [get_attributes(span)["django_ray.attempt"] for span in (first, second)] == [1, 2]
    assert (first.status.code, second.status.code) == (STATUS_ERROR, 0)
    assert "ValueError: attempt 1" in get_attributes(first.events[0])["exception.stacktrace"]
    assert [span.status.code for span in receiver.get_spans("snooze_once")] == [0, 0]
    assert receiver.get_spans("leak")[0].status.message == "ConnectionError: refused: ********\\x00"
    assert "open-sesame" not in str(receiver.requests)
    assert [receiver.count_attempts(ending) for ending in ("succeeded", "failed", "snoozed")] == [
        2,
        2,
        1,
    ]


def test_project_provider_is_used_and_invalid_variable_fails_no_task(receiver):
    code = """
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
trace.set_tracer_provider(provider)
echo.enqueue(); drain()"""
    completed = run_script(
        code, receiver.get_environment("grpc") | {"OTEL_METRICS_EXPORTER": "otpl"}
    )
    assert '"name": "tests.app.tasks.echo"' in completed.stdout
    assert (
        completed.stderr.count("metrics are not exported: OTEL_METRICS_EXPORTER must be one of")
        == 1
    )
    assert "got 'otpl'" in completed.stderr
    assert (receiver.requests, TaskExecution.objects.get().state) == ([], "SUCCEEDED")


def test_unresponsive_collector_does_not_block_runner():
    code = """
import os
from django_ray.runtime.runner_signals import runner_idle
for _ in range(3):
    echo.enqueue(); drain(); runner_idle.send(None)
runner_idle.send(None, exiting=True)
os._exit(0)"""
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{unresponsive.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        run_script(code, env)
    assert TaskExecution.objects.filter(state="SUCCEEDED").count() == 3
