"""Where and how tasks and schedules may be declared."""

import importlib
import sys
import textwrap

import pytest
from django.tasks.exceptions import InvalidTask

import django_ray
from django_ray.tasks import declarations, registry
from tests.support.processes import run_manage_command

PRELUDE = """
import functools
from django.tasks import task

def scaled(factor):
    def decorate(func):
        @functools.wraps(func)
        def wrapper(amount):
            return func(amount) * factor
        return wrapper
    return decorate

def price(amount):
    return amount
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Returns a function that writes a module of the package `tests.app` and imports it."""
    import tests.app

    monkeypatch.setattr(tests.app, "__path__", [*tests.app.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "_tasks", dict(registry._tasks))
    monkeypatch.setattr(declarations, "declared_names", dict(declarations.declared_names))

    def write(source):
        (tmp_path / "services.py").write_text(PRELUDE + textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module("tests.app.services")

    yield write
    sys.modules.pop("tests.app.services", None)


@pytest.mark.parametrize(
    "source",
    [
        "double = task(scaled(2)(price)); triple = task(scaled(3)(price))",
        "single = task(price); triple = task(scaled(3)(price))",
        "one = task(lambda: 1); two = task(lambda: 2)",
        "one = task(name='same')(scaled(2)(price)); two = task(name='same')(scaled(3)(price))",
    ],
)
def test_second_function_under_one_name_is_rejected(write_module, source):
    with pytest.raises(InvalidTask, match=r"Two functions are declared as task .* name="):
        write_module(source)


def test_wrappers_with_their_own_names_run_their_own_code(write_module, run_until_finished):
    module = write_module(
        """
        double = task(name="double")(scaled(2)(price))
        triple = task(name="triple")(scaled(3)(price))
        """
    )
    results = [module.double.enqueue(10), module.triple.enqueue(10)]
    assert [run_until_finished(result).return_value for result in results] == [20, 30]


def test_reloaded_module_replaces_its_tasks(write_module, db):
    module = write_module("double = task(scaled(2)(price))")
    stale = module.double
    importlib.reload(module)
    stale.enqueue(1)
    assert registry.resolve_task("tests.app.services.price") is module.double


@pytest.mark.parametrize("is_imported", [True, False])
def test_static_method_resolves_to_its_task(write_module, is_imported):
    module = write_module(
        """
        class Mailer:
            class Bulk:
                @staticmethod
                @task
                def send(address):
                    return address
        """
    )
    name = module.Mailer.Bulk.send.module_path
    if not is_imported:
        del sys.modules[module.__name__], registry._tasks[name]
    assert registry.resolve_task(name).call("ada") == "ada"


EARLY_APP = """
from django.apps import AppConfig
from django.tasks import task
from django_ray import {names}

@task
def clean_up(days):
    pass

@workflow
def nightly():
    return step(clean_up, 1)

schedule("early", clean_up, cron="@daily", args={args})

class Config(AppConfig):
    name = "early_app"
"""


@pytest.mark.once
@pytest.mark.parametrize(
    ("args", "command", "expected"),
    [
        (
            [7],
            "import django_ray.schedules as s; print(*s.get_declared_schedules())",
            "early\n",
        ),
        ([], "from django.core import checks; print(checks.run_checks())", "do not fit"),
    ],
    ids=["valid", "invalid"],
)
def test_public_names_work_before_models_load(tmp_path, monkeypatch, args, command, expected):
    (tmp_path / "early_app").mkdir()
    source = EARLY_APP.format(names=", ".join(django_ray.__all__), args=args)
    (tmp_path / "early_app/apps.py").write_text(source)
    (tmp_path / "early_app/__init__.py").touch()
    done = run_manage_command(
        *("shell", "-v0", "-c", command, f"--pythonpath={tmp_path}"),
        settings={"INSTALLED_APPS": ["django_ray", "early_app"], "ROOT_URLCONF": None},
    )
    assert expected in done.stdout, done.stderr
