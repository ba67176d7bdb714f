"""Configured by the environment, or by a `.env` file beside manage.py."""

from pathlib import Path

import environ
from dotenv import load_dotenv

BASE_DIR = Path(__file__).resolve().parents[1]
# django-environ's own reader keeps a trailing comment, or else cuts a secret at any "#".
load_dotenv(BASE_DIR / ".env", encoding="utf-8-sig", interpolate=False)
env = environ.Env()

DEBUG = env.bool("DEBUG", default=True)
SECRET_KEY = env.str("SECRET_KEY", default="only-while-debugging" if DEBUG else env.NOTSET)
ALLOWED_HOSTS = env.list("ALLOWED_HOSTS", default=["localhost", "127.0.0.1", "[::1]"])

DATABASES = {"default": env.db("DATABASE_URL", default="sqlite://")}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    if "DATABASE_URL" not in env:
        DATABASES["default"]["NAME"] = BASE_DIR / "db.sqlite3"
    # Pages can read while a worker writes, and writers wait for the lock instead of failing.
    DATABASES["default"]["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
    }

TASKS = {"default": {"BACKEND": "django_ray.backends.RayTaskBackend", "QUEUES": []}}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_ray",
    "example_project.texts",
    "example_project.pipeline",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
ROOT_URLCONF = "example_project.urls"
WSGI_APPLICATION = "example_project.wsgi.application"
TIME_ZONE = env.str("TIME_ZONE", default="UTC")
STATIC_URL = "/static/"
STATIC_ROOT = env.str("STATIC_ROOT", default=str(BASE_DIR / "build/static"))
MEDIA_ROOT = env.str("MEDIA_ROOT", default=str(BASE_DIR / "media"))

# Visitors may name any file in this directory, and no other.
TEXTS_ROOT = Path(env.str("TEXTS_ROOT", default=str(BASE_DIR / "docs/concepts")))
TEXTS_MAX_BYTES = env.int("TEXTS_MAX_BYTES", default=50 * 2**20)
