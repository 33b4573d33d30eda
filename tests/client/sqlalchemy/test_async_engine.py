import asyncio
import gc
import threading

import pytest
from orm_models import BALANCES, Account, balances, url_of
from sqlalchemy import create_engine, insert, select, update
from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

import quorlite
from quorlite.sqlalchemy import transactional

DEPOSIT = update(Account).filter_by(id=1).values(balance=Account.balance + 1)
UNLOCKED = select(Account.id).order_by(Account.id).with_for_update(skip_locked=True)


@pytest.fixture
async def proxied(bank, proxy):
    engine = create_async_engine(url_of(proxy.url, "?discover=false", "quorlite+async"))
    yield engine
    await engine.dispose()


async def until_unlocked(bank):
    """The test's timeout is longer than the idle limit, which would free the locks too."""
    async with asyncio.timeout(20):
        while True:
            with bank.connect() as connection:
                if connection.scalars(UNLOCKED).all() == [1, 2, 3]:
                    return
            await asyncio.sleep(0.01)


def hold_back(proxy, route, forward=True):
    """Keep a request from the node until the second event is set. The first says it has come."""
    arrived, released = threading.Event(), threading.Event()

    def delay(relay):
        arrived.set()
        released.wait()
        answer = relay.forward()
        if forward:
            relay.answer(*answer)

    proxy.on(route, delay)
    return arrived, released


async def test_tasks_on_one_loop_wait_for_each_others_locks(proxied, bank):
    @transactional
    async def deposit(session, lock):
        account = await session.get(Account, 1, with_for_update=lock)
        await asyncio.sleep(0.005)
        account.balance += 1

    sessions = async_sessionmaker(proxied)
    await asyncio.gather(*(deposit(sessions, n % 2 == 0) for n in range(6)))
    async with proxied.connect() as connection:
        assert [row async for row in await connection.stream_scalars(BALANCES)] == [16, 10, 10]


async def test_tasks_that_share_a_connection_share_its_transaction(proxied, bank):
    async with proxied.begin() as connection:
        await asyncio.gather(*(connection.execute(insert(Account)) for _ in range(3)))
    assert balances(bank) == [10, 10, 10, 0, 0, 0]


@pytest.mark.parametrize("times", [1, 50])
async def test_a_cancelled_statement_frees_its_locks(proxied, bank, proxy, times):
    async def work():
        async with proxied.begin() as connection:
            await connection.execute(update(Account).filter_by(id=2).values(balance=0))
            await connection.execute(DEPOSIT)

    with bank.connect() as holder:
        holder.execute(DEPOSIT)
        task = asyncio.create_task(work())
        while not any(b"balance + " in seen.body for seen in proxy.seen):
            await asyncio.sleep(0.005)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await task
    await until_unlocked(bank)
    assert (balances(bank), proxied.pool.checkedout()) == ([10, 10, 10], 0)


@pytest.mark.parametrize(
    ("is_answered", "note"), [(True, "The transaction committed"), (False, "may or may not")]
)
async def test_a_cancelled_commit_says_how_it_ended(
    proxied, bank, proxy, monkeypatch, is_answered, note
):
    async def work():
        async with async_sessionmaker(proxied)() as session:
            await session.execute(DEPOSIT)
            await session.commit()

    arrived, released = hold_back(proxy, "/commit", is_answered)
    proxy.refuse("/commit", quorlite.Unavailable, times=1000)
    monkeypatch.setattr("quorlite._transport.router._retry_seconds", lambda *_: 0.05)
    task = asyncio.create_task(work())
    await asyncio.to_thread(arrived.wait)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    released.set()
    with pytest.raises(asyncio.CancelledError) as raised:
        await task
    assert note in raised.value.__notes__[0]
    assert balances(bank)[0] == 11


@pytest.mark.filterwarnings("ignore:The garbage collector")
async def test_a_dropped_connection_frees_its_locks(proxied, bank):
    connection = await proxied.connect()
    await connection.execute(DEPOSIT)
    del connection
    gc.collect()
    await until_unlocked(bank)
    assert balances(bank)[0] == 10


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_engine_outlives_its_loop(bank, url):
    engine = create_async_engine(url)

    @transactional
    async def deposit(connection):
        await connection.execute(DEPOSIT)

    for _ in range(2):
        asyncio.run(deposit(engine))
    asyncio.run(engine.dispose())
    assert balances(bank)[0] == 12


def test_a_blocking_engine_refuses_the_url(cluster):
    with pytest.raises(MissingGreenlet, match="create_async_engine"):
        create_engine(url_of(cluster.url, scheme="quorlite+async")).connect()
