"""Scripted schedules of SQL beside lost locks, absent nodes and changes of schema."""

import asyncio
from itertools import count

import pytest

from quorlite.chaos.inspection import stored_rows
from quorlite.protocol import limits
from quorlite.protocol.catalog import SEQUENCES
from quorlite.protocol.errors import (
    Cancelled,
    Conflict,
    ConstraintViolation,
    SqlError,
    TransactionExpired,
)
from quorlite.protocol.messages import Prepare, Votes
from quorlite.query.write import new_entries
from support import MISSING, put, simulated, sql, still_waiting

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


async def lose_locks(sim, name):
    """End a coordinator's connections, so that the other nodes drop its locks."""
    sim.network.reset(name)
    await asyncio.sleep(1)
    await sim.healthy()


def ids_on(sim, table, *replicas):
    """Integer keys whose rows live on these replicas."""
    coordinator = sim.node("n1").coordinator
    relation = coordinator.schemas.latest.relations[table]
    group_of = coordinator.cluster.placement.group_of
    return (key for key in count(1) if group_of[relation.encode_key([key])[1]] == replicas)


@simulated(nodes=3)
async def test_a_default_with_a_nul_character_stops_no_node(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    await sim["n1"].sql("ALTER TABLE t ADD b DEFAULT (CAST(x'610062' AS TEXT))")
    await sim.settled()
    assert await sim["n2"].rows("SELECT hex(b) FROM t") == [["610062"]]


@simulated(nodes=3, history_seconds=1)
async def test_a_table_that_is_dropped_past_a_lost_lock_is_a_conflict(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    table = sim.node("n1").coordinator.schemas.latest.relations["t"].table.id
    txn = await sim["n1"].begin()
    assert await txn.rows("SELECT count(*) FROM t") == [[1]]
    await lose_locks(sim, "n1")
    await sim["n2"].sql("DROP TABLE t")
    await asyncio.sleep(5)
    assert table not in sim.node("n1").replica.store.tables
    with pytest.raises(Conflict):
        await txn.rows("SELECT count(*) FROM t")


async def find_a_row_absent(sim):
    await sim["n1"].script(
        "CREATE TABLE flags (id INTEGER PRIMARY KEY)",
        "CREATE TABLE other (a)",
        "INSERT INTO other VALUES (1)",
    )
    txn = await sim["n1"].begin()
    assert await txn.rows("SELECT id FROM flags WHERE id = 7") == []
    return txn


@simulated(nodes=3)
async def test_a_row_that_was_absent_stays_so_while_the_transaction_keeps_its_locks(sim):
    txn = await find_a_row_absent(sim)
    insert = await still_waiting(sim["n2"].sql("INSERT INTO flags VALUES (7)"))
    assert await txn.rows("SELECT id FROM flags, other WHERE id = 7") == []
    committed = await txn.commit(put("seen", []))
    assert (await insert)["version"] > committed["version"]


@simulated(nodes=3)
async def test_a_transaction_that_saw_a_row_both_absent_and_present_does_not_commit(sim):
    txn = await find_a_row_absent(sim)
    await lose_locks(sim, "n1")
    await sim["n2"].sql("INSERT INTO flags VALUES (7)")
    with pytest.raises(Conflict):
        again = await txn.rows("SELECT id FROM flags, other WHERE id = 7", strategy="ship")
        await sim["n2"].sql("DELETE FROM flags WHERE id = 7")
        await txn.commit(put("seen", again))
    assert await sim["n3"].get("seen") == MISSING


@simulated(nodes=3)
async def test_a_search_goes_on_seeing_a_row_as_its_transaction_first_did(sim):
    txn = await find_a_row_absent(sim)
    await lose_locks(sim, "n1")
    await sim["n2"].sql("INSERT INTO flags VALUES (7)")
    assert await txn.rows("SELECT id FROM flags WHERE id > 6") == []
    with pytest.raises(Conflict):
        await txn.commit(put("seen", []))


@pytest.mark.parametrize("sees_the_creation", [False, True])
@simulated(nodes=3)
async def test_a_transaction_that_found_a_table_missing_comes_before_its_creation(
    sim, sees_the_creation
):
    txn = await sim["n1"].begin()
    with pytest.raises(SqlError, match="no such table"):
        await txn.sql("SELECT * FROM t")
    creation = sim["n2"].atomic(sql("CREATE TABLE t (a)"), put("made", 1))
    if sees_the_creation:
        await lose_locks(sim, "n1")
        await creation
        with pytest.raises(Conflict):
            await txn.commit(put("seen", await txn.get("made")))
        assert await sim["n3"].get("seen") == MISSING
    else:
        assert await txn.get("made") is None
        waiting = await still_waiting(creation)
        committed = await txn.commit(put("seen", None))
        assert (await waiting)["version"] > committed["version"]


async def commit_beside_a_refused_change(sim, change, row):
    """Have n1 commit both in one batch, which the change's lost locks keep it out of."""
    busy = sim.hold(Prepare, "n1")
    ahead = asyncio.ensure_future(sim["n1"].put("ahead", 1))
    await sim.until(lambda: busy.caught)
    commits = [asyncio.ensure_future(txn.commit()) for txn in (row, change)]
    await asyncio.sleep(0.01)
    sim.network.release(busy)
    await ahead
    await commits[0]
    with pytest.raises(Conflict):
        await commits[1]


@pytest.mark.long
@simulated(nodes=5)
async def test_a_column_that_was_rolled_back_leaves_nothing_on_the_replicas(sim):
    await sim["n1"].script("CREATE TABLE t (id INTEGER PRIMARY KEY)", "INSERT INTO t VALUES (0)")
    near, far = ids_on(sim, "t", "n2", "n3", "n4"), ids_on(sim, "t", "n3", "n4", "n5")
    change = await sim["n1"].begin(
        sql("ALTER TABLE t ADD b INTEGER DEFAULT 666"),
        sql("INSERT INTO t (id) VALUES (?)", [next(far)]),
    )
    await lose_locks(sim, "n1")
    # Its marker lies in the first row's shard, so the far replicas accept both transactions.
    first, second = next(near), next(far)
    rows = await sim["n1"].begin(sql("INSERT INTO t VALUES (?), (?)", [first, second]))
    await commit_beside_a_refused_change(sim, change, rows)

    await sim["n2"].sql("ALTER TABLE t ADD code TEXT DEFAULT 'none'")
    third = next(far)
    await sim["n2"].sql("INSERT INTO t VALUES (?, '007')", [third])
    expected = sorted([[0, "none"], [first, "none"], [second, "none"], [third, "007"]])
    for name in sim.names:
        assert await sim[name].rows("SELECT * FROM t ORDER BY id") == expected


@pytest.mark.parametrize("statement", ["SELECT a FROM t", "UPDATE t SET a = a RETURNING a"])
@simulated(nodes=3)
async def test_rows_of_an_earlier_statement_do_not_break_a_new_unique_index(sim, statement):
    await sim["n1"].script("CREATE TABLE t (a, b NOT NULL)", "INSERT INTO t VALUES (1, 5), (2, 5)")
    await sim["n2"].sql(statement)
    await sim["n1"].sql("UPDATE t SET b = a")
    await sim["n3"].sql("CREATE UNIQUE INDEX one_b ON t (b)")
    assert sorted(await sim["n2"].rows(statement)) == [[1], [2]]


@pytest.mark.parametrize("statement", ["SELECT * FROM t", "INSERT INTO t VALUES (1)"])
@simulated(nodes=3)
async def test_a_table_that_was_moved_off_a_node_does_not_need_that_node(sim, statement):
    await sim["n1"].sql("CREATE TABLE t (a) WITH (nodes = 'n3')")
    await sim["n2"].sql("SELECT * FROM t")
    await sim["n1"].script("DROP TABLE t", "CREATE TABLE t (a)")
    sim.crash("n3")
    assert await sim["n2"].rows(statement) == []


@simulated(nodes=3)
async def test_an_abandoned_index_on_an_absent_node_holds_up_no_other_change(sim, monkeypatch):
    monkeypatch.setattr(new_entries, "STAGED_AT_ONCE", 20)
    await sim["n1"].script(
        "CREATE TABLE t (a) WITH (nodes = 'n3')",
        f"{NUMBERS.format(50)} INSERT INTO t SELECT i FROM n",
    )
    txn = await sim["n1"].begin(sql("CREATE UNIQUE INDEX one_a ON t (a)"))
    await txn.rollback()
    sim.crash("n3")
    await sim["n1"].sql("CREATE TABLE u (a)")
    assert await sim["n2"].rows("SELECT * FROM u") == []


@simulated(nodes=3)
async def test_a_commit_in_doubt_on_one_table_holds_up_no_query_of_another(sim):
    await sim["n1"].script(
        "CREATE TABLE pair (a PRIMARY KEY) WITH (nodes = 'n2,n3')",
        "CREATE TABLE t (a)",
        "INSERT INTO t VALUES (1)",
    )
    await asyncio.sleep(2)
    votes = sim.hold(Votes, "n2", "n1")
    insert = asyncio.ensure_future(sim["n1"].sql("INSERT INTO pair VALUES (1)"))
    await sim.until(lambda: votes.caught)
    sim.crash("n2")
    await asyncio.wait([insert])
    assert insert.exception()
    sim.network.release(votes)
    await asyncio.sleep(3)
    sim.crash("n3")
    await sim.restart("n2")
    await sim["n1"].sql("INSERT INTO t VALUES (2)")
    assert await sim["n1"].rows("SELECT sum(a) FROM t") == [[3]]


@simulated(nodes=3)
async def test_decisions_are_forgotten_while_the_node_of_a_dropped_table_is_away(sim):
    await sim["n1"].script("CREATE TABLE t (a) WITH (nodes = 'n3')", "DROP TABLE t")
    await asyncio.sleep(3)
    sim.crash("n3")
    for number in range(50):
        await sim["n1"].put("k", number)
    await asyncio.sleep(10)
    assert sim.count("n1", "decisions") == 0


@pytest.mark.parametrize("statement", ["INSERT INTO t VALUES (1)", "DELETE FROM t"])
@simulated(nodes=3, idle_transaction_seconds=1)
async def test_a_rollback_that_overtakes_the_first_statement_leaves_no_locks(sim, statement):
    await sim["n1"].sql("CREATE TABLE t (a)")
    txn = await sim["n1"].begin()
    outcome, _ = await asyncio.gather(txn.sql(statement), txn.rollback(), return_exceptions=True)
    assert isinstance(outcome, TransactionExpired)
    assert (await sim["n2"].sql("DELETE FROM t"))["changes"] == 0
    await sim.settled()


@simulated(nodes=3)
async def test_autoincrement_gives_no_id_again_through_another_node(sim):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT)",
        "INSERT INTO t VALUES (1), (2), (3)",
        "DELETE FROM t WHERE id = 3",
    )
    assert (await sim["n2"].sql("INSERT INTO t DEFAULT VALUES"))["last_insert_id"] > 3


@simulated(nodes=3)
async def test_a_cancelled_statement_is_not_run_again(sim):
    await sim["n1"].script("CREATE TABLE t (a)", "CREATE TABLE u (a)")
    await sim["n2"].begin(sql("DELETE FROM u"))
    waiting = await still_waiting(
        sim["n1"].atomic(sql("DELETE FROM t"), sql("DELETE FROM u", id="x"))
    )
    sim.freeze("n1")
    await asyncio.sleep(1)
    sim.thaw("n1")
    await sim.healthy()
    await asyncio.sleep(0.2)
    assert (await sim["n1"].post("/v1/sql/x/cancel"))["cancelled"]
    with pytest.raises(Cancelled):
        await asyncio.wait_for(waiting, 1)


@simulated(nodes=3)
async def test_an_insert_into_a_dropped_table_leaves_no_row_for_its_ids(sim):
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    await sim["n2"].sql("SELECT * FROM t")
    await sim["n1"].sql("DROP TABLE t")
    with pytest.raises(SqlError):
        await sim["n2"].sql("INSERT INTO t DEFAULT VALUES")
    await sim.settled()
    assert [row for row in stored_rows(sim, "n1", SEQUENCES.id).values() if row.values] == []


@simulated(nodes=3)
async def test_a_partial_unique_index_that_names_the_rowid_is_enforced(sim):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a)",
        "CREATE UNIQUE INDEX one_a ON t (a) WHERE rowid > 100",
        "INSERT INTO t VALUES (101, 'x')",
    )
    with pytest.raises(ConstraintViolation):
        await sim["n2"].sql("INSERT INTO t VALUES (102, 'x')")


@simulated(nodes=3)
async def test_a_value_too_large_for_a_message_costs_no_other_transaction(sim, monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 2 * limits.MIB)
    sim.crash(*sim.names)
    await sim.restart(*sim.names)
    await sim["n1"].script(
        "CREATE TABLE t (a) WITH (nodes = 'n3')",
        f"{NUMBERS.format(3000)} INSERT INTO t SELECT i FROM n",
    )
    other = await sim["n1"].begin(sql("SELECT count(*) FROM t"))
    query = "SELECT length(max(iif(a = 3000, zeroblob(3000000), NULL))) FROM t"
    assert await sim["n1"].rows(query) == [[3000000]]
    await other.commit(put("k", 1))
    assert await sim["n2"].get("k") == 1


@simulated(nodes=3)
async def test_a_unique_index_whose_locks_were_lost_does_not_commit(sim, monkeypatch):
    monkeypatch.setattr(new_entries, "STAGED_AT_ONCE", 20)
    await sim["n1"].script(
        "CREATE TABLE t (a)", f"{NUMBERS.format(50)} INSERT INTO t SELECT i FROM n"
    )
    txn = await sim["n1"].begin(sql("CREATE UNIQUE INDEX one_a ON t (a)"))
    await lose_locks(sim, "n1")
    await sim["n2"].sql("INSERT INTO t VALUES (7)")
    with pytest.raises(Conflict):
        await txn.commit()
    assert await sim["n3"].rows("SELECT count(*) FROM t WHERE a = 7") == [[2]]


@simulated(nodes=3)
async def test_a_writer_that_lost_its_locks_does_not_slip_past_a_new_unique_index(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 2)")
    writer = await sim["n1"].begin(sql("INSERT INTO t VALUES (5, 2)"))
    await lose_locks(sim, "n1")
    await sim["n2"].sql("CREATE UNIQUE INDEX one_b ON t (b)")
    with pytest.raises(Conflict):
        await writer.commit()
    assert await sim["n3"].rows("SELECT * FROM t") == [[1, 2]]
