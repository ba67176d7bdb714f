"""One Ray node on loopback, until its standard input closes. Started by `ray_cluster`."""

import json
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    node = Node(
        RayParams(**options),
        head="gcs_server_port" in options,
        shutdown_at_exit=False,
        spawn_reaper=False,
    )
    print(f"node {node.node_id} is up", flush=True)
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)
