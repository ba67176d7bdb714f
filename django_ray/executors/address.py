"""Resolution of the Ray cluster's address."""

import os

from django_ray import conf
from django_ray.exceptions import WorkerError


def resolve_cluster_address(option: str | None = None) -> str | None:
    """Return the first of `option`, the CLUSTER setting and RAY_ADDRESS that is set.

    None selects local Ray. Raises WorkerError for a Job API URL.
    """
    address = option or conf.get_config().cluster or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return None
    if address.startswith(("http://", "https://")):
        raise WorkerError(f"{address} is the address of Ray's Job API; use it with --job-api.")
    return address
