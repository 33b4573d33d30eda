"""Statements while replicas are stale, dying or cut off."""

import asyncio

import pytest

from quorlite.protocol.errors import Conflict, SnapshotTooOld, Unavailable
from quorlite.protocol.messages import Apply, EndQuery, Prepare, Ran
from support import simulated, sql, still_waiting

JOBS = (
    "CREATE TABLE jobs (id INTEGER PRIMARY KEY, state TEXT)",
    "CREATE INDEX by_state ON jobs (state)",
    "INSERT INTO jobs VALUES (1, 'open'), (2, 'open'), (3, 'open'), (4, 'open'), (5, 'open')",
)
OPEN = "SELECT count(*) FROM jobs WHERE +state = 'open'"


@pytest.mark.parametrize(
    ("statement", "rows"),
    [
        ("SELECT * FROM jobs WHERE state = 'open'", []),
        (OPEN, [[0]]),
        ("DELETE FROM jobs WHERE state = 'open' RETURNING id", []),
    ],
)
@simulated(nodes=3)
async def test_a_filter_never_runs_on_stale_rows(sim, statement, rows):
    await sim["n1"].script(*JOBS)
    await sim.settled()
    sim.crash("n3")
    await sim["n1"].sql("UPDATE jobs SET state = 'done'")
    sim.crash("n1")
    sim.start("n3")
    assert await sim["n3"].rows(statement) == rows


@simulated(nodes=5)
async def test_a_query_waits_for_a_commit_that_is_not_applied_yet(sim):
    await sim["n1"].script(*JOBS)
    await sim.settled()
    applies = sim.hold(Apply)
    await sim["n1"].sql("UPDATE jobs SET state = 'done'")
    query = await still_waiting(sim["n4"].rows(OPEN))
    sim.network.release(applies)
    assert await query == [[0]]


@pytest.mark.parametrize("fault", ["crash", "freeze", "partition"])
@simulated(nodes=5)
async def test_a_query_moves_to_other_replicas_when_one_is_lost(sim, fault):
    await sim["n1"].script(*JOBS, OPEN)
    lost = []

    def lose_the_first(source, target, message):
        if isinstance(message, Ran) and not lost:
            lost.append(source)
            getattr(sim, fault)(source)
        return [source] == lost and isinstance(message, Ran)

    sim.network.hold(lose_the_first)
    assert await sim["n1"].rows("SELECT count(*) FROM jobs a JOIN jobs b USING (state)") == [[25]]
    assert lost


@simulated(nodes=3)
async def test_without_a_majority_a_query_is_refused(sim):
    await sim["n1"].script(*JOBS)
    sim.partition("n1")
    with pytest.raises(Unavailable):
        await sim["n1"].sql(OPEN)


@simulated(nodes=3)
async def test_a_scan_whose_locks_were_lost_does_not_commit(sim):
    await sim["n1"].script(*JOBS)
    txn = await sim["n1"].begin(sql(OPEN))
    sim.partition("n1")
    await sim["n2"].sql("INSERT INTO jobs VALUES (6, 'open')")
    sim.heal()
    await sim.healthy()
    with pytest.raises(Conflict):
        await txn.commit(sql("INSERT INTO kv VALUES ('open jobs', '5')"))


@simulated(nodes=5)
async def test_a_statement_whose_coordinator_dies_is_all_or_nothing(sim):
    await sim["n1"].script(*JOBS)
    held = sim.hold(Prepare, "n5", "n1")
    update = asyncio.ensure_future(sim["n5"].sql("UPDATE jobs SET id = id + 10, state = 'done'"))
    await sim.until(lambda: held.caught)
    sim.crash("n5")
    await asyncio.wait([update])
    sim.network.release(held)
    assert update.exception()
    assert await sim["n2"].rows("SELECT count(*), count(DISTINCT state) FROM jobs") == [[5, 1]]


@simulated(nodes=3, history_seconds=1)
async def test_a_query_on_collected_history_is_refused(sim):
    await sim["n1"].script(*JOBS)
    snapshot = await sim["n1"].begin(sql(OPEN), read_only=True)
    await sim["n1"].sql("UPDATE jobs SET state = 'done'")
    await asyncio.sleep(4)
    with pytest.raises(SnapshotTooOld):
        await snapshot.sql(OPEN)


@simulated(nodes=5)
async def test_a_dead_coordinators_queries_are_ended(sim, monkeypatch):
    await sim["n1"].script(*JOBS)
    open_readers = set()
    for disk in sim.disks.values():

        def open_reader(opening=disk.open_reader):
            open_readers.add(reader := opening())
            return reader

        monkeypatch.setattr(disk, "open_reader", open_reader)
        monkeypatch.setattr(disk, "close_reader", lambda reader, _: open_readers.remove(reader))
    await sim["n1"].sql(OPEN)
    await sim.until(lambda: not open_readers)
    sim.hold(EndQuery)
    await sim["n1"].sql(OPEN)
    await asyncio.sleep(0.1)
    assert open_readers
    sim.freeze("n1")
    await sim.until(lambda: not open_readers)
