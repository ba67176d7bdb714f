import pytest

from django_ray import operations, wait_result
from django_ray.admin import graph_layout
from django_ray.models import WorkflowManifest, WorkflowNodeDetail
from django_ray.operations.progress import GraphNode
from django_ray.testing import drain
from tests.admin.helpers import (
    ADMIN_URL,
    get_page_text,
    get_pk,
    get_script_json,
    get_task_url,
    post_action,
)
from tests.admin.tasks import gated, outer, wide


def get_run_url(run):
    return f"{ADMIN_URL}/run/{get_pk(run)}/change/"


def get_boxes(client, run, **query):
    boxes = get_script_json(client.get(get_run_url(run), query), "ray-graph")
    return {
        box["label"]: box | {"after": {boxes[index]["label"] for index in box["after"]}}
        for box in boxes
    }


def test_graph_has_states_edges_and_collapsed_fan_outs(admin_client, tmp_path):
    run = outer.start(str(tmp_path / "missing"), items=60)
    drain(raise_errors=False)
    boxes = get_boxes(admin_client, run)
    assert {label: (box["state"], box["after"]) for label, box in boxes.items()} == {
        "echo": ("SUCCEEDED", set()),
        "square": ("SUCCEEDED", {"echo"}),
        "inner": ("SUCCEEDED", set()),
        "awaits_file": ("FAILED", {"square", "inner"}),
        "echo[compensate]": ("SUCCEEDED", {"echo"}),
    }
    assert boxes["square"]["detail"] == "60 of 60"

    items = admin_client.get(boxes["square"]["url"])
    rest = admin_client.get(f"{boxes['square']['url']}&cursor={items.context['cursor']}")
    keys = [bar.key for page in (items, rest) for bar in page.context["bars"]]
    assert keys == [f"square[{n}]" for n in range(60)]
    child = admin_client.get(boxes["inner"]["url"], follow=True)
    assert [box["label"] for box in get_script_json(child, "ray-graph")] == ["echo"]
    assert f"Run {get_pk(run)}, as awaits_file" in get_page_text(
        admin_client.get(boxes["awaits_file"]["url"])
    )


def test_earlier_attempt_stays_viewable_after_a_retry(admin_client, tmp_path):
    run = outer.start(str(tmp_path / "late"))
    drain(raise_errors=False)
    (tmp_path / "late").write_text("here")
    post_action(admin_client, "run", "retry", get_pk(run))
    drain()
    assert get_boxes(admin_client, run)["awaits_file"]["state"] == "SUCCEEDED"
    assert get_boxes(admin_client, run, attempt=1)["awaits_file"]["state"] == "FAILED"
    assert "Attempt 1Attempt 2" in get_page_text(admin_client.get(get_run_url(run)))
    for attempt in ("3", "x", "9" * 17):
        assert admin_client.get(get_run_url(run), {"attempt": attempt}).status_code == 404
    manifest = WorkflowManifest.objects.get(run__task_id=get_pk(run), run__attempt_number=1)
    for page in ("", f"{manifest.pk}/change/"):
        assert f"{get_pk(run)}, attempt 1" in get_page_text(
            admin_client.get(f"{ADMIN_URL}/workflowmanifest/{page}")
        )


def test_run_is_paused_signalled_and_resumed(admin_client):
    run = gated.start()
    assert admin_client.get(get_task_url(run)).url == get_run_url(run)
    drain()
    waiting = get_boxes(admin_client, run)["go"]["url"]
    assert "waits for the signal go" in get_page_text(admin_client.get(waiting))
    post_action(admin_client, "run", "pause", get_pk(run))
    assert [r.pk for r in admin_client.get(f"{ADMIN_URL}/run/?state=paused").context["runs"]] == [
        get_pk(run)
    ]

    assert "not JSON" in get_page_text(
        post_action(admin_client, "run", "signal", get_pk(run), name="go", value="{")
    )
    post_action(admin_client, "run", "signal", get_pk(run), name="go", value=' {"ok": true}\n')
    drain()
    assert operations.inspect_run(run.id).state == "paused"
    post_action(admin_client, "run", "resume", get_pk(run))
    drain()
    assert wait_result(run, timeout=0).return_value == {"ok": True}


def test_run_is_cancelled(admin_client):
    run = gated.start()
    post_action(admin_client, "run", "cancel", get_pk(run))
    assert {box["state"] for box in get_boxes(admin_client, run).values()} == {"CANCELLED"}


def test_sibling_steps_collapse_into_one_box_with_a_step_list(admin_client):
    run = wide.start(60)
    drain()
    boxes = get_boxes(admin_client, run)
    assert boxes.keys() == {"echo", "add", "last"}
    assert (boxes["add"]["detail"], boxes["last"]["after"]) == ("60 of 60", {"add"})
    first = admin_client.get(boxes["add"]["url"]).context
    second = admin_client.get(f"{boxes['add']['url']}&cursor={first['cursor']}").context
    assert len({bar.key for page in (first, second) for bar in page["bars"]}) == 60


def test_graph_renders_after_node_details_are_deleted(admin_client):
    run = wide.start(2)
    drain()
    WorkflowNodeDetail.objects.all().delete()
    assert len(get_boxes(admin_client, run)) == 4
    assert "cleaned up" in get_page_text(admin_client.get(get_run_url(run)))


@pytest.mark.once
@pytest.mark.parametrize(
    ("size", "get_task", "get_needs"),
    [
        (10_000, lambda n: "one", lambda n: [n - 1] * (n > 0)),
        (10_000, lambda n: f"task{n}", lambda n: [n // 2] * (n > 0)),
        (100, lambda n: f"task{n}", range),
    ],
    ids=["chain", "tree", "dense"],
)
def test_large_graph_collapses_within_limits_and_keeps_every_step(size, get_task, get_needs):
    nodes = (
        GraphNode(n, str(n), "step", get_task(n), [*map(str, get_needs(n))], None, None)
        for n in range(size)
    )
    boxes = graph_layout.build_boxes([(node, None) for node in nodes], get_url=len)
    assert len(boxes) <= graph_layout.MAX_BOXES
    assert sum(len(box["after"]) for box in boxes) <= graph_layout.MAX_EDGES
    assert sum(box["url"] for box in boxes) == size
