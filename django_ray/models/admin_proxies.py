"""Proxies of the task model. The admin's menu lists models, so each admin page needs one."""

from django_ray.models.task import TaskExecution

__all__ = ["Dashboard", "DeadLetter", "Queue", "Run"]


class Dashboard(TaskExecution):
    """The admin's dashboard page."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name_plural = "dashboard"


class DeadLetter(TaskExecution):
    """The admin's page of failed tasks."""

    class Meta:
        proxy = True
        default_permissions = ()


class Queue(TaskExecution):
    """The admin's page of queues."""

    class Meta:
        proxy = True
        default_permissions = ()


class Run(TaskExecution):
    """The admin's page of workflow runs."""

    class Meta:
        proxy = True
        default_permissions = ()
