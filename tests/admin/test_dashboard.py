from django_ray import call, enqueue_many, operations
from django_ray.testing import advance_clock, drain
from tests.admin.helpers import ADMIN_URL, add_worker, get_page_text, get_script_json, post_action
from tests.app.tasks import echo, fail

DASHBOARD = f"{ADMIN_URL}/dashboard/"


def test_statistics_and_charts_reflect_attempts(admin_client):
    enqueue_many([*(call(echo, n) for n in range(9)), call(fail)])
    drain(raise_errors=False)
    echo.using(queue_name="mail").enqueue()
    advance_clock("5m")
    response = admin_client.get(DASHBOARD)

    page_text = get_page_text(response)
    assert "Ready 1 oldest 5 min" in page_text
    assert "Succeeded 9 90% in 1h" in page_text
    assert "Dead letters 1 " in page_text
    assert "Burn rate, 1h 100" in page_text
    assert "No worker serves queue mail" in page_text
    charts = get_script_json(response, "ray-charts")["charts"]
    assert round(sum(charts["throughput"]["series"][0]["values"])) == 9
    assert round(sum(charts["failures"]["series"][0]["values"])) == 1


def test_each_period_is_charted(admin_client):
    for window, seconds in {"15m": 900, "24h": 86400, "7d": 604800, "nonsense": 3600}.items():
        times = get_script_json(admin_client.get(DASHBOARD, {"window": window}), "ray-charts")[
            "times"
        ]
        assert 0.85 * seconds < times[-1] - times[0] < seconds


def test_ray_is_shown_as_workers_report_it(admin_client):
    ray = {
        "version": "2.61.0",
        "dashboard_url": "http://head:8265",
        "nodes": [{"id": "a", "alive": True}],
        "total": {"CPU": 16.0, "GPU": 2.0},
        "available": {"CPU": 11.5},
    }
    add_worker(ray=ray)
    response = admin_client.get(DASHBOARD)
    assert "4.5 of 16 reserved" in get_page_text(response)
    assert "2 of 2 reserved" in get_page_text(response)
    assert 'href="http://head:8265"' in response.content.decode()


def test_queue_is_paused_and_resumed(admin_client):
    assert "default Empty" in get_page_text(admin_client.get(f"{ADMIN_URL}/queue/"))
    echo.enqueue()
    assert "default Paused" in get_page_text(post_action(admin_client, "queue", "pause", "default"))
    assert drain() == 0
    post_action(admin_client, "queue", "resume", "default")
    assert drain() == 1


def test_worker_is_drained(admin_client):
    worker = add_worker()
    post_action(admin_client, "worker", "drain", worker.pk)
    assert "asked to drain" in get_page_text(
        admin_client.get(f"{ADMIN_URL}/worker/{worker.pk}/change/")
    )
    assert operations.list_actions().items[0].by == "admin"


def test_background_refresh_does_not_consume_messages(admin_client):
    admin_client.post(f"{ADMIN_URL}/queue/act/", {"verb": "pause", "target": "default"})
    admin_client.get(DASHBOARD, headers={"X-Refresh": "1"})
    assert "Paused queue default" in get_page_text(admin_client.get(DASHBOARD))
