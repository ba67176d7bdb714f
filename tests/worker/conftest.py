import pytest

from tests.support.ray_cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    """A head with the Job API and ray://, and a second node with two logical GPUs."""
    cluster = Cluster()
    try:
        cluster.start_head()
        cluster.gpu_node = cluster.add_node(
            num_gpus=2, resources={"licence": 1, "accelerator_type:T4": 1}, labels={"zone": "b"}
        )
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def own_cluster():
    """An empty cluster, for tests that damage it."""
    cluster = Cluster()
    yield cluster
    cluster.close()
