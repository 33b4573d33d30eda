"""Listing transactions, lock waits and deadlocks, and cancelling from another node."""

import asyncio
import json

import msgspec
import pytest

from quorlite.protocol import limits
from quorlite.protocol.answers.cluster import Activity
from quorlite.protocol.errors import Cancelled, Deadlock, Unavailable, UnknownTransaction
from quorlite.protocol.messages import ReadItems
from support import MISSING, add, get, put, scan, simulated, sql, still_waiting


async def activity(sim, node="n3"):
    return msgspec.convert(await sim[node].request("GET", "/v1/activity"), Activity)


async def cancel(sim, transaction, node="n3"):
    return (await sim[node].post("/v1/activity/cancel", id=transaction))["cancelled"]


@simulated()
async def test_any_node_lists_every_nodes_transactions_without_their_secrets(sim):
    holder = await sim["n1"].begin(put("a", "a secret value"))
    reader = await sim["n2"].begin(read_only=True)
    await asyncio.sleep(2)
    await reader.sql("SELECT ?", ["a secret parameter"])
    waiter = await sim["n2"].begin()
    await still_waiting(waiter.get("a"), 1)

    listed = await activity(sim)
    assert [(t.node, t.read_only, t.state, t.statement) for t in listed.transactions] == [
        ("n1", False, "idle", "put 'a'"),
        ("n2", True, "idle", "SELECT ?"),
        ("n2", False, "waiting", "get 'a'"),
    ]
    assert [round(t.seconds) for t in listed.transactions] == [3, 3, 1]
    assert [round(t.idle_seconds) for t in listed.transactions[:2]] == [3, 1]
    [wait] = listed.waits
    assert (wait.lock, wait.exclusive, round(wait.seconds)) == ("the key 'a'", False, 1)
    assert [*wait.holders, wait.transaction] == [t.id for t in listed.transactions[::2]]
    text = msgspec.json.encode(listed).decode()
    assert "secret" not in text
    assert not any(txn.token.split("-")[1] in text for txn in (holder, reader, waiter))


@simulated()
async def test_cancelling_a_holder_frees_its_waiters_and_is_not_retried(sim):
    holder = await sim["n1"].begin(put("a", 10), put("b", 1))
    waiter = await still_waiting(sim["n2"].atomic(add("a", 1)), 2)
    [blocker] = (await activity(sim)).waits[0].holders
    assert await cancel(sim, blocker)
    assert (await waiter)["results"] == [{"value": 1}]
    with pytest.raises(Cancelled, match="operator"):
        await holder.commit()
    await holder.rollback()
    assert await sim["n1"].get("b") == MISSING
    with pytest.raises(UnknownTransaction):
        await cancel(sim, blocker)


@pytest.mark.parametrize("op", [put("a", 2), sql("UPDATE kv SET value = 2 WHERE key = 'a'")])
@simulated()
async def test_cancelling_a_transaction_ends_the_request_that_it_is_running(sim, op):
    holder = await sim["n1"].begin(put("a", 1))
    waiter = await sim["n2"].begin(put("b", 2))
    request = await still_waiting(waiter.run(op))
    assert await cancel(sim, (await activity(sim)).waits[0].transaction)
    with pytest.raises(Cancelled):
        await request
    assert (await activity(sim)).waits == []
    await holder.commit(put("b", 1))
    assert await sim["n3"].values("a", "b") == [1, 1]


@simulated()
async def test_a_statement_in_a_single_request_is_listed_and_stays_cancelled(sim):
    holder = await sim["n1"].begin(put("a", 1))
    text = "UPDATE kv SET value = 2 WHERE value <> ''"
    request = await still_waiting(sim["n2"].sql(text, key="once"))
    listed = (await activity(sim)).transactions[1]
    assert (listed.interactive, listed.state, listed.statement) == (False, "waiting", text)
    assert await cancel(sim, listed.id)
    with pytest.raises(Cancelled):
        await request
    await holder.commit()
    with pytest.raises(Cancelled):
        await sim["n3"].sql(text, key="once")
    assert await sim["n3"].get("a") == 1


@simulated()
async def test_a_query_on_a_snapshot_is_listed_and_cancelled(sim):
    sim.hold(ReadItems, source="n2")
    query = await still_waiting(sim["n2"].rows("SELECT * FROM kv WHERE key = 'a'"))
    [listed] = (await activity(sim, "n2")).transactions
    assert (listed.read_only, listed.state) == (True, "running")
    assert await cancel(sim, listed.id, "n2")
    with pytest.raises(Cancelled):
        await query


@simulated()
async def test_a_transaction_that_is_committing_is_left_to_finish(sim):
    txn = await sim["n1"].begin(put("a", 1))
    for disk in sim.disks.values():
        disk.extra_sync_seconds = 1
    commit = await still_waiting(txn.commit())
    waiter = await still_waiting((await sim["n2"].begin()).get("a"))
    listed = await activity(sim)
    committing = listed.transactions[0]
    assert (committing.state, listed.waits[0].holders) == ("committing", [committing.id])
    assert not await cancel(sim, committing.id)
    await commit
    assert await waiter == 1


@simulated()
async def test_a_node_that_is_down_is_named(sim):
    await sim["n1"].begin(put("a", 1))
    [txn] = (await activity(sim)).transactions
    sim.freeze("n1")
    listed = await activity(sim)
    assert (listed.transactions, listed.unreachable) == ([], ["n1"])
    with pytest.raises(Unavailable, match="n1"):
        await cancel(sim, txn.id)


@simulated()
async def test_a_node_without_a_majority_still_lists_and_cancels_its_own(sim):
    await sim["n3"].begin(put("a", 1))
    sim.crash("n1", "n2")
    [txn] = (await activity(sim)).transactions
    assert await cancel(sim, txn.id)


@simulated()
async def test_a_node_that_has_joined_is_listed_and_keeps_the_counts_of_requests(sim):
    await sim["n1"].put("a", 1)
    sim.join("n4")
    await asyncio.sleep(10)
    await sim["n4"].begin(put("a", 2))
    [txn] = (await activity(sim)).transactions
    assert txn.id.startswith("n4:")
    assert await cancel(sim, txn.id)
    traffic = await sim["n4"].request("GET", "/v1/traffic")
    assert sum(traffic["nodes"]["n1"]["requests"]["PUT /v1/kv/{key}"]) == 1


@pytest.mark.parametrize("unknown", ["n1:1:999", "n9:1:1", "n1", ":", "n1:x:" + "9" * 99])
@simulated()
async def test_an_id_that_names_nothing(sim, unknown):
    txn = await sim["n1"].begin(put("a", 1))
    for name in (unknown, txn.token):
        with pytest.raises(UnknownTransaction, match="quorlite activity"):
            await cancel(sim, name)
    await txn.commit()


@simulated(nodes=5)
async def test_a_deadlock_is_kept_once_with_its_cycle_from_the_victim_on(sim):
    ring = [await sim[f"n{n + 1}"].begin(put(f"k{n}", n)) for n in range(3)]
    ids = {txn.node: txn.id for txn in (await activity(sim)).transactions}
    commits = [txn.commit(put(f"k{(n + 1) % 3}", n)) for n, txn in enumerate(ring)]
    assert isinstance((await asyncio.gather(*commits, return_exceptions=True))[2], Deadlock)
    await asyncio.sleep(3)
    [deadlock] = (await activity(sim, "n5")).deadlocks
    assert (deadlock.victim, round(deadlock.seconds_ago)) == (ids["n3"], 3)
    assert [(wait.transaction, wait.lock) for wait in deadlock.cycle] == [
        (ids["n3"], "the key 'k0'"),
        (ids["n1"], "the key 'k1'"),
        (ids["n2"], "the key 'k2'"),
    ]


@simulated()
async def test_a_listing_is_bounded_and_keeps_the_oldest(sim):
    for number in range(limits.LISTED_ROWS + 3):
        await sim["n1"].begin(get(f"k{number}"))
    listed = await activity(sim)
    assert (len(listed.transactions), listed.unlisted) == (limits.LISTED_ROWS, 3)
    assert listed.transactions[0].statement == "get 'k0'"


PAIR = "INSERT INTO pairs VALUES ({})"
LOCKS = [
    (put("k/1", 1), scan("k/"), "the keys that begin with 'k/'"),
    (put("k", 1), scan(start="a", end="z"), "the keys from 'a' before 'z'"),
    (put("k", 1), scan(), "all keys"),
    (put("k" * 300, 1), get("k" * 300), f"the key '{'k' * 200}'..."),
    ("INSERT INTO t VALUES (9223372036854775807, NULL)", None, f"the row ({2**63 - 1}) of t"),
    (PAIR.format("'it''s', -1.5"), None, """the row ("it's", -1.5) of pairs"""),
    (PAIR.format("x'00ff', 9e999"), None, "the row (x'00ff', inf) of pairs"),
    (PAIR.format(f"'{'long' * 99}', 1"), None, "a row of pairs"),
    (
        PAIR.format("1, 2"),
        "SELECT * FROM pairs WHERE a = 1",
        "the entries (1, ...) of an index of pairs",
    ),
    ("INSERT INTO t (email) VALUES ('x')", None, "the unique value ('x') of t"),
    ("INSERT INTO t VALUES (1, NULL)", "SELECT count(*) FROM t", "all of t"),
    ("DROP TABLE t", "SELECT * FROM t WHERE id = 1", "the definition of t"),
    ("DROP TABLE t", "CREATE TABLE u (a)", "the schema"),
]


@simulated()
async def test_locks_are_named_in_the_users_words(sim):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, email TEXT UNIQUE)",
        "CREATE TABLE pairs (a, b, PRIMARY KEY (a, b)) WITHOUT ROWID WITH (shard_key = 'a')",
    )
    named = []
    for held, wanted, _ in LOCKS:
        held, wanted = (sql(op) if isinstance(op, str) else op for op in (held, wanted or held))
        holder, waiter = await sim["n1"].begin(held), await sim["n2"].begin()
        request = await still_waiting(waiter.run(wanted))
        named += [wait.lock for wait in (await activity(sim)).waits]
        await holder.rollback()
        await request
        await waiter.rollback()
    assert named == [name for _, _, name in LOCKS]


@simulated(slow_statement_seconds=0.5)
async def test_slow_statements_are_logged_without_their_parameters(sim, caplog):
    await sim["n1"].sql("CREATE TABLE t (a PRIMARY KEY)")
    holder = await sim["n1"].begin(sql("INSERT INTO t VALUES ('secret')"))
    slow = await still_waiting(sim["n2"].begin(sql("INSERT INTO t VALUES (?)", ["secret"])), 2)
    await holder.commit()
    await asyncio.gather(slow, return_exceptions=True)
    [record] = [vars(record) for record in caplog.records if record.msg == "slow statement"]
    assert (record["sql"], record["error"]) == ("INSERT INTO t VALUES (?)", "constraint")
    assert round(record["seconds"]) == 2
    assert "secret" not in json.dumps(record, default=str)
