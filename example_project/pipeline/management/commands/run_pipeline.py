import subprocess
import sys
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.core.management import CommandError, call_command

from django_ray import send_signal
from django_ray.operations import runs
from example_project.pipeline.tasks import word_report
from example_project.texts.management.commands import demo


class Command(demo.Command):
    help = "Run the word report on text files, with workers of its own, and approve it."

    def handle(self, *args: Any, files: list[Path], sync: bool, **options: Any) -> None:
        for path in files:
            if not path.is_file() or path.stat().st_size > settings.TEXTS_MAX_BYTES:
                raise CommandError(f"{str(path)!r} is not a file of at most TEXTS_MAX_BYTES.")
        sys.stdout.reconfigure(errors="backslashreplace")
        call_command("migrate", verbosity=0)
        names = []
        for number, path in enumerate(files, 1):
            with File(path.open("rb")) as file:
                names.append(default_storage.save(f"pipeline/file-{number}.txt", file))

        run = word_report.start(names)
        self.run_worker(run, sync)
        self.stdout.write(f"\nRun {run.id} waits for approval, and no process holds it:")
        for node in runs.run_steps(run.id).items:
            if not node.fan_out_node:
                items = "{completed} of {total} parts".format(**node.items) if node.items else ""
                self.stdout.write(f"  {node.node:<10} {node.state:<10} {items}".rstrip())

        send_signal(run.id, "approval", {"ok": True})
        self.run_worker(run, sync)
        report, name = run.return_value["report"], run.return_value["published_as"]
        self.stdout.write(f"\nApproved, and published as {default_storage.path(name)}")
        self.stdout.write("  Words: {words}, distinct: {distinct}".format(**report))
        for word, count in report["commonest"]:
            self.stdout.write(f"  {count:>7}  {word}")

    def run_worker(self, run: Any, sync: bool) -> None:
        worker = ["django_ray_worker", "--sync" if sync else "--local", "--burst"]
        if subprocess.call(
            [sys.executable, settings.BASE_DIR / "manage.py", *worker], stdout=sys.stderr
        ):
            raise CommandError("The worker failed.")
        run.refresh()
        if run.status == "FAILED":
            raise CommandError(runs.inspect_run(run.id).error)
