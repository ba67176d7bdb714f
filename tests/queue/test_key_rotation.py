"""Under encryption, keys are HMACs under SECRET_KEY, which may be rotated."""

import pytest

from django_ray import call, enqueue_many, step, with_options, workflow
from django_ray.testing import advance_clock, drain
from tests.queue.support import claim_tasks, complete_claims, get_return_value, get_row
from tests.queue.tasks import export, reindex, sync_user

pytestmark = pytest.mark.django_db
sync_hourly = with_options(sync_user, unique_for="1h")


@workflow
def sync_in_step(user_id):
    return step(sync_hourly, user_id)


@pytest.fixture
def rotate_secret_key(settings):
    settings.DJANGO_RAY = {"ENCRYPTION_KEYS": ["key-" * 8]}

    def rotate():
        settings.SECRET_KEY_FALLBACKS = ["unrelated", settings.SECRET_KEY]
        settings.SECRET_KEY = "the-new-secret"

    return rotate


def test_unique_key_holds_across_rotation(rotate_secret_key):
    first = sync_user.enqueue(1)
    rotate_secret_key()
    duplicate, other = enqueue_many([call(sync_user, 1), call(sync_user, 2)])
    assert duplicate.id == first.id != other.id
    assert drain() == 2


def test_debounced_successor_waits_across_rotation(rotate_secret_key):
    reindex.enqueue("home", "first")
    advance_clock(11)
    (running,) = claim_tasks()
    rotate_secret_key()
    successor = reindex.enqueue("home", "second")
    assert drain(advance="1m") == 0
    complete_claims(running)
    drain(advance="1m")
    assert get_return_value(successor) == "second"


def test_limit_holds_across_rotation(rotate_secret_key):
    enqueue_many([call(export, "acme")] * 2)
    rotate_secret_key()
    enqueue_many([call(export, "acme")] * 2)
    assert len(claim_tasks()) == 2


def test_step_finds_the_holder_across_rotation(rotate_secret_key):
    sync_hourly.enqueue(1)
    drain()
    rotate_secret_key()
    run = sync_in_step.start(1)
    drain(advance="5s")
    assert get_return_value(run) == 1
    assert type(get_row(run)).objects.get(root_id=get_row(run).pk).attempts == 0


def test_free_key_moves_to_the_new_secret(rotate_secret_key, settings):
    sync_hourly.enqueue(1)
    drain(advance="2h")
    rotate_secret_key()
    second = sync_hourly.enqueue(1)
    settings.SECRET_KEY_FALLBACKS = []
    assert sync_hourly.enqueue(1).id == second.id
