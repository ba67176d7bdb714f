import subprocess
import sys
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.files import File
from django.core.management import BaseCommand, CommandError, CommandParser, call_command

from example_project.texts import tasks


class Command(BaseCommand):
    help = "Analyse text files in tasks, with a worker of its own, and print the results."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("files", nargs="+", type=Path)
        parser.add_argument("--sync", action="store_true", help="Run the tasks without Ray.")

    def handle(self, *args: Any, files: list[Path], sync: bool, **options: Any) -> None:
        for path in files:
            if not path.is_file():
                raise CommandError(f"{str(path)!r} is not a file.")
            if path.stat().st_size > settings.TEXTS_MAX_BYTES:
                raise CommandError(f"{str(path)!r} is larger than TEXTS_MAX_BYTES.")
        sys.stdout.reconfigure(errors="backslashreplace")
        call_command("migrate", verbosity=0)
        documents = []
        for path in files:
            with File(path.open("rb")) as file:
                documents.append(tasks.submit_document(path.name, file))

        worker = ["django_ray_worker", "--sync" if sync else "--local", "--burst"]
        manage = [sys.executable, settings.BASE_DIR / "manage.py"]
        if subprocess.call([*manage, *worker], stdout=sys.stderr):
            raise CommandError("The worker failed.")

        results = [tasks.analyse.get_result(document.result_id) for document in documents]
        for document, result in zip(documents, results, strict=True):
            self.stdout.write(f"\n{document.name!r}: {result.status.label}")
            self.print_result(result)
        if any(result.status != "SUCCESSFUL" for result in results):
            raise CommandError("Not every file was analysed.")

    def print_result(self, result: Any) -> None:
        if result.status == "SUCCESSFUL":
            statistics = result.return_value
            self.stdout.write(
                "  Words: {words}, distinct: {distinct}, lines: {lines}".format(**statistics)
            )
            lines_by_word = {word: lines for word, _, lines in statistics["index"]}
            for word, count in statistics["commonest"]:
                lines = ", ".join(map(str, lines_by_word[word][:8]))
                self.stdout.write(f"  {count:>7}  {word:<16} first on lines {lines}")
        elif result.errors:
            self.stdout.write(f"  {tasks.get_error_message(result)}")
