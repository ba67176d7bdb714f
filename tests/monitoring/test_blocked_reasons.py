import json

import pytest

from django_ray import operations
from tests.app.tasks import echo
from tests.monitoring.support import add_worker

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("worker_status", "is_paused", "expected_reason", "expected_level"),
    [
        (None, False, "No worker serves queue default.", "error"),
        ({}, True, "Queue default is paused.", "warning"),
        (
            {"connected": False},
            False,
            "The workers of queue default are not connected to Ray.",
            "error",
        ),
        ({"unplaceable": {"": "no CPU"}}, False, "Ray cannot place it: no CPU.", "error"),
    ],
)
def test_task_and_health_check_report_same_reason(
    worker_status, is_paused, expected_reason, expected_level
):
    echo.enqueue()
    if worker_status is not None:
        add_worker(status=json.dumps(worker_status))
    if is_paused:
        operations.pause_queue("default")
    (task,) = operations.list_tasks(queue="default").items
    assert operations.get_wait_reason(task) == expected_reason
    (result,) = (
        result
        for result in operations.run_health_checks(thorough=False)
        if result.check == "queues"
    )
    assert result.message.endswith(expected_reason)
    assert result.level == expected_level
