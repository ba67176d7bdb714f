"""Checks the delivery guarantees by comparing the tasks' own log with the database."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from django_ray import states
from django_ray.models import TaskAttempt, TaskExecution
from django_ray.utils import parsing

# A runner may have finished a few dispatches that are not stored yet, each with some hundreds of
# tasks.
MAX_UNRECORDED = 2000
# Seconds from a task's start until its outcome is stored, if no fault delays it.
MAX_TASK_SECONDS = 3
# On a busy machine, a task's first line may run this long after its runner has started it.
MAX_START_DELAY_SECONDS = 0.5


@dataclass
class SoakResult:
    """The violations that a soak found, and its statistics."""

    problems: list = field(default_factory=list)
    tasks: int = 0
    # Attempts that ran again because they were interrupted, or finished and were not stored.
    repeat_count: int = 0
    max_unrecorded: int = 0


def check_guarantees(expected, log_path, faults, unreadable=()):
    """Compare the log at `log_path` with the database, and return a `SoakResult`.

    `expected` maps task ids to final states. `faults` are (name, started_at, ended_at) in epoch
    time.
    """
    result = SoakResult(tasks=len(expected))
    add_problem = result.problems.append
    starts, ends = read_log(log_path)
    attempts = defaultdict(dict)
    columns = "task_id", "execution_generation", "ending", "finished_at"
    for pk, generation, *attempt in TaskAttempt.objects.values_list(*columns).iterator():
        attempts[pk][generation] = attempt

    seen = set()
    columns = "pk", "state", "execution_generation", "attempts", "result"
    for pk, state, generation, attempt_count, stored_result in TaskExecution.objects.values_list(
        *columns
    ).iterator():
        if pk not in expected:
            continue
        seen.add(pk)
        endings = [ending for ending, _ in attempts[pk].values()]
        if state != expected[pk]:
            add_problem(f"task {pk} is {state}, not {expected[pk]}: {endings}")
        elif (pk, generation) not in ends:
            add_problem(f"task {pk} is {state}, but generation {generation} never ran to its end")
        elif endings.count("succeeded") != (state == "SUCCEEDED"):
            add_problem(f"task {pk} has more than one outcome: {endings}")
        elif state == "SUCCEEDED" and stored_result != str(generation):
            add_problem(f"task {pk} at generation {generation} has the result of {stored_result}")
        elif attempt_count != sum(ending in states.COUNTED_ENDINGS for ending in endings):
            add_problem(f"task {pk} has {attempt_count} attempts counted for {endings}")
    failed = TaskExecution.objects.filter(pk__in=unreadable, state="FAILED", error__isnull=False)
    for pk in {*unreadable} - {*failed.values_list("pk", flat=True)}:
        add_problem(f"unreadable task {pk} did not fail with an error")
    for pk in expected.keys() - seen:
        add_problem(f"task {pk} is lost")

    if os.path.exists(f"{log_path}.overlap"):
        add_problem("two tasks ran at once under a concurrency limit of 1")

    # A failover loses the latest claims and outcomes, so their generations run again.
    failover_windows = [
        (fault_start - MAX_TASK_SECONDS, fault_end)
        for name, fault_start, fault_end in faults
        if name == "fail_over"
    ]
    result.problems += check_limits(starts, ends, failover_windows)
    unrecorded = Counter()
    for (pk, generation), runs in starts.items():
        if any(
            fault_start <= runs[0][1] <= fault_end for fault_start, fault_end in failover_windows
        ):
            continue
        ending, finished_at = attempts[pk].get(generation, (None, None))
        pid, started = runs[0]
        if len(runs) > 1:
            add_problem(f"generation {generation} of task {pk} started {len(runs)} times")
        elif ending is None:
            add_problem(f"generation {generation} of task {pk} ran, and has no attempt row")
        elif ending not in states.COUNTED_ENDINGS:
            result.repeat_count += 1
            causes = [
                fault_start
                for _, fault_start, fault_end in faults
                if fault_start <= finished_at.timestamp() and started <= fault_end
            ]
            if not causes:
                add_problem(f"task {pk} was repeated as {ending}, with no fault to explain it")
            elif (pk, generation) in ends:
                unrecorded[pid, causes[0]] += 1
    result.max_unrecorded = max(unrecorded.values(), default=0)
    if result.max_unrecorded > MAX_UNRECORDED:
        add_problem(f"one runner lost {result.max_unrecorded} finished tasks to one fault")
    return result


class Execution(NamedTuple):
    start: float
    end: float
    row: TaskExecution


def check_limits(starts, ends, failover_windows):
    """Yield each violation of a concurrency limit, a rate limit or an order in the tasks' log."""
    rows, by_key = TaskExecution.objects.exclude(limit_key=None).in_bulk(), defaultdict(list)
    for (pk, generation), runs in starts.items():
        start = runs[0][1]
        # A failover loses the permits and outcomes of its last moments.
        if pk in rows and not any(first <= start <= last for first, last in failover_windows):
            end = ends.get((pk, generation), start)
            by_key[rows[pk].limit_key].append(Execution(start, end, rows[pk]))
    for key, executions in by_key.items():
        executions.sort(key=lambda each: each.start)
        row = executions[0].row
        if row.concurrency_limit and (peak := count_concurrent(executions)) > row.concurrency_limit:
            yield f"{peak} tasks of {key} ran at once"
        if row.rate_limit:
            rate = parsing.parse_rate(row.rate_limit)
            if (cost := sum_cost(executions, rate.seconds - MAX_START_DELAY_SECONDS)) > rate.starts:
                yield f"tasks of {key} with a cost of {cost} started in one period"
        for earlier, later in pairwise(executions if row.ordered else ()):
            if later.row.pk < earlier.row.pk:
                yield f"ordered task {later.row.pk} started after task {earlier.row.pk}"


def count_concurrent(executions):
    """Return the most executions that were running at one time."""
    peak, running_ends = 0, []
    for each in executions:
        running_ends = [end for end in running_ends if end > each.start] + [each.end]
        peak = max(peak, len(running_ends))
    return peak


def sum_cost(executions, seconds):
    """Return the highest total rate_cost of the executions that started within `seconds`."""
    peak, window = 0, []
    for each in executions:
        window = [other for other in window if other.start > each.start - seconds] + [each]
        peak = max(peak, sum(other.row.rate_cost for other in window))
    return peak


def read_log(path):
    """Return the starts and the ends in the log, by (task id, generation)."""
    starts, ends = defaultdict(list), {}
    with open(path) as log:
        for event, pk, generation, pid, at in map(str.split, log):
            if event == "start":
                starts[int(pk), int(generation)].append((int(pid), float(at)))
            else:
                ends[int(pk), int(generation)] = float(at)
    return starts, ends
