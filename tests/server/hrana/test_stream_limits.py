"""What a node keeps for streams, and does for one request, is bounded."""

import asyncio

import pytest
from hrana_client import (
    AUTOCOMMIT,
    CLOSE,
    Stream,
    add,
    balances,
    batch,
    codes,
    execute,
    negated,
    ok,
    whole,
    with_accounts,
)

from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, Overloaded, TooLarge
from quorlite.server.hrana.errors import StreamExpired
from support import simulated


def kept(sim):
    return len(sim.processes["n1"].host.hrana.streams)


def store(number, sql):
    return {"type": "store_sql", "sql_id": number, "sql": sql}


@simulated(nodes=1, replicas=1)
async def test_a_baton_is_good_once(sim):
    stream = await with_accounts(sim["n1"])
    await stream.pipeline(execute(add(1, 1)), CLOSE)
    assert (stream.baton, kept(sim)) == (None, 0)

    await stream.run("BEGIN")
    spent, copy = stream.baton, Stream(sim["n1"])
    await stream.run(add(1, 1))
    for copy.baton in (spent, "", stream.baton[:-1]):
        with pytest.raises(StreamExpired):
            await copy.run("COMMIT")
    copy.baton = stream.baton
    both = await asyncio.gather(stream.run(add(1, 1)), copy.run(add(1, 1)), return_exceptions=True)
    assert [type(outcome) for outcome in both] == [list, StreamExpired]
    assert await stream.run("SELECT balance FROM accounts WHERE id = 1") == [[103]]

    with pytest.raises(BadRequest):
        await stream.pipeline(execute({"sql_id": 1}))
    assert (kept(sim), len(sim.node("n1").coordinator.transactions.by_token)) == (0, 0)
    assert await balances(sim["n1"]) == [101, 100]


@simulated(nodes=1, replicas=1, idle_transaction_seconds=1, idle_stream_seconds=3)
async def test_an_abandoned_stream_frees_its_locks_and_then_goes(sim):
    stream = await with_accounts(sim["n1"])
    await stream.run("BEGIN", add(1, -5))
    await sim["n1"].sql(add(1, 1))
    assert kept(sim) == 1
    await asyncio.sleep(3)
    with pytest.raises(StreamExpired):
        await stream.run("COMMIT")
    assert (kept(sim), await balances(sim["n1"])) == (0, [101, 100])


@simulated(nodes=1, replicas=1, open_streams=2)
async def test_only_a_stream_with_no_transaction_makes_room(sim):
    working, resting, new = await with_accounts(sim["n1"]), Stream(sim["n1"]), Stream(sim["n1"])
    await working.run("BEGIN", add(1, 1))
    await resting.run("SELECT 1")
    await new.run("BEGIN")
    with pytest.raises(StreamExpired):
        await resting.run("SELECT 1")
    with pytest.raises(Overloaded, match="open_streams"):
        await Stream(sim["n1"]).run(add(2, 7))
    await Stream(sim["n1"]).pipeline(execute(add(2, 1)), CLOSE)
    await working.run("COMMIT")
    assert await balances(sim["n1"]) == [101, 101]


@simulated(nodes=1, replicas=1)
async def test_no_stream_is_dropped_in_vain(sim, monkeypatch):
    monkeypatch.setattr(limits, "NODE_STORED_SQL_CHARACTERS", 100)
    bare, storing, working = (Stream(sim["n1"]) for _ in range(3))
    await bare.run("PRAGMA recursive_triggers = 1")
    await storing.pipeline(store(1, " " * 30))
    await working.pipeline(store(1, " " * 60), execute("BEGIN"))
    with pytest.raises(Overloaded):
        await Stream(sim["n1"]).pipeline(store(1, " " * 50))
    assert kept(sim) == 3
    await Stream(sim["n1"]).pipeline(store(1, " " * 40))
    assert await bare.run("PRAGMA recursive_triggers") == [[1]]
    with pytest.raises(StreamExpired):
        await storing.run("SELECT 1")


@simulated(nodes=1, replicas=1, transaction_rows=500, request_bytes=10_000)
async def test_a_request_past_a_limit_runs_nothing(sim, monkeypatch):
    await with_accounts(sim["n1"])
    deep = ok(0)
    for _ in range(limits.CONDITION_DEPTH - 1):
        deep = negated(deep)
    assert codes(await Stream(sim["n1"]).ask(batch("wrong", (deep, "SELECT 1"))))[1] == "ok"
    for requests, message in [
        ([batch("wrong", (negated(deep), "SELECT 1"))], "nested"),
        ([{"type": "sequence", "sql": "SELECT 1;" * 500}], "transaction_rows"),
        ([store(1, "SELECT 1" + " " * 1000), *[execute({"sql_id": 1})] * 10], "request_bytes"),
        ([store(number, "") for number in range(limits.STORED_SQL_TEXTS + 1)], "stored"),
        ([store(1, " " * (limits.STORED_SQL_CHARACTERS + 1))], "stored"),
    ]:
        with pytest.raises(TooLarge, match=message):
            await Stream(sim["n1"]).pipeline(execute(add(1, 1)), *requests)
    with pytest.raises(TooLarge, match="nested"):
        await sim["n1"].request("POST", "/v3/cursor", b'{"unknown":' + b"[" * 1_000_000)
    assert await balances(sim["n1"]) == [100, 100]

    monkeypatch.setattr(limits, "NODE_STORED_SQL_CHARACTERS", 100)
    await Stream(sim["n1"]).pipeline(store(1, " " * 60), execute("BEGIN"))
    with pytest.raises(Overloaded, match="stored SQL"):
        await Stream(sim["n1"]).pipeline(store(1, " " * 60))


@pytest.mark.long
@simulated(nodes=1, replicas=1)
async def test_objects_are_counted_outside_strings(sim):
    braces = {"type": "text", "value": "{" * (limits.HRANA_OBJECTS + 1)}
    await Stream(sim["n1"]).ask(execute("SELECT length(?)", args=[braces]))
    with pytest.raises(TooLarge, match="JSON objects"):
        await Stream(sim["n1"]).pipeline(*[AUTOCOMMIT] * limits.HRANA_OBJECTS)


@simulated(nodes=1, replicas=1, result_bytes=4000)
async def test_results_are_bounded_and_no_write_is_reported_as_failed(sim):
    stream = await with_accounts(sim["n1"])
    numbers = f"SELECT value FROM json_each('{list(range(3, 80))}')"
    result = await stream.ask(batch(numbers, numbers, "SELECT 1"))
    assert codes(result) == ["ok", "SQLITE_TOOBIG", "ok"]

    result = await stream.ask(whole(numbers, numbers))
    assert codes(result) == ["ok", "ok", "SQLITE_TOOBIG", None, "ok"]

    insert = f"INSERT INTO accounts SELECT value, 0 FROM ({numbers}) RETURNING id, balance"
    result = await stream.ask(batch(insert, "BEGIN", add(1, 1), "COMMIT", "ROLLBACK"))
    assert codes(result) == ["ok", "ok", "SQLITE_TOOBIG", "TRANSACTION_CLOSED", "ok"]
    assert len(result["step_results"][0]["rows"]) == 77

    result = await stream.ask(whole(add(2, 1), numbers, numbers))
    assert codes(result) == [*["ok"] * 5, None]
    assert (await balances(sim["n1"]))[:3] == [100, 101, 0]
