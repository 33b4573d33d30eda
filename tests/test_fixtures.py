"""What any released version has written, this one opens. tests/make_fixtures.py makes them."""

import json
import shutil
import time

import pytest
from click.testing import CliRunner
from release_fixtures import FIXTURES

import quorlite
from quorlite.cli.backup import format
from quorlite.cli.commands.backup import restore
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.nodes import formats


def check_contents(db, number):
    # In format 2, a node reserved this many ids beyond those of its first insert.
    block = 1000 * (number == 2)
    # This key has a short ttl.
    watch = db.watch("expiring")
    if item := db.get_item("expiring", as_of=watch.version):
        assert item.ttl < 4
        assert next(watch).changes[0].deleted
    assert {item.key: item.json for item in db.scan()} == {
        "changed": '"after"',
        "decided": "true",
        "exact": '{"n":[9007199254740993,4.10]}',
    }
    people = [[1, "a@example.org", 30, b"\0\xff"], [2, "b@example.org", 12, b"\0\xff"]]
    assert db.sql("SELECT * FROM people ORDER BY id").rows == people
    assert db.sql("SELECT id FROM people INDEXED BY by_age WHERE age < 20").rows == [[2]]
    assert db.sql("SELECT * FROM adults").rows == [["a@example.org"]]
    assert db.sql("SELECT rowid, * FROM events WHERE kind = 'stop'").rows == [[2, "STOP", 0.5]]
    with pytest.raises(quorlite.ConstraintViolation, match=r"people\.email"):
        db.sql("INSERT INTO people (email) VALUES ('a@example.org')")
    [[highest]] = db.sql("SELECT seq FROM sqlite_sequence WHERE name = 'people'").rows
    assert highest >= 3 + block
    assert db.sql("INSERT INTO people (email) VALUES ('c')").last_insert_id == highest + 1
    assert db.sql("INSERT INTO events VALUES ('new', 1)").last_insert_id > 2 + block
    manifest = BackupCalls(db).manifest(db.put("undecided", "no longer locked"))
    [events] = [table for table in manifest.tables if table.name == "events"]
    assert (events.shard_key, events.nodes, events.replicas) == (["kind"], ["n2", "n3"], 2)


@pytest.mark.parametrize("number", range(formats.OLDEST, formats.CURRENT + 1))
def test_every_storage_format_opens(tmp_path, number):
    shutil.copytree(FIXTURES / f"storage-{number}", tmp_path, dirs_exist_ok=True)
    versions = json.loads((tmp_path / "versions.json").read_text())
    with (
        quorlite.local_cluster(3, directory=tmp_path) as cluster,
        quorlite.connect(cluster.url) as db,
    ):
        check_contents(db, number)
        if number == 2:
            assert db.status()["foreign_keys"] is False
        assert db.get_item("decided").version == versions["decided"]
        assert db.put("changed", "after", idempotency_key="once") == versions["changed"]
        assert db.put("changed", "again") > versions["decided"]
        [earlier] = BackupCalls(db).pages(versions["history"], "kv")
        assert earlier[:2] == [["changed", '"before"'], ["deleted", '"before"']]


@pytest.mark.long
def test_the_oldest_format_can_be_given_zones(tmp_path):
    shutil.copytree(FIXTURES / f"storage-{formats.OLDEST}", tmp_path, dirs_exist_ok=True)
    with (
        quorlite.local_cluster(3, directory=tmp_path, zones=["a", "b", "b"]) as cluster,
        quorlite.connect(cluster.url) as db,
    ):

        def advice():
            status = db.status()
            has_zones = [node["zone"] for node in status["nodes"]] == ["a", "b", "b"]
            statements = [each for each in status["notices"] if "ALTER TABLE" in each]
            return has_zones and not status["changing"] and statements

        deadline = time.monotonic() + 60
        while not (statements := advice()):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        db.sql(statements[0].split("`")[1])
        options = dict(db.sql("PRAGMA table_placement(events)").rows)
        assert options == {"shard_key": "kind", "replicas": 2}
        assert db.sql("SELECT count(*) FROM events").rows == [[2]]


@pytest.mark.long
@pytest.mark.parametrize("number", range(format.OLDEST_FORMAT, format.FORMAT + 1))
def test_every_backup_format_restores(number):
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.url) as db:
        arguments = [str(FIXTURES / f"backup-{number}.db"), "--url", cluster.url]
        result = CliRunner(catch_exceptions=False).invoke(restore, arguments)
        assert "Left out 1 key that had expired" in result.output
        assert f"Restored {7 if number == 2 else 9} rows" in result.output
        check_contents(db, number)
        if number == 2:
            assert db.status()["foreign_keys"] is False
        else:
            assert db.sql("SELECT * FROM aside ORDER BY id").rows == [[1, "oops"], [2, b"\0"]]
            assert db.sql("SELECT name FROM pragma_index_list('aside')").rows == [["failing"]]


@pytest.mark.parametrize("victim", ["n1", pytest.param("n3", marks=pytest.mark.long)])
def test_damage_from_before_the_upgrade_is_outvoted_before_it_is_served(tmp_path, victim):
    shutil.copytree(FIXTURES / "storage-2", tmp_path, dirs_exist_ok=True)
    path = tmp_path / victim / "quorlite.db"
    content = path.read_bytes()
    for right, wrong in [
        (b"a@example", b"q@example"),
        (b'"after"', b'"aftes"'),
        (b"exact", b"exacu"),
    ]:
        assert right in content
        content = content.replace(right, wrong)
    path.write_bytes(content)
    with (
        quorlite.local_cluster(3, directory=tmp_path) as cluster,
        quorlite.connect(cluster.urls[victim], discover=False) as db,
    ):
        check_contents(db, 2)
        status = db.status()
        assert [node["name"] for node in status["nodes"] if node["mended"]] == [victim]
        assert "Acknowledged" not in str(status["problems"])
