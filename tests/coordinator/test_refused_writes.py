"""A statement that keeps part of its writes, and a commit that leaves its transaction open."""

import asyncio

import pytest

from quorlite.protocol.errors import ConstraintViolation, TransactionExpired
from support import put, simulated, sql

TABLES = (
    "CREATE TABLE t (id INTEGER PRIMARY KEY)",
    "CREATE TABLE child (parent REFERENCES t DEFERRABLE INITIALLY DEFERRED, u UNIQUE)",
    "INSERT INTO t VALUES (0)",
)


def partly(number):
    return f"INSERT OR FAIL INTO t VALUES ({number}), (0)"


async def kept_by(request):
    with pytest.raises(ConstraintViolation) as caught:
        await request
    assert caught.value.sqlite_code == "SQLITE_CONSTRAINT_PRIMARYKEY"
    return caught.value.kept and caught.value.kept["changes"]


async def ids(sim):
    return [number for [number] in await sim["n3"].rows("SELECT id FROM t WHERE id ORDER BY id")]


@simulated()
async def test_only_a_requests_one_statement_keeps_its_writes(sim):
    via = sim["n1"]
    await via.script(*TABLES)
    assert await kept_by(via.sql(partly(1), key="once")) == 1
    assert await ids(sim) == [1]
    await via.sql("DELETE FROM t WHERE id = 1")
    assert await kept_by(sim["n2"].sql(partly(1), key="once")) == 1
    assert await asyncio.gather(*[kept_by(via.sql(partly(n))) for n in (2, 3)]) == [1, 1]
    assert await kept_by(via.atomic(put("k", 1), sql(partly(4)))) is None
    assert await kept_by(via.begin(sql(partly(5)))) is None
    assert await kept_by((await via.begin()).commit(sql(partly(6)))) is None
    txn = await via.begin()
    assert await kept_by(txn.sql(partly(7))) == 1
    assert await kept_by(txn.run(sql("SELECT 1"), sql(partly(8)))) is None
    await txn.commit()
    assert await ids(sim) == [2, 3, 7]
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY") as caught:
        await via.sql("INSERT OR FAIL INTO child VALUES (9, 1), (9, 1)")
    assert (caught.value.kept, await via.rows("SELECT * FROM child")) == (None, [])


@simulated()
async def test_a_delayed_repeat_of_a_refused_commit_commits_nothing(sim):
    await sim["n1"].script(*TABLES)
    txn = await sim["n1"].begin(sql("INSERT INTO child VALUES (1, 1)"))

    def commit(key, node="n1"):
        return sim[node].post(f"/v1/txns/{txn.token}/commit", key, stay_open=True)

    for statement in ("INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)"):
        with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
            await commit("first")
        await txn.sql(statement)
    with pytest.raises(TransactionExpired):
        await commit("first", "n2")
    assert await ids(sim) == []
    committed = await commit("second")
    assert (await commit("second", "n2"), await ids(sim)) == (committed, [1, 2])


@simulated()
async def test_a_refused_commit_otherwise_ends_the_transaction(sim):
    await sim["n1"].script(*TABLES)
    txn = await sim["n1"].begin(sql("INSERT INTO child VALUES (1, 1)"))
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await txn.commit(key="only")
    assert not sim.node("n1").coordinator.transactions.by_token
