import html
import json
import re

from django.utils.html import strip_tags

from django_ray import operations
from django_ray.models import Worker
from django_ray.utils import clock

ADMIN_URL = "/admin/django_ray"
MARKUP = "<img src=x onerror=alert(1)></script>"


def get_pk(result):
    return operations.find_task(result.id).pk


def get_task_url(result):
    return f"{ADMIN_URL}/taskexecution/{get_pk(result)}/change/"


def get_page_text(response):
    """Return the visible text of the page's content area."""
    assert response.status_code == 200
    content = response.content.decode().partition('id="content-start"')[2]
    return " ".join(html.unescape(strip_tags(content)).split())


def get_script_json(response, name):
    """Return the JSON that the page embeds in the script element `name`."""
    script = re.search(rf'<script id="{name}"[^>]*>(.*?)</script>', response.content.decode())
    return json.loads(script[1])


def post_action(client, model_name, verb, *targets, **extra_fields):
    fields = {"verb": verb, "target": targets, **extra_fields}
    return client.post(f"{ADMIN_URL}/{model_name}/act/", fields, follow=True)


def add_worker(hostname="box", address="", **status):
    now = clock.now_datetime()
    return Worker.objects.create(
        hostname=hostname,
        pid=7,
        mode="local",
        address=address,
        concurrency=4,
        lease=600,
        status=json.dumps(status),
        started_at=now,
        heartbeat_at=now,
    )
