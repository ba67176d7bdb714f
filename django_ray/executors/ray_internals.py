"""Uses of Ray's private APIs and environment variables.

Most of them confine local Ray, so that it listens on loopback only and contacts no other host.
"""

import os
from collections.abc import Mapping
from typing import Any

# Ray reads these when it is imported.
QUIET_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the current directory and build the environment again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",
    # Ray colours what it forwards even when that goes to a file.
    "RAY_COLOR_PREFIX": "0",
}
# Despite its name, this is what keeps Ray on loopback on Linux too.
LOOPBACK_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOCAL_DEFAULTS = {
    "RAY_worker_niceness": "0",
    # Ray would keep an idle Python process for each core.
    "RAY_prestart_worker_first_driver": "false",
    # These only supply a dashboard or other Ray nodes, and local Ray has neither.
    "RAY_enable_metrics_collection": "false",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "false",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


def build_environment(environ: Mapping[str, str], *, is_local: bool) -> dict[str, str]:
    """Return `environ` with the variables for a process that will import Ray."""
    if not is_local:
        return {**QUIET_VARIABLES, **environ}
    inherited = {key: value for key, value in environ.items() if key != "RAY_ADDRESS"}
    return {**LOCAL_DEFAULTS, **inherited, **QUIET_VARIABLES, **LOOPBACK_VARIABLES}


def start_local_ray(temp_directory: str, **options: Any) -> Any:
    """Start local Ray. The process must have started with `build_environment(is_local=True)`."""
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    if ray_constants.ENABLE_RAY_CLUSTER or os.environ["RAY_USAGE_STATS_ENABLED"] != "0":
        raise RuntimeError("Ray was imported before it could be confined to loopback.")
    # Even without a dashboard, the API server queries cloud metadata addresses. No option disables
    # it, and neither it nor Ray's autoscaler is needed. If Ray renames these methods, getattr
    # fails, so Ray never starts unconfined.
    for name in ("start_api_server", "start_monitor"):
        getattr(Node, name)
        setattr(Node, name, lambda *args, **kwargs: None)
    return ray.init("local", include_dashboard=False, _temp_dir=temp_directory, **options)


def suppress_worker_died_logs() -> None:
    """Filter out the speculative paragraph that Ray prints for each runner that dies.

    The worker reports the actual cause instead.
    """
    import ray

    worker: Any = ray._private.worker
    print_original = worker.print_to_stdstream

    def print_filtered(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") != "raylet" or "A worker died" not in "".join(data["lines"]):
            print_original(data, ignore_prefix)

    worker.print_to_stdstream = print_filtered
