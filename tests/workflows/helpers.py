import io
import json
from contextvars import copy_context

from django.core.management import call_command

from django_ray.models import TaskExecution
from django_ray.operations import find_task, runs
from django_ray.queue import claim, complete
from django_ray.runtime.attempt import Attempt
from django_ray.runtime.environment import ExecutionEnvironment
from django_ray.testing import TEST_WORKER_ID, drain
from tests.app.models import Note
from tests.workflows import tasks


def register_graph(build_graph):
    """Register `build_graph`, and return the first argument for `tasks.flexible`."""
    name = f"graph {len(tasks.graph_builders)}"
    tasks.graph_builders[name] = build_graph
    return name


def start_graph(build_graph, workflow=tasks.flexible):
    """Start a run whose workflow function is `build_graph`."""
    return workflow.start(register_graph(build_graph))


def enqueue_uncompiled(workflow, *args):
    """Enqueue a run whose nodes a worker has yet to create."""
    return workflow.get_backend().enqueue(workflow, args, {})


def drain_and_get_value(run, **options):
    drain(**options)
    run.refresh()
    return run.return_value


def run_graph(build_graph, **options):
    return drain_and_get_value(start_graph(build_graph), **options)


def drain_and_get_row(run, **options):
    """Run everything that is due, ignoring task errors, and return the run's row."""
    drain(raise_errors=False, **options)
    return find_task(run.id)


def get_node_states(run):
    return {step.node: step.state for step in runs.run_steps(run.id).items}


def get_step_row(name):
    return TaskExecution.objects.get(node=name, position__isnull=False)


def get_notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


def claim_tasks(count=1):
    """Claim up to `count` tasks as a worker would."""
    return claim.claim_tasks(TEST_WORKER_ID, ["default"], "", claim.ClaimCapacity(count, count))


def run_attempts(claims):
    host = ExecutionEnvironment()
    host.reports_live = False
    with host.isolate_tasks(is_own_process=False):
        return [(claimed, copy_context().run(Attempt(claimed, host).run)) for claimed in claims]


def run_tasks(count=1):
    """Claim, run and complete up to `count` tasks, and return their claims."""
    claims = claim_tasks(count)
    complete.complete_claims(run_attempts(claims))
    return claims


def claim_step(name):
    """Run tasks until the step `name` is claimed, and return its claim."""
    while True:
        (claimed,) = claim_tasks()
        if TaskExecution.objects.filter(pk=claimed.id, node=name).exists():
            return [claimed]
        complete.complete_claims(run_attempts([claimed]))


def call_progress_command(name, *args):
    output = io.StringIO()
    call_command(f"django_ray_{name}_workflow_progress", *args, stdout=output, stderr=output)
    return output.getvalue()


def run_audit(*args):
    return [json.loads(line) for line in call_progress_command("audit", *args).splitlines()]
