"""Run the example site, a worker and simulated traffic on a temporary database."""

import argparse
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import django
from django.core.management import call_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port.")
    parser.add_argument("--sync", action="store_true", help="Run the tasks without Ray.")
    options = parser.parse_args()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)

    with (
        tempfile.TemporaryDirectory(prefix="django-ray-") as directory,
        suppress(KeyboardInterrupt),
    ):
        os.environ.update(
            DJANGO_SETTINGS_MODULE="example_project.settings",
            DATABASE_URL=f"sqlite:///{directory}/db.sqlite3",
            MEDIA_ROOT=directory,
            # With DEBUG, Django logs two lines for each task, which would hide the login details.
            DEBUG="false",
            SECRET_KEY=secrets.token_urlsafe(40),
            DJANGO_RAY_TASK_MODULES="example_project.traffic",
        )
        django.setup()
        from example_project import traffic

        with serve_site(options.port) as address:
            call_command("migrate", verbosity=0)
            password = create_superuser("admin")
            with run_worker("--sync" if options.sync else "--local"):
                print(f"\nOpen {address}/admin/django_ray/dashboard/")
                print(f"Log in as admin with the password {password}")
                print("Press Ctrl-C to stop.\n", flush=True)
                traffic.run_forever()


def create_superuser(name: str) -> str:
    """Create a superuser called `name`, and return its random password."""
    from django.contrib.auth.models import User

    password = secrets.token_urlsafe(9)
    User.objects.create_superuser(name, password=password)
    return password


@contextmanager
def serve_site(port: int) -> Iterator[str]:
    """Serve the site on loopback from a thread, and yield its URL."""
    from django.contrib.staticfiles.handlers import StaticFilesHandler
    from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
    from django.core.wsgi import get_wsgi_application

    try:
        server = ThreadedWSGIServer(("127.0.0.1", port), WSGIRequestHandler)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}. Choose another with --port.")
    server.set_app(StaticFilesHandler(get_wsgi_application()))
    # A line for every page refresh would hide the worker's output.
    logging.getLogger("django.server").setLevel(logging.ERROR)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()


@contextmanager
def run_worker(mode: str) -> Iterator[None]:
    """Run a worker in a subprocess until the block ends."""
    flags = [mode, "--all-queues", "--concurrency=6", "--shutdown-timeout=3"]
    # In its own session, the worker gets only our signal and not the terminal's as well.
    command = [sys.executable, "-m", "django", "django_ray_worker", *flags]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


if __name__ == "__main__":
    main()
