from dataclasses import FrozenInstanceError
from datetime import timedelta

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_ray import conf
from tests.support.processes import run_manage_command

pytestmark = pytest.mark.once


def get_check_messages():
    return [(message.id, message.msg) for message in checks.run_checks(tags=["django_ray"])]


@pytest.fixture
def environment(monkeypatch, settings):
    def export(**values):
        for key, value in values.items():
            monkeypatch.setenv(f"DJANGO_RAY_{key}", value)
        settings.DJANGO_RAY = getattr(settings, "DJANGO_RAY", {})

    return export


def test_defaults_are_safe_and_pass_the_checks():
    config = conf.get_config()
    assert (config.concurrency, config.async_concurrency, config.lease) == (10, 500, 20)
    assert config.retention is config.cluster is None
    assert get_check_messages() == []


def test_environment_overrides_settings(settings, environment):
    settings.DJANGO_RAY = {"CONCURRENCY": 3, "LEASE": 7, "CANCEL_GRACE": 9}
    environment(CONCURRENCY=" 5 ", LEASE="", SERVICE_PORT="tcp://kubernetes-invents-this")
    config = conf.get_config()
    assert (config.concurrency, config.lease, config.cancel_grace) == (5, 7, 9)
    assert get_check_messages() == []


def test_environment_holds_every_kind_of_value(environment):
    layers = ["tests.tasks.test_middleware.Tenant", "tests.tasks.test_middleware.Reporter"]
    environment(
        NOTIFY="Off",
        RETENTION="30d",
        POLL_INTERVAL="0.25",
        MAX_INLINE_BYTES="1 MiB",
        TASK_MIDDLEWARE=", ".join(layers),
        TASK_DEFAULTS='{"timeout": "1h30m"}',
        METRICS_TOKEN="$ecret",
    )
    config = conf.get_config()
    assert (config.notify, config.retention, config.poll_interval) == (False, 30 * 86400, 0.25)
    assert (config.max_inline_bytes, config.task_middleware) == (2**20, tuple(layers))
    assert (config.task_defaults, config.metrics_token) == ({"timeout": 5400}, "$ecret")


@pytest.mark.parametrize("given", [90, "90", "90s", "1m30s", "1.5m", "90 S", timedelta(seconds=90)])
def test_duration_formats(settings, given):
    settings.DJANGO_RAY = {"LEASE": given}
    assert conf.get_config().lease == 90


def test_milliseconds_are_not_minutes(settings):
    settings.DJANGO_RAY = {"POLL_INTERVAL": "50ms"}
    assert conf.get_config().poll_interval == 0.05


@pytest.mark.parametrize("given", ["6M", " 6 M ", "1Y6M"])
def test_unit_that_may_mean_months_is_not_parsed_as_minutes(settings, given):
    settings.DJANGO_RAY = {"RETENTION": given, "LEASE": "1H30M"}
    config, (problem,) = conf.load_config()
    assert "may mean minutes or months" in problem
    assert (config.retention, config.lease) == (None, 5400)


def test_mapping_in_the_environment_must_be_json(environment):
    environment(ADMISSION="rate_limit=5/s")
    assert conf.load_config()[1][0].startswith("DJANGO_RAY_ADMISSION: it must be JSON")


def test_settings_are_read_once_and_frozen(monkeypatch):
    config = conf.get_config()
    monkeypatch.setenv("DJANGO_RAY_CONCURRENCY", "99")
    assert conf.get_config().concurrency == 10
    with pytest.raises(FrozenInstanceError):
        config.concurrency = 99


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"CONCURENCY": 4}, "unknown key 'CONCURENCY'. Did you mean 'CONCURRENCY'?"),
        ({"lease": 4}, "Did you mean 'LEASE'?"),
        ({"CONCURRENCY": 0}, "DJANGO_RAY['CONCURRENCY']: 0 is not a whole number"),
        ({"LEASE": "long"}, "DJANGO_RAY['LEASE']: 'long' is not a duration"),
        ({"SLO_TARGET": 99.9}, "not a fraction between 0 and 1"),
        ({"POLL_INTERVAL": 2}, "must not be longer than POLL_MAX_INTERVAL"),
        ({"LISTEN_DATABASE": "defualt"}, "not in DATABASES. Did you mean 'default'?"),
        ({"PAYLOAD_STORAGE": "blobs"}, "'blobs' is not in STORAGES"),
        ({"ENCRYPTION_KEYS": ["short"]}, "ENCRYPTION_KEYS"),
        ({"QUEUE_LIMITS": {"mail": {"rate": "1/s"}}}, "mail: unknown key 'rate'"),
        ({"TASK_DEFAULTS": {"timout": 1}}, "Did you mean 'timeout'?"),
        ({"TASK_DEFAULTS": {"name": "all"}}, "name belongs to one task"),
        ({"TASK_DEFAULTS": {"runtime_env": "gpu"}}, "'gpu' is not in RUNTIME_ENVS"),
        ({"TASK_DEFAULTS": {"timeout": 1, "soft_timeout": 2}}, "must be less than timeout"),
        ({"TASK_DEFAULTS": {"on_failure": "tests.app.tasks.gone"}}, "No task is named"),
        ({"TASK_MIDDLEWARE": ["tests.app.Gone"]}, 'does not define a "Gone"'),
        ({"TASK_MIDDLEWARE": ["tests.tasks.tasks.not_a_task"]}, "is not a class"),
        ({"TASK_MIDDLEWARE": ["tests.tasks.tasks.HoldsALock"]}, "neither capture() nor around()"),
        ({"TASK_MODULES": ["nowhere.jobs"]}, "there is no module 'nowhere.jobs'"),
        (["LEASE"], "DJANGO_RAY must be a dict"),
    ],
)
def test_invalid_setting_fails_a_check(settings, given, message):
    settings.DJANGO_RAY = given
    ((identifier, text),) = get_check_messages()
    assert identifier == "django_ray.E002"
    assert message in text


def test_invalid_variable_is_named_and_never_ignored(environment):
    environment(CONCURRENCY="many", RUNTIME_ENV="{not json")
    assert [text.split(":")[0] for _, text in get_check_messages()] == [
        "DJANGO_RAY_CONCURRENCY",
        "DJANGO_RAY_RUNTIME_ENV",
    ]
    with pytest.raises(ImproperlyConfigured, match="'many'"):
        conf.get_config()


@pytest.mark.parametrize("key", ["METRICS_TOKEN", "ENCRYPTION_KEYS"])
def test_invalid_secret_is_not_repeated_in_the_message(settings, key):
    settings.DJANGO_RAY = {key: "a-secret-with-a\ttab-in-it"}
    ((_, text),) = get_check_messages()
    assert key in text
    assert "a-secret" not in text


def test_misplaced_options_fail_a_check(settings):
    backend = "django_ray.backends.RayTaskBackend"
    settings.TASKS = {"default": {"BACKEND": backend, "OPTIONS": {"CONCURRENCY": 4}}}
    assert [identifier for identifier, _ in get_check_messages()] == ["django_ray.W002"]


def test_another_database_fails_a_check(monkeypatch):
    monkeypatch.setattr(connections["default"], "vendor", "mysql")
    monkeypatch.setattr(connections["default"], "display_name", "MySQL")
    assert get_check_messages() == [
        ("django_ray.E004", "django_ray needs PostgreSQL or SQLite, but 'default' is MySQL.")
    ]


class SplittingRouter:
    def db_for_write(self, model, **hints):
        return "other" if model.__name__ == "TaskAttempt" else None


def test_router_that_splits_our_tables_fails_a_check(settings):
    settings.DATABASE_ROUTERS = [SplittingRouter()]
    assert [identifier for identifier, _ in get_check_messages()] == ["django_ray.E005"]


def test_missing_app_fails_a_check():
    # Django registers the checks of task backends when django.tasks is first imported.
    program = "import django.tasks, django.core.management as m; m.call_command('check')"
    done = run_manage_command(
        "shell", "-c", program, settings={"INSTALLED_APPS": [], "ROOT_URLCONF": None}
    )
    assert (done.returncode, "django_ray.E001" in done.stderr) == (1, True), done.stderr
