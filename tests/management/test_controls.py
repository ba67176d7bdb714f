import socket
from datetime import timedelta

import pytest

from django_ray import AdmissionRejected, operations
from django_ray.models import Worker
from django_ray.testing import drain
from django_ray.utils import clock
from tests.app.tasks import echo, fail
from tests.management.tasks import keyed, one_at_a_time


def expire_heartbeat(worker):
    Worker.objects.filter(pk=worker).update(heartbeat_at=clock.now_datetime() - timedelta(hours=1))


def test_queues_list_pause_and_resume(cli, add_worker):
    assert cli("queues", "list") == "No queue is in use.\n"
    add_worker(["mail"])
    echo.using(queue_name="mail").enqueue()
    assert cli("queues", "pause", "mail") == "paused queue mail\n"
    assert "already paused" in cli("queues", "pause", "mail")
    assert drain() == 0
    (queue,) = cli.json("queues", "list")
    assert (queue["name"], queue["paused"], queue["ready"], queue["workers"]) == (
        "mail",
        True,
        1,
        1,
    )
    assert "paused" in cli("queues", "list")
    assert cli("queues", "resume", "mail") == "resumed queue mail\n"
    assert "not paused" in cli("queues", "resume", "mail")
    assert drain() == 1


def test_schedules(cli):
    operations.save_schedule("hourly", echo, every="1h")

    def get_status():
        return next(row for row in cli.json("schedules", "list") if row["name"] == "hourly")[
            "status"
        ]

    assert "paused" in cli("schedules", "pause", "hourly")
    assert "already" in cli("schedules", "pause", "hourly")
    assert (get_status(), drain(advance="2h")) == ("paused", 0)
    assert "resumed" in cli("schedules", "resume", "hourly")
    cli("schedules", "trigger", "hourly")
    assert (get_status(), drain()) == ("active", 1)
    assert "SUCCEEDED" in cli("schedules", "list")
    assert "daily" in cli.run_failing("schedules", "trigger", "daily")


def test_locks(cli):
    first, other = keyed.enqueue("a"), keyed.enqueue("b")
    one_at_a_time.enqueue()
    limit, *keys = cli.json("locks", "list")
    assert (limit["kind"], limit["waiting"], limit["detail"]) == ("limit", 1, "1 at once")
    assert [(key["key"], key["holder_id"]) for key in keys] == [("a", first.id), ("b", other.id)]
    assert len(cli.json("tasks", "list", "--key", limit["key"])) == 1
    assert first.id in cli("locks", "list", "--task", "keyed")
    assert "--confirm" in cli.run_failing("locks", "purge")
    assert cli("locks", "purge", "--confirm", "--key", "a") == "freed 1 unique key\n"
    assert keyed.enqueue("a").id != first.id
    assert keyed.enqueue("b").id == other.id


def test_admission(cli, transactional_db, settings):
    assert "OFF" in cli("admission", "status")
    settings.DJANGO_RAY = {"ADMISSION": {"rate_limit": "2/1h"}}
    echo.enqueue()
    assert "1/2, 50.0%" in cli("admission", "status")
    echo.enqueue()
    with pytest.raises(AdmissionRejected):
        echo.enqueue()
    assert cli.json("admission", "status")["status"] == "SHEDDING"
    cli("admission", "reset")
    assert cli.json("admission", "status")["status"] == "ALLOWING"
    echo.enqueue()


def test_slo(cli):
    for task in (echo, echo, echo, fail):
        task.enqueue()
    drain(raise_errors=False)
    assert "250.00x" in cli("slo", "status")
    assert "50% is being met" in cli("slo", "status", "-t", 0.5)
    assert cli.json("slo", "status")["status"] == "CRITICAL"
    assert cli.json("slo", "report", "--target", 0.9) == {"1h": 2.5, "6h": 2.5, "3d": 2.5}
    assert "250.0% of monthly" in cli("slo", "report", "--period", "1h", "-t", 0.9)
    assert "--period" in cli.run_failing("slo", "report", "--period", "2h")


def test_stats(cli, add_worker):
    fail.enqueue()
    drain(raise_errors=False)
    for _ in range(3):
        echo.enqueue()
    expire_heartbeat(add_worker(claims=1))
    expected = {"ready": 2, "running": 1, "dead_letters": 1, "lease_expired": 1, "workers": 0}
    assert cli.json("stats").items() >= {**expected, "stranded_runs": 0}.items()
    assert "failing_schedules" in cli("stats")


def test_check_needs_a_current_heartbeat(cli, add_worker):
    assert "No worker" in cli.run_failing("workers", "check")
    worker = add_worker(hostname=socket.gethostname())
    assert "is alive" in cli("workers", "check")
    expire_heartbeat(worker)
    assert "not alive" in cli.run_failing("workers", "check", worker)
    assert cli.json("workers", "list")[0]["status"] == "silent"


def test_hostname_selects_all_its_workers(cli, add_worker):
    add_worker(pid=1), add_worker(pid=2), add_worker(hostname="web-2")
    assert cli("workers", "drain", "web-1").count("asked worker") == 2
    assert "already asked" in cli("workers", "drain", "web-1:2")
    commands = Worker.objects.order_by("pk").values_list("command", flat=True)
    assert list(commands) == ["drain", "drain", None]
    assert "No worker" in cli.run_failing("workers", "restart", "web-3")
