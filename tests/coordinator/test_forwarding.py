"""A forwarded transaction keeps the promises that it would have had on its own node."""

import asyncio

import msgspec
import pytest
from msgspec import Raw

from quorlite.coordinator.forwarding import _packed, _unpacked
from quorlite.coordinator.locking import BusyTimeout
from quorlite.protocol.catalog import ANSWERS
from quorlite.protocol.errors import Cancelled
from quorlite.protocol.messages import Forward, Forwarded
from quorlite.protocol.operations import Add, Counters, Put, Settings, SqlStatement
from support import add, ask, contend, simulated, sql, still_waiting

UPDATE = "UPDATE t SET n = n + 1 WHERE id = 1"


async def contend_for_a_row(sim):
    """Have n2 lose at a row, with a statement that n1 has never run."""
    await sim["n2"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n)", "INSERT INTO t VALUES (1, 0)", UPDATE
    )
    txn = await sim["n3"].begin(sql(UPDATE))
    lost = await still_waiting(sim["n2"].sql(UPDATE), 0.02)
    await txn.rollback()
    await lost


def watch(sim, kind):
    seen = []
    sim.network.hold(lambda _, __, message: isinstance(message, kind) and seen.append(message))
    return seen


def test_every_field_survives_the_trip():
    statement = SqlStatement(
        sql="SELECT ?",
        params=Raw(b"[1.10]"),
        settings=Settings(foreign_keys=False, busy_timeout=5000, own_functions=["f"]),
        counters=Counters(last_insert_rowid=-(2**63)),
        strategy="ship",
        id="mine",
        stream=True,
        separate_rows=True,
        separate_commit=True,
        report_shown=True,
        report_overwritten_after=0,
    )
    assert statement.model_fields_set == set(SqlStatement.model_fields)
    ops = [
        statement,
        Put(op="put", key="k", value=Raw(b"null"), keep_ttl=True),
        Add(op="add", key="k", by=Raw(b"1e400"), min=Raw(b"0"), max=None, ttl=0.1),
    ]
    assert [_unpacked(*op) for op in msgspec.msgpack.decode(_packed(ops))] == ops


@simulated()
async def test_the_host_runs_a_statement_that_is_new_to_it(sim):
    await contend_for_a_row(sim)
    text = "UPDATE t SET n = :n + n WHERE id = :id RETURNING n"
    await sim["n2"].sql(text, {"id": 2, "n": 0})
    answers = watch(sim, Forwarded)
    result = await sim["n2"].sql(text, {"id": 1, "n": 2**62})
    assert result["rows"] == [[2**62 + 2]]
    assert [answer.version for answer in answers] == [result["version"]]


@simulated()
async def test_a_forwarded_statement_that_waits_can_be_cancelled_at_its_own_node(sim):
    await contend_for_a_row(sim)
    txn, sent = await sim["n3"].begin(sql(UPDATE)), watch(sim, Forward)
    waiting = await still_waiting(sim["n2"].sql(UPDATE, id="mine"), 1.5)
    assert sent
    assert await sim["n2"].post("/v1/sql/mine/cancel") == {"cancelled": True}
    with pytest.raises(Cancelled):
        await asyncio.wait_for(waiting, 0.1)
    await txn.rollback()
    assert await sim["n3"].rows("SELECT n FROM t") == [[2]]


@pytest.mark.parametrize("node", ["n1", "n2"])
@simulated()
async def test_slow_links_do_not_stretch_a_busy_timeout(sim, node):
    sim.network.extra_delay = lambda _: 0.1
    await asyncio.sleep(3)
    await sim[node].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n)", "INSERT INTO t VALUES (1, 0)", UPDATE
    )
    txn = await sim["n3"].begin(sql(UPDATE))
    lost = await still_waiting(sim[node].sql(UPDATE), 1)
    await txn.rollback()
    await lost
    await sim["n3"].begin(sql(UPDATE))
    with pytest.raises(BusyTimeout):
        await asyncio.wait_for(sim[node].sql(UPDATE, settings={"busy_timeout": 5000}), 8)


async def until_answers_are_collected(sim):
    await sim.settled()
    await sim.until(lambda: not any(sim.count(name, f"rows_{ANSWERS.id}") for name in sim.names))


@simulated(idempotency_seconds=1)
async def test_a_forward_that_comes_after_its_key_is_collected_does_not_commit_again(sim):
    await contend(sim, "k")
    sent = watch(sim, Forward)
    await sim["n2"].atomic(add("k", 1))
    await until_answers_are_collected(sim)
    # This is what a host does that was paused before it had read the message.
    await ask(sim, "n2", "n1", sent[0])
    assert await sim["n3"].get("k") == 1


@simulated()
async def test_a_node_that_keeps_the_host_waiting_forwards_from_then_on(sim):
    await sim["n1"].put("k", 0)
    forwards = watch(sim, Forward)
    txn = await sim["n3"].begin(add("k", 1))
    lost = await still_waiting(sim["n1"].atomic(add("k", 1)), 0.02)
    await txn.commit()
    await lost
    assert (await sim["n3"].atomic(add("k", 1)))["results"] == [{"value": 3}]
    assert len(forwards) == 1
