"""A program may define functions. None is ever called wrongly, or replaced by one of the nodes'."""

import itertools
import sqlite3
from contextlib import closing

import pytest

from quorlite import dbapi
from quorlite.dbapi import _conversions

SCHEMA = """
CREATE TABLE plain (a);
CREATE TABLE checked (a CHECK (lower(a) = a));
CREATE TABLE defaulted (a, b DEFAULT (lower('B')));
CREATE TABLE generated (a, b AS (lower(a)));
CREATE TABLE indexed (a); CREATE UNIQUE INDEX by_lower ON indexed (lower(a));
CREATE TABLE fired (a);
CREATE TRIGGER fire AFTER INSERT ON fired BEGIN INSERT INTO plain VALUES (lower(new.a)); END;
CREATE TABLE folded (a TEXT COLLATE NOCASE UNIQUE, b);
CREATE VIEW shown AS SELECT lower(a) FROM plain;
"""
NEEDING = {
    "function lower": [
        'SELECT "LOWER"(a) FROM plain',
        "SELECT * FROM shown",
        "SELECT b FROM generated",
        "SELECT 1 FROM indexed WHERE lower(a) = 'a'",
        *(
            f"INSERT INTO {t} (a) VALUES ('a')"
            for t in ("checked", "defaulted", "indexed", "fired")
        ),
        "CREATE UNIQUE INDEX again ON plain (lower(a))",
        "CREATE TABLE copied AS SELECT lower('A')",
        "ALTER TABLE plain ADD CHECK (lower(a) = a)",
    ],
    "function regexp": ["SELECT 'a' REGEXP 'a'", "CREATE INDEX i ON plain (a) WHERE a REGEXP 'a'"],
    "function sum": ["SELECT sum(a) FROM plain", "SELECT sum(a) OVER () FROM plain"],
    "function slug": ["SELECT slug(1)", "CREATE TABLE later (a CHECK (slug(a)))"],
    "collation nocase": [
        "SELECT 1 FROM plain WHERE a = 'a' COLLATE NOCASE",
        "SELECT a FROM folded ORDER BY a DESC",
        "INSERT INTO folded VALUES ('a', 1)",
    ],
    "collation backward": ["SELECT a FROM plain ORDER BY a COLLATE backward"],
}


def test_only_a_statement_that_needs_a_definition_fails(connection):
    connection.executescript(SCHEMA)
    connection.create_function("Lower", 1, str.casefold, deterministic=True)
    connection.create_function("regexp", 2, lambda pattern, text: 0)
    connection.create_function("slug", -1, str)
    connection.create_window_function("sum", 1, object)
    connection.create_aggregate("plain", 1, object)
    for number in range(500):
        connection.create_function(f"unused_function_{number}", 0, int)
    for name in ("NOCASE", "backward"):
        connection.create_collation(name, lambda one, other: 0)
    for needed, statements in NEEDING.items():
        for statement in statements:
            with pytest.raises(dbapi.NotSupportedError, match=f"{needed}, which this program"):
                connection.execute(statement)
            assert not connection.in_transaction
    with pytest.raises(dbapi.NotSupportedError, match="function lower"):
        connection.executemany("INSERT INTO checked VALUES (?)", ["a", "b"])
    with pytest.raises(dbapi.OperationalError, match="no such function: other"):
        connection.execute("SELECT other(1)")
    connection.execute("INSERT INTO plain (a) VALUES ('lower(NOCASE-8')")
    connection.execute("CREATE INDEX lower ON plain (a)")
    assert connection.execute("SELECT upper(a) FROM plain").fetchall() == [("LOWER(NOCASE-8",)]
    connection.create_function("lower", 1, None)
    connection.create_collation("nocase", None)
    assert connection.execute("SELECT lower('É') = 'É' COLLATE NOCASE").fetchone() == (1,)


TABLES = [
    "(id INTEGER PRIMARY KEY, a TEXT, b UNIQUE)",
    "(id, a, b UNIQUE, rowid DEFAULT 7, PRIMARY KEY (id))",
    "(id INT, a NUMERIC, b UNIQUE, PRIMARY KEY (b, id)) WITHOUT ROWID",
]
CONVERSIONS = [
    ("UPDATE t SET a = count_up()", ()),
    ('update "t" set [a] = Pair(a, ?), b = b + ? where id in (?, 3);', (b"\0", 10, 1)),
    ("UPDATE t SET a = pair(max(a, :x), 'a,)'), id = same(id + 100) WHERE id > :x", {"x": 1}),
    ("UPDATE t SET a = lower(a) WHERE 0", ()),
    ("UPDATE t SET a = lower(a || 'ß') WHERE id IN (SELECT 2)", ()),
    ("UPDATE t SET a = same(b), b = same(min(b, 2))", ()),
    ("UPDATE t SET a = fails_late(b)", ()),
    ("UPDATE t SET a = unstorable()", ()),
    ("UPDATE t SET a = same(count(*))", ()),
    ("UPDATE t SET missing = same(1) WHERE 0", ()),
]


@pytest.mark.parametrize("isolation_level", ["", None])
@pytest.mark.parametrize("table", TABLES)
def test_a_conversion_does_what_it_does_in_sqlite(connection, monkeypatch, table, isolation_level):
    monkeypatch.setattr(_conversions, "_VALUES_PER_UPDATE", 4)

    def outcomes(database):
        database.isolation_level, counter = isolation_level, itertools.count()
        database.create_function("count_up", 0, lambda: next(counter) // 2)
        database.create_function("pair", -1, lambda *values: repr(values))
        database.create_function("same", 1, lambda value: value)
        database.create_function("lower", 1, str.casefold)
        database.create_function("fails_late", 1, lambda b: 1 / (b - 4))
        database.create_function("unstorable", 0, dict)
        database.execute(f"CREATE TABLE t {table}")
        database.executemany("INSERT INTO t (id, b) VALUES (?1, ?1)", [[1], [2], [3], [4]])
        for statement in CONVERSIONS:
            try:
                count = database.execute(*statement).rowcount
                yield count, database.execute("SELECT changes()").fetchone()
            except sqlite3.Error as error:
                yield error.sqlite_errorname
            yield database.in_transaction, database.execute("SELECT * FROM t ORDER BY b").fetchall()

    with closing(sqlite3.connect(":memory:")) as judge:
        assert list(outcomes(connection)) == list(outcomes(judge))


def test_any_other_update_is_refused(connection):
    connection.executescript(
        "CREATE TABLE t (a); INSERT INTO t VALUES (1); CREATE VIEW v AS SELECT 1 a"
    )
    connection.execute("CREATE TRIGGER instead INSTEAD OF UPDATE ON v BEGIN DELETE FROM t; END")
    connection.create_function("f", 1, lambda value: 5)
    for statement in (
        "UPDATE t SET a = f(a) + 1",
        "UPDATE t SET a = f(f(a))",
        "UPDATE t SET a = f(a) WHERE f(a)",
        "UPDATE t SET a = f((SELECT max(a) FROM t))",
        "UPDATE t SET a = f(a) RETURNING a",
        "UPDATE OR IGNORE t SET a = f(a)",
        "UPDATE v SET a = f(a)",
    ):
        with pytest.raises(dbapi.NotSupportedError, match="function f,"):
            connection.execute(statement)
    assert connection.execute("SELECT a FROM t").fetchall() == [(1,)]


def test_nobody_changes_a_row_while_it_is_converted(connection, url):
    def meddle(value):
        with pytest.raises(dbapi.OperationalError, match="database is locked"):
            other.execute("UPDATE t SET a = 100")
        other.rollback()
        return value + 1

    connection.executescript("CREATE TABLE t (a); INSERT INTO t VALUES (1)")
    connection.create_function("meddle", 1, meddle)
    with closing(dbapi.connect(url, timeout=0)) as other, connection:
        connection.execute("UPDATE t SET a = meddle(a)")
    assert connection.execute("SELECT a FROM t").fetchall() == [(2,)]
