"""The task pages."""

from collections.abc import Collection, Mapping
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from django_ray import db, operations, states
from django_ray.admin.value_display import DisplayValue, build_download, format_value
from django_ray.admin.views.base import (
    FAST_REFRESH_SECONDS,
    PAGE_SIZE,
    ActionView,
    AdminView,
    Operation,
)
from django_ray.models import TaskExecution
from django_ray.operations.base import TaskId, parse_operator_id, parse_row_number
from django_ray.queue import queries
from django_ray.states import FailureReason, Kind, State

PERIODS = {"15m": "15 minutes", "1h": "hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days"}
# Filters that have no menu: only links from other pages set them.
LINK_FILTERS = ("error_class", "worker", "schedule")
FILTERS = ("state", "queue", "task", "reason", "since", *LINK_FILTERS)
VALUE_LABELS = {"input": "Arguments", "result": "Result", "checkpoint": "Checkpoint"}
# For these kinds, the other value columns hold the workflow engine's internal state.
VISIBLE_COLUMNS_BY_KIND: dict[str | None, Collection[str]] = {
    Kind.RUN: ("input", "result"),
    **dict.fromkeys((Kind.FAN_OUT, Kind.SLEEP, Kind.SIGNAL, Kind.FIRST_OF), ("result",)),
}


class TaskListView(AdminView):
    """Lists the tasks that match FILTERS, or redirects to the task whose id is `?q=`."""

    def get(self, request: HttpRequest) -> HttpResponse:
        query = request.GET
        filters: dict[str, Any] = {name: query[name] for name in FILTERS if query.get(name)}
        if search := query.get("q", "").strip():
            try:
                task = operations.find_task(parse_operator_id(search.removeprefix("#")))
            except operations.NotFound:
                page: operations.Page[TaskExecution] = operations.Page([], None)
            else:
                return HttpResponseRedirect(self.get_route_url("change", task.pk))
        else:
            if "worker" in filters:
                filters["worker"] = parse_row_number(filters["worker"]) or -1
            page = operations.list_tasks(limit=PAGE_SIZE, cursor=query.get("cursor"), **filters)
        task_names, queue_names = operations.list_task_and_queue_names()
        menus = {
            "task": {name: name for name in task_names},
            "queue": {name: name for name in queue_names},
            "reason": dict(states.get_choices(FailureReason)),
            "since": {period: f"Last {label}" for period, label in PERIODS.items()},
        }
        for name in filters.keys() & menus.keys():
            menus[name].setdefault(filters[name], filters[name])
        return self.render(
            "tasks",
            tasks=page.items,
            cursor=page.cursor,
            search=search,
            is_filtered=bool(filters),
            states=states.get_values(State),
            menus=[(name, options.items(), filters.get(name)) for name, options in menus.items()],
            link_filters={name: filters[name] for name in LINK_FILTERS if name in filters},
        )


class TaskDetailView(AdminView):
    """Shows one task. The row of a workflow run redirects to the run's page."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        if (task := operations.find_task(parse_operator_id(key))).kind == Kind.RUN:
            return HttpResponseRedirect(self.get_url("run_change", task.pk))
        context = build_task_context(task, self.can_view_data)
        refresh = None if task.finished_at else FAST_REFRESH_SECONDS
        return self.render("task", title=f"Task {task.pk}", refresh=refresh, **context)


class TaskDownloadView(AdminView):
    """Sends a task's input, result or checkpoint as a JSON file."""

    def has_permission(self) -> bool:
        return self.can_view_data

    def get(self, request: HttpRequest, key: str, part: str) -> HttpResponse:
        if part not in VALUE_LABELS:
            raise Http404
        task = operations.find_task(parse_operator_id(key))
        task.refresh_from_db(using=db.get_alias(), fields=[part])
        return build_download(f"task-{task.pk}-{part}", *_get_stored_value(task, part))


class TaskActionView(ActionView):
    """Retries or cancels tasks. Each `target` is a public id or a row number."""

    def get_operations(self) -> Mapping[str, Operation]:
        return {"retry": operations.retry_task, "cancel": operations.cancel}

    def parse_target(self, target: str) -> TaskId:
        return parse_operator_id(target)


def build_task_context(task: TaskExecution, can_view_data: bool) -> dict[str, Any]:
    """Return the context of task.html, which run.html extends."""
    workers = operations.list_workers()
    dashboard_urls = (
        cluster.get("dashboard_url")
        for cluster in operations.list_clusters(workers)
        if task.worker_id in cluster["workers"]
    )
    wait_reason = operations.get_wait_reason(task, workers)
    if wait_reason and task.limit_key and not can_view_data:
        # The part of `limit_key` after the first space is derived from the task's arguments.
        wait_reason = wait_reason.replace(task.limit_key, task.limit_key.partition(" ")[0])
    return {
        "task": task,
        "is_claimed": task.state in states.CLAIMED_STATES,
        "can_retry": task.state in states.RETRYABLE_STATES,
        "wait_reason": wait_reason,
        "attempts": queries.get_latest_attempts(task.pk),
        "actions": operations.list_actions(task=task.pk).items,
        "ray_dashboard": next(dashboard_urls, None),
        "values": _load_values(task) if can_view_data else [],
    }


def _load_values(task: TaskExecution) -> list[tuple[str | None, str, DisplayValue]]:
    """Return (column, label, value) for each stored value. Metadata has no column to download."""
    task.refresh_from_db(using=db.get_alias(), fields=[*VALUE_LABELS, "metadata"])
    visible_columns = VISIBLE_COLUMNS_BY_KIND.get(task.kind, VALUE_LABELS)
    values: list[tuple[str | None, str, DisplayValue | None]] = [
        (name, label, format_value(*_get_stored_value(task, name), is_arguments=name == "input"))
        for name, label in VALUE_LABELS.items()
        if name in visible_columns
    ]
    values.append((None, "Metadata", format_value(task.metadata, None)))
    return [(column, label, value) for column, label, value in values if value]


def _get_stored_value(task: TaskExecution, column: str) -> tuple[str | None, str | None]:
    """Return the inline text and the payload key of `column`."""
    return getattr(task, column), getattr(task, f"{column}_payload_id")
