"""What an async attempt does on the event loop, and what it leaves to a thread."""

import asyncio

import pytest
from asgiref.sync import sync_to_async
from django.db import connections
from django.tasks import task
from django.utils.functional import SimpleLazyObject

from django_ray.queue import claim, complete
from django_ray.queue.snapshot import read_snapshot
from django_ray.runtime import attempt as module
from tests.app.models import Note

VALUES = {
    "small": lambda: {"status": 200},
    "large": lambda: "x" * 300_000,
    "lazy": lambda: [SimpleLazyObject(lambda: [Note.objects.count()])],
    "invalid": lambda: {1, 2},
}


@task
async def returns(kind):
    return VALUES[kind]()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("kind", "threaded", "expected"),
    [
        ("small", False, {"status": 200}),
        ("large", True, "x" * 300_000),
        ("lazy", True, [[0]]),
        ("invalid", True, None),
    ],
    ids=list(VALUES),
)
def test_only_a_result_that_may_block_goes_to_a_thread(monkeypatch, kind, threaded, expected):
    sent = []
    monkeypatch.setattr(module, "sync_to_async", lambda f: sent.append(f) or sync_to_async(f))
    host, result = module.ExecutionEnvironment(), returns.enqueue(kind)
    host.is_observed = False
    (taken,) = claim.claim_tasks(
        1, ["default"], read_snapshot().heads[0].pool, claim.ClaimCapacity(1, 1)
    )

    async def run():
        outcome = await module.Attempt(taken, host).arun()
        await sync_to_async(connections.close_all)()
        return outcome

    with host.isolate_tasks(is_own_process=False):
        complete.complete_claims([(taken, asyncio.run(run()))])
    result.refresh()
    assert bool(sent) == threaded
    if expected:
        assert result.return_value == expected
    else:
        assert result.errors[0].exception_class_path.endswith("TypeError")
