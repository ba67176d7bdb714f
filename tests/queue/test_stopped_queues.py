"""A limited task takes a slot only on a queue that workers claim from."""

import pytest

from django_ray import operations, with_options
from django_ray.models import Worker
from django_ray.utils import clock
from tests.app.tasks import echo
from tests.queue.support import claim_tasks, complete_claims

pytestmark = pytest.mark.django_db
BOTH_QUEUES = ["default", "mail"]


@pytest.mark.parametrize("limit", [{"concurrency_limit": 1}, {"rate_limit": "1/h"}])
@pytest.mark.parametrize("is_admitted", [False, True])
def test_task_on_paused_queue_holds_no_slot(limit, is_admitted):
    limited = with_options(echo, **limit)
    limited.using(queue_name="mail").enqueue()
    if is_admitted:
        assert claim_tasks() == []
    operations.pause_queue("mail")
    live = limited.enqueue()
    assert [claim.public_id for claim in claim_tasks(queues=BOTH_QUEUES)] == [live.id]
    operations.resume_queue("mail")
    assert claim_tasks(queues=BOTH_QUEUES) == []


def test_task_on_unserved_queue_holds_no_slot():
    now = clock.now_datetime()
    worker = Worker.objects.create(
        pid=1, queues=["default"], concurrency=1, lease=20, started_at=now, heartbeat_at=now
    )
    limited = with_options(echo, concurrency_limit=1)
    unserved, live = limited.using(queue_name="mail").enqueue(), limited.enqueue()
    claims = claim_tasks()
    assert [claim.public_id for claim in claims] == [live.id]
    complete_claims(*claims)
    worker.queues = None
    worker.save()
    assert [claim.public_id for claim in claim_tasks(queues=BOTH_QUEUES)] == [unserved.id]
