"""Three real nodes, each on a small file system of its own that really fills up."""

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
def small(tmp_path):
    with ExitStack() as cleanup:
        for name in NAMES:
            (mount := tmp_path / "cluster" / name).mkdir(parents=True)
            command = ["mount", "-t", "tmpfs", "-o", "size=64m,mode=700", "tmpfs", mount]
            if subprocess.run(command, capture_output=True, check=False).returncode:
                pytest.skip("needs the right to mount a tmpfs")
            cleanup.callback(subprocess.run, ["umount", mount], check=True)
        yield cleanup.enter_context(quorlite.local_cluster(3, directory=tmp_path / "cluster"))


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
