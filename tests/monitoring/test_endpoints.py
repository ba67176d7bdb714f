import re
from pathlib import Path

import pytest
import yaml
from django.db import connection
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from django_ray.models import QueuePause, TaskExecution
from django_ray.monitoring import rollups
from django_ray.operations import metrics
from django_ray.operations.prometheus import TaskCollector
from django_ray.testing import drain
from django_ray.utils import clock
from tests.app import tasks
from tests.monitoring.support import (
    DAY,
    add_attempt_count,
    add_worker,
    read_code_blocks,
    store_tasks,
)
from tests.support.processes import ROOT, run_manage_command

pytestmark = pytest.mark.django_db

METRICS, HEALTH = "/ray/metrics/", "/ray/health/"


@pytest.fixture
def scrape(client, settings):
    settings.DJANGO_RAY = {"METRICS_TOKEN": "sesame"}

    def get_samples():
        response = client.get(METRICS, headers={"Authorization": "Bearer sesame"})
        assert response.status_code == 200
        return {
            (
                sample.name.removeprefix("django_ray_"),
                *dict(sorted(sample.labels.items())).values(),
            ): sample.value
            for family in text_string_to_metric_families(response.text)
            for sample in family.samples
        }

    return get_samples


@pytest.mark.once
@pytest.mark.parametrize(
    ("token", "header", "status"),
    [
        (None, "", 401),
        (None, "Bearer ", 401),
        (None, "Bearer None", 401),
        ("sesame", "", 401),
        ("sesame", "Bearer sésame", 401),
        ("sesame", "Basic sesame", 401),
        ("sesame", "Bearer sesame", 200),
        ("sesame", "bearer  sesame ", 200),
    ],
)
def test_metrics_require_token(client, settings, token, header, status):
    settings.DJANGO_RAY = {"METRICS_TOKEN": token}
    settings.MIDDLEWARE = []
    response = client.get(METRICS, headers={"Authorization": header})
    assert response.status_code == status
    assert ("django_ray_tasks" in response.text) == (status == 200)
    assert "no-store" in response["Cache-Control"]


@pytest.mark.once
@pytest.mark.parametrize(("is_staff", "status"), [(True, 200), (False, 401)])
def test_metrics_accept_staff_user(client, django_user_model, is_staff, status):
    client.force_login(django_user_model.objects.create(username="ada", is_staff=is_staff))
    assert client.get(METRICS).status_code == status


@pytest.mark.once
def test_login_middleware_does_not_redirect_probes(client, settings, scrape):
    login = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, login]
    assert client.get(HEALTH).json() == {"status": "ok"}
    assert scrape()["slo_target",] == 0.999
    assert client.post(HEALTH).status_code == 405


def test_attempt_metrics_reflect_executed_tasks(scrape):
    tasks.nap.enqueue(0.005)
    tasks.fail.enqueue()
    drain(raise_errors=False)
    samples, nap, fail = scrape(), "tests.app.tasks.nap", "tests.app.tasks.fail"
    assert samples["attempts_total", "succeeded", "default", nap] == 1
    assert samples["attempts_total", "crashed", "default", nap] == 0
    assert samples["dead_letters_total", "default", fail] == 1
    assert samples["run_seconds_bucket", "0.004", "default", nap] == 0
    assert samples["run_seconds_bucket", "65.536", "default", nap] == 1
    assert samples["run_seconds_sum", "default", nap] >= 0.005
    assert samples["tasks", "FAILED"] == samples["queue_tasks", "default", "dead_letters"] == 1
    assert samples["slo_burn_rate", "1h"] == 500


def test_counters_never_decrease(scrape):
    def get_counters():
        return {k: v for k, v in scrape().items() if re.search("_(total|bucket|sum|count)$", k[0])}

    for number in range(1, 30):
        add_attempt_count(
            number, run=0.1 / number, wait=0.7 / number, bucket=number % 3, worker_id=1
        )
    tasks.echo.enqueue()
    drain()
    before = get_counters()
    while rollups.aggregate_attempt_counts(batch=7):
        assert get_counters() == before
    metrics.reset_worker_counts(1)
    TaskExecution.objects.all().delete()
    clock.offset += 400 * DAY
    rollups.delete_expired_rollups()
    assert get_counters() == before


def test_queue_and_worker_gauges(scrape):
    special_name = 'a "quoted\\" queue, é'
    store_tasks(3, queue_name=special_name, ago=600)
    QueuePause.objects.create(queue_name="held", paused_at=clock.now_datetime())
    add_worker(["mail"])
    add_worker(["mail"], state="DRAINING")
    add_worker(None, silent_for=60)
    samples = scrape()
    assert samples["queue_tasks", special_name, "ready"] == 3
    assert 600 <= samples["queue_oldest_ready_seconds", special_name] < 700
    assert (samples["queue_workers", special_name], samples["queue_workers", "mail"]) == (0, 1)
    assert (samples["queue_paused", "held"], samples["queue_paused", "mail"]) == (1, 0)
    assert [samples["workers", status] for status in ("idle", "draining", "silent")] == [1, 1, 1]


@pytest.mark.once
def test_collector_registers_in_project_registry_without_queries(django_assert_num_queries):
    registry = CollectorRegistry(auto_describe=True)
    with django_assert_num_queries(0):
        registry.register(TaskCollector())
    store_tasks(2)
    assert registry.get_sample_value("django_ray_tasks", {"state": "QUEUED"}) == 2


@pytest.mark.once
def test_alert_rules_and_docs_match_exported_metrics():
    families = list(TaskCollector().collect())
    names = {f.name + ("_total" if f.type == "counter" else "") for f in families}
    (group,) = yaml.safe_load(Path(ROOT, "docs/how-to/alerts.yml").read_text())["groups"]
    used_names = re.findall(r"django_ray_\w+", " ".join(rule["expr"] for rule in group["rules"]))
    assert used_names and set(used_names) <= names
    page = Path(ROOT, "docs/how-to/monitoring.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.postgres
def test_health_reconnects_after_closed_connection(client, transactional_db):
    connection.ensure_connection()
    connection.connection.close()
    assert client.get(HEALTH).status_code == 200


@pytest.mark.once
def test_health_returns_503_without_details_when_database_is_down(tmp_path):
    script = f"""from django.test import Client
r = Client().get({HEALTH!r}); print(r.status_code, r.text)"""
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "no" / "db")}
    settings = {"DATABASES": {"default": {**database, "ATOMIC_REQUESTS": True}}}
    completed = run_manage_command("shell", "--no-imports", "-c", script, settings=settings)
    assert completed.stdout == '503 {"status": "unavailable"}\n', completed.stderr


@pytest.mark.once
def test_documented_python_example_runs():
    add_attempt_count(name="shop.tasks.send_receipt", run=0.25, bucket=8)
    (example,) = read_code_blocks("how-to/monitoring.md", "python", "slo_status")
    scope = {}
    exec(example.splitlines()[0], scope)
    burn, p95, by_task, series, failed = (eval(line, scope) for line in example.splitlines()[2:])
    assert (burn, p95, len(by_task), len(series), failed) == (0, 0.25, 1, 60, 0)
