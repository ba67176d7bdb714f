"""Snapshots of the Ray cluster, and classification of Ray's errors."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayTaskError, RuntimeEnvSetupError

HEAD_RESOURCE = "node:__internal_head__"


def get_snapshot(dashboard_url: str | None) -> dict[str, Any]:
    """Return the cluster's live nodes and resources.

    Raises ConnectionError if the driver's own node is dead.
    """
    nodes = [
        {
            "id": node["NodeID"],
            "address": node["NodeManagerAddress"],
            "alive": node["Alive"],
            "resources": node["Resources"],
            "labels": node.get("Labels", {}),
        }
        for node in ray.nodes()
        if node["Alive"]
    ]
    # A driver can outlive its own Ray node, after which its calls only fail.
    is_client = ray.util.client.ray.is_connected()
    if not is_client and ray.get_runtime_context().get_node_id() not in {n["id"] for n in nodes}:
        raise ConnectionError("The Ray node on the worker's machine is gone.")
    total: Counter[str] = Counter()
    for node in nodes:
        total.update(node["resources"])
    return {
        "version": ray.__version__,
        "dashboard_url": dashboard_url and f"http://{dashboard_url.removeprefix('http://')}",
        "nodes": nodes,
        "total": dict(total),
        "available": ray.available_resources(),
    }


def select_default_node(cluster: dict[str, Any], runner_counts: Mapping[str, int]) -> str:
    """Return the id of the node for a runner that has no placement options.

    Runners are spread by CPU count, and avoid the head node and GPU nodes if there are others.
    """

    def get_sort_key(node: dict[str, Any]) -> tuple[bool, bool, float]:
        resources = node["resources"]
        is_head_or_gpu = HEAD_RESOURCE in resources or "GPU" in resources
        return (
            "CPU" not in resources,
            is_head_or_gpu,
            runner_counts[node["id"]] / resources.get("CPU", 1),
        )

    return str(min(cluster["nodes"], key=get_sort_key)["id"])


def summarize_error(error: BaseException) -> str:
    """Return a one-line summary of `error`, since Ray's messages can be pages long.

    The cause is on the last line of the innermost traceback.
    """
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    if causes := re.findall(r"^[\w.]+(?:Error|Exception): .*", text, re.MULTILINE):
        if "Version mismatch" not in text:
            return str(causes[-1])[:1000]
        text = text[text.rindex("Version mismatch") :]
    return f"{type(error).__name__}: {' '.join(text.split())}"[:1000]


def is_misconfiguration(error: BaseException) -> bool:
    """Return whether connecting again would fail with the same `error`."""
    error_types = (AuthenticationError, RuntimeEnvSetupError, ImportError, TypeError, ValueError)
    return isinstance(error, error_types) or bool(
        re.search("[Vv]ersion mismatch|runtime_env", str(error))
    )


def is_node_failure(error: BaseException) -> bool:
    """Return whether `error` indicates that the actor's Ray node failed."""
    return bool(re.search("node (has )?died|node was terminated|raylet|SIGTERM", str(error)[:600]))


def is_permanent_boot_error(error: BaseException) -> bool:
    """Return whether an actor failed to start for a reason that a retry would not fix."""
    return isinstance(error, RuntimeEnvSetupError | RayTaskError) or "Traceback" in str(error)
