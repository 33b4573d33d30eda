"""PRAGMAs answer as SQLite's do, and a connection's state lasts as long as its transaction."""

import asyncio

import apsw
import pytest
from damage_scenes import ROW_OF_K007, fill, spoil

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.errors import QuorliteError, SqlError, Unsupported
from support import put, restore, simulated, sql, still_waiting

COUNTERS = "SELECT last_insert_rowid(), changes(), total_changes()"


@simulated()
async def test_every_pragma_has_sqlites_columns_and_its_table_agrees(sim):
    judge, via = apsw.Connection(""), sim["n1"]
    await via.script("PRAGMA user_version = 7", "PRAGMA application_id(-3)")
    txn = await via.begin(sql("PRAGMA recursive_triggers = yes"), read_only=True)
    names = {name for [name] in judge.execute("PRAGMA pragma_list")}
    for name in sorted(names - {"foreign_key_check", "function_list"}):
        result = await txn.sql(f"PRAGMA {name}")
        if columns := [c[1] for c in judge.execute(f"PRAGMA table_info(pragma_{name})")]:
            assert result["columns"] == columns
            if name not in ("table_list", "page_count", "freelist_count"):
                assert await txn.rows(f"SELECT * FROM pragma_{name}") == result["rows"], name
    stored = "SELECT * FROM pragma_user_version, pragma_application_id, pragma_recursive_triggers()"
    assert await txn.rows(stored) == [[7, -3, 1]]


@simulated()
async def test_a_pragmas_table_can_be_joined_to_stored_ones(sim):
    judge, via = apsw.Connection(""), sim["n1"]
    for statement in (
        "PRAGMA user_version = 7",
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a)",
        "CREATE TABLE log (version)",
        "CREATE VIEW v AS SELECT * FROM pragma_user_version",
        "CREATE TRIGGER noted AFTER INSERT ON t BEGIN INSERT INTO log SELECT * FROM v; END",
        "INSERT INTO t (a) SELECT count(*) FROM log",
        "SELECT * FROM t, pragma_user_version",
        "SELECT count(*), max(quick_check) FROM t, pragma_quick_check",
        "UPDATE t SET a = user_version FROM pragma_user_version",
        "SELECT * FROM t, v, log",
    ):
        assert await via.rows(statement) == list(map(list, judge.execute(statement))), statement


@simulated()
async def test_tuning_reports_what_is_true_and_a_change_of_meaning_is_refused(sim):
    for statement, rows in {
        "PRAGMA main.journal_mode = MEMORY": [["wal"]],
        "PRAGMA locking_mode = EXCLUSIVE": [["normal"]],
        "PRAGMA synchronous = OFF": [],
        "PRAGMA synchronous": [[2]],
        "PRAGMA cache_size = -64000": [],
        "PRAGMA mmap_size = 30000000": [[0]],
        "PRAGMA wal_checkpoint(TRUNCATE)": [[0, 0, 0]],
        "PRAGMA optimize = 0x10002": [],
        "PRAGMA encoding = 'UTF-8'": [],
        "PRAGMA case_sensitive_like = false": [],
        "PRAGMA no_such_thing = 1": [],
        "PRAGMA busy_timeout = 250": [[250]],
        "VACUUM": [],
        "VACUUM main": [],
    }.items():
        assert await sim["n1"].rows(statement) == rows, statement
    for name in ("case_sensitive_like", "ignore_check_constraints", "schema_version"):
        with pytest.raises(Unsupported, match=name):
            await sim["n1"].sql(f"PRAGMA {name} = 1")
    for statement in ("PRAGMA other.user_version", "PRAGMA user_version = ?", "VACUUM other"):
        with pytest.raises(SqlError, match=r"unknown database|syntax error"):
            await sim["n1"].sql(statement)


@simulated()
async def test_a_setting_lasts_for_the_transaction_and_is_handed_back(sim):
    await sim["n1"].sql("CREATE TABLE t (a)")
    assert await sim["n1"].rows("PRAGMA foreign_keys") == [[1]]
    assert await sim["n1"].rows("PRAGMA foreign_keys", settings={"foreign_keys": False}) == [[0]]
    txn = await sim["n1"].begin(sql("PRAGMA foreign_keys = OFF"), deferred=True)
    assert txn.results[0]["settings"] == {"foreign_keys": False}
    await txn.run(sql("SELECT * FROM t"), sql("SAVEPOINT s"), sql("PRAGMA recursive_triggers = 1"))
    await txn.run(sql("INSERT INTO t VALUES (1)"), sql("ROLLBACK TO s"))
    both = "SELECT * FROM pragma_foreign_keys, pragma_recursive_triggers"
    assert await txn.rows(both, settings={"foreign_keys": True}) == [[0, 1]]
    for write in (sql("DELETE FROM t"), sql("PRAGMA user_version = 1"), put("k", 1)):
        with pytest.raises(SqlError, match="readonly database"):
            await txn.run(sql("PRAGMA query_only = ON"), write)
    assert await txn.rows("PRAGMA query_only") == [[0]]


@simulated()
async def test_user_version_is_transactional_and_survives_changes_of_schema(sim):
    txn = await sim["n1"].begin(sql("PRAGMA user_version = 5"))
    assert await sim["n2"].rows("PRAGMA user_version") == [[0]]
    await txn.commit(sql("CREATE TABLE t (a)"))
    await (await sim["n1"].begin(sql("PRAGMA user_version = 6"))).rollback()
    await sim["n2"].script("ALTER TABLE t ADD b", "DROP TABLE t")
    assert await sim["n3"].rows("PRAGMA user_version") == [[5]]


@simulated()
async def test_busy_timeout_undoes_only_the_statement_that_waited(sim):
    await sim["n1"].script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 0)")
    update, now = "UPDATE t SET b = b + 1 WHERE a = 1", sim.node("n1").supervisor.loop.time
    holder = await sim["n1"].begin(sql(update))
    txn = await sim["n2"].begin(sql("PRAGMA busy_timeout = 300"), put("k", 1))
    for asker, settings in ((txn, None), (sim["n1"], {"busy_timeout": 300})):
        began = now()
        with pytest.raises(QuorliteError, match="busy_timeout") as caught:
            await asker.sql(update, settings=settings)
        assert caught.value.code == "lock_not_available"
        assert 0.3 <= now() - began < 0.45
    waiting = await still_waiting(txn.sql(update), 0.1)
    await holder.commit()
    await waiting
    await txn.commit()
    assert (await sim["n3"].rows("SELECT b FROM t"), await sim["n3"].get("k")) == ([[2]], 1)


@simulated()
async def test_counters_go_on_from_those_that_a_statement_brings(sim):
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    with pytest.raises(Unsupported, match="belong to a connection"):
        await sim["n1"].sql(COUNTERS)
    txn = await sim["n1"].begin()
    brought = {"last_insert_rowid": 9, "changes": 1, "total_changes": 20}
    assert await txn.rows(COUNTERS, counters=brought) == [[9, 1, 20]]
    await txn.run(sql("SAVEPOINT s"), sql("INSERT INTO t VALUES (3), (4)"), sql("ROLLBACK TO s"))
    await txn.sql("CREATE TABLE copied AS SELECT 1")
    assert await txn.rows(COUNTERS) == [[4, 2, 22]]


@simulated()
async def test_integrity_check_finds_rows_and_entries_that_are_wrong(sim):
    via = sim["n1"]
    await via.script(
        "CREATE TABLE nulls (a NOT NULL)",
        "CREATE TABLE checked (a CHECK (a > 0))",
        "CREATE TABLE twice (a UNIQUE)",
        "CREATE TABLE typed (a INT) STRICT",
        "CREATE TABLE sound (a UNIQUE, b)",
        "CREATE UNIQUE INDEX lowered ON sound (lower(b)) WHERE a > 0",
        "INSERT INTO sound VALUES (1, 'x'), (2, 'y'), (NULL, 'x')",
    )
    txn = await via.begin(sql("UPDATE sound SET a = 5 WHERE a = 1"))
    await txn.run(sql("CREATE TABLE new (a UNIQUE)"), sql("INSERT INTO new VALUES (1)"))
    assert await txn.rows("PRAGMA integrity_check") == [["ok"]]
    await txn.rollback()
    broken = {"nulls": "(NULL)", "checked": "(0)", "twice": "(1), (1)", "typed": "('x')"}
    await restore(via, *(f"INSERT INTO {table} VALUES {rows}" for table, rows in broken.items()))
    for pragma in ("integrity_check", "quick_check"):
        found = [line for [line] in await via.rows(f"PRAGMA {pragma}")]
        assert found[:2] == ["NULL value in nulls.a", "CHECK constraint failed in checked"]
        assert len(found) == 4 and "twice" in found[2] and "typed" in found[3]
    assert len(await via.rows("PRAGMA integrity_check(2)")) == 2
    assert await via.rows("SELECT * FROM pragma_integrity_check('sound')") == [["ok"]]

    node = sim.node("n1").coordinator
    relation = node.schemas.latest.relations["sound"]
    spoiler = Transaction(node.cluster, 0, optimistic=True)
    unique = next(each for each in relation.uniques if each.parts)
    spoiler.tables[unique.table.id] = unique.table
    spoiler.write(relation.entry(unique, [2]), None)
    sim.processes["n1"].loop.create_task(spoiler.commit())
    await asyncio.sleep(1)
    [[line]] = await via.rows("PRAGMA integrity_check(sound)")
    assert "do not match the rows of sound" in line


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_check_is_not_ok_while_something_is_lost(sim):
    await fill(sim)
    await spoil(sim, ROW_OF_K007, "n1")
    await asyncio.sleep(3)
    [[node], [table]] = await sim["n1"].rows("PRAGMA quick_check")
    assert "n1 has lost data" in node and "kv cannot be read" in table
