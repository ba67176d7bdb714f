import pytest

from django_ray import schedules
from tests.queue import tasks


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr(schedules, "_declared", {})
    tasks.hooks.clear()
