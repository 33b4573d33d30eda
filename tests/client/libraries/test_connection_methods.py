"""Tests the parts of a DB-API connection that libraries use, on a cluster with no other tables."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import polars
import pytest

import quorlite
from quorlite import dbapi

SCRIPT = """
CREATE TABLE "a b" (id INTEGER PRIMARY KEY, "it's" TEXT, data BLOB);
INSERT INTO "a b" VALUES (1, 'o''clock', x'00ff'), (5, NULL, 2.5);
CREATE TABLE z (n); INSERT INTO z VALUES (1);
CREATE INDEX by_n ON z (n); CREATE VIEW v AS SELECT n FROM z;
CREATE TRIGGER noted AFTER DELETE ON z BEGIN SELECT 1; END;
"""
FAMILY = """
CREATE TABLE parent (id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1);
CREATE TABLE child (id REFERENCES parent ON DELETE CASCADE); INSERT INTO child VALUES (1);
"""


def test_a_dump_is_sqlites_and_says_if_it_lacks_keys(connection):
    connection.executescript(SCRIPT)
    with closing(sqlite3.connect(":memory:")) as judge:
        judge.executescript(SCRIPT)
        expected = sorted(judge.iterdump())
    assert sorted(connection.iterdump()) == expected
    assert not connection.in_transaction
    connection.execute("INSERT INTO kv VALUES ('k', '1')")
    *lines, remark = connection.iterdump()
    assert (sorted(lines), connection.in_transaction) == (expected, True)
    assert remark.startswith("-- The keys in kv are not in this dump.")


def test_a_dump_is_of_one_moment(connection, url):
    connection.executescript(SCRIPT)
    with quorlite.connect(url) as db:
        connection.set_trace_callback(lambda sql: '"z"' in sql and db.sql("UPDATE z SET n = n + 1"))
        assert 'INSERT INTO "z" VALUES(1);' in list(connection.iterdump())
        assert db.sql("SELECT n > 1 FROM z").rows == [[1]]


def test_another_thread_can_interrupt_a_statement(connection):
    connection.interrupt()
    endless = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(connection.execute, endless)
        while wait([running], timeout=0.02).not_done:
            connection.interrupt()
    assert running.exception().sqlite_errorname == "SQLITE_INTERRUPT"
    assert connection.execute("SELECT 1").fetchall() == [(1,)]


def test_putting_foreign_keys_back_does_not_choose_them(connection):
    connection.executescript(FAMILY)
    assert connection.execute("PRAGMA foreign_keys").fetchone() == (1,)
    connection.execute("PRAGMA foreign_keys = 0")
    connection.execute("PRAGMA foreign_keys = 1")
    with pytest.raises(dbapi.DatabaseError, match="PRAGMA foreign_keys"):
        connection.execute("REPLACE INTO parent VALUES (1)")
    with pytest.raises(dbapi.IntegrityError):
        connection.execute("INSERT INTO child VALUES (2)")
    connection.rollback()
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("REPLACE INTO parent VALUES (1)")
    assert connection.execute("SELECT * FROM child").fetchall() == []


def test_too_many_parameters_give_sqlites_error(connection):
    with pytest.raises(dbapi.OperationalError, match=r"^too many SQL variables$"):
        connection.execute("VALUES " + ",".join(["(?)"] * 250_001), [0] * 250_001)


def test_polars_keeps_a_fraction_that_follows_a_whole_number(connection):
    frame = polars.read_database("SELECT 1 AS n UNION ALL SELECT 2.5 ORDER BY 1", connection)
    assert frame["n"].to_list() == [1, 2.5]
