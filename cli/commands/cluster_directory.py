"""Claims the directory of `quorlite up`, and writes the config file in it."""

import fcntl
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

from quorlite._local.processes import make_cluster_directory, write_config
from quorlite.cli.common.terminal import counted
from quorlite.protocol.errors import StartupError
from quorlite.protocol.private_files import private_opener

CONFIG_NAME = "cluster.toml"
HOST = "127.0.0.1"
PEER_PORT_OFFSET = 100


@contextmanager
def claim(directory: Path) -> Iterator[None]:
    """Hold the directory against another `up`. The kernel lets go if this process is killed."""
    make_cluster_directory(directory)
    with open(directory / "up.lock", "a", opener=private_opener) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"Another `quorlite up` is using {directory}; stop it, or choose another --dir."
            ) from None
        yield


def configure(
    directory: Path, nodes: int | None, replicas: int | None, port: int, zones: Sequence[str] = ()
) -> dict[str, str]:
    """Write the config for these ports, keeping what an earlier run fixed. Give the nodes' URLs.

    The nodes take the `zones` in turn. Without any, they keep those that the file has.
    """
    from quorlite.server.config.file import load_config

    path = directory / CONFIG_NAME
    limits, zone_of = None, {}
    if path.exists():
        saved = load_config(path)
        # Writing it again would drop any other setting, such as a token's file or TLS.
        kept = saved.model_fields_set <= {"replicas", "shards", "nodes", "limits"}
        if not kept or list(saved.nodes) != _names(len(saved.nodes)):
            raise StartupError(
                f"`quorlite up` did not write {path}; start its nodes with `quorlite node`."
            )
        nodes = _unchanged("node", nodes, len(saved.nodes), directory)
        replicas = _unchanged("replica", replicas, saved.replicas, directory)
        limits = saved.limits.model_dump(exclude_unset=True)
        zone_of = saved.plan.zones
    nodes = nodes or 3
    replicas = replicas or (3 if nodes >= 3 else 1)
    if replicas > nodes:
        raise StartupError(f"{replicas} replicas need at least {replicas} nodes, not {nodes}.")
    addresses = {
        name: (_free_address(http_port), _free_address(http_port + PEER_PORT_OFFSET))
        for http_port, name in enumerate(_names(nodes), port)
    }
    zone_of = dict(zip(addresses, cycle(zones))) or zone_of
    draft = path.with_suffix(".new")
    write_config(draft, addresses, replicas, limits, zone_of)
    draft.replace(path)
    return {name: f"http://{http}" for name, (http, _) in addresses.items()}


def _names(count: int) -> list[str]:
    return [f"n{number}" for number in range(1, count + 1)]


def _unchanged(noun: str, wanted: int | None, saved: int, directory: Path) -> int:
    if wanted not in (None, saved):
        raise StartupError(
            f"The cluster in {directory} has {counted(saved, noun)}, not {wanted}; "
            f"leave out --{noun}s, or choose another --dir."
        )
    return saved


def _free_address(port: int) -> str:
    """Check that a port is free. A start that fails must not fix the number of nodes."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OverflowError:
            raise StartupError(f"There is no port {port}; choose a lower --port.") from None
        except OSError as error:
            raise StartupError(
                f"Cannot listen on port {port} ({error.strerror}); choose another --port."
            ) from None
    return f"{HOST}:{port}"
