import os
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

import quorlite
from quorlite._local import cluster as local


@pytest.mark.long
def test_it_leaves_nothing_behind_even_when_frozen():
    with quorlite.local_cluster(nodes=1) as cluster:
        pid = cluster.pid("n1")
        assert (cluster.directory / "n1").is_dir()
        os.kill(pid, signal.SIGSTOP)
    assert not cluster.directory.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.long
def test_a_node_that_cannot_start_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(quorlite.StartupError, match=r"n1.*no_such_limit"):
        quorlite.local_cluster(nodes=1, limits={"no_such_limit": 1})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_a_directory_reopens_and_its_nodes_die_with_their_parent(tmp_path):
    with (
        quorlite.local_cluster(nodes=1, directory=tmp_path) as cluster,
        quorlite.connect(cluster.url) as db,
    ):
        db.put("greeting", "hello")
    code = (
        "import quorlite, sys\n"
        "print(quorlite.local_cluster(nodes=1, directory=sys.argv[1]).url, flush=True)\n"
        "input()"
    )
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        url = parent.stdout.readline().decode()
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            with quorlite.connect(url) as db:
                assert db.get("greeting") == "hello"
            parent.kill()
            assert connection.recv(1) == b""


def test_another_cluster_cannot_pick_the_ports_of_one_that_is_open(monkeypatch):
    free = local.free_addresses()
    port = int(next(free).rpartition(":")[2])
    monkeypatch.setattr(local, "PORTS", [port])
    with pytest.raises(quorlite.StartupError, match="No port is free"):
        next(local.free_addresses())
    free.close()
    assert next(local.free_addresses()) == f"{local.HOST}:{port}"
