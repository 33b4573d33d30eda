"""Damage to real nodes' files, as an operator meets it."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from spoiling import flip_in, spoil_file, zero_leaf_with

import quorlite
from quorlite.nodes.directory import DATABASE_FILE

RELEASED = Path(__file__).parents[2] / "fixtures" / "storage-2"
VALUES = {f"k{number:03}": f"{'.' * 100} value {number:03}" for number in range(200)}


def fill(cluster, db, wait_until, name):
    """Leave the keys in a stopped node's main file."""
    db.atomic([{"op": "put", "key": key, "value": value} for key, value in VALUES.items()])
    version = db.put("last", 0)
    path = cluster.directory / name / DATABASE_FILE

    def stored():
        # The file cannot be read while the node has writes queued.
        reader = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
        with closing(reader) as file, suppress(sqlite3.DatabaseError):
            query = "SELECT (SELECT max(version) FROM log), (SELECT count(*) FROM prepared)"
            return file.execute(query).fetchone() == (version, 0)

    wait_until(stored)
    cluster.stop(name)
    return path


@pytest.mark.long
def test_damage_is_found_by_a_read_by_the_scrub_and_by_verify(cli, wait_until):
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.url) as db:
        path = fill(cluster, db, wait_until, "n2")
        spoil_file(path, flip_in(b"value 007"))
        cluster.start("n2")
        # Nobody reads the row.
        wait_until(lambda: db.status()["nodes"][1]["mended"])
        cluster.wait_until_healthy()
        with quorlite.connect(cluster.urls["n2"], discover=False) as n2:
            spoil_file(path, zero_leaf_with("rows_1", b"value 100"))
            query = "SELECT key, value ->> '$' FROM kv WHERE value LIKE '%value%'"
            assert dict(n2.sql(query).rows) == VALUES
            wait_until(lambda: not list(path.parent.glob("damaged-*")))
            spoil_file(path, zero_leaf_with("log", b"k150"))
            said = cli.succeeds("verify", "--url", cluster.urls["n1"])
            assert "n2 found its database damaged (page " in said
            assert said.endswith("Checked 3 nodes and 201 rows. Nothing damaged is left.\n")
            assert {item.key: item.value for item in n2.scan("k")} == VALUES
        assert (cluster.directory / "n2.log").read_text().count("is damaged: page") == 3
        cluster.stop("n3")
        assert "n3 could not be checked" in cli.fails("verify", "--wait", 0, "--url", cluster.url)


@pytest.mark.long
def test_a_sole_replica_names_what_it_has_lost(cli, wait_until, tmp_path):
    with quorlite.local_cluster(1) as cluster, quorlite.connect(cluster.url) as db:
        path = fill(cluster, db, wait_until, "n1")
        spoil_file(path, zero_leaf_with("rows_1", b"value 007"))
        damaged = path.read_bytes()
        cluster.start()
        verifying = cli.spawn("verify", "--url", cluster.url)
        assert "the key 'k007'" in verifying.communicate()[0]
        assert verifying.returncode == 1
        assert db.get("k199") == VALUES["k199"]
        with pytest.raises(quorlite.DataLost):
            db.get("k007")
        assert (path.parent / "damaged-1" / DATABASE_FILE).stat().st_size == len(damaged)
        assert "No backup was written" in cli.fails("backup", tmp_path / "b", "--url", cluster.url)
        assert "Nothing damaged" in cli.succeeds("verify", "--accept-loss", "--url", cluster.url)
        assert db.get("k007") is None
        cli.succeeds("backup", tmp_path / "b", "--url", cluster.url)


@pytest.mark.long
def test_a_write_that_an_older_copy_has_undone_is_reported(cli, wait_until, tmp_path):
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.url) as db:
        db.put("k", "first")
        cluster.stop("n3")
        cluster.stop("n1")
        shutil.copytree(cluster.directory / "n1", tmp_path / "copy")
        cluster.start("n1")
        cluster.wait_until_healthy("n1", "n2")
        db.put("k", "acknowledged")
        cluster.stop("n1")
        cluster.stop("n2")
        shutil.rmtree(cluster.directory / "n1")
        shutil.copytree(tmp_path / "copy", cluster.directory / "n1")
        cluster.start("n1", "n3")
        cluster.wait_until_healthy("n1", "n3")
        db.put("k", "again")
        cluster.start("n2")
        wait_until(lambda: db.status()["damaged"])
        assert "Acknowledged writes were lost" in (
            said := cli.succeeds("status", "--url", cluster.url)
        )
        assert "the key 'k'" in said
        assert db.get("k") == "again"
