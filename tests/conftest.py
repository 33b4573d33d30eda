import compileall
import gc
import os
import signal

import pytest
from protected import protected_cluster

import quorlite
from quorlite._local.processes import NodeProcesses
from quorlite._transport.memory import memory_of
from quorlite.chaos.inspection import unexpected_fallbacks
from quorlite.protocol import fallbacks


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that would be skipped.")


def pytest_configure(config):
    """Make the many processes that the tests start quick to start."""
    # Importing aiohttp loads the system's certificate authorities twice, and no test needs them.
    os.environ["SSL_CERT_FILE"] = os.devnull
    # Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile the product anew.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(quorlite.__path__[0], quiet=1)


def pytest_collection_finish():
    """Keep the garbage collector from going over every imported module again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--no-skips"):
        *_, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"--no-skips forbids this. {reason}"
    return report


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


@pytest.fixture(autouse=True)
def without_remembered_nodes():
    """An earlier test's node or proxy may have had the same port."""
    memory_of.cache_clear()


@pytest.fixture(autouse=True)
def without_unexpected_fallbacks():
    """A fallback gives the right answer, so no other check would show the bug behind it."""
    counts, before = fallbacks.counts, fallbacks.counts.copy()
    yield
    assert all(expected for _, expected in counts - before), "the captured log has the cause"


@pytest.fixture(scope="session", autouse=True)
def without_unexpected_fallbacks_in_real_nodes():
    close = NodeProcesses.close

    def close_and_read_logs(processes):
        close(processes)
        assert not unexpected_fallbacks(processes._directory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NodeProcesses, "close", close_and_read_logs)
        yield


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
