import re
import time

from django_ray.models import AttemptCount, TaskExecution, Worker
from django_ray.states import FINAL_STATES
from django_ray.utils import clock
from tests.support.processes import ROOT

MINUTE, HOUR, DAY = 60, 3600, 86400


def set_clock(seconds_past_hour):
    """Set the clock to a fixed offset in the hour, so that no test crosses a boundary by chance."""
    clock.offset = DAY - time.time() % DAY + seconds_past_hour


def add_attempt_count(
    count=1, ending="succeeded", *, ago=0, run=0.001, wait=0, bucket=0, **columns
):
    state = {"succeeded": "SUCCEEDED", "failed": "FAILED"}.get(ending, "QUEUED")
    return AttemptCount.objects.create(
        at=clock.to_datetime(clock.now() - ago),
        ending=ending,
        bucket=bucket,
        count=count,
        run_seconds=run * count,
        wait_seconds=wait * count,
        **{"queue_name": "default", "name": "job", "state": state, **columns},
    )


def store_tasks(count, state="QUEUED", *, ago=0, **columns):
    at = clock.to_datetime(clock.now() - ago)
    columns = {"finished_at": at if state in FINAL_STATES else None, "worker_id": 1, **columns}
    TaskExecution.objects.bulk_create(
        TaskExecution(token=1, name="job", state=state, enqueued_at=at, due_at=at, **columns)
        for _ in range(count)
    )


def add_worker(queues=None, *, silent_for=0, **columns):
    heartbeat_at = clock.to_datetime(time.time() - silent_for)
    return Worker.objects.create(
        pid=1,
        queues=queues,
        concurrency=1,
        lease=20,
        started_at=heartbeat_at,
        heartbeat_at=heartbeat_at,
        **columns,
    )


def read_code_blocks(page, language, containing=""):
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [block for block in blocks if containing in block]
