"""Count the words of some files in parts, and publish a report once somebody approves it."""

import json
from collections import Counter
from typing import Any

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.tasks import task

from django_ray import PermanentError, current_task, fan_out, step, wait_for_signal, workflow
from example_project.texts import words

LINES_PER_PART = 50


@workflow(deadline="7d")
def word_report(names: list[str]) -> dict[str, Any]:
    report = step(merge, fan_out(count, step(split, names), limit=50))
    approval = wait_for_signal("approval", timeout="1d", default={"ok": False}).after(report)
    published = step(publish, report).when(approval["ok"])
    return {"report": report, "published_as": published}


@task
def split(names: list[str]) -> list[str]:
    parts = []
    for done, name in enumerate(names):
        current_task().report_progress(done, len(names), message=name)
        with default_storage.open(name) as file:
            try:
                lines = words.LINE_END.split(words.decode(file.read()))
            except words.NotTextError as error:
                raise PermanentError(f"{name}: {error}") from None
        starts = range(0, len(lines), LINES_PER_PART)
        parts += ["\n".join(lines[start : start + LINES_PER_PART]) for start in starts]
    return parts


@task
def count(part: str) -> dict[str, int]:
    return Counter(words.extract_words(part))


@task
def merge(counts: list[dict[str, int]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for part in counts:
        total.update(part)
    commonest = total.most_common(words.MOST_COMMON_COUNT)
    return {"words": total.total(), "distinct": len(total), "commonest": commonest}


@task
def publish(report: dict[str, Any]) -> str:
    # A step runs again if its worker dies, so the name is fixed and the file is replaced.
    name = f"reports/{current_task().run_id}.json"
    default_storage.delete(name)
    return default_storage.save(name, ContentFile(json.dumps(report).encode()))
