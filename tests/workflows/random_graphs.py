"""Seeded random graphs, and a reference interpreter that computes the expected result of each.

A driver calls `start_run(seed)`. It then calls `apply_random_operation` and `recover_run` any
number of times, under any faults, until `recover_run` returns True. Finally it calls `verify_run`.
"""

import contextlib
import hashlib
import json
import random
import time
from collections import Counter

from django.tasks import task

from django_ray import (
    child,
    current_task,
    fan_out,
    first_of,
    options,
    send_signal,
    sleep,
    step,
    wait_for_signal,
    workflow,
)
from django_ray.models import TaskAttempt, TaskExecution, WorkflowEvent, WorkflowRun
from django_ray.operations import OperationError, cancel, find_task, progress, runs
from django_ray.workflows.progress import audit

MAX_DEPTH = 2
KINDS = ["step"] * 6 + ["fan_out"] * 2 + ["child", "children", "first_of", "sleep", "signal"]
SKIPPED = object()


def compute_digest(*values):
    number = int(hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8], 16)
    return {
        "n": number,
        "even": number % 2 == 0,
        "list": [number % 97 + n for n in range(number % 5)],
    }


@task
@options(max_reclaims=1000)
def mix(label, *values, fails=False, seconds=0):
    """With `fails`, about half of all calls fail until they are retried."""
    time.sleep(seconds)
    result = compute_digest(label, *values)
    if fails and result["even"] and current_task().attempt == 1:
        raise ValueError("the first attempt fails")
    return result


@task
@options(max_reclaims=1000)
def unmix(result):
    pass


def generate_nodes(seed, depth):
    """Return each node as a dict that refers to earlier nodes by index."""
    rng, nodes = random.Random(f"{seed} {depth}"), []
    for index in range(rng.randint(1, 4) if depth else rng.randint(3, 12)):
        steps = [position for position, node in enumerate(nodes) if node["kind"] == "step"]
        kind = rng.choice(KINDS) if steps else "step"
        if (depth == MAX_DEPTH and kind.startswith("child")) or (depth and kind == "signal"):
            kind = "step"
        earlier = rng.sample(range(index), min(index, rng.randint(1, 3)))
        nodes.append(
            {
                "kind": kind,
                "inputs": earlier if kind == "first_of" or rng.random() < 0.7 else [],
                "list_of": rng.choice(steps) if kind in ("fan_out", "children") else None,
                "after": [rng.randrange(index)] if index and rng.random() < 0.2 else [],
                "when": (rng.choice(steps), rng.random() < 0.5)
                if steps and rng.random() < 0.2
                else None,
                "fails": rng.random() < 0.2,
                "compensates": rng.random() < 0.25,
                "limit": rng.choice([None, 1, 2]),
                "batch_size": rng.choice([None, None, 2]),
                "seed": rng.randrange(10**9),
            }
        )
        if kind == "first_of":
            nodes[-1] |= {"after": [], "when": None}
    return nodes


@workflow(max_reclaims=1000)
def random_graph(given, *, seed, depth=0, seconds=0, never_fails=False):
    nodes = []
    for index, spec in enumerate(generate_nodes(seed, depth)):
        inputs, kind = [nodes[position] for position in spec["inputs"]], spec["kind"]
        # A compensated container restarts at attempt 1, so two that fail would alternate forever.
        suppresses_failures = never_fails or (spec["compensates"] and kind != "step")
        step_kwargs = {"fails": spec["fails"] and not suppresses_failures, "seconds": seconds}
        child_kwargs = {
            "seed": spec["seed"],
            "depth": depth + 1,
            "seconds": seconds,
            "never_fails": suppresses_failures,
        }
        if kind == "step":
            node = step(mix, index, given, *inputs, **step_kwargs)
        elif kind == "fan_out":
            fan_out_options = {"limit": spec["limit"], "batch_size": spec["batch_size"]}
            node = fan_out(
                mix, nodes[spec["list_of"]]["list"], kwargs=step_kwargs, **fan_out_options
            ).after(inputs)
        elif kind == "child":
            node = child(random_graph, inputs, **child_kwargs)
        elif kind == "children":
            items = nodes[spec["list_of"]]["list"]
            node = fan_out(random_graph, items, kwargs=child_kwargs, limit=spec["limit"]).after(
                inputs
            )
        elif kind == "first_of":
            node = first_of(*inputs)
        else:
            node = (sleep(0.01) if kind == "sleep" else wait_for_signal(f"s{index}")).after(inputs)
        node.after([nodes[position] for position in spec["after"]]).named(f"n{index}")
        if spec["when"]:
            position, expected = spec["when"]
            (node.when if expected else node.unless)(nodes[position]["even"])
        # A signal that was compensated would have to be sent again.
        if spec["compensates"] and kind != "signal":
            node.compensate(unmix)
        nodes.append(node)
    return nodes


def compute_expected_result(given, seed, depth=0):
    values = []
    for index, spec in enumerate(generate_nodes(seed, depth)):
        inputs, kind = [values[position] for position in spec["inputs"]], spec["kind"]
        condition, expected = spec["when"] or (None, None)
        needs = [*spec["inputs"], *spec["after"], spec["list_of"], condition]
        if kind == "first_of":
            value = next((value for value in inputs if value is not SKIPPED), SKIPPED)
        elif any(values[position] is SKIPPED for position in needs if position is not None) or (
            spec["when"] and values[condition]["even"] != expected
        ):
            value = SKIPPED
        elif kind == "step":
            value = compute_digest(index, given, *inputs)
        elif kind == "fan_out":
            items, size = values[spec["list_of"]]["list"], spec["batch_size"]
            batches = (
                [items[position : position + size] for position in range(0, len(items), size)]
                if size
                else items
            )
            value = [compute_digest(batch) for batch in batches]
        elif kind == "child":
            value = compute_expected_result(inputs, spec["seed"], depth + 1)
        elif kind == "children":
            items = values[spec["list_of"]]["list"]
            value = [compute_expected_result(item, spec["seed"], depth + 1) for item in items]
        else:
            value = None if kind == "sleep" else f"value of s{index}"
        values.append(value)
    return [None if value is SKIPPED else value for value in values]


def start_run(seed, *, seconds=0):
    """Start a run whose steps each take `seconds`. All signals are sent at once, most early."""
    run = random_graph.start("given", seed=seed, seconds=seconds)
    for index, spec in enumerate(generate_nodes(seed, 0)):
        if spec["kind"] == "signal":
            send_signal(run.id, f"s{index}", f"value of s{index}")
    return run


def apply_random_operation(run_id, rng):
    """Pause, resume or cancel the run, or one of its children, or cancel one of its steps."""
    root = find_task(run_id).pk
    unfinished = TaskExecution.objects.filter(root_id=root, finished_at=None).order_by("pk")
    target = rng.choice(
        [root, rng.choice([root, *unfinished.filter(kind="run").values_list("pk", flat=True)])]
    )
    action = rng.choice([runs.pause, runs.pause, runs.resume, runs.cancel_run, None])
    with contextlib.suppress(OperationError):
        if action:
            action(target)
        elif steps := list(unfinished.values_list("pk", flat=True)):
            cancel(rng.choice(steps))


def recover_run(run_id, rng):
    """Resume or retry the run if necessary. Return whether it has succeeded."""
    run = find_task(run_id)
    descendants = TaskExecution.objects.filter(root_id=run.pk, position__gte=0).order_by("pk")
    if run.state in ("FAILED", "CANCELLED"):
        failed = list(descendants.filter(state="FAILED").values_list("pk", flat=True))
        # A retry of the whole run skips a child that was cancelled directly.
        cancelled = descendants.filter(state="CANCELLED", stop_reason="user", members__isnull=False)
        choices = [run.pk, *rng.sample(failed, min(1, len(failed)))]
        for target in [rng.choice(choices), *cancelled.values_list("pk", flat=True)]:
            with contextlib.suppress(OperationError):
                runs.retry_run(target)
    for pk in [run.pk, *descendants.filter(kind="run", paused=True).values_list("pk", flat=True)]:
        with contextlib.suppress(OperationError):
            runs.resume(pk)
    return run.state == "SUCCEEDED"


def verify_run(run_id):
    """Assert that the run has the expected result, repeated no step, and passes the audit."""
    result = random_graph.get_result(run_id)
    seed = result.kwargs["seed"]
    assert result.return_value == compute_expected_result("given", seed), (
        f"seed {seed}: unexpected result"
    )
    root = find_task(run_id).pk
    descendants = TaskExecution.objects.filter(root_id=root)
    assert not descendants.filter(finished_at=None).exists(), f"seed {seed}: a step never ended"

    run_pks = [root, *descendants.filter(kind="run").values_list("pk", flat=True)]
    events = WorkflowEvent.objects.filter(run_id__in=run_pks).order_by("pk")
    recorded = set()
    for pk, event, node in events.values_list("run_id", "event", "node"):
        if event == "started":
            recorded = {entry for entry in recorded if entry[0] != pk}
        elif event == "succeeded" and node and node.endswith("[compensate]"):
            recorded.discard((pk, node.removesuffix("[compensate]")))
        elif event == "succeeded" and node:
            assert (pk, node) not in recorded, f"seed {seed}: {node} of run {pk} succeeded twice"
            recorded.add((pk, node))
    uncompensated = descendants.filter(kind__in=["step", "item"]).exclude(plan__contains='"undo"')
    successes = TaskAttempt.objects.filter(task__in=uncompensated, ending="succeeded")
    counts = Counter(successes.values_list("task_id", flat=True))
    assert set(counts.values()) <= {1}, f"seed {seed}: a recorded step ran again"

    for stored in WorkflowRun.objects.filter(task_id__in=run_pks):
        numbers = stored.task_id, stored.attempt_number, stored.execution_generation
        audit.audit_attempt(audit.AttemptIdentity(*numbers, stored.run_id))
    members = Counter(
        descendants.filter(parent_id=root, position__isnull=False).values_list("node", "state")
    )
    published = Counter((node.key, detail.state) for node, detail in progress.overview(run_id))
    assert published == members, f"seed {seed}: the final snapshot differs from the rows"
