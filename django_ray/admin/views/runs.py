"""The workflow run pages."""

import json
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse

from django_ray import operations, states
from django_ray.admin import graph_layout
from django_ray.admin.graph_layout import NodeWithDetail
from django_ray.admin.views import tasks
from django_ray.admin.views.base import (
    FAST_REFRESH_SECONDS,
    PAGE_SIZE,
    SLOW_REFRESH_SECONDS,
    AdminView,
    Operation,
)
from django_ray.operations import progress, runs
from django_ray.operations.base import (
    TaskId,
    build_page,
    parse_cursor,
    parse_operator_id,
    parse_row_number,
)
from django_ray.operations.run_queries import RUN_STATE_FILTERS
from django_ray.states import Kind, State

# A graph with more nodes is too expensive to query every FAST_REFRESH_SECONDS.
MAX_FAST_REFRESH_NODES = 1000


class RunListView(AdminView):
    """Lists runs, newest first, optionally only those in `?state=`."""

    def get(self, request: HttpRequest) -> HttpResponse:
        cursor = parse_cursor(request.GET.get("cursor"))
        page = runs.list_runs(state=request.GET.get("state"), limit=PAGE_SIZE, cursor=cursor)
        return self.render("runs", runs=page.items, cursor=page.cursor, states=RUN_STATE_FILTERS)


class RunDetailView(AdminView):
    """Shows a run with the graph and timeline of `?attempt=`, by default the latest."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        task = runs.find_run(parse_operator_id(key))
        run, attempt = runs.inspect_run(task.pk), _parse_attempt(request)
        steps = progress.overview(task.pk, attempt=attempt)
        details = sorted((detail for _, detail in steps if detail), key=graph_layout.get_start_time)
        bars, total_seconds = graph_layout.build_timeline(details[:PAGE_SIZE])
        awaited_signals = dict.fromkeys(
            node.signal
            for node, detail in steps
            if node.signal and detail and not detail.finished_at
        )
        return self.render(
            "run",
            **tasks.build_task_context(task, self.can_view_data),
            refresh=_choose_refresh_seconds(bool(task.finished_at), len(steps)),
            title=f"Run {task.pk}",
            run=run,
            attempt=attempt,
            shown_attempt=attempt or run.attempt_number,
            attempt_numbers=[snapshot.attempt_number for snapshot in progress.attempts(task.pk)],
            boxes=graph_layout.build_boxes(steps, partial(self._get_box_url, task.pk, attempt)),
            is_cleaned=bool(steps) and not details,
            bars=bars,
            total_seconds=total_seconds,
            step_count=len(details),
            signals=[] if task.finished_at else list(awaited_signals),
        )

    def _get_box_url(self, run_pk: int, attempt: int | None, group: list[NodeWithDetail]) -> str:
        node = group[0][0]
        if group[1:]:
            query = {"task": graph_layout.get_common_task(group) or ""}
        elif node.kind == Kind.FAN_OUT:
            query = {"fan_out": node.key}
        else:
            return self.get_url("taskexecution_change", node.step_id)
        query["attempt"] = str(attempt or "")
        return f"{self.get_route_url('steps', run_pk)}?{urlencode(query)}"


class StepListView(AdminView):
    """Lists the items of `?fan_out=`, or else the run's own nodes, optionally of one `?task=`."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        query = request.GET
        run, attempt = runs.find_run(parse_operator_id(key)), _parse_attempt(request)
        state, cursor = query.get("state"), parse_cursor(query.get("cursor"))
        if fan_out := query.get("fan_out"):
            page = progress.nodes(
                run.pk,
                attempt=attempt,
                state=state,
                fan_out=fan_out,
                limit=PAGE_SIZE,
                cursor=cursor,
            )
        else:
            matching = (
                detail
                for node, detail in progress.overview(run.pk, attempt=attempt)
                if detail and detail.step_id > (cursor or 0) and state in (None, "", detail.state)
                if query.get("task") in (None, "", node.task)
            )
            details = sorted(matching, key=lambda detail: detail.step_id)
            page = build_page(details, PAGE_SIZE, lambda detail: detail.step_id)
        bars, total_seconds = graph_layout.build_timeline(page.items)
        return self.render(
            "steps",
            title=f"Items of {fan_out}" if fan_out else "Steps",
            task=run,
            attempt=attempt,
            bars=bars,
            total_seconds=total_seconds,
            cursor=page.cursor,
            states=states.get_values(State),
            is_truncated=(progress.summary(run.pk, attempt=attempt) or {}).get("truncated"),
            refresh=_choose_refresh_seconds(bool(run.finished_at), run.members or 0),
        )


class RunActionView(tasks.TaskActionView):
    """Retries, cancels, pauses, resumes or signals runs."""

    def get_operations(self) -> Mapping[str, Operation]:
        return {
            **super().get_operations(),
            "pause": runs.pause,
            "resume": runs.resume,
            "signal": self._send_signal,
        }

    def _send_signal(self, run_id: TaskId, *, by: str) -> operations.OperationResult:
        data = self.request.POST
        try:
            value = json.loads(data.get("value", "").strip() or "null")
        except (ValueError, RecursionError) as error:
            message = f"No signal was sent: its value is not JSON ({error}). Text needs quotes."
            raise operations.OperationError(message) from None
        return runs.signal_run(run_id, data.get("name", ""), value, by=by)


def _parse_attempt(request: HttpRequest) -> int | None:
    if not (text := request.GET.get("attempt")):
        return None
    if not (attempt := parse_row_number(text)):
        raise operations.NotFound(f"There is no attempt {text!r}.")
    return attempt


def _choose_refresh_seconds(is_finished: bool, node_count: int) -> int | None:
    if is_finished:
        return None
    return SLOW_REFRESH_SECONDS if node_count > MAX_FAST_REFRESH_NODES else FAST_REFRESH_SECONDS
