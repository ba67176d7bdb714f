import sys
from types import ModuleType

import pytest

from django_ray import schedules
from django_ray.tasks import declarations, registry
from tests.docs.pages import get_code_blocks
from tests.management.conftest import cli  # noqa: F401
from tests.payloads.conftest import configure, s3, s3_url, small_rows, use_storage  # noqa: F401


@pytest.fixture(autouse=True)
def isolate_schedules(monkeypatch):
    """Keep the schedules that an example declares out of other tests."""
    monkeypatch.setattr(schedules, "_declared", {})


@pytest.fixture
def load_examples(monkeypatch):
    """Return a function that executes a page's Python blocks, by index or all, as one module."""
    monkeypatch.setattr(registry, "_tasks", dict(registry._tasks))
    monkeypatch.setattr(declarations, "declared_names", dict(declarations.declared_names))

    def load_module(page, *indexes):
        module = ModuleType(f"manual.{page.rpartition('/')[2]}.tasks")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        for index, source in enumerate(get_code_blocks(page, "python")):
            if index in indexes or not indexes:
                exec(source, vars(module))
        return module

    return load_module
