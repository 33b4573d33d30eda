"""Many new rows travel as a block, and must be as safe as the same rows one by one."""

import asyncio
from itertools import count

import pytest

from quorlite.protocol import limits
from quorlite.protocol.blocks import Block
from quorlite.protocol.errors import ConstraintViolation, OutcomeUnknown
from quorlite.protocol.messages import Apply
from support import Cluster, simulated, sql, still_waiting

ROWS = 150
SCHEMA = ("CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE, n)", "CREATE INDEX by_n ON t (n)")
INSERT = "INSERT INTO t VALUES " + ",".join(["(?, ?, 7)"] * ROWS)
# The odd ids are within the bounds of a block, and not in it.
VALUES = [value for number in range(ROWS) for value in (2 * number, f"u{number}")]
TOTALS = "SELECT count(*), total(n) FROM t"


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(limits, "SLICE_ROWS", 20)


async def ready(sim):
    await sim["n1"].script(*SCHEMA)
    for name in ("n1", "n2", "n3"):
        await sim[name].rows(TOTALS)
    await sim.settled()


def blocks_on(sim, name):
    commits = sim.node(name).replica.participant.prepared.values()
    units = (unit for each in commits for record in each.records.values() for unit in record)
    return [block for unit in units for block in unit.blocks]


async def acknowledged_but_not_applied(sim):
    await ready(sim)
    held = [sim.hold(Apply, target=name) for name in ("n2", "n3")]
    await sim["n1"].sql(INSERT, VALUES)
    await sim.until(lambda: blocks_on(sim, "n2") and blocks_on(sim, "n3"))
    return held


@simulated(nodes=3)
async def test_no_replica_takes_an_undisturbed_block_apart(sim):
    await ready(sim)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("items", "rows"):
            patch.delattr(Block, name)
        held = sim.hold(Apply, target="n2")
        await sim["n1"].sql(INSERT, VALUES)
        await asyncio.sleep(0.05)
        assert sum(block.count for block in blocks_on(sim, "n2")) == 2 * ROWS
        sim.network.release(held)
        await sim.settled()
    assert await sim["n2"].rows(TOTALS) == [[ROWS, 7 * ROWS]]


@pytest.mark.parametrize(
    ("condition", "found"),
    [("id = 8", 1), ("u = 'u4'", 1), ("id > 7 AND id < 9", 1), ("n = 7", ROWS), ("n + 0", ROWS)],
)
@pytest.mark.parametrize("locks", [False, True])
@simulated(nodes=3)
async def test_a_reader_waits_for_a_prepared_block(sim, condition, found, locks):
    held = await acknowledged_but_not_applied(sim)
    query = sql(f"SELECT id FROM t WHERE {condition}")
    reading = await still_waiting(sim["n2"].begin(query) if locks else sim["n2"].atomic(query))
    for hold in held:
        sim.network.release(hold)
    answer = await reading
    [result] = answer.results if locks else answer["results"]
    assert len(result["rows"]) == found


@simulated(nodes=3)
async def test_a_prepared_block_holds_up_a_writer_of_its_own_keys_only(sim):
    held = await acknowledged_but_not_applied(sim)
    await asyncio.wait_for(sim["n2"].sql("INSERT INTO t VALUES (9, 'u4x', 1)"), 0.1)
    rival = await still_waiting(sim["n2"].sql(INSERT, VALUES), 0.1)
    for hold in held:
        sim.network.release(hold)
    with pytest.raises(ConstraintViolation):
        await rival
    assert await sim["n3"].rows(TOTALS) == [[ROWS + 1, 7 * ROWS + 1]]


@simulated(nodes=3)
async def test_a_later_write_that_overtakes_a_block_is_kept(sim):
    await ready(sim)
    held = sim.hold(Apply, source="n1", target="n3")
    await sim["n1"].sql(INSERT, VALUES)
    await sim["n2"].script("UPDATE t SET n = 8 WHERE id = 8", "DELETE FROM t WHERE id = 10")
    assert blocks_on(sim, "n3")
    sim.network.release(held)
    await sim.settled()
    assert await sim["n3"].rows(TOTALS) == [[ROWS - 1, 7 * ROWS - 6]]
    assert await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]


@simulated(nodes=3)
async def test_a_block_may_come_in_the_commit_that_makes_its_table(sim):
    await sim["n1"].atomic(
        sql(SCHEMA[0]), sql(INSERT, VALUES), sql("ALTER TABLE t ADD m DEFAULT 2")
    )
    await sim.settled()
    assert await sim["n3"].rows("SELECT count(*), total(n * m) FROM t") == [[ROWS, 14 * ROWS]]


async def insert_with_crash(sim, victims, step):
    """What the client was told, and whether the rows are there; None past the last step."""
    await ready(sim)
    loop = sim.processes[victims[0]].loop
    last = loop.steps + step
    loop.after_step = lambda: loop.steps == last and sim.crash(*victims)
    try:
        await sim["n1"].sql(INSERT, VALUES)
        told = "committed"
    except OutcomeUnknown:
        told = "unknown"
    await asyncio.sleep(0.005)
    loop.after_step = None
    if not loop.crashed:
        return None
    await sim.restart(*victims)
    await sim.settled()
    [[rows, total]] = await sim["n2"].rows(TOTALS)
    assert (rows, total) in ((0, 0), (ROWS, 7 * ROWS))
    assert await sim["n3"].rows("PRAGMA integrity_check") == [["ok"]]
    return told, rows > 0


@pytest.mark.long
@pytest.mark.parametrize("victims", [["n1"], ["n2", "n1", "n3"]], ids=["coordinator", "all"])
def test_a_crash_at_any_step_leaves_all_of_the_rows_or_none(victims):
    seen = set()
    for step in count(1):
        with Cluster(nodes=3) as sim:
            outcome = sim.run(insert_with_crash(sim, victims, step))
        if outcome is None:
            break
        seen.add(outcome)
    assert seen == {("unknown", False), ("unknown", True), ("committed", True)}
