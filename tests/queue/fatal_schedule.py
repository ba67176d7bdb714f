"""A schedule whose first firing kills its worker, after the insert and before the commit."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from django.dispatch import receiver
from django.tasks import signals

from django_ray import schedule
from tests.app.tasks import echo

schedule("tick", echo, every=1, overlap=True, catch_up=100)


@receiver(signals.task_enqueued)
def die_once(**kwargs):
    with suppress(FileExistsError):
        Path(os.environ["DIE_ONCE"]).touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)
