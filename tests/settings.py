"""Settings for the tests and for the workers that they start."""

import tempfile

import environ

env = environ.Env()

SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["*"]
DATABASES = {"default": env.db("DATABASE_URL", default="sqlite://:memory:")}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    # Workers are other processes, so the test database must be a file.
    DATABASES["default"]["TEST"] = {"NAME": tempfile.mktemp(".sqlite3", "django-ray-")}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_ray",
    "tests.app",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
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
ROOT_URLCONF = "tests.urls"
STATIC_URL = "/static/"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
TIME_ZONE = "UTC"
TASKS = {
    "default": {"BACKEND": "django_ray.backends.RayTaskBackend", "QUEUES": []},
    "narrow": {"BACKEND": "django_ray.backends.RayTaskBackend", "QUEUES": ["default", "mail"]},
}

# How a test changes the settings of a process that it starts.
globals().update(env.json("TEST_SETTINGS", default={}))
