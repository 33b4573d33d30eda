"""Clusters with secrets and certificates."""

import time
from contextlib import closing, contextmanager, suppress

import trustme

import quorlite
from quorlite._local.cluster import free_addresses
from quorlite._local.processes import NodeProcesses, write_config

TOKEN, NEXT_TOKEN = "the-token-4f1c9a07b2d6", "the-next-token-0b7e55c1"
READ_TOKEN, CLUSTER_SECRET = "the-read-token-83ad10fe", "the-cluster-secret-6c2e91d4"
SECRETS = (TOKEN, NEXT_TOKEN, READ_TOKEN, CLUSTER_SECRET)

SECRET_FILES = 'token_file = "token"\nread_token_file = "read"\ncluster_secret_file = "secret"\n'
TLS_TABLE = '[tls]\nca_file = "ca.pem"\ncert_file = "{name}.pem"\nkey_file = "{name}.key"\n'


def write_certificates(directory, hosts, authority=None, signer=None):
    """`hosts` gives the host that each node's certificate names."""
    authority = authority or trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name, host in hosts.items():
        issued = (signer or authority).issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(directory / f"{name}.pem")
        issued.private_key_pem.write_to_path(directory / f"{name}.key")


def write_protected_config(path, addresses, limits=None):
    write_config(path, addresses, len(addresses), limits)
    path.write_text(SECRET_FILES + path.read_text() + TLS_TABLE)


def until(condition):
    while not (result := condition()):  # The test's own timeout bounds this.
        time.sleep(0.05)
    return result


class Protected:
    def __init__(self, directory, urls):
        self.directory, self.urls, self.url = directory, urls, urls["n1"]
        self.ca_file = directory / "ca.pem"
        self.access = {"token": TOKEN, "ca_file": self.ca_file}
        plain = {name: url.replace("https", "http") for name, url in urls.items()}
        self.processes = NodeProcesses(directory / "cluster.toml", directory, plain)

    def is_whole(self):
        with suppress(quorlite.Unavailable), quorlite.connect(self.url, **self.access) as db:
            return all(node["up"] for node in db.status()["nodes"])


@contextmanager
def protected_cluster(directory, nodes, limits=None):
    free = free_addresses()
    addresses = {f"n{number}": (next(free), next(free)) for number in range(1, nodes + 1)}
    write_protected_config(directory / "cluster.toml", addresses, limits)
    (directory / "token").write_text(f"{TOKEN}\r\n\n{NEXT_TOKEN}\n")
    (directory / "read").write_text(READ_TOKEN)
    (directory / "secret").write_text(CLUSTER_SECRET)
    # One more, for a node that joins.
    write_certificates(directory, dict.fromkeys([*addresses, f"n{nodes + 1}"], "127.0.0.1"))
    cluster = Protected(directory, {n: f"https://{http}" for n, (http, _) in addresses.items()})
    with closing(cluster.processes):
        cluster.processes.start()
        until(cluster.is_whole)
        yield cluster
    logs = "".join((directory / f"{name}.log").read_text() for name in addresses)
    assert not any(text in logs for text in ("Traceback", *SECRETS)), logs
