"""A node's process and its data directory."""

import os
import resource
import socket
import sqlite3
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from protected import until

import quorlite
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.protocol.errors import StartupError
from quorlite.server.config.file import load_config
from quorlite.server.process import run_node
from quorlite.server.runtime.disk import FileDisk

NODE = '[nodes.n1]\nhttp = "127.0.0.1:7401"\npeer = "127.0.0.1:7501"\n'


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("replicas = ", "not valid TOML"),
        ("replicas = 1", "`nodes` is missing"),
        ("replicas = 2\n" + NODE, "1, 3 or 5"),
        ("replica = 1\n" + NODE, "`replica` is not a known field"),
        ("replicas = 1\n" + NODE.replace(":7401", ""), "HOST:PORT"),
        ("replicas = 1\n" + NODE.replace("7501", "7401"), "used twice"),
        ("replicas = 1\n" + NODE + "[limits]\nkey_bytes = 0", "limits.key_bytes"),
        ("replicas = 1\n" + NODE + 'zone = ""', "nodes.n1.zone`: a zone is 1 to 63 letters"),
        ("replicas = 1\n" + NODE + "zone = 1", "nodes.n1.zone"),
        ("replicas = 1\n" + NODE.replace("n1", "n2"), "no node 'n1'"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, named):
    (tmp_path / "config").write_text(text)
    with pytest.raises(StartupError, match=named):
        run_node(tmp_path / "config", "n1", tmp_path / "data", {}, False)
    assert not (tmp_path / "data").exists()


def test_a_missing_tmpdir_is_named(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("replicas = 1\n" + NODE)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    monkeypatch.setattr("quorlite.server.process.start_logging", lambda _: None)
    with pytest.raises(StartupError, match=r"TMPDIR is .*missing, which is no directory"):
        run_node(tmp_path / "config", "n1", tmp_path / "data", {}, False)


@pytest.mark.long
def test_too_few_nodes_found_no_cluster():
    with pytest.raises(StartupError, match="needs as many nodes"):
        quorlite.local_cluster(1, replicas=3)


def test_only_loopback_is_listened_on(tmp_path, monkeypatch):
    monkeypatch.setattr("uvloop.run", lambda _: pytest.fail("the node started"))
    (tmp_path / "config").write_text(
        "replicas = 1\n" + NODE.replace("127.0.0.1:7501", "0.0.0.0:7501")
    )
    with pytest.raises(StartupError, match="loopback"):
        run_node(tmp_path / "config", "n1", tmp_path / "data", {}, False)


def test_a_config_saved_on_windows(tmp_path):
    (tmp_path / "config").write_text("replicas = 1\n" + NODE, "utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "config").plan.nodes == ("n1",)


def test_only_one_process_opens_a_directory(cluster):
    with pytest.raises(StartupError, match="Another process"):
        FileDisk(cluster.directory / "n1")


@pytest.mark.parametrize(
    ("pragma", "named"),
    [("user_version = 99", "format 99"), ("application_id = 5", "not Quorlite")],
)
async def test_a_foreign_database_is_refused_untouched(tmp_path, pragma, named):
    path = tmp_path / DATABASE_FILE
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            f"PRAGMA application_id = {int.from_bytes(b'Qrlt')}; PRAGMA {pragma}"
        )
    before = path.read_bytes()
    disk = FileDisk(tmp_path)
    with pytest.raises(StartupError, match=named):
        disk.open()
    disk.close()
    assert path.read_bytes() == before


@pytest.mark.long
def test_noise_on_the_peer_port_ends_only_that_connection(cluster):
    (config,) = cluster.directory.glob("*.toml")
    host, port = tomllib.loads(config.read_text())["nodes"]["n1"]["peer"].split(":")
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\2\xc1\xc1", b"\0\0\0\x08\x92\0\x91\xa4Done"):
        with socket.create_connection((host, int(port)), timeout=30) as connection:
            connection.sendall(noise)
            while connection.recv(4096):
                pass
    with quorlite.connect(cluster.urls["n1"], discover=False) as db:
        assert db.put("process-noise", 1)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.long
def test_real_disks_that_fill_and_are_freed():
    def limit_files(name, size):
        resource.prlimit(cluster.pid(name), resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with quorlite.local_cluster(3, limits={"majority_timeout_seconds": 2}) as cluster:
        db = quorlite.connect(cluster.urls["n1"], discover=False, timeout=3)
        db.put("before", 0)
        limit_files("n2", 1000)
        db.put("one full", 1)
        limit_files("n3", 1000)
        with pytest.raises(quorlite.Unavailable, match="disks have room"):
            db.put("two full", 2)
        for name in ("n2", "n3"):
            limit_files(name, resource.RLIM_INFINITY)
        cluster.wait_until_healthy()
        cluster.kill("n1")
        with quorlite.connect(cluster.url) as survivors:
            assert {item.key: item.value for item in survivors.scan()} == {
                "before": 0,
                "one full": 1,
            }
        db.close()


@pytest.mark.long
def test_the_largest_transaction_commits_and_survives_a_kill():
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.url, timeout=100) as db:
        value = os.urandom(100).hex()
        db.atomic([{"op": "put", "key": f"{n:06}", "value": value} for n in range(100_000)])
        for name in cluster.urls:
            cluster.kill(name)
        cluster.start(*cluster.urls)
        cluster.wait_until_healthy()
        assert sum(item.value == value for item in db.scan()) == 100_000


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("is_set", [False, True])
def test_temporary_files_go_to_tmpdir_and_else_not_to_tmp(tmp_path, monkeypatch, is_set):
    monkeypatch.setenv("TMPDIR", str(tmp_path)) if is_set else monkeypatch.delenv("TMPDIR", False)
    endless = "WITH RECURSIVE n (i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"

    def temporary_files():
        # Readers open and close descriptors meanwhile.
        with suppress(FileNotFoundError):
            opened = [path.readlink() for path in Path(f"/proc/{cluster.pid('n1')}/fd").iterdir()]
            return [path for path in opened if path.match("quorlite-* (deleted)")]

    with (
        ThreadPoolExecutor(1) as thread,
        quorlite.local_cluster(1, limits={"transaction_rows": 100}) as cluster,
        quorlite.connect(cluster.url) as db,
    ):
        thread.submit(db.sql, f"CREATE TABLE t AS {endless}")
        directories = {path.parent for path in until(temporary_files)}
        cluster.kill("n1")
    assert directories == {tmp_path if is_set else Path("/var/tmp")}
