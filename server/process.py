"""Runs `quorlite node` as one process, from reading its config file to a clean stop."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import uvloop

from quorlite.protocol.addresses import split_address
from quorlite.protocol.credentials import CA_FILE_VARIABLE, TOKEN_VARIABLE
from quorlite.protocol.errors import StartupError
from quorlite.protocol.limits import MIB
from quorlite.replication.membership.addresses import FindCluster
from quorlite.server.config.file import Config, load_config
from quorlite.server.config.protection import Protection, load_protection
from quorlite.server.host import Host
from quorlite.server.http.auth import Authenticator
from quorlite.server.http.server import HttpApi
from quorlite.server.monitoring.logs import start_logging
from quorlite.server.peers.handshake import Handshake
from quorlite.server.peers.network import PeerNetwork
from quorlite.server.runtime.machine import machine_runtime

log = logging.getLogger("quorlite")

# These are mallopt's options, from glibc's malloc.h. With a heap for each thread, what one has
# freed is no use to the others. And by default blocks of up to 32 MiB stay in the heap when freed.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_OPTIONS = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 4 * MIB, _M_TRIM_THRESHOLD: 16 * MIB}


def run_node(
    config_path: Path,
    name: str,
    directory: Path,
    dial: dict[str, str],
    stop_with_stdin: bool,
    find_cluster: FindCluster | None = None,
) -> bool:
    """Run a node until it is stopped or removed, and say whether it was removed."""
    # Whatever the node writes is then private from the start, temporary files included.
    os.umask(0o077)
    config = load_config(config_path)
    _check_arguments(config, name, dial)
    protection = load_protection(config, config_path.parent, name)
    if find_cluster:
        _lend_to_client(protection)
    start_logging(name)
    for warning in protection.warnings:
        log.warning("%s", warning)
    _settle_temporary_directory()
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    # Requests make many short-lived objects and next to no cycles.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    # While a statement's thread runs Python, the loop waits this long after each call to SQLite.
    sys.setswitchinterval(0.0003)
    return uvloop.run(
        _serve(config, protection, name, directory, dial, stop_with_stdin, find_cluster)
    )


def _check_arguments(config: Config, name: str, dial: dict[str, str]) -> None:
    listed = ", ".join(config.nodes)
    if name not in config.nodes:
        raise StartupError(f"The config file has no node {name!r}; it lists {listed}.")
    for peer, address in dial.items():
        if peer == name:
            raise StartupError(f"--dial must name another node than {name}.")
        try:
            split_address(address)
        except ValueError as failure:
            raise StartupError(f"--dial is wrong: {failure}.") from None


def _settle_temporary_directory() -> None:
    """Choose it once. Python would move on to /tmp, often memory, if it found TMPDIR full."""
    if not (os.environ.get("TMPDIR") or os.access("/var/tmp", os.W_OK)):
        return
    directory = os.environ.get("TMPDIR") or "/var/tmp"
    if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
        raise StartupError(f"TMPDIR is {directory}, which is no directory that the node can write.")
    tempfile.tempdir = os.environ["TMPDIR"] = directory


def _lend_to_client(protection: Protection) -> None:
    """Pass the node's token and authority to the client with which it finds its cluster."""
    if tokens := protection.credentials.tokens:
        os.environ[TOKEN_VARIABLE] = tokens[0].decode()
    if protection.tls:
        os.environ[CA_FILE_VARIABLE] = str(protection.tls.ca_file)


async def _serve(
    config: Config,
    protection: Protection,
    name: str,
    directory: Path,
    dial: dict[str, str],
    stop_with_stdin: bool,
    find_cluster: FindCluster | None,
) -> bool:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if stop_with_stdin:
        _stop_at_end_of_input(loop, stop)

    runtime = machine_runtime(directory, config.limits)
    credentials, tls, own = protection.credentials, protection.tls, config.nodes[name]
    advertised = {dial[peer]: node.peer for peer, node in config.nodes.items() if peer in dial}
    peers = PeerNetwork(runtime.network, Handshake(credentials.cluster_secrets, tls), advertised)
    host = Host(config, name, dial, replace(runtime, network=peers), find_cluster)
    api = HttpApi(host, Authenticator(credentials, own.http), tls.for_clients if tls else None)
    stop_listening = await runtime.network.listen(own.listen_http, api.accept)
    running = asyncio.create_task(host.run())
    running.add_done_callback(lambda _: stop.set())
    await stop.wait()

    stop_listening()
    if not running.done():
        log.info("stopping")
        await api.drain()
        if node := host.node:
            node.supervisor.run(node.prepare_to_stop)
            node.supervisor.run(node.database.commit)
    running.cancel()
    await asyncio.wait([running])
    await api.close()
    if not running.cancelled():
        running.result()
    return not running.cancelled()


def _stop_at_end_of_input(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    """Stop when standard input ends, so that even a killed parent leaves no node behind."""

    def readable() -> None:
        if not os.read(sys.stdin.fileno(), 4096):
            loop.remove_reader(sys.stdin.fileno())
            stop.set()

    loop.add_reader(sys.stdin.fileno(), readable)
