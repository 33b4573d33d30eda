"""A TLS cluster on three hosts, which are network namespaces joined only to a fourth."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from shutil import which

import pytest
from protected import CLUSTER_SECRET, TLS_TABLE, TOKEN, until, write_certificates

CONFIG = Path(__file__).parents[2] / "deploy" / "cluster.toml"
NAMES = ("n1", "n2", "n3")
# Reserved for documentation.
NETWORK = "192.0.2"
CUT = """
table inet cut {
    chain in { type filter hook input priority 0; tcp dport 7501 drop; tcp sport 7501 drop; }
    chain out { type filter hook output priority 0; tcp dport 7501 drop; tcp sport 7501 drop; }
}
"""
# Each line is a node, an expression and a timeout, and is answered by a value or an error's name.
CLIENT = """
import json, sys, quorlite
for line in sys.stdin:
    name, expression, timeout = json.loads(line)
    try:
        with quorlite.connect(f"https://{name}:7401", discover=False, timeout=timeout) as db:
            result = eval(expression)
    except quorlite.QuorliteError as error:
        result = type(error).__name__
    print(json.dumps(result), flush=True)
"""


class Hosts:
    def __init__(self, directory, cleanup):
        self.directory, self._cleanup = directory, cleanup
        self._prefix = f"quorlite-test-{os.getpid()}-"
        self._addresses = {}
        self._names = directory / "hosts"
        self._names.touch()

    def make(self):
        for name in ("hub", *NAMES):
            subprocess.run(["ip", "netns", "add", self._prefix + name], check=True)
            self._cleanup.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + name])
        self.run("hub", "nft list ruleset")
        self.run("hub", "ip link add name lan up type bridge")
        self.run("hub", f"ip address add {NETWORK}.254/24 dev lan")
        for name in NAMES:
            far_end = f"peer name eth0 netns {self._prefix}{name}"
            self.run("hub", f"ip link add name {name} up master lan type veth {far_end}")
            self.run(name, "ip link set eth0 up")

    def give_address(self, name, number):
        address = self._addresses[name] = f"{NETWORK}.{number}"
        self.run(name, "ip address flush dev eth0")
        self.run(name, f"ip address add {address}/24 dev eth0")
        self._names.write_text("".join(f"{ip} {host}\n" for host, ip in self._addresses.items()))

    def run(self, name, command, text=""):
        subprocess.run([*self._inside(name), *command.split()], input=text, text=True, check=True)

    def start(self, name, *arguments):
        """Python, which ends with its standard input."""
        # `ip netns exec` gives its command mounts of its own, so only that sees these names.
        with_names = ["sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"', self._names]
        secrets = {"QUORLITE_TOKEN": TOKEN, "QUORLITE_CLUSTER_SECRET": CLUSTER_SECRET}
        with (self.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._inside(name), *with_names, sys.executable, "-P", *arguments],
                cwd=self.directory,
                env=os.environ | secrets | {"QUORLITE_CA_FILE": "ca.pem"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def _inside(self, name):
        return ["ip", "netns", "exec", self._prefix + name]


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0 or not (which("ip") and which("nft")):
        pytest.skip("needs root, and the commands ip and nft")
    with ExitStack() as cleanup:
        made = Hosts(tmp_path, cleanup)
        try:
            made.make()
        except subprocess.CalledProcessError as failure:
            pytest.skip(f"this machine does not allow `{' '.join(failure.cmd)}`")
        yield made


@pytest.mark.long
def test_a_tls_cluster_outlives_a_late_name_a_cut_and_a_move(hosts):
    config = CONFIG.read_text().replace('listen_peer = "0.0.0.0', 'listen_peer = "[::]', 1)
    (hosts.directory / "cluster.toml").write_text(config + TLS_TABLE)
    write_certificates(hosts.directory, {name: name for name in NAMES})
    hosts.give_address("n1", 1)
    hosts.give_address("n2", 2)
    for name in NAMES:
        command = f"-m quorlite.cli node --config cluster.toml --name {name} --dir {name}"
        hosts.start(name, *command.split(), "--stop-with-stdin")
    client = hosts.start("hub", "-c", CLIENT)

    def ask(name, expression, timeout=60):
        print(json.dumps([name, expression, timeout]), file=client.stdin, flush=True)
        return json.loads(client.stdout.readline())

    def sees(name, *up):
        return ask(name, "[n['name'] for n in db.status()['nodes'] if n['up']]") == list(up)

    until(lambda: "n3:7501: its name does not resolve" in hosts.log("n1"))
    hosts.give_address("n3", 3)
    until(lambda: all(sees(name, *NAMES) for name in NAMES))
    assert ask("n3", "db.add('count', 1)") == 1
    until(lambda: ask("n3", "db.get('count', stale=True)") == 1)

    hosts.run("n3", "nft -f -", CUT)
    until(lambda: sees("n1", "n1", "n2") and sees("n3", "n3"))
    assert ask("n1", "db.add('count', 1)") == 2
    assert ask("n3", "db.get('count')", timeout=1) == "Unavailable"
    assert ask("n3", "db.get('count', stale=True)") == 1

    hosts.give_address("n3", 33)
    hosts.run("n3", "nft delete table inet cut")
    until(lambda: all(sees(name, *NAMES) for name in NAMES))
    assert ask("n3", "db.add('count', 1)") == 3

    logs = "".join(map(hosts.log, NAMES))
    assert not any(text in logs for text in ("Traceback", "unencrypted", TOKEN, CLUSTER_SECRET))
