"""The settings that protect a node, and what it says when they are wrong."""

import re
import subprocess
from contextlib import closing
from pathlib import Path
from shutil import which

import pytest
from protected import (
    SECRETS,
    TLS_TABLE,
    TOKEN,
    protected_cluster,
    until,
    write_certificates,
    write_protected_config,
)

import quorlite
from quorlite._local.cluster import free_addresses
from quorlite._local.processes import NodeProcesses
from quorlite.protocol.addresses import split_address
from quorlite.protocol.errors import StartupError
from quorlite.server.config.file import load_config
from quorlite.server.config.protection import load_protection

DOCS = Path(__file__).parents[2] / "docs"
NODE = '[nodes.n1]\nhttp = "127.0.0.1:7401"\npeer = "127.0.0.1:7501"\n'
BOTH = {"TOKEN": TOKEN, "CLUSTER_SECRET": SECRETS[-1]}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """It stops short of listening."""

    def load(text, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"QUORLITE_{name}", value)
        (tmp_path / "config").write_text("replicas = 1\n" + text)
        return load_protection(load_config(tmp_path / "config"), tmp_path, "n1")

    return load


@pytest.mark.parametrize(
    "node",
    [
        NODE + 'listen_http = "0.0.0.0:7401"',
        NODE + 'listen_peer = "[::]:7501"',
        NODE.replace("127.0.0.1:7401", "db1.test:7401"),
    ],
)
def test_off_loopback_takes_both_secrets(load, node):
    with pytest.raises(StartupError, match=r"set QUORLITE_TOKEN .* and QUORLITE_CLUSTER_SECRET"):
        load(node, TOKEN="")
    with pytest.raises(StartupError, match="set QUORLITE_CLUSTER_SECRET"):
        load(node, TOKEN=TOKEN)
    [warning] = load(node, **BOTH).warnings
    assert "unencrypted" in warning
    assert "guess" in load(node, TOKEN="short").warnings[1]


def test_it_is_the_listening_addresses_that_count(load):
    listening = 'listen_http = "localhost:7401"\nlisten_peer = "[::1]:7501"'
    assert load(NODE.replace("127.0.0.1", "db1.test") + listening).warnings == []


def test_a_file_comes_before_the_variable_and_no_repr_shows_either(load, tmp_path):
    (tmp_path / "token").write_text(" one\r\ntwo\n\n")
    protection = load('token_file = "token"\n' + NODE, **BOTH)
    assert protection.credentials.tokens == (b"one", b"two")
    assert BOTH["CLUSTER_SECRET"] not in repr(protection)


@pytest.mark.parametrize(
    ("text", "variables", "named"),
    [
        ('token_file = "missing"\n' + NODE, {}, "missing: No such file"),
        ('cluster_secret_file = "empty"\n' + NODE, {}, "is empty"),
        (f'token = "{TOKEN}"\n' + NODE, {}, "`token` is not a known field"),
        (NODE, {"TOKEN": f"{TOKEN} and more"}, "QUORLITE_TOKEN must be"),
        (NODE, {"READ_TOKEN": TOKEN}, "set QUORLITE_TOKEN"),
        (NODE, BOTH | {"READ_TOKEN": TOKEN}, "choose another"),
        (NODE, BOTH | {"READ_TOKEN": BOTH["CLUSTER_SECRET"]}, "choose another"),
        (NODE + 'listen_peer = "127.0.0.1:7401"', {}, "used twice"),
        (NODE + "[tls]", {}, "`tls.cert_file` is missing"),
        (NODE + TLS_TABLE.replace("{name}.key", "lost.key"), {}, "lost.key: No such file"),
        (NODE + TLS_TABLE.replace("{name}.key", "n2.key"), {}, "its own key"),
        (NODE + TLS_TABLE.replace("ca.pem", "empty"), {}, "empty must hold certificates"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_wrong_setting_is_named_and_no_secret_is(load, tmp_path, text, variables, named):
    (tmp_path / "empty").write_text("\n")
    write_certificates(tmp_path, {"n1": "127.0.0.1", "n2": "127.0.0.1"})
    with pytest.raises(StartupError, match=named) as raised:
        load(text, **variables)
    assert not any(secret in str(raised.value) for secret in SECRETS)


@pytest.mark.long
def test_a_node_joins_with_the_secrets_and_authority_in_its_config(tmp_path):
    with protected_cluster(tmp_path, 1) as cluster:
        free, config = free_addresses(), tmp_path / "joining.toml"
        write_protected_config(config, {"n2": (http := next(free), next(free))})
        command = {"n2": ["quorlite.cli", "node", "--join", cluster.url]}
        with closing(NodeProcesses(config, tmp_path, {"n2": f"http://{http}"}, command)) as joining:
            joining.start()
            with quorlite.connect(f"https://{http}", **cluster.access, discover=False) as db:
                until(lambda: [node["up"] for node in db.status()["nodes"]] == [True, True])
                assert db.add("count", 1) == 1


def test_addresses():
    assert split_address("db-1.example.com:1") == ("db-1.example.com", 1)
    assert split_address("[2001:db8::1]:65535") == ("2001:db8::1", 65535)
    for address in ("::1:7401", "[db1]:7401", "a..b:1", "http://a:1", ":1", "a:0", "a:65536"):
        with pytest.raises(ValueError, match="HOST:PORT"):
            split_address(address)


@pytest.mark.skipif(not which("openssl"), reason="needs the openssl command")
def test_the_manuals_certificates_fit_the_manuals_config(load, tmp_path):
    def example(page, language):
        return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]

    verify = "openssl verify -x509_strict -CAfile ca.pem -verify_hostname db1.example.com -purpose"
    script = example("security.md", "sh") + f"{verify} sslserver n1.pem; {verify} sslclient n1.pem"
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "cluster-secret").write_text(SECRETS[-1])
    protection = load(example("deployment.md", "toml").removeprefix("replicas = 3"))
    assert protection.tls
    assert protection.warnings == []
