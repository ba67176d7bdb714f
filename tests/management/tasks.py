import os
import signal
from pathlib import Path

from django.tasks import task

from django_ray import child, fan_out, options, step, wait_for_signal, workflow
from tests.app.tasks import echo


@task
def needs_file(path):
    return Path(path).read_text()


@task
@options(max_reclaims=1)
def poison(antidote):
    if not Path(antidote).exists():
        os.kill(os.getpid(), signal.SIGKILL)


@task
@options(unique_key=lambda key, fail=False: key)
def keyed(key, fail=False):
    if fail:
        raise ValueError(key)


@task
@options(concurrency_limit=1)
def one_at_a_time():
    pass


@task
@options(num_gpus=1)
def on_a_gpu():
    pass


@workflow
def approve():
    return step(echo, wait_for_signal("approval")).named("tell")


@workflow
def read_all(paths):
    return step(echo, fan_out(needs_file, paths)).named("tell")


@workflow
def delegate():
    return child(approve).named("ask")
