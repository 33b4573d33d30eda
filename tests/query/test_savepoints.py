"""Savepoints undo what SQLite's do, and a request that fails is undone with its savepoints."""

from random import Random

import apsw
import pytest

from quorlite.protocol import limits
from quorlite.protocol.errors import (
    Conflict,
    ConstraintViolation,
    QuorliteError,
    SqlError,
    TooLarge,
    Unsupported,
)
from support import MISSING, delete, get, put, scan, simulated, sql

TABLE = "CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE, n)"
TOTALS = "SELECT n, count(*), max(u) FROM t GROUP BY n"
QUERIES = [
    "SELECT * FROM t ORDER BY id",
    "SELECT id FROM t WHERE n = 1 ORDER BY id",
    "SELECT * FROM totals ORDER BY 1",
    "SELECT name FROM pragma_table_info('other')",
    "PRAGMA user_version",
]


def random_statement(random):
    name, (a, b) = random.choice(["a", "A", '"b"', "c"]), random.sample(range(6), 2)
    return random.choice(
        [
            *[f"SAVEPOINT {name}", f"ROLLBACK TO {name}"] * 3,
            f"RELEASE {name}",
            f"RELEASE SAVEPOINT {name}",
            *[f"INSERT INTO t VALUES ({a}, {b}, {a % 2})"] * 2,
            f"REPLACE INTO t VALUES ({a}, {b}, {b % 2})",
            f"UPDATE t SET n = 1 - n WHERE id >= {a}",
            f"DELETE FROM t WHERE u = {a}",
            random.choice([f"CREATE TABLE other (c{a})", "DROP TABLE other"]),
            f"PRAGMA user_version = {a}",
            *random.sample(QUERIES, 3),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
@simulated()
async def test_requests_agree_with_sqlite(sim, seed):
    random, judge, index = Random(seed), apsw.Connection(""), "CREATE INDEX by_n ON t (n)"
    await sim["n1"].script(TABLE, index, f"CREATE MATERIALIZED VIEW totals AS {TOTALS}")
    judge.execute(f"{TABLE}; {index}; CREATE VIEW totals AS {TOTALS}")
    kept = []

    def in_sqlite(statements):
        return [[list(row) for row in judge.execute(each)] for each in statements]

    txn = await sim["n2"].begin(deferred=bool(seed % 2))
    judge.execute("BEGIN")
    for _ in range(70):
        request = [random_statement(random) for _ in range(random.randint(1, 3))]
        try:
            expected = in_sqlite(request)
            kept += request
        except apsw.Error as error:
            in_sqlite(["ROLLBACK", "BEGIN", *kept])
            expected = str(error)
        try:
            assert [result["rows"] for result in await txn.run(*map(sql, request))] == expected
        except QuorliteError as error:
            assert getattr(error, "problem", error.message) == expected
    await txn.commit()
    assert [await sim["n3"].rows(query) for query in QUERIES] == in_sqlite(QUERIES)
    assert await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]


@simulated()
async def test_key_operations_are_undone_inside_one_request(sim):
    await sim["n1"].put("k/old", 1)
    undone = [put("k/a", 2), put("k/b", 2), delete("k/old"), scan("k/")]
    ops = [put("k/a", 1), sql("SAVEPOINT s"), *undone, sql("ROLLBACK TO s"), put("k/c", 3)]
    *_, listed = (await sim["n1"].atomic(*ops, scan("k/")))["results"]
    assert {i["key"]: i["value"] for i in listed["items"]} == {"k/a": 1, "k/c": 3, "k/old": 1}
    assert [await sim["n2"].get(key) for key in ("k/a", "k/b", "k/old")] == [1, MISSING, 1]


@simulated()
async def test_a_savepoint_locks_nothing_and_takes_no_snapshot(sim):
    txn = await sim["n1"].begin(sql("SAVEPOINT s"), sql("PRAGMA foreign_keys = 1"), deferred=True)
    await sim["n2"].put("k", 1)
    assert await txn.get("k") == 1
    await txn.run(sql("SAVEPOINT inner"), sql("ROLLBACK TO s"))
    await sim["n2"].put("k", 2)
    # What was read before a ROLLBACK TO has still been read.
    with pytest.raises(Conflict):
        await txn.run(put("other", 1))


@simulated()
async def test_savepoints_in_a_read_only_transaction_and_in_none(sim):
    txn = await sim["n1"].begin(sql("SAVEPOINT s"), get("k"), read_only=True)
    with pytest.raises(SqlError, match="no such table"):
        await txn.run(sql("RELEASE s"), sql("SELECT * FROM missing"))
    await txn.run(sql("ROLLBACK TRANSACTION TO SAVEPOINT s"), sql("RELEASE s"))
    with pytest.raises(SqlError, match="no such savepoint: s"):
        await txn.sql("RELEASE s")
    with pytest.raises(SqlError, match="syntax error"):
        await txn.sql("SAVEPOINT select")
    with pytest.raises(Unsupported, match="Begin a transaction"):
        await sim["n1"].sql("SAVEPOINT s")


@simulated()
async def test_rows_of_an_undone_schema_change_do_not_reach_the_commit(sim):
    await sim["n1"].script(TABLE, "INSERT INTO t VALUES (1, 1, 1)")
    txn = await sim["n1"].begin(sql("INSERT INTO t VALUES (2, 2, 1)"), sql("SAVEPOINT s"))
    for each in ("ALTER TABLE t ADD more DEFAULT 7", "UPDATE t SET more = 8", "DROP TABLE t"):
        await txn.sql(each)
    await txn.run(sql("ROLLBACK TO s"), sql("ALTER TABLE t ADD other DEFAULT 9"))
    with pytest.raises(ConstraintViolation):
        await txn.sql("CREATE UNIQUE INDEX one_n ON t (n)")
    await txn.commit()
    assert await sim["n2"].rows("SELECT * FROM t ORDER BY id") == [[1, 1, 1, 9], [2, 2, 1, 9]]


@simulated(transaction_bytes=10_000)
async def test_depth_and_kept_bytes_are_limited(sim, monkeypatch):
    monkeypatch.setattr(limits, "SAVEPOINT_DEPTH", 20)
    txn = await sim["n1"].begin(sql("SAVEPOINT outer"))
    for _ in range(30):
        await txn.run(sql("SAVEPOINT s"), put("k", "x" * 1000))
        await txn.sql("RELEASE s")
    with pytest.raises(TooLarge, match="transaction_bytes"):
        await txn.run(*[sql("SAVEPOINT s"), put("k", "x" * 1000)] * 15)
    with pytest.raises(TooLarge, match="20 savepoints"):
        await sim["n1"].atomic(*[sql("SAVEPOINT s")] * 21)
