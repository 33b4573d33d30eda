import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import quorlite
from quorlite import (
    BadRequest,
    CheckFailed,
    Conflict,
    Deadlock,
    Overloaded,
    TransactionExpired,
    Unavailable,
    UnknownTransaction,
    transactional,
)


@pytest.fixture
def proxied(proxy):
    with quorlite.connect(proxy.url, discover=False) as db:
        yield db


def test_a_block_sees_its_own_writes_and_commits_them_together(db, prefix):
    a, b, c = (prefix + name for name in "abc")
    version = db.put(c, "old")
    with db.transaction() as txn:
        txn.check(c, version)
        txn.put(a, None)
        assert txn.get(a, "absent") is None
        assert txn.add(b, 2) == 2
        assert txn.get(b, for_update=True) == 2
        assert txn.delete(a) is True
        assert [item.key for item in txn.scan(prefix, reverse=True)] == [c, b]
        assert txn.delete_range(prefix, start=c) == 1
        assert (db.get(b), db.get(c), txn.version) == (None, "old", None)
    assert list(db.scan(prefix)) == [quorlite.Item(b, "2", txn.version)]
    with pytest.raises(BadRequest, match="already committed"):
        txn.put(a, 1)


def test_an_exception_or_a_rollback_discards_the_writes_and_frees_the_locks(db, key):
    with pytest.raises(ZeroDivisionError), db.transaction() as txn:
        txn.put(key, 1)
        raise ZeroDivisionError
    with db.transaction() as txn:
        txn.put(key, 2)
        txn.rollback()
    assert db.add(key, 10) == 10


@pytest.mark.parametrize(
    ("mistake", "error_type"),
    [
        (lambda txn, key: txn.add(key, 1, max=0), CheckFailed),
        (lambda txn, key: txn.put(key, {"refused by the client"}), BadRequest),
        (lambda txn, key: txn.check(key, "a malformed body"), BadRequest),
    ],
)
def test_a_caught_error_cannot_lead_to_a_commit(db, key, mistake, error_type):
    with pytest.raises(error_type, match="earlier error"), db.transaction() as txn:
        txn.put(key, 1)
        with pytest.raises(error_type):
            mistake(txn, key)
    assert db.add(key, 10) == 10


def test_a_read_only_transaction_is_a_snapshot(db, key):
    db.put(key, "old")
    with db.transaction(read_only=True) as txn:
        assert txn.get(key) == "old"
        db.put(key, "new")
        assert txn.get(key) == "old"
    with pytest.raises(BadRequest), db.transaction(read_only=True) as txn:
        txn.put(key, 1)


async def test_a_cancelled_op_cannot_lead_to_a_commit(cluster, key):
    async with await quorlite.connect_async(cluster.url) as db:
        async with db.transaction() as holder:
            await holder.put(key, "held")
            with pytest.raises(TransactionExpired, match="earlier error"):
                async with db.transaction() as txn:
                    await txn.put(key + "2", 1)
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(txn.put(key, "waits"), 0.05)
        assert (await db.get(key), await db.add(key + "2", 10)) == ("held", 10)


async def test_ops_started_together_share_the_transaction(cluster, key):
    async with await quorlite.connect_async(cluster.url) as db:
        txn = db.transaction()
        assert await asyncio.gather(*(txn.add(key, 1) for _ in range(3))) == [1, 2, 3]
        await txn.commit()
        assert await db.get(key) == 3


def test_threads_that_deadlock_all_get_through(cluster, key):
    all_have_read = threading.Barrier(4)
    runs = []

    @transactional
    def increment(txn, first_run):
        runs.append(None)
        value = txn.get(key, 0)
        if first_run:
            first_run.clear()
            all_have_read.wait()
        txn.put(key, value + 1)

    with quorlite.connect(cluster.url) as db, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: increment(db, [True]), range(4)))
        assert db.get(key) == 4
    assert len(runs) > 4


async def test_opposing_transfers_lose_nothing(cluster, prefix):
    @transactional
    async def transfer(txn, source, target, amount):
        await txn.put(source, await txn.get(source, 0) - amount)
        await txn.put(target, await txn.get(target, 0) + amount)

    a, b = prefix + "a", prefix + "b"
    async with await quorlite.connect_async(cluster.url) as db:
        await asyncio.gather(*(transfer(db, *way) for way in [(a, b, 3), (b, a, 1)] * 5))
        assert (await db.get(a), await db.get(b)) == (-10, 10)


@pytest.mark.parametrize(
    "error_type", [Deadlock, Conflict, TransactionExpired, UnknownTransaction, Overloaded]
)
def test_a_rerun_keeps_its_age_and_locks_what_it_tried_to_write(proxied, proxy, key, error_type):
    refusals = [error_type]

    @transactional
    def copy(txn):
        txn.get(key + "/source")
        txn.get(key)
        if refusals:
            proxy.refuse("/v1/txns/", refusals.pop())
        txn.put(key, 1)

    copy(proxied)
    sent = [(request.line, json.loads(request.body)) for request in proxy.requests("/v1/txns")]
    first_id = sent[1][0].rpartition("/")[2]
    begins = [body for line, body in sent if line == "POST /v1/txns"]
    assert [body.get("retry_of") for body in begins] == [None, first_id]
    gets = [op for _, body in sent for op in body.get("ops", []) if op["op"] == "get"]
    assert [op["for_update"] for op in gets] == [False, False, False, True]


def test_reruns_end_at_the_timeout(proxy):
    proxy.refuse("/commit", Conflict, times=100)
    db = quorlite.connect(proxy.url, discover=False, timeout=1)
    with db, pytest.raises(Conflict):
        transactional(lambda txn: None)(db)


def test_reruns_end_when_a_coordinator_has_no_majority_twice(proxied, proxy):
    proxy.refuse("/commit", Unavailable, times=2)
    with pytest.raises(Unavailable):
        transactional(lambda txn: None)(proxied)
    assert proxy.faults == []


def test_an_error_that_is_not_the_transactions_is_not_rerun(proxied):
    runs = []

    @transactional
    def fail(txn):
        runs.append(None)
        raise Conflict("From some other transaction.")

    with pytest.raises(Conflict):
        fail(proxied)
    assert len(runs) == 1


def test_methods_and_nested_calls_join_one_transaction(proxied, key):
    class Counter:
        @transactional
        def bump(self, txn, *, by):
            return txn.add(key, by)

    @transactional
    def bump_then_fail(txn):
        assert Counter().bump(txn, by=10) == 11
        next(txn.scan(key + "/nothing"))

    assert Counter().bump(proxied, by=1) == 1
    with pytest.raises(StopIteration):
        bump_then_fail(proxied)
    assert proxied.get(key) == 1


def test_misuse_of_transactional_is_explained(proxied):
    async def coroutine(txn):
        pass

    def generator(txn):
        yield

    with pytest.raises(TypeError, match="AsyncDatabase"):
        asyncio.run(transactional(coroutine)(proxied))
    with pytest.raises(TypeError, match="generator"):
        transactional(generator)
