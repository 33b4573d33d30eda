"""A repeat that is sent in time, and then meets a lock or a lost row."""

import asyncio

from damage_scenes import spoil
from spoiling import zero

from support import add, get, simulated


@simulated(idempotency_seconds=5)
async def test_a_repeat_that_waits_for_a_lock_counts_once(sim):
    first = await sim["n1"].atomic(add("n", 1), key="k")
    await asyncio.sleep(4)
    holder = await sim["n3"].begin(get("n"))
    repeat = asyncio.ensure_future(sim["n2"].atomic(add("n", 1), key="k"))
    await asyncio.sleep(4)
    await holder.rollback()
    assert (await repeat, await sim["n1"].get("n")) == (first, 1)


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_repeat_is_not_told_that_nothing_was_written_since_its_row_is_lost(sim):
    first = await sim["n1"].atomic(add("n", 1), add("m", 1), key="k")
    await asyncio.sleep(1)
    await spoil(sim, zero("rows_1"), "n1")
    await asyncio.sleep(1)
    assert await sim["n1"].atomic(add("n", 1), add("m", 1), key="k") == first
