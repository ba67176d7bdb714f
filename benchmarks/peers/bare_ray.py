"""The limit for starting: Ray alone, until it has run one call."""

import os
import signal
from pathlib import Path

from benchmarks import work


def install():
    pass


def serve():
    # Without all three, Ray listens on the network and asks outside which cloud it is in.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    home = Path(os.environ["BENCHMARK_STAMPS"]).parent
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(home)
    import ray

    ray.init(address="local", include_dashboard=False)
    ray.get(ray.remote(work.empty).remote(0))
    signal.pause()
