"""Tokens and TLS in the clients and the commands."""

import os
import select
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from protected import NEXT_TOKEN, READ_TOKEN, TOKEN, until, write_certificates

import quorlite
from quorlite import BadRequest, Forbidden, OutcomeUnknown, Unauthorized, Unavailable
from quorlite._transport.access import access_to
from quorlite._transport.blocking import BlockingTransport, run_inline
from quorlite._wire import requests
from quorlite.cli.commands.cluster_directory import configure

COMMAND = [sys.executable, "-m", "quorlite.cli"]


def test_large_values_cross_tls(connect, protected, key):
    db = connect(protected.url, **protected.access)
    db.put(key, "x" * 3_000_000)
    assert db.get(key) == "x" * 3_000_000


def test_the_environment_gives_the_defaults(connect, protected, monkeypatch, key):
    monkeypatch.setenv("QUORLITE_TOKEN", READ_TOKEN + "\n")
    monkeypatch.setenv("QUORLITE_CA_FILE", str(protected.ca_file))
    connect(protected.url, token=NEXT_TOKEN).put(key, 1)
    reader = connect(protected.url)
    with reader.transaction(read_only=True) as txn:
        assert txn.sql("SELECT value FROM kv WHERE key = ?", [key]).rows == [["1"]]
    with pytest.raises(Forbidden, match="read-only"):
        reader.put(key, 2)


def test_dbapi(protected):
    with closing(quorlite.dbapi.connect(protected.url, **protected.access)) as connection:
        assert connection.execute("SELECT 1").fetchall() == [(1,)]
    with pytest.raises(quorlite.dbapi.OperationalError, match="token"):
        quorlite.dbapi.connect(protected.url, ca_file=protected.ca_file)


def test_each_mistake_is_named_and_the_token_is_not(connect, protected, cluster, tmp_path):
    write_certificates(tmp_path, {})
    url, good = protected.url, protected.access
    for target, changes, error, named in [
        (url, {"token": None}, Unauthorized, "QUORLITE_TOKEN"),
        (url, {"token": TOKEN + "x"}, Unauthorized, "not this cluster's"),
        (url, {"token": TOKEN + "\r\nX: y"}, BadRequest, "printable"),
        (url, {"token": TOKEN.encode()}, BadRequest, "printable"),
        (url, {"ca_file": tmp_path / "ca.pem"}, Unavailable, "not trusted"),
        (url, {"ca_file": tmp_path / "missing"}, BadRequest, "No such file"),
        (url, {"ca_file": __file__}, BadRequest, "PEM"),
        (url.replace("127.0.0.1", "localhost"), {}, Unavailable, "mismatch"),
        (url.replace("https", "http"), {"ca_file": None}, Unavailable, "https://"),
        (url.replace("//", f"//me:{TOKEN}@"), {}, BadRequest, "no user or password"),
        (cluster.urls["n1"].replace("http", "https"), {}, Unavailable, "http://"),
        (cluster.url, {}, BadRequest, "ca_file is for https"),
        ([url, cluster.urls["n1"]], {}, BadRequest, "all of them must"),
    ]:
        with pytest.raises(error, match=named) as raised:
            connect(target, **good | changes)
        assert TOKEN not in repr(raised.value)


def test_an_authority_means_tls_or_a_refusal(connect, protected, cluster, monkeypatch):
    bare = protected.urls["n1"].removeprefix("https://")
    assert connect(bare, **protected.access).status()["node"] == "n1"
    monkeypatch.setenv("QUORLITE_CA_FILE", str(protected.ca_file))
    assert connect(bare, token=TOKEN).status()["node"] == "n1"
    with pytest.raises(Unavailable, match="TLS"):
        connect(cluster.urls["n1"].removeprefix("http://"), token=TOKEN)
    with pytest.raises(BadRequest, match="in clear"):
        access_to(["http://db.example.com:7401"], TOKEN, None)
    assert connect(cluster.url, token=TOKEN).status()["can_commit"]


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_command_with_an_authority_sends_no_token_in_clear(protected, scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"{scheme}127.0.0.1:{listener.getsockname()[1]}"
        options = ["--url", url, "--token", TOKEN, "--ca-file", protected.ca_file]
        with subprocess.Popen([*COMMAND, "get", "k", *options], stderr=subprocess.PIPE) as command:
            if scheme:
                assert b"--ca-file is for https" in command.communicate()[1]
                assert not select.select([listener], [], [], 0)[0]
            else:
                with listener.accept()[0] as connection:
                    # That is how a TLS handshake begins.
                    assert connection.recv(2) == b"\x16\x03"


def test_an_empty_authority_is_refused(protected):
    command = [*COMMAND, "status", "--url", protected.url, "--ca-file", ""]
    assert b"must name a file" in subprocess.run(command, capture_output=True).stderr


def test_the_session_tickets_of_a_new_connection_are_not_taken_for_its_answer(protected, key):
    transport = BlockingTransport(access_to([protected.url], **protected.access))
    write = requests.write("PUT", key, b"2", None, None)
    with quorlite.connect(protected.url, **protected.access) as db, db.transaction() as holder:
        holder.put(key, 1)
        with transport.exchange(protected.url, write, stall_seconds=5) as wait:
            assert run_inline(wait(0.1)) is None
            holder.commit()
            assert run_inline(wait(60)).status == 200
    run_inline(transport.close())


@pytest.mark.long
def test_failover_keeps_to_tls(connectors, protected, key):
    clients = [connect(protected.urls["n3"], **protected.access) for connect in connectors.values()]
    protected.processes.kill("n3")
    try:
        for count, db in enumerate(clients, 1):
            assert db.add(key, 1) == count
            db.close()
    finally:
        protected.processes.start("n3")
        until(protected.is_whole)


@pytest.mark.parametrize(
    ("given", "token", "advertised", "found"),
    [
        ("https://db1.test:1", TOKEN, "db2.test:1", "https://db2.test:1"),
        ("https://db1.test:1", TOKEN, "http://db2.test:1", None),
        ("http://db1.test:1", TOKEN, "[2001:db8::2]:1", "http://[2001:db8::2]:1"),
        ("http://localhost:1", TOKEN, "127.0.0.1:2", "http://127.0.0.1:2"),
        ("http://localhost:1", TOKEN, "db2.test:1", None),
        ("http://localhost:1", None, "db2.test:1", "http://db2.test:1"),
    ],
)
def test_discovery_never_takes_the_token_somewhere_less_safe(given, token, advertised, found):
    access = access_to([given], token, None)
    assert access.url_of(advertised) == found
    assert TOKEN not in repr(access)


def test_a_refused_token_says_nothing_of_an_earlier_attempt(connect, proxy, key, monkeypatch):
    monkeypatch.setattr("quorlite._transport.router.RESEND_FRACTION", 0.1 / 600)
    db = connect(proxy.url, discover=False)
    proxy.lose_answer("PUT")
    proxy.refuse("PUT", Unauthorized, times=1000)
    with pytest.raises(OutcomeUnknown):
        db.put(key, 1)


@pytest.mark.long
def test_a_local_cluster_asks_for_the_token_in_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("QUORLITE_TOKEN", TOKEN)
    monkeypatch.setenv("QUORLITE_CA_FILE", str(tmp_path / "for another cluster"))
    with quorlite.local_cluster(1) as cluster, quorlite.connect(cluster.url) as db:
        assert db.add("count", 1) == 1
        with pytest.raises(Unauthorized):
            quorlite.connect(cluster.url, token="")


def test_the_commands_options_come_before_the_environment(protected, key):
    command = [*COMMAND, "put", key, "1", "--url", protected.url]
    command += ["--ca-file", protected.ca_file]
    environment = os.environ | {"QUORLITE_TOKEN": READ_TOKEN}
    refused = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "read-only token" in refused.stderr
    subprocess.run([*command, "--token", TOKEN], env=environment, check=True)


@pytest.mark.long
def test_the_read_token_takes_a_backup(protected, tmp_path, key):
    with quorlite.connect(protected.url, **protected.access) as db:
        db.put(key, 1)
    command = [*COMMAND, "backup", tmp_path / "backup.db", "--url", protected.url]
    subprocess.run([*command, "--token", READ_TOKEN, "--ca-file", protected.ca_file], check=True)
    with closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
        assert backup.execute("SELECT value FROM kv WHERE key = ?", [key]).fetchall() == [("1",)]


def test_up_does_not_write_over_a_protected_config(protected):
    with pytest.raises(quorlite.StartupError, match="did not write"):
        configure(protected.directory, None, None, 0)
