"""Results that pass `result_bytes`, in each of the Python clients."""

import gc
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

import quorlite
from quorlite._wire import http

COUNT = 1500
NUMBERS = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {})"
WIDE = NUMBERS + " SELECT n, printf('%1000d', n) FROM s"
ALL = "SELECT * FROM big ORDER BY id"
ROWS = [[n, f"{n:400d}\n", b"\0\xff" if n % 2 else float("inf")] for n in range(1, COUNT + 1)]


@pytest.fixture(scope="module")
def node():
    limits = {"result_bytes": 100_000, "value_bytes": 50_000, "stream_bytes": 20_000_000}
    with quorlite.local_cluster(nodes=1, limits=limits) as running:
        with quorlite.connect(running.url) as db:
            db.sql("CREATE TABLE big (id INTEGER PRIMARY KEY, text, other)")
            values = "n, printf('%400d', n) || char(10), iif(n % 2, x'00ff', 9e999)"
            db.sql(f"INSERT INTO big {NUMBERS.format(COUNT)} SELECT {values} FROM s")
        yield running


def test_a_whole_result_and_a_stream_have_every_row(connect, node):
    db = connect(node.url)
    assert db.sql(ALL).rows == ROWS
    with db.stream(ALL) as rows:
        assert (rows.columns, len(rows)) == (["id", "text", "other"], COUNT)
        assert list(rows) == list(rows) == ROWS
    with pytest.raises(ValueError, match="closed"):
        list(rows)
    assert list(db.stream("SELECT id FROM big WHERE id = ?", [7])) == [[7]]


def test_a_stream_sees_its_transactions_writes_and_outlasts_it(connect, node):
    db = connect(node.url)
    with db.transaction() as txn:
        txn.sql("UPDATE big SET text = 'mine' WHERE id = ?", [COUNT])
        rows = txn.stream(ALL)
        txn.sql("DELETE FROM big WHERE id = 1")
        assert len(txn.sql(ALL).rows) == COUNT - 1
        txn.rollback()
    assert list(rows) == [*ROWS[:-1], [COUNT, "mine", ROWS[-1][2]]]


async def test_async_for_goes_through_a_stream(node):
    async with await quorlite.connect_async(node.url) as db:
        assert [row async for row in await db.stream(ALL)] == ROWS


@pytest.mark.parametrize(
    ("sql", "limit"),
    [
        (WIDE.format(10**9), "stream_bytes"),
        ("SELECT zeroblob(50000), zeroblob(50000)", "result_bytes"),
        ("DELETE FROM big RETURNING *", "result_bytes"),
    ],
    ids=["endless", "one row", "write"],
)
def test_what_cannot_be_streamed_is_refused_by_its_limit(node, sql, limit):
    with quorlite.connect(node.url) as db:
        with pytest.raises(quorlite.TooLarge, match=limit) as refused:
            db.sql(sql)
        assert refused.value.limit == limit
        assert len(db.stream(ALL)) == COUNT


def test_an_op_of_atomic_is_not_given_half_a_result(node):
    with quorlite.connect(node.url) as db, pytest.raises(quorlite.BadRequest, match="stream"):
        db.atomic([{"op": "sql", "sql": ALL, "stream": True}])


def test_a_full_disk_fails_the_call_and_not_the_transaction(connect, node, monkeypatch):
    full = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(http, "MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with connect(node.url).transaction(read_only=True) as txn:
        with pytest.raises(quorlite.TooLarge, match=r"no room.*TMPDIR"):
            txn.stream(ALL)
        assert txn.sql("SELECT count(*) FROM big").rows == [[COUNT]]


def cut_short(framing):
    """Make a fault that relays an answer without its last line."""

    def fault(relay):
        body = b"".join(relay.forward()[1].splitlines(keepends=True)[:-1])
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\n"
        if framing == "chunks":
            head += b"Transfer-Encoding: chunked\r\n"
            body = b"%x\r\n%s\r\n" % (len(body), body)
        relay.wfile.write(head + b"\r\n" + body)

    return fault


@pytest.mark.parametrize("framing", ["chunks", "until closed"])
def test_an_answer_that_breaks_off_is_asked_for_again_or_fails(connect, proxy, framing):
    db = connect(proxy.url, discover=False)
    proxy.on("/v1/atomic", cut_short(framing))
    assert [n for n, _ in db.stream(WIDE.format(900))] == list(range(1, 901))
    assert len(proxy.requests("/v1/atomic")) == 2

    proxy.on("/v1/txns/", cut_short(framing))
    with pytest.raises(quorlite.TransactionExpired), db.transaction() as txn:
        txn.stream(WIDE.format(900))


def test_a_cursor_gives_rows_in_any_portions_while_its_connection_works(node):
    with closing(quorlite.dbapi.connect(node.url)) as connection:
        cursor = connection.execute(ALL)
        assert [column[1] for column in cursor.description] == [int, str, None]
        rows = [cursor.fetchone(), *cursor.fetchmany(1000)]
        connection.execute("DELETE FROM big WHERE id = ?", [COUNT])
        rows += [next(cursor), *cursor.fetchall()]
        assert rows == list(map(tuple, ROWS))
        assert len(connection.execute(ALL).fetchall()) == COUNT - 1


@pytest.mark.parametrize("query", [ALL, "SELECT text FROM big", "SELECT DISTINCT text FROM big"])
def test_a_streamed_read_still_guards_against_a_lost_update(node, query):
    touch = f"UPDATE big SET text = text WHERE id = {COUNT}"
    with closing(quorlite.dbapi.connect(node.url)) as connection, quorlite.connect(node.url) as db:
        cursor = connection.execute(query)
        assert {len(row) for row in cursor} == {len(cursor.description)}
        db.sql(touch)
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            connection.execute(touch)


def test_a_cursor_holds_little_of_a_large_result(node, monkeypatch):
    monkeypatch.setattr(http, "MEMORY_BYTES", 500_000)
    with closing(quorlite.dbapi.connect(node.url)) as connection:
        gc.collect()
        tracemalloc.start()
        try:
            size = sum(len(text) for _, text in connection.execute(WIDE.format(12_000)))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert size == 12_000_000
    assert peak < size / 4


async def test_sqlalchemy_reads_a_large_result_with_either_engine(node):
    url, query = node.url.replace("http", "quorlite"), sqlalchemy.text(ALL)
    engine = sqlalchemy.create_engine(url)
    with engine.connect() as connection:
        parts = connection.execution_options(yield_per=1000).execute(query).partitions(1000)
        assert [len(part) for part in parts] == [1000, COUNT - 1000]
    engine.dispose()
    engine = create_async_engine(url)
    async with engine.connect() as connection:
        assert [list(row) async for row in await connection.stream(query)] == ROWS
        assert len((await connection.execute(query)).all()) == COUNT
    await engine.dispose()
