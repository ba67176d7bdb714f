"""The form that adds or edits a saved schedule."""

import json
from typing import Any

from django import forms
from django.conf import settings
from django.tasks.exceptions import InvalidTask

from django_ray.exceptions import UnknownTask
from django_ray.models import Schedule
from django_ray.operations import OperationError, OperationResult, schedules
from django_ray.payloads import codec
from django_ray.schedules.definition import MAX_CATCH_UP, MAX_NAME_LENGTH, load_task
from django_ray.tasks import registry
from django_ray.utils.task_types import AnyTask
from django_ray.values.display import describe_typed_parts

PREVIEW_ATTRS = {"data-previewed": True}


class JSONTextField(forms.CharField):
    """A textarea for JSON of `expected_type`. Empty input gives an empty value of that type."""

    def __init__(self, expected_type: type, example: str) -> None:
        self.expected_type, self.example = expected_type, example
        widget = forms.Textarea({"rows": 3, "spellcheck": "false"})
        super().__init__(required=False, widget=widget, help_text=f"JSON, such as {example}.")

    def clean(self, value: Any) -> Any:
        if not (text := super().clean(value)):
            return self.expected_type()
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise forms.ValidationError(f"This is not JSON: {error}.") from None
        if not isinstance(parsed, self.expected_type):
            raise forms.ValidationError(f"This must look like {self.example}.")
        return parsed


class ScheduleForm(forms.Form):
    """Adds a schedule, or edits `row`, whose name cannot be changed."""

    required_css_class = "required"

    name = forms.CharField(max_length=MAX_NAME_LENGTH)
    task = forms.ChoiceField()
    cron = forms.CharField(
        required=False,
        widget=forms.TextInput(PREVIEW_ATTRS),
        help_text="Minute, hour, day, month and weekday, such as 0 2 * * *.",
    )
    every = forms.CharField(
        required=False,
        widget=forms.TextInput(PREVIEW_ATTRS),
        help_text="In place of cron: an interval, such as 90s or 1h30m.",
    )
    timezone = forms.CharField(
        label="Time zone",
        required=False,
        initial=lambda: settings.TIME_ZONE,
        widget=forms.TextInput(PREVIEW_ATTRS),
    )
    args = JSONTextField(list, '[7, "weekly"]')
    kwargs = JSONTextField(dict, '{"full": true}')
    queue_name = forms.CharField(label="Queue", required=False, help_text="If empty, the task's.")
    priority = forms.IntegerField(
        required=False, min_value=-100, max_value=100, help_text="If empty, the task's."
    )
    overlap = forms.BooleanField(required=False, help_text="Fire before its last task has ended.")
    catch_up = forms.IntegerField(
        initial=1,
        min_value=0,
        max_value=MAX_CATCH_UP,
        help_text="How many missed times fire after an outage.",
    )

    def __init__(self, data: Any = None, row: Schedule | None = None) -> None:
        args, kwargs = schedules.get_schedule_arguments(row) if row else ([], {})
        arguments = {"args": args, "kwargs": kwargs}
        super().__init__(data, initial=_get_initial_data(row, arguments) if row else None)
        self.row = row
        project_tasks = (
            name for name in registry.get_all_tasks() if not name.startswith("django_ray.")
        )
        names = sorted({*project_tasks, *([row.task_name] if row else [])})
        self.fields["task"] = forms.ChoiceField(choices=[("", ""), *((n, n) for n in names)])
        self.fields["name"].disabled = row is not None
        # JSON text cannot express typed values, so saving the form must keep the stored ones.
        self._typed_arguments = {
            name: value
            for name, value in arguments.items()
            if codec.has_types(codec.dumps(value, name))
        }
        for name in self._typed_arguments:
            self.fields[name].disabled = True
            self.fields[name].help_text = "These hold typed values, so only code can change them."

    def clean_name(self) -> str:
        """Reject the name of an existing schedule when adding one."""
        name: str = self.cleaned_data["name"]
        # Saving would replace the existing schedule, which requires `change_schedule`.
        if not self.row and any(info.name == name for info in schedules.list_schedules()):
            raise forms.ValidationError("A schedule with this name exists already.")
        return name

    def save(self, by: str) -> OperationResult | None:
        """Save the schedule. Return None if it is invalid; the form then holds the errors."""
        if not self.is_valid():
            return None
        try:
            values: dict[str, Any] = {
                **self.cleaned_data,
                **self._typed_arguments,
                "task": self._get_task(),
            }
            return schedules.save_schedule(**values, by=by)
        except (OperationError, InvalidTask, UnknownTask) as error:
            self.add_error(None, str(error))
            return None

    def _get_task(self) -> AnyTask | str:
        name: str = self.cleaned_data["task"]
        if self.row and self.row.task_name == name:
            # Keep the options and backend that code saved, because the form does not show them.
            return load_task(name, self.row.options, backend=self.row.backend)
        return name


def _get_initial_data(row: Schedule, arguments: dict[str, Any]) -> dict[str, Any]:
    copied_fields = ("name", "cron", "timezone", "queue_name", "priority", "overlap", "catch_up")
    return {
        **{name: getattr(row, name) for name in copied_fields},
        "task": row.task_name,
        "every": row.every and f"{row.every:.10g}s",
        **{
            name: _format_editable_json(describe_typed_parts(value))
            for name, value in arguments.items()
        },
    }


def _format_editable_json(value: Any) -> str:
    # A lone surrogate cannot be sent to a browser, but its escape is valid JSON.
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if value else ""
