"""What a `Database` keeps of a connection, and the `with` form of savepoints."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

import quorlite


@pytest.fixture
def own(cluster):
    """A database of the test's own, since settings stay, and an empty table."""
    with quorlite.connect(cluster.url) as db:
        table = f"t_{secrets.token_hex(4)}"
        db.sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY)")
        yield db, table


def test_a_database_keeps_its_pragmas_and_a_transaction_its_own(own):
    db, table = own
    db.sql("PRAGMA recursive_triggers = ON")
    both = "SELECT * FROM pragma_recursive_triggers, pragma_foreign_keys"
    with db.transaction() as txn:
        txn.sql("PRAGMA foreign_keys = OFF")
        assert txn.sql(both).rows == [[1, 0]]
    assert db.atomic([{"op": "sql", "sql": both}]).results[0]["rows"] == [[1, 1]]
    assert quorlite.transactional(lambda txn: txn.sql(both).rows)(db) == [[1, 1]]
    db.sql("PRAGMA query_only = ON")
    for write in db.put, db.add, db.transaction().put, lambda *_: db.sql(f"DELETE FROM {table}"):
        with pytest.raises(quorlite.SqlError, match="readonly"):
            write(table, 1)


def test_each_thread_has_its_own_counters_and_a_repeat_stays_a_repeat(own):
    db, table = own

    def last():
        return db.sql("SELECT last_insert_rowid(), total_changes()").rows

    assert last() == [[0, 0]]
    with db.transaction() as txn:
        txn.sql(f"INSERT INTO {table} VALUES (4), (5)")
    with ThreadPoolExecutor(1) as other:
        assert isinstance(other.submit(last).exception(), quorlite.Unsupported)
        for _ in range(2):
            other.submit(db.sql, f"INSERT INTO {table} VALUES (9)", idempotency_key=table).result()
        assert other.submit(last).result()[0][0] == 9
    assert last() == [[5, 2]]


def test_a_savepoints_block_is_undone_if_it_raises(own):
    db, table = own
    with db.transaction() as txn, txn.savepoint():
        txn.put(table, "kept")
        with pytest.raises(quorlite.ConstraintViolation), txn.savepoint():
            txn.put(table, "undone")
            txn.sql(f"INSERT INTO {table} VALUES (1)")
            txn.sql(f"INSERT INTO {table} VALUES (1)")
    assert (db.get(table), db.sql(f"SELECT * FROM {table}").rows) == ("kept", [])


def test_a_block_that_cannot_be_undone_ends_its_transaction(own):
    db, table = own
    txn = db.transaction()
    txn.sql("SAVEPOINT outer")
    with pytest.raises(quorlite.SqlError, match="no such savepoint"), txn.savepoint():
        txn.put(table, 1)
        txn.sql("RELEASE outer")
        raise KeyError
    with pytest.raises(quorlite.SqlError, match="rolled this transaction back"):
        txn.commit()


async def test_savepoints_and_counters_under_asyncio(cluster, own):
    _, table = own
    async with await quorlite.connect_async(cluster.url) as db:

        async def insert(number):
            async with db.transaction() as txn:
                with pytest.raises(KeyError):
                    async with txn.savepoint():
                        await txn.sql(f"INSERT INTO {table} VALUES (?)", [-number])
                        raise KeyError
                await txn.sql(f"INSERT INTO {table} VALUES (?)", [number])
            return (await db.sql("SELECT last_insert_rowid()")).rows

        assert await asyncio.gather(insert(1), insert(2)) == [[[1]], [[2]]]
        assert (await db.sql(f"SELECT * FROM {table} ORDER BY id")).rows == [[1], [2]]
