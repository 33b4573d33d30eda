import asyncio
import math
import signal
import threading
import time
from decimal import Decimal

import pytest

import quorlite
from quorlite.protocol.statement_kinds import verb_of

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


def test_every_kind_of_value_comes_back(db, table):
    values = [None, -(2**63), 2**53 + 1, 4.0, 1e300, math.inf, -math.inf, "é\0", "", b"", b"\0\xff"]
    marks = ", ".join(["(?)"] * len(values))
    written = db.sql(f"INSERT INTO {table} (v) VALUES {marks}", values)
    read = db.sql(f"SELECT v FROM {table} ORDER BY id")
    assert (written.changes, read.columns) == (len(values), ["v"])
    assert repr(read.rows) == repr([[value] for value in values])
    assert db.sql(f"SELECT max(id) FROM {table}").rows == [[written.last_insert_id]]
    assert read.version >= written.version and "bytes_moved" in read.stats


def test_parameters_bind_as_in_sqlite(db):
    params = {"a": True, "b": math.nan, "c": bytearray(b"x")}
    assert repr(db.sql("SELECT :a, :b, :c", params).rows) == "[[1, None, b'x']]"


@pytest.mark.parametrize("params", ["a", {1}, [Decimal(1)], [[1]], [{"$base64": ""}], [2**63], []])
def test_wrong_parameters_are_refused_and_leave_the_transaction_open(db, params):
    with db.transaction() as txn:
        with pytest.raises(quorlite.BadRequest):
            txn.sql("SELECT ?", params)
        assert txn.sql("SELECT ?", (1,)).rows == [[1]]


def test_a_statements_own_error_undoes_only_that_statement(db, table):
    with db.transaction() as txn:
        txn.sql(f"INSERT INTO {table} VALUES (1, 'kept')")
        with pytest.raises(quorlite.ConstraintViolation):
            txn.sql(f"INSERT INTO {table} VALUES (2, 'undone'), (1, 'again')")
        with pytest.raises(quorlite.SqlError, match="line 1, column 8"):
            txn.sql("SELECT nothing_here")
        with pytest.raises(quorlite.Unsupported):
            txn.sql("CREATE VIRTUAL TABLE other USING fts5(b)")
    assert db.sql(f"SELECT * FROM {table}").rows == [[1, "kept"]]


def test_or_rollback_ends_the_transaction(db, table):
    txn = db.transaction()
    txn.sql(f"INSERT INTO {table} VALUES (1, 'lost')")
    with pytest.raises(quorlite.ConstraintViolation):
        txn.sql(f"INSERT OR ROLLBACK INTO {table} VALUES (1, 'again')")
    with pytest.raises(quorlite.ConstraintViolation, match="An earlier error rolled"):
        txn.commit()


def test_a_write_whose_answer_is_lost_is_applied_once(connect, proxy, table):
    db = connect(proxy.url)
    proxy.lose_answer("/v1/atomic")
    inserted = db.sql(f"WITH one AS (SELECT 1) INSERT INTO {table} (v) SELECT * FROM one")
    assert db.sql(f"SELECT id FROM {table}").rows == [[inserted.last_insert_id]]


def test_a_write_can_be_repeated_by_its_key(db, table):
    first, second = (
        db.sql(f"INSERT INTO {table} (v) VALUES (1)", idempotency_key=table) for _ in range(2)
    )
    assert first == second


def test_a_query_is_never_in_doubt(connect, proxy):
    db = connect(proxy.url, discover=False, timeout=0.2)
    proxy.lose_answer("/v1/atomic", times=1000)
    with pytest.raises(quorlite.Unavailable):
        db.sql("SELECT 1")


@pytest.mark.parametrize("answered", [True, False])
def test_a_statement_may_outlast_the_timeout_and_still_fail_over(connect, proxy, answered):
    def slowly(relay):
        time.sleep(0.6)
        if answered:
            relay.answer(*relay.forward())

    db = connect(proxy.url, discover=False, timeout=0.5)
    proxy.on("/v1/atomic", slowly)
    assert db.sql("SELECT 1").rows == [[1]]
    assert len(proxy.requests("/v1/atomic")) == (1 if answered else 2)


def test_ctrl_c_cancels_the_statement_at_the_node(proxy, table):
    def interrupt(relay):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        relay.answer(*relay.forward())

    # The client asks for the node's health once it is waiting for the statement.
    proxy.on("/v1/health", interrupt)
    with quorlite.connect(proxy.url) as db:
        with pytest.raises(KeyboardInterrupt) as raised:
            db.sql(f"INSERT INTO {table} (v) {FOREVER}")
        assert "was cancelled, and its transaction wrote nothing" in raised.value.__notes__[0]
        assert db.sql(f"SELECT * FROM {table}").rows == []


async def test_a_cancelled_task_cancels_even_a_statement_that_has_not_begun(proxy):
    def after_the_first_cancel(relay):
        loop.call_soon_threadsafe(running.cancel)
        while not proxy.requests("/cancel"):
            time.sleep(0.01)
        relay.answer(*relay.forward())

    loop = asyncio.get_running_loop()
    proxy.on("/v1/atomic", after_the_first_cancel)
    async with await quorlite.connect_async(proxy.url) as db:
        running = asyncio.create_task(db.sql(FOREVER))
        with pytest.raises(asyncio.CancelledError) as raised:
            await running
    assert "was cancelled, and its transaction wrote nothing" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("sql", "verb"),
    [
        ("/* insert */ -- delete\n select 1", "SELECT"),
        ("WITH a(x) AS (SELECT ')'), b AS (SELECT 2) DELETE FROM t", "DELETE"),
        ('WITH "(" AS (VALUES (1)) SELECT replace(1, 2, 3)', "SELECT"),
        ("WITH a AS (SELECT 1", "WITH"),
        ("", ""),
    ],
)
def test_the_verb_is_found(sql, verb):
    assert verb_of(sql) == verb


def test_a_result_has_its_columns_declared_types(db, table):
    assert db.sql(f"SELECT id, v, id + 1 FROM {table}").declared_types == ["INTEGER", None, None]
    assert db.sql(f"INSERT INTO {table} VALUES (1, 2) RETURNING id").declared_types == ["INTEGER"]
    assert db.sql(f"EXPLAIN ANALYZE SELECT id, id FROM {table}").declared_types == [None]
    assert db.sql(f"DELETE FROM {table}").declared_types == []
