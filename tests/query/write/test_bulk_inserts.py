"""A large INSERT guesses that its rows are new, and prepare catches it when they are not."""

import pytest

from quorlite.protocol import limits
from quorlite.protocol.errors import ConstraintViolation, TooLarge
from quorlite.protocol.messages import Apply, CompareLog, Prepare, Repair
from support import simulated, sql, still_waiting

ROWS = 600
TABLE = "CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE, n)"
INSERT = "INSERT INTO t VALUES " + ",".join(["(?, ?, 7)"] * ROWS)
VALUES = [value for number in range(ROWS) for value in (number, f"u{number}")]


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(limits, "SLICE_ROWS", 50)


@pytest.mark.long
@simulated(nodes=5)
async def test_it_locks_only_its_tables_marker_before_prepare(sim):
    await sim["n1"].script(TABLE, "SELECT * FROM t")
    alone = await sim["n1"].sql(INSERT, VALUES)
    assert (alone["changes"], alone["stats"]["rounds"]) == (ROWS, 1)
    assert await sim["n2"].rows("SELECT count(*), sum(n) FROM t") == [[ROWS, 7 * ROWS]]
    assert await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]
    # The tombstones that this leaves do not stand in the way.
    await sim["n2"].sql("DELETE FROM t")
    assert (await sim["n1"].sql(INSERT, VALUES))["stats"]["rounds"] == 1


@pytest.mark.parametrize(("row", "column"), [("599, 'x'", "id"), ("-1, 'u599'", "u")])
@simulated(nodes=3)
async def test_a_taken_key_fails_it_though_its_own_node_has_missed_the_row(sim, row, column):
    await sim["n1"].sql(TABLE)
    await sim.settled()
    sim.hold((Prepare, Apply, Repair), source="n2", target="n1")
    sim.hold(CompareLog, source="n1")
    await sim["n2"].sql(f"INSERT INTO t VALUES ({row}, 1)")
    with pytest.raises(ConstraintViolation, match=f"UNIQUE constraint failed: t.{column}"):
        await sim["n1"].sql(INSERT, VALUES)
    assert await sim["n3"].rows("SELECT count(*) FROM t") == [[1]]


@pytest.mark.parametrize("read", ["id = 599", "id > 590", "n = 7", "n + 0 = 7"])
@simulated(nodes=3)
async def test_it_waits_for_a_reader_that_has_locked_the_place_of_a_row(sim, read):
    await sim["n1"].script(TABLE, "CREATE INDEX by_n ON t (n)")
    reader = await sim["n2"].begin(sql(f"SELECT * FROM t WHERE {read}"))
    inserting = await still_waiting(sim["n1"].sql(INSERT, VALUES))
    await reader.commit()
    assert (await inserting)["changes"] == ROWS


@simulated(nodes=1, replicas=1)
async def test_an_open_transaction_hears_of_a_taken_key_at_once(sim):
    await sim["n1"].script(TABLE, "INSERT INTO t VALUES (599, 'x', 1)")
    txn = await sim["n1"].begin()
    with pytest.raises(ConstraintViolation):
        await txn.sql(INSERT, VALUES)


@pytest.mark.parametrize("limit", ["transaction_rows", "transaction_bytes"])
def test_the_limits_of_a_transaction_hold(limit):
    @simulated(nodes=1, replicas=1, **{limit: 500 if limit.endswith("rows") else 20_000})
    async def scenario(sim):
        await sim["n1"].sql(TABLE)
        with pytest.raises(TooLarge, match=limit):
            await sim["n1"].sql(INSERT, VALUES)

    scenario()
