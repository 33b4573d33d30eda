"""Deferred transactions through both clients."""

import asyncio

import pytest

import quorlite


def test_a_deferred_transaction_blocks_nobody_and_fails_if_it_was_overtaken(db, key):
    db.put(key, 1)
    with db.transaction(deferred=True) as txn:
        assert txn.get(key) == 1
        db.put(key, 2)
        assert txn.get(key) == 1
    with pytest.raises(quorlite.Conflict), db.transaction(deferred=True) as txn:
        value = txn.get(key)
        db.put(key, 10)
        txn.put(key, value + 1)
    with db.transaction(deferred=True) as txn:
        txn.put(key, txn.get(key) + 1)
    assert (db.get(key), db.get_item(key).version) == (11, txn.version)


def test_a_deferred_function_is_run_again_after_a_conflict(cluster, key):
    seen = []

    @quorlite.transactional(deferred=True)
    def double(txn, db):
        seen.append(txn.get(key, 1))
        if len(seen) == 1:
            db.put(key, 5)
        txn.put(key, 2 * seen[-1])

    @quorlite.transactional(deferred=True)
    async def double_async(txn, db):
        seen.append(await txn.get(key))
        if len(seen) == 3:
            await db.put(key, 7)
        await txn.put(key, 2 * seen[-1])

    async def main():
        async with await quorlite.connect_async(cluster.url) as db:
            await double_async(db, db)

    with quorlite.connect(cluster.url) as db:
        double(db, db)
        asyncio.run(main())
        assert (seen, db.get(key)) == ([1, 5, 10, 7], 14)


def test_a_lock_that_is_newer_than_the_snapshot_passes_its_check(db, key):
    for writes in (False, True):
        txn = db.transaction(deferred=True)
        txn.get(key + "/other")
        with db.lock(key) as lock:
            lock.check(txn)
            if writes:
                txn.put(key + "/other", 1)
            assert txn.commit() > 0
