import sqlite3
from contextlib import closing

import pandas
import pytest

import quorlite
from quorlite import dbapi
from quorlite._inserts import merged
from quorlite._statements import sql_op, transaction_control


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
    with pytest.raises(dbapi.ProgrammingError, match="nothing to fetch"):
        cursor.fetchone()

    cursor.execute(f"SELECT id, v, ? AS b FROM {table} ORDER BY id", [dbapi.Binary(b"x")])
    described = [column[:2] for column in cursor.description]
    assert described == [("id", dbapi.NUMBER), ("v", dbapi.STRING), ("b", dbapi.BINARY)]
    assert cursor.fetchone() == (1, None, b"x")
    assert cursor.fetchmany() == [(2, "b", b"x")]
    assert [row[0] for row in cursor] == [3, 4]
    assert (cursor.fetchone(), cursor.fetchall(), cursor.rowcount) == (None, [], 4)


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
    [("SELECT 'UPDATE'", False), ("SELECT * FROM {} FOR UPDATE", True), ("begin immediate;", True)],
)
def test_what_opens_a_transaction(connection, table, sql, opens):
    connection.execute(sql.format(table))
    assert connection.in_transaction is opens


def test_autocommit(connection, table, committed):
    connection.autocommit = True
    connection.execute(f"INSERT INTO {table} (id) VALUES (1)")
    assert committed() == [1]


def test_a_lost_transaction_refuses_statements_until_a_rollback(
    connection, proxy, table, committed
):
    connection.execute(f"INSERT INTO {table} (id) VALUES (1)")
    proxy.refuse("/v1/txns/", quorlite.Deadlock)
    for _ in range(2):
        with pytest.raises(dbapi.OperationalError) as raised:
            connection.execute(f"INSERT INTO {table} (id) VALUES (2)")
        assert isinstance(raised.value.__cause__, quorlite.Deadlock)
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
        ("SAVEPOINT a", dbapi.NotSupportedError),
    ],
)
def test_errors(connection, sql, error):
    with pytest.raises(error):
        connection.execute(sql)


def test_executemany_is_batched(connection, proxy, table):
    rows = ({"id": number, "v": f":{number}"} for number in range(2100))
    cursor = connection.executemany(f"INSERT INTO {table} (v, id) VALUES (:v, :id)", rows)
    assert (cursor.rowcount, len(proxy.requests("/v1/txns/"))) == (2100, 2)
    assert cursor.execute(f"SELECT sum(v = ':' || id) FROM {table}").fetchone() == (2100,)


@pytest.mark.parametrize("faulty", [(2,), (), (7, 8), (object(),)])
def test_executemany_keeps_the_rows_before_a_faulty_one(connection, table, committed, faulty):
    with pytest.raises(dbapi.DatabaseError):
        connection.executemany(f"INSERT INTO {table} (id) VALUES (?)", [(1,), (2,), faulty, (9,)])
    connection.commit()
    assert committed() == [1, 2]


@pytest.mark.filterwarnings("ignore:pandas only supports")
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
        ("/* a */ begin  exclusive\ntransaction ; -- b", "BEGIN"),
        ("BEGIN READ ONLY", "BEGIN READ ONLY"),
        ("END TRANSACTION;", "COMMIT"),
        ("ROLLBACK TO earlier", None),
        ("BEGIN; DELETE FROM t", None),
        ("COMMIT 'x'", None),
    ],
)
def test_transaction_control_is_recognized_whole(sql, action):
    assert transaction_control(sql) == action
