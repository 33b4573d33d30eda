import pytest

import quorlite


@pytest.fixture(scope="session")
def cluster():
    """Three real nodes that all tests share. Keep to a key prefix of your own, and stop no node."""
    with quorlite.local_cluster(nodes=3) as running:
        yield running
