"""Django settings for the peers. Lasting connections are their fastest set-up."""

import environ

env = environ.Env()

SECRET_KEY = "only-for-benchmarks"
DATABASES = {"default": {**env.db("DATABASE_URL"), "CONN_MAX_AGE": None}}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["OPTIONS"] = {"transaction_mode": "EXCLUSIVE", "timeout": 60}

_backend = env.str("BENCHMARK_BACKEND", default="")
INSTALLED_APPS = ["tests.app", _backend.partition(".")[0]]
TASKS = {"default": {"BACKEND": _backend}}
