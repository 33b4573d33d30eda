"""Watches, expiry, locks and reads of the past, through both clients."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import quorlite


def test_a_scan_and_a_watch_from_its_version_miss_nothing(db, prefix):
    before = db.put(prefix + "a", 1)
    watch = db.watch(prefix)
    db.put(prefix + "a", None)
    with db.transaction() as txn:
        txn.delete(prefix + "a")
        txn.put(prefix + "b", 2**64, ttl=0.05)
    assert [(i.key, i.value) for i in db.scan(prefix, as_of=watch.version)] == [(prefix + "a", 1)]
    commits = [watch.poll(30) for _ in range(3)]
    assert [[(c.key[-1], c.value, c.deleted) for c in commit.changes] for commit in commits] == [
        [("a", None, False)],
        [("a", None, True), ("b", 2**64, False)],
        [("b", None, True)],
    ]
    assert commits[1].version == txn.version
    assert watch.poll() is None
    assert watch.version >= commits[-1].version

    assert db.get(prefix + "a", as_of=before) == 1
    assert db.sql("SELECT value FROM kv WHERE key = ?", [prefix + "a"], as_of=before).rows == [
        ["1"]
    ]
    with db.transaction(as_of=before) as past:
        assert past.get(prefix + "a") == 1
    resumed = db.watch(prefix, after=commits[0].version)
    assert resumed.poll() == commits[1]
    assert resumed.version == commits[1].version


def test_a_tables_rows_have_sql_values(db, table):
    db.sql(f"CREATE TABLE {table}_blobs (name BLOB PRIMARY KEY, size REAL)")
    watch = db.watch(table=f"{table}_blobs")
    db.sql(f"INSERT INTO {table}_blobs VALUES (x'00', 9e999)")
    [change] = watch.poll(30).changes
    assert (change.key, change.value) == ({"name": b"\0"}, {"name": b"\0", "size": float("inf")})
    db.sql(f"DROP TABLE {table}_blobs")
    with pytest.raises(quorlite.NotFound, match="dropped"):
        watch.poll(30)


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf"), "soon", True])
def test_a_bad_ttl_writes_nothing(db, key, ttl):
    with pytest.raises(quorlite.BadRequest):
        db.put(key, 1, ttl=ttl)
    with pytest.raises(quorlite.BadRequest):
        db.atomic([{"op": "put", "key": key, "value": 1, "ttl": ttl}])
    assert db.get(key) is None


async def test_many_watches_of_one_client_do_not_hold_up_its_calls(cluster, key):
    async with await quorlite.connect_async(cluster.url) as db:
        watches = [await db.watch(key) for _ in range(140)]
        waiting = asyncio.gather(*map(anext, watches))
        version = await db.put(key, 1)
        assert [commit.version for commit in await waiting] == [version] * 140


@pytest.mark.long
def test_a_lock_outlasts_its_ttl_unseen_by_followers_and_tokens_rise(db, key):
    watch = db.watch(key)
    with db.lock(key, value={"leader": "a"}, ttl=2) as first:
        token = first.token
        assert watch.poll(30).changes[0].value == {"leader": "a"}
        assert watch.poll(2.7) is None
        assert db.get_item(key).version == token
        assert not db.lock(key).acquire(timeout=0.05)
        with db.transaction() as txn:
            first.check(txn)
        assert first.token == token
    assert not first.held
    assert watch.poll(30).changes[0].deleted
    with db.lock(key) as second:
        assert second.held
        assert second.token > token
    assert db.get(key) is None


def test_a_lock_that_was_lost_fences_its_transactions_and_spares_the_next_holder(db, key):
    first, second = db.lock(key), db.lock(key)
    assert first.acquire()
    db.delete(key)
    assert second.acquire()
    with pytest.raises(quorlite.CheckFailed, match="was lost"), db.transaction() as txn:
        txn.put(key + "/guarded", 1)
        with pytest.raises(quorlite.CheckFailed):
            first.check(txn)
    assert not first.held
    with pytest.raises(quorlite.CheckFailed):
        first.release()
    assert db.get(key + "/guarded") is None
    second.release()


@pytest.mark.long
def test_a_transaction_that_checks_a_lock_does_not_hold_up_its_renewals(db, key):
    with db.lock(key, ttl=1.5) as lock:
        watch = db.watch(key)
        with db.transaction() as txn:
            lock.check(txn)
            txn.put(key + "/guarded", 1)
            assert watch.poll(2) is None
        assert db.get(key + "/guarded") == 1


@pytest.mark.parametrize("taken_again", [False, True])
def test_a_lock_that_is_lost_after_the_check_fences_the_commit(db, key, taken_again):
    first = db.lock(key)
    assert first.acquire()
    with pytest.raises(quorlite.CheckFailed, match="was lost"), db.transaction() as txn:
        first.check(txn)
        txn.put(key + "/guarded", 1)
        db.delete(key)
        if taken_again:
            db.put(key, {"holder": "another"})
    assert db.get(key + "/guarded") is None


@pytest.mark.long
def test_a_lock_is_kept_when_its_node_freezes(connect):
    with quorlite.local_cluster(3) as cluster:
        db = connect(cluster.urls["n1"])
        with db.lock("lock", ttl=3) as lock:
            watch = connect(cluster.urls["n3"], discover=False).watch("lock")
            os.kill(cluster.pid("n1"), signal.SIGSTOP)
            try:
                assert watch.poll(5) is None
                assert lock.held
            finally:
                os.kill(cluster.pid("n1"), signal.SIGCONT)


def test_holders_take_turns_after_one_that_vanished(cluster, key):
    def count(db):
        with db.lock(key) as lock:
            db.put(key + "/count", db.get(key + "/count", 0) + 1)
            return lock.token, db.get(key + "/count")

    with quorlite.connect(cluster.url) as db, ThreadPoolExecutor(4) as threads:
        db.put(key, {"holder": "gone"}, ttl=0.2)
        turns = sorted(threads.map(count, [db] * 12))
    assert [number for _, number in turns] == list(range(1, 13))


@pytest.mark.long
def test_a_watch_and_a_lock_outlive_their_node():
    with (
        quorlite.local_cluster(3) as cluster,
        quorlite.connect(cluster.urls["n1"]) as db,
        quorlite.connect(cluster.urls["n3"], discover=False) as writer,
        db.lock("lock"),
    ):
        watch = db.watch("k")
        versions = [writer.put("k", 0)]
        assert next(watch).version == versions[0]
        cluster.kill("n1")
        versions = [writer.put("k", value) for value in range(5)]
        assert [next(watch).version for _ in versions] == versions
