import itertools

import pytest

from tests.support.cluster import ClusterBox, cluster

NUMBERS = itertools.count(1)


@pytest.fixture(scope="session")
def node():
    with cluster() as started:
        yield started


@pytest.fixture
def box(node, tmp_path):
    scratch = ClusterBox(tmp_path, node, f"test-{next(NUMBERS)}")
    yield scratch
    node.kubectl("delete", "namespace", scratch.namespace, "--wait=false")
    scratch.kubectl("delete", "pods", "--all", "--grace-period=1")
