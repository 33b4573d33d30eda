import pickle
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy
import pandas
import pytest

import quorlite
from quorlite import dbapi
from quorlite._blocking.inserts import merged
from quorlite._wire.statements import parameter_names, sql_op
from quorlite.protocol.statement_kinds import calls_function, transaction_control


@pytest.fixture
def connection(proxy, table):
    with closing(dbapi.connect(proxy.url, discover=False)) as opened:
        yield opened


@pytest.fixture
def committed(cluster, table):
    with quorlite.connect(cluster.url) as db:
        yield lambda: [number for [number] in db.sql(f"SELECT id FROM {table} ORDER BY id").rows]


def test_a_cursor_describes_counts_and_fetches(connection, table):
    cursor = connection.cursor()
    cursor.execute(f"INSERT INTO {table} VALUES (1, NULL), (2, :v), (3, 'c'), (4, 'd')", {"v": "b"})
    assert (cursor.description, cursor.rowcount, cursor.lastrowid) == (None, 4, 4)
    assert (cursor.fetchone(), cursor.fetchall()) == (None, [])

    cursor.execute(f"SELECT id, v, ? AS b FROM {table} ORDER BY id", [dbapi.Binary(b"x")])
    described = [column[:2] for column in cursor.description]
    assert described == [("id", dbapi.NUMBER), ("v", dbapi.STRING), ("b", dbapi.BINARY)]
    assert cursor.fetchone() == (1, None, b"x")
    assert cursor.fetchmany() == [(2, "b", b"x")]
    assert [row[0] for row in cursor] == [3, 4]
    assert (cursor.fetchone(), cursor.fetchall(), cursor.rowcount) == (None, [], -1)


def test_dates_bind_as_sqlite_writes_them(connection):
    moments = dbapi.Date(2024, 2, 29), dbapi.Time(1, 2, 3), dbapi.Timestamp(2024, 2, 29, 1, 2, 3)
    query = "SELECT ?1 = date(?3), ?2 = time(?3), ?3 = datetime(?3)"
    assert connection.execute(query, moments).fetchall() == [(1, 1, 1)]


def test_writes_wait_for_a_commit(connection, table, committed):
    insert = f"INSERT INTO {table} (id) VALUES (?)"
    connection.execute(insert, [1])
    assert committed() == []
    connection.commit()
    connection.execute(insert, [2])
    connection.rollback()
    with connection:
        connection.execute(insert, [3])
    with pytest.raises(dbapi.IntegrityError), connection:
        connection.execute(insert, [4])
        connection.execute(insert, [4])
    connection.execute(insert, [5])
    connection.close()
    assert committed() == [1, 3]
    with pytest.raises(dbapi.ProgrammingError, match="closed"):
        connection.commit()


@pytest.mark.parametrize(
    ("sql", "opens"),
    [
        ("SELECT 'UPDATE'", False),
        ("SELECT * FROM {} FOR UPDATE", True),
        ("SELECT * FROM (SELECT * FROM {} LIMIT 1 for update skip locked)", True),
        ("SELECT 'FOR UPDATE' -- FOR UPDATE", False),
        ("begin immediate;", True),
        ("WITH gone AS (SELECT 1) DELETE FROM {} WHERE id IN gone", True),
        ("EXPLAIN UPDATE {} SET v = 1", False),
        ("ALTER TABLE {0} ADD parent REFERENCES {0} ON UPDATE CASCADE", False),
    ],
)
def test_what_opens_a_transaction(connection, table, sql, opens):
    connection.execute(sql.format(table))
    assert connection.in_transaction is opens


def test_autocommit(connection, table, committed):
    connection.autocommit = True
    connection.execute(f"INSERT INTO {table} (id) VALUES (1)")
    assert committed() == [1]


def test_commit_ends_an_explicit_transaction_under_autocommit(connection, table, committed):
    connection.autocommit = True
    for number, end in enumerate([connection.commit, connection.rollback]):
        connection.execute("BEGIN")
        connection.execute(f"INSERT INTO {table} (id) VALUES (?)", [number])
        end()
        assert not connection.in_transaction
    assert committed() == [0]


def test_without_autocommit_every_statement_is_in_a_transaction(connection, table, committed):
    assert connection.autocommit == dbapi.LEGACY_TRANSACTION_CONTROL == -1
    connection.autocommit = False
    connection.execute(f"INSERT INTO {table} (id) VALUES (1)")
    connection.execute("COMMIT")
    assert connection.in_transaction
    connection.execute(f"DROP TABLE {table}")
    connection.rollback()
    connection.executescript(f"DELETE FROM {table}")
    connection.executescript("SELECT 1")
    connection.rollback()
    connection.execute(f"INSERT INTO {table} (id) VALUES (2)")
    assert committed() == [1]
    connection.autocommit = True
    assert (committed(), connection.in_transaction) == ([1, 2], False)


def test_isolation_level_none_keeps_a_write_that_is_never_committed(connection, table, committed):
    connection.isolation_level = None
    connection.execute(f"INSERT INTO {table} (id) VALUES (1)")
    connection.close()
    assert committed() == [1]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"isolation": None}, TypeError),
        ({"uri": True}, TypeError),
        ({"factory": sqlite3.Connection}, TypeError),
        ({"autocommit": 1}, ValueError),
        ({"detect_types": 4}, ValueError),
        ({"autocommit": False, "isolation_level": None}, dbapi.ProgrammingError),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(cluster, options, error):
    with pytest.raises(error):
        dbapi.connect(cluster.url, **options)


def test_nothing_of_sqlite3_is_missing_or_inherited_unnoticed(connection):
    def public(namespace):
        return {name for name in dir(namespace) if not name.startswith("_")}

    factories = {"row_factory", "text_factory"}
    assert public(sqlite3.Connection) - vars(dbapi.Connection).keys() == factories
    assert public(sqlite3.Cursor) - vars(dbapi.Cursor).keys() == {"row_factory"}
    modules = {name for name in public(sqlite3) if isinstance(getattr(sqlite3, name), type(sys))}
    missing = {name for name in public(sqlite3) - modules if not hasattr(dbapi, name)}
    assert missing <= {"Blob", "enable_shared_cache", "version", "version_info"}
    for call in (connection.serialize, lambda: connection.set_authorizer(None)):
        with pytest.raises(sqlite3.NotSupportedError, match="is not supported: "):
            call()


def test_the_version_of_sqlite_is_the_clusters(connection):
    [version] = connection.execute("SELECT sqlite_version()").fetchone()
    assert version == dbapi.sqlite_version == ".".join(map(str, dbapi.sqlite_version_info))


def test_numpys_numbers_never_bind_as_blobs(connection):
    numbers = [numpy.int64(3), numpy.float64(0.5)]
    assert connection.execute("SELECT ?, ?", numbers).fetchone() == (3, 0.5)
    with pytest.raises(dbapi.ProgrammingError, match="float32"):
        connection.execute("SELECT ?", [numpy.float32(1)])


def test_threads_share_one_transaction(connection, table, committed):
    together = threading.Barrier(4)

    def insert(number):
        together.wait()
        connection.execute(f"INSERT INTO {table} (id) VALUES (?)", [number])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(insert, range(4)))
    connection.commit()
    assert committed() == [0, 1, 2, 3]


def test_a_dropped_connection_rolls_back(proxy, table):
    dbapi.connect(proxy.url, discover=False).execute(f"INSERT INTO {table} (id) VALUES (1)")
    assert len(proxy.requests("/rollback")) == 1


def test_only_the_dbapi_loads_sqlite3():
    code = "import sys, quorlite; assert 'sqlite3' not in sys.modules; quorlite.dbapi.connect"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_refused_commit_does_not_succeed_when_repeated(connection, proxy, table, committed):
    insert = f"INSERT INTO {table} (id) VALUES (?)"
    connection.execute(insert, [1])
    proxy.refuse("/commit", quorlite.Conflict, times=2)
    for commit in connection.commit, connection.commit, lambda: connection.execute("COMMIT"):
        with pytest.raises(sqlite3.OperationalError):
            commit()
    connection.rollback()
    with pytest.raises(sqlite3.OperationalError), connection:
        connection.execute(insert, [2])
    with connection:
        connection.execute(insert, [3])
    assert committed() == [3]


def test_a_lost_transaction_refuses_statements_until_a_rollback(
    connection, proxy, table, committed
):
    connection.execute(f"INSERT INTO {table} (id) VALUES (1)")
    proxy.refuse("/v1/txns/", quorlite.Deadlock)
    for _ in range(2):
        with pytest.raises(dbapi.OperationalError) as raised:
            connection.execute(f"INSERT INTO {table} (id) VALUES (2)")
        assert isinstance(raised.value.__cause__, quorlite.Deadlock)
        assert raised.value.sqlite_errorcode == dbapi.SQLITE_BUSY
    connection.rollback()
    with connection:
        connection.execute(f"INSERT INTO {table} (id) VALUES (3)")
    assert committed() == [3]


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("SELEC 1", dbapi.ProgrammingError),
        ("SELECT ?", dbapi.ProgrammingError),
        ("COMMIT", dbapi.ProgrammingError),
        ("CREATE VIRTUAL TABLE a USING fts5(b)", dbapi.NotSupportedError),
    ],
)
def test_errors(connection, sql, error):
    with pytest.raises(error) as raised:
        connection.execute(sql)
    assert type(pickle.loads(pickle.dumps(raised.value))) is raised.type


def test_a_script_is_batched(connection, proxy, table, committed):
    connection.executescript("".join(f"INSERT INTO {table} VALUES ({n}, ';');" for n in range(50)))
    assert (committed(), len(proxy.requests("/v1/atomic"))) == (list(range(50)), 1)


def test_executemany_is_batched(connection, proxy, table):
    rows = ({"id": number, "v": f":{number}"} for number in range(2100))
    cursor = connection.executemany(f"INSERT INTO {table} (v, id) VALUES (:v, :id)", rows)
    assert (cursor.rowcount, len(proxy.requests("/v1/txns/"))) == (2100, 2)
    assert proxy.requests("/v1/txns/")[0].body.count(b"INSERT") == 2
    assert cursor.execute(f"SELECT sum(v = ':' || id) FROM {table}").fetchone() == (2100,)


@pytest.mark.parametrize("faulty", [(2,), (), (7, 8), (object(),)])
def test_executemany_keeps_the_rows_before_a_faulty_one(connection, table, committed, faulty):
    with pytest.raises(dbapi.DatabaseError):
        connection.executemany(f"INSERT INTO {table} (id) VALUES (?)", [(1,), (2,), faulty, (9,)])
    connection.commit()
    assert committed() == [1, 2]


@pytest.mark.filterwarnings("error:pandas only supports")
def test_pandas_writes_and_reads(connection, table):
    frame = pandas.DataFrame({"n": [1, 2], "x": [0.5, None], "name": ["é", None]})
    frame["at"] = pandas.to_datetime(["2024-02-29 01:02:03", "2025-01-01 00:00:00"])
    frame.to_sql(table, connection, index=False, if_exists="replace")
    query = f"SELECT * FROM {table} WHERE n > ? ORDER BY n"
    read = pandas.read_sql(query, connection, params=[0], parse_dates=["at"])
    pandas.testing.assert_frame_equal(read, frame)
    assert not connection.in_transaction


@pytest.mark.parametrize(
    ("sql", "params", "statements"),
    [
        ("INSERT INTO t VALUES (1e3, replace('a''\\n?', '\\n', char(10))), (x'00', NULL);", [], 2),
        ('insert or ignore into "t" ([a], b) values (?, -1)', [5], 2),
        ("INSERT INTO t VALUES (:x, :x || ':x')", {"x": 1}, 3),
        ("INSERT INTO t VALUES (:x, ':y')", {"x": 1}, 2),
        ("INSERT INTO t VALUES (?2, ?1)", [1, 2], 3),
        ("INSERT INTO t VALUES (1, (SELECT count(*) FROM t))", [], 3),
        ("INSERT INTO t VALUES (1, last_insert_rowid())", [], 3),
        ("INSERT INTO t VALUES (1, 2) -- ()", [], 3),
        ("INSERT INTO t VALUES (1, 2) ON CONFLICT DO NOTHING", [], 3),
    ],
)
def test_merged_inserts_mean_the_same(sql, params, statements):
    def rows_after(ops):
        with closing(sqlite3.connect(":memory:")) as reference:
            reference.execute("CREATE TABLE t (a, b)")
            for op in ops:
                reference.execute(op["sql"], op["params"])
            return reference.execute("SELECT *, changes() FROM t").fetchall()

    ops = [sql_op(sql, params)] * 3
    assert len(merged(ops)) == statements
    assert rows_after(merged(ops)) == rows_after(ops)


@pytest.mark.parametrize(
    ("sql", "action"),
    [
        ("/* a */ begin  exclusive\ntransaction ; -- b", "BEGIN IMMEDIATE"),
        ("BEGIN DEFERRED", "BEGIN"),
        ("BEGIN READ ONLY", "BEGIN READ ONLY"),
        ("END TRANSACTION;", "COMMIT"),
        ("begin exclusive transaction upgrade_2", "BEGIN IMMEDIATE"),
        ("BEGIN TRANSACTION READ ONLY", "BEGIN READ ONLY"),
        ('COMMIT TRANSACTION "a ""b""";', "COMMIT"),
        ("ROLLBACK TRANSACTION [to]", "ROLLBACK"),
        ("ROLLBACK TRANSACTION TO", None),
        ("ROLLBACK TRANSACTION named TO point", None),
        ("ROLLBACK TO earlier", None),
        ("BEGIN; DELETE FROM t", None),
        ("COMMIT 'x'", None),
    ],
)
def test_transaction_control_is_recognized_whole(sql, action):
    assert transaction_control(sql) == action


@pytest.mark.parametrize(
    ("sql", "calls"),
    [
        ("INSERT INTO t VALUES (Changes ())", True),
        ('INSERT INTO t VALUES ("changes"/* a */())', True),
        ("INSERT INTO t (changes) VALUES ('changes()') -- changes()", False),
        ("INSERT INTO t VALUES (exchanges())", False),
    ],
)
def test_a_call_is_found_outside_strings_and_comments(sql, calls):
    assert calls_function(sql, "CHANGES") is calls


def test_parameters_have_the_names_that_sqlite_gives_them():
    sql = "SELECT :a, @é, $b::c(d), ?4, ':e', f$g -- :h"
    assert parameter_names(sql) == ("a", "é", "b::c(d)")
