"""The schedule pages."""

import itertools
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from django.contrib import messages
from django.contrib.admin.models import ADDITION, CHANGE, DELETION
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from django_ray import db, operations
from django_ray.admin import value_display
from django_ray.admin.schedule_form import ScheduleForm
from django_ray.admin.views.base import ActionView, AdminView, Operation
from django_ray.models import Schedule
from django_ray.operations import schedules
from django_ray.schedules import get_declared_schedules, timing
from django_ray.utils import clock

NEXT_TIME_COUNT = 5
RECENT_TASK_COUNT = 10


class ScheduleListView(AdminView):
    """Lists saved schedules and those declared in code."""

    def get(self, request: HttpRequest) -> HttpResponse:
        can_add = self.model_admin.has_add_permission(request)
        return self.render("schedules", schedules=schedules.list_schedules(), can_add=can_add)


class ScheduleAddView(AdminView):
    """Shows an empty schedule form, and saves it on POST."""

    def has_permission(self) -> bool:
        return self.model_admin.has_add_permission(self.request)

    def get(self, request: HttpRequest) -> HttpResponse:
        form = ScheduleForm(request.POST or None)
        return _save_form(self, form, ADDITION) or self.render(
            "schedule", title="Add schedule", form=form, **_build_preview(request.POST)
        )

    post = get


class ScheduleDetailView(AdminView):
    """Shows one schedule, as a form if it is a saved one that the user may change."""

    def get(self, request: HttpRequest, key: str) -> HttpResponse:
        info = next((info for info in schedules.list_schedules() if info.name == key), None)
        if info is None:
            raise Http404
        can_change = info.source == "saved" and self.model_admin.has_change_permission(request)
        if request.method == "POST" and not can_change:
            raise PermissionDenied
        row = db.get_queryset(Schedule).filter(name=key).first()
        declaration = get_declared_schedules().get(key)
        source = declaration or row
        assert source
        form = ScheduleForm(request.POST or None, row) if can_change else None
        if form and (redirect := _save_form(self, form, CHANGE)):
            return redirect
        if request.POST:
            preview = _build_preview(request.POST)
        else:
            zone = declaration.timing.timezone if declaration else getattr(row, "timezone", "UTC")
            next_times = map(clock.to_seconds, schedules.next_times(key))
            preview = {"times": _format_next_times(next_times, zone)}
        is_deletable = info.source == "saved" or info.status == "retired"
        return self.render(
            "schedule",
            title=key,
            schedule=info,
            form=form,
            arguments=self.can_view_data
            and value_display.format_value(source.input, None, is_arguments=True),
            can_delete=is_deletable and self.model_admin.has_delete_permission(request),
            tasks=operations.list_tasks(schedule=key, limit=RECENT_TASK_COUNT).items,
            **preview,
        )

    post = get


class SchedulePreviewView(AdminView):
    """Renders the next times for the posted form fields. admin.js calls it as the user types."""

    def has_permission(self) -> bool:
        can_add = self.model_admin.has_add_permission(self.request)
        return can_add or self.model_admin.has_change_permission(self.request)

    def get(self, request: HttpRequest) -> HttpResponse:
        return self.render("parts/next_times", **_build_preview(request.POST))

    post = get


class ScheduleActionView(ActionView):
    """Pauses, resumes or triggers schedules."""

    def get_operations(self) -> Mapping[str, Operation]:
        return {
            "pause": schedules.pause_schedule,
            "resume": schedules.resume_schedule,
            "trigger": schedules.trigger_schedule,
        }


class ScheduleDeleteView(ActionView):
    """Deletes schedules. It requires `delete_schedule` instead of `operate`."""

    action_flag = DELETION

    def has_permission(self) -> bool:
        return self.model_admin.has_delete_permission(self.request)

    def get_operations(self) -> Mapping[str, Operation]:
        return {"delete": schedules.delete_schedule}


def _save_form(view: AdminView, form: ScheduleForm, action_flag: int) -> HttpResponse | None:
    """Save `form` and return a redirect to its schedule, or None if it is unbound or invalid."""
    if (result := form.save(by=view.username)) is None:
        return None
    name = form.cleaned_data["name"]
    if result:
        view.log_action(name, result.message, action_flag)
    messages.success(view.request, f"{result}.")
    return HttpResponseRedirect(view.get_route_url("change", name))


def _build_preview(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the context of parts/next_times.html for the timing fields in `data`."""
    try:
        parsed = timing.parse_timing(data.get("cron"), data.get("every"), data.get("timezone"))
        next_times = parsed.iterate_times(clock.now(), clock.now())
        return {"times": _format_next_times(next_times, parsed.timezone)}
    except (ValueError, OverflowError) as error:
        return {"timing_error": error}


def _format_next_times(timestamps: Iterable[float], zone: str) -> list[tuple[str, datetime]]:
    first_timestamps = itertools.islice(timestamps, NEXT_TIME_COUNT)
    times = (datetime.fromtimestamp(timestamp, ZoneInfo(zone)) for timestamp in first_timestamps)
    return [(f"{time:%a %Y-%m-%d %H:%M:%S %Z}", time) for time in times]
