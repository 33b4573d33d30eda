import asyncio

import pytest

from quorlite.protocol.errors import Deadlock
from support import add, get, put, scan, simulated, still_waiting


@simulated(replicas=1)
async def test_a_deadlock_that_no_single_node_can_see(sim):
    a, b = sim.key_on("n1"), sim.key_on("n2")
    older, younger = await sim["n1"].begin(put(a, 1)), await sim["n2"].begin(put(b, 2))
    first = await still_waiting(older.run(put(b, 1)))
    second = asyncio.ensure_future(younger.run(put(a, 2)))
    lock_manager = [sim.node(name).replica.lock_manager for name in sim.names]
    await sim.until(lambda: lock_manager[0].has_waiters)
    assert [node.has_waiters for node in lock_manager] == [True, True, False]
    with pytest.raises(Deadlock, match=a):
        await second
    await first
    await older.commit()
    assert await sim["n3"].values(a, b) == [1, 1]


@pytest.mark.parametrize("bystander_first", [True, False])
@simulated(nodes=5)
async def test_one_who_only_waits_behind_a_deadlock_is_not_its_victim(sim, bystander_first):
    a, b = sim.key_on("n1", "n2", "n3"), sim.key_on("n4", "n5", "n1")
    t1, t2 = await sim["n1"].begin(put(a, 1)), await sim["n2"].begin(put(b, 2))
    t3 = await sim["n3"].begin()
    order = [t3, t2] if bystander_first else [t2, t3]
    waits = {txn: await still_waiting(txn.commit(put(a, 3))) for txn in order}
    await t1.commit(put(b, 1))
    with pytest.raises(Deadlock):
        await waits[t2]
    await waits[t3]
    assert await sim["n4"].values(a, b) == [3, 1]


@simulated(nodes=5)
async def test_a_ring_loses_only_its_youngest_with_a_council_member_down(sim):
    sim.crash("n1")
    ring = [await sim[f"n{2 + n % 4}"].begin(put(f"k{n}", n)) for n in range(6)]
    commits = [txn.commit(put(f"k{(n + 1) % 6}", n)) for n, txn in enumerate(ring)]
    results = await asyncio.gather(*commits, return_exceptions=True)
    assert [type(result) for result in results] == [dict] * 5 + [Deadlock]


@simulated()
async def test_a_retry_keeps_its_age(sim):
    earlier = await sim["n1"].begin(get("x"))
    await earlier.rollback()
    rival = await sim["n2"].begin(scan("a"))
    retry = await sim["n3"].begin(scan("b"), retry_of=earlier.token)
    results = await asyncio.gather(
        rival.commit(put("b", 1)), retry.commit(put("a", 1)), return_exceptions=True
    )
    assert [type(result) for result in results] == [Deadlock, dict]


@simulated()
async def test_the_server_reruns_a_single_request_that_loses_a_deadlock(sim):
    txn = await sim["n1"].begin(put("b", 10))
    request = await still_waiting(sim["n2"].atomic(add("a", 1), add("b", 1)))
    await txn.commit(put("a", 10))
    assert (await request)["results"] == [{"value": 11}, {"value": 11}]


@simulated()
async def test_a_long_wait_is_no_deadlock(sim):
    holder = await sim["n1"].begin(put("a", 1))
    waits = [await still_waiting(sim[n].atomic(add("a", 1)), 2) for n in ("n2", "n3")]
    await holder.commit()
    await asyncio.gather(*waits)
    assert await sim["n1"].get("a") == 3
