"""Every client of a real node that has no room gets the error that it knows from SQLite."""

import json
import resource
import sqlite3
import urllib.request
from contextlib import closing

import pytest
import sqlalchemy
from click.testing import CliRunner

import quorlite
from quorlite.cli.commands.status import status
from quorlite.protocol.limits import MIB

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux"),
]
INSERT = "INSERT INTO t VALUES (zeroblob(100000))"


@pytest.fixture(scope="module")
def full():
    with quorlite.local_cluster(1) as cluster, quorlite.connect(cluster.url) as db:
        db.sql("CREATE TABLE t (data)")
        resource.prlimit(
            cluster.pid("n1"), resource.RLIMIT_FSIZE, (8 * MIB, resource.RLIM_INFINITY)
        )
        db.status()
        with pytest.raises(quorlite.DiskFull):
            for _ in range(80):
                db.sql(INSERT)
        yield cluster


def test_the_db_api_can_roll_back_and_go_on(full):
    with closing(quorlite.dbapi.connect(full.url)) as connection:
        connection.execute(INSERT)
        with pytest.raises(sqlite3.OperationalError, match=r"^database or disk is full") as raised:
            connection.commit()
        assert raised.value.sqlite_errorcode == sqlite3.SQLITE_FULL
        connection.rollback()
        assert connection.execute("SELECT count(*) > 0 FROM t").fetchall() == [(1,)]


def test_sqlalchemy_keeps_its_connection(full):
    engine = sqlalchemy.create_engine(full.url.replace("http", "quorlite"))
    with pytest.raises(sqlalchemy.exc.OperationalError) as raised, engine.begin() as connection:
        connection.exec_driver_sql(INSERT)
    assert raised.value.orig.sqlite_errorname == "SQLITE_FULL"
    assert not raised.value.connection_invalidated
    engine.dispose()


def test_hrana(full):
    body = json.dumps({"requests": [{"type": "execute", "stmt": {"sql": INSERT}}]}).encode()
    with urllib.request.urlopen(f"{full.url}/v2/pipeline", body) as answer:
        assert json.load(answer)["results"][0]["error"]["code"] == "SQLITE_FULL"


def test_the_command_says_what_is_wrong_and_what_to_do(full):
    result = CliRunner().invoke(status, ["--url", full.url])
    assert result.exit_code == 0
    for words in ("up, full", "The disk of n1 is full", "Delete rows", "Full: writes that add"):
        assert words in result.output
