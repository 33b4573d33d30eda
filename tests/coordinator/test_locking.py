"""Which replicas a transaction asks for a key's lock."""

import asyncio
from itertools import count

import pytest

from quorlite.protocol import limits
from quorlite.protocol.messages import LockKeys
from support import get, put, simulated, still_waiting


def peers_asked(sim):
    asked = []

    def note(_, target, message):
        asked.extend([target] * isinstance(message, LockKeys))

    sim.network.hold(note)
    return asked


def key_first_on(sim, node):
    order = sim.node("n1").coordinator.cluster.placement.queue_order
    return next(key for n in count() if order[sim.item(key := f"k{n}").shard][0] == node)


@pytest.mark.parametrize(("head", "peer"), [("n1", "n2"), ("n2", "n2"), ("n3", "n3")])
@simulated(nodes=3)
async def test_a_free_key_is_locked_at_one_peer_and_outlives_any_other(sim, head, peer):
    key, asked = key_first_on(sim, head), peers_asked(sim)
    txn = await sim["n1"].begin(get(key, for_update=True))
    assert asked == [peer]
    rival = await still_waiting(sim["n1"].put(key, "rival"))
    sim.crash("n2" if head == "n3" else "n3" if head == "n2" else peer)
    await txn.commit(put(key, "holder"))
    await rival
    assert await sim["n1"].get(key) == "rival"


@pytest.mark.parametrize("head", ["n1", "n2", "n3"])
@simulated(nodes=3)
async def test_a_waiter_is_not_in_the_way_of_an_upgrade(sim, head):
    key = key_first_on(sim, head)
    upgrading, reading = await sim["n1"].begin(get(key)), await sim["n1"].begin(get(key))
    rival = await still_waiting(sim["n3"].begin(get(key, for_update=True)))
    upgrade = await still_waiting(upgrading.run(put(key, 1)))
    await reading.commit()
    await upgrade
    await upgrading.commit()
    assert (await rival).results[0]["value"] == 1


@simulated(nodes=3)
async def test_a_silent_peer_costs_a_short_wait(sim):
    key = key_first_on(sim, "n2")
    sim.freeze("n2")
    began, asked = sim.scheduler.now, peers_asked(sim)
    await sim["n1"].begin(get(key, for_update=True))
    assert asked == ["n2", "n3"]
    assert sim.scheduler.now - began < 2 * limits.HEDGE_SECONDS


@simulated(nodes=3)
async def test_a_silent_spare_does_not_keep_a_waiter_from_its_queue(sim):
    key = key_first_on(sim, "n1")
    holder = await sim["n1"].begin(get(key, for_update=True))
    sim.freeze("n3")
    began = sim.scheduler.now
    rival = asyncio.ensure_future(sim["n2"].begin(get(key, for_update=True)))
    await asyncio.sleep(limits.HEDGE_SECONDS)
    await holder.commit()
    await rival
    assert sim.scheduler.now - began < limits.HEARTBEAT_SECONDS
