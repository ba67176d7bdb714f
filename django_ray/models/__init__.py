"""The tables of django_ray."""

# ruff: noqa: F403
from django_ray.models.admin_proxies import *
from django_ray.models.artifact import *
from django_ray.models.audit_log import Action as Action
from django_ray.models.limits import *
from django_ray.models.metrics import *
from django_ray.models.payload import *
from django_ray.models.schedule import *
from django_ray.models.task import CancelRequest as CancelRequest
from django_ray.models.task import TaskAttempt as TaskAttempt
from django_ray.models.task import TaskExecution as TaskExecution
from django_ray.models.worker import Worker as Worker
from django_ray.models.workflow import *
