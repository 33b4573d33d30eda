"""Makes real node processes behind proxies a target for faults."""

import asyncio
import math
import os
import resource
import shutil
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import cycle, permutations
from pathlib import Path
from random import Random

import apsw

from quorlite._local.cluster import free_addresses
from quorlite._local.processes import NodeProcesses, write_config
from quorlite._transport.access import PLAIN_HTTP
from quorlite._transport.event_loop import AsyncioTransport
from quorlite._wire.answers import parse
from quorlite._wire.exchange import NoAnswer, NotSent, Request, ask_once
from quorlite.chaos.check.checker import Violation
from quorlite.chaos.faults.damage import DiskDamage
from quorlite.chaos.faults.nemesis import DiskFault
from quorlite.chaos.inspection import differences, unexpected_fallbacks
from quorlite.chaos.real.faulty_node import Controls, lose_unsynced
from quorlite.chaos.real.proxies import Proxies
from quorlite.chaos.workloads.attempts import Json
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.nodes.orderings import connect_replica
from quorlite.nodes.sqlite import READ_ONLY
from quorlite.protocol.errors import (
    OutcomeUnknown,
    StartupError,
    Unavailable,
    Unsupported,
)

# Short, so that collection, expiry and timeouts happen within a round.
LIMITS = {
    "transaction_rows": 5000,
    "history_seconds": 3,
    "idle_transaction_seconds": 2,
    "majority_timeout_seconds": 2,
}
SLOW_SYNC_SECONDS = 0.2
# The nodes take these in turn, if there are enough for each zone to have two.
ZONES = ("a", "b", "c")


@asynccontextmanager
async def real_target(
    directory: Path, nodes: int, replicas: int, random: Random, plant: str | None
) -> AsyncIterator["RealTarget"]:
    """Start a cluster of real nodes behind proxies, and stop it when the block ends."""
    free = free_addresses()
    addresses = {f"n{number}": (next(free), next(free)) for number in range(1, nodes + 1)}
    zones = dict(zip(addresses, cycle(ZONES))) if nodes >= 2 * len(ZONES) else {}
    write_config(directory / "cluster.toml", addresses, replicas, LIMITS, zones)
    urls = {name: f"http://{http}" for name, (http, _) in addresses.items()}
    with closing(Proxies(random)) as proxies:
        commands = {name: ["quorlite.chaos.real.faulty_node", plant or "", "node"] for name in urls}
        for name, peer in permutations(addresses, 2):
            proxy = await proxies.open((name, peer), addresses[peer][1])
            commands[name] += ["--dial", f"{peer}={proxy}"]
        processes = NodeProcesses(directory / "cluster.toml", directory, urls, commands)
        transport = AsyncioTransport(PLAIN_HTTP)
        try:
            await asyncio.to_thread(processes.start)
            await asyncio.to_thread(processes.wait_until_healthy)
            yield RealTarget(directory, urls, processes, proxies, transport, zones)
        finally:
            processes.close()
            await transport.close()


class RealTarget:
    """This target applies faults with signals, proxies and changes to the nodes' files."""

    def __init__(
        self,
        directory: Path,
        urls: dict[str, str],
        processes: NodeProcesses,
        proxies: Proxies,
        transport: AsyncioTransport,
        zones: dict[str, str],
    ) -> None:
        self.zones = zones
        self.names = list(urls)
        self.majority_timeout_seconds: float = LIMITS["majority_timeout_seconds"]
        self.large_rows = 4 * LIMITS["transaction_rows"]
        self.impair = proxies.impair
        self.reset_connections = proxies.reset
        self._directory = directory
        self._urls = urls
        self._processes = processes
        self._transport = transport
        self._controls = {name: Controls.of(directory / name) for name in urls}
        self._killed: set[str] = set()

    async def request(
        self,
        name: str,
        method: str,
        target: str,
        body: bytes = b"",
        idempotency_key: str | None = None,
    ) -> Json:
        """Send a request once. The client's router would resend it, and hide what became of it."""
        request = Request(method, target, body or None, idempotency_key)
        try:
            answer = await ask_once(self._transport, self._urls[name], request, math.inf)
        except NoAnswer as failure:
            error_type = Unavailable if isinstance(failure, NotSent) else OutcomeUnknown
            raise error_type(f"{name} {failure}.") from None
        return parse(answer, object)

    async def kill(self, names: Sequence[str], power_lost: bool) -> None:
        self._check_nobody_died()
        self._killed.update(names)
        for name in names:
            os.kill(self._processes.pid(name), signal.SIGKILL)
        for name in names:
            self._processes.kill(name)
            if power_lost:
                lose_unsynced(self._directory / name)

    async def start(self, names: Sequence[str]) -> None:
        try:
            if names:
                await asyncio.to_thread(self._processes.start, *names)
        except StartupError as failure:
            raise Violation(str(failure)) from None
        self._killed.difference_update(names)

    def join(self, name: str) -> None:
        raise Unsupported("Only `chaos sim` changes the members.")

    retire = set_zone = join

    def pause(self, name: str, paused: bool) -> None:
        self._check_nobody_died()
        os.kill(self._processes.pid(name), signal.SIGSTOP if paused else signal.SIGCONT)

    def skew_clock(self, name: str, seconds: float) -> None:
        self._controls[name].skew_seconds = seconds

    def set_disk_fault(self, name: str, fault: DiskFault | None) -> None:
        self._check_nobody_died()
        self._controls[name].sync_fails = fault == "failing"
        self._controls[name].crowded = fault == "crowded"
        self._controls[name].sync_seconds = SLOW_SYNC_SECONDS * (fault == "slow")
        # The kernel then refuses every write past a file's first byte.
        pid = self._processes.pid(name)
        _, most = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 if fault == "full" else most, most))

    def swap_directory(self, name: str, empty: bool) -> None:
        own, aside = self._directory / name, self._directory / f"{name}-aside"
        if empty:
            if aside.exists():
                shutil.rmtree(aside)
            own.rename(aside)
        else:
            shutil.rmtree(own)
            aside.rename(own)

    def damage(self, name: str, damage: DiskDamage) -> bool:
        path = self._directory / name / (DATABASE_FILE + "-wal" * (damage.target == "wal"))
        with suppress(FileNotFoundError), path.open("r+b") as file:
            if content := file.read():
                offset, spoilt = damage.aimed_at(content)
                os.pwrite(file.fileno(), spoilt, offset)
                return True
        return False

    async def critical_moment(self) -> str | None:
        return None

    async def leftovers(self) -> list[str]:
        """Describe the undecided commits and the differences in the nodes' files.

        Locks are not in the files. The last transactions of a round show that they are free.
        """
        self._check_nobody_died()
        for line in unexpected_fallbacks(self._directory):
            raise Violation(f"A node logged a bug: {line}")
        try:
            return self._leftovers_in_files()
        except apsw.Error as failure:
            # A log's index is ahead of its file while writes are queued. The caller looks again.
            return [f"a node's database cannot be read ({failure})"]

    def _leftovers_in_files(self) -> list[str]:
        with ExitStack() as opened:
            files = {}
            for name in self.names:
                path = self._directory / name / DATABASE_FILE
                files[name] = opened.enter_context(closing(connect_replica(path, READ_ONLY)))
                files[name].execute("BEGIN")
            doubtful = [n for n in files if files[n].execute("SELECT 1 FROM prepared").fetchall()]
            return [f"{name} has commits in doubt" for name in doubtful] or differences(files)

    def _check_nobody_died(self) -> None:
        for name, status in self._processes.exited().items():
            if name not in self._killed:
                last_log_line = self._processes.last_log_line(name)
                raise Violation(
                    f"Node {name} ended by itself with status {status}: {last_log_line}"
                )
