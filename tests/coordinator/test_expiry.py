"""Keys with a ttl. Times here are the simulator's."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import pytest

from quorlite.protocol.errors import BadRequest, RolledBack
from quorlite.protocol.messages import Apply, LockKeys, Prepare
from support import MISSING, add, delete, get, put, scan, simulated, sql


async def expires_at(sim, via, key, moment):
    await asyncio.sleep(moment - 0.01 - sim.scheduler.now)
    assert await sim[via].get(key) is not MISSING
    await asyncio.sleep(moment + 1 - sim.scheduler.now)
    assert await sim[via].get(key) is MISSING
    assert sim.scheduler.now < moment + 1.05


@simulated()
async def test_expiry_is_a_delete_that_watchers_see(sim):
    due = sim.scheduler.now + 2
    version = await sim["n1"].put("k", 1, "?ttl=2")
    assert await sim["n2"].rows("SELECT * FROM kv") == [["k", "1"]]
    await expires_at(sim, "n2", "k", due)
    feed = await sim.request("n3", "GET", f"/v1/changes?after={version}")
    assert [commit["changes"] for commit in feed["commits"]] == [[{"key": "k", "deleted": True}]]
    assert [sim.count(name, "timers") for name in sim.names] == [0, 0, 0]


@pytest.mark.parametrize("fault", ["crash", "freeze", "partition"])
@pytest.mark.parametrize("victim", ["n1", "n2", "n3"])
@simulated()
async def test_it_is_on_time_whichever_node_is_lost(sim, victim, fault):
    key, due = sim.key_on("n1", "n2", "n3"), sim.scheduler.now + 1
    await sim[victim].put(key, 1, "?ttl=1")
    await asyncio.sleep(0.95)
    getattr(sim, fault)(victim)
    await expires_at(sim, "n1" if victim == "n2" else "n2", key, due)


@simulated()
async def test_a_node_that_freezes_in_the_middle_of_the_delete(sim):
    key, due = sim.key_on("n1", "n2", "n3"), sim.scheduler.now + 1
    await sim["n1"].put(key, 1, "?ttl=1")
    await asyncio.sleep(0.9)
    sim.network.hold(
        lambda source, _, message: (
            type(message) is Prepare and sim.freeze(source) if source == "n1" else False
        )
    )
    await expires_at(sim, "n2", key, due)


async def write_and_rewrite(sim, rewrite, together):
    """Give the moment at which the first write is due."""
    due, first = sim.scheduler.now + 3, put("k", 1) | {"ttl": 3}
    if not together:
        await sim["n1"].atomic(first)
        await asyncio.sleep(2)
    await sim["n3"].atomic(*[first] * together, *rewrite)
    return due


@pytest.mark.long
@pytest.mark.parametrize(
    "rewrite",
    [
        [put("k", 2)],
        [put("k", 2) | {"ttl": 60}],
        [put("k", 1), add("k", 1)],
        [delete("k"), add("k", 2)],
        [delete("k"), put("k", 2) | {"keep_ttl": True}],
        [sql("REPLACE INTO kv VALUES ('k', '2')")],
        [sql("DELETE FROM kv"), sql("INSERT INTO kv VALUES ('k', '2')")],
        [put("j", 2), sql("UPDATE OR REPLACE kv SET key = 'k' WHERE key = 'j'")],
    ],
)
@pytest.mark.parametrize("together", [False, True])
@simulated()
async def test_a_new_value_cancels_it(sim, rewrite, together):
    await write_and_rewrite(sim, rewrite, together)
    await asyncio.sleep(5)
    assert await sim["n2"].get("k") == 2


@pytest.mark.parametrize(
    ("rewrite", "key"),
    [
        (add("k", 1), "k"),
        (add("k", 1, ttl=60), "k"),
        (put("k", 2) | {"keep_ttl": True}, "k"),
        (sql("UPDATE kv SET value = '2' WHERE key = 'k'"), "k"),
        (sql("UPDATE kv SET value = value + 1"), "k"),
        (sql("INSERT INTO kv VALUES ('k', '0') ON CONFLICT DO UPDATE SET value = '2'"), "k"),
        (sql("UPDATE kv SET key = key || '2', value = '2'"), "k2"),
    ],
)
@pytest.mark.parametrize("together", [False, True])
@simulated(nodes=5)
async def test_a_change_keeps_the_deadline(sim, rewrite, key, together):
    due = await write_and_rewrite(sim, [rewrite], together)
    for name in sim.names:
        entry = await sim[name].entry(key)
        assert entry["value"] == 2
        assert entry["ttl"] == pytest.approx(due - sim.scheduler.now, abs=0.1)
    await expires_at(sim, "n2", key, due)
    assert [sim.count(name, "timers") for name in sim.names] == [0] * 5


@pytest.mark.long
@simulated()
async def test_a_busy_counter_starts_again_on_time(sim):
    began, firsts = sim.scheduler.now, []

    async def count(via):
        while sim.scheduler.now < began + 3.8:
            if (await sim[via].atomic(add("rate", 1, ttl=1)))["results"] == [{"value": 1}]:
                firsts.append(sim.scheduler.now)

    await asyncio.gather(*map(count, sim.names * 2))
    assert len(firsts) == 4
    assert all(0.99 < later - earlier < 1.25 for earlier, later in pairwise(firsts))


@simulated(nodes=5)
async def test_every_read_gives_the_time_left(sim):
    await sim["n1"].put("lasting", 1)
    version = await sim["n1"].put("k", 1, "?ttl=60")
    await asyncio.sleep(10)
    for via in map(sim.__getitem__, sim.names):
        txn = await via.begin(get("k"), scan(), put("new", 1) | {"ttl": 7}, get("new"))
        await txn.rollback()
        entries = [
            await via.entry("k"),
            await via.entry("k", "?consistency=stale"),
            await via.entry("k", f"?as_of={version}"),
            (await via.page())["items"][0],
            (await via.atomic(get("k")))["results"][0],
            txn.results[0],
            txn.results[1]["items"][0],
        ]
        assert [entry["ttl"] for entry in entries] == [pytest.approx(50, abs=0.5)] * 7
        assert txn.results[3]["ttl"] == 7
        assert "ttl" not in await via.entry("lasting")
    await sim["n1"].put("k", 2)
    await asyncio.sleep(1)
    assert (await sim["n2"].entry("k", f"?as_of={version}"))["ttl"] == pytest.approx(49, abs=0.5)


@simulated()
async def test_a_replica_that_saw_only_a_later_change_knows_the_deadline(sim):
    due = sim.scheduler.now + 20
    sim.crash("n3")
    await sim["n1"].put("k", 1, "?ttl=20")
    await asyncio.sleep(10)
    await sim.restart("n3")
    await sim["n3"].atomic(add("k", 1))
    assert (await sim["n3"].entry("k"))["ttl"] == pytest.approx(due - sim.scheduler.now, abs=0.1)
    await asyncio.sleep(1)
    sim.crash("n1")
    await expires_at(sim, "n3", "k", due)


@simulated()
async def test_a_put_cannot_both_set_and_keep_a_ttl(sim):
    with pytest.raises(BadRequest, match="only one"):
        await sim["n1"].put("k", 1, "?ttl=1&keep_ttl=true")
    with pytest.raises(BadRequest, match="only one"):
        await sim["n1"].atomic(put("k", 1) | {"ttl": 1, "keep_ttl": True})


@simulated()
async def test_a_replica_that_missed_the_rewrite_does_not_delete_it(sim):
    key = sim.key_on("n1", "n2", "n3")
    await sim["n2"].put(key, 1, "?ttl=0.2")
    await asyncio.sleep(0.1)
    sim.network.hold(lambda s, t, m: (s, t) == ("n2", "n1") and type(m) in (Prepare, Apply))
    await sim["n2"].put(key, 2)
    await asyncio.sleep(2)
    assert await sim["n3"].get(key) == 2


@simulated()
async def test_no_clock_can_hurry_or_delay_it(sim):
    due = sim.scheduler.now + 3
    await sim["n1"].put("k", 1, "?ttl=3")
    for hours in (5, -5):
        sim.clock_skew_seconds = dict.fromkeys(sim.names, hours * 3600)
        await sim["n1"].put("other", hours)
        await asyncio.sleep(1)
    await expires_at(sim, "n2", "k", due)


@simulated()
async def test_restarts_one_by_one_lose_no_time(sim):
    due = sim.scheduler.now + 12
    sim.crash("n3")
    await sim["n1"].put("k", 1, "?ttl=12")
    for name in ("n3", "n1", "n2"):
        if name in sim.processes:
            sim.crash(name)
        await asyncio.sleep(2)
        await sim.restart(name)
        await asyncio.sleep(1)
    await expires_at(sim, "n2", "k", due)


@simulated()
async def test_only_the_time_that_all_were_down_is_lost(sim):
    await asyncio.sleep(3)
    due = sim.scheduler.now + 4
    await sim["n1"].put("k", 1, "?ttl=4")
    await asyncio.sleep(2)
    sim.crash(*sim.names)
    await asyncio.sleep(100)
    await sim.restart(*sim.names)
    await expires_at(sim, "n2", "k", due + 100)


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_timer_moves_with_its_shard(sim):
    due = sim.scheduler.now + 15
    await sim["n1"].put("k", 1, "?ttl=15")
    await asyncio.sleep(3)
    sim.join("n2")
    await asyncio.sleep(4)
    await sim["n2"].post("/v1/cluster/remove", node="n1")
    await asyncio.sleep(4)
    assert list(sim.node("n2").membership.catalog.members) == ["n2"]
    await asyncio.sleep(due - sim.scheduler.now)
    assert await sim["n2"].get("k") == 1
    # Each step of a change stops the nodes' running time for a moment.
    await asyncio.sleep(2)
    assert await sim["n2"].get("k") is MISSING


@simulated()
async def test_a_locked_key_waits_for_its_transaction_and_holds_up_no_other(sim):
    await sim["n1"].atomic(*(put(f"k{number}", 1) | {"ttl": 0.5} for number in range(50)))
    txn = await sim["n2"].begin(get("k7"))
    await asyncio.sleep(1.5)
    assert [item["key"] for item in (await sim["n3"].page())["items"]] == ["k7"]
    await txn.commit()
    await asyncio.sleep(0.8)
    assert (await sim["n3"].page())["items"] == []


@pytest.mark.long
@pytest.mark.parametrize("seconds", [3.1, 3.6, 9, 11.05, 13.1, 14, 25])
@simulated()
async def test_a_transaction_that_holds_up_renewals_costs_no_key_its_life(sim, seconds):
    version = await sim["n1"].put("lock", 1, "?ttl=3")
    txn = await sim["n2"].begin(scan())

    async def renew():
        await asyncio.sleep(1)
        while True:
            with suppress(RolledBack):
                return await sim["n1"].put("lock", 2, f"?ttl=3&if_version={version}")
            await asyncio.sleep(0.1)

    renewal = asyncio.ensure_future(renew())
    await asyncio.sleep(seconds)
    await txn.commit()
    await renewal
    await asyncio.sleep(2)
    assert await sim["n3"].get("lock") == 2


@simulated()
async def test_keys_that_are_due_together_go_in_a_few_commits_without_locks(sim):
    await sim["n1"].atomic(*(put(f"k{number}", 1) | {"ttl": 0.5} for number in range(1500)))
    sent = Counter()
    sim.network.hold(lambda _, __, message: sent.update([type(message)]))
    await asyncio.sleep(1.5)
    assert (await sim["n2"].page())["items"] == []
    assert sent[LockKeys] == 0
    assert sent[Prepare] < 30
