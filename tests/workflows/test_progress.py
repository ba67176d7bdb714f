import json

import pytest

from django_ray import fan_out, step, wait_for_signal
from django_ray.models import (
    TaskAttempt,
    WorkflowEvent,
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
    WorkflowSignal,
)
from django_ray.operations import NotFound, find_task, progress, runs
from django_ray.operations.deletion import purge
from django_ray.queue import complete, task_updates
from django_ray.testing import advance_clock, drain
from django_ray.workflows.progress import publishing, schema, snapshots
from django_ray.workflows.progress.publishing import publish_progress
from tests.app.tasks import echo
from tests.workflows import tasks
from tests.workflows.helpers import (
    claim_tasks,
    drain_and_get_row,
    drain_and_get_value,
    run_attempts,
    run_audit,
    run_tasks,
    start_graph,
)

pytestmark = pytest.mark.django_db


def test_running_run_shows_graph_states_and_reported_progress():
    run = tasks.squares.start(2)
    assert (progress.summary(run.id), progress.overview(run.id)) == (None, [])
    run_tasks(), run_tasks(), publish_progress()
    (claimed,) = claim_tasks()
    task_updates.save_reports([(claimed, '{"current":NaN,"message":"\\ud800"}', None)])
    assert publish_progress() == 1
    assert progress.summary(run.id)["states"] == {
        "QUEUED": 1,
        "RUNNING": 1,
        "SUCCEEDED": 1,
        "WAITING": 2,
    }
    (item,) = progress.nodes(run.id, fan_out="square", state="running").items
    assert (item.key, item.progress["message"]) == ("square[0]", "\ud800")
    assert [state for state, _ in item.events] == ["QUEUED", "RUNNING"]
    _, (node, detail), (join, _) = progress.overview(run.id)
    assert (node.needs, join.needs) == (["numbers"], ["square"])
    assert detail.item_states == {"QUEUED": 1, "RUNNING": 1}
    assert run_audit(run.id)[0]["bound_to_task_summary"]


def test_unchanged_run_is_not_published_again():
    start_graph(lambda: [fan_out(echo, [1]), wait_for_signal("go")])
    drain(), publish_progress()
    assert publish_progress() == 0


def test_growing_graph_shares_its_full_pages(monkeypatch):
    monkeypatch.setattr(schema, "NODES_PER_PAGE", 2)
    run = tasks.squares.start(4)
    publish_progress()
    before = json.loads(WorkflowManifest.objects.get().pages)
    drain()
    manifest = WorkflowManifest.objects.get()
    after = json.loads(manifest.pages)
    assert (manifest.topology_version, len(after), after[0]) == (2, 4, before[0])
    keys, cursor = [], 0
    while cursor is not None:
        page = progress.graph(run.id, cursor=cursor)
        keys, cursor = keys + [node.key for node in page.items], page.cursor
    assert keys == ["numbers", "square", "total", *(f"square[{n}]" for n in range(4))]
    first = progress.nodes(run.id, limit=5)
    rest = progress.nodes(run.id, cursor=first.cursor)
    assert ([node.key for node in first.items + rest.items], rest.cursor) == (keys, None)


def test_detail_over_limit_is_truncated_and_counts_stay_exact(monkeypatch):
    monkeypatch.setattr(schema, "MAX_DETAIL_ROWS", 6)

    def build_graph():
        later = fan_out(echo, range(5)).named("later")
        return later.after(fan_out(echo, range(3)))

    run = start_graph(build_graph)
    while run_tasks():
        publish_progress()
    summary = progress.summary(run.id)
    assert (summary["nodes"], summary["states"], summary["truncated"]) == (
        10,
        {"SUCCEEDED": 10},
        True,
    )
    assert run_audit(run.id)[0]["detail"]["states"] == {"SUCCEEDED": 6}


def test_node_keeps_only_its_recent_events():
    run = start_graph(lambda: step(echo))
    for _ in range(5):
        (claimed,) = claim_tasks()
        publish_progress()
        complete.complete_claims([(claimed, claimed.build_unstarted_outcome())])
        publish_progress()
    assert len(progress.nodes(run.id).items[0].events) == schema.MAX_RECENT_EVENTS
    assert run_audit(run.id)[0]["detail"]["truncated"] == 1


def test_retry_creates_new_snapshot_and_keeps_previous():
    tasks.failing_values.add("x")
    run = tasks.watched.start("x")
    drain_and_get_row(run)
    tasks.failing_values.clear()
    runs.retry_run(run.id)
    drain()
    assert [stored.attempt_number for stored in progress.attempts(run.id)] == [1, 2]
    assert [progress.nodes(run.id, attempt=n).items[0].state for n in (1, 2)] == [
        "FAILED",
        "SUCCEEDED",
    ]
    assert progress.summary(run.id, attempt=1)["states"] == {"FAILED": 1}
    assert (
        TaskAttempt.objects.get(task_id=find_task(run.id).pk, number=2).summary
        == find_task(run.id).summary
    )
    with pytest.raises(NotFound):
        progress.nodes(run.id, attempt=3)


@pytest.mark.parametrize("overtaken_by", [publish_progress, drain])
def test_stale_publication_changes_nothing(overtaken_by):
    run = tasks.squares.start(2)
    (group,) = snapshots.build_snapshots([find_task(run.id).pk], ended=False)
    publishing._stage_topology(group)
    run_tasks(), overtaken_by()
    before = run_audit(run.id)
    publishing._make_current_if_fresh(group)
    assert (run_audit(run.id), WorkflowManifest.objects.count()) == (before, 1)


def test_change_during_publication_is_published_next():
    run = tasks.approved.start("order")
    (group,) = snapshots.build_snapshots([find_task(run.id).pk], ended=False)
    publishing._stage_topology(group)
    complete.complete_claims(run_attempts(claim_tasks()))
    publishing._make_current_if_fresh(group)
    assert publish_progress() == 1
    assert progress.nodes(run.id).items[0].state == "SUCCEEDED"


def test_corrupt_progress_does_not_block_runs():
    damaged, sound = tasks.doubled.start(1), tasks.doubled.start(2)
    publish_progress()
    WorkflowNodeDetail.objects.filter(run__task_id=find_task(damaged.id).pk).update(payload="?")
    claims = claim_tasks(2)
    publish_progress()
    complete.complete_claims(run_attempts(claims))
    assert (drain_and_get_value(damaged), drain_and_get_value(sound)) == (2, 4)
    assert run_audit(sound.id)[0]["detail"]["states"] == {"SUCCEEDED": 1}
    assert not WorkflowRun.objects.filter(expires_at=None).exists()


def test_purge_deletes_all_workflow_records():
    run = start_graph(lambda: [fan_out(tasks.doubled, [1]), wait_for_signal("go")])
    runs.signal_run(run.id, "go"), runs.signal_run(run.id, "go")
    drain(), advance_clock("2d")
    purge("1d")
    tables = WorkflowRun, WorkflowManifest, WorkflowManifestPage, WorkflowNodeDetail
    assert not any(model.objects.exists() for model in (*tables, WorkflowEvent, WorkflowSignal))


@pytest.mark.parametrize(
    "operation",
    [
        *(getattr(progress, name) for name in progress.__all__),
        runs.inspect_run,
        runs.run_events,
        runs.run_steps,
        runs.pause,
        runs.resume,
        runs.cancel_run,
        runs.retry_run,
        pytest.param(lambda run_id: runs.retry_runs([run_id]), id="retry_runs"),
        pytest.param(lambda run_id: runs.signal_run(run_id, "approval"), id="signal_run"),
    ],
)
def test_row_number_is_accepted_only_as_an_int(operation):
    row_number = find_task(tasks.approved.start("order").id).pk
    with pytest.raises(NotFound):
        operation(str(row_number))
    operation(row_number)
