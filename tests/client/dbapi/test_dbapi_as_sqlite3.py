"""Runs the same calls on `quorlite.dbapi` and on Python's `sqlite3`, and compares what they give.

Each scenario is a generator, which yields whatever a program could observe.
"""

import array
import datetime
import enum
import secrets
import sqlite3
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from decimal import Decimal

import pytest

import quorlite
from quorlite import dbapi

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def attempt(call, *arguments, **options):
    """Give a call's result, or the name of its error's class."""
    try:
        return call(*arguments, **options)
    except Exception as error:
        return type(error).__name__


def state(cursor):
    names = cursor.description and [column[0] for column in cursor.description]
    rows, connection = cursor.fetchall(), cursor.connection
    counts = cursor.rowcount, cursor.lastrowid, connection.total_changes
    return names, rows, counts, connection.in_transaction


class Driver:
    """One of the two modules, and an empty table `t` in its database."""

    def __init__(self, module, target, table, connections):
        self.module, self.t = module, table
        self._target, self._connections = target, connections
        self._observer = self.connect()
        self._observer.execute(
            f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, v UNIQUE, n NOT NULL DEFAULT 0 "
            "CHECK (n >= 0), p point(2, 2), day date, at timestamp)"
        )

    def connect(self, **options):
        opened = self.module.connect(self._target, **options)
        return self._connections.enter_context(closing(opened))

    def insert(self, number):
        return f"INSERT INTO {self.t} (id) VALUES ({number})"

    def committed(self):
        return self._observer.execute(f"SELECT id FROM {self.t} ORDER BY id").fetchall()

    def run(self, connection, *statements):
        for sql in statements:
            outcome = attempt(lambda sql=sql: state(connection.execute(sql)))
            yield sql, outcome, connection.in_transaction, self.committed()


@scenario
def implicit_transactions(d):
    yield from d.run(
        d.connect(),
        f"SELECT id FROM {d.t}",
        "INSERT INTO missing VALUES (1)",
        f"/* first */ {d.insert(1)}",
        "BEGIN",
        f"ALTER TABLE {d.t} ADD undone",
        "ROLLBACK",
        f"SELECT undone FROM {d.t}",
        f"REPLACE INTO {d.t} (id) VALUES (2), (3) RETURNING id > 0 AS new",
        d.insert(2),
        f"UPDATE {d.t} SET n = 1",
        ";end transaction;",
        "COMMIT",
        f"DELETE FROM {d.t} WHERE id = 2",
        f"INSERT OR ROLLBACK INTO {d.t} (id) VALUES (3)",
        f"{d.insert(4)}; {d.insert(5)}",
        d.insert("?"),
    )


@scenario
def savepoints(d):
    for options in {}, {"isolation_level": None}:
        connection = d.connect(**options)
        yield from d.run(
            connection,
            "RELEASE missing",
            "SAVEPOINT select",
            "SAVEPOINT a",
            d.insert(1),
            'savepoint "A"',
            d.insert(2),
            "ROLLBACK TO a",
            "RELEASE a",
            "BEGIN",
            "VACUUM",
            "SAVEPOINT b",
            "ROLLBACK TRANSACTION TO SAVEPOINT [a]",
            "RELEASE b",
            d.insert(3),
            "RELEASE SAVEPOINT 'A';",
            "BEGIN",
            "SAVEPOINT c",
            f"DELETE FROM {d.t}",
            "RELEASE c",
            "COMMIT",
        )
    connection.executescript(f"SAVEPOINT s; {d.insert(4)}; ROLLBACK TO s; {d.insert(5)}; RELEASE s")
    yield d.committed(), connection.in_transaction


@scenario
def settings_and_counters(d):
    counters = "SELECT last_insert_rowid(), changes(), total_changes()"
    yield from d.run(
        d.connect(timeout=0.25),
        "PRAGMA busy_timeout",
        counters,
        d.insert("7), (8"),
        "PRAGMA defer_foreign_keys = ON",
        "PRAGMA recursive_triggers = ON",
        "SELECT * FROM pragma_defer_foreign_keys, pragma_recursive_triggers",
        "COMMIT",
        "SELECT * FROM pragma_defer_foreign_keys, pragma_recursive_triggers",
        counters,
        d.insert(7),
        counters,
        "ROLLBACK",
        "PRAGMA query_only = 1",
        d.insert(9),
        f"DROP TABLE {d.t}",
    )
    connection = d.connect()
    yield from d.run(connection, "PRAGMA query_only", counters, d.insert(10))
    for values in "(7, 0, 0)", "(11, 1, 0), (12, 1, 0)", "(13, 2, NULL)", "('x', 3, 0)":
        with pytest.raises(sqlite3.IntegrityError) as caught:
            connection.execute(f"INSERT INTO {d.t} (id, v, n) VALUES {values}")
        yield caught.value.sqlite_errorname, caught.value.sqlite_errorcode


def failure(call, *arguments):
    """Give the class, the message and the extended code of the error that a call raises."""
    with pytest.raises(sqlite3.Error) as caught:
        call(*arguments)
    return type(caught.value).__name__, str(caught.value), caught.value.sqlite_errorname


@scenario
def writes_that_fail_partly(d):
    insert = f"INSERT OR FAIL INTO {d.t} (id) VALUES"
    for first, options in (0, {}), (10, {"isolation_level": None}):
        connection = d.connect(**options)
        connection.execute(f"SELECT * FROM {d.t}")
        rows = [(first + n, first + m) for n, m in [(1, 2), (3, 4), (5, 1), (6, 7)]]
        yield failure(connection.executemany, f"{insert} (?), (?)", rows)
        yield from d.run(connection, "SELECT last_insert_rowid(), changes()", "COMMIT")
    connection = d.connect()
    connection.execute(f"SELECT * FROM {d.t}")
    yield failure(connection.executescript, f"{d.insert(20)}; {insert} (21), (1); {d.insert(22)}")
    for number, action in enumerate(("FAIL", "ABORT", "ROLLBACK"), 30):
        connection.execute(
            f"CREATE TRIGGER {d.t}_{action} BEFORE INSERT ON {d.t} WHEN NEW.id = {number} "
            f"BEGIN SELECT RAISE({action}, 'no'); END"
        )
        connection.execute(d.insert(number + 10))
        yield failure(connection.execute, d.insert(f"{number + 20}), ({number}"))
        yield connection.in_transaction, connection.total_changes
        connection.commit()
        yield d.committed()


@scenario
def foreign_keys(d):
    connection, late, tree = d.connect(isolation_level=None), f"{d.t}_late", f"{d.t}_tree"
    connection.executescript(f"""
        PRAGMA foreign_keys = ON;
        CREATE TABLE {late} (parent REFERENCES {d.t} DEFERRABLE INITIALLY DEFERRED);
        CREATE TABLE {tree} (id INTEGER PRIMARY KEY, up REFERENCES {tree});
    """)
    for n, (begin, end) in enumerate([("BEGIN", "COMMIT"), ("SAVEPOINT s", "RELEASE s")]):
        yield from d.run(connection, begin, f"INSERT INTO {late} VALUES ({n})")
        yield failure(connection.execute, end), failure(connection.commit)
        yield from d.run(connection, d.insert(n), end)
    orphan = f"INSERT INTO {late} VALUES (5)"
    yield from d.run(connection, "SAVEPOINT s", orphan, "RELEASE s", "ROLLBACK TO s", "RELEASE s")
    yield from d.run(connection, "BEGIN", orphan)
    yield failure(connection.__exit__, None, None, None), connection.in_transaction
    yield failure(connection.executescript, f"{orphan}; {d.insert(5)}"), d.committed()
    rows = [(1, None), (2, 1), (3, 4), (4, 1), (5, 1)]
    yield failure(connection.executemany, f"INSERT INTO {tree} VALUES (?, ?)", rows)
    yield from d.run(connection, f"SELECT * FROM {tree} ORDER BY id", f"DROP TABLE {late}")


@scenario
def isolation_levels(d):
    connection = d.connect(isolation_level=None)
    yield from d.run(connection, d.insert(1), "BEGIN IMMEDIATE", d.insert(2))
    connection.commit()
    for level in "immediate", "", "SERIALIZABLE", 1:
        yield attempt(setattr, connection, "isolation_level", level), connection.isolation_level
    yield attempt(d.connect, isolation_level="SERIALIZABLE")
    yield from d.run(connection, d.insert(3))
    connection.isolation_level = None
    yield d.committed(), connection.in_transaction
    connection.execute(d.insert(4))
    connection.rollback()
    yield d.committed()


if sys.version_info >= (3, 12):

    @scenario
    def autocommit(d):
        connection = d.connect()
        for number, mode in enumerate([connection.autocommit, False, True, "on"]):
            yield attempt(setattr, connection, "autocommit", mode), connection.autocommit
            yield from d.run(connection, d.insert(number))
            connection.rollback()
            yield d.committed(), connection.in_transaction


@scenario
def scripts(d):
    connection = d.connect()
    connection.execute(d.insert(1))
    for script in (
        f"{d.insert(2)}; {d.insert(3)}; {d.insert(2)}; {d.insert(4)}",
        f"-- a;\nBEGIN; INSERT INTO {d.t} (id, v) VALUES (5, ';'); SELECT 1;; {d.insert(6)}",
        f"BEGIN; DELETE FROM {d.t}; ROLLBACK; {d.insert(7)}; nonsense; {d.insert(8)}",
        f"BEGIN; {d.insert(10)}; {d.insert(11)}; {d.insert('changes() + 20')}; COMMIT",
        f"{d.insert(30)}; {d.insert('last_insert_rowid() + 1')}",
        f"{d.insert(9)}; \0",
        b"SELECT 1",
    ):
        yield attempt(lambda script=script: connection.executescript(script).fetchall())
        yield connection.in_transaction, connection.total_changes, d.committed()


@scenario
def many(d):
    connection = d.connect()
    cursor, insert = connection.cursor(), d.insert("?")

    def counts():
        for _ in range(3):
            yield connection.execute(f"SELECT count(*) + 100 FROM {d.t}").fetchone()

    for sql, rows in (
        (insert, []),
        (insert, [[1], [2]]),
        (insert, counts()),
        (insert, [[3], [4], [3], [5]]),
        (d.insert(":id"), [{"id": 6, "unused": object()}, {}]),
        (f"UPDATE {d.t} SET n = 1 WHERE id > ?", [[0], [4]]),
        ("SELECT ?", [[1]]),
        (insert, 5),
    ):
        yield attempt(lambda sql=sql, rows=rows: state(cursor.executemany(sql, rows)))
        yield connection.total_changes
    connection.commit()
    yield d.committed()


@scenario
def fetches(d):
    cursor = d.connect().cursor()
    yield state(cursor), cursor.fetchone(), cursor.fetchmany(), cursor.arraysize
    cursor.execute(d.insert(1))
    yield state(cursor), cursor.fetchone(), cursor.fetchmany(2), list(cursor)
    cursor.execute("VALUES (1), (2), (3), (4), (5), (6)")
    cursor.arraysize = 2
    yield next(cursor), cursor.fetchmany(), cursor.fetchmany(size=1), state(cursor)
    yield attempt(cursor.execute, "nonsense"), state(cursor)
    yield attempt(setattr, cursor, "arraysize", "2")
    cursor.close()
    yield attempt(cursor.fetchone), attempt(cursor.execute, "SELECT 1")
    cursor.connection.close()
    yield attempt(cursor.connection.cursor), attempt(getattr, cursor.connection, "total_changes")


@scenario
def rows_and_factories(d):
    connection = d.connect()
    query = """SELECT 1 AS Id, 'é' AS "a ""b"" c", x'00' AS id, NULL AS empty"""
    earlier = connection.cursor()
    connection.row_factory = sqlite3.Row
    row = connection.execute(query).fetchone()
    yield (
        row.keys(),
        row["ID"],
        row[-1],
        row[1:],
        len(row),
        dict(row),
        attempt(row.__getitem__, "z"),
    )
    yield isinstance(row, d.module.Row), len({row, connection.execute(query).fetchone()})
    yield earlier.execute(query).fetchall()
    earlier.row_factory = lambda cursor, row: (cursor is earlier, dict(d.module.Row(cursor, row)))
    yield earlier.execute(query).fetchall(), earlier.execute("SELECT 2 AS other").fetchall()
    connection.row_factory = None
    for connection.text_factory in bytes, bytearray, lambda text: text.decode("latin-1"):
        yield connection.execute(f"{query}, '' AS blank").fetchall()


@scenario
def parameters(d):
    class Pair:
        def __len__(self):
            return 2

        def __getitem__(self, place):
            return place

    connection = d.connect()
    colour, level = enum.StrEnum("Colour", "red").red, enum.IntEnum("Level", "low").low
    for sql, params in (
        ("", []),
        ("; -- nothing", []),
        ("SELECT ?, ?", Pair()),
        ("SELECT ?, ?", "ab"),
        ("SELECT ?, ?, ?, ?", [True, float("nan"), colour, level]),
        ("SELECT ?, ?", [d.module.Binary(b"a"), array.array("b", [1])]),
        ("SELECT :a, @b, $c, :é, ':d' AS e$f -- :g", defaultdict(int, a=1, unused=object())),
        ("SELECT :a", {"b": 1}),
        ("SELECT ?", {"a": 1}),
        ("SELECT ?", {1}),
        ("SELECT ?", [1, 2]),
        ("SELECT ?", [Decimal(1)]),
        ("SELECT ?", [2**63]),
        ("SELECT ?", ["\ud800"]),
        ("SELECT '\ud800'", []),
        ("SELECT '\0'", []),
        (None, []),
    ):
        yield attempt(lambda sql=sql, params=params: connection.execute(sql, params).fetchall())


@scenario
def adapters_and_converters(d):
    class Point:
        def __conform__(self, protocol):
            return "1;2" if protocol is d.module.PrepareProtocol else None

    d.module.register_adapter(Decimal, str)
    d.module.register_converter("POINT", lambda encoded: ("point", encoded))
    # As libraries do, whichever module the program has connected with.
    sqlite3.register_converter("other", lambda encoded: ("other", encoded))
    with d.connect() as connection:
        day, at = datetime.date(2024, 2, 29), datetime.datetime(2024, 2, 29, 1, 2, 3, 4)
        values = [Point(), Decimal("1.5"), 7, 1e300, float("inf"), b"\0", "", None]
        connection.executemany(
            f"INSERT INTO {d.t} (id, p, day, at) VALUES (?, ?, ?, ?)",
            [(number, value, day, at) for number, value in enumerate(values)],
        )
    query = (
        'SELECT p, day, at, +p, p AS "a [other]", p AS "b[unknown]", id AS "[other] c" '
        f"FROM (SELECT * FROM {d.t}) ORDER BY id"
    )
    declared, named = d.module.PARSE_DECLTYPES, d.module.PARSE_COLNAMES
    for detect_types in 0, declared, named, declared | named:
        connection = d.connect(detect_types=detect_types)
        yield state(connection.execute(query))
    connection.row_factory = d.module.Row
    yield dict(connection.execute(query).fetchone())


@scenario
def errors(d):
    connection = d.connect()
    connection.execute(f"INSERT INTO {d.t} (id, v) VALUES (1, 1)")
    for sql in (
        "SELEC 1",
        "SELECT * FROM missing",
        "SELECT abs(-9223372036854775807 - 1)",
        "BEGIN",
        f"CREATE TABLE {d.t} (a)",
        f"INSERT INTO {d.t} (id, v) VALUES (2, 1)",
        f"UPDATE {d.t} SET n = NULL",
        f"UPDATE {d.t} SET n = -1",
        d.insert("'text'"),
    ):
        with pytest.raises(sqlite3.DatabaseError) as raised:
            connection.execute(sql)
        error, name = raised.value, raised.type.__name__
        yield name, error.args, error.sqlite_errorcode, error.sqlite_errorname
        yield [isinstance(error, getattr(owner, name)) for owner in (sqlite3, d.module, connection)]


@scenario
def attributes(d):
    connection = d.connect()
    for name in "isolation", "rowfactory", "in_transaction", "total_changes", "Error":
        yield attempt(setattr, connection, name, None)
    for name in "array_size", "text_factory", "rowcount", "lastrowid", "description", "connection":
        yield attempt(setattr, connection.cursor(), name, None)
    yield connection.isolation_level, connection.row_factory, connection.text_factory


@scenario
def subclasses_and_threads(d):
    class Labelled(d.module.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.label = "mine"

    class Counting(d.module.Cursor):
        def fetchall(self):
            return len(super().fetchall())

    connection = d.connect(factory=Labelled, check_same_thread=True)
    yield connection.label, connection.cursor(Counting).execute("SELECT 1").fetchall()
    yield attempt(connection.cursor, lambda connection: None), attempt(d.module.Cursor, None)
    with ThreadPoolExecutor(1) as thread:
        for shared in connection, d.connect(check_same_thread=False):
            yield thread.submit(attempt, shared.commit).result()


@scenario
def tracing(d):
    connection, statements = d.connect(isolation_level="IMMEDIATE"), []
    connection.set_trace_callback(statements.append)
    with connection:
        connection.executemany(d.insert("?"), [[1], [2]])
        connection.execute("SELECT ?2, ?, '?', ?1", [None, "it's", 0.5])
        connection.execute("SELECT :a, :b, :a", {"a": b"\xff", "b": 1})
    connection.execute("begin")
    connection.rollback()
    yield statements


@pytest.mark.filterwarnings("ignore:The default .* is deprecated")
@pytest.mark.parametrize("calls", SCENARIOS)
def test_both_modules_give_the_same(calls, cluster, tmp_path):
    def observed(module, target):
        adapters, converters = dict(sqlite3.adapters), dict(sqlite3.converters)
        try:
            with ExitStack() as connections:
                # By repr, since 1, 1.0 and True are equal.
                return [repr(seen) for seen in calls(Driver(module, target, table, connections))]
        finally:
            for registry, before in (sqlite3.adapters, adapters), (sqlite3.converters, converters):
                registry.clear()
                registry.update(before)

    table = f"t_{secrets.token_hex(6)}"
    expected = observed(sqlite3, tmp_path / "reference.db")
    with quorlite.connect(cluster.url) as db:
        try:
            assert observed(dbapi, cluster.url) == expected != []
        finally:
            db.sql(f"DROP TABLE {table}")
