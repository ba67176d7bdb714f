"""What an operator can ask and do: once, for code, the shell and the admin."""

from django_ray.operations.admission import admission_status, reset_admission
from django_ray.operations.base import Done, NotFound, OperationError, Page, actions, find
from django_ray.operations.details import events, inspect, summary
from django_ray.operations.findings import Finding
from django_ray.operations.health import doctor
from django_ray.operations.listings import (
    dead_letter_groups,
    dead_letters,
    list_tasks,
    task_and_queue_names,
    task_name,
)
from django_ray.operations.locks import list_locks, purge_locks
from django_ray.operations.metrics import (
    activity,
    activity_by_task,
    reset_worker_counts,
    series,
    totals,
    worker_counts,
)
from django_ray.operations.overview import stats
from django_ray.operations.purge import (
    InputPurge,
    delete_tasks,
    purge,
    purge_inputs,
    purged_inputs,
    reencrypt,
)
from django_ray.operations.queues import list_queues, pause_queue, resume_queue, why_waiting
from django_ray.operations.run_reads import find_run, inspect_run, list_runs, run_events, run_steps
from django_ray.operations.runs import (
    cancel_run,
    count_stranded,
    pause,
    repair_runs,
    resume,
    retry_run,
    retry_runs,
    signal_run,
)
from django_ray.operations.schedules import (
    delete_schedule,
    list_schedules,
    next_times,
    pause_schedule,
    resume_schedule,
    save_schedule,
    schedule_arguments,
    schedule_status,
    trigger_schedule,
)
from django_ray.operations.settings import list_settings, set_setting, validate_settings
from django_ray.operations.slo import slo_status
from django_ray.operations.tasks import (
    cancel,
    cancel_tasks,
    enqueue,
    find_dead_letter,
    purge_dead_letters,
    retry,
    retry_tasks,
)
from django_ray.operations.workers import (
    check_worker,
    clusters,
    drain_worker,
    list_workers,
    reset_worker,
    restart_worker,
)

__all__ = [
    "Done",
    "Finding",
    "InputPurge",
    "NotFound",
    "OperationError",
    "Page",
    "actions",
    "activity",
    "activity_by_task",
    "admission_status",
    "cancel",
    "cancel_run",
    "cancel_tasks",
    "check_worker",
    "clusters",
    "count_stranded",
    "dead_letter_groups",
    "dead_letters",
    "delete_schedule",
    "delete_tasks",
    "doctor",
    "drain_worker",
    "enqueue",
    "events",
    "find",
    "find_dead_letter",
    "find_run",
    "inspect",
    "inspect_run",
    "list_locks",
    "list_queues",
    "list_runs",
    "list_schedules",
    "list_settings",
    "list_tasks",
    "list_workers",
    "next_times",
    "pause",
    "pause_queue",
    "pause_schedule",
    "purge",
    "purge_dead_letters",
    "purge_inputs",
    "purge_locks",
    "purged_inputs",
    "reencrypt",
    "repair_runs",
    "reset_admission",
    "reset_worker",
    "reset_worker_counts",
    "restart_worker",
    "resume",
    "resume_queue",
    "resume_schedule",
    "retry",
    "retry_run",
    "retry_runs",
    "retry_tasks",
    "run_events",
    "run_steps",
    "save_schedule",
    "schedule_arguments",
    "schedule_status",
    "series",
    "set_setting",
    "signal_run",
    "slo_status",
    "stats",
    "summary",
    "task_and_queue_names",
    "task_name",
    "totals",
    "trigger_schedule",
    "validate_settings",
    "why_waiting",
    "worker_counts",
]
