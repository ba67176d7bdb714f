"""Base classes of the admin views: permissions, rendering, error responses and POST actions."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.utils import quote, unquote
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import capfirst
from django.views import View

from django_ray.admin.permissions import OPERATE, VIEW_DATA
from django_ray.operations import NotFound, OperationError, OperationResult

if TYPE_CHECKING:
    from django_ray.admin.model_admins import BaseModelAdmin

PAGE_SIZE = 50
FAST_REFRESH_SECONDS = 1
SLOW_REFRESH_SECONDS = 3

#: Called as `operation(target, by=username)`.
type Operation = Callable[..., OperationResult]


class AdminView(View):
    """A page of one ModelAdmin. Templates receive the instance as `view`.

    `NotFound` from a handler becomes a 404, and any other `OperationError` a 400 page.
    """

    #: Set by `as_view(model_admin=...)`, which accepts only existing class attributes.
    model_admin: BaseModelAdmin = cast(Any, None)

    @property
    def can_view_data(self) -> bool:
        return self.request.user.has_perm(VIEW_DATA)

    @property
    def can_operate(self) -> bool:
        return self.request.user.has_perm(OPERATE)

    @property
    def username(self) -> str:
        return self.request.user.get_username()

    def has_permission(self) -> bool:
        """Return whether the user may open this view. The ModelAdmin has already checked VIEW."""
        return True

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: str) -> HttpResponseBase:
        kwargs = {name: unquote(value) for name, value in kwargs.items()}
        parameters = (*request.GET.lists(), *request.POST.lists(), ("URL", kwargs.values()))
        for name, values in parameters:
            if any("\0" in value for value in values):
                raise BadRequest(f"Parameter {name!r} must not contain a NUL character.")
        if not self.has_permission():
            raise PermissionDenied
        try:
            return super().dispatch(request, *args, **kwargs)
        except NotFound as error:
            raise Http404(str(error)) from None
        except OperationError as error:
            response = self.render("operation_error", error=error)
            response.status_code = 400
            return response

    def get_url(self, name: str, *args: int | str) -> str:
        """Return the URL of a page, such as "run_change", on the current admin site."""
        site_name = self.model_admin.admin_site.name
        return reverse(f"admin:django_ray_{name}", args=[*map(quote, args)], current_app=site_name)

    def get_route_url(self, route_name: str, *args: int | str) -> str:
        """Return the URL of a route, such as "change", of this view's ModelAdmin."""
        return self.get_url(f"{self.model_admin.opts.model_name}_{route_name}", *args)

    def render(self, template_name: str, **context: Any) -> HttpResponse:
        """Render `django_ray/<template_name>.html` with `context` and the admin's own context."""
        site, opts = self.model_admin.admin_site, self.model_admin.opts
        self.request.current_app = site.name
        defaults = {
            **site.each_context(self.request),
            "view": self,
            "request": self.request,
            "opts": opts,
            "title": capfirst(opts.verbose_name_plural),
            "list_title": capfirst(opts.verbose_name_plural),
            "list_url": self.get_route_url("changelist"),
            "action_url": self.get_route_url("act") if "act" in self.model_admin.routes else None,
        }
        if "X-Refresh" in self.request.headers:
            # Rendering messages consumes them, and a background refresh does not display them.
            defaults |= {"messages": (), "is_nav_sidebar_enabled": False}
        template = f"django_ray/{template_name}.html"
        return TemplateResponse(self.request, template, defaults | context)

    def log_action(self, object_id: str, message: str, action_flag: int) -> None:
        """Add an entry to the admin's history (`LogEntry`)."""
        model = self.model_admin.model
        LogEntry.objects.create(
            user_id=cast(Any, self.request.user.pk),
            content_type=ContentType.objects.get_for_model(model, for_concrete_model=False),
            object_id=object_id,
            object_repr=capfirst(message)[:200],
            action_flag=action_flag,
            change_message=capfirst(message),
        )


class ActionView(AdminView):
    """Applies the posted `verb` to each posted `target`, then redirects to the posted `next`."""

    http_method_names = ["post"]
    action_flag = CHANGE

    def has_permission(self) -> bool:
        return self.can_operate

    def get_operations(self) -> Mapping[str, Operation]:
        """Return the operation for each accepted `verb`."""
        raise NotImplementedError

    def parse_target(self, target: str) -> int | str:
        """Convert a posted `target` to the first argument of an operation."""
        return target

    def post(self, request: HttpRequest) -> HttpResponse:
        verb = request.POST.get("verb", "")
        if not (operation := self.get_operations().get(verb)):
            raise BadRequest(f"verb must be one of {list(self.get_operations())}, got {verb!r}.")
        if not (targets := request.POST.getlist("target")):
            messages.warning(request, "Nothing was selected, so nothing was changed.")
        results = [self._apply_operation(operation, target) for target in targets]
        for level in (messages.SUCCESS, messages.WARNING, messages.ERROR):
            if texts := [text for result_level, text in results if result_level == level]:
                suffix = f", and {len(texts) - 1} more like it" if texts[1:] else ""
                messages.add_message(request, level, f"{texts[0].rstrip('.')}{suffix}.")
        next_url = request.POST.get("next", "")
        is_local = url_has_allowed_host_and_scheme(next_url, allowed_hosts=None)
        return HttpResponseRedirect(next_url if is_local else self.get_route_url("changelist"))

    def _apply_operation(self, operation: Operation, target: str) -> tuple[int, str]:
        """Return the level and text of the message that reports the result."""
        try:
            result = operation(self.parse_target(target), by=self.username)
        except OperationError as error:
            return messages.ERROR, str(error)
        if result:
            self.log_action(target, result.message, self.action_flag)
        return messages.SUCCESS if result else messages.WARNING, result.message
