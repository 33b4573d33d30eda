"""Leases over keys, in the simulator."""

import asyncio

import pytest

from quorlite.protocol.catalog import KEY_LEASES
from quorlite.protocol.errors import BadRequest, CheckFailed
from support import (
    MISSING,
    add,
    backed_up,
    delete,
    get,
    keys_of,
    put,
    scan,
    simulated,
    sql,
    still_waiting,
)


def grant(name, ttl):
    return {"op": "grant", "lease": name, "ttl": ttl}


def renew(name):
    return {"op": "renew", "lease": name}


def revoke(name):
    return {"op": "revoke", "lease": name}


def leased(key, name):
    return put(key, 1) | {"lease": name}


async def all_keys(via):
    return keys_of((await via.atomic(scan()))["results"][0])


async def lease_rows(sim):
    await sim.settled()
    return sim.count("n2", f"rows_{KEY_LEASES.id} WHERE live") + sim.count("n2", "timers")


@simulated(nodes=3)
async def test_renewals_touch_no_key_and_the_keys_go_in_one_commit(sim):
    n1, n2 = sim["n1"], sim["n2"]
    # A name that looks like a number must not become one in a column of numbers.
    written = await n1.atomic(grant("7", 2), leased("a", "7"), leased("b", "7"), get("a"))
    assert written["results"][-1]["ttl"] == 2
    for _ in range(3):
        await asyncio.sleep(1.5)
        assert 0.3 < (await n2.entry("a"))["ttl"] < 0.6
        await n2.atomic(renew("7"))
    entry = await n2.entry("b", "?consistency=stale")
    assert (entry["version"], entry["lease"]) == (written["version"], "7")
    assert [1.8 < row[2] <= 2 for row in await backed_up(n2, "kv")] == [True, True]
    sim.crash("n1")
    await asyncio.sleep(1.8)
    assert await all_keys(n2) == ["a", "b"]
    await asyncio.sleep(1)
    [commit] = (await n2.request("GET", f"/v1/changes?after={written['version']}"))["commits"]
    assert commit["changes"] == [{"key": key, "deleted": True} for key in "ab"]
    for op in (renew("7"), revoke("7"), leased("c", "7")):
        with pytest.raises(CheckFailed, match="has ended"):
            await n2.atomic(op)
    await sim.restart("n1")
    assert await lease_rows(sim) == 0


@simulated(nodes=3)
async def test_a_write_that_keeps_a_deadline_keeps_the_lease(sim):
    n1 = sim["n1"]
    names = ["add", "keep", "update", "rename", "put", "ttl", "other", "replace", "delete"]
    await n1.atomic(grant("l", 100), grant("l2", 100), *(leased(key, "l") for key in names))
    await n1.atomic(add("add", 1), put("keep", 2) | {"keep_ttl": True}, delete("delete"))
    await n1.atomic(sql("UPDATE kv SET value = 2 WHERE key = 'update'"))
    await n1.atomic(sql("UPDATE kv SET key = 'renamed' WHERE key = 'rename'"))
    await n1.atomic(sql("REPLACE INTO kv VALUES ('replace', 2)"))
    await n1.put("put", 2)
    await n1.put("ttl", 2, "?ttl=100")
    await n1.put("other", 2, "?lease=l2")
    with pytest.raises(CheckFailed, match="already"):
        await n1.atomic(grant("l", 1))
    with pytest.raises(BadRequest, match="only one"):
        await n1.put("k", 1, "?lease=l&ttl=1")
    assert (await n1.atomic(revoke("l")))["results"] == [{"deleted": 4}]
    assert await all_keys(n1) == ["other", "put", "replace", "ttl"]


@simulated(nodes=3)
async def test_an_open_attachment_delays_the_end_of_a_lease_and_not_its_renewals(sim):
    await sim["n1"].atomic(grant("l", 100))
    txn = await sim["n1"].begin(leased("late", "l"))
    await asyncio.wait_for(sim["n2"].atomic(renew("l")), 0.1)
    ending = await still_waiting(sim["n3"].atomic(revoke("l")))
    await txn.commit()
    assert (await ending)["results"] == [{"deleted": 1}]
    assert await sim["n2"].get("late") == MISSING


@simulated(nodes=3, transaction_rows=40, transaction_bytes=20_000)
async def test_a_lease_that_outgrows_a_transaction_still_ends_after_a_restart(sim):
    n1 = sim["n1"]
    await n1.atomic(grant("l", 100))
    for number in range(35):
        await n1.put(f"k{number}", "x" * 5000, "?lease=l")
    assert (await n1.atomic(revoke("l")))["results"] == [{"deleted": 10}]
    for op in (renew("l"), grant("l", 5), leased("more", "l")):
        with pytest.raises(CheckFailed):
            await n1.atomic(op)
    for name in sim.names:
        sim.crash(name)
    await sim.restart(*sim.names)
    await asyncio.sleep(2)
    assert await all_keys(n1) == []
    assert await lease_rows(sim) == 0
