"""Type aliases for Django's task classes, which are generic only in their type stubs."""

from typing import TYPE_CHECKING, Any

from django.tasks import Task, TaskResult

type AnyTask = Task[..., Any]
type AnyResult = TaskResult[..., Any]

if TYPE_CHECKING:
    GenericTask = Task
else:

    class GenericTask(Task):
        """Django's Task, which is generic only in its stubs."""

        __slots__ = ()
        __class_getitem__ = classmethod(lambda cls, parameters: cls)
