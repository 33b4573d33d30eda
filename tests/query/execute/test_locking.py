"""What statements lock, and what they see of each other."""

import asyncio

import pytest

from quorlite.protocol.errors import BadRequest, ConstraintViolation, Deadlock, SqlError, TooLarge
from quorlite.protocol.messages import LockKeys, LockSpans, RunFragments
from support import get, put, simulated, sql, still_waiting


async def accounts(sim):
    await sim["n1"].script(
        "CREATE TABLE accounts (id INTEGER PRIMARY KEY, owner TEXT UNIQUE, balance INT)",
        "INSERT INTO accounts VALUES (1, 'a', 10), (2, 'b', 20), (3, 'c', 30)",
    )


def watched(sim, *kinds):
    seen = []

    def note(source, target, message):
        if isinstance(message, kinds):
            seen.append(message)
        return False

    sim.network.hold(note)
    return seen


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE accounts SET balance = balance + 1 WHERE id = 2",
        "SELECT * FROM accounts WHERE id = '2' FOR UPDATE",
        "SELECT balance FROM accounts WHERE 2 = id AND balance > 0",
    ],
)
@simulated(nodes=5)
async def test_a_statement_by_key_touches_one_shard(sim, statement):
    await accounts(sim)
    seen = watched(sim, LockKeys, LockSpans, RunFragments)
    await (await sim["n1"].begin(sql(statement))).commit()
    assert {type(message) for message in seen} == {LockKeys}
    assert len({claim.item.shard for message in seen for claim in message.claims}) == 1


@simulated(nodes=5)
async def test_writers_of_different_rows_do_not_wait_for_each_other(sim):
    await accounts(sim)
    first = await sim["n1"].begin(sql("UPDATE accounts SET balance = 0 WHERE id = 1"))
    second = await sim["n2"].begin(sql("UPDATE accounts SET balance = 0 WHERE owner = 'b'"))
    await sim["n3"].sql("INSERT INTO accounts VALUES (4, 'd', 40)")
    same_row = await still_waiting(sim["n3"].sql("UPDATE accounts SET balance = 7 WHERE id = 2"))
    await first.commit()
    await second.commit()
    await same_row
    assert await sim["n4"].rows("SELECT balance FROM accounts ORDER BY id") == [
        [0], [7], [30], [40],
    ]  # fmt: skip


@simulated(nodes=5)
async def test_a_scan_keeps_out_phantoms(sim):
    await accounts(sim)
    total = "SELECT sum(balance) FROM accounts WHERE balance > 15"
    reader = await sim["n1"].begin(sql(total))
    insert = await still_waiting(sim["n2"].sql("INSERT INTO accounts VALUES (9, 'z', 99)"))
    assert await reader.rows(total) == [[50]]
    await reader.commit()
    await insert
    assert await sim["n3"].rows(total) == [[149]]


@simulated(nodes=5)
async def test_an_absent_key_is_locked_too(sim):
    await accounts(sim)
    reader = await sim["n1"].begin(sql("SELECT * FROM accounts WHERE owner = 'z'"))
    insert = await still_waiting(sim["n2"].sql("INSERT INTO accounts VALUES (9, 'z', 99)"))
    await reader.commit()
    await insert


@simulated(nodes=5)
async def test_a_prefix_of_the_shard_key_locks_only_its_own_rows(sim):
    await sim["n1"].script(
        "CREATE TABLE lines (sale, line, PRIMARY KEY (sale, line)) WITH (shard_key = 'sale')",
        "INSERT INTO lines VALUES (1, 1), (1, 2), (2, 1)",
    )
    txn = await sim["n1"].begin(sql("DELETE FROM lines WHERE sale = 1"))
    await sim["n2"].sql("INSERT INTO lines VALUES (2, 2)")
    blocked = await still_waiting(sim["n2"].sql("INSERT INTO lines VALUES (1, 3)"))
    await txn.commit()
    await blocked
    assert await sim["n3"].rows("SELECT * FROM lines ORDER BY 1, 2") == [[1, 3], [2, 1], [2, 2]]


@simulated(nodes=5)
async def test_write_skew_is_a_deadlock(sim):
    await accounts(sim)
    total = sql("SELECT sum(balance) FROM accounts")
    first, second = await sim["n1"].begin(total), await sim["n2"].begin(total)
    older = await still_waiting(first.sql("UPDATE accounts SET balance = -40 WHERE id = 1"))
    with pytest.raises(Deadlock):
        await second.sql("UPDATE accounts SET balance = -40 WHERE id = 2")
    await older
    await first.commit()
    await sim.settled()


@simulated(nodes=5)
async def test_for_update_makes_the_second_reader_wait(sim):
    await accounts(sim)
    read = "SELECT balance FROM accounts WHERE id = 1 FOR UPDATE"
    first, second = await sim["n1"].begin(sql(read)), await sim["n2"].begin()
    waiting = await still_waiting(second.rows(read))
    await first.commit(sql("UPDATE accounts SET balance = 11 WHERE id = 1"))
    assert await waiting == [[11]]


@simulated(nodes=5)
async def test_a_snapshot_neither_waits_nor_moves(sim):
    await accounts(sim)
    await sim["n1"].sql("CREATE INDEX by_balance ON accounts (balance)")
    snapshot = await sim["n2"].begin(read_only=True)
    writer = await sim["n1"].begin(sql("UPDATE accounts SET balance = 20, owner = owner || '2'"))
    assert await sim["n3"].rows("SELECT sum(balance) FROM accounts") == [[60]]
    await writer.commit(sql("DELETE FROM accounts WHERE id = 2"))
    await sim["n1"].sql("INSERT INTO accounts VALUES (4, 'b', 20)")
    for condition in ("balance = 20", "owner = 'b'", "id = 2", "balance BETWEEN 11 AND 29"):
        assert await snapshot.rows(f"SELECT id FROM accounts WHERE {condition}") == [[2]]
    with pytest.raises(BadRequest, match="read-only"):
        await snapshot.sql("DELETE FROM accounts")


@simulated(nodes=5)
async def test_a_transaction_sees_its_own_writes_through_sql_and_keys(sim):
    await accounts(sim)
    txn = await sim["n1"].begin(
        sql("DELETE FROM accounts WHERE id = 1"),
        sql("UPDATE accounts SET id = 7 WHERE id = 2"),
        put("b", 5),
        sql("INSERT INTO kv VALUES ('c', '6')"),
    )
    joined = "SELECT id, value FROM accounts JOIN kv ON key = owner ORDER BY id"
    assert await txn.rows(joined) == [[3, "6"], [7, "5"]]
    assert (await txn.run(get("c")))[0]["value"] == 6
    assert await sim["n2"].rows(joined) == []
    await txn.commit()
    assert await sim["n2"].rows(joined) == [[3, "6"], [7, "5"]]


@simulated(nodes=5)
async def test_a_failed_statement_leaves_nothing_and_the_transaction_goes_on(sim):
    await accounts(sim)
    txn = await sim["n1"].begin(sql("INSERT INTO accounts VALUES (4, 'd', 0)"))
    with pytest.raises(ConstraintViolation, match=r"accounts\.owner"):
        await txn.sql("INSERT INTO accounts VALUES (5, 'e', 0), (6, 'a', 0)")
    with pytest.raises(SqlError):
        await txn.run(sql("DELETE FROM accounts"), sql("SELECT nothing"))
    await txn.commit()
    assert await sim["n2"].rows("SELECT id FROM accounts") == [[1], [2], [3], [4]]


@simulated(nodes=5)
async def test_one_of_many_inserts_of_a_unique_value_wins(sim):
    await accounts(sim)
    insert = "INSERT INTO accounts (owner) VALUES ('same')"
    attempts = [sim[name].sql(insert) for name in sim.names * 2]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == [
        *["ConstraintViolation"] * 9,
        "dict",
    ]
    await sim.settled()


@simulated(nodes=5)
async def test_concurrent_upserts_and_automatic_ids_lose_nothing(sim):
    await accounts(sim)
    upsert = (
        "INSERT INTO accounts (owner, balance) VALUES (?, 1) "
        "ON CONFLICT (owner) DO UPDATE SET balance = balance + 1"
    )
    await asyncio.gather(
        *[sim[name].sql(upsert, [f"new{n % 4}"]) for name in sim.names for n in range(8)]
    )
    totals = "SELECT count(DISTINCT id), min(balance), max(balance) FROM accounts WHERE id > 3"
    assert await sim["n1"].rows(totals) == [[4, 10, 10]]


@simulated(nodes=5)
async def test_a_repeated_statement_is_applied_once(sim):
    await accounts(sim)
    insert = "INSERT INTO accounts (balance) VALUES (random()) RETURNING id, balance"
    assert await sim["n1"].sql(insert, key="once") == await sim["n2"].sql(insert, key="once")
    assert await sim["n3"].rows("SELECT count(*) FROM accounts") == [[4]]


@simulated(statement_seconds=1)
async def test_statements_that_overlap_each_have_their_own_time_limit(sim):
    update = "UPDATE t SET n = n + 1 WHERE id = ?"
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n)", "INSERT INTO t VALUES (1, 0)"
    )
    await sim["n1"].begin(sql(update, [1]))

    async def seconds_until_stopped(after):
        await asyncio.sleep(after)
        txn, began = await sim["n1"].begin(), sim.scheduler.now
        with pytest.raises(TooLarge, match="statement_seconds"):
            await txn.sql(update, [1])
        return round(sim.scheduler.now - began, 1)

    assert await asyncio.gather(*map(seconds_until_stopped, (0.2, 0.5, 2))) == [1, 1, 1]
