"""A lease still ends, with all its keys, after damage has taken its rows for good."""

import asyncio

import pytest
from damage_scenes import accept_loss

from quorlite.chaos.patching import replaced
from quorlite.nodes import damaged_rows
from quorlite.protocol.catalog import KEY_LEASES
from quorlite.protocol.errors import CheckFailed, Unavailable
from quorlite.protocol.items import Span
from quorlite.server.api import verify_routes
from support import MISSING, put, simulated

ANCHOR, MEMBER, TIMER = b"\xfel\xfe", b"\xfel\xfelock", b"\xffl"
GRANT, RENEW = {"op": "grant", "lease": "l", "ttl": 5}, {"op": "renew", "lease": "l"}


async def lose(sim, keys):
    await sim.settled()
    store = sim.node("n1").replica.store
    store.flush()
    for change in list(store.scan(Span(KEY_LEASES.id), False, None)):
        if change.item.key in keys:
            damaged_rows.distrust(store, change.item, change.row.version)
    assert len(store.losses.rows) == len(keys)
    assert (await accept_loss(sim))["problems"] == []


@pytest.mark.parametrize("lost", [[ANCHOR], [MEMBER], [TIMER], [ANCHOR, MEMBER, TIMER]])
@simulated(nodes=1, replicas=1)
async def test_a_lock_is_kept_while_it_is_renewed_and_then_comes_free(sim, lost):
    n1 = sim["n1"]
    await n1.atomic(GRANT, put("lock", 1) | {"lease": "l"}, put("other", 1))
    await lose(sim, lost)
    await n1.atomic(RENEW, put("late", 1) | {"lease": "l"})
    await asyncio.sleep(4.5)
    assert await n1.values("lock", "late") == [1, 1]
    await asyncio.sleep(1.5)
    assert await n1.values("lock", "late", "other") == [None, None, 1]
    with pytest.raises(CheckFailed):
        await n1.atomic(RENEW)


@simulated(nodes=1, replicas=1)
async def test_accepting_again_makes_up_for_a_request_that_was_cut_short(sim):
    async def cut_short(_):
        raise Unavailable("The node has stopped.")

    await sim["n1"].atomic(GRANT, put("lock", 1) | {"lease": "l"})
    with replaced(verify_routes, "repair_leases", cut_short), pytest.raises(Unavailable):
        await lose(sim, [TIMER])
    await asyncio.sleep(6)
    assert await sim["n1"].values("lock") == [1]
    await accept_loss(sim)
    await asyncio.sleep(6)
    assert await sim["n1"].get("lock") == MISSING


@simulated(nodes=1, replicas=1)
async def test_a_lease_that_has_no_keys_yet_gets_its_timer_back(sim):
    await sim["n1"].atomic(GRANT)
    await lose(sim, [TIMER])
    await sim["n1"].put("late", 1, "?lease=l")
    await asyncio.sleep(6)
    assert await sim["n1"].get("late") == MISSING
