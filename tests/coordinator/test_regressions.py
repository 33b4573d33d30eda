"""Interleavings that once gave a wrong answer."""

import asyncio

import pytest

from quorlite.protocol.errors import Conflict
from quorlite.protocol.messages import Apply, CompareLog, Fetch, Promise, ReadItems, Validate
from support import delete, get, put, scan, simulated, still_waiting


@simulated(nodes=5)
async def test_a_get_under_way_does_not_miss_a_commit_that_is_forgotten_meanwhile(sim):
    key = sim.key_on("n3", "n4", "n5")
    await sim["n1"].put(key, "old")
    await sim.settled()
    # n3 applies the write, n4 keeps it prepared, and n5 misses it.
    sim.crash("n5")
    sim.hold(Apply, target="n4")
    await sim["n1"].put(key, "new")
    sim.crash("n4")
    sim.network.holds.clear()
    in_doubt, behind = sim.hold(Promise, source="n4"), sim.hold(CompareLog, source="n5")
    sim.start("n4", "n5")
    await asyncio.sleep(2)
    # n5 answers the get at once. Only then does it catch up, which lets the council forget.
    sim.hold(ReadItems, source="n2", target="n3")
    slow = sim.hold(ReadItems, source="n2", target="n4")
    read = await still_waiting(sim["n2"].get(key), 0.01)
    sim.network.release(behind)
    await sim.until(lambda: not sim.count("n1", "decisions"))
    # The get reaches n4 once it has been told "forgotten", and before it has caught up.
    fetching = sim.hold(Fetch, source="n4")
    sim.network.release(in_doubt)
    await sim.until(lambda: fetching.caught)
    sim.network.release(slow)
    await asyncio.sleep(0.01)
    sim.network.release(fetching)
    assert await read == "new"


@simulated(nodes=5)
async def test_a_key_that_came_and_went_does_not_confirm_a_read_of_its_absence(sim):
    flag = sim.key_on("n1", "n2", "n3", prefix="flag")
    state = sim.key_on("n3", "n4", "n5", prefix="state")
    txn = await sim["n5"].begin(get(flag))
    sim.network.reset("n5")
    await asyncio.sleep(0.3)
    await sim.healthy()
    # The state is "flagged" exactly while the flag exists.
    await sim["n3"].atomic(put(flag, 1), put(state, "flagged"))
    assert (txn.results[0]["value"], await txn.get(state)) == (None, "flagged")
    sim.network.reset("n5")
    await asyncio.sleep(0.3)
    await sim.healthy()
    late = sim.network.hold(lambda _, to, m: isinstance(m, Validate) and to in ("n1", "n2"))
    commit = asyncio.ensure_future(txn.commit())
    await asyncio.sleep(0.01)
    await sim["n3"].atomic(delete(flag), put(state, "clear"))
    await asyncio.sleep(0.01)
    sim.network.release(late)
    with pytest.raises(Conflict):
        await commit


@pytest.mark.parametrize("write", [put("k", 2), delete("k")])
@simulated()
async def test_a_commit_without_writes_is_not_dated_before_what_it_scanned(sim, write):
    await sim["n1"].put("k", 1)
    written = await sim["n1"].atomic(write)
    txn = await sim["n2"].begin(scan())
    assert (await txn.commit())["version"] >= written["version"]
