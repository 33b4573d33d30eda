"""What SQL cannot reach, and what it is told instead."""

import apsw
import pytest

from quorlite.protocol.errors import BadRequest, SqlError, TooLarge, Unsupported
from support import simulated


@simulated()
async def test_files_and_missing_features_are_refused_by_name(sim, tmp_path):
    await sim["n1"].sql("CREATE TABLE t (a)")
    for statement, feature in [
        (f"ATTACH '{tmp_path}/other.db' AS other", "cannot open your files"),
        (f"VACUUM INTO '{tmp_path}/copy.db'", "VACUUM"),
        ("SELECT load_extension('nothing')", "load_extension"),
        ("CREATE TABLE u (a DEFAULT (load_extension('nothing')))", "load_extension"),
        ("PRAGMA writable_schema = ON", "writable_schema"),
        (f"PRAGMA temp_store_directory = '{tmp_path}'", "temp_store_directory"),
        ("EXPLAIN PRAGMA hard_heap_limit = 1", "(?i)pragma"),
        ("SELECT * FROM dbstat", "dbstat"),
        ("CREATE TRIGGER g AFTER INSERT ON kv BEGIN SELECT 1; END", "(?i)trigger"),
        ("CREATE VIRTUAL TABLE v USING fts5(a)", "(?i)virtual table"),
        ("CREATE TEMP TABLE x (a)", "Grant a lease"),
        ("SAVEPOINT s", "SAVEPOINT"),
        ("BEGIN", "BEGIN"),
    ]:
        with pytest.raises((Unsupported, SqlError), match=feature):
            await sim["n1"].sql(statement)
    assert not list(tmp_path.iterdir())
    assert await sim["n1"].rows("SELECT * FROM pragma_database_list") == [[0, "main", ""]]
    limit = apsw.hard_heap_limit(-1)
    assert await sim["n1"].rows("PRAGMA hard_heap_limit = 1") == [[limit]]
    assert apsw.hard_heap_limit(-1) == limit


@simulated()
async def test_sql_cannot_read_a_nodes_own_tables(sim):
    for table in ("facts", "log", "prepared", "decisions", "rows_1", "history_1", "tables"):
        with pytest.raises(SqlError, match="no such table"):
            await sim["n1"].sql(f"SELECT * FROM {table}")
    assert await sim["n1"].rows("SELECT name FROM quorlite_schema") == [["kv"]]
    for statement in ("DROP TABLE kv", "ALTER TABLE kv ADD c", "DELETE FROM sqlite_master"):
        with pytest.raises((Unsupported, SqlError), match=r"kv|sqlite_master"):
            await sim["n1"].sql(statement)


@simulated()
async def test_two_statements_are_refused_and_neither_runs(sim):
    with pytest.raises((BadRequest, SqlError), match="one statement"):
        await sim["n1"].sql("CREATE TABLE t (a); CREATE TABLE u (a)")
    assert await sim["n1"].rows("SELECT count(*), ';' FROM sqlite_master; -- ; x") == [[0, ";"]]


@simulated()
async def test_deep_and_long_statements_are_refused_by_limit(sim):
    with pytest.raises(TooLarge):
        await sim["n1"].sql("SELECT " + "(" * 5000 + "1" + ")" * 5000)
    with pytest.raises((TooLarge, SqlError), match=r"too large|deep"):
        await sim["n1"].sql("SELECT * FROM kv WHERE " + " OR ".join(["key = value"] * 5000))
