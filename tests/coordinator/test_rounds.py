"""How many round trips each kind of request takes, counted in virtual time on slow links."""

import asyncio

import pytest
import rounds

from support import simulated

# In the order of the benchmark's requests, and then its contended one.
ON_THREE = [2, 2, 1, 1, 2, 2, 3, 2, 2, 3, 8]
ON_FIVE = [3, 3, 2, 2, 2, 4, 4, 4, 4, 4, 16]


async def with_delays(sim, delay_of, nodes):
    sim.network.extra_delay = delay_of
    await asyncio.sleep(rounds.SETTLE_SECONDS)
    return await rounds.median_seconds(sim, nodes, 5)


async def past_their_rounds(sim, allowed):
    await rounds.create_tables(sim)
    taken = await with_delays(sim, lambda _: rounds.ONE_WAY_SECONDS, sim.names)
    trips = {name: round(seconds / 2 / rounds.ONE_WAY_SECONDS) for name, seconds in taken.items()}
    return {name: n for (name, n), most in zip(trips.items(), allowed, strict=True) if n > most}


@simulated(nodes=3)
async def test_three_nodes(sim):
    assert await past_their_rounds(sim, ON_THREE) == {}


@pytest.mark.long
@simulated(nodes=5)
async def test_five_nodes(sim):
    assert await past_their_rounds(sim, ON_FIVE) == {}


@pytest.mark.long
@pytest.mark.parametrize("slow", ["n1", "n2", "n3"])
@pytest.mark.parametrize("cause", ["distance", "disk"])
@simulated(nodes=3)
async def test_a_slow_node_does_not_slow_the_others(sim, slow, cause):
    def delay_of(route):
        is_far = cause == "distance" and slow in route
        return rounds.FAR_SECONDS if is_far else rounds.NEAR_SECONDS

    await rounds.create_tables(sim)
    near = [name for name in sim.names if name != slow]
    usual = await with_delays(sim, lambda _: rounds.NEAR_SECONDS, near)
    sim.disks[slow].extra_sync_seconds = rounds.FAR_SECONDS * (cause == "disk")
    await sim[near[0]].put("k", 0)
    slowed = await with_delays(sim, delay_of, near)
    assert {name: (usual[name], s) for name, s in slowed.items() if s > 2 * usual[name]} == {}
