"""`up`, `node` and `status`."""

import json
import os
import random
import re
import shlex
import signal
import socket
from contextlib import suppress

import pytest

import quorlite
from quorlite.cli.commands.cluster_directory import configure
from quorlite.server.config.file import load_config


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def ports_from(first):
    return [first + offset + number for offset in (0, 100) for number in range(3)]


def free_port():
    while not all(map(is_free, ports_from(first := random.SystemRandom().randrange(10000, 32000)))):
        pass
    return first


def read_until(process, text):
    output = ""
    while text not in output:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        output += line
    return output


def start_up(cli, directory, port, *arguments):
    process = cli.spawn("up", "--dir", directory, "--port", port, *arguments)
    pids = re.findall(r"pid (\d+)", read_until(process, "is ready"))
    cli.environment["QUORLITE_URL"] = f"http://127.0.0.1:{port}"
    return process, [int(pid) for pid in pids]


@pytest.mark.long
def test_up_reopens_its_data_on_other_ports_with_the_users_limits(cli, tmp_path):
    first, [pid] = start_up(cli, tmp_path, free_port(), "--nodes", 1)
    config = (tmp_path / "cluster.toml").read_text()
    assert "is using" in cli.fails("up", "--dir", tmp_path, "--port", free_port())
    assert (tmp_path / "cluster.toml").read_text() == config
    cli.succeeds("put", "kept", "1")
    first.send_signal(signal.SIGINT)
    assert first.wait() == 0
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)

    port = free_port()
    assert "has 1 node, not 3" in cli.fails("up", "--dir", tmp_path, "--port", port, "--nodes", 3)
    (tmp_path / "cluster.toml").write_text(config + "\n[limits]\nvalue_bytes = 64\n")
    second, [_] = start_up(cli, tmp_path, port)
    assert cli.succeeds("get", "kept") == "1\n"
    assert "64" in cli.fails("put", "long", "x" * 100)
    second.terminate()
    assert second.wait() == 0


@pytest.mark.long
def test_up_outlives_its_nodes_and_says_how_to_restart_them(cli, tmp_path, wait_until):
    directory, port = tmp_path / "with space", free_port()
    up, pids = start_up(cli, directory, port)
    with quorlite.connect(cli.environment["QUORLITE_URL"], discover=False) as db:

        def states():
            return [node["up"] for node in db.status()["nodes"]]

        db.put("key", 1)
        wait_until(lambda: db.get("key", stale=True))
        os.kill(pids[2], signal.SIGKILL)
        report = read_until(up, "quorlite node")
        assert "Node n3 ended with signal 9" in report
        wait_until(lambda: states() == [True, True, False])
        assert re.search(r"n3 +down.*Degraded", cli.succeeds("status"), re.DOTALL)

        os.kill(pids[1], signal.SIGKILL)
        wait_until(lambda: not db.status()["can_commit"])
        assert "cannot commit" in cli.fails("status")
        assert cli.succeeds("get", "key", "--stale") == "1\n"

        restarted = cli.spawn(*shlex.split(report.splitlines()[-1])[1:])
        wait_until(lambda: states() == [True, False, True])
        assert db.get("key") == 1
    os.kill(pids[0], signal.SIGKILL)
    assert "Every node" in cli.failure_of(up)
    restarted.terminate()
    assert restarted.wait() == 0


@pytest.mark.long
def test_killing_up_leaves_no_node_behind(cli, tmp_path, wait_until):
    port = free_port()
    up, _ = start_up(cli, tmp_path, port, "--nodes", 1)
    assert not is_free(port)
    up.kill()
    wait_until(lambda: is_free(port))


@pytest.mark.long
def test_a_busy_port_is_one_sentence(cli, tmp_path):
    port = free_port()
    config = tmp_path / "node.toml"
    addresses = f'http = "127.0.0.1:{port}"\npeer = "127.0.0.1:{port + 100}"'
    config.write_text(f"replicas = 1\n[nodes.n1]\n{addresses}\n")
    with socket.create_server(("127.0.0.1", port + 100)):
        assert str(port + 100) in cli.fails("up", "--dir", tmp_path, "--port", port)
        arguments = ["--config", config, "--name", "n1", "--dir", tmp_path / "n1"]
        assert str(port + 100) in cli.fails("node", *arguments)
    assert not (tmp_path / "cluster.toml").exists()


@pytest.mark.long
def test_a_bad_config_is_one_sentence(cli, tmp_path):
    up = ["up", "--dir", tmp_path, "--port", free_port()]
    node = ["node", "--config", tmp_path / "cluster.toml", "--name", "n1", "--dir", tmp_path]
    assert "5 replicas need" in cli.fails(*up, "--replicas", 5)
    assert "HOST:PORT" in cli.fails(*node, "--dial", "n2", status=2)
    (tmp_path / "cluster.toml").write_text("replicas = [")
    assert "cluster.toml" in cli.fails(*up)
    assert "cluster.toml" in cli.fails(*node)


def test_status_lists_the_nodes(cli, db, cluster):
    table = cli.succeeds("status")
    addresses = [(name, url.removeprefix("http://")) for name, url in cluster.urls.items()]
    assert re.findall(r"(n\d) +up +(\S+)", table) == addresses
    assert "Healthy" in table
    assert json.loads(cli.succeeds("status", "--json"))["replicas"] == 3


def test_up_keeps_the_zones_of_an_earlier_run_unless_it_is_given_others(tmp_path):
    def zones_after(*given):
        configure(tmp_path, 3, None, free_port(), given)
        return list(load_config(tmp_path / "cluster.toml").plan.zones.values())

    assert zones_after("a", "b") == zones_after() == ["a", "b", "a"]
    assert zones_after("x") == ["x", "x", "x"]
