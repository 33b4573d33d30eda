"""Real nodes are killed and frozen. Each fault is met by both clients, to save restarts."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import quorlite


@pytest.fixture(scope="module")
def fragile_cluster():
    with quorlite.local_cluster(limits={"majority_timeout_seconds": 1}) as running:
        yield running


@pytest.fixture
def cluster(fragile_cluster):
    fragile_cluster.start()
    fragile_cluster.wait_until_healthy()
    return fragile_cluster


@pytest.fixture
def on_both(cluster, connectors):
    """Runs a function at once on a blocking and an asyncio client, which were given only n1."""
    with ExitStack() as stack:
        clients = [stack.enter_context(make(cluster.urls["n1"])) for make in connectors.values()]
        threads = stack.enter_context(ThreadPoolExecutor())
        yield lambda function: list(threads.map(function, clients))


@pytest.mark.long
def test_a_frozen_node_is_left_and_then_avoided(cluster, on_both, key):
    os.kill(cluster.pid("n1"), signal.SIGSTOP)
    try:
        assert sorted(on_both(lambda db: db.add(key, 1))) == [1, 2]
    finally:
        os.kill(cluster.pid("n1"), signal.SIGCONT)
    cluster.wait_until_healthy()
    assert "n1" not in on_both(lambda db: db.status()["node"])
    # The thawed node found the first copies of both requests in its sockets.
    with quorlite.connect(cluster.urls["n1"]) as db:
        assert db.add(key, 0) == 2


async def test_transactional_outlives_its_coordinator(cluster, prefix):
    runs = []

    @quorlite.transactional
    def inner(txn):
        runs.append("inner")
        txn.add(prefix + "inner", 1)
        cluster.kill("n1")

    @quorlite.transactional
    async def outer(txn):
        runs.append("outer")
        await txn.add(prefix + "outer", 1)
        if runs == ["outer"]:
            await asyncio.to_thread(inner, blocking)
        await txn.add(prefix + "outer", 1)

    with quorlite.connect(cluster.urls["n1"]) as blocking:
        async with await quorlite.connect_async(cluster.urls["n1"]) as db:
            await outer(db)
        assert [item.value for item in blocking.scan(prefix)] == [1, 2]
    assert runs == ["outer", "inner", "inner", "outer"]


@pytest.mark.long
def test_nodes_die_one_after_another(cluster, on_both, key, monkeypatch):
    monkeypatch.setattr("quorlite._transport.router.UNAVAILABLE_SECONDS", 0)

    def is_unavailable(db):
        with pytest.raises(quorlite.Unavailable):
            db.get(key)
        with pytest.raises(quorlite.Unavailable):
            db.put(key, "never written")

    cluster.kill("n1")
    assert sorted(on_both(lambda db: db.add(key, 1))) == [1, 2]
    cluster.stop("n2")
    assert on_both(lambda db: db.get(key, stale=True)) == [2, 2]
    on_both(is_unavailable)
    cluster.kill("n3")
    on_both(is_unavailable)
