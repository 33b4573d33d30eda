"""Real nodes on small file systems that really fill up."""

import errno
import os
import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
from click.testing import CliRunner
from protected import until

import quorlite
from quorlite.cli.main import main

pytestmark = pytest.mark.long
NAMES = ("n1", "n2", "n3")
INSERT = "INSERT INTO t (data) VALUES (randomblob(200000))"


@pytest.fixture
def mounted():
    def mount(directory, size):
        directory.mkdir(parents=True)
        command = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", directory]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        cleanup.callback(subprocess.run, ["umount", directory], check=True)
        return directory

    with ExitStack() as cleanup:
        yield mount


@pytest.fixture
def small(mounted, tmp_path):
    for name in NAMES:
        mounted(tmp_path / "cluster" / name, "64m")
    with quorlite.local_cluster(3, directory=tmp_path / "cluster") as cluster:
        yield cluster


def take_every_byte(directory):
    with open(directory / "another program's", "wb", buffering=0) as file:
        with pytest.raises(OSError) as raised:
            while True:
                file.write(bytes(4096))
        assert raised.value.errno == errno.ENOSPC


def inserts(db):
    with suppress(quorlite.DiskFull):
        return db.sql(INSERT).changes


def test_full_disks_keep_reads_backups_and_deletes_working(small, tmp_path):
    with quorlite.connect(small.url) as db:
        db.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, data)")
        rows, states = 0, set()
        while inserts(db):
            rows += 1
            states.add(db.status()["nodes"][0]["disk"]["state"])
        assert "low" in states
        assert all(os.statvfs(small.directory / name).f_bavail for name in NAMES)

        for name in NAMES:
            small.kill(name)
            take_every_byte(small.directory / name)
        small.start()
        until(lambda: all(node["up"] for node in db.status()["nodes"]))
        assert not inserts(db)
        assert not db.status()["can_grow"]
        assert db.sql("SELECT count(*) FROM t").rows == [[rows]]
        backup = tmp_path / "backup.db"
        assert CliRunner().invoke(main, ["backup", str(backup), "--url", small.url]).exit_code == 0
        with closing(sqlite3.connect(backup)) as copy:
            assert copy.execute("SELECT count(*) FROM t").fetchone() == (rows,)

        for start in range(0, rows, 20):
            db.sql("DELETE FROM t WHERE id BETWEEN ? AND ?", [start + 1, start + 20])
        until(lambda: inserts(db))
        assert db.sql("SELECT count(*) FROM t").rows == [[1]]


def test_a_full_tmpdir_is_named_at_once_and_changes_nothing(mounted, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(mounted(tmp_path / "temporary", "4m")))
    options = {"directory": tmp_path / "cluster", "limits": {"transaction_rows": 50}}
    with quorlite.local_cluster(3, **options) as cluster, quorlite.connect(cluster.url) as db:
        db.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, data, x DEFAULT 0)")
        for _ in range(120):
            db.sql(INSERT)
        for statement in ("UPDATE t SET x = 1", "SELECT * FROM t", "SELECT * FROM t ORDER BY data"):
            asked = db.status()["node"]
            with pytest.raises(quorlite.DiskFull, match="TMPDIR has no room"):
                db.sql(statement)
            assert db.status()["node"] != asked
        assert db.sql("SELECT count(*), sum(x) FROM t").rows == [[120, 0]]
