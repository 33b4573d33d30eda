import signal

import pytest
from protected import protected_cluster

import quorlite


@pytest.fixture(scope="session", autouse=True)
def without_the_developers_secrets():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TOKEN", "READ_TOKEN", "CLUSTER_SECRET", "CA_FILE"):
            patch.delenv(f"QUORLITE_{name}", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def with_ctrl_c():
    """A shell starts a background job with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cluster():
    """Three real nodes that all tests share. Keep to a key prefix of your own, and stop no node."""
    with quorlite.local_cluster(nodes=3) as running:
        yield running


@pytest.fixture(scope="session")
def protected(tmp_path_factory):
    """The same with tokens, a cluster secret and TLS."""
    with protected_cluster(tmp_path_factory.mktemp("protected"), nodes=3) as running:
        yield running
