"""The cluster's default for foreign keys switches for every node at one moment."""

import asyncio

import msgspec
import pytest

from quorlite.protocol.catalog import Catalog
from quorlite.protocol.errors import ConstraintViolation
from quorlite.replication.membership import changes, founding
from support import Cluster, simulated


async def switch(via, on):
    return await via.post("/v1/cluster/set", foreign_keys=on)


async def family(sim):
    """Make two tables with foreign keys off, and have every node cache that."""
    await sim["n1"].script(
        "CREATE TABLE parent (id INTEGER PRIMARY KEY)",
        "CREATE TABLE child (id INTEGER PRIMARY KEY, parent REFERENCES parent ON DELETE CASCADE)",
    )
    await switch(sim["n1"], False)
    for number, name in enumerate(sim.names):
        await sim[name].sql("INSERT INTO parent VALUES (?)", [number])
        await sim[name].sql("INSERT INTO child VALUES (?1, ?1)", [number])


@simulated()
async def test_nodes_with_the_old_setting_cached_obey_the_new(sim):
    await family(sim)
    status = await sim["n2"].request("GET", "/v1/status")
    assert (status["foreign_keys"], status["problems"], len(status["notices"])) == (False, [], 1)
    cascades = ["ON DELETE CASCADE, from parent to child (parent)"]
    assert await switch(sim["n1"], True) == {"cascades": cascades}
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await sim["n2"].sql("INSERT INTO child VALUES (50, 50)")
    await sim["n3"].sql("DELETE FROM parent WHERE id = 1")
    assert await sim["n3"].rows("SELECT * FROM child WHERE id = 1") == []
    assert await switch(sim["n1"], False) == {"cascades": []}
    await sim["n3"].sql("DELETE FROM parent WHERE id = 2")
    with pytest.raises(ConstraintViolation, match=r"stay off.* 1 orphan in child .*\(rowid 2\)"):
        await switch(sim["n2"], True)
    assert await sim["n1"].rows("PRAGMA foreign_keys") == [[0]]


@pytest.mark.parametrize("write", ["INSERT INTO child VALUES (9, 9)", "DELETE FROM parent"])
@pytest.mark.parametrize("commits", [True, pytest.param(False, marks=pytest.mark.long)])
@simulated()
async def test_the_switch_waits_for_a_writer_of_orphans(sim, write, commits):
    await family(sim)
    txn = await sim["n2"].begin()
    await txn.sql(write)
    switching = asyncio.ensure_future(switch(sim["n1"], True))
    await asyncio.sleep(0.5)
    assert not switching.done()
    if commits:
        await txn.commit()
        with pytest.raises(ConstraintViolation, match="orphan"):
            await switching
    else:
        await txn.rollback()
        await switching
    assert await sim["n3"].rows("PRAGMA foreign_keys") == [[int(not commits)]]


@pytest.mark.long
@simulated()
async def test_writers_that_race_the_switch_leave_no_orphan_under_it(sim):
    await family(sim)

    async def orphan_after(seconds):
        await asyncio.sleep(seconds)
        return await sim["n2"].sql("INSERT INTO child VALUES (9, 9)")

    winners = set()
    for delay in (0, 0.001, 0.002, 0.004, 0.008, 0.02, 0.2):
        ends = await asyncio.gather(
            switch(sim["n1"], True), orphan_after(delay), return_exceptions=True
        )
        assert {type(end) for end in ends} == {dict, ConstraintViolation}
        winners.add(isinstance(ends[0], dict))
        await sim["n3"].sql("DELETE FROM child WHERE id = 9")
        await switch(sim["n3"], False)
    assert winners == {True, False}


def test_a_cluster_of_format_2_that_never_had_a_table_has_them_off(monkeypatch):
    def in_format_2(*arguments):
        stored = msgspec.msgpack.encode(msgspec.structs.astuple(changes.founded(*arguments))[:9])
        return msgspec.msgpack.decode(stored, type=Catalog)

    async def scenario(sim):
        assert await sim["n1"].rows("PRAGMA foreign_keys") == [[0]]
        await sim["n2"].sql("CREATE TABLE child (parent REFERENCES missing)")
        assert (await sim["n3"].sql("INSERT INTO child VALUES (1)"))["changes"] == 1

    monkeypatch.setattr(founding, "founded", in_format_2)
    with Cluster(nodes=3) as sim:
        sim.run(scenario(sim))
