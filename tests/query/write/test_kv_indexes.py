"""Indexes on kv: every replica gets them, every node learns of them, and no put minds them."""

import asyncio

import pytest
from damage_scenes import spoil
from spoiling import zero

from quorlite.chaos.inspection import stored_rows
from quorlite.nodes import index_build, layout
from quorlite.protocol.catalog import KV, MARKERS, STORED_KV
from quorlite.protocol.errors import SqlError, Unsupported
from support import put, simulated, sql

BY_EMAIL = "CREATE INDEX by_email ON kv (value ->> '$.email')"
BY_VALUE = "CREATE INDEX by_value ON kv (value)"


def built(sim, name):
    """Count the indexes that a replica has built for kv, once it agrees with its definition."""
    node = sim.node(name)
    table = node.replica.store.tables[KV.id].definition
    count = node.database.execute(
        f"SELECT count(*) FROM pragma_index_list('rows_{KV.id}') WHERE origin = 'c'"
    ).get
    assert (table.columns, len(table.indexes)) == (STORED_KV.columns, count)
    return count


def known(sim, name):
    return [d.name for d in sim.node(name).coordinator.schemas.latest.definitions]


@simulated(nodes=4, replicas=1, shards=2)
async def test_every_node_learns_of_an_index_and_of_its_end(sim):
    await sim["n1"].sql("CREATE TABLE other (a)")
    await sim["n1"].put("ada", {"email": "a@example.com"}, "?ttl=100")
    await sim.settled()
    assert not [
        i for n in sim.names for i in stored_rows(sim, n, MARKERS.id) if i.key == KV.id.to_bytes(8)
    ]
    await sim["n1"].script(BY_EMAIL, BY_VALUE)
    await asyncio.sleep(0.05)
    assert "by_value" in known(sim, "n1")
    await asyncio.sleep(1)
    holders = [replicas[0] for replicas in sim.node("n1").membership.catalog.shards]
    assert all(built(sim, name) for name in holders)
    for name in sim.names:
        assert known(sim, name) == ["kv", "other", "by_email", "by_value"]
        found = "SELECT key FROM kv INDEXED BY by_email WHERE value ->> '$.email' = ?"
        assert await sim[name].rows(found, ["a@example.com"]) == [["ada"]]
    await sim["n2"].script("REINDEX kv", "DROP INDEX by_email", "DROP INDEX by_value")
    await asyncio.sleep(1)
    assert all(known(sim, name) == ["kv", "other"] and not built(sim, name) for name in sim.names)
    assert 90 < (await sim["n3"].entry("ada"))["ttl"] < 100


@simulated()
async def test_what_kv_cannot_have_is_refused_and_changes_nothing(sim):
    n1 = sim["n1"]
    await n1.sql(BY_VALUE)
    for unique in ("value", "key", "value ->> 'a'"):
        with pytest.raises(Unsupported, match="unique index on kv"):
            await n1.sql(f"CREATE UNIQUE INDEX u ON kv ({unique})")
    for statement in ("DROP TABLE kv", "ALTER TABLE kv RENAME TO v", "ALTER TABLE kv ADD c"):
        with pytest.raises(Unsupported, match="Altering or dropping"):
            await n1.sql(statement)
    txn = await n1.begin(sql("DROP INDEX by_value"), sql(BY_EMAIL), put("k", 1))
    await txn.rollback()
    await asyncio.sleep(1)
    assert all(known(sim, name) == ["kv", "by_value"] and built(sim, name) for name in sim.names)


@simulated()
async def test_no_put_waits_or_fails_because_of_an_index(sim):
    n1 = sim["n1"]
    await n1.put("before", {"inner": "{not json"})
    txn = await n1.begin(sql("CREATE INDEX nested ON kv (value ->> 'inner' ->> 'n')"))
    async with asyncio.timeout(0.1):
        await sim["n2"].put("during", {"inner": '{"n": 1}'})
    await txn.commit()
    await asyncio.sleep(1)
    await n1.put("after", {"inner": "["})
    assert await n1.rows("SELECT key FROM kv ORDER BY 1") == [["after"], ["before"], ["during"]]
    assert await n1.rows("SELECT value ->> 'inner' FROM kv WHERE key = 'after'") == [["["]]
    with pytest.raises(SqlError, match="malformed JSON"):
        await n1.sql("""INSERT INTO kv VALUES ('sql', '{"inner": "["}')""")
    await n1.script("UPDATE kv SET value = 1 WHERE key = 'after'", "DELETE FROM kv WHERE key > 'b'")
    assert await n1.rows("SELECT * FROM kv") == [["after", "1"]]


@simulated(shards=4, history_seconds=0.5)
async def test_a_node_that_was_down_or_joins_gets_the_index(sim, monkeypatch):
    # The index is then built as that of a large table is.
    monkeypatch.setattr(layout, "INDEX_AT_ONCE_ROWS", 2)
    monkeypatch.setattr(index_build, "LOADED_ROWS", 2)
    await sim["n1"].atomic(*(put(f"k{number}", number) for number in range(20)))
    sim.crash("n3")
    await sim["n1"].sql(BY_VALUE)
    await sim.restart("n3")
    # Only a copy can bring the markers once their log entries have been collected.
    await sim.until(lambda: not any(sim.count(name, "log") for name in sim.processes))
    assert built(sim, "n3") == built(sim, "n1") > 0
    sim.join("n4")
    await asyncio.sleep(5)
    assert built(sim, "n4") == built(sim, "n1")
    assert "by_value" in known(sim, "n4")
    assert await sim["n4"].rows("SELECT key FROM kv WHERE value = '7'") == [["k7"]]
    listed = "SELECT name FROM pragma_index_list('kv') WHERE origin = 'c'"
    assert await sim["n4"].rows(listed) == [["by_value"]]


@pytest.mark.parametrize("damaged", [f"rows_{KV.id}", f"rows_{MARKERS.id}", "tables"])
@simulated(shards=4)
async def test_a_node_that_is_mended_keeps_the_index(sim, damaged):
    await sim["n1"].put("k", 1)
    await sim["n1"].sql(BY_VALUE)
    await asyncio.sleep(2)
    await spoil(sim, zero(damaged), "n3")
    await asyncio.sleep(5)
    assert sim.stored("n3", "k")
    assert built(sim, "n3") == built(sim, "n1") > 0
