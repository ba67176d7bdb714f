import json
import uuid

import pytest
from django.core.management import CommandError
from django.db import connection, transaction
from django.db.models import F, TextField, Value
from django.db.models.functions import Concat, Replace
from django.test.utils import CaptureQueriesContext

from django_ray.models import (
    TaskExecution,
    WorkflowManifest,
    WorkflowManifestPage,
    WorkflowNodeDetail,
    WorkflowRun,
)
from django_ray.operations import runs
from django_ray.testing import drain
from django_ray.workflows.progress import audit as auditing
from django_ray.workflows.progress import schema
from tests.support.processes import run_manage_command
from tests.workflows import tasks
from tests.workflows.helpers import call_progress_command, drain_and_get_row, run_audit

pytestmark = pytest.mark.django_db


@pytest.fixture
def run():
    started = tasks.squares.start(2)
    drain()
    return started


def build_identity_flags(stored):
    return [
        f"--task-execution-pk={stored.task_id}",
        f"--attempt-number={stored.attempt_number}",
        f"--execution-generation={stored.execution_generation}",
        f"--run-id={stored.run_id.upper()}",
    ]


def get_detail_rows():
    return WorkflowNodeDetail.objects.filter(key="square[1]")


def update_rows(rows, **changes):
    return lambda: rows().update(**changes)


def corrupt_summary(**changes):
    def corrupt():
        row = TaskExecution.objects.get(kind="run")
        TaskExecution.objects.filter(pk=row.pk).update(
            summary=json.dumps(json.loads(row.summary) | changes)
        )

    return corrupt


def corrupt_topology(change):
    """Change the topology and recompute its digests, as a faulty writer would."""

    def corrupt():
        page, manifest = WorkflowManifestPage.objects.get(), WorkflowManifest.objects.get()
        entries = schema.decode_page(page.payload)
        change(entries)
        text = schema.encode_json(entries)
        WorkflowManifestPage.objects.update(payload=text, digest=schema.compute_digest(text))
        pages = schema.encode_json([schema.compute_digest(text)])
        digest = schema.compute_manifest_digest(manifest.run_id, 1, manifest.node_count, pages)
        WorkflowManifest.objects.update(pages=pages, digest=digest)

    return corrupt


def delete_detail_and_counts():
    row, totals = get_detail_rows().get(), schema.Aggregates.from_run(WorkflowRun.objects.get())
    totals.add_detail(schema.decode_detail(row.payload), row.payload, -1)
    WorkflowRun.objects.update(**totals.as_columns())
    get_detail_rows().delete()


stored, manifests, pages = (
    model.objects.all for model in (WorkflowRun, WorkflowManifest, WorkflowManifestPage)
)
CORRUPTIONS = [
    (update_rows(stored, detail_rows=F("detail_rows") + 1), "aggregate of rows"),
    (update_rows(stored, detail_bytes=F("detail_bytes") - 1), "aggregate of bytes"),
    (update_rows(stored, detail_states='{"FAILED":5}'), "aggregate of states differs"),
    (update_rows(stored, detail_states="{"), "aggregate of states is unreadable"),
    (update_rows(stored, detail_truncated=1), "aggregate of truncated"),
    (update_rows(stored, detail_events=0), "aggregate of events"),
    (update_rows(stored, truncated=True), "summary differs in truncated"),
    (update_rows(stored, cleaned_at=F("created_at")), "detail remains"),
    (update_rows(stored, manifest_id=None), "current manifest is not the run's"),
    (update_rows(stored, topology_version=2), "another topology version"),
    (update_rows(stored, detail_revision=2), "summary differs in detail_revision"),
    (update_rows(manifests, state="PENDING"), "current manifest is not the run's"),
    (update_rows(manifests, node_count=4), "manifest does not match its digest"),
    (lambda: manifests().delete(), "current manifest is not the run's"),
    (lambda: pages().delete(), "page 0 is missing"),
    (update_rows(pages, payload="[]"), "page 0 does not match its digest"),
    (corrupt_topology(lambda nodes: nodes.pop()), "count of nodes"),
    (corrupt_topology(lambda nodes: setattr(nodes[0], "key", "total")), "repeats a node"),
    (corrupt_topology(lambda nodes: nodes[0].needs.append(9)), "edge leads to no node"),
    (corrupt_topology(lambda nodes: setattr(nodes[0], "needs", None)), "topology is unreadable"),
    (lambda: get_detail_rows().delete(), "aggregate of rows"),
    (delete_detail_and_counts, "has no detail"),
    (update_rows(get_detail_rows, payload="{}"), "unreadable payload"),
    (
        update_rows(
            get_detail_rows, payload=Concat("payload", Value(" "), output_field=TextField())
        ),
        "not canonical",
    ),
    (
        update_rows(get_detail_rows, payload=Replace("payload", Value('ts":1'), Value('ts":2'))),
        "match its digest",
    ),
    (update_rows(get_detail_rows, digest="0"), "match its digest"),
    (update_rows(get_detail_rows, key="square[7]"), "wrong key"),
    (update_rows(get_detail_rows, step_id=10**9), "wrong key"),
    (update_rows(get_detail_rows, state="FAILED"), "wrong state"),
    (update_rows(get_detail_rows, topology_version=2), "never published"),
    (update_rows(get_detail_rows, detail_revision=0), "never published"),
    (update_rows(TaskExecution.objects.all, summary=None), "summary is missing"),
    (corrupt_summary(topology_version=9), "summary differs in topology_version"),
    (corrupt_summary(manifest="other"), "summary differs in manifest"),
    (corrupt_summary(retained={}), "summary differs in retained"),
    (corrupt_summary(nodes=9), "summary differs in nodes"),
    (corrupt_summary(nodes=9, states={"SUCCEEDED": 9}), "truncated flag does not match"),
    (lambda: TaskExecution.objects.filter(kind="run").delete(), "task is missing"),
]


def test_each_corruption_fails_audit(run):
    identity = build_identity_flags(WorkflowRun.objects.get())
    for corrupt, fault in CORRUPTIONS:
        with transaction.atomic():
            assert run_audit(*identity)[0]["status"] == "ok"
            corrupt()
            with pytest.raises(CommandError, match=fault):
                run_audit(*identity)
            with pytest.raises(CommandError, match="1 attempt failed"):
                run_audit("--all")
            transaction.set_rollback(True)


def test_output_is_deterministic_and_nothing_is_written(run):
    with CaptureQueriesContext(connection) as queries:
        first = call_progress_command("audit", run.id)
    assert first == call_progress_command(
        "audit", *build_identity_flags(WorkflowRun.objects.get()), "--database=default"
    )
    assert first == call_progress_command("audit", "--all")
    assert {query["sql"].split()[0] for query in queries} == {"SELECT", "SAVEPOINT", "RELEASE"}


def test_audit_reads_limit_plus_one_rows_in_pages(run, monkeypatch):
    monkeypatch.setattr(auditing, "ROWS_PER_READ", 3)
    monkeypatch.setattr(schema, "MAX_DETAIL_ROWS", 5)
    row = get_detail_rows().get()
    for number in range(9):
        row.step_id = 10**9 + number
        row.save(force_insert=True)
    expect_error = pytest.raises(CommandError, match="more than 5 rows")
    with CaptureQueriesContext(connection) as queries, expect_error:
        run_audit(run.id)
    reads = [query["sql"] for query in queries if "workflow_detail" in query["sql"]]
    assert [sql.rpartition("LIMIT ")[2] for sql in reads] == ["3", "3"]


def test_older_attempt_is_checked_without_the_newer_summary():
    tasks.failing_values.add("x")
    run = tasks.watched.start("x")
    drain_and_get_row(run)
    older = build_identity_flags(WorkflowRun.objects.get())
    runs.retry_run(run.id)
    drain_and_get_row(run)
    TaskExecution.objects.update(summary="damaged")
    assert run_audit(*older)[0]["bound_to_task_summary"] is False
    with pytest.raises(CommandError, match="summary is missing or unreadable"):
        run_audit(run.id)


def test_invalid_arguments_are_rejected(run):
    exact = build_identity_flags(WorkflowRun.objects.get())
    for args, message in [
        ([], "Give a run's id"),
        (exact[:3], "Give a run's id"),
        ([run.id, "--all"], "Give a run's id"),
        ([*exact, "--run-id=nonsense"], "is a UUID"),
        ([*exact, f"--run-id={uuid.uuid4()}"], "no stored progress has this identity"),
        ([*exact, "--attempt-number=2"], "no stored progress has this identity"),
        ([*exact, f"--task-execution-pk={10**30}"], "so large"),
        (["999999999"], "No task or run has the id"),
        ([tasks.doubled.start(1).id], "no stored progress yet"),
        ([run.id, "--database=replica"], "stored in the database 'default'"),
    ]:
        with pytest.raises(CommandError, match=message):
            run_audit(*args)


@pytest.mark.once
@pytest.mark.django_db(transaction=True)
def test_mismatch_exits_with_1(run):
    get_detail_rows().update(digest="0")
    ended = run_manage_command("django_ray_audit_workflow_progress", run.id)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (1, "", 1)
