"""Runs a cluster of real node processes on loopback, for tests and experiments."""

import atexit
import os
import random
import shutil
import socket
import tempfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Self

from quorlite._local.processes import NodeProcesses, make_cluster_directory, write_config
from quorlite.protocol.credentials import TOKEN_VARIABLE
from quorlite.protocol.errors import StartupError

HOST = "127.0.0.1"
# Kernels give outgoing connections higher ports than these, so a restarted node finds its own free.
PORTS = range(10_000, 32_768)


def local_cluster(
    nodes: int = 3,
    *,
    replicas: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    limits: Mapping[str, float] | None = None,
    zones: Sequence[str] = (),
) -> "LocalCluster":
    """Start a cluster and return once every node can commit, or raise `StartupError`.

    `replicas` defaults to 3, or to 1 with fewer than three nodes. The data lives in a temporary
    directory that goes with the cluster, unless `directory` names one to keep or to reopen.
    `limits` is the `[limits]` table of the config file. The nodes take the `zones` in turn. If
    `QUORLITE_TOKEN` is set, the nodes ask for it, as `connect` sends it.
    """
    if nodes < 1:
        raise StartupError(f"A cluster needs at least one node, not {nodes}.")
    if isinstance(zones, str):
        raise StartupError(f'zones must be a list of names, such as ["a", "b"], not {zones!r}.')
    if replicas is None:
        replicas = 3 if nodes >= 3 else 1
    free = free_addresses()
    addresses = {f"n{number}": (next(free), next(free)) for number in range(1, nodes + 1)}
    cluster = LocalCluster(
        {name: f"http://{http}" for name, (http, _) in addresses.items()}, directory, free
    )
    try:
        zone_of = dict(zip(addresses, cycle(zones)))
        write_config(cluster._config_path, addresses, replicas, limits, zone_of)
        cluster.start()
        cluster.wait_until_healthy()
    except BaseException:
        cluster.close()
        raise
    return cluster


class LocalCluster:
    """Controls the nodes that `local_cluster` started.

    They run until `close`, the end of the `with` block, or the program's exit.
    """

    def __init__(
        self,
        urls: dict[str, str],
        directory: str | os.PathLike[str] | None,
        addresses: Generator[str, None, None],
    ) -> None:
        self._addresses = addresses
        self.urls = urls
        self.url = ",".join(urls.values())
        self._is_temporary = not directory
        self.directory = Path(directory or tempfile.mkdtemp(prefix="quorlite-")).absolute()
        make_cluster_directory(self.directory)
        self._config_path = self.directory / "cluster.toml"
        has_token = bool(os.environ.get(TOKEN_VARIABLE))
        self._processes = NodeProcesses(
            self._config_path, self.directory, urls, with_tokens=has_token
        )
        self._owner_pid: int | None = os.getpid()
        atexit.register(self.close)

    def start(self, *names: str) -> None:
        """Start these nodes, or all that are down, and return once their HTTP ports answer."""
        self._processes.start(*names)

    def wait_until_healthy(self, *names: str) -> None:
        """Wait until these nodes, or all, can commit."""
        self._processes.wait_until_healthy(*names)

    def kill(self, name: str) -> None:
        """End a node with SIGKILL, as a crash would."""
        self._processes.kill(name)

    def stop(self, name: str) -> None:
        """End a node with SIGTERM, and wait for it."""
        self._processes.stop(name)

    def pid(self, name: str) -> int:
        return self._processes.pid(name)

    def close(self) -> None:
        # A forked child that exits must leave its parent's cluster alone.
        if self._owner_pid != os.getpid():
            return
        self._processes.close()
        self._addresses.close()
        if self._is_temporary:
            shutil.rmtree(self.directory)
        self._owner_pid = None
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def free_addresses() -> Generator[str, None, None]:
    """Yield loopback addresses whose ports are free, in random order.

    Until the generator is closed it holds the UDP port of each number. That keeps another program
    from picking the same one here while its node is starting, or down.
    """
    with ExitStack() as claims:
        # With the shared generator, test processes that seed it alike would pick the same ports.
        for port in random.Random().sample(PORTS, len(PORTS)):
            claim = claims.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            with socket.socket() as probe:
                try:
                    claim.bind((HOST, port))
                    probe.bind((HOST, port))
                except OSError:
                    claim.close()
                    continue
            yield f"{HOST}:{port}"
    raise StartupError(f"No port is free on {HOST}.")
