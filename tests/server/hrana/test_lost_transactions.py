"""A transaction that the cluster loses is run again whole, or reported, and never half kept."""

import asyncio
from collections import Counter
from random import Random

import pytest
from hrana_client import (
    Failed,
    Stream,
    add,
    balances,
    batch,
    codes,
    execute,
    ok,
    plain_rows,
    whole,
    with_accounts,
)

from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.messages import Accept, Lock, Prepare
from quorlite.replication.membership.links import StartAgain
from quorlite.server.hrana.errors import StreamExpired
from support import simulated, sql, still_waiting


async def idle(sim):
    await asyncio.sleep(2.5)


async def change_members(sim):
    earlier = sim.node("n1")
    await sim["n2"].post("/v1/cluster/replicas", replicas=1)
    await sim.until(lambda: sim.processes["n1"].host.node not in (None, earlier))


async def cancel(sim):
    [listed] = (await sim["n2"].request("GET", "/v1/activity"))["transactions"]
    assert listed["statement"] == add(1, -5)
    await sim["n2"].post("/v1/activity/cancel", id=listed["id"])


@pytest.mark.parametrize(
    ("lose", "first", "later"),
    [
        (idle, "SQLITE_BUSY", "SQLITE_BUSY"),
        (change_members, "SQLITE_BUSY", "SQLITE_BUSY"),
        (cancel, "SQLITE_INTERRUPT", "TRANSACTION_CLOSED"),
    ],
)
@simulated(idle_transaction_seconds=2)
async def test_nothing_runs_or_commits_until_rollback(sim, lose, first, later):
    stream = await with_accounts(sim["n1"])
    await stream.run("PRAGMA recursive_triggers = 1", "BEGIN IMMEDIATE", add(1, -5))
    await lose(sim)
    steps = [add(2, 5), add(2, 5), "SAVEPOINT a", "COMMIT", "COMMIT", "BEGIN", add(2, 5)]
    assert codes(await stream.ask(batch(*steps))) == [first, *[later] * 6]
    assert not await stream.is_autocommit()
    assert await stream.run("ROLLBACK", add(1, 1), "PRAGMA recursive_triggers") == [[1]]
    assert await balances(sim["n1"]) == [101, 100]


@simulated(nodes=1, replicas=1, idle_transaction_seconds=1)
async def test_a_lost_transaction_that_a_savepoint_began(sim):
    stream = await with_accounts(sim["n1"])
    await stream.run("SAVEPOINT a", add(1, -5), "SAVEPOINT b")
    await idle(sim)
    steps = ["ROLLBACK TO b", "RELEASE a", "ROLLBACK TO a", add(2, 1), "RELEASE a"]
    assert codes(await stream.ask(batch(*steps))) == ["SQLITE_BUSY"] * 2 + ["ok"] * 3
    assert await balances(sim["n1"]) == [100, 101]


@simulated(nodes=1, replicas=1, open_transactions=1)
async def test_a_transaction_that_cannot_begin_commits_nothing(sim):
    stream = await with_accounts(sim["n1"])
    await sim["n1"].begin()
    results = await stream.pipeline(*map(execute, ["BEGIN", add(1, -5), add(2, 5), "COMMIT"]))
    assert [result["type"] for result in results] == ["ok", "error", "error", "error"]
    assert await balances(sim["n1"]) == [100, 100]


@simulated(nodes=1, replicas=1)
async def test_a_whole_batch_that_fails_under_or_fail_keeps_nothing(sim):
    stream = await with_accounts(sim["n1"])
    insert = "INSERT OR FAIL INTO accounts VALUES (3, 1), (4, -1)"
    for others in ([], ["PRAGMA foreign_keys = 1"]):
        assert codes(await stream.ask(whole(insert, *others)))[1] == "SQLITE_CONSTRAINT"
        assert await balances(sim["n1"]) == [100, 100]


@simulated()
async def test_a_restarted_node_has_no_stream(sim):
    stream = await with_accounts(sim["n1"])
    await stream.run("BEGIN", add(1, -5))
    sim.crash("n1")
    await sim.restart("n1")
    with pytest.raises(StreamExpired):
        await stream.run(add(2, 5))
    assert await balances(sim["n2"]) == [100, 100]


@simulated()
async def test_a_deadlock_across_requests_is_the_programs_to_rerun(sim):
    older, younger = await with_accounts(sim["n1"]), Stream(sim["n2"])
    await older.run("BEGIN IMMEDIATE", add(1, -5))
    await younger.run("BEGIN IMMEDIATE", add(2, -7))
    waiting = await still_waiting(older.run(add(2, 5), "COMMIT"))
    with pytest.raises(Failed, match="SQLITE_BUSY: database is locked"):
        await younger.run(add(1, 7))
    with pytest.raises(Failed, match="SQLITE_BUSY"):
        await younger.run("COMMIT")
    await waiting
    assert await balances(sim["n1"]) == [95, 105]


@simulated()
async def test_write_transactions_that_read_the_same_row_take_turns(sim):
    first, second = await with_accounts(sim["n1"]), Stream(sim["n2"])
    read = "SELECT balance FROM accounts WHERE id = 1"
    assert await first.run("BEGIN IMMEDIATE", read) == [[100]]
    waiting = await still_waiting(second.run("BEGIN IMMEDIATE", read))
    assert await Stream(sim["n3"]).run("BEGIN", read) == [[100]]
    await first.run(add(1, 5), "COMMIT")
    assert await waiting == [[105]]
    await second.run(add(1, 7), "COMMIT")
    assert await balances(sim["n1"]) == [112, 100]


COUNTED = [add(2, -7), add(1, 7), "SELECT total_changes()"]


@pytest.mark.parametrize(
    "request_",
    [whole(*COUNTED), batch("BEGIN", *COUNTED), batch("SAVEPOINT a", *COUNTED, "RELEASE a")],
    ids=["whole", "left open", "savepoint"],
)
@simulated()
async def test_a_deadlock_within_a_batch_is_the_nodes_to_rerun(sim, request_):
    stream = await with_accounts(sim["n1"])
    older = await sim["n2"].begin(sql(add(1, -5)))
    waiting = await still_waiting(stream.ask(request_))
    await older.commit(sql(add(2, 5)))
    result = await waiting
    assert (await sim["n1"].request("GET", "/v1/activity"))["deadlocks"]
    assert not any(result["step_errors"])
    assert plain_rows(result["step_results"][3]) == [[2]]
    if not await stream.is_autocommit():
        await stream.run("COMMIT")
    assert await balances(sim["n1"]) == [102, 98]


@pytest.mark.parametrize("ending", [["COMMIT"], []], ids=["whole", "left open"])
@simulated(nodes=1, replicas=1, lock_timeout_seconds=1)
async def test_the_node_gives_up_at_the_lock_timeout(sim, ending):
    stream = await with_accounts(sim["n1"])
    await sim["n1"].begin(sql(add(1, -5)))
    result = await stream.ask(batch("BEGIN", add(1, 1), add(2, 1), *ending))
    assert codes(result) == ["ok", *["SQLITE_BUSY"] * (2 + len(ending))]
    assert await balances(sim["n1"]) == [100, 100]


@simulated()
async def test_a_whole_batch_costs_what_atomic_does(sim):
    stream, sent = await with_accounts(sim["n1"]), Counter()
    writes = [add(1, -5), add(2, 5)]

    def count(sender, receiver, message):
        if isinstance(message, Lock | Prepare):
            sent[type(message)] += 1
        return False

    async def cost(work):
        await sim.settled()
        sent.clear()
        await work
        await sim.settled()
        return sent.copy()

    sim.network.hold(count)
    await sim["n1"].atomic(*map(sql, writes))
    expected = await cost(sim["n1"].atomic(*map(sql, writes)))
    assert await cost(stream.ask(whole(*writes))) == expected
    assert (await cost(stream.run("BEGIN", *writes, "COMMIT"))).total() > expected.total()
    assert not await cost(stream.ask(whole("SELECT * FROM accounts")))


@pytest.mark.parametrize("kind", ["alone", "whole", "interactive"])
@simulated(majority_timeout_seconds=1)
async def test_an_unknown_outcome_is_reported_as_unknown(sim, kind):
    stream = await with_accounts(sim["n1"])
    if kind == "interactive":
        await stream.run("BEGIN", add(1, 1))
    request, steps = {
        "alone": (batch(add(1, 1)), ["OUTCOME_UNKNOWN"]),
        "whole": (whole(add(1, 1), add(2, 1)), ["ok", *["OUTCOME_UNKNOWN"] * 4]),
        "interactive": (batch("COMMIT", add(2, 1), "COMMIT", "ROLLBACK"), ["OUTCOME_UNKNOWN"] * 4),
    }[kind]
    sim.hold(Accept, source="n1")
    waiting = await still_waiting(stream.ask(request))
    sim.partition("n1")
    assert codes(await waiting) == steps
    assert await stream.is_autocommit()


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
@simulated(majority_timeout_seconds=1, lock_timeout_seconds=2, idle_transaction_seconds=2)
async def test_every_answer_is_true_while_nodes_crash_and_members_change(sim, seed):
    random, told = Random(seed), {}
    await with_accounts(sim["n1"])
    await sim["n1"].sql("CREATE TABLE receipts (id, part, PRIMARY KEY (id, part))")

    async def transfer(number):
        source, target = random.sample([1, 2], 2)
        receipts = [f"INSERT INTO receipts VALUES ({number}, {part})" for part in (1, 2)]
        steps = [receipts[0], add(source, -1), add(target, 1), receipts[1]]
        stream = Stream(sim[random.choice(sim.names)])
        if random.random() < 0.5:
            return codes(await stream.ask(whole(*steps)))[-2]
        # This program pays no heed to errors before its COMMIT.
        for statement in ["BEGIN", *steps]:
            await stream.pipeline(execute(statement))
        return codes(await stream.ask(batch("COMMIT", (ok(0), "SELECT 1"))))[0]

    async def client(first):
        for number in range(first, first + 25):
            try:
                told[number] = await transfer(number)
            except QuorliteError:
                told[number] = "OUTCOME_UNKNOWN"
            await asyncio.sleep(random.uniform(0, 0.1))

    clients = asyncio.gather(*(client(first) for first in range(0, 100, 25)))
    await asyncio.sleep(0.2)
    await sim["n2"].post("/v1/cluster/replicas", replicas=1)
    while not clients.done():
        await asyncio.sleep(random.uniform(0.2, 0.6))
        sim.crash(victim := random.choice(sim.names))
        await sim.restart(victim)
    await clients
    parts = Counter(number for [number] in await sim["n1"].rows("SELECT id FROM receipts"))
    possible = {"ok": (2,), "OUTCOME_UNKNOWN": (0, 2)}
    assert [n for n, code in told.items() if parts[n] not in possible.get(code, (0,))] == []
    assert sum(await balances(sim["n1"])) == 200
    assert {"ok", "SQLITE_BUSY"} <= set(told.values())


@pytest.mark.parametrize("name", ["other", "pragma", "explain"])
@simulated()
async def test_a_write_that_a_change_of_members_cuts_short_is_in_doubt(sim, name):
    stream = await with_accounts(sim["n1"])
    tables = f"WITH one AS (SELECT 1), {name} AS (SELECT 2) "
    sim.hold(Accept, source="n1", target="n3")
    sim.hold(Accept, source="n1", target="n2")
    waiting = await still_waiting(stream.ask(batch(tables + add(1, 1))))
    sim.node("n1").supervisor.stop(StartAgain())
    assert codes(await waiting) == ["OUTCOME_UNKNOWN"]


@simulated(nodes=1, replicas=1)
async def test_only_what_sqlite_would_take_begins_or_commits(sim):
    stream = await with_accounts(sim["n1"])
    await stream.run('SAVEPOINT "1"', add(1, 1))
    wrong = ["RELEASE '1x", "RELEASE [1x", "RELEASE 1", "RELEASE; '1'"]
    assert "ok" not in codes(await stream.ask(batch(*wrong)))
    await stream.run("ROLLBACK", "; BEGIN", add(1, 1), "; ROLLBACK")
    assert await balances(sim["n1"]) == [100, 100]
