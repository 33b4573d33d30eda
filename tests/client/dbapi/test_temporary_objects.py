"""The Python clients keep a connection's temporary objects for as long as it is open."""

import time
from contextlib import closing

import pytest
from sqlalchemy import create_engine, exc, text

import quorlite
from quorlite import dbapi
from quorlite._core import connection_lease
from quorlite.query.write.sweeper import SWEEP_SECONDS


def lease_of(connection):
    return connection._open_session().connection.lease.name


@pytest.mark.long
def test_they_outlast_transactions_and_their_ttl_until_the_close(cluster, monkeypatch):
    monkeypatch.setattr(connection_lease, "TTL_SECONDS", 1.0)
    with closing(dbapi.connect(cluster.url)) as one, closing(dbapi.connect(cluster.url)) as other:
        one.execute("CREATE TEMP TABLE own (a)")
        one.execute("ATTACH ? AS m", [":memory:"])
        with one:
            one.executemany("INSERT INTO own VALUES (?)", [[1], [2]])
            one.execute("CREATE TABLE m.copy AS SELECT * FROM own")
        one.execute("DELETE FROM own")
        one.rollback()
        time.sleep(1.3)
        assert one.execute("SELECT sum(a) FROM own JOIN copy USING (a)").fetchall() == [(3,)]
        with pytest.raises(dbapi.OperationalError, match="no such table"):
            other.execute("SELECT * FROM own")
        with pytest.raises(dbapi.OperationalError, match="duplicate column"):
            other.execute("CREATE TABLE weather (temp, temp)")
        assert lease_of(other) is None
        renew = [{"op": "renew", "lease": lease_of(one)}]
        other._open_session().database.atomic(renew)
    with quorlite.connect(cluster.url) as db, pytest.raises(quorlite.CheckFailed):
        db.atomic(renew)


def test_a_database_keeps_what_its_transaction_made(db):
    with db.transaction() as txn:
        txn.sql("CREATE TEMP TABLE own AS SELECT 1")
    assert db.sql("SELECT * FROM own").rows == [[1]]


@pytest.mark.long
def test_a_pool_replaces_a_connection_that_has_lost_them(cluster):
    engine = create_engine(cluster.url.replace("http", "quorlite", 1).split(",")[0])
    with engine.connect() as connection, quorlite.connect(cluster.url) as db:
        connection.execute(text("CREATE TEMP TABLE own (a)"))
        connection.commit()
        db.atomic([{"op": "revoke", "lease": lease_of(connection.connection.dbapi_connection)}])
        with pytest.raises(exc.OperationalError, match="lost its temporary objects") as raised:
            for _ in range(int(3 * SWEEP_SECONDS)):
                connection.execute(text("SELECT * FROM own"))
                connection.rollback()
                time.sleep(1)
        assert raised.value.connection_invalidated
    engine.dispose()
