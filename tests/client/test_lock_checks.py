"""A lock's check in a transaction, in orders that the documentation allows."""

import asyncio
from contextlib import suppress

import quorlite


def test_a_commit_does_not_overtake_a_check_that_was_started_before_it(cluster, key):
    async def scenario():
        async with await quorlite.connect_async(cluster.url) as db:
            lock = db.lock(key)
            await lock.acquire()
            txn = db.transaction()
            await txn.put(key + "/guarded", 1)
            await db.delete(key)
            await asyncio.gather(lock.check(txn), txn.commit(), return_exceptions=True)
            with suppress(quorlite.CheckFailed):
                await lock.release()
            assert await db.get(key + "/guarded") is None

    asyncio.run(scenario())


def test_a_snapshot_from_before_the_lock_does_not_end_its_renewals(db, key):
    with db.transaction(read_only=True) as txn, db.lock(key) as lock:
        with suppress(quorlite.CheckFailed):
            lock.check(txn)
        assert lock.held
        txn.rollback()
