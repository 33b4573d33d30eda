"""A query waits for, and fetches, the writes of the tables that it reads and no others."""

import asyncio

import pytest

from quorlite.nodes.reader import Reader
from quorlite.protocol import limits
from quorlite.protocol.messages import CompareLog, Fetch
from quorlite.replication.catch_up import CatchUp
from support import backed_up, keys_of, simulated, sql, still_waiting

TABLES = (
    "CREATE TABLE small (a)",
    "CREATE TABLE imported (a)",
    "INSERT INTO small VALUES (1), (2)",
)
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 40)"


def record(sim, kind):
    """List every message of a kind that is sent from now on."""
    sent = []
    sim.network.hold(lambda _, __, message: isinstance(message, kind) and sent.append(message))
    return sent


def hold_decisions(sim):
    """Keep every commit prepared at its replicas, until the function that is returned is called."""
    participants, held = [sim.node(name).replica.participant for name in sim.processes], []
    for each in participants:
        each.settle = lambda *decided, each=each: held.append((each, decided))

    def release():
        for each in participants:
            del each.settle
        for each, decided in held:
            each.settle(*decided)

    return release


async def miss(sim, monkeypatch, *statements):
    """Have n3 miss some writes, and come back without catching up by itself."""
    sim.crash("n3")
    await sim["n1"].script(*statements)
    monkeypatch.setattr(CatchUp, "_round", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(Reader, "_repair", lambda *_: None)
    await sim.restart("n3")


@pytest.mark.parametrize(
    "held",
    [
        f"{NUMBERS} INSERT INTO imported SELECT i FROM n",
        "CREATE INDEX by_a ON imported (a)",
    ],
)
@simulated(nodes=3, shards=4)
async def test_scans_and_exports_do_not_wait_for_a_prepared_commit_of_another_table(sim, held):
    await sim["n1"].script(*TABLES)
    await sim["n1"].put("k", 1)
    await sim["n2"].rows("SELECT * FROM small, imported")
    await sim.settled()
    release = hold_decisions(sim)
    version = (await sim["n1"].sql(held))["version"]
    # By now anti-entropy is waiting for that commit too.
    await asyncio.sleep(limits.REPAIR_SECONDS)
    own = await still_waiting(sim["n2"].rows("SELECT count(*) FROM small, imported"))
    async with asyncio.timeout(0.1):
        assert await sim["n2"].rows("SELECT sum(a) FROM small") == [[3]]
        assert await sim["n2"].rows("SELECT key FROM kv") == [["k"]]
        assert keys_of(await sim["n2"].page()) == ["k"]
        if "INSERT" in held:
            assert len(await backed_up(sim["n2"], "small")) == 2
            target = f"/v1/partitions/rows?version={version}&shards=0,1,2,3"
            page = await sim["n2"].post(target, sql="SELECT a FROM small")
            assert sorted(page["rows"]) == [[1], [2]]
    assert sim.node("n2").replica.participant.prepared and not own.done()
    release()
    assert await own == [[80 if "INSERT" in held else 0]]


@simulated(nodes=3, shards=4)
async def test_a_scan_does_not_wait_for_a_commit_that_only_locked_its_table(sim):
    await sim["n1"].script(*TABLES)
    await sim.settled()
    hold_decisions(sim)
    await sim["n1"].atomic(
        sql("SELECT * FROM small FOR UPDATE"), sql("INSERT INTO imported VALUES (1)")
    )
    async with asyncio.timeout(0.1):
        assert await sim["n2"].rows("SELECT sum(a) FROM small") == [[3]]


@simulated(nodes=3, shards=4)
async def test_a_stale_replica_fetches_each_table_when_a_query_first_reads_it(sim, monkeypatch):
    monkeypatch.setattr(limits, "LOG_SEARCHED_ENTRIES", 7)
    monkeypatch.setattr(limits, "LOG_PAGE_ENTRIES", 3)
    await sim["n1"].script(*TABLES)
    # The first rows must be on n3's disk, or its crash would lose them too.
    await asyncio.sleep(2 * limits.REPAIR_SECONDS)
    await miss(
        sim,
        monkeypatch,
        "DELETE FROM small WHERE a = 1",
        f"{NUMBERS} INSERT INTO imported SELECT i FROM n",
        "INSERT INTO small VALUES (10)",
    )
    fetches, comparisons = record(sim, Fetch), record(sim, CompareLog)
    assert await sim["n3"].rows("SELECT sum(a) FROM small") == [[12]]
    assert sum(len(fetch.entries) for fetch in fetches) == 2
    comparisons.clear()
    assert await sim["n3"].rows("SELECT max(a) FROM small") == [[10]]
    assert not [each for each in comparisons if each.tables]
    assert await sim["n3"].rows("SELECT sum(imported.a) FROM small, imported") == [[1640]]
    assert sum(len(fetch.entries) for fetch in fetches) == 42


@simulated(nodes=3, shards=4)
async def test_a_stale_replica_fetches_the_definitions_of_tables_that_have_no_new_rows(
    sim, monkeypatch
):
    await sim["n1"].script(*TABLES)
    await sim.settled()
    await miss(sim, monkeypatch, "ALTER TABLE small ADD b DEFAULT 7", "CREATE TABLE empty (a)")
    assert await sim["n3"].rows("SELECT sum(b) FROM small WHERE b > 0") == [[14]]
    assert await sim["n3"].rows("SELECT count(*) FROM empty WHERE a > 0") == [[0]]


@simulated(nodes=3, shards=4)
async def test_a_scan_waits_for_a_write_of_its_table_that_its_replica_never_prepared(sim):
    await sim["n1"].script(*TABLES)
    await sim.settled()
    release = hold_decisions(sim)
    sim.crash("n3")
    await sim["n2"].sql("INSERT INTO small VALUES (4)")
    await sim.restart("n3")
    reading = await still_waiting(sim["n3"].rows("SELECT sum(a) FROM small"))
    release()
    assert await reading == [[7]]
