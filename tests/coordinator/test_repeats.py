"""An idempotency key on the requests of a transaction that stays open."""

import asyncio

import pytest

from quorlite.coordinator import repeats
from quorlite.protocol.errors import (
    BadRequest,
    CheckFailed,
    Overloaded,
    TooLarge,
    TransactionExpired,
    UnknownTransaction,
)
from support import MISSING, add, get, put, simulated, sql, still_waiting


def step(txn, key, *ops):
    return txn.via.post(f"/v1/txns/{txn.token}", key, ops=ops)


@simulated()
async def test_a_repeated_step_counts_once(sim):
    txn, other = await sim["n1"].begin(), await sim["n1"].begin()
    first = await step(txn, "a", add("n", 1))
    await step(txn, "b", add("n", 1))
    assert await step(txn, "a", add("n", 1)) == first == {"results": [{"value": 1}]}
    with pytest.raises(BadRequest, match="different request"):
        await step(txn, "a", add("n", 5))
    await step(other, "a", add("m", 5))
    await txn.commit()
    await other.commit()
    assert await step(txn, "a", add("n", 1)) == first
    assert await sim["n2"].values("n", "m") == [2, 5]


@pytest.mark.parametrize("begins", [False, True])
@simulated()
async def test_a_repeat_waits_for_the_first(sim, begins):
    via = sim["n1"]
    holder, txn = await sim["n2"].begin(put("n", 10)), await via.begin()
    path = "/v1/txns" if begins else f"/v1/txns/{txn.token}"
    tries = [await still_waiting(via.post(path, "k", ops=[add("n", 1)])) for _ in range(3)]
    await holder.commit()
    first, *others = await asyncio.gather(*tries)
    assert others == [first] * 2
    await via.post(f"/v1/txns/{first.get('txn', txn.token)}/commit")
    assert await via.get("n") == 11


@simulated()
async def test_a_failure_is_repeated_too(sim):
    via = sim["n1"]
    txn = await via.begin()
    for _ in range(2):
        with pytest.raises(CheckFailed):
            await step(txn, "k", add("n", -1, min=0))
        with pytest.raises(CheckFailed):
            await via.post("/v1/txns", "k", ops=[add("n", -1, min=0)])
        await via.put("n", 5)


@simulated(open_transactions=1)
async def test_a_begin_that_was_turned_away_can_be_tried_again(sim):
    txn = await sim["n1"].begin()
    with pytest.raises(Overloaded):
        await sim["n1"].post("/v1/txns", "k")
    await txn.rollback()
    assert await sim["n1"].post("/v1/txns", "k") == await sim["n1"].post("/v1/txns", "k")


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
@simulated()
async def test_an_ending_that_writes_nothing_is_repeated(sim, read_only, ending):
    txn = await sim["n1"].begin(get("n"), read_only=read_only)
    path = f"/v1/txns/{txn.token}/{ending}"
    assert await sim["n1"].post(path, "k") == await sim["n1"].post(path, "k")


@pytest.mark.parametrize("repeated", ["begin", "step"])
@simulated()
async def test_a_repeat_whose_answer_was_dropped_does_not_run(sim, monkeypatch, repeated):
    monkeypatch.setattr(repeats, "KEPT_BYTES", 10 * repeats.OVERHEAD_BYTES)
    via = sim["n1"]
    token = (await via.post("/v1/txns", "begin", ops=[add("n", 1)]))["txn"]
    await via.post(f"/v1/txns/{token}", "step", ops=[add("n", 1)])
    for number in range(4):
        await via.post(f"/v1/txns/{token}", str(number), ops=[sql("SELECT zeroblob(4000)")])
    path = "/v1/txns" if repeated == "begin" else f"/v1/txns/{token}"
    with pytest.raises(TransactionExpired, match="no longer"):
        await via.post(path, repeated, ops=[add("n", 1)])
    with pytest.raises(TransactionExpired):
        await via.post(f"/v1/txns/{token}/commit")
    assert await via.get("n") == MISSING


@simulated(idempotency_seconds=1, transaction_rows=3)
async def test_keys_and_answers_are_bounded(sim):
    txn = await sim["n1"].begin()
    await step(txn, "k", add("n", 1))
    await txn.commit()
    await asyncio.sleep(1.1)
    with pytest.raises(UnknownTransaction):
        await step(txn, "k", add("n", 1))
    txn = await sim["n1"].begin()
    for key in "abc":
        await step(txn, key)
    with pytest.raises(TooLarge, match="transaction_rows"):
        await step(txn, "d")


@pytest.mark.parametrize(
    ("bare", "quoted"), [("k", '"k"'), ('a"b\\c', r'"a\"b\\c"'), ("k" * 255, f'"{"k" * 255}"')]
)
@simulated()
async def test_a_quoted_key_is_the_bare_one(sim, bare, quoted):
    first = await sim["n1"].atomic(add("n", 1), key=bare)
    assert await sim["n2"].atomic(add("n", 1), key=quoted) == first
    with pytest.raises(BadRequest, match="1 to 255"):
        await sim["n1"].atomic(add("n", 1), key='""')


@simulated()
async def test_a_request_that_is_harmless_to_repeat_may_have_a_key(sim):
    for _ in range(2):
        assert await sim["n1"].post("/v1/sql/cancel", "k", id="a") == {"cancelled": False}
